"""The demo's invented measurements, and the small, oversized and repeated jobs that they reveal."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from decimal import Decimal

import numpy as np
from django.db import transaction

from core.models import Installation, Team
from core.slots import DAY, HOUR, SLOT, Instant, day_of, instant, midnight, to_datetime
from fleet.metrics.readings import TICK
from fleet.models import GpuType, Platform, Pool, Purchase
from gpuplan.demo.history import PastJob, record_history
from gpuplan.demo.reference_day import LEAD_TEAM, NAMED_TYPE
from planner.models import IdleCost, Run, UseDay
from planner.states import Kind
from planner.usage.series import DAY_TICKS, IDLE, MEASURED, USED, add_series, blank

OWNERSHIP_PER_A100_HOUR, POWER_PER_HOUR = Decimal("0.40"), Decimal("0.03")
MEASURED_DAYS = 62  # All of last month, on any day of this one.
# The share of a GPU and the GB that small jobs ask for.
SMALL_SIZES = [(0.1, 8), (0.1, 8), (0.12, 10), (0.25, 18), (0.4, 35)]


@dataclass(frozen=True)
class UsageProfile:
    """`compute` is the peak of each GPU that works. `working` is how many do; None is all."""

    compute: float
    memory_gb: float
    working: int | None = None


@transaction.atomic
def add_measured_use(*, now: datetime) -> None:
    """The added jobs are over by midnight and on own GPUs, so today's plan and the bills do not change."""
    zone, rng = Installation.load().zone, random.Random(9)
    today = midnight(day_of(instant(now), zone), zone)
    for gpu_type in GpuType.objects.filter(pools__purchase=Purchase.OWN).distinct():
        ownership = round(OWNERSHIP_PER_A100_HOUR * Decimal(str(gpu_type.speed)), 2)
        IdleCost.objects.create(gpu_type=gpu_type, ownership=ownership, power=POWER_PER_HOUR)
    earlier = Run.objects.filter(
        ends_at__range=(to_datetime(today - MEASURED_DAYS * DAY), to_datetime(today))
    )
    usages = [
        (run, UsageProfile(rng.choice([0.5, 0.8, 0.9, 0.95, 0.99]), rng.uniform(20, 38)))
        for run in earlier.filter(pool__gpu_type__platform=Platform.CUDA)  # DCGM is NVIDIA's.
    ]
    past = list(_examples(today, rng))
    usages += zip(record_history([job for job, _ in past]), (usage for _, usage in past), strict=True)
    UseDay.objects.bulk_create(row for run, usage in usages for row in _days(run, usage, rng))


def _examples(today: Instant, rng: random.Random) -> Iterator[tuple[PastJob, UsageProfile]]:
    teams, ours = list(Team.objects.order_by("pk")), Team.objects.get(slug=LEAD_TEAM)
    own = list(Pool.objects.filter(purchase=Purchase.OWN).select_related("gpu_type").order_by("pk"))
    pool = next(each for each in own if each.gpu_type.name == NAMED_TYPE)
    older = next(each for each in own if each.gpu_type.speed == 1)

    def job(name: str, gpus: int, days_ago: int, hours: float, team: Team = ours, on: Pool = pool) -> PastJob:
        start = today - days_ago * DAY + rng.randrange(32, 44) * SLOT
        span = (start, start + int(hours * HOUR))
        return PastJob(f"invented-{name}", team, on, gpus, [span], Kind.EXPERIMENT)

    yield replace(job("embedding-eval", 1, 1, 3), fields={"hours": 8}), UsageProfile(0.12, 9)
    yield job("notebook", 1, 2, 11, teams[-1]), UsageProfile(0.24, 17)
    yield job("tokenizer-training", 64, 1, 10), UsageProfile(0.9, 31, working=8)
    yield replace(job("reward-model", 32, 3, 9, teams[0]), fields={"hours": 4}), UsageProfile(0.93, 64)
    for name, hours in (("nightly-eval", 6), ("distillation", 9)):
        observed = (pool.gpu_type.speed or 1) * rng.uniform(0.78, 0.84)
        yield job(name, 16, 5, hours, on=older), UsageProfile(0.95, 36)
        again = job(name, 16, 4, hours / observed)
        yield replace(again, fields={"gpu_type": older.gpu_type, "hours": hours}), UsageProfile(0.8, 36)
    for number in range(210):
        share, memory = rng.choice(SMALL_SIZES)
        small = job(f"probe-{number + 1}", 1, number % 7 + 1, rng.randint(4, 11), rng.choice(teams))
        small.fields = {"gpu_share": share, "min_memory_gb": memory}
        yield small, UsageProfile(share * 0.85, memory * 0.85)


def _days(run: Run, usage: UsageProfile, rng: random.Random) -> Iterator[UseDay]:
    ticks = np.arange(instant(run.starts_at) // TICK, instant(run.ends_at) // TICK)
    working, phase = usage.working or run.num_gpus, rng.random() * 6
    for day in sorted(set((ticks // DAY_TICKS).tolist())):
        at, series = ticks[ticks // DAY_TICKS == day] % DAY_TICKS, blank()
        series[MEASURED, at], series[IDLE, at] = run.num_gpus, run.num_gpus - working
        series[USED, at] = working * usage.compute * (0.92 + 0.08 * np.sin(at / 5 + phase))
        row = UseDay(day=day, run=run, peak_compute=usage.compute, peak_memory_gb=usage.memory_gb)
        add_series(row, series)
        yield row
