"""The demo's capacity plan, on invented jobs. A worker answers it as the demo starts."""

import random
from datetime import datetime

from django.core.files.uploadedfile import SimpleUploadedFile

from core.models import Team
from core.slots import DAY, HOUR
from fleet.models import Pool, Purchase
from planner.capacity.question import (
    CommitmentOption,
    Project,
    PurchaseOption,
    Question,
    RetirementOption,
    TeamGrowth,
)
from planner.capacity.services import capacity_plan_ask

# A short log, so that the plan is ready soon.
DAYS, JOBS_A_DAY = 2, 44
SIZES = (128, 256, 256, 512)


def add_capacity_plan(*, now: datetime) -> None:
    teams = list(Team.objects.order_by("pk").values_list("name", flat=True))
    oldest = Pool.objects.filter(purchase=Purchase.OWN).order_by("gpu_type__speed", "pk")[0]
    question = Question(
        name="Invented: B200 racks, a reservation, or renting?",
        months=36,
        gpu_type="H100",
        growth=10,
        rent_trend=-10,
        spot_price=0,
        purchases=(
            PurchaseOption(
                gpu_type="B200",
                unit_gpus=256,
                price=45_000,
                delivery_months=4,
                kilowatts=1.5,
                space_price=120,
            ),
        ),
        commitments=(CommitmentOption(gpu_type="H100", hourly_price=1.9, term_months=12, unit_gpus=256),),
        retirements=(RetirementOption(pool=oldest.slug, hourly_saving=0.6, resale_price=1500),),
        teams=(TeamGrowth(team=teams[0], growth=40),),
        projects=(Project(name="Invented speech model", gpus=1024, from_month=13, months=12),),
    )
    capacity_plan_ask(question, _log(teams), by=None, now=now)


def _log(teams: list[str]) -> SimpleUploadedFile:
    rng, rows = random.Random(22), ["submit,duration,gpus,team"]
    for day in range(DAYS):
        for _ in range(JOBS_A_DAY):
            submit, hours = day * DAY + rng.randrange(2, 22) * HOUR, rng.randrange(6, 28)
            rows.append(f"{submit},{hours * HOUR},{rng.choice(SIZES)},{rng.choice(teams)}")
    return SimpleUploadedFile("invented-jobs.csv", "\n".join(rows).encode())
