"""Reads the file that `gpuplan submit` is given."""

import sys
from pathlib import Path
from typing import Any

from gpuplan.client.errors import Failure

YAML_SUFFIXES = (".yaml", ".yml", ".json")
LARGEST_BYTES = 1_000_000
NULLS = ("", "~", "null")


def read_text(name: str) -> str:
    """`-` is standard input."""
    with sys.stdin.buffer if name == "-" else Path(name).open("rb") as file:
        data = file.read(LARGEST_BYTES + 1)
    if len(data) > LARGEST_BYTES:
        raise Failure(f"{name} is too large for a job's file.")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Failure(f"{name}, line {line}: This is not UTF-8. Save the file as UTF-8.") from None
    if "\0" in text:
        raise Failure(f"{name} is not UTF-8 text. To run a program, put -- before it.")
    if not text.strip():
        raise Failure(f"{name} is empty.")
    return text


def read_yaml(name: str) -> dict[str, Any]:
    """Values stay text for the server: YAML would take 2:00:00 as 7200, and the region NO as false."""
    import yaml  # It takes as long to import as all the rest.

    class Loader(yaml.BaseLoader):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
            found = super().construct_mapping(node, deep)
            keys = [key.value for key, _ in node.value]
            if twice := next((key for key in found if keys.count(key) > 1), None):
                raise Failure(f"{name} has {twice} twice.")
            return found

    try:
        found = yaml.load(read_text(name), Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise Failure(f"{name}, line {line}: This is not YAML: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise Failure(f"{name} is not YAML: {str(error).splitlines()[0]}.") from None
    if not isinstance(found, dict):
        raise Failure(f"{name} must have a job's fields, such as gpus: 8.")
    fields = {key.replace("-", "_"): value for key, value in found.items() if value not in NULLS}
    for block in fields["profile"] if isinstance(fields.get("profile"), list) else ():
        if isinstance(block, dict) and str(block.get("gpus")).replace(".", "", 1).isdecimal():
            block["gpus"] = float(block["gpus"])
    return fields
