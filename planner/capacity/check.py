"""Plays a plan's fleets with the live scheduler, and sets what that costs beside the model's figure."""

from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, replace
from decimal import Decimal

import numpy as np

from core.slots import HOUR, Instant
from fleet.snapshot import Fleet, PoolSnapshot, RackSnapshot
from planner.capacity.demand import Floats
from planner.capacity.forecast import Forecast
from planner.capacity.market import LoadCurve, Market, loads_of
from planner.capacity.options import MONTH_HOURS, Steps
from planner.capacity.weeks import Week
from planner.simulation.replay.fleets import SimulatedFleet, homes_of
from planner.simulation.replay.live import play_live
from planner.simulation.replay.outcome import SimulatedJob

USABLE_SHARES = np.linspace(1, 0.5, 51)
Sizes = Sequence[tuple[PoolSnapshot, int]]  # the own and committed pools, with their GPUs


@dataclass(frozen=True)
class Played:
    """Money is for one hour. `rent` includes that for the work which is left over at the end."""

    model_rent: float
    rent: float
    waiting_cost: float
    jobs: float
    wait_hours: float  # of all jobs together
    deadlines: float
    missed: float
    model_rents: Floats  # if the jobs could use only each of the `USABLE_SHARES` of the capacity


@dataclass(frozen=True)
class Check:
    weeks: Sequence[Played]
    months: int

    @property
    def corrections(self) -> Floats:
        """What each week would add to the model's total, if all were like it."""
        hourly = np.array([each.rent + each.waiting_cost - each.model_rent for each in self.weeks])
        return np.asarray(hourly * self.months * MONTH_HOURS)

    @property
    def usable_share(self) -> float:
        """The share of the capacity with which the model rents as much as the scheduler did."""
        gaps = np.sum([each.model_rents - each.rent for each in self.weeks], axis=0)
        return float(USABLE_SHARES[np.abs(gaps).argmin()])

    @property
    def waiting_cost(self) -> float:
        return float(np.mean([each.waiting_cost for each in self.weeks])) * self.months * MONTH_HOURS

    @property
    def mean_wait_hours(self) -> float:
        return sum(each.wait_hours for each in self.weeks) / (sum(each.jobs for each in self.weeks) or 1)

    @property
    def missed_share(self) -> float | None:
        due = sum(each.deadlines for each in self.weeks)
        return sum(each.missed for each in self.weeks) / due if due else None


class Checker:
    """Plans often have the same fleet in a month, so each week is played once on each."""

    def __init__(self, executor: Executor) -> None:
        self._executor, self._plays = executor, dict[object, Future[Played]]()

    def begin(self, forecast: Forecast, steps: Steps, weeks: Sequence[Week]) -> list[Future[Played]]:
        """Start the plays that `check` will wait for."""
        plays = []
        for week in weeks:
            sizes, level = sizes_in(forecast, steps, week.month), forecast.rent_level(week.month)
            jobs = tuple((each.submit, each.seconds, each.gpus) for each in week.arrivals)
            key = (week.start, jobs, level, tuple((pool.id, gpus) for pool, gpus in sizes))
            if key not in self._plays:
                self._plays[key] = self._executor.submit(play, forecast.market, sizes, week, level)
            plays.append(self._plays[key])
        return plays

    def check(
        self, forecast: Forecast, steps: Steps, weeks: Sequence[Week], on_progress: Callable[[float], object]
    ) -> Check:
        played = []
        for future in self.begin(forecast, steps, weeks):
            played.append(future.result())
            on_progress(len(played) / len(weeks))
        return Check(played, forecast.question.months)


def sizes_in(forecast: Forecast, steps: Steps, month: int) -> Sizes:
    gpus, pools = Counter[int](), {}
    for held in forecast.market.holdings:
        pools[held.pool.id] = held.pool
        gpus[held.pool.id] += held.gpus * round(held.shares(month + 1)[month])
    for step in steps:
        option = forecast.options[step.option]
        pools[option.pool.id] = option.pool
        gpus[option.pool.id] += (
            step.units * option.unit_gpus * int(option.active(step.month, month + 1)[month])
        )
    return [(pools[pk], gpus[pk]) for pk in sorted(pools) if gpus[pk] > 0]


def play(market: Market, sizes: Sizes, week: Week, rent_level: float = 1) -> Played:
    start, hours = market.empty.now, week.seconds / HOUR
    end, simulated = start + week.seconds, _simulated(market, sizes, week, rent_level)
    jobs = play_live(simulated, week.arrivals, until=end)
    curve = LoadCurve.of(*loads_of(week.arrivals, week.seconds))
    capacity = sum(market.capacity_of(pool, gpus) for pool, gpus in sizes)
    model_rent, with_less = market.hourly_rent(curve, np.array([capacity, capacity - 1])) * rent_level
    # Putting work off past the end is no saving: it is priced as more load would be.
    left_over = curve.mean - sum(each.work_by(end) for each in jobs) / market.speed / hours
    rent = float(sum(run.cost for each in jobs for run in each.runs if run.tariff)) / hours
    members, waits = np.array(week.members), np.array([each.wait_by(end) for each in jobs])
    # A job that was running as the week began is started anew, which is no fair test of its deadline.
    is_due = np.array(
        [start < each.job.release and (each.job.deadline or end + 1) <= end for each in jobs], bool
    )
    is_late = np.array([(each.finish or end + 1) > (each.job.deadline or end) for each in jobs], bool)
    return Played(
        model_rent=float(model_rent),
        rent=max(0, rent + left_over * float(with_less - model_rent)),
        waiting_cost=sum(_delay_cost(each, market, end) for each in jobs) / hours,
        jobs=float(members.sum()),
        wait_hours=float(members @ waits) / HOUR,
        deadlines=float(members @ is_due),
        missed=float(members @ (is_due & is_late)),
        model_rents=market.hourly_rent(curve, capacity * USABLE_SHARES) * rent_level,
    )


def _delay_cost(played: SimulatedJob, market: Market, end: Instant) -> float:
    """The price of its wait, less the time that faster GPUs than the demand's have made up for."""
    usual = played.job.num_gpus * market.speed / HOUR
    pace = next((run.work_per_second for run in played.runs if run.end >= end), usual)
    finish = played.finish or end + (played.true_work - played.work_by(end)) / pace
    delay = max(0, finish - played.job.release - played.true_work / usual)
    return min(delay, played.wait_by(end)) * played.price_of_waiting(market.empty.rules)


def _simulated(market: Market, sizes: Sizes, week: Week, rent_level: float) -> SimulatedFleet:
    pools = {}
    for pool, gpus in sizes:
        if pool.is_own:
            pools[pool.id] = replace(pool, racks=(RackSnapshot(pool.id, "", gpus),))
        else:
            pools[pool.id] = replace(pool, offers=(replace(pool.offers[0], max_gpus=gpus),))
    for pool in market.rented:
        price = pool.offers[0].price_per_gpu_hour * Decimal(f"{rent_level:.6f}")
        pools[pool.id] = replace(pool, offers=(replace(pool.offers[0], price_per_gpu_hour=price),))
    fleet = Fleet(market.empty.fleet.sites | {pool.site.id: pool.site for pool in pools.values()}, pools)
    if any(pool.is_own for pool in pools.values()):
        homes = homes_of(week.arrivals, fleet, {})
    else:  # The data is where the GPUs are.
        home = min(pools.values(), key=lambda pool: market.price_of(pool) / pool.speed).site.id
        homes = dict.fromkeys((each.team for each in week.arrivals), home)
    return SimulatedFleet(replace(market.empty, fleet=fleet), market.speed, homes, None, market.launch_rules)
