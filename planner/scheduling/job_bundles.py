"""Jobs shorter than a slot run in turn on the same GPUs. A scenario has such a bundle as one job."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from operator import attrgetter

from core.slots import FOREVER, HOUR, SLOT, round_up
from planner.scheduling.dependencies import in_chains
from planner.scheduling.snapshot import JobSnapshot, Placements, RunSnapshot, Snapshot
from planner.states import RunState

Bundles = Mapping[int, tuple[int, ...]]  # Each bundle's jobs in order, by its first.
# Jobs share a bundle only if their deadlines are this close, since it takes the earliest.
DEADLINE_STEP = 2 * HOUR
MOST_IN_A_BUNDLE = 200


def waiting_bundles(snapshot: Snapshot, fixed: Placements | None = None) -> Bundles:
    """Planned bundles stay together, and new jobs join them. With `fixed`, only its placements count."""
    slot_work = snapshot.usual_speed * SLOT / HOUR * (1 + 1e-9)
    # With a deadline near, a bundle must fit a slot on any own pool.
    slowest = min((pool.speed for pool in snapshot.fleet.pools.values() if pool.is_own), default=1.0)
    slowest_work = slot_work * slowest / snapshot.usual_speed
    linked = in_chains(snapshot.jobs.values())
    short = [
        job for job in snapshot.jobs.values() if job.id not in linked and _may_share(job, snapshot, slot_work)
    ]
    planned = {job.id: snapshot.placement_of(job) if fixed is None else fixed.get(job.id) for job in short}

    def turn(job: JobSnapshot) -> tuple[int, ...]:
        placement = planned[job.id]
        return (placement.start if placement else FOREVER, job.deadline or 0, job.id)

    # For each kind of job, by the name of each bundle: its work for one GPU, and its jobs.
    bundles = defaultdict[object, dict[int, tuple[float, tuple[int, ...]]]](dict)
    for job in sorted(short, key=turn):
        alike, placement, work = bundles[_likeness(job, snapshot)], planned[job.id], job.work / job.num_gpus
        is_pressing = job.deadline and job.deadline < max(job.release, snapshot.now) + DEADLINE_STEP
        room = slowest_work if is_pressing else slot_work
        joinable = alike if fixed is None else {}
        names = [placement.bundle or job.id] if placement else joinable
        fitting = (
            name
            for name in names
            if name not in alike or (alike[name][0] + work <= room and len(alike[name][1]) < MOST_IN_A_BUNDLE)
        )
        name = next(fitting, -job.id)
        held, jobs = alike.get(name, (0.0, ()))
        alike[name] = (held + work, (*jobs, job.id))
    return {jobs[0]: jobs for alike in bundles.values() for _, jobs in alike.values() if len(jobs) > 1}


def joined(runs: Iterable[RunSnapshot]) -> list[RunSnapshot]:
    """Open runs, with those that take over another's GPUs in mid-slot as part of that one."""
    runs = sorted(runs, key=attrgetter("start"))
    taking_over = {run.start for run in runs if run.start % SLOT and run.state != RunState.RUNNING}
    if taking_over.isdisjoint(run.end for run in runs):
        return runs
    whole: dict[int, RunSnapshot] = {}
    ending = defaultdict[tuple[object, ...], list[int]](list)
    for run in runs:
        place = (run.pool_id, run.reservation_id, run.slice_key, run.num_gpus)
        if run.start % SLOT and run.state != RunState.RUNNING and ending[*place, run.start]:
            first = ending[*place, run.start].pop()
            whole[first] = replace(whole[first], end=run.end)
        else:
            whole[first := run.id] = run
        if run.end % SLOT:
            ending[*place, run.end].append(first)
    return list(whole.values())


def merged(snapshot: Snapshot, bundles: Bundles) -> Snapshot:
    """With each bundle, waiting or started, as its first job."""
    open_runs = [run for run in snapshot.runs if run.is_open]
    runs = joined(open_runs)
    if not bundles and len(runs) == len(open_runs):
        return snapshot
    followers = {run.job_id for run in open_runs} - {run.job_id for run in runs}
    followers |= {job_id for jobs in bundles.values() for job_id in jobs[1:]}
    jobs = {job.id: job for job in snapshot.jobs.values() if job.id not in followers}
    for first, job_ids in bundles.items():
        members = [snapshot.jobs[job_id] for job_id in job_ids]
        deadline = min((job.deadline for job in members if job.deadline), default=None)
        jobs[first] = replace(jobs[first], work=sum(job.work for job in members), deadline=deadline)
    return replace(snapshot, jobs=jobs, runs=(*(run for run in snapshot.runs if not run.is_open), *runs))


def _may_share(job: JobSnapshot, snapshot: Snapshot, slot_work: float) -> bool:
    if not (job.is_waiting and job.throughput is None and 0 < job.work < 0.99 * slot_work * job.num_gpus):
        return False
    is_steered = job.urgent or job.pinned_pool_id or job.pinned_start or job.declined_pools or job.window
    has_begun = any(run.end > run.start for run in snapshot.runs_of(job.id))
    is_launched = job.has_command and any(pool.launcher for pool in snapshot.fleet.pools.values())
    return not (
        is_steered or has_begun or is_launched or job.data_gb or job.scaling or job.cost_ceiling is not None
    )


def _likeness(job: JobSnapshot, snapshot: Snapshot) -> tuple[object, ...]:
    times = (round_up(max(job.release, snapshot.now)), job.deadline and job.deadline // DEADLINE_STEP)
    hardware: tuple[object, ...] = (
        job.num_gpus,
        job.min_memory_gb,
        job.platform,
        job.own_only,
        job.sites,
        job.data_sites,
    )
    sharing = (job.gpu_share, job.gpu_share and job.named_speed, job.needs_isolation)
    hardware += (job.regions, job.independent_workers)
    return (
        job.team_id,
        job.owner_id,
        job.kind,
        job.priority,
        job.value,
        job.checkpointable,
        *times,
        *hardware,
        *sharing,
    )
