"""What a team's people and projects have used, and where each member stands against their limits."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any

from dateutil.relativedelta import relativedelta
from django.db.models import QuerySet

from core.models import Installation, Role, Team, User
from core.money import ZERO, to_cents
from core.slots import HOUR, Instant, instant, midnight, to_datetime
from fleet.models import Purchase
from planner.models import MemberLimit, Run
from planner.states import RunState
from planner.teams.snapshots import month_of

GROUPINGS = {"owner": "owner__username", "project": "project"}
HOLDING_GPUS = (RunState.PROVISIONING, RunState.RUNNING)


@dataclass
class Usage:
    """Hours and rent are those inside a period, of assumed runs too. Rent includes copying."""

    name: str = ""  # Empty: the runs without an owner, or without a project.
    gpus_in_use: float = 0
    own_gpu_hours: float = 0
    rented_gpu_hours: float = 0
    rent: Decimal = ZERO


@dataclass(frozen=True)
class MemberStanding:
    user: User
    limit: MemberLimit | None
    month: Usage  # with all that their started jobs will cost in it


def usage_by(by: str, runs: QuerySet[Run], since: datetime, now: datetime) -> list[Usage]:
    """By owner or by project, the largest user first."""
    rows = _usage(runs, [GROUPINGS[by]], instant(since), instant(now), now)
    for (name,), usage in rows.items():
        usage.name = name or ""
    return sorted(rows.values(), key=lambda row: (-row.own_gpu_hours - row.rented_gpu_hours, row.name))


def month_usage(team_ids: Collection[int], now: datetime) -> defaultdict[tuple[Any, ...], Usage]:
    """By team and owner, for the whole of this month."""
    zone = Installation.load().zone
    first = month_of(now, zone)
    span = midnight(first, zone), midnight(first + relativedelta(months=1), zone)
    return _usage(Run.objects.filter(team__in=team_ids, owner__isnull=False), ["team", "owner"], *span, now)


def visible_limits(user: User) -> QuerySet[MemberLimit]:
    """A member sees only their own."""
    limits = MemberLimit.objects.filter(team__in=user.visible_teams()).select_related("team", "user")
    return limits.filter(user=user) if user.role == Role.MEMBER else limits


def member_standings(team: Team, user: User, now: datetime) -> list[MemberStanding]:
    members = team.people.filter(role=Role.MEMBER, is_active=True)
    members = members.filter(pk=user.pk) if user.role == Role.MEMBER else members
    limits = {limit.user_id: limit for limit in visible_limits(user).filter(team=team)}
    usage = month_usage([team.pk], now)
    return [MemberStanding(each, limits.get(each.pk), usage[team.pk, each.pk]) for each in members]


def _usage(
    runs: QuerySet[Run], keys: list[str], start: Instant, end: Instant, now: datetime
) -> defaultdict[tuple[Any, ...], Usage]:
    rows = defaultdict[tuple[Any, ...], Usage](Usage)
    names = ("state", "starts_at", "ends_at", "num_gpus", "gpu_share", "cost", "pool__purchase")
    for run in runs.filter(ends_at__gt=to_datetime(start)).order_by().values(*keys, *names).iterator():
        since, until = instant(run["starts_at"]), instant(run["ends_at"])
        if since == until < end and run["cost"]:  # It was cancelled while its data was copied.
            rows[tuple(run[key] for key in keys)].rent += run["cost"]
        seconds, gpus = max(0, min(end, until) - max(start, since)), run["num_gpus"] * run["gpu_share"]
        is_in_use = run["state"] in HOLDING_GPUS and since <= instant(now) < until
        if not (seconds or is_in_use):
            continue
        usage = rows[tuple(run[key] for key in keys)]
        usage.gpus_in_use += gpus if is_in_use else 0
        usage.rent += run["cost"] * seconds / (until - since)
        if run["pool__purchase"] == Purchase.OWN:
            usage.own_gpu_hours += gpus * seconds / HOUR
        else:
            usage.rented_gpu_hours += gpus * seconds / HOUR
    for usage in rows.values():
        usage.rent = to_cents(usage.rent)
    return rows
