"""Replays a log under each policy and compares the outcomes. It reads the fleet, and writes nothing."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any
from zoneinfo import ZoneInfo

from core import text
from core.imports.formats import plain
from core.models import Installation, Team
from core.money import format_money
from core.slots import DAY, SLOT, day_of, instant, midnight
from fleet.dominated_pools import PoolFilter
from fleet.models import GpuType
from fleet.selectors import load_fleet
from planner.models import PlanningRules
from planner.scheduling.snapshot import Snapshot
from planner.simulation.replay.assumptions import ReplayConfig
from planner.simulation.replay.fleets import SimulatedFleet, at_full_capacity, homes_of, stand_in
from planner.simulation.replay.logs import Log
from planner.simulation.replay.outcome import outcome_of
from planner.simulation.replay.simulation import POLICIES, Simulation
from planner.simulation.replay.workload import Arrival, arrivals_in, gpu_hours

A_MONDAY = instant(datetime(2024, 1, 1, tzinfo=UTC))
# The time that a slot takes against the other policies, which keeps the progress bar even.
PROGRESS_WEIGHTS = {"optimize": 4}


def replay(
    log: Log, config: ReplayConfig, now: datetime, on_progress: Callable[[float], object] = lambda share: None
) -> dict[str, Any]:
    arrivals, notes, assumed = arrivals_in(log.jobs, config), list(log.notes), config.assumptions
    simulated = simulated_fleet(arrivals, config, now, notes)
    end = simulated.empty.now + config.days * DAY
    ours, by_quota = simulated.as_gpuplan(), simulated.with_quotas(arrivals)
    notes += _caveats(arrivals, by_quota, ours)
    cases = {
        "optimize": ("optimize", ours),
        "quota": ("quota", by_quota),
        "backfill": ("backfill", simulated),
    }
    added = {}  # GPUs, and their price for an hour
    if config.buy:
        cases["buy"] = ("optimize", ours.with_bought(config.buy))
        added["buy"] = (config.buy, assumed.own_price)
    if config.commit:
        cases["commit"] = ("optimize", ours.with_committed(config.commit))
        added["commit"] = (config.commit, assumed.committed_price)
    steps = sum(PROGRESS_WEIGHTS.get(policy, 1) for policy, _ in cases.values()) * config.days * DAY // SLOT
    done = 0

    def advance(weight: int) -> None:
        nonlocal done
        done += weight
        on_progress(done / steps)

    outcomes = {}
    for name, (policy, variant) in cases.items():
        on_slot = partial(advance, PROGRESS_WEIGHTS.get(policy, 1))
        played = Simulation(variant, arrivals, POLICIES[policy]).play(end, on_slot)
        outcomes[name] = outcome_of(played, variant, end)
    own_speed = sum(pool.speed * (pool.largest_size(end) or 0) for pool in simulated.own_pools)
    capacity = own_speed * 24 * config.days
    answer = {
        "question": asdict(config),
        "currency": simulated.empty.currency,
        "jobs": len(arrivals),
        "own_gpus": simulated.own_gpus,
        "load": round(gpu_hours(arrivals, config.days) * simulated.speed / capacity, 4),
        "policies": {name: outcomes[name] for name in POLICIES},
        "fleets": {
            name: {"gpus": gpus, "fixed_cost": round(gpus * price * 24 * config.days, 2), **outcomes[name]}
            for name, (gpus, price) in added.items()
        },
        "notes": notes,
    }
    return answer | {"verdict": _verdict(answer)}


def simulated_fleet(
    arrivals: Sequence[Arrival], config: ReplayConfig, now: datetime, notes: list[str]
) -> SimulatedFleet:
    """The installation's fleet, or a stand-in for it. Adds to `notes` what the user should know about it."""
    installation, assumed = Installation.load(), config.assumptions
    gpu_type = GpuType.objects.get(name=config.gpu_type)
    fleet = at_full_capacity(load_fleet(now, now, PoolFilter()))
    if config.gpus or not any(pool.is_own for pool in fleet.pools.values()):
        if not (gpus := config.gpus):
            mean_demand = gpu_hours(arrivals, config.days) / (24 * config.days)
            gpus = max(1, round(mean_demand / assumed.load * 100))
            notes.append(f"There is no fleet, so {gpus:,} GPUs stand in for one.")
        fleet, known = stand_in(gpus, gpu_type, assumed), {}
        zone, start = ZoneInfo("UTC"), A_MONDAY
    else:
        zone = installation.zone
        start = midnight(day_of(instant(now), zone), zone, 1)
        teams = Team.objects.all()
        known = {plain(name): team.home_site_id for team in teams for name in (team.name, team.slug)}
        if not any(pool.offers for pool in fleet.pools.values()):
            notes.append("No quote is valid, so nothing can be rented.")
    rules = replace(
        PlanningRules.load().facts, daily_rent_budget=None, approval_above=None, overrun_allowance=0
    )
    empty = Snapshot(start, zone, installation.currency, rules, fleet, {})
    return SimulatedFleet(empty, gpu_type.speed or 1, homes_of(arrivals, fleet, known), assumed)


def _caveats(arrivals: Sequence[Arrival], by_quota: SimulatedFleet, ours: SimulatedFleet) -> Iterator[str]:
    largest = Counter[int]()
    for share in (share for pool in by_quota.own_pools for share in pool.reservations):
        largest[share.team_id] = max(largest[share.team_id], share.num_gpus)
    if largest and (oversized := sum(each.gpus > largest[by_quota.team_ids[each.team]] for each in arrivals)):
        yield f"Too large for their team's quota: {text.count(oversized, 'job')}."
    live, played = PlanningRules.load().facts, ours.empty.rules
    if (live.overrun_allowance, live.move_price) != (played.overrun_allowance, played.move_price):
        yield "Your planning rules have another allowance for overruns or price of moving."


def _verdict(answer: dict[str, Any]) -> list[str]:
    """The comparison in sentences, which state a loss as plainly as a gain."""
    ours, sentences = answer["policies"]["optimize"], []

    def compared(cost: float, other: float) -> str:
        if cost == other:
            return "the same as"
        share = f" ({abs(cost - other) / other:.1%})" if other else ""
        amount = format_money(abs(cost - other), answer["currency"])
        return f"{amount}{share} {'less' if cost < other else 'more'} than"

    for name in ("backfill", "quota"):
        other = answer["policies"][name]
        sentences.append(
            f"gpuplan costs {compared(ours['cost'], other['cost'])} {name}. "
            f"It misses {text.count(ours['missed'], 'deadline')} against {other['missed']:,}, "
            f"and jobs wait {ours['mean_wait_hours']:.1f} h against {other['mean_wait_hours']:.1f} h."
        )
    for name, fleet in answer["fleets"].items():
        act = {"buy": "Buying", "commit": "Committing to"}[name]
        comparison = compared(fleet["cost"] + fleet["fixed_cost"], ours["cost"])
        sentences.append(f"{act} {fleet['gpus']:,} more GPUs costs {comparison} going on renting.")
    return sentences
