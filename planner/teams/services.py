"""Top-ups of a team's monthly rent budget, and the warning that it is running out."""

from datetime import datetime
from decimal import Decimal

from django.core.exceptions import PermissionDenied, ValidationError
from django.db import transaction
from django.urls import reverse
from django.utils import timezone

from core.errors import Conflict
from core.models import Installation, User
from core.money import format_money
from core.services import audit
from core.services.notifications import Message, notify
from core.slots import to_datetime
from planner.models import BudgetWarning, TopUp
from planner.plans.replan_requests import request_replan
from planner.scheduling.snapshot import Snapshot
from planner.scheduling.teams import budget_uses
from planner.teams.snapshots import month_of

WARNING_SHARE = Decimal("0.8")


@transaction.atomic
def top_up_ask(top_up: TopUp, *, by: User | None, now: datetime | None = None) -> TopUp:
    installation = Installation.load()
    now = now or timezone.now()
    if by and not by.is_lead:
        raise PermissionDenied("Only a team lead can request a top-up.")
    if by and not by.manages_team(top_up.team_id):
        raise ValidationError({"team": "You can ask only for your own teams."})
    if top_up.team.monthly_rent_budget is None:
        raise Conflict(f"{top_up.team} has no budget, so its rent is not limited.", code="no_budget")
    top_up.month, top_up.asked_by = month_of(now, installation.zone), by
    audit.save(top_up, by=by, now=now)
    title = f"{top_up.team} asks an admin for {format_money(top_up.amount, installation.currency)} more rent"
    notify([Message(title, reverse("team", args=[top_up.team_id]), top_up.reason)], now=now)
    return top_up


@transaction.atomic
def top_up_decide(top_up: TopUp, *, approve: bool, by: User | None, now: datetime) -> None:
    installation = Installation.load()
    state = TopUp.State.APPROVED if approve else TopUp.State.DECLINED
    if approve and top_up.month < month_of(now, installation.zone):
        raise Conflict("Its month is over.", code="stale")
    if not TopUp.objects.filter(pk=top_up.pk, state=TopUp.State.ASKED).update(state=state, decided_by=by):
        raise Conflict("This top-up has been decided already.", code="stale")
    top_up.refresh_from_db()
    audit.log(top_up, state, by=by, after={"amount": top_up.amount})
    title = f"The top-up of {format_money(top_up.amount, installation.currency)} for {top_up.team} is {state}"
    notify([Message(title, reverse("team", args=[top_up.team_id]), team_id=top_up.team_id)], now=now)
    if approve:
        request_replan("A team's budget was topped up", by=by, now=now)


def warn_of_budgets(snapshot: Snapshot) -> None:
    now = to_datetime(snapshot.now)
    for team_id, use in budget_uses(snapshot).items():
        if not use.limit or use.taken < WARNING_SHARE * use.limit:
            continue
        values = {"team_id": team_id, "month": month_of(now, snapshot.zone), "limit": use.limit}
        if BudgetWarning.objects.filter(**values).exists():
            continue
        team = BudgetWarning.objects.create(**values).team
        title = f"{team} has spent or planned {use.taken / use.limit:.0%} of this month's rent budget"
        taken, limit = (format_money(each, snapshot.currency) for each in (use.taken, use.limit))
        path = reverse("team", args=[team_id])
        body = f"That is {taken} of {limit}."
        notify([Message(title, path, body, team_id), Message(title, path, body)], now=now)
