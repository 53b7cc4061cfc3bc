"""The installation's own finished runs as a job log."""

import csv
import io
from datetime import datetime, timedelta

from django.core.exceptions import ValidationError
from django.core.files.uploadedfile import SimpleUploadedFile

from core.models import Installation
from core.slots import HOUR
from fleet.models import GpuType
from planner.models import Run
from planner.simulation.replay.assumptions import ReplayConfig
from planner.states import OPEN_RUN_STATES, Trust


def own_log(config: ReplayConfig, now: datetime) -> SimpleUploadedFile:
    """The confirmed runs of the last days, as they would have run on the replay's GPU type."""
    since, zone = now - timedelta(days=config.from_day + config.days), Installation.load().zone
    runs = Run.objects.filter(trust=Trust.CONFIRMED, starts_at__gte=since, job__throughput=None, slice="")
    columns = ("job__submitted_at", "starts_at", "ends_at", "num_gpus", "speed", "team__slug")
    rows = runs.exclude(state__in=OPEN_RUN_STATES).values_list(*columns, "job__is_external", "job__hours")
    if not rows:
        raise ValidationError(
            {"log": "No run is on record for those days. Choose a file, or import a history."}
        )
    usual_speed = GpuType.objects.get(name=config.gpu_type).speed or 1
    text = io.StringIO()
    (writer := csv.writer(text)).writerow(["submit", "duration", "gpus", "team", "limit"])
    for submitted, start, end, gpus, speed, team, is_external, hours in rows:
        scale = speed / usual_speed
        limit = round(hours * HOUR * scale) if is_external and hours else ""
        submit = f"{max(submitted, since).astimezone(zone):%Y-%m-%d %H:%M:%S}"
        writer.writerow([submit, round((end - start).total_seconds() * scale), gpus, team, limit])
    return SimpleUploadedFile(f"Own runs until {now.astimezone(zone):%Y-%m-%d}.csv", text.getvalue().encode())
