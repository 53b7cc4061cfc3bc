"""Bin packing over time. A bin is a node that holds GPUs, or a GPU that holds parts of itself."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from core.slots import FOREVER, Instant

Numbers = NDArray[Any]


def tightest(need: int, free: Numbers, *penalties: Numbers) -> int | None:
    """The bin with room for `need` that has the least of each penalty in turn, and then the least to spare.

    The usual penalty is the time for which a bin would be in use only because of this job. It puts jobs
    that end together side by side, so that their bin comes free as a whole.
    """
    bins = np.flatnonzero(free >= need)
    for penalty in (*penalties, free):
        if len(bins) > 1:
            values = penalty[bins]
            bins = bins[values == values.min()]
    return int(bins[0]) if len(bins) else None


def turn(start: Instant, end: Instant, size: float) -> tuple[float, ...]:
    """The order of packing. Of jobs that start together the large ones choose first, then the long ones."""
    return start, -size, -end


class Bins:
    """What each bin offers and holds, in a row for each stretch between two of `times`.

    A job that begins or ends between them counts for the whole stretch.
    """

    def __init__(self, sizes: Sequence[int], times: Iterable[Instant]) -> None:
        self.edges = sorted({-FOREVER, *times, FOREVER})
        self._edges = np.array(self.edges, dtype=np.float64)
        self.seconds = np.diff(self._edges)
        self.room = np.tile(np.array(sizes, dtype=np.int32), (len(self.seconds), 1))
        self.load = np.zeros_like(self.room)

    def rows(self, start: Instant, end: Instant) -> slice:
        first = min(max(0, bisect_right(self.edges, start) - 1), len(self.seconds) - 1)
        return slice(first, max(first + 1, bisect_left(self.edges, end)))

    def rows_at(self, times: Numbers) -> Numbers:
        return self._edges.searchsorted(times, side="right") - 1

    def hold_until(self, ends: Numbers, bins: Numbers, sizes: Numbers) -> None:
        """Add loads that are there from the beginning."""
        last = np.zeros_like(self.load)
        np.add.at(last, ((self._edges.searchsorted(ends) - 1).clip(0, len(last) - 1), bins), sizes)
        self.load += last[::-1].cumsum(axis=0, dtype=np.int32)[::-1]

    def free(self, rows: slice) -> Numbers:
        """Throughout those rows."""
        return np.asarray(np.maximum(0, (self.room[rows] - self.load[rows]).min(axis=0)))

    def idle_seconds(self, rows: slice, together: int = 1) -> Numbers:
        """The seconds of those rows in which nothing else is in a bin, or in each `together` neighbours."""
        load = self.load[rows]
        return np.asarray(self.seconds[rows] @ ~load.reshape(len(load), -1, together).any(axis=2))
