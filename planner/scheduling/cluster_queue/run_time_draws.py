"""Draws run times from those of the cluster's similar jobs. docs/advice.md has the method.

A queue moves when jobs end, and many fail within minutes or run into their limit. So this keeps the whole
distribution, where a plan needs only the mean and spread of the jobs that complete.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from planner.scheduling.cluster_queue.state import EndedJob, JobTraits, Queue
from planner.scheduling.run_times import LENGTH_BANDWIDTH, name_stem

Floats = NDArray[np.float64]

# The cluster's latest jobs, from which run times are learned.
HISTORY_JOBS = 3000
# Each trait in common multiplies a job's weight by this.
SAME_TRAIT_WEIGHT = 8.0
LEAST_CLOSENESS = 0.01
# A job counts half when this many like it have started since.
HALF_WEIGHT_AFTER = 20
# The assumption that a job takes its limit counts as this share of the most similar job. It also outweighs
# a few jobs that have little in common with it, such as smoke tests.
PRIOR_SHARE, LEAST_PRIOR_WEIGHT = 0.2, SAME_TRAIT_WEIGHT


class RunTimes:
    """A weighted Kaplan-Meier estimate: a running job shows that jobs like it take at least so long."""

    def __init__(self, queue: Queue, history: Sequence[EndedJob], usual_seconds: float) -> None:
        """`history` is in the order of its jobs' starts."""
        self.usual_seconds = usual_seconds
        running = sorted(queue.running, key=lambda job: job.start)
        traits = [job.traits for job in history] + [job.traits for job in running]
        seconds = [job.seconds for job in history] + [queue.now - job.start for job in running]
        self.seconds = np.maximum(1.0, np.array(seconds, dtype=np.float64))
        self.has_ended = np.arange(len(traits)) < len(history)
        self.limits = np.array([each.limit_seconds or math.nan for each in traits], dtype=np.float64)
        self._codes: dict[object, int] = {}
        self.traits = np.array([self._coded(each) for each in traits], dtype=np.int64).reshape(-1, 4).T
        self._by_limit: dict[int | None, tuple[Floats, Floats, NDArray[np.intp]]] = {}
        self._curves: dict[tuple[object, ...], tuple[Floats, Floats]] = {}

    def kind_of(self, job: JobTraits) -> tuple[object, ...]:
        """Jobs of one kind have the same distribution."""
        return *self._coded(job), job.limit_seconds

    def draw(self, job: JobTraits, elapsed: float, shares: Floats) -> Floats:
        """The run times within which those shares end, of the jobs like it that outlast `elapsed`."""
        if (kind := self.kind_of(job)) not in self._curves:
            self._curves[kind] = self._curve(job)
        seconds, surviving = self._curves[kind]
        passed = int(np.searchsorted(seconds, elapsed, side="right"))
        alive = surviving[passed - 1] if passed else 1.0
        drawn = np.searchsorted(-surviving, -alive * (1 - shares))
        # Those that outlast all that are known go on to their limit. Without one, the longer a job has run,
        # the longer it goes on, and it takes at least the usual time.
        longest = max(elapsed, self.usual_seconds / 2, *seconds[-1:])
        beyond = job.limit_seconds or max(2 * longest, 1.0)
        return np.asarray(np.maximum(elapsed + 1, np.append(seconds, beyond)[drawn]))

    def _coded(self, job: JobTraits) -> tuple[int, ...]:
        traits = (job.user, job.account, name_stem(job.name), job.gpus)
        return tuple(self._codes.setdefault(each, len(self._codes)) for each in enumerate(traits))

    def _curve(self, job: JobTraits) -> tuple[Floats, Floats]:
        """Run times in rising order, and the share of such jobs that outlasts each."""
        if not self.has_ended.any():
            return np.empty(0), np.empty(0)
        if job.limit_seconds not in self._by_limit:
            self._by_limit[job.limit_seconds] = self._scaled_to(job.limit_seconds)
        seconds, closeness, order = self._by_limit[job.limit_seconds]
        weights = closeness.copy()
        for column, code in zip(self.traits, self._coded(job), strict=True):
            weights[column == code] *= SAME_TRAIT_WEIGHT
        heaviest = weights[self.has_ended].max()
        later = np.cumsum(weights[::-1])[::-1] / heaviest
        weights = weights / (1 + later / HALF_WEIGHT_AFTER) ** 2
        weights, has_ended = weights[order], self.has_ended[order]
        at_risk = np.cumsum(weights[::-1])[::-1] + max(LEAST_PRIOR_WEIGHT, PRIOR_SHARE * heaviest)
        surviving = np.cumprod(1 - weights * has_ended / at_risk)
        return seconds[order][has_ended], surviving[has_ended]

    def _scaled_to(self, limit: int | None) -> tuple[Floats, Floats, NDArray[np.intp]]:
        """The run times scaled to that limit, how close their own limits are to it, and their order."""
        seconds, closeness = self.seconds, np.isnan(self.limits).astype(np.float64)
        if limit:
            scale = np.nan_to_num(limit / self.limits, nan=1.0)
            closeness = np.exp(-((np.log(scale) / LENGTH_BANDWIDTH) ** 2) / 2) * (1 - closeness)
            seconds = np.minimum(seconds * scale, limit)
        return seconds, np.maximum(closeness, LEAST_CLOSENESS), np.argsort(seconds, kind="stable")
