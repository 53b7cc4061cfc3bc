"""JSON and YAML, within the limits on size and depth."""

import json
import re
from decimal import Decimal
from itertools import chain
from typing import Any

import yaml

from core.imports.errors import Unreadable
from core.imports.unpacking import UnpackedFile

MAX_DEPTH = 50
YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def is_json(part: UnpackedFile) -> bool:
    """Judged by the first two characters, since a title such as `[Draft] prices` has a bracket too."""
    # Behind a code fence or a comment it is not valid, but is refused as JSON and not as a table.
    opening = "".join(re.sub(r"\A(```|//).*", "", part.head[:2000]).split())
    return opening.startswith(("{", "[{", "[[", "[]"))


def is_too_deep(data: object) -> bool:
    level = [data] if isinstance(data, dict | list) else []
    for _ in range(MAX_DEPTH):
        children = chain.from_iterable(item.values() if isinstance(item, dict) else item for item in level)
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return False
    return True


def read_json(part: UnpackedFile) -> list[Any]:
    """Every document in the file: JSON Lines, and pages of a reply saved one after another, have several."""
    text, documents, position = part.whole_text(), [], 0
    decoder = json.JSONDecoder(parse_float=Decimal, parse_constant=str, object_pairs_hook=_without_repeats)
    try:
        while (position := json.decoder.WHITESPACE.match(text, position).end()) < len(text):  # type: ignore[attr-defined]
            document, position = decoder.raw_decode(text, position)
            documents.append(document)
    except RecursionError:
        raise _too_deep(part) from None
    except json.JSONDecodeError as error:
        raise Unreadable(
            f"{part.name} is not valid JSON: {error.msg}, at line {error.lineno}, column {error.colno}."
        ) from None
    except (ValueError, ArithmeticError) as error:
        raise Unreadable(f"{part.name} is not valid JSON: {str(error)[:100]}.") from None
    if any(map(is_too_deep, documents)):
        raise _too_deep(part)
    return documents


def read_yaml(part: UnpackedFile) -> list[Any]:
    text, depth = part.whole_text(), 0
    try:
        for event in yaml.parse(text, YAML_LOADER):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise _too_deep(part)
        return [document for document in yaml.load_all(text, YAML_LOADER) if document is not None]
    except (yaml.YAMLError, ValueError) as error:
        raise Unreadable(f"{part.name} is not valid YAML: {' '.join(str(error).split())[:200]}") from None


def _too_deep(part: UnpackedFile) -> Unreadable:
    return Unreadable(f"{part.name} is nested deeper than the limit of {MAX_DEPTH} levels.")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        for key, value in pairs:
            if key and values[key] != value:
                raise ValueError(f"one object has two values for {key!r}")
    return values
