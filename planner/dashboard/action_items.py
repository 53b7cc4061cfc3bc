"""The action items and pause proposals that a user sees."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any, Self

import msgspec
from django.db.models import Q
from django.utils import timezone

from core.models import ChangeRecord, User
from core.money import total
from core.prepared import prepared
from core.slots import FOREVER, HOUR, Instant, instant
from planner.dashboard.results import recent_results, unpack
from planner.models import Job, Plan, Run
from planner.plans.snapshots import live_snapshot
from planner.scheduling.action_items import Action, ActionItem, due_actions
from planner.states import JobState, RunState, Trust

ACTION_ITEMS = "action items"
# A step that nobody has answered stays on the list this long.
OVERDUE_HOURS = 1


class ActionRow(msgspec.Struct, array_like=True, gc=False):
    """What pages and the API show of an action item. An answer is checked against the live one."""

    key: str
    event_id: str
    action: Action
    at: Instant
    sentence: str
    place: str
    effect_of_declining: str
    job_id: int
    group_id: int | None
    team_id: int
    pool: str
    num_gpus: int
    cost: Decimal | None
    whole_rent: Decimal | None
    rent_to_approve: Decimal | None
    jobs_to_approve: int
    is_next: bool

    @classmethod
    def of(cls, item: ActionItem) -> Self:
        return cls(
            key=item.key,
            event_id=item.event_id,
            action=item.action,
            at=item.at,
            sentence=item.sentence,
            place=item.place,
            effect_of_declining=item.effect_of_declining,
            job_id=item.job.id,
            group_id=item.job.parent_id,
            team_id=item.job.team_id,
            pool=item.pool.slug,
            num_gpus=item.run.num_gpus,
            cost=item.cost,
            whole_rent=item.whole_rent,
            rent_to_approve=item.approval.amount if item.approval else None,
            jobs_to_approve=len(item.approval.rents) if item.approval else 0,
            is_next=item.is_next,
        )

    @property
    def needs_approval(self) -> bool:
        return self.rent_to_approve is not None


@dataclass(frozen=True)
class ActionList:
    rows: list[ActionRow]
    last_change: int  # the id of the last change record that the rows reflect


def compute_action_list(now: datetime) -> ActionList:
    """With the jobs that ended lately, whose GPUs may still have to be released."""
    last_change = prepared(ChangeRecord).values_list("pk", flat=True).first() or 0
    since = now - timedelta(hours=OVERDUE_HOURS)
    items = due_actions(live_snapshot(now, also=Q(closed_at__gte=since)), instant(since), FOREVER)
    return ActionList([ActionRow.of(item) for item in items], last_change)


def visible_action_items(user: User, now: datetime, hours: float) -> tuple[list[ActionRow], datetime]:
    """And as of when. Rent that needs approval is listed however far off it is.

    The steps of a job that somebody has changed or answered since then are left out until the next refresh.
    """
    result = recent_results(now).filter(name=ACTION_ITEMS).first()
    listed = unpack(result, ActionList) if result else compute_action_list(now)
    changes = prepared(ChangeRecord).filter(pk__gt=listed.last_change, object_type=Job._meta.verbose_name)
    hidden, until = set(changes.values_list("object_id", flat=True)), instant(now) + hours * HOUR
    if not user.is_lead:  # Their colleagues' steps are not theirs to answer.
        named = {row.job_id for row in listed.rows if row.team_id in user.team_ids}
        own = Job.objects.filter(pk__in=named, submitted_by=user).values_list("pk", flat=True)
        hidden |= named - set(own)
    rows = [
        row
        for row in listed.rows
        if (row.at < until or row.needs_approval)
        and user.sees_team(row.team_id)
        and not user.is_viewer
        and hidden.isdisjoint((row.job_id, row.group_id))
    ]
    return rows, result.as_of if result else now


@dataclass(frozen=True)
class ActionGroup:
    """One row of the page: a step, or the same step for several jobs of a sweep."""

    rows: list[ActionRow]
    group_name: str

    @property
    def first(self) -> ActionRow:
        return self.rows[0]

    @property
    def job_id(self) -> int | None:
        return self.first.group_id if len(self.rows) > 1 else self.first.job_id

    @property
    def sentence(self) -> str:
        if len(self.rows) == 1:
            return self.first.sentence
        return f"{len(self.rows):,} jobs of {self.group_name}, each on {self.first.place}"

    @property
    def whole_rent(self) -> Decimal:
        return total(row.whole_rent for row in self.rows if row.whole_rent)

    @property
    def other_keys(self) -> str:
        return " ".join(row.key for row in self.rows[1:])


def group_rows(rows: list[ActionRow]) -> list[ActionGroup]:
    """By sweep, step, time and place. A sweep's rent is approved as a whole, whenever it begins."""
    groups: dict[tuple[int, object], list[ActionRow]] = defaultdict(list)
    for row in rows:
        at = None if row.needs_approval else row.at
        step = (row.action, at, row.place, row.is_next, row.effect_of_declining)
        groups[row.group_id or row.job_id, step].append(row)
    sweeps = {pk for (pk, _), members in groups.items() if len(members) > 1}
    names = dict(Job.objects.filter(pk__in=sweeps).values_list("pk", "name"))
    return [ActionGroup(members, names.get(pk, "")) for (pk, _), members in groups.items()]


def open_proposals(plan: Plan | None = None, job_id: int | None = None) -> list[dict[str, Any]]:
    """The current plan's proposed pauses that nobody has answered, with the jobs that they name."""
    plan = plan or Plan.objects.current()
    proposals = [each for each in plan.proposals if job_id in (None, each.job_id)] if plan else []
    named = [pk for proposal in proposals for pk in (proposal.job_id, *proposal.pause)]
    jobs = Job.objects.filter(closed_at=None).in_bulk(named)
    copying = Run.objects.filter(
        job__in=[proposal.job_id for proposal in proposals if proposal.saving],
        state=RunState.PROVISIONING,
        trust=Trust.ASSUMED,
        starts_at__gt=timezone.now(),
        tariff__isnull=False,
    )
    unbegun = {pk for pk, job in jobs.items() if job.state == JobState.WAITING}
    unbegun |= set(copying.values_list("job", flat=True))
    return [
        {"proposal": proposal, "job": jobs[proposal.job_id], "pause": [jobs[each] for each in proposal.pause]}
        for proposal in proposals
        if proposal.job_id in unbegun
        and jobs.keys() >= set(proposal.pause)
        and not jobs[proposal.job_id].declined_pauses
    ]
