"""The model proposes plans, and the scheduler checks them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from planner.capacity.check import Check, Checker
from planner.capacity.forecast import Costs, Forecast
from planner.capacity.optimizer import best_steps
from planner.capacity.options import Steps
from planner.capacity.weeks import Week

Progress = Callable[[float], object]
# The scheduler overrules the model only with this share of the cost, and if the weeks agree.
LEAST_GAIN = 0.01
# Once the two differ by this share of the cost, the model's choice has no such advantage.
FAR_APART = 0.1
# If jobs leave gaps of this share of the capacity, a plan that allows for them is checked.
NOTABLE_GAPS = 0.05


class Correction(NamedTuple):
    """Factors for the model, which knows no queue and no job sizes."""

    rent: float = 1
    usable_share: float = 1

    def of(self, forecast: Forecast) -> Forecast:
        """Less usable capacity is the same as more load at a lower price."""
        demand = forecast.with_demand(1 / self.usable_share)
        return demand.with_rent(self.rent * self.usable_share)


# Jobs that wait for own GPUs make the model's rent too high. The price of that waiting makes it too low.
CHEAP_RENT, DEAR_RENT = Correction(0.7), Correction(1.4)
UNCORRECTED = Correction()


@dataclass(frozen=True)
class Candidate:
    steps: Steps
    costs: Costs
    check: Check | None = None
    correction: Correction = UNCORRECTED  # with which the model has proposed it

    @property
    def checked_total(self) -> float:
        """The model's total with the scheduler's corrections, which include the price of waiting."""
        assert self.check
        least = -float(self.costs.rent.sum()) + self.check.waiting_cost
        return self.costs.total + max(least, float(self.check.corrections.mean()))

    @property
    def gap(self) -> float:
        """By what share the scheduler's money is above the model's."""
        assert self.check
        total = self.costs.total
        return (self.checked_total - self.check.waiting_cost - total) / abs(total) if total else 0

    def is_clearly_cheaper_than(self, other: "Candidate") -> bool:
        assert self.check and other.check
        differences = other.check.corrections - self.check.corrections
        error = float(differences.std(ddof=1)) / math.sqrt(len(differences))
        gain = other.checked_total - self.checked_total
        do_weeks_agree = gain > 2 * error or differences.min() + other.costs.total - self.costs.total > 0
        return bool(
            gain > LEAST_GAIN * abs(other.costs.total) and (do_weeks_agree or abs(other.gap) > FAR_APART)
        )


def part_of(on_progress: Progress, start: float, end: float) -> Progress:
    return lambda share: on_progress(start + share * (end - start))


def checked_candidates(
    forecast: Forecast, weeks: Sequence[Week], checker: Checker, on_progress: Progress
) -> list[Candidate]:
    """The model's best plan comes first. Going on as now is among them."""
    corrections: dict[Steps, Correction] = {}

    def propose(correction: Correction, steps: Steps | None = None) -> Steps:
        steps = best_steps(correction.of(forecast)) if steps is None else steps
        corrections.setdefault(steps, correction)
        checker.begin(forecast, steps, weeks)
        return steps

    first = propose(UNCORRECTED)
    propose(CHEAP_RENT)
    checker.begin(forecast, forecast.as_now, weeks)
    usable = checker.check(forecast, first, weeks, part_of(on_progress, 0, 0.25)).usable_share
    propose(Correction(usable_share=usable) if usable <= 1 - NOTABLE_GAPS else DEAR_RENT)
    propose(CHEAP_RENT, forecast.as_now)
    candidates = []
    for number, (steps, correction) in enumerate(corrections.items()):
        show = part_of(on_progress, max(1, number) / 4, (number + 1) / 4)
        check = checker.check(forecast, steps, weeks, show)
        candidates.append(Candidate(steps, forecast.costs(steps), check, correction))
    return candidates


def advised(candidates: Sequence[Candidate]) -> Candidate:
    first, *others = candidates
    better = (each for each in others if each.is_clearly_cheaper_than(first))
    return min(better, key=lambda each: each.checked_total, default=first)
