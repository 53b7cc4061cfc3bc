"""The rules that gpuplan is compared with. rule_simulator.py plays them."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import Any

from core.slots import HOUR
from core.text import duration

TIMER_HOURS = (0, 0.5, 1, 2, 4, 8, 24)
STARBURST_FACTORS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3)
DEADLINE_MARGINS = (1, 1.5, 2.5)


@dataclass(frozen=True)
class Rule:
    """Jobs take own GPUs in the queue's order, and are rented when they have waited too long."""

    # A job waits this long, plus this many hours for each of its estimated GPU hours.
    timer_hours: float = math.inf
    starburst_factor: float = 0.0
    smallest_first: bool = False
    # This many waiting jobs reserve their first free start, which the later ones must not delay.
    reservations: int = 0
    # A job is rented while this multiple of its estimate still meets its deadline. With `uses_slack`,
    # a job with a deadline is rented no sooner.
    deadline_margin: float = 1.5
    uses_slack: bool = False
    # If set, a job is rented as soon as its first free start is further off, or too late for its deadline.
    longest_wait: int | None = None
    home_only: bool = False

    def __str__(self) -> str:
        if self.starburst_factor:
            wait = f"after {duration(100 * self.starburst_factor * HOUR)} for each 100 GPU hours"
        else:
            wait = f"after {duration(self.timer_hours * HOUR)}" if self.timer_hours else "at once"
        order = "smallest first" if self.smallest_first else "in order of arrival"
        head = ", with a reservation for the first" if self.reservations else ""
        latest = "only" if self.uses_slack else "at the latest"
        return (
            f"it takes jobs {order}{head}, and rents one that finds no room {wait}; one with a deadline "
            f"{latest} when {self.deadline_margin:.0%} of its estimate is left"
        )


BACKFILL = Rule(reservations=50, deadline_margin=1, longest_wait=HOUR)
QUOTA = replace(BACKFILL, home_only=True)

_WAITS: list[dict[str, Any]] = [
    *({"timer_hours": hours, "starburst_factor": 0.0} for hours in TIMER_HOURS),
    *({"timer_hours": 0, "starburst_factor": factor} for factor in STARBURST_FACTORS),
]
_OTHER_SETTINGS: list[dict[str, Any]] = [
    dict(zip(("smallest_first", "reservations", "deadline_margin", "uses_slack"), values, strict=True))
    for values in product((True, False), (0, 1), DEADLINE_MARGINS, (False, True))
]
MOST_TRIALS = 2 * len(_WAITS) + len(_OTHER_SETTINGS)


def tuned(rank: Callable[[Rule], tuple[int, float]]) -> Rule:
    """The timer or Starburst rule of the lowest rank, by coordinate descent on the grid of settings."""
    known = cache(rank)

    def best_of(rule: Rule, changes: Iterable[dict[str, Any]]) -> Rule:
        return min((replace(rule, **change) for change in changes), key=known)

    first = Rule(smallest_first=True, deadline_margin=DEADLINE_MARGINS[-1])
    return best_of(best_of(best_of(first, _WAITS), _OTHER_SETTINGS), _WAITS)
