"""Measures the very short solves of a live queue: their processor time, and their cost against a long solve.

python -m benchmarks.engine_queues [--queues N]
"""

import argparse
import math
import random
import statistics
import time
from dataclasses import replace
from typing import Any

from planner.engine import Result, Scenario, SlotPlacement, parse_scenario, solve, warm_up

Document = dict[str, Any]

SLOT_HOURS = 0.25
SIZES = (1, 1, 1, 1, 2, 4, 4, 8, 8, 16, 32, 64)
ON_DEMAND, SPOT = 3.0, 1.4
LONG_ITERATIONS = 60_000


def make_queue(seed: int) -> Document:
    """An own pool that started jobs fill, a cloud, and 3 to 60 jobs that pay for waiting."""
    dice = random.Random(seed)
    slots, gpus = dice.choice([96, 192, 384]), dice.choice([168, 400, 800])
    jobs: list[dict[str, Any]] = []
    free = gpus
    while free > gpus * 0.03:
        size, length = dice.choice(SIZES[:-2]), dice.lognormvariate(3, 1.5)
        if size <= free:
            pinned = {"pool": "own", "runs": [[0, min(slots, math.ceil(length))]]}
            jobs.append(_job(f"started-{len(jobs)}", size, length * SLOT_HOURS) | {"pinned": pinned})
            free -= size
    jobs += [_waiting_job(f"job-{n}", dice, slots) for n in range(round(3 * 20 ** dice.random()))]
    worth = dice.uniform(0.2, 1.2)
    common = {"gpu_type": "H100", "memory_gb": 80, "speed": 1.0, "platform": "cuda"}
    rented = common | {"site": "cloud", "gpus": None}
    own = common | {"id": "own", "site": "home", "purchase": "own", "gpus": gpus}
    return {
        "slots": slots,
        "slot_minutes": 60 * SLOT_HOURS,
        "resume_slots": 1,
        "sites": [{"id": "home", "copy_slots": 0}, {"id": "cloud", "copy_slots": 2}],
        "pools": [
            own | {"opportunity_price": [worth * (1 - math.exp(-slot / 24)) for slot in range(slots)]},
            rented | {"id": "spot", "purchase": "spot", "price": SPOT},
            rented | {"id": "on-demand", "purchase": "on_demand", "price": ON_DEMAND},
        ],
        "jobs": jobs,
    }


def _job(name: str, gpus: int, hours: float) -> Document:
    return {
        "id": name,
        "kind": "batch",
        "release": 0,
        "data_sites": ["home"],
        "gpus": gpus,
        "work": gpus * hours,
    }


def _waiting_job(name: str, dice: random.Random, slots: int) -> Document:
    gpus, hours, kind = dice.choice(SIZES), min(120, dice.lognormvariate(0.7, 1.7)), dice.random()
    wait_price = 1 + gpus * hours / 6
    job = _job(name, gpus, hours) | {
        "checkpointable": dice.random() < 0.65,
        "max_pauses": 0,
        "own_only": kind < 0.25,
        "wait_price": wait_price,
        "unplaced_cost": wait_price * slots * SLOT_HOURS + gpus * hours * ON_DEMAND,
    }
    if kind > 0.6:
        last = math.ceil((1.5 * hours + dice.choice([2, 4, 12])) / SLOT_HOURS)
        job |= {"deadline" if last <= slots else "due": last, "priority": 2}
    return job


def short_solve(scenario: Scenario, iterations: int, warm_start: tuple[SlotPlacement, ...] = ()) -> Result:
    return solve(
        scenario, seconds=None, iterations=iterations, workers=1, needs_bound=False, warm_start=warm_start
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure very short solves.")
    parser.add_argument("--queues", type=int, default=40, choices=range(1, 1000), metavar="N")
    queues = [parse_scenario(make_queue(1_000 + n)) for n in range(parser.parse_args().queues)]
    warm_up()
    long = [solve(queue, seconds=None, iterations=LONG_ITERATIONS).score.cost for queue in queues]
    print("| iterations | mean time | mean cost above a long solve | worst |\n| --- | --- | --- | --- |")
    for iterations in (0, 100, 300, 1_000):
        seconds, excess = [], []
        for queue, least in zip(queues, long, strict=True):
            # The warm start is the plan from before the last two jobs arrived.
            earlier = short_solve(replace(queue, jobs=queue.jobs[:-2]), iterations).placements
            began = time.process_time()
            excess.append(short_solve(queue, iterations, earlier).score.cost / least - 1)
            seconds.append(time.process_time() - began)
        mean_time, mean_excess = statistics.mean(seconds), statistics.mean(excess)
        print(f"| {iterations:,} | {1000 * mean_time:.1f} ms | {mean_excess:.2%} | {max(excess):.1%} |")


if __name__ == "__main__":
    main()
