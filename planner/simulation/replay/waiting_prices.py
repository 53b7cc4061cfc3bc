"""What the prices of waiting buy: the recent jobs, replayed at several levels of both."""

from datetime import datetime
from decimal import Decimal
from typing import Any

from core.imports.errors import Unreadable
from core.money import to_cents
from core.slots import DAY, Instant
from planner.models import PlanningRules
from planner.simulation.replay.comparison import Progress
from planner.simulation.replay.live import play_live
from planner.simulation.replay.outcome import costs_of, waits_of
from planner.simulation.replay.recent_jobs import DAYS, recent_jobs
from planner.simulation.replay.workload import MAX_JOBS

MULTIPLES = tuple(map(Decimal, ("0.1", "0.3", "1", "3", "10")))
MOST_PRICE, MOST_PERCENT = Decimal(10**6), 10_000
# Jobs are played on after the last arrival. Rent that a low price only puts off must not count as saved.
DAYS_TO_DRAIN = 14


def levels_around(rules: PlanningRules) -> list[tuple[Decimal, int]]:
    """Settings of the two rules, from low to high. Nothing is a multiple of zero, so defaults stand in."""
    current = (rules.wait_price, rules.wait_value_percent)
    base = rules if any(current) else PlanningRules()
    others = (
        (
            min(MOST_PRICE, to_cents(base.wait_price * each)),
            min(MOST_PERCENT, round(base.wait_value_percent * each)),
        )
        for each in MULTIPLES
        if each != 1 or base is not rules
    )
    return sorted({current, *others})


def compare_prices(now: datetime, on_progress: Progress = lambda share: None) -> dict[str, Any]:
    rules = PlanningRules.load()
    simulated, arrivals = recent_jobs(now, rules)
    if len(arrivals) > MAX_JOBS:
        raise Unreadable(f"The last {DAYS} days have {len(arrivals):,} jobs, and the limit is {MAX_JOBS:,}.")
    levels, rows = levels_around(rules) if arrivals else [], list[dict[str, Any]]()
    start = simulated.empty.now
    end = start + (DAYS + DAYS_TO_DRAIN) * DAY

    def advance(at: Instant) -> None:
        first, last = arrivals[0].submit, arrivals[-1].submit + DAY
        on_progress((len(rows) + min(1, max(0, at - start - first) / (last - first))) / len(levels))

    for price, percent in levels:
        priced = simulated.with_rules(wait_price=float(price), wait_value_share=percent / 100)
        played = play_live(priced, arrivals, until=end, on_progress=advance)
        costs = costs_of(played, priced, end)
        row = {"wait_price": float(price), "wait_value_percent": percent}
        rows.append(
            row | {key: costs[key] for key in ("rent", "deadlines", "missed")} | waits_of(played, end)
        )
    return {"currency": simulated.empty.currency, "days": DAYS, "jobs": len(arrivals), "levels": rows}
