"""A day of measurements: for each tick, the GPUs that were measured, their use, and those that idled."""

import zlib
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from core.slots import DAY, HOUR
from fleet.metrics.readings import TICK
from planner.models import UseDay

Series = NDArray[np.float32]
DAY_TICKS = DAY // TICK
MEASURED, USED, IDLE = range(3)


def blank(ticks: int = DAY_TICKS) -> Series:
    return np.zeros((3, ticks), dtype=np.float32)


def unpack(packed: bytes | memoryview) -> Series:
    return np.frombuffer(zlib.decompress(packed), dtype="<f4").reshape(3, DAY_TICKS)


def add_series(row: UseDay, more: Series) -> None:
    series = unpack(row.packed) + more if row.packed else more
    ticks = np.flatnonzero(series[MEASURED]) + row.day * DAY_TICKS
    row.packed = zlib.compress(series.astype("<f4").tobytes())
    row.measured_hours = float(series[MEASURED].sum(dtype=np.float64)) * TICK / HOUR
    row.used_hours = float(series[USED].sum(dtype=np.float64)) * TICK / HOUR
    row.first_tick, row.last_tick = int(ticks[0]), int(ticks[-1])
    row.peak_working = float((series[MEASURED] - series[IDLE]).max())


def summed(days: Iterable[tuple[int, bytes | memoryview]], first: int, end: int) -> Series:
    """The sum of packed days, for the ticks from `first` up to `end`."""
    total = blank(end - first)
    for day, packed in days:
        origin = day * DAY_TICKS
        low, high = max(first, origin), min(end, origin + DAY_TICKS)
        if low < high:
            total[:, low - first : high - first] += unpack(packed)[:, low - origin : high - origin]
    return total
