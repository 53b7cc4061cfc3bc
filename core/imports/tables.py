"""A recognised sheet: which of its rows are data, and the values in their cells."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta, tzinfo
from decimal import Decimal
from functools import cached_property
from itertools import islice
from typing import Any, TypeVar

from django.conf import settings
from django.core.exceptions import ValidationError

from core.currency_codes import is_currency
from core.imports.errors import Ambiguous, BadValue
from core.imports.formats import NOTE, Layout, header_of, plain
from core.imports.numbers import (
    SHARED_SYMBOLS,
    Amount,
    Measure,
    decimal_mark_in,
    parse_amount,
    parse_measure,
    same_currency,
)
from core.imports.report import Report
from core.imports.sheets import Cells, Sheet
from core.imports.times import date_order_in, parse_time
from core.imports.unpacking import too_many_rows
from core.text import listing

T = TypeVar("T")
TOTAL = re.compile(r"(?i)(grand |sub-?|zwischen)?(totals?|sum|summe|gesamt(summe)?|average|mittelwert)\b")
RULER = "-=:+| "  # What a line that is drawn between rows consists of.
ENOUGH_PROOFS = 20_000
NOTHING = {"", "null", "n/a", "na", "-", "–", "—"}
YES = {"yes", "y", "true", "t", "x", "1", "on", "ja", "j", "wahr", "oui", "vrai", "si", "verdadero", "✓", "✔"}
NO = {"no", "n", "false", "f", "0", "off", "nein", "falsch", "non", "faux", "falso", "✗"}
SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": 86_400, "week": 604_800}
GIGABYTES = {"mb": Decimal("0.001"), "gb": Decimal(1), "tb": Decimal(1000)}
HINTS = {
    "decimal_mark": "Say which mark is the decimal one.",
    "date_order": "Say whether the day or the month comes first.",
}


@dataclass(frozen=True)
class Options:
    """What the uploader says about a file. It fills in what the file does not say."""

    provider: str = ""
    currency: str = ""
    site: str = ""
    cluster: str = ""
    per: str = ""
    allow: bool = False
    decimal_mark: str = ""
    date_order: str = ""
    basis: str = ""
    earlier: str = ""
    mapping: Mapping[str, str] = field(default_factory=dict)


@dataclass
class Table:
    sheet: Sheet
    layout: Layout
    options: Options
    zone: tzinfo
    report: Report
    on_progress: Callable[[float], None]
    # Nobody can correct a machine's output at its source, so a faulty row of it is skipped and listed.
    is_machine_made: bool = False

    def __iter__(self) -> Iterator["Row"]:
        most_rows, report, width = settings.MAX_FILE_ROWS, self.report, self.width
        has_sound_row, row = False, None
        for number, cells, reason in self._classified():
            if reason:
                report.skip(reason, sheet=self.sheet.name, row=number)
                continue
            report.rows = rows = report.rows + 1
            if rows > most_rows:
                raise too_many_rows(self.sheet.name)
            if rows % 2000 == 0 and self.sheet.num_rows:
                self.on_progress(number / self.sheet.num_rows)
            row = Row(self, number, cells)
            if len(cells) > width and any(map(_is_filled, cells[width:])):
                row.error("", "It has more cells than the header. Is a comma in a value not in quotes?")
            else:
                yield row
            has_sound_row |= not row.failed
        if self.is_machine_made and row and not has_sound_row and not self.report.errors:
            self.report.error(
                f"No row can be used. {self.report.skipped[-1]['reason']}", sheet=self.sheet.name
            )

    @cached_property
    def width(self) -> int:
        return len(self.layout.header)

    def has(self, key: str) -> bool:
        return key in self.layout.positions

    def heading(self, key: str) -> str:
        if (index := self.layout.positions.get(key)) is None:
            return key
        unit = "".join(self.layout.units[index : index + 1])
        return f"{self.layout.header[index]} ({unit})" if unit else self.layout.header[index]

    @cached_property
    def decimal_mark(self) -> str:
        """The uploader's, or the one that all numbers agree on. It takes a pass over the sheet."""
        marks = self._evidence("number", decimal_mark_in)
        return self.options.decimal_mark or (marks.pop() if len(marks) == 1 else "")

    @cached_property
    def date_order(self) -> str:
        orders = self._evidence("time", date_order_in)
        return self.options.date_order or (orders.pop() if len(orders) == 1 else "")

    def _evidence(self, holds: str, proof: Callable[[str], str]) -> set[str]:
        kinds = {column.key: column.holds for column in self.layout.format.columns}
        indexes = [index for key, index in self.layout.positions.items() if kinds.get(key, "number") == holds]
        rows = (cells for _, cells, reason in self._classified() if not reason)
        texts = (cells[index] for cells in rows for index in indexes if index < len(cells))
        proofs = filter(None, (proof(text.strip()) for text in texts if isinstance(text, str)))
        return set(islice(proofs, ENOUGH_PROOFS))

    def _classified(self) -> Iterator[tuple[int, Cells, str]]:
        """Each row that is not empty, with the reason if it is not data."""
        header = self.layout.header
        first_heading, data_lead = next(filter(None, header)), None
        for number, cells in self.sheet.rows():
            if data_lead and cells[0:2] == data_lead and len(cells) > 2:
                yield number, cells, ""  # It begins like the data row before it, so no rule below applies.
                continue
            lead = next(filter(_is_filled, cells), None) if number > self.layout.header_number else None
            if lead is None:
                continue
            words = lead.strip() if isinstance(lead, str) else ""
            if words[-1:].isdigit() and words != first_heading and not words[0].isalpha() and words[0] != "#":
                # A number or a time leads it. Only a sentence that stands alone could do that too.
                reason = "It is a remark." if " " in words and self._is_remark(words, cells) else ""
            elif words == first_heading and header_of(cells) == header:
                reason = "It repeats the header."
            elif TOTAL.match(words) and _is_total(words, cells):
                reason = "It is a total."
            elif not words.strip(RULER) and not any(str(cell or "").strip(RULER) for cell in cells):
                continue
            else:
                reason = "It is a remark." if self._is_remark(words, cells) else ""
            may_be_special = words == first_heading or TOTAL.match(words) or words.startswith("#")
            is_plain = words.strip(RULER) and not may_be_special and len(cells) > 2 and lead is cells[0]
            data_lead = cells[:2] if is_plain and _is_filled(cells[1]) else None
            yield number, cells, reason

    def _is_remark(self, words: str, cells: Cells) -> bool:
        if words.startswith("#") and sum(map(_is_filled, cells)) < max(2, self.width / 2):
            return True
        is_sentence = self.width > 2 and re.search(r"[^\W\d]{3}.* ", words)
        return bool(is_sentence) and sum(map(_is_filled, cells)) == 1


