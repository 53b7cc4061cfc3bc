"""How far demand and rents can move before the advice changes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from planner.capacity.advice import Candidate
from planner.capacity.forecast import Forecast
from planner.capacity.optimizer import best_steps
from planner.capacity.options import Steps

# The advice changes once another plan gains this share of the cost on it. Any change moves a node or two.
MARGIN = 0.02
FALLS, RISES = range(-5, -100, -5), (*range(5, 100, 5), *range(100, 301, 25))
Driver = Literal["demand", "rent"]
DIRECTIONS: Sequence[tuple[Driver, Sequence[int]]] = [
    ("demand", FALLS),
    ("demand", RISES),
    ("rent", FALLS),
    ("rent", RISES),
]
# The comparison is with a margin of 2 %, which the solver's first answers are well within.
QUICK_NODES = 1


@dataclass(frozen=True)
class TippingPoint:
    """Changes are in per cent. None: not within `limit`."""

    driver: Driver
    limit: int
    other_plan_at: int | None
    other_plan: Steps
    as_now_at: int | None  # where going on as now becomes cheaper than the advice


def tipping_point(
    forecast: Forecast, advice: Candidate, driver: Driver, changes: Sequence[int]
) -> TippingPoint:
    plans: dict[int, Steps] = {}

    def changed(percent: int) -> Forecast:
        return (forecast.with_demand if driver == "demand" else forecast.with_rent)(1 + percent / 100)

    def regret(percent: int) -> float:
        then = advice.correction.of(changed(percent))
        plans[percent] = best_steps(then, nodes=QUICK_NODES)
        return 1 - then.costs(plans[percent]).total / (then.costs(advice.steps).total or 1)

    def is_loss(percent: int) -> bool:
        then = changed(percent)
        return then.costs(advice.steps).total > then.costs(forecast.as_now).total

    # There is a regret from the start if the scheduler chose to go on as now against the model.
    allowed = MARGIN + max(0, regret(0))
    other_at = _first(changes, lambda percent: regret(percent) > allowed)
    as_now_at = None if is_loss(0) else next(filter(is_loss, changes), None)
    return TippingPoint(driver, changes[-1], other_at, plans[other_at] if other_at else (), as_now_at)


def _first(changes: Sequence[int], holds: Callable[[int], bool]) -> int | None:
    """By doubling and then halving. The near changes come first, since regret can fade far out."""
    low, high = -1, 1
    while not holds(changes[high]):
        if high == len(changes) - 1:
            return None
        low, high = high, min(2 * high + 1, len(changes) - 1)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if holds(changes[middle]) else (middle, high)
    return changes[high]
