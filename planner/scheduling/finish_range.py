"""When a job may finish, given how uncertain its run time is and how long it has run."""

import math
from statistics import NormalDist
from typing import NamedTuple

from core.slots import FOREVER, SLOT, Instant

_NORMAL = NormalDist()
_LEAST_TAIL = 1e-12


class FinishRange(NamedTuple):
    p10: Instant
    p90: Instant


def finish_range(
    start: Instant, finish: Instant, seconds: float, spread: float, now: Instant
) -> FinishRange | None:
    """The 10th and 90th percentile of the finish, if the job starts as planned. None if it is certain.

    It is planned from `start` to `finish`. `seconds` is the mean of its whole run time, without pauses.
    """
    if not (spread and seconds):
        return None
    # Plans round the end of a run up to a slot.
    end = start + seconds if 0 <= finish - start - seconds < SLOT else finish
    done = max(0.0, seconds - (end - max(now, start)))
    log_median = math.log(seconds) - spread**2 / 2
    # Only run times above what it has run are still possible.
    tail = max(_LEAST_TAIL, _NORMAL.cdf((log_median - math.log(done)) / spread)) if done else 1.0

    def finish_at(share: float) -> Instant:
        whole = math.exp(log_median - spread * _NORMAL.inv_cdf(tail * (1 - share)))
        return min(FOREVER, round(end + max(whole, done) - seconds))

    return FinishRange(finish_at(0.1), finish_at(0.9))
