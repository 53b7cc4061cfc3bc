"""Plays the same jobs under gpuplan and under each rule, and says how they compare."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from decimal import Decimal
from typing import Any

from core.money import to_cents
from core.slots import DAY, Instant
from core.text import count, sample
from planner.scheduling.added_gpus import NEW_ID, AddedGpus
from planner.simulation.fixed_costs import FixedCost, OwnPrices, owning_cost
from planner.simulation.replay.assumptions import ReplayConfig
from planner.simulation.replay.baselines import BACKFILL, MOST_TRIALS, QUOTA, Rule, tuned
from planner.simulation.replay.fleets import SimulatedFleet, size_of
from planner.simulation.replay.live import play_live
from planner.simulation.replay.options import options_of
from planner.simulation.replay.outcome import SimulatedJob, costs_of, use_of, waits_of
from planner.simulation.replay.rule_simulator import RuleSimulator
from planner.simulation.replay.verdict import verdict
from planner.simulation.replay.workload import Arrival, gpu_hours

Progress = Callable[[float], object]
MOST_POOLS_NAMED = 3
# The part of the progress bar that tuning the rule takes.
TUNING_SHARE = 0.2


def compare(
    simulated: SimulatedFleet,
    arrivals: Sequence[Arrival],
    config: ReplayConfig,
    notes: Sequence[str] = (),
    on_progress: Progress = lambda share: None,
    *,
    own_prices: Mapping[str, Decimal] | None = None,
    committed: FixedCost | None = None,
) -> dict[str, Any]:
    """`own_prices` are those entered, by GPU type. `committed` is what the fleet's commitments cost."""
    start, currency = simulated.empty.now, simulated.empty.currency
    end = start + config.days * DAY
    options = options_of(simulated, config)
    prices = OwnPrices(own_prices or {}, Decimal(str(config.assumptions.fleet_price)))
    owning = owning_cost(simulated.own_pools, prices, start, end, currency)
    commitments = committed or FixedCost()

    def figures(played: Sequence[SimulatedJob], added: AddedGpus | None = None) -> dict[str, Any]:
        fleet = simulated.with_added(added) if added else simulated
        costs = costs_of(played, fleet, end)
        fixed = {"owning_cost": float(owning.amount), "committed_cost": float(commitments.amount)}
        if added:
            fixed["fixed_cost"] = float(to_cents(added.fixed_cost(end - start)))
        full = {"full_cost": round(costs["total_cost"] + sum(fixed.values()), 2)}
        return full | fixed | costs | waits_of(played, end) | use_of(played, fleet, end)

    rules, rule_notes = _under_rules(simulated, arrivals, config.days, figures, on_progress)
    ours: dict[str, dict[str, Any]] = {}

    def advance(now: Instant) -> None:
        done = (len(ours) + (now - start) / (end - start)) / (1 + len(options))
        on_progress(TUNING_SHARE + (1 - TUNING_SHARE) * done)

    for name, added in {"optimize": None, **options}.items():
        fleet = simulated.with_added(added) if added else simulated
        ours[name] = figures(play_live(fleet, arrivals, until=end, on_progress=advance), added)
    capacity = sum(pool.speed * size_of(pool) for pool in simulated.own_pools) * 24 * config.days
    named_sites = {"buy": config.buy_site, "commit": config.commit_site}
    answer = {
        "question": asdict(config),
        "currency": currency,
        "jobs": len(arrivals),
        "own_gpus": simulated.own_gpus,
        "load": round(gpu_hours(arrivals, config.days) * simulated.speed / capacity, 4),
        "policies": {"optimize": ours["optimize"], **rules},
        "fleets": {
            name: _described(added, simulated, is_site_named=bool(named_sites[name])) | ours[name]
            for name, added in options.items()
        },
        "notes": [*notes, *owning.notes, *commitments.notes, *rule_notes],
    }
    return answer | {"verdict": list(verdict(answer))}


def _under_rules(
    simulated: SimulatedFleet,
    arrivals: Sequence[Arrival],
    days: int,
    figures: Callable[[Sequence[SimulatedJob]], dict[str, Any]],
    on_progress: Progress,
) -> tuple[dict[str, Any], list[str]]:
    """Each rule's figures, and notes on them. The simulators' memory is free again when this returns."""
    end, by_quota = simulated.empty.now + days * DAY, simulated.with_quotas(arrivals)
    policies = {"quota": figures(RuleSimulator(by_quota, arrivals).play(QUOTA, end))}
    simulator = RuleSimulator(simulated, arrivals)
    rule = best_rule(simulator, end, lambda share: on_progress(share * TUNING_SHARE))
    policies["backfill"] = figures(simulator.play(BACKFILL, end))
    policies["tuned"] = figures(simulator.play(rule, end)) | {"rule": str(rule)}
    notes = [f"The tuned rule was picked in hindsight: {rule}.", *_caveats(arrivals, by_quota, days)]
    if stranded := sum(not pools for pools in simulator.suitable.values()):
        notes.insert(
            0,
            f"No pool suits {count(stranded, 'job')}. Such a job waits to the end, which the costs include.",
        )
    return policies, notes


def _described(added: AddedGpus, simulated: SimulatedFleet, *, is_site_named: bool) -> dict[str, Any]:
    """The site is left out where there is no choice of one."""
    has_choice = added.site.is_own and len({pool.site.id for pool in simulated.own_pools}) > 1
    return {
        "gpus": added.num_gpus,
        "gpu_type": added.model.name,
        "site": added.site.name if is_site_named or has_choice else None,
        "is_new_site": is_site_named and added.site.id == NEW_ID,
        "price_per_gpu_hour": float(added.price_per_gpu_hour),
    }


def best_rule(simulator: RuleSimulator, end: Instant, on_progress: Progress = lambda share: None) -> Rule:
    """As in gpuplan's plans, deadlines come before any cost."""
    trials = 0

    def rank(rule: Rule) -> tuple[int, float]:
        nonlocal trials
        on_progress((trials := trials + 1) / MOST_TRIALS)
        costs = costs_of(simulator.play(rule, end), simulator.simulated, end)
        return costs["missed"], costs["total_cost"]

    return tuned(rank)


def _caveats(arrivals: Sequence[Arrival], by_quota: SimulatedFleet, days: int) -> Iterator[str]:
    largest = Counter[int]()
    for share in (share for pool in by_quota.own_pools for share in pool.reservations):
        largest[share.team_id] = max(largest[share.team_id], share.num_gpus)
    if largest and (oversized := sum(each.gpus > largest[by_quota.team_ids[each.team]] for each in arrivals)):
        yield f"Too large for their team's quota: {count(oversized, 'job')}."
    if by_quota.empty.rules.daily_rent_budget is not None:
        yield "Only gpuplan keeps to your daily rent budget."
    if trace := by_quota.spot_trace:
        yield f"Spot is reclaimed as in {trace.name}: it is unavailable {trace.share_out:.0%} of the time."
    yield from _ending_offers(by_quota, days)


def _ending_offers(simulated: SimulatedFleet, days: int) -> Iterator[str]:
    start, pools = simulated.empty.now, simulated.empty.fleet.pools.values()
    ends = sorted((pool.offers[-1].end - start, pool.name) for pool in pools if pool.offers)
    if early := [f"{name} ({count(max(0, end) // DAY, 'day')})" for end, name in ends if end < days * DAY]:
        named = sample(early[:MOST_POOLS_NAMED], len(early))
        yield f"Some quotes or commitments end during the replay, and their pools with them: {named}."
