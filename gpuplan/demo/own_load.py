"""The invented long jobs that kept the demo's own GPUs busy, from the month before last until midnight."""

import random
from collections.abc import Iterator, Sequence
from datetime import datetime

from django.db import transaction

from billing.selectors.chargeback import MONTH
from core.models import Installation, Team
from core.slots import HOUR, SLOT, Instant, day_of, instant, midnight, to_datetime
from fleet.models import Pool, Purchase, Rack
from gpuplan.demo.history import PastJob, record_history
from gpuplan.demo.past_month import LARGEST_OWN_JOB, add_estimates
from gpuplan.demo.people import hand_out_jobs
from planner.states import Kind

JOB_GPUS = 448  # Of each 512. The rest is left to the small jobs.
SHORTEST = 4 * HOUR
ASSUMED_EVERY, LATE_EVERY = 60, 7  # jobs
Span = tuple[Instant, Instant]


@transaction.atomic
def add_own_load(*, now: datetime) -> None:
    zone, rng, teams = Installation.load().zone, random.Random(22), list(Team.objects.order_by("pk"))
    today = day_of(instant(now), zone)
    start, end = midnight(today.replace(day=1) - 2 * MONTH, zone), midnight(today, zone)
    Rack.objects.update(added_at=to_datetime(start))
    jobs: list[PastJob] = []
    for pool in Pool.objects.filter(purchase=Purchase.OWN).select_related("gpu_type").order_by("pk"):
        earlier = [(instant(run.starts_at), instant(run.ends_at)) for run in pool.runs.order_by("starts_at")]
        for lane in range((pool.gpus or 0) // LARGEST_OWN_JOB):
            for span in _spans(start, end, earlier if lane == 0 else [], rng):
                jobs.append(_job(len(jobs) + 1, pool, span, teams, rng))
    add_estimates(jobs)
    record_history(jobs)
    hand_out_jobs()


def _spans(start: Instant, end: Instant, taken: Sequence[Span], rng: random.Random) -> Iterator[Span]:
    """One after another, with short breaks, around the times that are taken."""
    for since, until in (*taken, (end, end)):
        while (finish := min(since, start + rng.randint(60, 160) * HOUR)) - start >= SHORTEST:
            yield start, finish
            start = finish + rng.randint(1, 24) * SLOT
        start = max(start, until)


def _job(number: int, pool: Pool, span: Span, teams: Sequence[Team], rng: random.Random) -> PastJob:
    (team,) = rng.choices(teams, range(len(teams) + 1, 1, -1))
    job = PastJob(
        f"invented-long-{number}", team, pool, JOB_GPUS, [span], rng.choice([Kind.TRAINING, Kind.FINETUNE])
    )
    job.waited_seconds = int(rng.expovariate(1 / 10)) * SLOT
    job.is_confirmed = number % ASSUMED_EVERY > 0
    if job.kind == Kind.FINETUNE:
        slack = rng.randint(1, 12) if number % LATE_EVERY else -2
        job.fields["deadline"] = to_datetime(span[1] + slack * HOUR)
    return job