class Row:
    """Readers for the cells of one row, which report each fault by row and column, and set `failed`.

    They return None or an empty value for a cell that is empty or at fault.
    """

    __slots__ = ("cells", "failed", "number", "table")

    def __init__(self, table: Table, number: int, cells: Cells) -> None:
        self.table, self.number, self.cells = table, number, cells
        self.failed = False

    def error(self, key: str, message: str) -> None:
        if not self.table.is_machine_made:
            self._stop_import(key, message)
        elif not self.failed:
            self.failed = True
            self.skip(f"{self.table.heading(key)}: {message}" if key else message)

    def _stop_import(self, key: str, message: str) -> None:
        self.failed = True
        table = self.table
        table.report.error(message, sheet=table.sheet.name, row=self.number, column=table.heading(key))

    def refuse(self, error: ValidationError, keys: Mapping[str, str] | None = None) -> None:
        """Report a model's validation error. `keys` maps field names to column keys, where they differ."""
        for name, messages in getattr(error, "message_dict", {"": error.messages}).items():
            self.error((keys or {}).get(name, name).removeprefix("__all__"), " ".join(messages))

    def ask(self, question: str, key: str, message: str) -> None:
        self.table.report.questions[question] = None
        self._stop_import(key, message)

    def skip(self, reason: str) -> None:
        self.table.report.skip(reason, sheet=self.table.sheet.name, row=self.number)

    def raw(self, key: str) -> Any:
        index = self.table.layout.positions.get(key)
        cell = self.cells[index] if index is not None and index < len(self.cells) else None
        if not isinstance(cell, str):
            return cell
        cell = cell.strip()
        if not cell.isascii():
            cell = unicodedata.normalize("NFC", cell).strip("\ufeff\u200b\u200e\u200f").replace("\u00a0", " ")
        if cell.startswith('="') and cell.endswith('"'):  # How people keep Excel from changing a value.
            cell = cell[2:-1]
        return None if len(cell) < 5 and cell.lower() in NOTHING else cell

    def read(self, key: str, parse: Callable[[Any], T], *, required: bool = False) -> T | None:
        cell = self.raw(key)
        if cell is None:
            if required:
                self.error(key, "It is empty, and is needed.")
            return None
        try:
            return parse(cell)
        except Ambiguous as doubt:
            hint = HINTS[doubt.question]
            self.ask(doubt.question, key, f"“{str(cell)[:60]}” is ambiguous: {doubt}. {hint}")
        except BadValue as fault:
            self.error(key, f"“{str(cell)[:60]}” cannot be read: {fault}.")
        return None

    def text(self, key: str, *, required: bool = False, limit: int = 100) -> str:
        return self.read(key, lambda cell: _text(cell, limit), required=required) or ""

    def words(self, key: str) -> list[str]:
        """A list, in JSON or separated by commas or semicolons."""
        cell = self.raw(key)
        items = cell if isinstance(cell, list) else re.split(r"[,;|\n]", self.text(key, limit=10_000))
        return [word for item in items if (word := str(item).strip())]

    def choice(self, key: str, choices: Mapping[str, str], *, required: bool = False) -> str:
        """`choices` maps each spelling, made plain, to its meaning."""

        def parse(cell: Any) -> str:
            if meaning := choices.get(plain(str(cell))):
                return meaning
            raise BadValue(f"use {listing(list(dict.fromkeys(choices.values())), 'or')}")

        return self.read(key, parse, required=required) or ""

    def flag(self, key: str) -> bool:
        return bool(self.read(key, _flag))

    def amount(self, key: str, *, required: bool = False) -> Amount | None:
        """With the currency and unit that the cell or its header gives."""
        return self.read(key, lambda cell: self._with_heading(key, self._amount(cell)), required=required)

    def figure(self, key: str) -> Decimal | None:
        """A number whose header names no unit of it, as in `USD per EUR`."""
        return self.read(key, lambda cell: self._amount(cell).value)

    def number_in(self, key: str, unit: str = "", *, required: bool = False) -> Decimal | None:
        """`unit` is what a bare number is in. Times convert to it, and so do sizes."""
        return self.read(key, lambda cell: self._converted(key, cell, unit), required=required)

    def whole(self, key: str, unit: str = "", *, required: bool = False) -> int | None:
        def parse(cell: Any) -> int:
            # A count has no fraction, so `1,024` is not in doubt. `8.000` still is.
            if isinstance(cell, str) and re.fullmatch(r"[1-9]\d{0,2}[.,](?!000)\d{3}", cell):
                return int(cell[:-4] + cell[-3:])
            number = self._converted(key, cell, unit)
            if number != number.to_integral_value() or number.adjusted() > 15:
                raise BadValue("it must be a whole number")
            return int(number)

        return self.read(key, parse, required=required)

    def time(
        self,
        key: str,
        *,
        required: bool = False,
        zone: tzinfo | None = None,
        usual_order: str = "",
        is_end: bool = False,
    ) -> datetime | None:
        """With `is_end`, a date without a time is the end of that day.

        `usual_order` is the format's, and holds unless the uploader or the sheet's dates say otherwise.
        """
        local = zone or self.table.zone

        def parse(cell: Any) -> datetime:
            try:
                return parse_time(cell, local, is_end=is_end)
            except Ambiguous:
                return parse_time(cell, local, self.table.date_order or usual_order, is_end=is_end)

        return self.read(key, parse, required=required)

    def currency(self, key: str, stated: Iterable[str], *, of: str) -> str:
        """The row's currency: from the column `key`, the amounts in column `of`, or the upload's options."""
        currency, given = "", self.table.options.currency
        try:
            for each in (*stated, self.read(key, _currency_code) or ""):
                currency = same_currency(currency, each)
        except BadValue as fault:
            self.error(of, f"The amount cannot be read: {fault}.")
        if currency in SHARED_SYMBOLS and given not in SHARED_SYMBOLS[currency]:
            if currency == "$":
                self.table.report.note("$ is taken as USD.")
            currency = "USD" if currency == "$" else ""
        currency = given if currency in ("", *SHARED_SYMBOLS) else currency
        if not currency and not self.failed:
            self.ask("currency", of, "The amount names no currency. Add it to the file, or say which it is.")
        return currency

    def _amount(self, cell: Any) -> Amount:
        if isinstance(cell, Decimal | int) and not isinstance(cell, bool):
            if abs(Decimal(cell).adjusted()) > 99:
                raise BadValue("it is far too large or too small")
            return Amount(Decimal(cell))
        if not isinstance(cell, str):
            is_date = isinstance(cell, date)
            raise BadValue("a spreadsheet has made a date of it" if is_date else "it is not a number")
        try:
            return parse_amount(cell)
        except Ambiguous:
            is_usual = self.table.sheet.dot_is_decimal and "." in cell
            return parse_amount(cell, self.table.decimal_mark or ("." if is_usual else ""))

    def _with_heading(self, key: str, amount: Amount) -> Amount:
        cell, heading = amount.measure, parse_measure(self.table.heading(key), strict=False)
        if cell is heading or heading == Measure():
            return amount
        is_definite = cell.currency and "$" not in cell.currency
        currency = cell.currency if is_definite else same_currency(cell.currency, heading.currency)
        return Amount(amount.value, Measure(currency, cell.unit or heading.unit, cell.per or heading.per))

    def _converted(self, key: str, cell: Any, unit: str) -> Decimal:
        if unit in SECONDS and (seconds := _clock_seconds(cell)) is not None:
            return Decimal(seconds) / SECONDS[unit]
        amount = self._amount(cell)
        note = NOTE.search(self.table.heading(key))
        given = amount.measure.unit
        if not given and note and unit:
            given = parse_measure(note[0], strict=False).unit
        given = given or unit
        if amount.measure.currency:
            raise BadValue("it should not be an amount of money")
        if given in SECONDS and unit in SECONDS:
            return amount.value * SECONDS[given] / SECONDS[unit]
        if given in GIGABYTES and unit == "gb":
            return amount.value * GIGABYTES[given]
        if given != unit:
            raise BadValue(f"it should be in {unit}s" if unit in SECONDS else "its unit does not belong here")
        return amount.value


