"""Varied, invented days on which the engine's settings are tuned."""

import math
import random
from dataclasses import dataclass
from typing import Any

Document = dict[str, Any]

# Name, memory in GB, speed, platform.
GPU_TYPES = [
    ("A100", 80, 1.0, "cuda"),
    ("H100", 80, 2.0, "cuda"),
    ("H200", 141, 2.4, "cuda"),
    ("B200", 180, 4.0, "cuda"),
    ("MI250X", 128, 0.9, "rocm"),
    ("MI300X", 192, 2.2, "rocm"),
]
SLOTS_A_DAY = 96
# For each kind: its share of the load, its run time in reference hours, and its value for one of those.
KINDS = {
    "training": (0.33, (14, 32), 2.0),
    "batch": (0.3, (2, 14), 2.0),
    "finetune": (0.08, (1.5, 9), 2.0),
    "experiment": (0.17, (1, 11), 1.0),
}


@dataclass(frozen=True)
class Style:
    """Sizes count units of `unit` GPUs. `load` is the work asked for over what the own GPUs do in a day."""

    sites: int = 5
    unit: int = 32
    pool_sizes: tuple[int, ...] = (16, 24, 32, 32, 48)
    job_sizes: tuple[int, ...] = (1, 1, 2, 2, 3, 4, 6)
    training_sizes: tuple[int, ...] = (8, 8, 12, 16, 24, 32)
    load: float = 1.15
    slots: int = SLOTS_A_DAY
    money: float = 1.0  # Units of the currency to the euro.
    rented_units: int | None = None  # The capacity of each rented pool; None is unlimited.
    moving_prices: bool = False
    budget_share: float | None = None  # The rent budget, over the own GPUs' work in a day.
    max_pauses: int = 1


STYLES = {
    "gangs": Style(),
    "budget": Style(budget_share=0.03),
    "long": Style(slots=168, sites=4),
    "yen": Style(sites=3, unit=8, money=160, load=1.2, pool_sizes=(20, 32, 44), max_pauses=3),
    "singles": Style(2, 1, (48, 64, 96), (1, 1, 1, 1, 1, 1, 1, 1, 1, 4, 8), (1, 1, 4, 8, 16), load=1.4),
    "tiny": Style(1, 1, (8, 16), (1, 1, 2, 4), (4, 8), money=0.01),
    "market": Style(2, 2, (64, 128), (1, 2, 4, 8, 16), (16, 32), 1.6, rented_units=48, moving_prices=True),
    "overload": Style(sites=2, unit=8, load=3.2, rented_units=6, training_sizes=(4, 8)),
    "large": Style(sites=40),
}


def make_day(style_name: str, seed: int) -> Document:
    """A scenario document. The same name and seed give the same day."""
    style, dice = STYLES[style_name], random.Random(f"{style_name}/{seed}")
    sites = [f"site-{number}" for number in range(style.sites)]
    own = [_own_pool(style, dice, site, kind) for site in sites for kind in dice.sample(GPU_TYPES, 2)]
    daily_work = 24 * sum(pool["gpus"] * pool["speed"] for pool in own)
    jobs = [job for site in sites for job in _serving(style, dice, site, sites, own)]
    for kind, (share, _, _) in KINDS.items():
        work = share * style.load * daily_work
        while work > 0:
            jobs.append(_job(style, dice, kind, f"{kind}-{len(jobs)}", dice.choice(sites)))
            work -= jobs[-1]["work"]
    copy_price = 0.04 * style.money * style.moving_prices
    day = {
        "format": "gpuplan-scenario/1",
        "name": f"{style_name}-{seed}",
        "slot_minutes": 15,
        "slots": style.slots,
        "resume_slots": 1,
        "sites": [
            {"id": site, "copy_slots": 1 + (site == "cloud"), "copy_price_per_gb": copy_price}
            for site in [*sites, "cloud"]
        ],
        "pools": own + _rented_pools(style, dice),
        "jobs": jobs,
    }
    if style.budget_share is not None:
        day["rent_budget"] = round(style.budget_share * daily_work * style.money, 2)
    return day


