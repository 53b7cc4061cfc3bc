"""When a job on spot waits, moves to on demand, and comes back."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

MOST_INTERRUPTIONS = 3


class Use(StrEnum):
    NONE = "none"
    SPOT = "spot"
    ON_DEMAND = "on_demand"


@dataclass(frozen=True)
class Situation:
    """What is known about one job now. All times are in seconds."""

    work_left: float
    work_done: float
    elapsed: float
    time_left: float
    changeover: float
    look_again: float
    price_ratio: float
    current: Use
    spot_is_available: bool
    stints: Sequence[tuple[float, float]] = ()
    most_interruptions: int = MOST_INTERRUPTIONS


def choose(situation: Situation) -> Use:
    """What the job should run on until the next decision."""
    s = situation
    if s.work_left <= 0:
        return Use.NONE
    if s.current is Use.SPOT and s.spot_is_available:
        return Use.SPOT
    slack = s.time_left - s.work_left
    if slack < 2 * s.changeover + s.look_again or s.price_ratio <= 1:
        return Use.ON_DEMAND
    if s.spot_is_available:
        return Use.SPOT
    if s.current is Use.ON_DEMAND:
        return Use.ON_DEMAND
    if math.isinf(slack):
        return Use.NONE
    behind = s.work_done * s.time_left < s.work_left * s.elapsed
    return Use.ON_DEMAND if behind else Use.NONE
