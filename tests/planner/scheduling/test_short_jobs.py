"""Jobs far shorter than a slot share their GPUs."""

from decimal import Decimal
from itertools import pairwise

from core.slots import to_datetime
from planner.models import Job, Run
from tests.company import local


def test_a_sweep_of_short_jobs_takes_the_time_that_it_needs_and_rents_nothing(company, check_plan):
    company.submit(gpus=64, hours=0.05, count=40, deadline="10:15")
    plan = company.plan()
    check_plan(plan.scenario, plan.answer["plan"])
    assert (len(plan.scenario["jobs"]), len(plan.placements), plan.rent, plan.jobs_late) == (8, 40, 0, 0)
    assert "in turn with other short jobs" in company.why(Job.objects.first()).text
    for time in ("09:17", "09:38", "09:59"):
        company.go_to(time)
        company.submit("experiment", 1, 0.01)
        plan = company.plan()
        check_plan(plan.scenario, plan.answer["plan"])
    company.go_to("10:15")
    runs = Run.objects.filter(num_gpus=64)
    assert (runs.count(), {(run.state, (run.ends_at - run.starts_at).seconds) for run in runs}) == (
        40,
        {("completed", 180)},
    )
    for rack in company.pool.racks.all():
        stays = sorted((run.starts_at, run.ends_at) for run in runs if run.racks == [[rack.pk, 64]])
        assert len(stays) == 20
        assert all(one[1] <= other[0] for one, other in pairwise(stays))


def test_a_newcomer_joins_a_bundle_and_a_cancelled_first_job_leaves_it_whole(company):
    first = company.submit("experiment", 128, 0.1)
    company.plan()
    others = [company.submit("experiment", 128, 0.05) for _ in range(2)]
    assert [to_datetime(placement.start) for placement in company.plan().placements.values()] == [
        local("09:15"),
        local("09:21"),
        local("09:24"),
    ]
    company.api(company.lead).post(f"/api/v1/jobs/{first.pk}/cancel/")
    placements = company.plan().placements
    assert [to_datetime(placements[job.pk].start) for job in others] == [local("09:15"), local("09:18")]


def test_rented_short_jobs_pay_for_their_minutes(company):
    company.submit(gpus=256, hours=0.05, count=5)
    assert (
        sum(placement.cost for placement in company.plan().placements.values()) == 256 * Decimal("0.25") * 3
    )


def test_an_allowance_for_overruns_moves_the_deadline_as_far_as_there_is_slack(company):
    company.rules(overrun_percent=50)
    jobs = [company.submit(hours=4, deadline=deadline) for deadline in ("20:00", "13:30")]
    Job.objects.update(spread=0)  # The allowance is the least margin, and a spread would give a larger one.
    scenario = {job["id"]: job for job in company.plan().scenario["jobs"]}
    assert [scenario[str(job.pk)]["deadline"] for job in jobs] == [(18 - 9) * 4, 18]


def test_no_bundle_makes_a_job_late_on_a_slower_pool(company):
    company.stop_renting()
    company.add_pool(company.north, "A100", 64)
    company.submit("training", 128, 10, sites=[company.north])
    company.plan()
    company.go_to("09:16")
    for _ in range(3):
        company.submit("batch", 8, 0.08, deadline="09:45")
    assert company.plan().jobs_late == 0
