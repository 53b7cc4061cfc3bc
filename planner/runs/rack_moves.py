"""Moves running jobs from placeholder racks to the real ones, which are the same machines."""

from collections import Counter
from datetime import datetime

from django.db.models import Q

from fleet.models import Node, Outage, Pool
from planner.models import Run
from planner.runs import unit_of_work
from planner.states import RunState


def move_runs_to_real_racks(pool: Pool, *, now: datetime) -> None:
    """Moves the pool's runs. One that fits no rack stays, and is interrupted if its rack is retired."""
    unit_of_work.lock()
    sizes = dict(pool.racks.filter(retired_at=None).values_list("pk", "num_gpus"))
    replaced = {*sizes, *pool.racks.filter(retired_at=now).values_list("pk", flat=True)}
    free = Counter(sizes)
    displaced = []
    # Those that a scheduler has placed come first.
    for run in sorted(pool.runs.filter(state=RunState.RUNNING), key=lambda run: (not run.nodes, run.pk)):
        held = Counter(dict(run.racks))
        if run.slice:
            if run.shared_nodes_id and not held.keys() <= sizes.keys():
                _move_slice(run)
        elif run.nodes or all(gpus <= free[rack] for rack, gpus in held.items()):
            free.subtract(held)
        elif held.keys() <= replaced:
            displaced.append(run)
    for run in displaced:
        if shares := _shares(run, free):
            free.subtract(shares)
            Run.objects.filter(pk=run.pk).update(racks=sorted(shares.items()), placed=[])


def _shares(run: Run, free: Counter[int]) -> dict[int, int]:
    """GPUs by rack, own racks first. A rack that failed during the run would count as interrupting it."""
    failures = Outage.objects.filter(
        Q(ends_at=None) | Q(ends_at__gt=run.starts_at), kind=Outage.Kind.FAILURE, pool=run.pool_id, node=None
    )
    failed = set(failures.values_list("rack", flat=True))
    own = dict(run.racks)
    shares = {}
    left = run.num_gpus
    for rack in sorted(free.keys() - failed, key=lambda rack: (rack not in own, -free[rack], rack)):
        if left and free[rack] > 0:
            shares[rack] = min(left, free[rack])
            left -= shares[rack]
    return {} if left else shares


def _move_slice(run: Run) -> None:
    if node := Node.objects.filter(shared_nodes=run.shared_nodes_id, rack__retired_at=None).first():
        Run.objects.filter(pk=run.pk).update(racks=[(node.rack_id, 1)], placed=[(node.pk, 1, 0, 0)])
