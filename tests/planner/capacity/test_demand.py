import random
from datetime import timedelta

import pytest
from django.utils import timezone

from core.imports.errors import Unreadable
from core.slots import DAY, HOUR, instant
from gpuplan.demo.history import PastJob, record_history
from planner.capacity.answer import capacity_plan
from planner.capacity.demand import WEEK, load_of
from planner.capacity.history import logged_demand, own_demand
from planner.capacity.weeks import MOST_JOBS, SAMPLED_SMALL_JOBS, resampled, sampled_weeks
from planner.models import Job, Run
from planner.simulation.replay.logs import LoggedJob
from tests.planner.capacity.cases import buy, flat, forecast, log_of, question

pytestmark = pytest.mark.usefixtures("company")


def load(demand):
    return load_of(demand.arrivals, demand.seconds)


@pytest.mark.parametrize(
    ("jobs", "days"),
    [
        ([LoggedJob(9 * HOUR + hour * HOUR, 8 * HOUR, 8) for hour in range(14 * 24)], 14),
        ([LoggedJob(0, 30 * DAY, 8)] * 8, 30),
        ([LoggedJob(week * WEEK, WEEK, 64) for week in range(4)], 28),
        ([LoggedJob(0, 500 * DAY, 64)], 366),
        (flat(days=400), 366),
    ],
)
def test_the_ends_of_a_log_do_not_dent_a_flat_load(jobs, days):
    demand = logged_demand(log_of(jobs))
    assert (demand.seconds / DAY, set(load(demand))) == (days, {64})


def test_an_old_job_that_still_ran_does_not_stretch_the_period():
    later = [LoggedJob(job.submit + 90 * DAY, DAY, 8) for job in flat(days=14)]
    demand = logged_demand(log_of([LoggedJob(0, 104 * DAY, 8), *later]))
    assert (demand.seconds / DAY, set(load(demand))) == (14, {72})
    assert "first 1 job came long before" in demand.notes[0]


def test_demand_that_has_grown_is_taken_from_its_last_weeks():
    jobs = [LoggedJob(day * DAY, DAY, 8 * (1 + day // 7)) for day in range(16 * 7)]
    demand = logged_demand(log_of(jobs))
    assert load(demand).mean() == 8 * 14.5
    assert "only the last 4 weeks" in demand.notes[0]


def test_the_own_history_counts_from_submission_with_slices_as_fractions(company):
    now = timezone.now()
    with pytest.raises(Unreadable, match="No run is on record"):
        own_demand(now, company.h100.speed)
    start = instant(now) - 2 * DAY
    stays = {
        "waited": (DAY, DAY + 6 * HOUR),
        "slice": (0, 8 * HOUR),
        "dismissed": (0, DAY),
        "served": (0, DAY),
    }
    record_history(
        [
            PastJob(name, company.vision, company.pool, 4, [(start + a, start + b)])
            for name, (a, b) in stays.items()
        ]
    )
    Job.objects.update(submitted_at=now - timedelta(days=2), not_before=None)
    Job.objects.filter(name="served").update(kind="inference")
    Run.objects.filter(job__name="slice").update(num_gpus=1, gpu_share=0.25)
    Run.objects.filter(job__name="dismissed").update(trust="dismissed")
    demand = own_demand(now, company.h100.speed / 2)
    found = {(each.submit, each.gpus, each.seconds / HOUR, each.team) for each in demand.arrivals}
    assert found == {(0, 4, 12, "Vision"), (0, 1, 4, "Vision"), (0, 8, 24, "Vision")}
    assert demand.seconds == 2 * DAY
    made = capacity_plan(question(**buy(), months=1), None, now)
    assert made["best"]["checked_cost"] == pytest.approx(made["best"]["total_cost"], rel=0.1)


@pytest.mark.parametrize("factor", [0.5, 1, 3])
def test_bundled_jobs_keep_the_work_and_its_time_of_day(factor):
    rng = random.Random(1)
    jobs = [
        LoggedJob(
            day * DAY + rng.randrange(8 * HOUR, 16 * HOUR), rng.randrange(60, 3 * HOUR), rng.choice([1, 2, 8])
        )
        for day in range(7)
        for _ in range(400)
    ]
    demand, market = logged_demand(log_of(jobs)), forecast(flat(), **buy()).market
    arrivals, members = resampled(
        demand.arrivals, {each.team: factor for each in demand.arrivals}, WEEK, market
    )
    before, after = (
        load_of(each, 8 * DAY).reshape(8, 2, -1).sum(axis=(0, 2)) for each in (demand.arrivals, arrivals)
    )
    assert len(arrivals) < 1.2 * MOST_JOBS + SAMPLED_SMALL_JOBS
    assert sum(members) == pytest.approx(factor * len(jobs), rel=0.05)
    assert after.sum() == pytest.approx(factor * before.sum(), rel=0.05)
    assert max(job.seconds for job, number in zip(arrivals, members, strict=True) if number) < 3 * HOUR
    assert after[0] / after.sum() > 0.8


def test_the_sampled_weeks_span_the_load_and_the_months():
    jobs = [LoggedJob(day * DAY, DAY, (16, 8, 32)[day // 7]) for day in range(21)]
    project = {"name": "Late", "gpus": 20, "from_month": 10}
    weeks = sampled_weeks(logged_demand(log_of(jobs)), forecast(jobs, **buy(), projects=[project]), 2)
    found = [(week.month, load_of(week.arrivals, WEEK).mean()) for week in weeks]
    assert found == [(2, 16), (6, 32), (10, 8 + 20)]
