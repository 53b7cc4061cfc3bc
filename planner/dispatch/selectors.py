"""The request that would launch a planned job, and the same as a file to run by hand."""

from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from django.db.models import Q

from core.errors import Conflict
from core.slots import HOUR, instant, to_datetime
from fleet.backends.errors import BackendError
from fleet.backends.interface import Order
from fleet.backends.launch import PlannedLaunch, split_script
from fleet.backends.registry import BACKEND_TYPES, DEFAULT_KIND
from fleet.backends.slurm.sbatch.directives import interpreter
from fleet.machines import LARGEST_POD_GPUS
from fleet.models import Backend, Platform, Pool, StorageRoot
from fleet.selectors import owners_at
from fleet.services.backends import connect
from planner.dispatch.orders import gpus_of, largest_node, order_for, seconds_before_reservation, slice_of
from planner.dispatch.scripts import job_variables, script_on_slurm
from planner.engine.rules import efficiency
from planner.models import Job, Plan
from planner.states import Kind, RunState, Trust

HAS_OPEN_LAUNCH = Q(launch__isnull=False, launch__closed_at=None)
IS_UNDER_WAY = Q(state=RunState.RUNNING, trust=Trust.CONFIRMED) | HAS_OPEN_LAUNCH
# In place of the installation's id, so that gpuplan leaves alone what someone starts by hand.
BY_HAND = "byhand00"
NO_ROOT = "/PUT-A-DURABLE-FOLDER-HERE"


@dataclass(frozen=True)
class LaunchRequest:
    """What would be sent. `order` is None for a plain script or manifest, which has no runner."""

    kind: str
    request: dict[str, Any]
    suffix: str
    text: str
    order: Order | None = None


def may_launch(job: Job) -> bool:
    """Whether it is a single job that is only planned, or only assumed to have started."""
    is_placed = job.is_open and job.planned_pool is not None and job.planned_start is not None
    is_plain = not (job.is_group or job.is_external or job.kind == Kind.INFERENCE)
    return is_placed and is_plain and not job.runs.filter(IS_UNDER_WAY).exists()


def launched_by(job: Job) -> Backend | None:
    """The launch settings with which gpuplan starts the job where it is planned."""
    backend = job.planned_pool.backend if job.command and job.planned_pool else None
    return backend if backend and backend.is_enabled else None


def usual_kind(job: Job) -> str:
    pool = job.planned_pool
    known = pool and (pool.backend or pool.cluster)
    return known.kind if known else DEFAULT_KIND


def launch_request_for(job: Job, kind: str, now: datetime) -> LaunchRequest:
    """Raises Conflict."""
    pool = job.planned_pool
    if not (may_launch(job) and pool and job.gpus):
        fault = "Only a single job that has a place in the plan, and does not run yet, can be submitted."
        raise Conflict(fault, code="not_planned")
    rules = BACKEND_TYPES[kind]
    launch = _planned_launch(job, pool, on_slurm=rules.runs_batch_scripts)
    backend = launched_by(job)
    backend = backend if backend and backend.kind == kind else None
    try:
        file = None if backend else rules.plain_file(launch)
    except BackendError as error:
        raise Conflict(str(error), code="not_sendable") from None
    if file:
        return LaunchRequest(kind, file.request, file.suffix, file.text)
    if not job.command or (rules.needs_image and not job.image):
        raise Conflict("Give the job an image and a command first.", code="no_command")
    if backend is None:
        backend = Backend(kind=kind, root=StorageRoot(location=NO_ROOT), launch_template="NAME-IT-HERE")
    key = f"gp-{BY_HAND}-{job.pk}-{job.revision % 10**6:06}"
    client = connect(backend, BY_HAND)
    order = order_for(job, pool, backend, key=key, num_gpus=launch.gpus, seconds=launch.seconds, now=now)
    order = replace(order, report_url="")
    try:
        suffix, text = client.by_hand(order)
        request = rules.shown_request(client.request(order))
    except BackendError as error:
        raise Conflict(str(error), code="not_sendable") from None
    return LaunchRequest(kind, request, suffix.lstrip("."), text, order)


def _planned_launch(job: Job, pool: Pool, *, on_slurm: bool) -> PlannedLaunch:
    """A launch for all of the job's remaining work, since nobody pauses a job in a scheduler."""
    assert job.gpus and job.planned_start
    plan = Plan.objects.current()
    placement = plan.placements.get(job.pk) if plan else None
    kept = job.runs.filter(trust=Trust.CONFIRMED).values_list("work_kept", flat=True)
    left = job.cautious_work - sum(kept)
    start = to_datetime(placement.start if placement else instant(job.planned_start))
    shared = slice_of(job, pool)
    speed = (pool.gpu_type.speed or 1) / (shared[1].slowdown if shared else 1)
    gpus, gpus_per_node = gpus_of(job, pool), largest_node(pool) or max(pool.instance_gpus, LARGEST_POD_GPUS)
    speed *= efficiency(gpus, job.size, job.scaling_efficiency)
    command = job.command
    if job.batch_script and command and not on_slurm:
        text, arguments = split_script(command)
        program = interpreter(text)
        # After -c, a shell takes its first argument as its own name.
        command = [
            *program,
            "-c",
            text,
            *(["script"] if any(each.endswith("sh") for each in program) else []),
            *arguments,
        ]
    seconds = max(60, round(left / gpus / speed * HOUR)) if job.hours else 0
    return PlannedLaunch(
        job_id=job.pk,
        name=job.name,
        owner=owners_at(pool.backend_id, pool.cluster_id).get(job.team_id, ""),
        gpus=gpus,
        gpus_per_node=gpus_per_node,
        is_amd=pool.gpu_type.platform == Platform.ROCM,
        selector=pool.selector,
        partition=pool.partition,
        start=start.astimezone(pool.site.zone),
        seconds=seconds,
        least_seconds=seconds_before_reservation(pool, seconds, start),
        image=job.image,
        command=command,
        script=script_on_slurm(job, pool, gpus, gpus_per_node) if on_slurm else None,
        variables=job_variables(job, gpus),
        slice=shared[0].request_for(shared[1]) if shared else None,
    )
