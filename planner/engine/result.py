"""What a solve reports, while it runs and when it ends."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from planner.engine.checker import Score
from planner.engine.plan import SlotPlacement

Stage = Literal["start", "price", "settle", "polish", "done"]
StopReason = Literal["optimal", "stalled", "time", "iterations", "cancelled"]


@dataclass(frozen=True)
class Progress:
    """The best plan so far: its cost and its missed deadlines, all priorities together."""

    seconds: float
    stage: Stage
    cost: float
    lower_bound: float | None
    missed: int


@dataclass(frozen=True)
class Result:
    """A plan that the checker accepts, and how far to trust it.

    No plan that is at least as punctual costs less than `lower_bound`, which is None if no bound was proven.
    `slot_prices` maps each pool to its shadow price in each slot: the value of one more GPU, per hour.
    """

    placements: tuple[SlotPlacement, ...]
    score: Score
    lower_bound: float | None
    slot_prices: Mapping[str, list[float]]
    seconds: float
    seed: int
    stopped_by: StopReason
    history: tuple[Progress, ...] = ()

    @property
    def gap(self) -> float | None:
        """The most that the plan can cost above the best possible, as a share: 0.021 is 2.1 %."""
        if self.lower_bound is None:
            return None
        excess = self.score.cost - self.lower_bound
        if excess <= 1e-9 * max(1.0, self.lower_bound):
            return 0.0
        return excess / self.lower_bound if self.lower_bound > 0 else None
