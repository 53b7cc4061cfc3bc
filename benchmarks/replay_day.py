"""The reference day's many pools, with jobs that are revealed at their release and have noisy estimates."""

import random
from collections import Counter
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

from core.money import ZERO
from core.slots import DAY, FOREVER, HOUR
from fleet.snapshot import Fleet, PoolSnapshot, RackSnapshot, SiteSnapshot
from fleet.tariff import Offer
from planner.engine import Scenario, quota_plan, read_scenario, shape
from planner.models import PlanningRules
from planner.scheduling.snapshot import Snapshot
from planner.simulation.replay.comparison import best_rule
from planner.simulation.replay.fleets import A_MONDAY, SimulatedFleet
from planner.simulation.replay.live import play_live
from planner.simulation.replay.outcome import costs_of, waits_of
from planner.simulation.replay.rule_simulator import RuleSimulator
from planner.simulation.replay.workload import Arrival

DAY_FILE = Path(__file__).resolve().parents[1] / "gpuplan" / "demo" / "tuesday.json"
# Long enough for every job to end, so that no policy gains by putting work off.
END = A_MONDAY + 30 * DAY
SPREAD = 0.4


def fleet_of(day: Scenario) -> Fleet:
    """Without the own GPUs that online inference holds on average, where the quota rule puts it."""
    held = Counter[str]()
    for placed in quota_plan(day):
        if (job := day.job_by_id[placed.job]).throughput is not None:
            gpus, slots = shape(day, job, day.pool_by_id[placed.pool])
            held[placed.pool] += gpus * slots
    own_sites = {pool.site for pool in day.pools if pool.purchase == "own"}
    sites = {
        each.id: SiteSnapshot(
            pk, each.id, each.id, each.id in own_sites, round(each.copy_slots * day.slot_minutes), ZERO
        )
        for pk, each in enumerate(day.sites, start=1)
    }
    pools = {}
    for pk, pool in enumerate(day.pools, start=1):
        about = (pool.gpu_type, int(pool.memory_gb), pool.platform, pool.speed, pool.purchase)
        price, surcharge = (Decimal(str(each)) for each in (pool.price[0], pool.surcharge))
        offer = Offer(0, 0, FOREVER, price, surcharge, pool.instance_gpus, pool.gpus[0])
        rack = RackSnapshot(pk, "", (pool.gpus[0] or 0) - held[pool.id] // day.slots)
        racks, offers = ((rack,), ()) if pool.purchase == "own" else ((), (offer,))
        pools[pk] = PoolSnapshot(pk, pool.id, pool.id, sites[pool.site], *about, racks, offers)
    return Fleet({site.id: site for site in sites.values()}, pools)


def revealed(day: Scenario, seed: int, *, preemptible: bool) -> tuple[SimulatedFleet, list[Arrival]]:
    rng, rules, fleet = random.Random(seed), PlanningRules(), fleet_of(day)
    site_ids, slot = {site.slug: pk for pk, site in fleet.sites.items()}, round(day.slot_minutes * 60)
    jobs = sorted((job for job in day.jobs if job.throughput is None), key=lambda job: job.release)
    arrivals = [
        Arrival(
            submit=job.release * slot,
            seconds=round(job.work / job.gpus * HOUR),
            estimate=round(job.work / job.gpus * HOUR * rng.lognormvariate(0, SPREAD)),
            gpus=job.gpus,
            team=job.team,
            kind=job.kind,
            value=float(rules.value_of(job.kind)),
            deadline=job.deadline and job.deadline * slot,
            checkpointable=job.checkpointable,
            preemptible=preemptible and job.checkpointable,
            own_only=job.own_only,
            needs={
                "data_sites": tuple(site_ids[site] for site in job.data_sites),
                "min_memory_gb": job.min_memory_gb,
                "platform": "cuda" if job.cuda_only else "",
                "priority": job.priority,
            },
        )
        for job in jobs
    ]
    empty = Snapshot(A_MONDAY, ZoneInfo("UTC"), day.currency, rules.facts, fleet, {})
    return SimulatedFleet(empty, 1, {job.team: site_ids[job.data_sites[0]] for job in jobs}), arrivals


def play_days(seeds: int, modes: list[str]) -> None:
    day = read_scenario(DAY_FILE)
    print("| seed | policy | cost | against the rule | rent | waiting | missed | mean wait, h |")
    print(f"{'|---' * 8}|")
    for seed in range(1, seeds + 1):
        simulated, arrivals = revealed(day, seed, preemptible=False)
        simulator = RuleSimulator(simulated, arrivals)
        policies = {"tuned rule": simulator.play(best_rule(simulator, END), END)}
        for mode in modes:
            given = revealed(day, seed, preemptible=mode == "preemptible")
            policies[f"gpuplan, {mode}"] = play_live(*given, until=END)
        rule_cost = costs_of(policies["tuned rule"], simulated, END)["total_cost"]
        for name, played in policies.items():
            got = costs_of(played, simulated, END) | waits_of(played, END)
            print(
                f"| {seed} | {name} | {got['total_cost']:,.0f} | {got['total_cost'] / rule_cost:.2f} "
                f"| {got['rent']:,.0f} | {got['waiting_cost']:,.0f} | {got['missed']} of {got['deadlines']} "
                f"| {got['mean_wait_hours']:.1f} |",
                flush=True,
            )
