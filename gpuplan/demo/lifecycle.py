"""The demo's data folder: kept through a day, and made afresh on a later one."""

import shutil
from datetime import datetime
from zoneinfo import ZoneInfo

from django.conf import settings
from django.core.management import CommandError
from django.db import connection

from core.models import User
from core.models.installation import machine_time_zone
from gpuplan import home
from gpuplan.database import require_current
from gpuplan.demo.efficiency import add_measured_use
from gpuplan.demo.past_month import add_past_month
from gpuplan.demo.reference_day import lay_out_reference_day
from gpuplan.demo.teams import add_teams_and_workflows


def prepare_demo(*, now: datetime) -> None:
    marker, zone = settings.DATA_FOLDER / home.DEMO_MARKER, machine_time_zone()
    today = now.astimezone(ZoneInfo(zone)).date().isoformat()
    require_current()
    if not marker.exists() and User.objects.exists():
        raise CommandError(f"{settings.DATA_FOLDER} holds real data, so the demo will not use it.")
    if marker.exists() and marker.read_text() == today:
        return
    marker.write_text("being made")
    if User.objects.exists():
        _erase()
        require_current()
    lay_out_reference_day(now=now, zone=zone)
    add_past_month(now=now)
    add_measured_use(now=now)
    add_teams_and_workflows(now=now)
    marker.write_text(today)


def _erase() -> None:
    """Not by flushing, which would also lose the rows that migrations ship."""
    connection.close()
    for path in settings.DATA_FOLDER.glob(f"{home.DATABASE_FILE}*"):
        path.unlink()
    for folder in ("uploads", "invoices", "logs"):
        shutil.rmtree(settings.DATA_FOLDER / folder, ignore_errors=True)
