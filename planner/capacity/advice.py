"""The model proposes plans, and the scheduler checks them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from planner.capacity.check import Check, Checker
from planner.capacity.forecast import Costs, Forecast
from planner.capacity.optimizer import best_steps
from planner.capacity.options import Steps
from planner.capacity.weeks import Week

Progress = Callable[[float], object]
# The model knows no queue and no job sizes. Waiting makes its rent too high, and GPUs that no job fits too
# low. So the plans for these multiples of the rent are checked too.
RENT_FACTORS = (0.7, 1.4)
# The scheduler overrules the model only with this share of the cost, and two standard errors.
LEAST_GAIN = 0.01


@dataclass(frozen=True)
class Candidate:
    steps: Steps
    costs: Costs
    check: Check | None = None
    rent_factor: float = 1  # at which the model has proposed it

    @property
    def checked_total(self) -> float:
        """The model's total with the scheduler's corrections, which include the price of waiting."""
        assert self.check
        least = -float(self.costs.rent.sum()) + self.check.waiting_cost
        return self.costs.total + max(least, float(self.check.corrections.mean()))

    def is_clearly_cheaper_than(self, other: "Candidate") -> bool:
        assert self.check and other.check
        differences = other.check.corrections - self.check.corrections
        error = float(differences.std(ddof=1)) / math.sqrt(len(differences))
        return other.checked_total - self.checked_total > max(LEAST_GAIN * other.checked_total, 2 * error)


def part_of(on_progress: Progress, start: float, end: float) -> Progress:
    return lambda share: on_progress(start + share * (end - start))


def checked_candidates(
    forecast: Forecast, weeks: Sequence[Week], checker: Checker, on_progress: Progress
) -> list[Candidate]:
    """The model's best plan comes first. Going on as now is among them."""
    plans: dict[Steps, float] = {}
    for factor in (1, *RENT_FACTORS):
        plans.setdefault(best_steps(forecast.with_rent(factor)), factor)
    plans.setdefault(forecast.as_now, min(RENT_FACTORS))
    shares = [part_of(on_progress, n / len(plans), (n + 1) / len(plans)) for n in range(len(plans))]
    return [
        Candidate(steps, forecast.costs(steps), checker.check(forecast, steps, weeks, share), plans[steps])
        for steps, share in zip(plans, shares, strict=True)
    ]


def advised(candidates: Sequence[Candidate]) -> Candidate:
    first, *others = candidates
    better = (each for each in others if each.is_clearly_cheaper_than(first))
    return min(better, key=lambda each: each.checked_total, default=first)
