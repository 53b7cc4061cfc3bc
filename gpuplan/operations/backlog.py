"""The work that waits. It is counted in the database, as the broker's messages only wake workers."""

from typing import NamedTuple

from billing.services.reconciliations import open_invoices
from core.models import Delivery, Upload
from planner.models import ReplanRequest, WhatIf
from planner.simulation_kinds import SIMULATION_KINDS


class BacklogItem(NamedTuple):
    name: str
    label: str
    size: int


def backlog() -> list[BacklogItem]:
    uploads = Upload.objects.filter(state__in=Upload.AT_WORK)
    invoices = open_invoices().filter(stale_marks__gt=0, error="")
    what_ifs = WhatIf.objects.filter(state__in=[WhatIf.State.QUEUED, WhatIf.State.SOLVING])
    simulations = [
        BacklogItem(name, kind.backlog_label, kind.unfinished().count())
        for name, kind in SIMULATION_KINDS.items()
    ]
    return [
        BacklogItem("replans", "Changes to plan for", ReplanRequest.objects.count()),
        BacklogItem("uploads", "Files to read or import", uploads.count()),
        BacklogItem("invoices", "Bills to match", invoices.count()),
        BacklogItem("what_ifs", "What-ifs to answer", what_ifs.count()),
        *simulations,
        BacklogItem("notifications", "Notifications to send", Delivery.objects.count()),
    ]
