"""What a change to the fleet, teams or rules means for jobs, runs and plans, in the same transaction."""

from datetime import datetime
from typing import Any

from django.core.exceptions import ValidationError
from django.db.models import F, Model, Q
from django.db.models.signals import post_save, pre_delete
from django.dispatch import receiver
from django.utils import timezone

from core.errors import Conflict
from core.models import Installation, Team, User
from core.signals import changed
from core.text import count
from fleet import models as fleet
from fleet.backends.locations import is_under
from fleet.connections import Connection
from fleet.signals import reservation_asked
from planner.clusters.people import follow_people
from planner.clusters.reconnecting import release_jobs
from planner.clusters.team_mapping import follow_accounts
from planner.dispatch.alarms import alarms_clear
from planner.dispatch.holds import holds_lift_after_fix
from planner.jobs.calendar_changes import follow_time_zone, follow_windows
from planner.jobs.services import jobs_resize
from planner.models import Job, Launch, LaunchRules, MemberLimit, PlanningRules, Run
from planner.plans.capacity_alarms import RESERVATION, check_pool_sizes, check_reservations
from planner.plans.rent_limits import rent_limits_record
from planner.plans.replan_requests import request_replan
from planner.plans.snapshots import live_snapshot
from planner.runs.rack_moves import move_runs_to_real_racks
from planner.scheduling.reservations import shortage
from planner.states import OPEN_RUN_STATES
from planner.teams.member_limits import limits_follow_user

CAUSES: dict[type[Model], str] = {
    **dict.fromkeys([fleet.TeamMapping, fleet.Account, fleet.Tenancy], "A team mapping changed"),
    fleet.Backend: "A connection changed",
    LaunchRules: "A launch rule changed",
    fleet.Cluster: "A connection changed",
    fleet.Commitment: "A commitment changed",
    fleet.ExchangeRate: "Exchange rates changed",
    fleet.FleetDefaults: "The fleet defaults changed",
    fleet.Provider: "A provider changed",
    fleet.Window: "A window changed",
    fleet.GpuType: "A GPU type changed",
    Installation: "The time zone or currency changed",
    PlanningRules: "A planning rule changed",
    fleet.Pool: "A pool changed",
    fleet.Quote: "Prices changed",
    fleet.Rack: "Racks changed",
    fleet.Reservation: "A reservation changed",
    fleet.SharedNodes: "Nodes for sharing changed",
    fleet.Site: "A site changed",
    Team: "A team changed",
    MemberLimit: "A member's limits changed",
}
# Fields that no plan depends on.
NEVER_PLANNED = {
    "name",
    "note",
    "digest_time",
    "solve_seconds",
    "priority_hours",
    "partition",
    "preemptible_by_default",
}


@receiver(changed)
def replan_after_change(instance: Model, by: User | None, now: datetime, fields: set[str], **_: Any) -> None:
    if fields and fields <= NEVER_PLANNED:
        return
    if isinstance(instance, fleet.Outage):
        request_replan(_outage_cause(instance, now), by=by, now=now, at_once=True)
    elif cause := CAUSES.get(type(instance)):
        is_rack_removed = isinstance(instance, fleet.Rack) and bool(instance.retired_at)
        request_replan(cause, by=by, now=now, at_once=is_rack_removed)


def _outage_cause(outage: fleet.Outage, now: datetime) -> str:
    subject = f"Rack {outage.rack}" if outage.rack else str(outage.pool)
    if outage.node:
        subject = f"Node {outage.node}"
    if outage.pk is None or (outage.ends_at and outage.ends_at <= now):
        return f"{subject} is back in service"
    return f"{subject} failed" if outage.kind == fleet.Outage.Kind.FAILURE else f"Maintenance of {subject}"


@receiver(changed, sender=PlanningRules)
def guard_rent_limits(instance: PlanningRules, by: User | None, fields: set[str], **_: Any) -> None:
    rent_limits_record(instance, fields, by=by)


