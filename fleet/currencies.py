"""Converting between currencies, only ever at a stored, dated rate."""

from dataclasses import dataclass
from datetime import date
from decimal import Decimal

from core.prepared import prepared
from fleet.models import ExchangeRate

PLACES = Decimal("1e-9")


@dataclass(frozen=True)
class Conversion:
    factor: Decimal
    note: str = ""
    day: date | None = None  # of the older of the two rates; None for the same currency

    def of(self, amount: Decimal) -> Decimal:
        return amount if self.factor == 1 else (amount * self.factor).quantize(PLACES)


class Converter:
    """Converts into one currency, at the last rates on or before a day, crossing through the euro."""

    def __init__(self, currency: str, day: date) -> None:
        self.currency, self.day = currency, day
        self.known: dict[str, Conversion | None] = {currency: Conversion(Decimal(1))}

    def conversion(self, currency: str) -> Conversion | None:
        """Return the conversion from `currency`, or None if a rate is missing."""
        if currency not in self.known:
            source, target = self._rate(currency), self._rate(self.currency)
            self.known[currency] = None
            if source and target:
                factor, day = target.per_euro / source.per_euro, min(source.day, target.day)
                note = f"1 {currency} = {factor:.6g} {self.currency}, at the rate of {day}"
                self.known[currency] = Conversion(factor, note, day)
        return self.known[currency]

    def _rate(self, currency: str) -> ExchangeRate | None:
        if currency == "EUR":
            return ExchangeRate(day=self.day, currency="EUR", per_euro=Decimal(1))
        return prepared(ExchangeRate).filter(currency=currency, day__lte=self.day).order_by("-day").first()
