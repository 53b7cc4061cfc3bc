"""The admin's page on what runs."""

import shutil

from django.conf import settings
from django.db import connection
from django.http import HttpResponse
from django.shortcuts import render
from django.template.defaultfilters import filesizeformat

from core.leases import LEASE
from core.models import Role
from core.report_sections import Figure
from core.text import count
from core.web.access import SignedIn, needs
from gpuplan import __version__
from gpuplan.operations.backlog import backlog
from planner.models import Plan

BROKERS = {
    "filesystem": "files in the data folder",
    "redis": "Redis",
    "rediss": "Redis",
    "redis+socket": "Redis",
}


@needs(Role.ADMIN)
def system(request: SignedIn) -> HttpResponse:
    scheme, disk = settings.CELERY_BROKER_URL.partition(":")[0], shutil.disk_usage(settings.DATA_FOLDER)
    rule = f"After {count(settings.PLAN_DAYS, 'day')}, one a day" if settings.PLAN_DAYS else "None is pruned"
    figures = [
        Figure("Version", __version__, "Sends e-mail" if settings.SENDS_EMAIL else "No e-mail is set up"),
        Figure("Database", connection.display_name, f"Messages go through {BROKERS.get(scheme, scheme)}"),
        Figure(
            "Free disk", filesizeformat(disk.free), f"Of {filesizeformat(disk.total)}, at the data folder"
        ),
        Figure("Plans kept", f"{Plan.objects.count():,}", rule),
    ]
    context = {
        "title": "System",
        "about": "The status of gpuplan's processes and services.",
        "figures": figures,
        "backlog": backlog(),
        "lease_seconds": LEASE.seconds,
    }
    return render(request, "gpuplan/system.html", context)
