"""How an item's lines and a file's raw rows are stored."""

import json
import zlib
from collections.abc import Iterator, Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

from core.slots import Instant


class Line(NamedTuple):
    """`position` counts the rows of its source from 0."""

    position: int
    start: Instant
    end: Instant
    quantity: Decimal | None
    amount: Decimal
    amortized: Decimal


def pack_line(
    position: int, start: Instant, end: Instant, quantity: Decimal | None, amount: Decimal, amortized: Decimal
) -> str:
    return f"{position} {start} {end} {_packed_numbers(quantity, amount, amortized)}"


@lru_cache(maxsize=10_000)
def _packed_numbers(quantity: Decimal | None, amount: Decimal, amortized: Decimal) -> str:
    return f"{'' if quantity is None else quantity} {amount} {'' if amortized == amount else amortized}"


def unpack_lines(text: str) -> Iterator[Line]:
    for packed in text.split("\n"):
        position, start, end, numbers = packed.split(" ", 3)
        yield Line(int(position), int(start), int(end), *_numbers(numbers))


@lru_cache(maxsize=1000)
def _numbers(text: str) -> tuple[Decimal | None, Decimal, Decimal]:
    """Cached, since most hours of a machine have the same numbers."""
    quantity, amount, amortized = text.split(" ")
    return Decimal(quantity) if quantity else None, Decimal(amount), Decimal(amortized or amount)


def pack_rows(rows: Sequence[tuple[int, int, Sequence[Any]]]) -> bytes:
    """Compress rows, each given as the index of its sheet, its number there, and its cells."""
    try:  # Cells of plain text are joined, which is several times faster.
        text = "\x1e".join([f"{sheet}\x1f{number}\x1f" + "\x1f".join(cells) for sheet, number, cells in rows])
    except TypeError:
        text = ""
    if text.count("\x1e") != len(rows) - 1 or text.count("\x1f") != sum(len(row[2]) + 1 for row in rows):
        text = json.dumps(rows, default=str, separators=(",", ":"))
    return zlib.compress(text.encode(errors="replace"), level=1)


def unpack_rows(packed: bytes | memoryview) -> list[list[Any]]:
    if (text := zlib.decompress(packed).decode()).startswith("["):
        return list(json.loads(text))
    rows = (row.split("\x1f") for row in text.split("\x1e"))
    return [[int(sheet), int(number), cells] for sheet, number, *cells in rows]
