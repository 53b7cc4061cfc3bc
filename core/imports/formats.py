"""Which table a sheet holds, and which of its columns is which."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import islice
from typing import Literal

from core.imports.errors import BadValue, Unreadable
from core.imports.numbers import parse_measure
from core.imports.sheets import HEADER_SEARCH_ROWS, Cells, Sheet

# A header's notes: `Price (EUR/h)`, `Price [USD]`, `Price, EUR`, `Price in EUR`, `Price EUR`.
NOTE = re.compile(
    r"\s*(?:[(\[,*€$£]|\bin\s|\b(?:EUR|USD|GBP|CHF)\b|_(?:EUR|USD|GBP|CHF)$).*", re.IGNORECASE | re.DOTALL
)


@lru_cache(maxsize=10_000)
def plain(words: str) -> str:
    """The words without case, accents, spaces and punctuation."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", words).casefold()))


@dataclass(frozen=True)
class Column:
    """`names` are other headers for it, the likeliest first."""

    key: str
    about: str = ""
    names: tuple[str, ...] = ()
    required: bool = False
    holds: Literal["text", "number", "time"] = "text"


@dataclass(frozen=True)
class Format:
    """Headers that match `more_columns`, in capitals, become number columns of that name."""

    name: str
    columns: tuple[Column, ...]
    more_columns: str = ""

    @cached_property
    def _ranks(self) -> dict[str, tuple[str, int]]:
        return {
            plain(name): (column.key, rank)
            for column in self.columns
            for rank, name in enumerate((column.key, *column.names))
        }

    def key_of(self, header: str) -> tuple[str, int] | None:
        """The column's key, and how good a name for it this is, 0 being best."""
        translated = re.search(r"\((\w+)\)$", header)
        names = (header, NOTE.sub("", header), translated[1] if translated else "")
        if found := next(filter(None, (self._ranks.get(plain(name)) for name in names)), None):
            return found
        is_more = self.more_columns and re.fullmatch(self.more_columns, plain(header).upper())
        return (plain(header).upper(), 0) if is_more else None

    def positions(self, header: Sequence[str], mapping: Mapping[str, str]) -> dict[str, int]:
        """The index of each key's column. A header in `mapping` decides; an empty one leaves the key out."""
        by_name = {plain(name): index for index, name in reversed(list(enumerate(header))) if name}
        chosen = {key: by_name[plain(name)] for key, name in mapping.items() if plain(name) in by_name}
        named = sorted(
            (found[1], index, found[0]) for index, name in enumerate(header) if (found := self.key_of(name))
        )
        undecided = {key for key, name in mapping.items() if name == ""}
        for rank, index, key in named:
            if key in chosen or key in undecided or index in chosen.values():
                continue
            rivals = {other for same, other, its in named if (same, its) == (rank, key)} - {*chosen.values()}
            # `Price (spot)` beside `Price (on demand)` is for the uploader to decide.
            if len({plain(header[other]) for other in rivals}) > 1:
                undecided.add(key)
            else:
                chosen[key] = index
        return chosen

    def lacks(self, positions: Mapping[str, int]) -> list[Column]:
        return [column for column in self.columns if column.required and column.key not in positions]


@dataclass(frozen=True)
class Layout:
    format: Format
    header: list[str]
    header_number: int
    positions: dict[str, int]
    units: tuple[str, ...] = ()

    @property
    def is_complete(self) -> bool:
        return not self.format.lacks(self.positions)

    @property
    def unused(self) -> list[str]:
        used = set(self.positions.values())
        return [name for index, name in enumerate(self.header) if name and index not in used]


def header_of(cells: Cells) -> list[str]:
    texts = ("" if cell is None else str(cell) for cell in cells[:2000])
    return [" ".join(text.replace("\ufeff", "").replace("\0", "").split())[:200] for text in texts]


def count_known(formats: Sequence[Format], cells: Cells) -> int:
    return max(len(each.positions(header_of(cells), {})) for each in formats)


def find_layout(sheet: Sheet, formats: Sequence[Format], mapping: Mapping[str, str]) -> Layout | None:
    """Find the header row and its format. The layout may be incomplete, and is None for an empty sheet.

    The first of `formats` is our own, to which `mapping` applies.
    """
    filled = ((number, header) for number, cells in sheet.rows() if any(header := header_of(cells)))
    rows = list(islice(filled, HEADER_SEARCH_ROWS))
    if not rows:
        return None
    layouts = [
        Layout(each, header, number, each.positions(header, mapping if each is formats[0] else {}))
        for number, header in rows
        for each in formats
    ]
    if complete := [layout for layout in layouts if layout.is_complete and len(layout.positions) > 1]:
        # The first header counts, or its second row. Others' formats are exact; ours has many names.
        top = [layout for layout in complete if layout.header_number <= complete[0].header_number + 1]
        layout = max(top, key=lambda layout: (layout.format is not formats[0], len(layout.positions)))
        _refuse_repeats(layout, sheet)
        return _with_units(layout, rows)
    usual_width = Counter(sum(map(bool, header)) for _, header in rows).most_common(1)[0][0]
    ours = [layout for layout in layouts if layout.format is formats[0]]
    return next((layout for layout in ours if sum(map(bool, layout.header)) >= max(2, usual_width)), ours[0])


def _with_units(layout: Layout, rows: list[tuple[int, list[str]]]) -> Layout:
    """A row of units under the header, such as `EUR/h`, counts as part of it."""
    number, below = next((row for row in rows if row[0] > layout.header_number), (0, []))
    try:
        if not below or any(character.isdigit() for character in "".join(below)):
            return layout
        for cell in below:
            parse_measure(cell)
    except BadValue:
        return layout
    return replace(layout, header_number=number, units=tuple(below))


def _refuse_repeats(layout: Layout, sheet: Sheet) -> None:
    counts = Counter(map(plain, layout.header))
    for name in (layout.header[index] for index in layout.positions.values()):
        if counts[plain(name)] > 1:
            raise Unreadable(f"{sheet.name} has two columns named “{name}”. Rename or remove one.")
