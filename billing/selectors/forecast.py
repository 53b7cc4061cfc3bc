"""Where each team's rent will end this month, and what the inference base load will cost."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal

import numpy as np
from dateutil.relativedelta import relativedelta

from billing.selectors.chargeback import MONTH
from billing.selectors.rates import internal_rates
from billing.selectors.run_costs import rented_costs
from core.models import Installation, Team, User
from core.money import ZERO, to_cents, total
from core.slots import day_of, instant, midnight
from fleet.models import Pool, Purchase
from planner.models import Job, Run
from planner.plans.snapshots import live_snapshot
from planner.scheduling.durations import planned_runs
from planner.scheduling.snapshot import Snapshot
from planner.states import OPEN_JOB_STATES, Kind
from planner.teams.snapshots import limits_in

HISTORY_DAYS = 28
LEAST_DAYS = 3
DRAWS = 2000
HOURS_A_MONTH = 730


@dataclass(frozen=True)
class Forecast:
    """Rent as budgets count it, with the spot surcharge. `low` and `high` bound 80 % of the draws."""

    team: Team
    certain: Decimal
    assumed: Decimal
    planned: Decimal
    expected: Decimal
    low: Decimal | None  # None with too little history
    high: Decimal | None
    budget: Decimal | None  # with its top-ups
    daily: Decimal  # the mean of the past days

    @property
    def verdict(self) -> str:
        if (budget := self.budget) is None:
            return ""
        if self.expected > budget:
            return "Over"
        return "At risk" if (self.high or ZERO) > budget else "Within"


def forecasts(user: User, now: datetime) -> tuple[list[Forecast], int]:
    """Each team's forecast, and the number of past days from which the coming ones are drawn.

    A coming day costs at least what is planned for it.
    """
    zone = Installation.load().zone
    today = day_of(instant(now), zone)
    month = today.replace(day=1)
    first_run = Run.objects.order_by("starts_at").values_list("starts_at", flat=True).first()
    since = max(today - timedelta(days=HISTORY_DAYS), day_of(instant(first_run or now), zone))
    history = [since + timedelta(days=days) for days in range((today - since).days)]
    spent = defaultdict[tuple[int, date], Decimal](Decimal)
    so_far = defaultdict[tuple[int, bool], Decimal](Decimal)
    for cost in rented_costs(midnight(min(since, month), zone), instant(now), zone, now):
        spent[cost.team_id, cost.day] += cost.run + cost.surcharge
        if cost.day >= month:
            so_far[cost.team_id, cost.is_certain] += cost.run + cost.surcharge
    days = [today + timedelta(days=days) for days in range((month + MONTH - today).days)]
    planned = _planned(live_snapshot(now), days)
    results = []
    for team in user.visible_teams():
        known = so_far[team.pk, True] + so_far[team.pk, False]
        ahead = [planned[team.pk, day] for day in days]
        expected = known + total(ahead)
        low = high = None
        if len(history) >= LEAST_DAYS:
            past = [float(spent[team.pk, day]) for day in history]
            drawn = np.random.default_rng(team.pk).choice(past, (DRAWS, len(days) - 1))
            rests = np.maximum(drawn, np.array(ahead[1:], float)).sum(axis=1)
            low, expected, high = (
                known + ahead[0] + Decimal(f"{rest:.2f}")
                for rest in (np.quantile(rests, 0.1), rests.mean(), np.quantile(rests, 0.9))
            )
        figures = (so_far[team.pk, True], so_far[team.pk, False], total(ahead), expected, low, high)
        daily = total(spent[team.pk, day] for day in history) / max(1, len(history))
        results.append(Forecast(team, *figures, limits_in(month, [team]).get(team.pk), daily))
    return results, len(history)


def _planned(snapshot: Snapshot, days: list[date]) -> defaultdict[tuple[int, date], Decimal]:
    """The rent that is planned from now on, by team id and day."""
    planned = defaultdict[tuple[int, date], Decimal](Decimal)
    for run in (*(run for run in snapshot.runs if run.is_open), *planned_runs(snapshot)):
        for day in days if run.tariff else ():
            start, end = max(snapshot.now, midnight(day, snapshot.zone)), midnight(day, snapshot.zone, 1)
            if start < run.end and run.start < end:
                planned[run.team_id, day] += run.cost_between(start, end)
    return planned


@dataclass(frozen=True)
class BaseLoad:
    """One month. GPUs are counted as A100."""

    month: date
    gpus: float
    own: Decimal | None
    rented: Decimal | None


def base_loads(user: User, growth: Decimal, now: datetime) -> list[BaseLoad]:
    """A year of the least that inference needs at any time of day, growing by `growth` each month."""
    snapshot = live_snapshot(now)
    services = Job.objects.filter(
        kind=Kind.INFERENCE, group=None, state__in=OPEN_JOB_STATES, team__in=user.visible_teams()
    ).select_related("gpu_type")
    load = np.zeros(96)
    for service in services:
        profile = service.profile or [{"from": "00:00", "gpus": 0}]
        starts = [int(block["from"][:2]) * 4 + int(block["from"][3:]) // 15 for block in profile]
        # The day's last block goes on until the first.
        blocks = np.searchsorted(starts, np.arange(96), "right") - 1
        gpus = np.array([block["gpus"] for block in profile])[blocks]
        load += gpus * (service.gpu_type.speed or 1 if service.gpu_type else 1)
    if not load.min():
        return []
    prices = [
        offer.price_per_gpu_hour / Decimal(str(pool.speed))
        for pool in snapshot.fleet.pools.values()
        for offer in pool.offers
        if pool.purchase == Purchase.ON_DEMAND
        and offer.start <= snapshot.now < offer.end
        and not offer.is_prepaid
    ]
    first = day_of(snapshot.now, snapshot.zone).replace(day=1)
    rates = (_own_rate(), min(prices, default=None))
    loads = []
    for months in range(13):
        size = Decimal(f"{load.min():.3f}") * (1 + growth) ** months
        own, rented = (None if rate is None else to_cents(rate * size * HOURS_A_MONTH) for rate in rates)
        loads.append(BaseLoad(first + relativedelta(months=months), float(size), own, rented))
    return loads


def _own_rate() -> Decimal | None:
    """The internal rate of an A100 hour, averaged over the own GPUs that have one."""
    rates = internal_rates()
    pools = Pool.objects.filter(purchase=Purchase.OWN, retired_at=None, gpu_type__in=rates)
    pools = pools.select_related("gpu_type").prefetch_related("racks")
    work = total(Decimal(str(pool.gpu_type.speed or 0)) * (pool.gpus or 0) for pool in pools)
    return total(rates[pool.gpu_type_id] * (pool.gpus or 0) for pool in pools) / work if work else None
