"""Typed access to JSON documents, with errors that name the field."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path
from typing import TypeVar

MAX_FILE_BYTES = 50 * 1024 * 1024
MAX_DEPTH = 50
# Keeps the product of any few fields exact in 64-bit arithmetic.
MAX_WHOLE = 10**9
MAX_NUMBER = 1e15

T = TypeVar("T")
Parser = Callable[[object, str], T]


@dataclass(eq=False)
class ScenarioError(ValueError):
    """A scenario or plan that cannot be used. `field` is the path to the fault, such as `jobs[3].gpus`."""

    field: str
    problem: str

    def __str__(self) -> str:
        return f"{self.field}: {self.problem}"


def shown(value: object) -> str:
    """A value as a message quotes it."""
    if isinstance(value, Mapping):
        return "an object"
    if isinstance(value, list | tuple):
        return "a list"
    if isinstance(value, int) and abs(value) > 10**30:
        return "a number of over 30 digits"
    spelled = json.dumps(value, default=repr, ensure_ascii=False)
    return spelled if len(spelled) <= 60 else f"{spelled[:57]}..."


def text(value: object, field: str) -> str:
    if not isinstance(value, str):
        raise ScenarioError(field, f"must be text, not {shown(value)}")
    return value


def flag(value: object, field: str) -> bool:
    if not isinstance(value, bool):
        raise ScenarioError(field, f"must be true or false, not {shown(value)}")
    return value


def number(minimum: float = 0, maximum: float = MAX_NUMBER) -> Parser[float]:
    def parse(value: object, field: str) -> float:
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise ScenarioError(field, f"must be a number, not {shown(value)}")
        if isinstance(value, float) and not math.isfinite(value):
            raise ScenarioError(field, f"must be a finite number, not {shown(value)}")
        if value < minimum:
            raise ScenarioError(field, f"must be at least {minimum:,}, not {shown(value)}")
        if value > maximum:
            raise ScenarioError(field, f"must be at most {maximum:,.0f}, not {shown(value)}")
        return float(value)

    return parse


def whole(minimum: int = 0, maximum: int = MAX_WHOLE) -> Parser[int]:
    in_range = number(minimum, maximum)

    def parse(value: object, field: str) -> int:
        parsed = in_range(value, field)
        if not parsed.is_integer():
            raise ScenarioError(field, f"must be a whole number, not {shown(value)}")
        return int(parsed)

    return parse


def one_of(*choices: T) -> Parser[T]:
    def parse(value: object, field: str) -> T:
        if value not in choices:
            raise ScenarioError(field, f"must be {' or '.join(map(shown, choices))}, not {shown(value)}")
        return value

    return parse


def list_of(parse_item: Parser[T], limit: int | None = None) -> Parser[tuple[T, ...]]:
    def parse(value: object, field: str) -> tuple[T, ...]:
        if not isinstance(value, list | tuple):
            raise ScenarioError(field, f"must be a list, not {shown(value)}")
        if limit is not None and len(value) > limit:
            raise ScenarioError(field, f"has {len(value):,} entries; the limit is {limit:,}")
        return tuple(parse_item(item, f"{field}[{index}]") for index, item in enumerate(value))

    return parse


def span(value: object, field: str) -> tuple[int, int]:
    edges = list_of(whole(-MAX_WHOLE))(value, field)
    if len(edges) != 2:
        raise ScenarioError(field, "must be [start, end]")
    return edges[0], edges[1]


def are_ascending(spans: Iterable[tuple[int, int]], first: float = -math.inf, last: float = math.inf) -> bool:
    """Whether the spans are in order, apart, not empty, and within `first` to `last`."""
    return all(earlier < later for earlier, later in pairwise([first - 1, *chain(*spans), last + 1]))


class Fields:
    """One JSON object. Unknown fields are ignored, and null counts as absent."""

    def __init__(self, value: object, path: str) -> None:
        if not isinstance(value, Mapping):
            raise ScenarioError(path or "top level", f"must be an object, not {shown(value)}")
        self.values = value
        self.prefix = f"{path}." if path else ""

    def has(self, name: str) -> bool:
        return self.values.get(name) is not None

    def require(self, name: str, parse: Parser[T]) -> T:
        if name not in self.values:
            raise self.error(name, "is missing")
        return parse(self.values[name], self.prefix + name)

    def optional(self, name: str, parse: Parser[T]) -> T | None:
        value = self.values.get(name)
        return None if value is None else parse(value, self.prefix + name)

    def get(self, name: str, parse: Parser[T], default: T) -> T:
        value = self.optional(name, parse)
        return default if value is None else value

    def error(self, name: str, problem: str) -> ScenarioError:
        return ScenarioError(self.prefix + name, problem)


def read_json(path: str | Path) -> object:
    """Parse a JSON file in UTF-8, -16 or -32. Raises ScenarioError if it is unreadable or over a limit."""
    name = str(path)
    too_deep = ScenarioError(name, f"is nested deeper than the limit of {MAX_DEPTH} levels")
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ScenarioError(name, f"cannot be read: {error.strerror}") from error
    if len(content) > MAX_FILE_BYTES:
        raise ScenarioError(name, f"is larger than the limit of {MAX_FILE_BYTES // 2**20} MB")
    try:
        document: object = json.loads(content, object_pairs_hook=_object_without_repeats)
    except RecursionError:
        raise too_deep from None
    except UnicodeDecodeError as error:
        raise ScenarioError(name, f"is not Unicode text (byte {error.start}); save it as UTF-8") from error
    except ValueError as error:
        raise ScenarioError(name, f"is not valid JSON: {error}") from error
    if _depth(document) > MAX_DEPTH:
        raise too_deep
    return document


def _object_without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    values = dict(pairs)
    if len(values) < len(pairs):
        repeated = next(key for key, count in Counter(key for key, _ in pairs).items() if count > 1)
        raise ValueError(f"the field {shown(repeated)} appears twice in one object")
    return values


def _depth(document: object) -> int:
    depth, level = 0, [document]
    while containers := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        children = (item.values() if isinstance(item, dict) else item for item in containers)
        level = list(chain.from_iterable(children))
    return depth
