"""What people and runners do to launches. The dispatcher does the rest."""

from datetime import datetime, timedelta
from hmac import compare_digest

from django.db import transaction
from django.db.models import F, QuerySet
from django.urls import reverse
from django.utils import timezone

from core.errors import Conflict
from core.locks import writing
from core.models import Installation, User
from core.queues import enqueue_on_commit
from core.services import audit
from fleet.backends.interface import KEY
from fleet.backends.runner.receipts import Outcome, Receipt
from planner.dispatch.alarms import alarm_raise, alarms_clear
from planner.dispatch.copies import detect_copy
from planner.jobs.access import require_may_change_runs
from planner.jobs.notifications import tell_owners
from planner.models import Launch, LaunchRules
from planner.states import Ending

RESTORED = "restored from a backup"
KEEP_LONGER = timedelta(days=14)


def launch_with_token(token: str) -> Launch | None:
    """The open launch that has this token. A token expires when its launch is closed."""
    key = token.partition(".")[0]
    launch = Launch.objects.filter(key=key, closed_at=None).first() if KEY.fullmatch(key) else None
    return launch if launch and compare_digest(launch.token.encode(), token.encode()) else None


def launch_report(launch: Launch, receipt: Receipt, *, now: datetime) -> bool:
    """Notes a runner's report, and returns whether it should stop. Only stored receipts count as proof."""
    values: dict[str, object] = {"heard_at": now}
    if receipt.outcome != Outcome.RUNNING and launch.reported_end != Outcome.UNSAVED:
        values["reported_end"] = receipt.outcome
    if receipt.rank == 0 and receipt.percent is not None:
        values["percent"] = receipt.percent
    Launch.objects.filter(pk=launch.pk).update(**values)
    if receipt.outcome != Outcome.RUNNING or launch.heard_at is None:  # It has ended, or begun.
        enqueue_on_commit("planner.tasks.dispatch")
    return bool(launch.ending) and not LaunchRules.load().is_copy


def launches_end(launches: QuerySet[Launch], ending: str, *, now: datetime) -> None:
    """Ends launches from outside a pass. This overrides any other ending, except completed and cancelled."""
    launches.exclude(ending__in=[Ending.COMPLETED, Ending.CANCELLED, ending]).update(
        ending=ending, detail="", ending_at=now, version=F("version") + 1
    )


def launches_switch(*, stop: bool, by: User | None) -> None:
    """Stops or resumes new launches. A copy of the database that resumes takes over its machines."""
    with writing(LaunchRules, 1):
        rules = LaunchRules.load()
        rules.is_stopped = stop
        audit.save(rules, by=by)


@transaction.atomic
def launches_hold_after_restore(*, made_at: datetime, now: datetime) -> None:
    """Stops new launches, since jobs may have been cancelled or completed after the backup was made."""
    launches_switch(stop=True, by=None)
    detect_copy(now=now, is_restored=True)
    # Someone may have asked since to keep them longer, so the notice begins anew.
    Launch.objects.exclude(disks_warned_at=None).filter(keeps_disks=True).update(disks_warned_at=None)
    alarms_clear(RESTORED, now=now)
    text = (
        f"A backup of {made_at.astimezone(Installation.load().zone):%Y-%m-%d %H:%M} was restored, so new "
        "launches are stopped. Cancel the waiting jobs that are no longer wanted, and then resume launches. "
        "A job whose completion marker exists does not run again."
    )
    alarm_raise(RESTORED, text, reverse("launch-list"), now=now)


@transaction.atomic
def launch_discard_disks(launch: Launch, *, by: User | None) -> None:
    """Has the dispatcher terminate the launch's stopped machines."""
    require_may_change_runs(by, [launch.run])
    if not _with_kept_disks(launch).update(keeps_disks=False):
        raise Conflict("It keeps no disks.", code="no_disks")
    audit.log(launch, "disks discarded", by=by)
    tell_owners([launch.job], "had its kept disks deleted", by=by, now=timezone.now())


@transaction.atomic
def launch_keep_disks(launch: Launch, *, by: User | None, now: datetime) -> None:
    """Keeps the disks for KEEP_LONGER from now, even past the job's cost limit."""
    require_may_change_runs(by, [launch.run])
    until = now + KEEP_LONGER
    expiring = _with_kept_disks(launch).filter(disks_expire_at__lte=until)
    if not expiring.update(disks_kept_until=until, disks_expire_at=until, disks_warned_at=None):
        raise Conflict(f"It has no disks that expire within {KEEP_LONGER.days} days.", code="no_disks")
    audit.log(launch, "disks kept longer", by=by, after={"until": until})


def _with_kept_disks(launch: Launch) -> QuerySet[Launch]:
    return Launch.objects.filter(pk=launch.pk, has_disks=True, keeps_disks=True)