@receiver(changed, sender=fleet.GpuType)
def resize_jobs(instance: fleet.GpuType, now: datetime, fields: set[str], **_: Any) -> None:
    if "speed" in fields and instance.speed:
        jobs_resize(instance, now=now)


@receiver(pre_delete, sender=fleet.Site)
def protect_sites_of_jobs(instance: fleet.Site, **_: Any) -> None:
    """A job left without its sites would be free to run anywhere."""
    if job := Job.objects.filter(Q(sites=instance) | Q(data_sites=instance), closed_at=None).first():
        raise Conflict(f"{instance} cannot be deleted, because the open job {job} names it.", code="in_use")


@receiver(pre_delete, sender=fleet.Cluster)
def release_jobs_of_cluster(instance: fleet.Cluster, **_: Any) -> None:
    release_jobs(instance, now=timezone.now())


@receiver(pre_delete, sender=fleet.SharedNodes)
def protect_shared_nodes(instance: fleet.SharedNodes, **_: Any) -> None:
    _refuse_for(_runs_on(instance), f"{instance} cannot be given back")


@receiver(changed, sender=fleet.SharedNodes)
def protect_slices(instance: fleet.SharedNodes, fields: set[str], **_: Any) -> None:
    """Refuse changes that would end runs. More nodes, or another slowdown, harm none."""
    runs = _runs_on(instance) if instance.pk else []
    if fields & {"mode", "layout", "replicas", "uses_dra"}:
        _refuse_for(runs, "These GPUs cannot be repartitioned")
    if fields & {"team", "across_teams"}:
        _refuse_for([run for run in runs if not instance.serves(run.job.team_id)], "The team cannot change")
    if runs and "nodes" in fields:
        kept = set(instance.nodes.values_list("pk", flat=True))
        lost = [run for run in runs if any(place[0] not in kept for place in run.nodes or run.placed)]
        _refuse_for(lost, "Those nodes cannot be given back")


def _runs_on(group: fleet.SharedNodes) -> list[Run]:
    return list(Run.objects.filter(shared_nodes_id=group.pk, state__in=OPEN_RUN_STATES).select_related("job"))


def _refuse_for(runs: list[Run], refusal: str) -> None:
    if runs:
        last = max(runs, key=lambda run: run.ends_at)
        raise Conflict(
            f"{refusal}, because of {count(len(runs), 'open run')} on the slices. "
            f"The last to end is {last.job}.",
            code="in_use",
        )


@receiver(changed, sender=fleet.Backend)
def create_launch_rules(**_: Any) -> None:
    """Create the row from which pages read that renting is not allowed yet."""
    LaunchRules.load()


@receiver(changed, sender=fleet.Backend)
@receiver(changed, sender=fleet.StorageRoot)
def protect_open_launches(instance: fleet.Backend | fleet.StorageRoot, fields: set[str], **_: Any) -> None:
    """Refuse another account or root, with which running machines and their receipts would seem gone."""
    launches = Launch.objects.filter(closed_at=None)
    if isinstance(instance, fleet.Backend):
        is_lost = instance.pk and fields & {"profile"} and launches.filter(backend=instance).exists()
    else:
        roots = list(fleet.StorageRoot.objects.values_list("location", flat=True))
        is_lost = any(
            not any(is_under(place, root) for root in roots)
            for launch in launches.exclude(sent_at=None)
            for place in (launch.order.state, launch.order.output)
        )
    if is_lost:
        raise Conflict(f"Running jobs depend on {instance} as it is. Change it later.", code="in_use")


@receiver(changed, sender=fleet.TeamMapping)
@receiver(changed, sender=fleet.Account)
@receiver(changed, sender=fleet.Tenancy)
def lift_holds_of_team(instance: fleet.TeamMapping, by: User | None, now: datetime, **_: Any) -> None:
    if backend := Connection.of_mapping(instance).backend:
        holds_lift_after_fix(backend, team_id=instance.team_id, by=by, now=now)


@receiver(changed, sender=fleet.Backend)
def lift_holds_of_connection(
    instance: fleet.Backend, by: User | None, now: datetime, fields: set[str], **_: Any
) -> None:
    if fields - {"name"}:
        holds_lift_after_fix(instance, by=by, now=now)


