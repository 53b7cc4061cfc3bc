"""The demo's capacity plan, for an invented lab. A worker answers it as the demo starts."""

import random
from datetime import datetime

from django.core.files.uploadedfile import SimpleUploadedFile

from core.slots import DAY, HOUR
from planner.capacity.question import CommitmentOption, Project, PurchaseOption, Question, TeamGrowth
from planner.capacity.services import capacity_plan_ask

# One pool and few jobs, so that the answer is there in seconds. The demo's whole fleet takes a minute or two.
DAYS, JOBS_A_DAY = 3, 12
SIZES, TEAMS = (16, 32, 32, 64), ("Language", "Vision")
B200_RACK = PurchaseOption(
    gpu_type="B200", unit_gpus=64, price=45_000, delivery_months=4, kilowatts=1.5, space_price=120
)
QUESTION = Question(
    name="Invented lab: B200 racks, a reservation, or renting?",
    months=36,
    gpus=128,
    growth=10,
    rent_trend=-10,
    on_demand_price=3.2,
    spot_price=0,
    purchases=(B200_RACK,),
    commitments=(CommitmentOption(gpu_type="H100", hourly_price=1.9, unit_gpus=32),),
    teams=(TeamGrowth(team=TEAMS[0], growth=40),),
    projects=(Project(name="Invented speech model", gpus=96, from_month=13, months=12),),
)


def add_capacity_plan(*, now: datetime) -> None:
    rng, rows = random.Random(22), ["submit,duration,gpus,team"]
    for day in range(DAYS):
        for _ in range(JOBS_A_DAY):
            submit, hours = day * DAY + rng.randrange(2, 22) * HOUR, rng.randrange(6, 30)
            rows.append(f"{submit},{hours * HOUR},{rng.choice(SIZES)},{rng.choice(TEAMS)}")
    log = SimpleUploadedFile("invented-jobs.csv", "\n".join(rows).encode())
    capacity_plan_ask(QUESTION, log, by=None, now=now)
