"""A replay's answer in sentences, which state a loss as plainly as a gain. Every cost is a full cost."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from core.money import format_money, format_rate
from core.text import count

RIVALS = {"tuned": "the best tuned rule", "backfill": "backfill", "quota": "quotas"}


def verdict(answer: dict[str, Any]) -> Iterator[str]:
    ours, currency = answer["policies"]["optimize"], answer["currency"]

    def money(amount: float) -> str:
        return format_money(amount, currency)

    def compared(one: dict[str, Any], other: dict[str, Any]) -> str:
        cost, base = one["full_cost"], other["full_cost"]
        if cost == base:
            return f"{money(cost)} in all, the same as"
        gap = round(abs(cost - base), 2)
        share = f" ({gap / base:.1%})" if base else ""
        return f"{money(cost)} in all, {money(gap)}{share} {'less' if cost < base else 'more'} than"

    for name, label in RIVALS.items():
        other = answer["policies"][name]
        yield (
            f"With waiting counted, gpuplan costs {compared(ours, other)} {label}. "
            f"It rents for {money(ours['rent'])} against {money(other['rent'])}, "
            f"misses {count(ours['missed'], 'deadline')} against {other['missed']:,}, "
            f"and jobs wait {ours['mean_wait_hours']:.1f} h against {other['mean_wait_hours']:.1f} h."
        )
    for name, fleet in answer["fleets"].items():
        act = {"buy": "Buying", "commit": "Committing to"}[name]
        price = format_rate(Decimal(str(fleet["price_per_gpu_hour"])), currency)
        sentence = (
            f"{act} {added_in_words(fleet)} for {price} a GPU hour "
            f"costs {compared(fleet, ours)} going on renting."
        )
        if fleet["missed"] != ours["missed"]:
            sentence += f" It misses {count(fleet['missed'], 'deadline')} against {ours['missed']:,}."
        yield sentence


def added_in_words(fleet: dict[str, Any]) -> str:
    """Such as `64 B200 at Oslo (a new site)`. Replays stored by the last release name no type and no site."""
    words = f"{fleet['gpus']:,} {fleet.get('gpu_type', 'GPUs')}"
    if site := fleet.get("site"):
        words += f" at {site} (a new site)" if fleet["is_new_site"] else f" at {site}"
    return words
