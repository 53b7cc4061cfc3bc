"""What reaches the terminal. Names and logs are other people's text, and must not control it."""

import json
import re
import sys
import unicodedata
from collections.abc import Sequence
from datetime import datetime

# Control characters, and those that reorder or break a line.
CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
# Colours, tabs and the carriage returns of progress bars are kept.
LOG_CONTROLS = re.compile(r"(\x1b\[[0-9;]*m)|\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
WIDEST_CELL = 40


def one_line(text: object) -> str:
    return CONTROLS.sub(" ", str(text))


def say(text: str) -> None:
    print(one_line(text), flush=True)


def remark(text: str) -> None:
    print(f"gpuplan: {one_line(text)}", file=sys.stderr, flush=True)


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2), flush=True)


def print_log(text: str) -> None:
    """A file or a pipe gets the log as it is."""
    if sys.stdout.isatty():
        text = LOG_CONTROLS.sub(lambda match: match[1] or "", text)
    print(text, end="", flush=True)


def print_table(head: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    lines = [[_cell(value) for value in row] for row in (head, *rows)]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (cell + " " * (width - _width(cell)) for cell, width in zip(line, widths, strict=True))
        print("  ".join(cells).rstrip())


def moment(text: str | None) -> str:
    """`Tue 3 Mar 14:15`, in the server's zone, in which --begin and --deadline are read too."""
    if not text:
        return ""
    when = datetime.fromisoformat(text)
    return f"{when:%a} {when.day} {when:%b %H:%M}"


def _cell(value: object) -> str:
    text = "-" if value in (None, "") else one_line(value)
    return text if len(text) <= WIDEST_CELL else f"{text[: WIDEST_CELL - 11]}…{text[-10:]}"


def _width(text: str) -> int:
    return sum(
        1 + (unicodedata.east_asian_width(sign) in "WF") - bool(unicodedata.combining(sign)) for sign in text
    )