@receiver(changed, sender=fleet.Pool)
def lift_holds_of_partition(
    instance: fleet.Pool, by: User | None, now: datetime, fields: set[str], **_: Any
) -> None:
    if "partition" in fields and instance.backend:
        holds_lift_after_fix(instance.backend, by=by, now=now)


@receiver(changed, sender=Installation)
def move_jobs_with_the_zone(now: datetime, fields: set[str], **_: Any) -> None:
    if "time_zone" in fields:
        follow_time_zone(now=now)


@receiver(changed, sender=fleet.Window)
def move_jobs_with_their_window(now: datetime, fields: set[str], **_: Any) -> None:
    if "weekly" in fields:
        follow_windows(now=now)


@receiver(changed, sender=fleet.Pool)
def move_runs_off_placeholders(instance: fleet.Pool, now: datetime, fields: set[str], **_: Any) -> None:
    if "racks" in fields:
        move_runs_to_real_racks(instance, now=now)


@receiver(changed, sender=fleet.Pool)
@receiver(changed, sender=fleet.Rack)
def recheck_pool_sizes(now: datetime, **_: Any) -> None:
    check_pool_sizes(now=now)


@receiver(changed, sender=fleet.Pool)
def unpin_jobs_of_retired_pool(instance: fleet.Pool, **_: Any) -> None:
    if instance.retired_at:
        pinned = Job.objects.filter(pinned_pool=instance, closed_at=None)
        pinned.update(pinned_pool=None, revision=F("revision") + 1)


@receiver(changed, sender=fleet.TeamMapping)
@receiver(changed, sender=fleet.Account)
@receiver(changed, sender=fleet.Tenancy)
@receiver(changed, sender=fleet.Cluster)
@receiver(changed, sender=Team)
def reassign_external_jobs(now: datetime, fields: set[str], **_: Any) -> None:
    is_deleted = not fields
    if is_deleted or fields & {"cluster", "accounts", "name", "team", "default_team", "slug"}:
        for cluster in fleet.Cluster.objects.all():
            follow_accounts(cluster, now=now)


@receiver(changed, sender=User)
def drop_limits_of_former_members(
    instance: User, by: User | None, now: datetime, fields: set[str], **_: Any
) -> None:
    if fields & {"role", "teams"}:
        limits_follow_user(instance, by=by, now=now)


@receiver(post_save, sender=User)
def give_outside_jobs_to_accounts(instance: User, update_fields: object, raw: bool, **_: Any) -> None:
    """Not on `changed`, which a user who is made by `createsuperuser` does not send."""
    if not (raw or update_fields or instance.scheduler_name):
        follow_people()


@receiver(reservation_asked)
def refuse_unmet_reservation(instance: fleet.Reservation, now: datetime, **_: Any) -> None:
    snapshot = live_snapshot(now)
    pool = snapshot.fleet.pools.get(instance.pool_id)
    if pool is None:
        raise ValidationError(
            {"pool": f"No job is planned on {instance.pool} until its GPU type has a speed."}
        )
    wanted = next(each for each in pool.reservations if each.id == instance.pk)
    others = [each for each in pool.reservations if each is not wanted]
    if cause := shortage(snapshot, pool, wanted, others):
        raise ValidationError({"num_gpus": cause})


@receiver(changed, sender=fleet.Outage)
@receiver(changed, sender=fleet.Pool)
@receiver(changed, sender=fleet.Rack)
@receiver(changed, sender=fleet.Reservation)
@receiver(changed, sender=fleet.SharedNodes)
def recheck_reservations(instance: Model, now: datetime, **_: Any) -> None:
    if isinstance(instance, fleet.Outage) and instance.node_id:
        return  # A sync brings many of these, and checks once at its end.
    if fleet.Reservation.objects.filter(ends_at__gt=now).exists():
        check_reservations(live_snapshot(now))
    else:
        alarms_clear(RESERVATION, now=now)
