"""The sheets of exchange rates that gpuplan reads, and which way round each states them."""

import re
from collections.abc import Iterator
from datetime import UTC, date
from decimal import Decimal
from typing import NamedTuple

from core.currency_codes import CODES, WITHDRAWN_CODES, is_currency
from core.imports.formats import Column, Format, plain
from core.imports.tables import Row, Table
from core.models import Installation
from fleet.importers.quote_formats import Number, Time
from fleet.models.quotes import IMPLAUSIBLE_RATE, is_plausible_rate

EURO = "EUR"
CODE = f"(?:{'|'.join(sorted(CODES))})"
# Such as EUR/USD, EURUSD, `EUR to USD`, `USD in EUR` and `USD per EUR`, without spaces and punctuation.
PAIR = re.compile(rf"1?({CODE})(TO|IN|PER)?({CODE})")
# In the heading of a column of rates: what they are for one of, or what they are in.
PER = re.compile(rf"(?:PER|FORONE|FOR1|JE|PRO)1?({CODE})")
IN = re.compile(rf"IN({CODE})|({CODE})O?S?PERUNIT")
DAY_NAMES = ("day", "Datum", "valid from", "effective date", "rate date", "as of", "time period")
DAY = Time(
    "date", "Beside it, a column for each currency, with its units for one euro.", DAY_NAMES, required=True
)
BASE_NAMES = ("base currency", "currency denom", "Basiswährung")
RATE_NAMES = (
    *("exchange rate", "FX rate", "conversion rate", "Kurs", "Wechselkurs", "value", "OBS value", "rate to"),
    *(
        f"{lead} {words} {code}"
        for code in ("euro", "euros", "EUR", "USD", "GBP", "CHF")
        for lead in ("", "rate", "units", "value")
        for words in ("per", "for one", "in")
    ),
    *(f"{code} per unit" for code in ("euros", "EUR", "USD", "GBP", "CHF")),
)
WIDE = Format("ECB exchange rates", (DAY,), more_columns=rf"[A-Z]{{3}}|BASE(CURRENCY)?|{PAIR.pattern}")
LONG = Format(
    "List of exchange rates",
    (
        DAY,
        Number("rate", names=RATE_NAMES, required=True),
        Column("currency", names=("currency code", "code", "ccy", "Währung")),
        Column("base", names=BASE_NAMES),
        Column("from", names=("from currency", "source currency", "von")),
        Column("to", names=("to currency", "target", "target currency", "quote", "quote currency", "nach")),
        Column("pair", names=("currency pair", "symbol")),
        Number("units", names=("amount", "unit", "Einheit")),
    ),
)
# A unit of these has always been worth more than a euro. One of any other currency has been worth less,
# but for the dollar near parity and the franc, which are judged only far from it.
ABOVE_THE_EURO = {"BHD", "FKP", "GBP", "GIP", "JOD", "KWD", "OMR", "SHP", "CYP", "LVL", "MTL"}
UNDECIDED = {"KYD", "AZN"}
MARGINS = {"CHF": Decimal("1.15")}
USUAL_MARGIN = Decimal("1.05")
FIRST_YEAR_JUDGED = 2003  # Before it, the dollar was worth up to 1.21 euros.


class StatedRate(NamedTuple):
    """One unit of `one` buys `value` of `other`."""

    row: Row
    one: str
    other: str
    value: Decimal


def read_rates(table: Table) -> Iterator[tuple[date, StatedRate]]:
    read = _wide_row if table.layout.format is WIDE else _long_row
    codes = _Codes()
    if table.layout.unused:
        table.report.note(f"These columns are not used: {', '.join(table.layout.unused[:20])}.")
    for row in table:
        if not (when := row.time("date", required=True, zone=UTC)):
            continue
        rates = [rate for rate in read(row, when.date(), codes) if rate.one != rate.other]
        if not row.failed:
            yield from ((when.date(), rate) for rate in rates)


class _Codes:
    def __init__(self) -> None:
        self.own = Installation.load().currency
        self.known = {*CODES, *WITHDRAWN_CODES}

    def checked(self, row: Row, key: str, code: str) -> str:
        if code and code not in self.known and not is_currency(code):
            row.error(key, f"{code} is not an ISO 4217 currency code.")
        return code

    def of(self, row: Row, key: str) -> str:
        return self.checked(row, key, row.text(key).upper())


def _value(row: Row, key: str) -> Decimal | None:
    value = row.figure(key)
    if value is not None and not is_plausible_rate(value):
        row.error(key, IMPLAUSIBLE_RATE)
        return None
    return value


