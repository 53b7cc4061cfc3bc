"""Imports the European Central Bank's reference rates: a row for each day, a column for each currency."""

from collections.abc import Iterator
from datetime import UTC, date
from decimal import Decimal
from itertools import groupby

from core.currency_codes import WITHDRAWN_CODES, is_currency
from core.imports.formats import Format
from core.imports.importers import Importer
from core.imports.report import Outcome
from core.imports.tables import Table
from core.models import Role, User
from core.services import audit
from fleet.importers.quote_formats import Time
from fleet.models import ExchangeRate

DAY = Time(
    "date",
    "Beside it, a column for each currency, with its units for one euro.",
    ("day", "Datum"),
    required=True,
)


class RateImporter(Importer):
    kind, label, role = "rates", "Exchange rates", Role.ADMIN
    about = "The European Central Bank's eurofxref file, for one day or its whole history."
    formats = (Format("ECB exchange rates", (DAY,), more_columns="[A-Z]{3}"),)
    shown = ("date", "rates")
    examples = ({"date": "2000-01-01", "USD": "1.2345", "GBP": "0.6789"},)

    def begin(self) -> None:
        self.days: dict[date, tuple[int, dict[str, Decimal]]] = {}

    def read(self, table: Table) -> None:
        currencies = [key for key in table.layout.positions if key != "date"]
        unknown = {code for code in set(currencies) - WITHDRAWN_CODES if not is_currency(code)}
        for row in table:
            day = row.time("date", required=True, zone=UTC)
            rates = {currency: rate.value for currency in currencies if (rate := row.amount(currency))}
            for currency, value in rates.items():
                if not Decimal("1e-9") < value < 10**9:
                    row.error(currency, "A rate must be above 0, and below a thousand million.")
            for currency in sorted(unknown & rates.keys()):
                row.error(currency, f"{currency} is not an ISO 4217 currency code.")
            if rates.pop("EUR", 1) != 1:
                row.error("EUR", "Rates must be units for one euro, so the euro's own is 1.")
            if row.failed or day is None:
                continue
            number, earlier = self.days.setdefault(day.date(), (row.number, {}))
            if any(earlier.get(currency, rate) != rate for currency, rate in rates.items()):
                row.error("date", f"Row {number} has other rates for the same day.")
            earlier |= rates

    def compare(self) -> None:
        span = min(self.days, default=date.min), max(self.days, default=date.min)
        rows = ExchangeRate.objects.filter(day__range=span).values_list("day", "currency", "per_euro")
        stored = {(day, currency): rate for day, currency, rate in rows}
        self.fresh: list[ExchangeRate] = []
        for day, (number, rates) in self.days.items():
            differing = [code for code, rate in rates.items() if stored.get((day, code)) != rate]
            self.fresh += [ExchangeRate(day=day, currency=code, per_euro=rates[code]) for code in differing]
            outcome: Outcome = "changed" if any((day, code) in stored for code in rates) else "new"
            self.report.record(outcome if differing else "unchanged", number, date=day, rates=rates)
        self.report.summary["first_date"] = str(min(self.days, default=""))
        self.report.summary["last_date"] = str(max(self.days, default=""))

    def apply(self) -> None:
        ExchangeRate.objects.bulk_create(
            self.fresh, update_conflicts=True, unique_fields=["currency", "day"], update_fields=["per_euro"]
        )
        if self.fresh:
            audit.announce(ExchangeRate(), by=self.by, now=self.now)

    @classmethod
    def export(cls, user: User) -> Iterator[dict[str, object]]:
        rows = ExchangeRate.objects.values_list("day", "currency", "per_euro")
        for day, rates in groupby(rows, lambda row: row[0]):
            yield {"date": day, **{currency: rate for _, currency, rate in rates}}
