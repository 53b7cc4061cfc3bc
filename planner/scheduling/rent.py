"""A job's whole rent, and whether it needs approval.

The whole rent is the rent and copying of all its runs, past and planned, and of the work that they leave.
"""

import math
from collections.abc import Sequence
from decimal import Decimal

from core.money import to_cents
from core.slots import DAY
from planner.scheduling import durations
from planner.scheduling.snapshot import Approval, JobSnapshot, Placement, RunSnapshot, Snapshot


def whole_rent(job: JobSnapshot, runs: Sequence[RunSnapshot], snapshot: Snapshot) -> Decimal:
    """`runs` are all of the job's. Work that they leave counts as if it stayed on the last one's pool."""
    planned = durations.spent(runs)
    last = max((run for run in runs if run.is_open), key=lambda run: run.start, default=None)
    if last is None or last.completes or last.tariff is None or job.throughput is not None:
        return planned
    left = durations.work_left(job.at_size(last.num_gpus), runs)
    # Each later plan adds another piece, which begins by loading a checkpoint.
    restarts = math.ceil(left / last.work_per_second / DAY) * snapshot.rules.resume_seconds
    end = durations.finish_time(last.end + restarts, left, last.work_per_second)
    tariff = snapshot.fleet.pools[last.pool_id].extend(last.tariff, end)
    whole = planned + tariff.cost(last.num_gpus, last.end, end)
    return whole if job.cost_ceiling is None else min(whole, max(planned, job.cost_ceiling))


def rent_under(job: JobSnapshot, placement: Placement | None, snapshot: Snapshot) -> Decimal:
    """The whole rent if the job follows `placement`, at the planned prices or at higher present ones."""
    runs = snapshot.runs_of(job.id)
    if placement is None or placement.started or not job.is_waiting:
        return whole_rent(job, runs, snapshot)
    if not placement.cost:
        return durations.spent(runs)
    as_planned = durations.spent(runs) + placement.cost
    if placement.pool_id in snapshot.fleet.pools:
        runs = [*runs, *durations.runs_for(placement, job, runs, snapshot)]
    return max(whole_rent(job, runs, snapshot), as_planned)


def rent_of(job: JobSnapshot, snapshot: Snapshot) -> Decimal:
    """The whole rent under the snapshot's plan."""
    return rent_under(job, snapshot.placements.get(job.id), snapshot)


def approval_for(job: JobSnapshot, snapshot: Snapshot) -> Approval:
    """One approval covers all the open jobs of a sweep, or all the planned times of a recurring job."""
    if job.parent_id is None or job.throughput is not None:
        return Approval({job.id: rent_of(job, snapshot)})
    if job.parent_id not in snapshot.approvals_by_group:
        members = (each for each in snapshot.jobs.values() if each.parent_id == job.parent_id)
        rents = {each.id: amount for each in members if each.is_open and (amount := rent_of(each, snapshot))}
        snapshot.approvals_by_group[job.parent_id] = Approval(rents)
    return snapshot.approvals_by_group[job.parent_id]


def is_unapproved(job: JobSnapshot, amount: Decimal, snapshot: Snapshot) -> bool:
    """Whether a whole rent of `amount` for this job needs an approval that it does not have."""
    threshold = snapshot.rules.approval_above
    if threshold is None or to_cents(amount) <= to_cents(job.approved_rent):
        return False
    return max(to_cents(amount), approval_for(job, snapshot).amount) > threshold


def needs_approval(job: JobSnapshot, snapshot: Snapshot) -> bool:
    """Whether the job waits, and may not start on its rented pool until a planner approves."""
    placement = snapshot.placements.get(job.id)
    if snapshot.rules.approval_above is None or placement is None or placement.started or not job.is_waiting:
        return False
    pool = snapshot.fleet.pools.get(placement.pool_id)
    if pool is None or pool.is_own or not placement.cost:
        return False
    return is_unapproved(job, rent_of(job, snapshot), snapshot)
