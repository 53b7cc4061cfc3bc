"""Asking for a new plan."""

import re
from collections import Counter
from collections.abc import Iterable
from datetime import datetime, timedelta

from django.db import transaction

from core.models import User
from core.prepared import prepared
from core.queues import enqueue_on_commit
from core.services import audit
from planner.models import ReplanRequest

# Ordinary changes wait this long for others, so that a burst makes one solve.
GATHER = timedelta(seconds=4)
SUBMITTED = "A job was submitted"


def request_replan(
    cause: str, *, by: User | None, now: datetime, at_once: bool = False, changes_facts: bool = True
) -> None:
    due_at = now if at_once else now + GATHER
    is_first_due = at_once and not prepared(ReplanRequest).filter(solve=None, due_at__lte=now).exists()
    ReplanRequest.objects.create(cause=cause[:300], user=by, due_at=due_at, changes_facts=changes_facts)
    if is_first_due:
        enqueue_on_commit("planner.tasks.replan")


def has_unclaimed_event(now: datetime) -> bool:
    """Whether a change that could affect runs waits for a solve. A submission affects none."""
    return prepared(ReplanRequest).filter(solve=None, due_at__lte=now).exclude(cause=SUBMITTED).exists()


@transaction.atomic
def replan_now(*, by: User | None, now: datetime) -> None:
    """Ask for a plan on a planner's word. No fact has changed, so jobs move only if that saves enough."""
    audit.log_action("asked", "plan", "A new plan", by=by)
    request_replan("A planner asked for a new plan", by=by, now=now, at_once=True, changes_facts=False)


def merge_causes(causes: Iterable[str]) -> list[str]:
    """Each distinct cause once, with its count: `A job was edited (3×)`. They may have counts already."""
    counts = Counter[str]()
    for cause in causes:
        counted = re.fullmatch(r"(.+) \((\d+)×\)", cause)
        counts[counted[1] if counted else cause] += int(counted[2]) if counted else 1
    return [f"{cause} ({times}×)" if times > 1 else cause for cause, times in counts.items()]
