"""The likely start of each waiting job: the median of many simulations with drawn run times."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from core.slots import Instant
from planner.scheduling.cluster_queue.run_time_draws import Floats, RunTimes
from planner.scheduling.cluster_queue.simulation import Outcome, Stay, play
from planner.scheduling.cluster_queue.state import EndedJob, JobTraits, Queue, QueuedJob

# A long queue gets fewer simulations. Its starts are sums of many run times, and so vary less.
FEWEST_SIMULATIONS, MOST_SIMULATIONS, JOBS_SIMULATED = 7, 31, 10_000
# Jobs of one kind, such as a sweep's, tend to be long or short together.
CORRELATION = 0.3
# Moves are tried in a simulation with longer waits than this share of all, so that their starts hold.
CAUTION = 0.75
# Priorities change and new jobs arrive, so a range is wider by this share of the wait than the simulations'.
MODEL_ERROR = 0.25

_NORMAL_SHARE = np.vectorize(NormalDist().cdf, otypes=[np.float64])


@dataclass(frozen=True)
class LikelyStart:
    """About one such job in ten starts before `p10`, and one after `p90`."""

    start: Instant
    p10: Instant
    p90: Instant
    pool_id: int
    is_on_kept_gpus: bool = False  # They are reserved or restricted, so no plan has them to give.


@dataclass(frozen=True)
class QueueForecast:
    starts: list[LikelyStart | None]  # for `Queue.waiting`. None: it cannot start as things are.
    cautious: Outcome


def forecast_starts(
    queue: Queue, history: Sequence[EndedJob], usual_seconds: float, stalled: Collection[str] = ()
) -> QueueForecast:
    """The same facts give the same answer. `usual_seconds` is for jobs without a limit."""
    number = min(MOST_SIMULATIONS, max(FEWEST_SIMULATIONS, JOBS_SIMULATED // (len(queue.waiting) + 1)))
    draws = _Draws(RunTimes(queue, history, usual_seconds), number)
    ends = draws.remaining([(job.traits, max(0, queue.now - job.start)) for job in queue.running])
    for index, job in enumerate(queue.running):
        for each in ends if job.expected_end else ():
            each[index] = max(1, (job.expected_end or 0) - queue.now)
    run_times = draws.remaining([(job.traits, 0) for job in queue.waiting])
    outcomes = [play(queue, *each, stalled) for each in zip(ends, run_times, strict=True)]
    stays = zip(*(each.waiting for each in outcomes), strict=True)
    outcomes.sort(key=lambda outcome: sum(stay.start for stay in outcome.waiting if stay))
    starts = [_likely(queue, *each) for each in zip(queue.waiting, stays, strict=True)]
    return QueueForecast(starts, outcomes[int(CAUTION * number)])


class _Draws:
    def __init__(self, run_times: RunTimes, number: int) -> None:
        self.run_times, self.number = run_times, number
        self.random = np.random.default_rng(0)
        # Each job gets every one of these once, so that few simulations cover its whole distribution.
        self.scores = np.array([NormalDist().inv_cdf((index + 0.5) / number) for index in range(number)])
        self.by_kind: dict[object, Floats] = {}

    def remaining(self, jobs: Sequence[tuple[JobTraits, int]]) -> list[list[float]]:
        """For each simulation, the seconds that each job has left, given those that it has run."""
        drawn = np.empty((len(jobs), self.number))
        for row, (job, elapsed) in enumerate(jobs):
            kind = self.run_times.kind_of(job)
            if kind not in self.by_kind:
                self.by_kind[kind] = self.random.permutation(self.scores)
            own = self.random.permutation(self.scores)
            scores = math.sqrt(CORRELATION) * self.by_kind[kind] + math.sqrt(1 - CORRELATION) * own
            drawn[row] = self.run_times.draw(job, elapsed, _NORMAL_SHARE(scores)) - elapsed
        return list(drawn.T.tolist())


def _likely(queue: Queue, job: QueuedJob, stays: Sequence[Stay | None]) -> LikelyStart | None:
    started = sorted(filter(None, stays))
    if len(started) < len(stays):
        return None
    p10, median, p90 = (started[int(share * len(started))].start for share in (0.1, 0.5, 0.9))
    waits = median, p10 * (1 - MODEL_ERROR), p90 * (1 + MODEL_ERROR)
    start, earliest, latest = (queue.now + round(wait) for wait in waits)
    pools = Counter(queue.nodes[stay.held[0][0]].pool_id for stay in started)
    is_kept = _is_on_kept_gpus(queue, job, started[len(started) // 2])
    return LikelyStart(start, earliest, latest, pools.most_common(1)[0][0], is_kept)


def _is_on_kept_gpus(queue: Queue, job: QueuedJob, stay: Stay) -> bool:
    names, at = job.request.reservations.split(","), queue.now + stay.start
    own = (each for each in queue.reservations if each.name in names and each.start <= at < each.end)
    reserved = {node for each in own for node, _ in each.held}
    return all(node in reserved or queue.nodes[node].is_restricted for node, _ in stay.held)