def _wide_row(row: Row, day: date, codes: _Codes) -> Iterator[StatedRate]:
    base = row.text("BASE").upper() or row.text("BASECURRENCY").upper()
    codes.checked(row, "BASE", base)
    for key in row.table.layout.positions:
        if key in ("date", "BASE", "BASECURRENCY") or (value := _value(row, key)) is None:
            continue
        if len(key) > 3:
            yield from _pair(row, day, key, key, value)
        elif key == (base or EURO) and value != 1:
            advice = "" if base else " For rates against another currency, name it in a column “base”."
            name = base or "euro"
            row.error(key, f"Rates must be units for one {name}, so its own is 1.{advice}")
        else:
            rate = StatedRate(row, base or EURO, codes.checked(row, key, key), value)
            yield _as_is_usual(rate, day, key) if base else rate


def _long_row(row: Row, day: date, codes: _Codes) -> Iterator[StatedRate]:
    currency, base, source, target = (codes.of(row, key) for key in ("currency", "base", "from", "to"))
    if (value := _value(row, "rate")) is None:
        if not row.failed:
            row.skip("It has no rate.")
        return
    if units := _value(row, "units"):
        value /= units
    heading = plain(row.table.heading("rate")).upper()
    if source and (other := target or currency or base):
        yield StatedRate(row, source, other, value)
    elif target and (one := base or currency):
        yield StatedRate(row, one, target, value)
    elif pair := row.text("pair"):
        yield from _pair(row, day, "pair", plain(pair).upper(), value)
    elif not currency:
        row.error("rate", "It names no currency. Add a column “currency”, or the columns “from” and “to”.")
    elif priced := IN.search(heading):
        yield StatedRate(row, currency, priced[1] or priced[2], value)
    elif per := PER.search(heading):
        yield StatedRate(row, per[1], currency, value)
    elif base:
        yield _as_is_usual(StatedRate(row, base, currency, value), day, "rate")
    elif currency != EURO or value != 1:
        yield from _without_direction(row, day, currency, value, codes.own)


def _pair(row: Row, day: date, key: str, name: str, value: Decimal) -> Iterator[StatedRate]:
    if not (pair := PAIR.fullmatch(name)):
        row.error(key, "It is not a pair of ISO 4217 currency codes, such as EUR/USD.")
    elif pair[2] == "PER":
        yield StatedRate(row, pair[3], pair[1], value)
    else:
        rate = StatedRate(row, pair[1], pair[3], value)
        yield rate if pair[2] else _as_is_usual(rate, day, key)


def _as_is_usual(rate: StatedRate, day: date, key: str) -> StatedRate:
    """A rate is for one unit of its base, or of a pair's first. Some write it the other way round."""
    if EURO in (rate.one, rate.other):
        is_per_euro = _is_per_euro(rate.other if rate.one == EURO else rate.one, rate.value, day)
        if is_per_euro is not None and is_per_euro != (rate.one == EURO):
            rate.row.error(
                key,
                f"This says that 1 {rate.one} buys {rate.value} {rate.other}, which seems the wrong way "
                "round. Say which way it is with the columns “from”, “to” and “rate”.",
            )
    return rate


def _without_direction(row: Row, day: date, currency: str, value: Decimal, own: str) -> Iterator[StatedRate]:
    """Only where the euro is the currency at home, and the rate can be read in only one way."""
    is_per_euro = _is_per_euro(currency, value, day) if own == EURO != currency else None
    if is_per_euro is None:
        home = own if own != currency else EURO
        row.error(
            "rate",
            f"It could be {currency} for one {home}, or {home} for one {currency}. "
            f"Name the column “per {home}” or “in {home}”, or use the columns “from”, “to” and “rate”.",
        )
        return
    way = f"{currency} for one euro" if is_per_euro else f"euros for one {currency}"
    row.table.report.note(f"By their size, the rates for {currency} are {way}.")
    yield StatedRate(row, EURO, currency, value) if is_per_euro else StatedRate(row, currency, EURO, value)


def _is_per_euro(currency: str, value: Decimal, day: date) -> bool | None:
    """Whether the value is units for one euro, or euros for one unit. None if both are possible."""
    is_near_parity = max(value, 1 / value) <= MARGINS.get(currency, USUAL_MARGIN)
    if is_near_parity or currency in (EURO, *UNDECIDED) or day.year < FIRST_YEAR_JUDGED:
        return None
    return (value < 1) == (currency in ABOVE_THE_EURO)
