"""How many nodes to set aside, and how to cut their GPUs, for a demand that comes and goes.

Nodes that are set aside are held all the time, while a small job on a whole GPU holds it only as long
as it runs. So what they free is the jobs that they carry, on average, less their own GPUs.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from core.slots import HOUR, Instant
from fleet.sharing import mig
from fleet.sharing.setups import USUAL_SLOWDOWN, Setup
from fleet.sharing.slices import Mode, Size

STEP_SECONDS = 300
# An hour's burst in a new installation is no reason to set nodes aside.
SHORTEST_SECONDS = 24 * HOUR
MPS_REPLICAS = (2, 3, 4, 5, 6, 8, 10)
MOST_TEAMS_TRIED = 5


@dataclass(frozen=True)
class Need:
    """One job's use of part of a GPU."""

    start: Instant
    end: Instant
    size: Size
    team_id: int


@dataclass(frozen=True)
class Advice:
    """What a setup frees, compared with a whole GPU per job. `served` is the share of job time on slices."""

    setup: Setup
    team_id: int | None
    num_nodes: int
    gpus: int
    gpus_freed: float
    gpus_freed_at_peak: float
    served: float


class Demand:
    """The jobs that run at once, at moments STEP_SECONDS apart."""

    def __init__(self, needs: Sequence[Need], now: Instant) -> None:
        self.end = max([now, *(need.end for need in needs)])
        self.start = min([self.end - SHORTEST_SECONDS, *(need.start for need in needs)])
        self.steps = self._step(self.end)
        self.needs = needs
        spans = defaultdict[tuple[int, Size], list[tuple[int, int]]](list)
        for need in needs:
            spans[need.team_id, need.size].append((self._step(need.start), self._step(need.end)))
        self.spans = dict(spans)
        self.total = self.running(self.spans)

    def running(self, keys: Iterable[tuple[int, Size]]) -> NDArray[np.int64]:
        edges = np.array([span for key in keys for span in self.spans[key]], dtype=np.int64).reshape(-1, 2)
        starts, ends = (np.bincount(edges[:, side], minlength=self.steps + 1) for side in (0, 1))
        return np.cumsum(starts - ends)[:-1]

    def busiest_teams(self) -> list[int]:
        seconds = defaultdict[int, int](int)
        for need in self.needs:
            seconds[need.team_id] += 0 if need.size.needs_isolation else need.end - need.start
        return sorted(seconds, key=lambda team_id: -seconds[team_id])[:MOST_TEAMS_TRIED]

    def _step(self, at: Instant) -> int:
        return -((self.start - at) // STEP_SECONDS)


def advise(demand: Demand, gpu_name: str, memory_gb: float, node_gpus: Sequence[int]) -> list[Advice]:
    """Return the best MIG layout, and MPS for one team if that frees more. Each must free some GPUs.

    `node_gpus` has the size of each node, in the order in which they would be set aside.
    """
    on_mig = [(Setup(Mode.MIG, layout), None) for layout in mig.full_layouts(gpu_name, memory_gb)]
    on_mps = [
        (Setup(Mode.MPS, {}, replicas, USUAL_SLOWDOWN[Mode.MPS]), team_id)
        for team_id in demand.busiest_teams()
        for replicas in MPS_REPLICAS
    ]
    found: list[Advice] = []
    gpus = list(accumulate(node_gpus, initial=0))
    for choices in (on_mig, on_mps) if node_gpus else ():
        tried = [_best_size(demand, setup, team_id, gpu_name, memory_gb, gpus) for setup, team_id in choices]
        best = max(tried, key=lambda advice: round(advice.gpus_freed, 6), default=None)
        if best and best.gpus_freed >= (found[0].gpus_freed if found else 0) + 0.5:
            found.append(best)
    return found


def _best_size(
    demand: Demand, setup: Setup, team_id: int | None, gpu_name: str, memory_gb: float, gpus: Sequence[int]
) -> Advice:
    kinds = setup.kinds(gpu_name, memory_gb)
    by_fit = defaultdict[int, list[tuple[int, Size]]](list)
    for team, size in demand.spans:
        fits = sum(1 << index for index, kind in enumerate(kinds) if not kind.blocker(size))
        if fits and team_id in (None, team):
            by_fit[fits].append((team, size))
    running = {fits: demand.running(keys) for fits, keys in by_fit.items()}
    # By Hall's theorem the most jobs that find a slice is the least, over all sets of kinds, of those
    # kinds' slices plus the jobs that also fit another kind. A slowed job holds its slice for longer.
    sets = range(1 << len(kinds))
    capacity = [kind.per_gpu / kind.slowdown for kind in kinds]
    slices = np.array([sum(size for at, size in enumerate(capacity) if each >> at & 1) for each in sets])
    zero = np.zeros(demand.steps, dtype=np.int64)
    others = np.array([sum((jobs for fits, jobs in running.items() if fits & ~each), zero) for each in sets])

    @cache
    def with_nodes(number: int) -> Advice:
        served = (slices[:, None] * gpus[number] + others).min(axis=0)
        at_peak = demand.total.max() - (demand.total - served).max() - gpus[number]
        share = served.sum() / max(1, demand.total.sum())
        freed = served.mean() - gpus[number]
        return Advice(setup, team_id, number, gpus[number], float(freed), float(at_peak), float(share))

    def is_enough(number: int) -> bool:
        """Each further node carries less than the one before it."""
        return with_nodes(number + 1).gpus_freed <= with_nodes(number).gpus_freed

    return with_nodes(1 + bisect_left(range(1, len(gpus) - 1), True, key=is_enough))
