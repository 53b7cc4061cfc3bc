"""Sets a job log on the installation's fleet and rules, and replays it. It writes nothing."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

from core.imports.formats import plain
from core.models import Installation, Team
from core.slots import DAY, day_of, instant, midnight
from fleet.dominated_pools import PoolFilter
from fleet.selectors import load_fleet
from planner.models import LaunchRules, PlanningRules
from planner.scheduling.snapshot import Rules, Snapshot
from planner.simulation.fixed_costs import committed_cost, entered_own_prices
from planner.simulation.replay.assumptions import ReplayConfig
from planner.simulation.replay.comparison import Progress, compare
from planner.simulation.replay.fleets import A_MONDAY, SimulatedFleet, at_full_capacity, homes_of, stand_in
from planner.simulation.replay.logs import Log
from planner.simulation.replay.options import gpu_type_named
from planner.simulation.replay.spot_traces import SpotTrace
from planner.simulation.replay.workload import Arrival, arrivals_in, gpu_hours


def replay(
    log: Log,
    config: ReplayConfig,
    now: datetime,
    on_progress: Progress = lambda share: None,
    spot_trace: SpotTrace | None = None,
) -> dict[str, Any]:
    rules = config.assumptions.applied_to(PlanningRules.load())
    arrivals, notes = arrivals_in(log.jobs, config, rules), list(log.notes)
    simulated = replace(simulated_fleet(arrivals, config, rules, now, notes), spot_trace=spot_trace)
    config = replace(config, assumptions=config.assumptions.as_played(rules))
    start, committed = simulated.empty.now, None
    if simulated.is_installations:
        committed = committed_cost(start, start + config.days * DAY, simulated.empty.currency)
    return compare(
        simulated, arrivals, config, notes, on_progress, own_prices=entered_own_prices(), committed=committed
    )


def unattended(rules: PlanningRules) -> Rules:
    """The rules as set, with a planner who approves each rent and publishes each plan at once."""
    return replace(rules.facts, approval_above=None, review_first=False)


def simulated_fleet(
    arrivals: Sequence[Arrival], config: ReplayConfig, rules: PlanningRules, now: datetime, notes: list[str]
) -> SimulatedFleet:
    """The installation's fleet, or a stand-in for it. Adds to `notes` what the user should know about it."""
    installation, assumed = Installation.load(), config.assumptions
    gpu_type = gpu_type_named(config.gpu_type)
    fleet = at_full_capacity(load_fleet(now, now, PoolFilter()))
    is_stand_in = bool(config.gpus) or not any(pool.is_own for pool in fleet.pools.values())
    if is_stand_in:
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
    empty = Snapshot(start, zone, installation.currency, unattended(rules), fleet, {})
    homes, launching = homes_of(arrivals, fleet, known), LaunchRules.objects.first() or LaunchRules()
    return SimulatedFleet(
        empty, gpu_type.speed or 1, homes, launch_rules=launching, is_installations=not is_stand_in
    )
