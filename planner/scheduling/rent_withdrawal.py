"""Rent for which nothing has been done yet gives way to own GPUs that come free before it begins."""

from collections.abc import Iterator

from planner.scheduling.dependencies import awaited
from planner.scheduling.run_state import WorkingCopy
from planner.scheduling.snapshot import RunSnapshot
from planner.states import RunState, Trust


def withdrawable_runs(working: WorkingCopy) -> Iterator[RunSnapshot]:
    """The rented runs that nobody has ordered or pinned, and that have no data on its way."""
    snapshot = working.before
    for run in working.runs.values() if not snapshot.rules.review_first else ():
        if run.tariff is None or run.state != RunState.PROVISIONING or run.start <= snapshot.now:
            continue
        job, planned = working.jobs[run.job_id], snapshot.placements.get(run.job_id)
        has_begun = run.trust != Trust.ASSUMED or job.data_gb or working.fleet.pools[run.pool_id].lead_minutes
        is_steered = job.throughput is not None or job.pinned_pool_id or (planned and planned.is_pinned)
        is_ready = job.release <= snapshot.now and not awaited(job, working.jobs)
        is_whole = run.completes and len(working.open_runs_of(job.id)) == 1
        if is_ready and is_whole and not (has_begun or is_steered):
            yield run