def _pool(name: str, site: str, gpu_type: tuple[str, int, float, str]) -> Document:
    return {"id": name, "site": site} | dict(
        zip(("gpu_type", "memory_gb", "speed", "platform"), gpu_type, strict=True)
    )


def _own_pool(
    style: Style, dice: random.Random, site: str, gpu_type: tuple[str, int, float, str]
) -> Document:
    gpus = style.unit * dice.choice(style.pool_sizes)
    return _pool(f"{site}-{gpu_type[0]}", site, gpu_type) | {"purchase": "own", "gpus": gpus}


def _rented_pools(style: Style, dice: random.Random) -> list[Document]:
    pools = []
    for gpu_type in GPU_TYPES[:4] if style.moving_prices else [dice.choice(GPU_TYPES[1:3])]:
        list_price, phase = gpu_type[2] * dice.uniform(1.2, 1.8) * style.money, dice.uniform(0, math.tau)
        for purchase, share in (("on_demand", 1.0), ("spot", dice.uniform(0.35, 0.5))):
            swing = 0.35 * (style.moving_prices and purchase == "spot")
            waves = (math.sin(phase + math.tau * (slot // 4) / 24) for slot in range(style.slots))
            pools.append(
                _pool(f"{purchase}-{gpu_type[0]}", "cloud", gpu_type)
                | {
                    "purchase": purchase,
                    "gpus": style.rented_units and style.rented_units * style.unit,
                    "price": [round(list_price * share * (1 + swing * wave), 5) for wave in waves],
                    "surcharge": 0.15 * (purchase == "spot"),
                }
            )
    return pools


def _serving(
    style: Style, dice: random.Random, site: str, sites: list[str], own: list[Document]
) -> list[Document]:
    """A day's inference at one site, in blocks of three hours."""
    peak = 0.4 * min(pool["gpus"] * pool["speed"] for pool in own if pool["site"] == site)
    places = sorted({site, dice.choice(sites)})
    return [
        {
            "id": f"inference-{site}-{start}",
            "kind": "inference",
            "data_sites": places,
            "sites": places,
            "release": start,
            "deadline": min(start + 12, style.slots),
            "priority": 1,
            "throughput": round(peak * dice.uniform(0.4, 1.4), 1),
            "gpu_step": style.unit,
        }
        for start in range(0, style.slots, 12)
    ]


def _job(style: Style, dice: random.Random, kind: str, name: str, site: str) -> Document:
    _, (shortest, longest), value = KINDS[kind]
    gpus = style.unit * dice.choice(style.training_sizes if kind == "training" else style.job_sizes)
    hours = dice.uniform(shortest, longest)
    release = 0 if dice.random() < (0.7 if kind == "training" else 0.3) else dice.randrange(70)
    job: Document = {
        "id": name,
        "kind": kind,
        "data_sites": [site],
        "data_gb": dice.randrange(10, 200),
        "release": release // 2 if kind == "training" else release,
        "gpus": gpus,
        "work": round(gpus * hours, 1),
        "value": value * style.money,
        "cuda_only": dice.random() < 0.35,
        "min_memory_gb": 141 if dice.random() < 0.12 else 0,
        "own_only": kind == "experiment",
        "checkpointable": kind in ("training", "batch"),
        "max_pauses": style.max_pauses,
    }
    if kind in ("batch", "finetune"):
        tight = kind == "finetune" or dice.random() < 0.3
        needed = math.ceil(2 * hours) + 2
        job["deadline"] = min(SLOTS_A_DAY, release + needed + dice.randrange(12)) if tight else SLOTS_A_DAY
        job["release"] = min(release, job["deadline"] - needed)
        job["priority"] = 2 if tight else 3
    elif style.slots > SLOTS_A_DAY:
        job["target"] = SLOTS_A_DAY
    return job
