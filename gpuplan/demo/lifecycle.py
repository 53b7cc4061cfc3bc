"""The demo's data folder: kept through a day, and made afresh on a later one."""

import shutil
from datetime import datetime
from zoneinfo import ZoneInfo

from django.conf import settings
from django.core.management import CommandError
from django.db import connection, transaction

from core.models import Installation, User
from core.models.installation import machine_time_zone
from fleet.models import Site
from gpuplan import home
from gpuplan.backups.archive import FOLDERS
from gpuplan.database import require_current
from gpuplan.demo.capacity import add_capacity_plan
from gpuplan.demo.efficiency import add_measured_use
from gpuplan.demo.own_load import add_own_load
from gpuplan.demo.past_month import add_dispute, add_month_before, add_past_month
from gpuplan.demo.people import add_member_limit, add_people, hand_out_jobs
from gpuplan.demo.reference_day import lay_out_reference_day
from gpuplan.demo.reserved import add_reservation
from gpuplan.demo.teams import add_teams_and_workflows


def prepare_demo(*, now: datetime) -> None:
    marker, zone = settings.DATA_FOLDER / home.DEMO_MARKER, machine_time_zone()
    today = now.astimezone(ZoneInfo(zone)).date().isoformat()
    require_current()
    is_filled = User.objects.exists() or Site.objects.exists()
    if is_filled and not (marker.exists() and Installation.objects.filter(is_demo=True).exists()):
        marker.unlink(missing_ok=True)
        raise CommandError(
            f"{settings.DATA_FOLDER} holds real data, so the demo will not use it. "
            "Set GPUPLAN_HOME to an empty folder."
        )
    if is_filled and marker.read_text() == today:
        return
    marker.write_text("being made")
    if is_filled:
        _erase()
        require_current()
    with transaction.atomic():
        lay_out_reference_day(now=now, zone=zone)
        Installation.objects.update(is_demo=True)
        add_people()
    add_past_month(now=now)
    add_month_before(now=now)
    add_dispute(now=now)
    add_own_load(now=now)
    add_measured_use(now=now)
    add_reservation(now=now)
    add_teams_and_workflows(now=now)
    with transaction.atomic():
        hand_out_jobs()
        add_member_limit()
    add_capacity_plan(now=now)
    marker.write_text(today)


def leave_demo() -> None:
    """Unmark the folder: it may now get real data, which a later demo must neither open nor erase."""
    (settings.DATA_FOLDER / home.DEMO_MARKER).unlink(missing_ok=True)
    Installation.objects.filter(is_demo=True).update(is_demo=False)


def _erase() -> None:
    """Delete the database and the files. Flushing would lose the rows that migrations ship."""
    connection.close()
    for path in settings.DATA_FOLDER.glob(f"{home.DATABASE_FILE}*"):
        path.unlink()
    for folder in FOLDERS:
        shutil.rmtree(settings.DATA_FOLDER / folder, ignore_errors=True)
