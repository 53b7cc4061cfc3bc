"""Changes to the fleet, teams and rules ask for a new plan, in the transaction that made them."""

from datetime import datetime
from typing import Any

from django.db.models import Model, Q
from django.db.models.signals import pre_delete
from django.dispatch import receiver
from django.utils import timezone

from core.errors import Conflict
from core.models import Installation, Team, User
from core.signals import changed
from core.text import count
from fleet.backends.locations import is_under
from fleet.models import (
    Account,
    Backend,
    Cluster,
    Commitment,
    ExchangeRate,
    FleetDefaults,
    GpuType,
    Outage,
    Pool,
    Provider,
    Quote,
    Rack,
    Reservation,
    SharedNodes,
    Site,
    StorageRoot,
    Tenancy,
    Window,
)
from planner.jobs.calendar_changes import follow_time_zone, follow_windows
from planner.jobs.services import jobs_resize
from planner.models import Job, Launch, LaunchRules, PlanningRules, Run
from planner.plans.rent_limits import rent_limits_note
from planner.plans.replan_requests import request_replan
from planner.states import OPEN_RUN_STATES, JobState

CAUSES: dict[type[Model], str] = {
    Account: "A team's account changed",
    Tenancy: "A team's account changed",
    Backend: "A back end changed",
    LaunchRules: "A launch rule changed",
    Cluster: "A cluster changed",
    Commitment: "A commitment changed",
    ExchangeRate: "Exchange rates changed",
    FleetDefaults: "The fleet defaults changed",
    Provider: "A provider changed",
    Window: "A window changed",
    GpuType: "A GPU type changed",
    Installation: "The time zone or currency changed",
    PlanningRules: "A planning rule changed",
    Pool: "A pool changed",
    Quote: "Prices changed",
    Rack: "Racks changed",
    Reservation: "A reservation changed",
    SharedNodes: "Nodes for sharing changed",
    Site: "A site changed",
    Team: "A team changed",
}
NEVER_PLANNED = {"name", "note", "digest_time", "solve_seconds", "priority_hours", "partition"}


@receiver(changed)
def replan_after_change(instance: Model, by: User | None, now: datetime, fields: set[str], **_: Any) -> None:
    if fields and fields <= NEVER_PLANNED:
        return
    if isinstance(instance, Outage):
        request_replan(_outage_cause(instance, now), by=by, now=now, at_once=True)
    elif cause := CAUSES.get(type(instance)):
        request_replan(
            cause, by=by, now=now, at_once=isinstance(instance, Rack) and bool(instance.retired_at)
        )


def _outage_cause(outage: Outage, now: datetime) -> str:
    subject = (
        f"Node {outage.node}" if outage.node else f"Rack {outage.rack}" if outage.rack else str(outage.pool)
    )
    if outage.pk is None or (outage.ends_at and outage.ends_at <= now):
        return f"{subject} is back in service"
    return f"{subject} failed" if outage.kind == Outage.Kind.FAILURE else f"Maintenance of {subject}"


@receiver(changed, sender=PlanningRules)
def guard_rent_limits(instance: PlanningRules, by: User | None, fields: set[str], **_: Any) -> None:
    rent_limits_note(instance, fields, by=by)


@receiver(changed, sender=GpuType)
def keep_hours_of_jobs(instance: GpuType, now: datetime, fields: set[str], **_: Any) -> None:
    if "speed" in fields and instance.speed:
        jobs_resize(instance, now=now)


@receiver(pre_delete, sender=Site)
def keep_sites_of_jobs(instance: Site, **_: Any) -> None:
    """A job left without its sites would be free to run anywhere."""
    if job := Job.objects.filter(Q(sites=instance) | Q(data_sites=instance), closed_at=None).first():
        raise Conflict(f"{instance} cannot be deleted, because the open job {job} names it.", code="in_use")


@receiver(pre_delete, sender=Cluster)
def close_jobs_that_wait_there(instance: Cluster, **_: Any) -> None:
    waiting = Job.objects.filter(scheduler_jobs__cluster=instance, is_external=True, state=JobState.WAITING)
    waiting.update(state=JobState.CANCELLED, closed_at=timezone.now())


@receiver(pre_delete, sender=SharedNodes)
def keep_shared_nodes_in_use(instance: SharedNodes, **_: Any) -> None:
    _refuse_for(_runs_on(instance), f"{instance} cannot be given back")


@receiver(changed, sender=SharedNodes)
def keep_slices_in_use(instance: SharedNodes, fields: set[str], **_: Any) -> None:
    """Cutting a GPU anew ends what runs on it. More nodes, or another slowdown, harm no run."""
    runs = _runs_on(instance) if instance.pk else []
    if fields & {"mode", "layout", "replicas", "uses_dra"}:
        _refuse_for(runs, "These GPUs cannot be repartitioned")
    if fields & {"team", "across_teams"}:
        _refuse_for([run for run in runs if not instance.serves(run.job.team_id)], "The team cannot change")
    if runs and "nodes" in fields:
        kept = set(instance.nodes.values_list("pk", flat=True))
        lost = [run for run in runs if any(place[0] not in kept for place in run.nodes or run.placed)]
        _refuse_for(lost, "Those nodes cannot be given back")


def _runs_on(group: SharedNodes) -> list[Run]:
    return list(Run.objects.filter(shared_nodes_id=group.pk, state__in=OPEN_RUN_STATES).select_related("job"))


def _refuse_for(runs: list[Run], refusal: str) -> None:
    if runs:
        last = max(runs, key=lambda run: run.ends_at)
        raise Conflict(
            f"{refusal}, because of {count(len(runs), 'open run')} on the slices. "
            f"The last to end is {last.job}.",
            code="in_use",
        )


@receiver(changed, sender=Backend)
def create_launch_rules(**_: Any) -> None:
    """Pages read from them that renting is not allowed yet."""
    LaunchRules.load()


@receiver(changed, sender=Backend)
@receiver(changed, sender=StorageRoot)
def keep_sight_of_launches(instance: Backend | StorageRoot, fields: set[str], **_: Any) -> None:
    """With another account or root, running machines and their receipts would seem to be gone."""
    launches = Launch.objects.filter(closed_at=None)
    if isinstance(instance, Backend):
        is_lost = instance.pk and fields & {"profile"} and launches.filter(backend=instance).exists()
    else:
        roots = list(StorageRoot.objects.values_list("location", flat=True))
        is_lost = any(
            not any(is_under(place, root) for root in roots)
            for launch in launches.exclude(sent_at=None)
            for place in (launch.order.state, launch.order.output)
        )
    if is_lost:
        raise Conflict(f"Running jobs depend on {instance} as it is. Change it later.", code="in_use")


@receiver(changed, sender=Installation)
def move_jobs_with_the_zone(now: datetime, fields: set[str], **_: Any) -> None:
    if "time_zone" in fields:
        follow_time_zone(now=now)


@receiver(changed, sender=Window)
def move_jobs_with_their_window(now: datetime, fields: set[str], **_: Any) -> None:
    if "weekly" in fields:
        follow_windows(now=now)
