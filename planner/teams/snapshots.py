"""Loads the teams' fair shares, recent use and budgets, and their members' limits, for a snapshot."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from datetime import date, datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

from dateutil.relativedelta import relativedelta
from django.db.models import Q

from core.memo import RowMemo
from core.models import Team
from core.money import ZERO
from core.prepared import prepared
from core.queries import before
from core.slots import HOUR, SLOT, Instant, day_of, instant, midnight, slot_of, to_datetime
from fleet.models import Purchase
from fleet.snapshot import Fleet
from planner.models import MemberLimit, PlanningRules, Run, TopUp
from planner.scheduling.snapshot import JobSnapshot, Month, RunSnapshot, TeamSnapshot
from planner.scheduling.teams import faded_gpus

MemberLimits = Mapping[tuple[int, int], MemberLimit]  # by team and user
HALF_LIVES_COUNTED = 5
_converted_runs = RowMemo[tuple[int, float, Instant, Instant]]()


def month_of(now: datetime, zone: ZoneInfo) -> date:
    return day_of(instant(now), zone).replace(day=1)


def limits_in(month: date, teams: Iterable[Team]) -> dict[int, Decimal]:
    """By team, the month's budget with its approved top-ups."""
    limits = {team.pk: team.monthly_rent_budget for team in teams if team.monthly_rent_budget is not None}
    approved = prepared(TopUp).filter(month=month, state=TopUp.State.APPROVED, team__in=list(limits))
    for team_id, amount in approved.values_list("team", "amount"):
        limits[team_id] += amount
    return limits


def load_teams(
    now: datetime,
    zone: ZoneInfo,
    rules: PlanningRules,
    fleet: Fleet,
    jobs: Mapping[int, JobSnapshot],
    runs: Iterable[RunSnapshot],
) -> dict[int, TeamSnapshot]:
    """The teams that have a fair share or a budget. The snapshot counts the money of `jobs` itself."""
    teams = list(prepared(Team).filter(Q(guaranteed_percent__gt=0) | Q(monthly_rent_budget__isnull=False)))
    if not teams:
        return {}
    use = recent_use(now, rules, fleet) if any(team.guaranteed_percent for team in teams) else {}
    first = month_of(now, zone)
    months = defaultdict(list)
    for month in (first, first + relativedelta(months=1)):
        span = midnight(month, zone), midnight(month + relativedelta(months=1), zone)
        limits = limits_in(month, teams)
        spent = _spent(span[0], jobs, "team") if limits and month == first else {}
        for team_id, limit in limits.items():
            months[team_id].append(Month(*span, limit, spent.get((team_id,), ZERO)))
    paid_for = defaultdict[int, set[int]](set)
    for job in jobs.values():
        paid_for[job.team_id].add(job.id)
    for run in runs:
        if run.job_id in jobs:
            paid_for[run.team_id].add(run.job_id)
    return {
        team.pk: TeamSnapshot(
            team.pk,
            team.slug,
            team.guaranteed_percent / 100,
            use.get(team.pk, 0),
            tuple(months[team.pk]),
            tuple(sorted(paid_for[team.pk])),
        )
        for team in teams
    }


def member_limits(**which: int) -> MemberLimits:
    return {(limit.team_id, limit.user_id): limit for limit in prepared(MemberLimit).filter(**which)}


def member_months(
    now: datetime, zone: ZoneInfo, limits: MemberLimits, jobs: Container[int]
) -> dict[tuple[int, int], tuple[Month, ...]]:
    """By team and user, for the members whose rent is limited. The snapshot counts the money of `jobs`."""
    rents = {member: limit.monthly_rent for member, limit in limits.items() if limit.monthly_rent is not None}
    if not rents:
        return {}
    start, end, next_end = (midnight(month_of(now, zone) + relativedelta(months=n), zone) for n in range(3))
    spent = _spent(start, jobs, "team", "job__submitted_by")
    return {
        member: (Month(start, end, rent, spent[member]), Month(end, next_end, rent, ZERO))
        for member, rent in rents.items()
    }


def own_gpu_runs(since: Instant, until: Instant) -> Iterator[tuple[int, float, Instant, Instant]]:
    """Team, GPUs, start and end of each run on own GPUs that touches the time."""
    runs = prepared(Run).filter(
        before("starts_at", to_datetime(until)), pool__purchase=Purchase.OWN, ends_at__gt=to_datetime(since)
    )
    rows = runs.order_by().values_list("team", "num_gpus", "gpu_share", "starts_at", "ends_at")
    yield from _converted_runs.read(
        rows, lambda row: (row[0], row[1] * row[2], instant(row[3]), instant(row[4]))
    )


def recent_use(now: datetime, rules: PlanningRules, fleet: Fleet) -> dict[int, float]:
    """By team, its recent share of the own GPUs. It is fixed within a slot, so scenarios are repeatable."""
    at = slot_of(instant(now)) * SLOT
    half_life = rules.half_life_hours * HOUR
    gpus = sum(pool.largest_size(at) or 0 for pool in fleet.pools.values() if pool.is_own)
    used = defaultdict[int, float](float)
    for team_id, held, start, end in own_gpu_runs(at - HALF_LIVES_COUNTED * half_life, at):
        used[team_id] += faded_gpus(held, start, end, at, half_life)
    whole = max(gpus, sum(used.values()), 1)
    return {team_id: int(mean / whole * 1e4) / 1e4 for team_id, mean in used.items()}


def _spent(start: Instant, known: Container[int], *payer: str) -> dict[tuple[int, ...], Decimal]:
    """By the `payer` columns, what jobs other than `known` have cost since `start`, pro rata."""
    spent = defaultdict[tuple[int, ...], Decimal](Decimal)
    runs = prepared(Run).filter(ends_at__gt=to_datetime(start)).exclude(cost=ZERO).order_by()
    for job_id, cost, began, ended, *key in runs.values_list("job", "cost", "starts_at", "ends_at", *payer):
        if job_id not in known:
            since, until = instant(began), instant(ended)
            spent[tuple(key)] += cost if since >= start else cost * (until - start) / (until - since)
    return spent
