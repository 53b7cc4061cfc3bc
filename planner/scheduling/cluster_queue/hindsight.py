"""What advised moves would have saved, now that their jobs' real starts and run times are known."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal

import numpy as np

from core.money import to_cents
from core.slots import DAY, HOUR, SLOT, Instant
from fleet.snapshot import PoolSnapshot
from planner.scheduling.cluster_queue.moves import Move
from planner.scheduling.cluster_queue.room import Room
from planner.scheduling.snapshot import RunSnapshot

# Past the last real end, a pool is taken to stay as it is for this long.
MARGIN = DAY


@dataclass(frozen=True)
class Unfollowed:
    """An advised move, and the job's run where it stayed."""

    job_id: int
    move: Move
    start: Instant
    end: Instant


@dataclass(frozen=True)
class Saving:
    """Negative where the job did better by staying."""

    seconds: int
    cost: Decimal
    net: Decimal


def savings(
    cases: Sequence[Unfollowed], pools: Mapping[int, PoolSnapshot], runs: Iterable[RunSnapshot]
) -> dict[int, Saving]:
    """By job. Each move waits until the pool's real `runs`, and the moves advised before it, leave it room.

    Otherwise GPUs that stayed idle, because nobody followed the advice, would be counted many times.
    """
    cases = [case for case in cases if case.move.pool_id in pools]
    if not cases:
        return {}
    first = min(case.move.start for case in cases) // SLOT * SLOT
    edges = np.arange(first, max(max(case.end, case.move.finish) for case in cases) + MARGIN, SLOT)
    by_pool = defaultdict(list)
    for run in runs:
        by_pool[run.pool_id].append(run)
    rooms = {pk: Room.planned(pools[pk], edges, by_pool[pk]) for pk in {case.move.pool_id for case in cases}}
    found = {}
    for case in cases:
        move, room = case.move, rooms[case.move.pool_id]
        seconds = max(1, round((case.end - case.start) * move.slowdown))
        own = [run for run in by_pool[move.pool_id] if run.job_id == case.job_id]
        for run in own:
            room.take(run.start, run.end, -run.num_gpus)
        start, _ = room.earliest(move.gpus, (), seconds, (move.start, int(edges[-1]))) or (int(edges[-1]), ())
        room.take(start, start + seconds, move.gpus)
        saved, cost = case.end - start - seconds, to_cents(move.cost * seconds / max(1, move.seconds))
        found[case.job_id] = Saving(saved, cost, to_cents(move.wait_price * saved / HOUR) - cost)
    return found