def _text(cell: Any, limit: int) -> str:
    if isinstance(cell, dict | list):
        raise BadValue("it should be text")
    text = f"{cell.normalize():f}" if isinstance(cell, Decimal) and abs(cell.adjusted()) < 30 else str(cell)
    if len(text) > limit:
        raise BadValue(f"it is longer than {limit:,} characters")
    if not text.isprintable() and re.search("[\0\ud800-\udfff]", text):
        raise BadValue("it holds a character that text cannot have")
    # Our exports put an apostrophe before what a spreadsheet would take for a formula.
    return text[1:] if re.match(r"'+\s*[=+\-@]", text) else text


def _currency_code(cell: object) -> str:
    text = str(cell)
    is_code = re.fullmatch("[A-Za-z]{3}", text)
    currency = text.upper() if is_code else parse_measure(text, strict=False).currency
    if not currency:
        raise BadValue("use a code such as EUR or USD")
    if currency not in SHARED_SYMBOLS and not is_currency(currency):
        raise BadValue("it is not an ISO 4217 currency code, such as EUR or USD")
    return currency


def _flag(cell: Any) -> bool:
    word = re.sub(r"[.,]0+$", "", str(cell).lower()).replace("í", "i")
    if word not in YES | NO:
        raise BadValue("use yes or no")
    return word in YES


def _clock_seconds(cell: Any) -> int | None:
    """A length of time written like a clock: `2:30` is two and a half hours."""
    if isinstance(cell, timedelta):
        return round(cell.total_seconds())
    match = isinstance(cell, str | time) and re.fullmatch(r"(\d{1,4}):([0-5]\d)(?::([0-5]\d))?", str(cell))
    return int(match[1]) * 3600 + int(match[2]) * 60 + int(match[3] or 0) if match else None


def _is_total(words: str, cells: Cells) -> bool:
    """A job may well be called `Total recall`, but then it has other words in its row."""
    others = [cell for cell in cells if isinstance(cell, str) and re.search(r"[^\W\d]{4}", cell)]
    return len(others) <= 1 and len(words) < 40


def _is_filled(cell: object) -> bool:
    return bool(cell.strip()) if isinstance(cell, str) else cell is not None
