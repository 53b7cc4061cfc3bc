"""Small scenarios for the tests: written out, or random with every field in use."""

import random
from typing import Any

from planner.engine import ScenarioError, parse_scenario, quota_plan

Document = dict[str, Any]


def pool(name="own", gpus=8, **fields):
    defaults = {"site": "home", "gpu_type": "A100", "memory_gb": 80, "speed": 1.0, "platform": "cuda"}
    return {"id": name, "gpus": gpus, "purchase": "own"} | defaults | fields


def cloud(name="cloud", price=1.0, **fields):
    return pool(name, None, purchase="on_demand", price=price) | fields


def job(name="job", gpus=8, hours=2, **fields):
    defaults = {"team": "vision", "kind": "batch", "release": 0, "data_sites": ["home"], "value": 2.0}
    priority = {"priority": 2} if "deadline" in fields or "due" in fields else {}
    return {"id": name, "gpus": gpus, "work": gpus * hours} | defaults | priority | fields


def document(pools, jobs, slots=8, **fields):
    """A scenario file's content, in slots of an hour."""
    sites = [{"id": "home", "copy_slots": 0}, {"id": "away", "copy_slots": 0}]
    top = {"format": "gpuplan-scenario/1", "slot_minutes": 60, "resume_slots": 1, "sites": sites}
    return top | {"slots": slots, "pools": pools, "jobs": jobs} | fields


def scenario(pools, jobs, slots=8, **fields):
    return parse_scenario(document(pools, jobs, slots, **fields))


def random_document(seed: int, num_jobs: int, slots: int, num_pools: int = 3) -> Document:
    """A valid scenario in which each optional field appears now and then."""
    dice = random.Random(seed)
    while True:
        day = _Draw(dice, slots, num_pools).day(num_jobs)
        try:
            quota_plan(parse_scenario(day))
        except ScenarioError:  # The pinned jobs do not fit.
            continue
        return day


def with_teams(day: Document, seed: int, chains=True, budgets=True, fairness=True) -> Document:
    """The same day with three teams, and at random dependencies, team budgets, shares and long waits."""
    dice, jobs = random.Random(seed), day["jobs"]
    for number, row in enumerate(jobs):
        row["team"] = "started" if row.get("pinned") else dice.choice("abc")
        if chains and number and dice.random() < 0.5:
            row["after"] = [
                other["id"] for other in dice.sample(jobs[:number], min(number, dice.randint(1, 2)))
            ]
        row["waited_hours"] = dice.randrange(30)
    prices = [row["price"] for row in day["pools"] if "price" in row]
    money = max((max(price) if isinstance(price, list) else price for price in prices), default=1) * len(jobs)
    teams = [{"id": name} for name in "abc"]
    for team in teams[:2] if budgets else ():
        ends = dice.choice([[day["slots"]], [2, day["slots"] + 5]])
        team["budgets"] = [{"end": end, "amount": dice.uniform(0, money)} for end in ends]
    for team in teams if fairness else ():
        team |= {"share": dice.choice([0.1, 1 / 3]), "recent_use": dice.choice([None, dice.random() / 2])}
    return day | {"teams": teams} | ({"patience_hours": 24} if fairness else {})


def with_waiting(day: Document, seed: int) -> Document:
    """The same day with, at random, prices on waiting, on being left out and on own GPUs."""
    draw = _Draw(random.Random(seed), day["slots"], 0)
    dice = draw.dice
    for row in day["pools"]:
        prices = dice.choice([draw.amount(1), [draw.amount(2) for _ in range(day["slots"])]])
        row |= draw.some(0.7 * (row["purchase"] == "own"), opportunity_price=prices)
    for row in day["jobs"]:
        row |= draw.some(0.75, wait_price=dice.choice([0, draw.amount(1), draw.amount(8)]), value=0)
        row |= draw.some(0.8, unplaced_cost=draw.amount(80))
        row |= draw.some(0.3, opportunity_share=dice.choice([0, 0.5, 2]))
    return day


def with_sizes(day: Document, seed: int) -> Document:
    """The same day with, at random, choices of sizes, limits on machines and bandwidths."""
    draw = _Draw(random.Random(seed), day["slots"], 0)
    dice = draw.dice
    for row in day["sites"]:
        row |= draw.some(0.5, bandwidth_gbit=dice.choice([0.05, 10]))
    for row in day["pools"][1:]:
        row |= draw.some(0.5, machine_gpus=dice.randint(1, 2), spans_from=dice.choice([1, 4]))
    for number, row in enumerate(day["jobs"]):
        row |= draw.some(0.2, independent_workers=True, data_gb=dice.randrange(60))
        if "gpus" in row and (number == 0 or dice.random() < 0.6):
            choices = {row["gpus"], *dice.sample([1, 2, 3, 4, 6], 2 if number == 0 else 1)}
            row |= {"gpu_choices": list(choices), "scaling_efficiency": dice.choice([0.6, 0.9, 1])}
            if row.get("pinned"):
                row["pinned"]["gpus"] = min(choices)
    return day


