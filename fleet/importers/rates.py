"""Imports exchange rates. Whatever a sheet states them against, they are stored as units for one euro."""

from collections.abc import Iterator
from datetime import date
from decimal import Context, Decimal
from itertools import groupby

from core.imports.importers import Importer
from core.imports.report import Outcome
from core.imports.tables import Table
from core.models import Role, User
from core.services import audit
from fleet.importers.rate_formats import EURO, LONG, WIDE, StatedRate, read_rates
from fleet.models import ExchangeRate
from fleet.models.quotes import IMPLAUSIBLE_RATE, is_plausible_rate

DERIVED = Context(prec=12)
# Rates that are rounded, or crossed through another currency, agree only this far.
TOLERANCE = Decimal("0.01")


class RateImporter(Importer):
    kind, label, role = "rates", "Exchange rates", Role.ADMIN
    about = "The European Central Bank's eurofxref file, or a sheet with a row for each day or for each rate."
    formats = (WIDE, LONG)
    shown = ("date", "rates")
    examples = ({"date": "2000-01-01", "USD": "1.2345", "GBP": "0.6789"},)

    def begin(self) -> None:
        self.stated: dict[date, dict[tuple[str, str], StatedRate]] = {}

    def read(self, table: Table) -> None:
        for day, rate in read_rates(table):
            first = self.stated.setdefault(day, {}).setdefault((rate.one, rate.other), rate)
            if first.value != rate.value:
                rate.row.error("date", f"Row {first.row.number} has other rates for the same day.")

    def compare(self) -> None:
        self.days: dict[date, tuple[int, dict[str, Decimal]]] = {}
        for day, stated in sorted(self.stated.items()):
            first = next(iter(stated.values()))
            self.days[day] = (first.row.number, self._per_euro(day, list(stated.values())))
        self.days = {day: self.days[day] for day in self.stated}
        if not self.days and not self.report.errors:
            self.report.error(
                f"No rate was read from {self.name}. It needs a column for each currency, named by its code, "
                "or the columns date, from, to and rate."
            )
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

    def _per_euro(self, day: date, stated: list[StatedRate]) -> dict[str, Decimal]:
        """Cross each rate with one that is known, those against the euro first."""
        known = {EURO: Decimal(1)}
        earlier: dict[str, Decimal] = {}  # from another day, or stored
        waiting = sorted(stated, key=lambda rate: (rate.one != EURO, rate.other != EURO), reverse=True)
        while waiting:
            links = earlier | known if earlier else known
            linked = (each for each in reversed(waiting) if each.one in links or each.other in links)
            if not (rate := next(linked, None)):
                if found := self._earlier_rate(day, waiting[-1]):
                    earlier |= found
                    continue
                rate = waiting.pop()
                rate.row.error("", f"It needs a rate between {rate.one} and the euro, on or before {day}.")
                continue
            waiting.remove(rate)
            if rate.one not in links:
                code, value = rate.one, DERIVED.divide(links[rate.other], rate.value)
            else:
                code = rate.other
                value = rate.value if rate.one == EURO else DERIVED.multiply(links[rate.one], rate.value)
            if not is_plausible_rate(value):
                rate.row.error("", IMPLAUSIBLE_RATE)
            elif abs(known.setdefault(code, value) / value - 1) > TOLERANCE:
                rate.row.error("", f"The rate from {rate.one} to {rate.other} contradicts the day's others.")
        return {code: value for code, value in known.items() if code != EURO}

    def _earlier_rate(self, day: date, rate: StatedRate) -> dict[str, Decimal]:
        """The last rate for one of its currencies, of this file's earlier days or of those stored."""
        for code in (rate.one, rate.other):
            stored = ExchangeRate.objects.filter(currency=code, day__lte=day).values_list("day", "per_euro")
            found = dict(stored[:1]) | {
                at: rates[code] for at, (_, rates) in self.days.items() if code in rates
            }
            if found:
                self.report.note(f"Rates against {code} are crossed with its last rate against the euro.")
                return {code: found[max(found)]}
        return {}
