"""What an hour of a GPU costs while it idles: its rent, or for an own one, power and ownership."""

from datetime import datetime
from decimal import Decimal
from functools import cached_property

from django.db.models import Q

from core.models import Installation
from core.money import to_fine, total
from core.slots import Instant, instant
from fleet.currencies import Converter
from fleet.models import Quote
from fleet.tariff import Tariff
from planner.models import IdleCost, Rental
from planner.runs.estimates import prepaid_rates


class IdlePrices:
    """In the installation's currency. None is a price that nobody has given."""

    def __init__(self) -> None:
        self.currency = Installation.load().currency
        self.own = {cost.gpu_type_id: cost.hourly for cost in IdleCost.objects.all()}

    @cached_property
    def prepaid(self) -> dict[int, Decimal]:
        quotes = Quote.objects.exclude(commitment=None).select_related("commitment").defer("forecast")
        return prepaid_rates(quotes, self.currency)

    def of_run(self, tariff: Tariff | None, gpu_type_id: int, start: Instant, end: Instant) -> Decimal | None:
        """The mean price from `start` to `end`, without the spot surcharge, which nobody is billed."""
        if tariff is None:
            return self.own.get(gpu_type_id)
        end = max(end, start + 1)
        paid = total(
            (self.prepaid.get(offer.quote_id, 0) if offer.is_prepaid else offer.price_per_gpu_hour)
            * Decimal(until - since)
            for offer, since, until in tariff.stretches(start, end)
        )
        return to_fine(paid / (end - start))

    def of_rental(self, rental: Rental, now: datetime) -> Decimal | None:
        """The price of its last run, or else the quoted one, if all quotes that may apply agree."""
        at = min(now, rental.released_at or now)
        if (run := rental.runs.first()) and (tariff := Tariff.from_json(run.tariff)):
            return self.of_run(tariff, 0, instant(at), instant(at))
        quotes = Quote.objects.filter(
            Q(valid_until=None) | Q(valid_until__gte=at),
            Q(purchase=rental.purchase) if rental.purchase else Q(),
            valid_from__lte=at,
            site__provider=rental.provider_id,
            gpu_type=rental.gpu_type_id or 0,
            commitment=None,
        )
        if len(quoted := set(quotes.values_list("price_per_gpu_hour", "currency"))) != 1:
            return None
        price, currency = quoted.pop()
        conversion = Converter(self.currency, at.date()).conversion(currency)
        return conversion.of(price) if conversion else None
