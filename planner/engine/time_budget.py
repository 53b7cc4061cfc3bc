"""Divides a solve's limit, in seconds or iterations, among its stages."""

import math
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

from planner.engine.problem import Ints, Problem

# An iteration is about the work of one ruin-and-recreate move. This rate only sizes the stages of a
# timed solve; they still end by the clock.
ITERATIONS_PER_SECOND = 60_000
# With fewer iterations than this, setting up CP-SAT, a dive or a subproblem takes longer than the search.
BRIEF_ITERATIONS = 2_500


class WorkClock:
    """How much of the solve's time and iterations one worker has used."""

    def __init__(
        self, began: float, seconds: float | None, iterations: int | None, halt: threading.Event
    ) -> None:
        self.began, self.seconds, self.iterations, self.halt = began, seconds, iterations, halt
        self.spent = 0.0
        by_time = math.inf if seconds is None else seconds * ITERATIONS_PER_SECOND
        self.total = max(1.0, min(by_time, math.inf if iterations is None else iterations))

    def used(self) -> float:
        """The share that is used up: 1 or more at the end."""
        if self.halt.is_set() or self.seconds == 0 or self.iterations == 0:
            return math.inf
        by_time = (time.monotonic() - self.began) / self.seconds if self.seconds else 0.0
        return max(by_time, self.spent / self.iterations if self.iterations else 0.0)

    @property
    def expired(self) -> bool:
        return self.used() >= 1

    @property
    def is_brief(self) -> bool:
        return self.total < BRIEF_ITERATIONS

    def timebox(self, share: float, at_most: float = math.inf) -> "Timebox":
        """The next `share` of the solve, or `at_most` iterations' worth if that is less."""
        used = min(self.used(), 1.0)
        return Timebox(self, used, min(1.0, used + min(share, at_most / self.total)))


@dataclass(frozen=True)
class Timebox:
    """A stage's part of the solve: from the share `first` of the limit up to the share `last`."""

    clock: WorkClock
    first: float
    last: float

    @property
    def iterations(self) -> float:
        """About how many iterations fit in."""
        return (self.last - self.first) * self.clock.total

    @property
    def achievable(self) -> float:
        """How many iterations fit in at the pace so far, which a slow or busy processor lowers."""
        used = self.clock.used()
        return (self.last - self.first) * self.clock.spent / used if 0 < used < 1 else self.iterations

    def spend(self, iterations: float) -> None:
        self.clock.spent += iterations

    def progress(self) -> float:
        """From 0 to 1."""
        used = self.clock.used()
        return 1.0 if used >= self.last else (used - self.first) / (self.last - self.first)

    @property
    def expired(self) -> bool:
        return self.progress() >= 1

    def part(self, share: float) -> "Timebox":
        """The next `share` of what is left of this timebox."""
        used = min(self.clock.used(), self.last)
        return Timebox(self.clock, used, used + share * (self.last - used))


def batches(problem: Problem, jobs: Ints, pools_tried: int | None = None) -> Iterator[Ints]:
    """`jobs` in pieces that keep a kernel call short, so that a solve can stop at any time."""
    pools = min(len(problem.options) / max(1, len(problem.jobs)), pools_tried or math.inf)
    pauses = min(problem.max_pauses, 8)
    size = max(1, int(1e7 / (max(1.0, pools) * problem.slots**1.5 * (1 if pools_tried else pauses))))
    return (jobs[first : first + size] for first in range(0, len(jobs), size))
