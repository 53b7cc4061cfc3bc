"""How an item's lines and a file's raw rows are stored."""

import json
import zlib
from collections.abc import Iterator, Sequence
from decimal import Decimal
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
    used, spread = "" if quantity is None else quantity, "" if amortized == amount else amortized
    return f"{position} {start} {end} {used} {amount} {spread}"


def unpack_lines(text: str) -> Iterator[Line]:
    for packed in text.split("\n"):
        position, start, end, quantity, amount, amortized = packed.split(" ")
        billed = Decimal(amount)
        yield Line(
            int(position),
            int(start),
            int(end),
            Decimal(quantity) if quantity else None,
            billed,
            Decimal(amortized) if amortized else billed,
        )


def pack_rows(rows: Sequence[tuple[int, int, Sequence[Any]]]) -> bytes:
    """Each is the index of its sheet, its number there, and its cells."""
    return zlib.compress(json.dumps(rows, default=str, separators=(",", ":")).encode(), level=1)


def unpack_rows(packed: bytes | memoryview) -> list[list[Any]]:
    return list(json.loads(zlib.decompress(packed)))
