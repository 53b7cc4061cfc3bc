"""Plays the same jobs under gpuplan and under each rule, and says how they compare."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from core.money import format_money
from core.slots import DAY, Instant
from core.text import count
from planner.simulation.replay.assumptions import ReplayConfig
from planner.simulation.replay.baselines import BACKFILL, MOST_TRIALS, QUOTA, Rule, tuned
from planner.simulation.replay.fleets import SimulatedFleet, size_of
from planner.simulation.replay.live import play_live
from planner.simulation.replay.outcome import SimulatedJob, costs_of, use_of, waits_of
from planner.simulation.replay.rule_simulator import RuleSimulator
from planner.simulation.replay.workload import Arrival, gpu_hours

Progress = Callable[[float], object]
RIVALS = {"tuned": "the best tuned rule", "backfill": "backfill", "quota": "quotas"}
# The part of the progress bar that tuning the rule takes.
TUNING_SHARE = 0.2


def compare(
    simulated: SimulatedFleet,
    arrivals: Sequence[Arrival],
    config: ReplayConfig,
    notes: Sequence[str] = (),
    on_progress: Progress = lambda share: None,
) -> dict[str, Any]:
    start, assumed = simulated.empty.now, config.assumptions
    end = start + config.days * DAY

    def figures(played: Sequence[SimulatedJob], fleet: SimulatedFleet = simulated) -> dict[str, Any]:
        return costs_of(played, fleet, end) | waits_of(played, end) | use_of(played, fleet, end)

    simulator, by_quota = RuleSimulator(simulated, arrivals), simulated.with_quotas(arrivals)
    rule = best_rule(simulator, end, lambda share: on_progress(share * TUNING_SHARE))
    fleets, added = {"optimize": simulated}, {}  # The added GPUs, and their price for an hour.
    if config.buy:
        fleets["buy"], added["buy"] = simulated.with_bought(config.buy), (config.buy, assumed.own_price)
    if config.commit:
        fleets["commit"] = simulated.with_committed(config.commit)
        added["commit"] = (config.commit, assumed.committed_price)
    ours: dict[str, dict[str, Any]] = {}

    def advance(now: Instant) -> None:
        on_progress(
            TUNING_SHARE + (1 - TUNING_SHARE) * (len(ours) + (now - start) / (end - start)) / len(fleets)
        )

    for name, fleet in fleets.items():
        ours[name] = figures(play_live(fleet, arrivals, until=end, on_progress=advance), fleet)
    capacity = sum(pool.speed * size_of(pool) for pool in simulated.own_pools) * 24 * config.days
    answer = {
        "question": asdict(config),
        "currency": simulated.empty.currency,
        "jobs": len(arrivals),
        "own_gpus": simulated.own_gpus,
        "load": round(gpu_hours(arrivals, config.days) * simulated.speed / capacity, 4),
        "policies": {
            "optimize": ours["optimize"],
            "quota": figures(RuleSimulator(by_quota, arrivals).play(QUOTA, end)),
            "backfill": figures(simulator.play(BACKFILL, end)),
            "tuned": figures(simulator.play(rule, end)) | {"rule": str(rule)},
        },
        "fleets": {
            name: {"gpus": gpus, "fixed_cost": round(gpus * price * 24 * config.days, 2), **ours[name]}
            for name, (gpus, price) in added.items()
        },
        "notes": [*notes, f"The tuned rule was picked in hindsight: {rule}.", *_caveats(arrivals, by_quota)],
    }
    return answer | {"verdict": list(_verdict(answer))}


def best_rule(simulator: RuleSimulator, end: Instant, on_progress: Progress = lambda share: None) -> Rule:
    """As in gpuplan's plans, deadlines come before any cost."""
    trials = 0

    def rank(rule: Rule) -> tuple[int, float]:
        nonlocal trials
        on_progress((trials := trials + 1) / MOST_TRIALS)
        costs = costs_of(simulator.play(rule, end), simulator.simulated, end)
        return costs["missed"], costs["total_cost"]

    return tuned(rank)


def _caveats(arrivals: Sequence[Arrival], by_quota: SimulatedFleet) -> Iterator[str]:
    largest = Counter[int]()
    for share in (share for pool in by_quota.own_pools for share in pool.reservations):
        largest[share.team_id] = max(largest[share.team_id], share.num_gpus)
    if largest and (oversized := sum(each.gpus > largest[by_quota.team_ids[each.team]] for each in arrivals)):
        yield f"Too large for their team's quota: {count(oversized, 'job')}."
    if by_quota.empty.rules.daily_rent_budget is not None:
        yield "Only gpuplan keeps to your daily rent budget."
    if trace := by_quota.spot_trace:
        yield f"Spot is reclaimed as in {trace.name}: it is unavailable {trace.share_out:.0%} of the time."


def _verdict(answer: dict[str, Any]) -> Iterator[str]:
    """The comparison in sentences, which state a loss as plainly as a gain."""
    ours = answer["policies"]["optimize"]

    def money(amount: float) -> str:
        return format_money(amount, answer["currency"])

    def compared(cost: float, other: float) -> str:
        if cost == other:
            return "the same as"
        share = f" ({abs(cost - other) / other:.1%})" if other else ""
        return f"{money(abs(cost - other))}{share} {'less' if cost < other else 'more'} than"

    for name, label in RIVALS.items():
        other = answer["policies"][name]
        comparison = compared(ours["total_cost"], other["total_cost"])
        yield (
            f"With waiting counted, gpuplan costs {comparison} {label}. "
            f"It rents for {money(ours['rent'])} against {money(other['rent'])}, "
            f"misses {count(ours['missed'], 'deadline')} against {other['missed']:,}, "
            f"and jobs wait {ours['mean_wait_hours']:.1f} h against {other['mean_wait_hours']:.1f} h."
        )
    for name, fleet in answer["fleets"].items():
        act = {"buy": "Buying", "commit": "Committing to"}[name]
        comparison = compared(fleet["total_cost"] + fleet["fixed_cost"], ours["total_cost"])
        yield f"{act} {fleet['gpus']:,} more GPUs costs {comparison} going on renting."
