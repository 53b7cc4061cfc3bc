"""Builds the order that a back end is given for a job."""

from dataclasses import replace
from datetime import datetime, timedelta

from django.conf import settings
from django.db.models import Min

from core.errors import Conflict
from core.prepared import prepared
from core.slots import instant
from fleet.backends.cluster_state import host_of
from fleet.backends.interface import Order, Product
from fleet.backends.launch import fewest_nodes
from fleet.backends.locations import is_under
from fleet.isolation import identities_at, team_prefixes
from fleet.machines import LARGEST_POD_GPUS
from fleet.models import Backend, Outage, Platform, Pool, Purchase, SharedNodes
from fleet.selectors import owners_at
from fleet.sharing.slices import SliceKind
from planner.dispatch.personal_users import personal_folder, personal_user
from planner.dispatch.scripts import job_variables, script_elsewhere, script_on_slurm
from planner.jobs.launch_validation import location_fault, top_folder
from planner.jobs.models import LOCATIONS, SECRET_PREFIX
from planner.models import Job, Launch, LaunchRules, Plan, PlanningRules, Run
from planner.scheduling.snapshot import Placement
from planner.states import OPEN_RUN_STATES, Cleanup


def largest_node(pool: Pool) -> int | None:
    return max(pool.racks.filter(retired_at=None).values_list("gpus_per_node", flat=True), default=None)


