"""Whether the prices that plans may use are current, provider by provider."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from core.models import Installation
from core.text import count
from fleet.currencies import Converter
from fleet.models import FleetDefaults, Provider, Quote
from fleet.models.quotes import POOL_KEY
from fleet.quote_schedule import ends_after

WARNING_DAYS = 7


@dataclass(frozen=True)
class Freshness:
    provider: Provider
    num_offers: int
    seen_at: datetime | None
    problems: list[str]


def price_freshness(now: datetime) -> list[Freshness]:
    """Check the quotes in the allowed regions of each allowed provider. Commitments have fixed prices."""
    stale_days = FleetDefaults.load().stale_days
    stale, soon = now - timedelta(days=stale_days), now + timedelta(days=WARNING_DAYS)
    converter = Converter(Installation.load().currency, now.date())
    listed = Quote.objects.filter(not_planned="", site__is_allowed=True, commitment=None)
    columns = (*POOL_KEY, "site__provider", "gpu_type__speed", "observed_at", "valid_until", "currency")
    grouped: defaultdict[int, defaultdict[object, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for quote in listed.filter(ends_after("valid_until", now)).values_list(*columns, named=True):
        grouped[quote.site__provider][quote[: len(POOL_KEY)]].append(quote)
    commitments = Quote.objects.filter(commitment__ends_at__gt=now)
    rows = []
    for provider in Provider.objects.filter(is_allowed=True, sites__is_allowed=True).distinct():
        offers = list(grouped[provider.pk].values())
        seen = [max(quote.observed_at for quote in offer) for offer in offers]
        ending = (all(each.valid_until and each.valid_until < soon for each in offer) for offer in offers)
        counts = {
            f"not seen for over {count(stale_days, 'day')}": sum(at < stale for at in seen),
            f"ending within {WARNING_DAYS} days": sum(ending),
            "for a GPU type without a speed": sum(offer[0].gpu_type__speed is None for offer in offers),
        }
        problems = [f"{count(number, 'offer')} {words}" for words, number in counts.items() if number]
        for currency in sorted({quote.currency for offer in offers for quote in offer}):
            if not (conversion := converter.conversion(currency)):
                problems.append(f"No exchange rate for {currency}")
            elif conversion.day and conversion.day < stale.date():
                problems.append(f"The exchange rate for {currency} is of {conversion.day}")
        if not offers and not commitments.filter(site__provider=provider).exists():
            problems.append("No valid price")
        rows.append(Freshness(provider, len(offers), max(seen, default=None), problems))
    return rows