class _Draw:
    def __init__(self, dice: random.Random, slots: int, num_pools: int) -> None:
        self.dice, self.slots = dice, slots
        self.money = dice.choice([1, 1, 0.01, 150])
        self.pool_ids = [f"pool-{number}" for number in range(num_pools)]

    def some(self, odds: float, **fields) -> Document:
        return {name: value for name, value in fields.items() if self.dice.random() < odds}

    def amount(self, most: float) -> float:
        return round(self.dice.uniform(0, most) * self.money, 4)

    def day(self, num_jobs: int) -> Document:
        dice, slots = self.dice, self.slots
        sites = [
            {"id": name, "copy_slots": dice.randrange(2)} | self.some(0.5, copy_price_per_gb=self.amount(0.1))
            for name in ("home", "away")
        ]
        periods = [{"end": end, "amount": self.amount(3 * num_jobs)} for end in (slots // 2, slots + 1)]
        return document(
            [self.pool(name) for name in self.pool_ids],
            [self.job(f"job-{number}", num_jobs) for number in range(num_jobs)],
            slots,
            sites=sites,
            slot_minutes=dice.choice([30, 60]),
            resume_slots=dice.choice([0, 1, 1, 2]),
            **self.some(0.25, now=1, rent_budget=self.amount(5 * num_jobs)),
            **self.some(0.25, period_budgets=periods[: dice.randint(1, 2)]),
        )

    def pool(self, name: str) -> Document:
        dice, slots = self.dice, range(self.slots)
        purchase = "own" if name == "pool-0" else dice.choice(["own", "on_demand", "spot"])
        fields = pool(
            name,
            dice.choice([4, 6, [dice.choice([0, 3, 4, 4, 6]) for _ in slots]]),
            site=dice.choice(["home", "away"]),
            gpu_type=dice.choice(["A100", "H100"]),
            memory_gb=dice.choice([80, 141]),
            speed=dice.choice([1.0, 1.0, 2.0, 2.4]),
            platform=dice.choice(["cuda", "cuda", "rocm"]),
            purchase=purchase,
        ) | self.some(0.2, can_start=[int(dice.random() < 0.6) for _ in slots])
        if purchase != "own":
            fields["price"] = dice.choice([self.amount(2), [self.amount(3) for _ in slots]])
            fields |= self.some(0.35, gpus=None, surcharge=0.15, instance_gpus=dice.choice([2, 4]))
        return fields

    def job(self, name: str, num_jobs: int) -> Document:
        dice, slots = self.dice, self.slots
        release = dice.randrange(slots // 2)
        fields = job(
            name,
            dice.randint(1, 4),
            round(dice.uniform(0.3, slots * 0.6), 2),
            release=release,
            value=dice.choice([0, self.amount(3), self.amount(3)]),
            data_sites=dice.choice([["home"], ["away"], ["home", "away"]]),
            checkpointable=dice.random() < 0.6,
            priority=dice.randint(1, 3),
        )
        promise = {
            "pool": dice.choice(self.pool_ids),
            "start": dice.randrange(slots),
            "move_cost": self.amount(3),
        }
        fields |= self.some(0.3, max_pauses=dice.choice([0, 2, 3, 50]), target=dice.randint(0, slots + 1))
        fields |= self.some(0.2, data_gb=dice.randrange(30), cost_ceiling=self.amount(10), promised=promise)
        fields |= self.some(0.1, urgent=True, cuda_only=True, own_only=True, min_memory_gb=100)
        fields |= self.some(0.07, sites=["home"], gpu_types=["A100"], pools=self.pool_ids[1:])
        fields |= self.some(0.07, start_at=dice.randrange(slots))
        if (release + fields["gpus"]) % 6 == 0:
            fields["start_by"] = release + fields["priority"] - 1
        edges = sorted(dice.sample(range(slots + 2), 2 * dice.randint(0, 3)))
        fields |= self.some(0.15, only_in=[edges[index : index + 2] for index in range(0, len(edges), 2)])
        shape = dice.random()
        if shape < 0.55:
            fields["deadline"] = dice.randint(release + 1, slots)
        elif shape < 0.7:
            fields["due"] = slots + dice.randint(1, 4)
        if shape < 0.12:
            del fields["gpus"], fields["work"]
            fields |= {"throughput": round(dice.uniform(0.5, 5), 1), "gpu_step": dice.randint(1, 2)}
        elif dice.random() < min(0.1, 2 / num_jobs):
            fields["pinned"] = {
                "pool": dice.choice(self.pool_ids),
                "runs": [[0, dice.randint(1, slots // 2)]],
            }
        return fields