def product_of(pool: Pool, backend: Backend, num_gpus: int) -> tuple[Product, int]:
    """The kind of machine that provides the GPUs, and the number of machines."""
    if pool.is_own:
        machines = fewest_nodes(num_gpus, largest_node(pool) or 1)
    elif backend.rules.rents_instance_types or pool.instance_gpus > 1:
        machines = -(-num_gpus // pool.instance_gpus)
        num_gpus = machines * pool.instance_gpus
    else:
        machines = fewest_nodes(num_gpus, LARGEST_POD_GPUS)
    sold_as = (pool.product, pool.site.location) if not pool.is_own else ()
    return Product(pool.gpu_type.name, num_gpus // machines, pool.purchase, *sold_as), machines


def _held_by(job: Job, pool: Pool) -> Run | Placement | None:
    """The job's open run on the pool, or else its placement."""
    held: Run | Placement | None = job.runs.filter(state__in=OPEN_RUN_STATES, pool=pool).first()
    if held is None and (plan := Plan.objects.current()):
        placement = plan.placements.get(job.pk)
        # After an edit, the job may have outgrown what it was booked on.
        held = placement if placement and placement.is_valid_for(job) else None
    return held


def gpus_of(job: Job, pool: Pool) -> int:
    """A job with a choice of sizes has the one that the plan chose."""
    held = _held_by(job, pool) if job.gpu_choices else None
    return held.num_gpus if held else job.gpus or 1


def slice_of(job: Job, pool: Pool) -> tuple[SharedNodes, SliceKind] | None:
    """The GPU slice of the job's run or placement. If that slice no longer exists, it gets a whole GPU."""
    if job.gpu_share is None or not pool.is_own:
        return None
    held = _held_by(job, pool)
    if held is None or not (group := pool.shared_nodes.filter(pk=held.shared_nodes_id or 0).first()):
        return None
    return next(((group, kind) for kind in group.kinds if kind.name == held.slice), None)


def order_for(
    job: Job,
    pool: Pool,
    backend: Backend,
    *,
    key: str,
    seconds: int,
    now: datetime,
    num_gpus: int = 0,
    folder: str = "",
) -> Order:
    """The order, as yet without limits and token. Raises Conflict for a forbidden location or team."""
    for location in filter(None, (getattr(job, name) for name in LOCATIONS)):
        _check_location(location, job)
    identity = identities_at(backend, pool.cluster_id).get(job.team_id, "")
    if backend.pk and backend.identity_label and not identity:
        fault = f"{job.team} has no {backend.identity_label} of its own on {backend}."
        raise Conflict(fault, code="not_mapped")
    account = owners_at(backend.pk, pool.cluster_id or backend.cluster_id).get(job.team_id, "")
    num_gpus = num_gpus or gpus_of(job, pool)
    product, machines = product_of(pool, backend, num_gpus)
    script = script_elsewhere(job)
    if backend.rules.runs_batch_scripts:
        script = script_on_slurm(job, pool, num_gpus, largest_node(pool) or product.gpus)
    if script and script.nodes:
        product, machines = replace(product, gpus=num_gpus // script.nodes), script.nodes
    root = backend.root.location
    folder = folder or f"job-{job.pk}"
    prefix = team_prefixes()[job.team_id]
    team_folder = f"{root}/{prefix}"
    earlier = prepared(Launch).filter(job=job).exclude(checkpoint_at=None).first()
    resumes_from = earlier.order.checkpoints if earlier else ""  # It may have run under another root.
    user = personal_user(job, backend, team_user=identity, team_folder=team_folder, checkpoints=resumes_from)
    user_folder = personal_folder(job, root)
    base = (user and user_folder) or team_folder
    home = f"{base}/{folder}"
    output = job.output_location
    checkpoints = f"{job.checkpoint_location}/{folder}" if job.checkpoint_location else f"{home}/checkpoints"
    checkpoints = resumes_from or checkpoints
    folders = {base}
    if user_folder and is_under(resumes_from, user_folder):
        folders.add(user_folder)
    elif earlier and is_under(checkpoints, root):
        _check_location(checkpoints, job)
    secrets = {name for name, value in job.environment.items() if value.startswith(SECRET_PREFIX)}
    environment = {name: value for name, value in job.environment.items() if name not in secrets}
    if job.group_id:
        output = output and f"{output}/{folder}"
    shared = slice_of(job, pool)
    locations = filter(None, [job.input_location, output, checkpoints if job.checkpointable else ""])
    return Order(
        key=key,
        job_id=job.pk,
        name=job.name,
        team=job.team.slug,
        product=product,
        machines=machines,
        command=job.command or "",
        issued=instant(now),
        state=f"{base}/.gpuplan/{key}",
        output=output or f"{home}/output",
        checkpoints=checkpoints if job.checkpointable else "",
        input=job.input_location,
        checkpoint_seconds=60 * (job.checkpoint_minutes or PlanningRules.load().checkpoint_minutes),
        owner=identity if identity and backend.rules.uses_cluster_accounts else account,
        is_amd=pool.gpu_type.platform == Platform.ROCM,
        selector=pool.selector,
        avoided_hosts=_mixed_hosts(pool),
        least_seconds=seconds_before_reservation(pool, seconds, now),
        partition=pool.partition,
        image=job.image,
        cpus=job.cpus,
        memory_gb=job.memory_gb,
        disk_gb=-(-job.container_disk_gb // machines),
        volume_gb=-(-job.volume_disk_gb // machines) or backend.rules.default_volume_gb,
        environment=environment | job_variables(job, num_gpus),
        secrets={name: job.environment[name].removeprefix(SECRET_PREFIX) for name in sorted(secrets)},
        expected_seconds=seconds,
        grace_seconds=LaunchRules.load().grace_seconds,
        keep_disks=job.cleanup == Cleanup.STOP and not pool.is_own,
        report_url=f"{settings.BASE_URL}/api/v1/runner-reports/",
        metadata_url=settings.METADATA_URL if backend.rules.has_metadata_service else "",
        slice=shared[0].request_for(shared[1]) if shared else None,
        identity=user or identity,
        team_identity=identity if user else "",
        script=script,
        prefix=prefix,
        folders=sorted({*folders, *(top_folder(each, job.team_id) for each in locations)} - {""}),
    )


def _mixed_hosts(pool: Pool) -> list[str]:
    if not pool.cluster_id:
        return []
    outages = Outage.objects.filter(pool__cluster=pool.cluster_id, ends_at=None, note__endswith=Outage.MIXED)
    return sorted(set(map(host_of, outages.exclude(node=None).values_list("node__name", flat=True))))


def seconds_before_reservation(pool: Pool, expected: int, start: datetime) -> int:
    """Slurm starts no job whose time limit reaches into a reservation, though its estimate ends before."""
    if not pool.cluster_id:
        return 0
    ahead = pool.outages.filter(starts_at__gte=start + timedelta(seconds=expected)).exclude(reservation="")
    if not (first := ahead.aggregate(at=Min("starts_at"))["at"]):
        return 0
    return max(expected, instant(first) - instant(start) - 60 * LaunchRules.load().start_minutes)


def _check_location(location: str, job: Job) -> None:
    if fault := location_fault(location, job.team_id):
        raise Conflict(fault, code="not_under_root")


def is_spot(order: Order) -> bool:
    return order.product.purchase == Purchase.SPOT
