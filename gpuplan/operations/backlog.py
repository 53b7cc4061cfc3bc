"""The work that waits. It is counted in the database, as the broker's messages are only nudges."""

from typing import NamedTuple

from billing.services.reconciliations import open_invoices
from core.models import Delivery, Upload
from planner.models import ReplanRequest, Replay, WhatIf


class Work(NamedTuple):
    name: str
    label: str
    size: int


def backlog() -> list[Work]:
    what_ifs = WhatIf.objects.filter(state__in=[WhatIf.State.QUEUED, WhatIf.State.SOLVING])
    replays = Replay.objects.filter(state__in=[Replay.State.QUEUED, Replay.State.RUNNING])
    return [
        Work("replans", "Changes to plan for", ReplanRequest.objects.count()),
        Work("uploads", "Files to read or import", Upload.objects.filter(state__in=Upload.AT_WORK).count()),
        Work("invoices", "Bills to match", open_invoices().filter(stale_marks__gt=0, error="").count()),
        Work("what_ifs", "What-ifs to answer", what_ifs.count()),
        Work("replays", "Replays to play", replays.count()),
        Work("notifications", "Notifications to send", Delivery.objects.count()),
    ]
