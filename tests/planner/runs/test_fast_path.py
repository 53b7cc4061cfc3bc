from datetime import datetime, timedelta

import pytest
from django.utils import timezone

from planner.models import Clock, Job, Plan, ReplanRequest, Run
from planner.runs.fast_path import start_ready_jobs
from tests.company import fresh, local, runs

HOUR = timedelta(hours=1)


@pytest.fixture
def company(company):
    company.go_to("09:03:20")
    return company


def held(job):
    return [
        (run.pool.purchase, run.starts_at, run.ends_at) for run in runs(job) if run.starts_at < run.ends_at
    ]


def steps(company):
    company.work()
    return company.api(company.planner).get("/api/v1/do-next/").json()["results"]


def work_at(company, time):
    company.clock.move_to(local(time))
    company.work()


def test_a_job_starts_on_idle_gpus_in_the_second_of_its_submission(company):
    job = company.submit("training", gpus=64, hours=2)
    start_ready_jobs(now=timezone.now())
    assert held(job) == [("own", local("09:03:20"), local("11:03:20"))]
    assert fresh(job).state == "running" and not Plan.objects.exists()


def test_a_second_pass_changes_nothing(company, django_assert_max_num_queries):
    company.submit("training")
    company.work()
    company.work()
    with django_assert_max_num_queries(7):
        start_ready_jobs(now=timezone.now())
    assert Run.objects.count() == 1


def test_a_chain_runs_back_to_back(company):
    chain = []
    for _ in range(3):
        chain.append(company.submit(gpus=8, hours=1, deadline="2026-03-08 09:00"))
        chain[-1].after.set(chain[-2:-1])
    for time in ("09:03:20", "10:03:20", "11:03:20", "12:03:20"):
        work_at(company, time)
    first = local("09:03:20")
    assert [held(job) for job in chain] == [
        [("own", first + n * HOUR, first + (n + 1) * HOUR)] for n in range(3)
    ]


def test_gpus_that_come_free_early_go_to_the_next_job_at_once(company):
    company.stop_renting()
    first = company.submit("training", gpus=128, hours=4)
    company.work()
    second = company.submit("training", gpus=128, hours=1)
    company.work()
    assert fresh(second).planned_start == local("13:15")
    company.go_to("10:07")
    company.report(first, "finished")
    start_ready_jobs(now=timezone.now())
    assert held(second) == [("own", local("10:07"), local("11:07"))]


def test_a_failed_job_is_tried_again_at_once(company):
    job = company.submit("training", rerunnable=True)
    company.work()
    company.go_to("09:41")
    company.report(job, "failed")
    start_ready_jobs(now=timezone.now())
    assert [start for _, start, _ in held(job)] == [local("09:03:20"), local("09:41")]


def test_planned_rent_begins_without_waiting_for_the_quarter_hour(company):
    company.submit("training", gpus=128, hours=48)
    company.work()
    job = company.submit("training", gpus=8, hours=2, checkpointable=True)
    company.work()
    (run,) = runs(job)
    assert run.pool.purchase == "spot" and run.prepared_at < local("09:04")


def test_rent_that_needs_approval_does_not_begin(company):
    company.rules(approval_above=1)
    company.submit("training", gpus=128, hours=48)
    company.work()
    job = company.submit("training", gpus=8, hours=2, checkpointable=True)
    company.work()
    assert not runs(job) and "waits for approval" in company.why(job).text


def test_rent_for_a_deadline_waits_for_own_gpus_while_that_is_safe(company):
    blocker = company.submit("training", gpus=128, hours=48)
    company.work()
    job = company.submit(gpus=8, hours=1, deadline="23:00")
    company.work()
    assert local("18:00") < fresh(job).planned_start < local("21:00") and not runs(job)
    assert "as late as is safe" in company.why(job).text
    company.go_to("12:00")
    company.report(blocker, "finished")
    company.work()
    assert held(job) == [("own", local("12:00"), local("13:00"))]


def test_a_margin_rents_a_job_that_own_gpus_would_finish_just_in_time(company):
    company.submit("training", gpus=128, hours=6)
    company.work()
    job = company.submit(gpus=64, hours=4, deadline="20:00")
    company.work()
    assert not fresh(job).planned_pool.is_own and fresh(job).planned_start <= local("12:45")
    assert "margin" in company.why(job).text


def test_margins_cost_no_job_its_deadline_where_nothing_can_be_rented(company):
    company.stop_renting()
    sizes = [(4, "13:30"), (1, "14:30"), (1, "15:30"), (1, "16:30")]
    jobs = [company.submit(gpus=128, hours=hours, deadline=deadline) for hours, deadline in sizes]
    company.work()
    assert not any(fresh(job).is_late for job in jobs)


def test_a_job_does_not_take_the_gpus_of_planned_inference(company):
    company.stop_renting()
    profile = [{"from": "10:00", "gpus": 128}, {"from": "12:00", "gpus": 0}]
    company.submit("inference", gpus=None, hours=None, profile=profile)
    short, long = company.submit("training", hours=0.5), company.submit("training", hours=3)
    company.work()
    assert held(short)[0][1] < local("09:04") and not runs(long)
    assert fresh(long).planned_start == local("12:00")


def test_with_review_only_a_published_plan_starts_a_job(company):
    company.rules(review_first=True)
    job = company.submit("training")
    company.work()
    assert not runs(job)


def test_a_job_that_started_at_once_asks_for_no_plan_until_the_next_slot(company):
    company.submit("training", gpus=8, not_before="15:00")
    company.work()
    company.submit("training", gpus=8)
    start_ready_jobs(now=timezone.now())
    assert not ReplanRequest.objects.exists()
    company.go_to("09:15")
    assert ReplanRequest.objects.get().cause == "Jobs have started or ended off the plan"


def test_the_preview_says_that_it_starts_now(company):
    answer = company.api(company.lead).post(
        "/api/v1/jobs/preview/",
        {"name": "x", "team": "language", "kind": "training", "gpus": 8, "hours": 1, "gpu_type": "H100"},
        format="json",
    )
    assert datetime.fromisoformat(answer.json()["likely"]["start"]) == local("09:03:20")


def test_the_last_free_gpus_are_kept_for_arrivals_that_cannot_use_spot(company):
    company.submit("training", gpus=120, hours=200)
    company.work()
    for _ in range(30):
        earlier = company.submit("experiment", gpus=8, hours=24)
        Job.objects.filter(pk=earlier.pk).update(state="completed", closed_at=timezone.now())
    company.go_to("11:00")
    job = company.submit("training", gpus=8, hours=48, checkpointable=True)
    company.work()
    assert Clock.load().demand and held(job)[0][0] == "spot"
    assert "kept for the jobs that are expected" in company.why(job).text


def test_on_a_quiet_fleet_the_last_free_gpus_are_used(company):
    company.submit("training", gpus=120, hours=200)
    company.work()
    company.go_to("11:00")
    job = company.submit("training", gpus=8, hours=48, checkpointable=True)
    company.work()
    assert held(job)[0][0] == "own"


class TestRentThatHasNotBegun:
    def rented(self, company, **fields):
        blocker = company.submit("training", gpus=128, hours=200)
        company.work()
        job = company.submit("training", gpus=8, hours=4, **fields)
        return blocker, job

    def free_the_fleet(self, company, blocker, job):
        assert fresh(job).state == "provisioning"
        company.clock.shift(timedelta(minutes=5))
        company.report(blocker, "finished")
        company.work()

    def test_it_gives_way_to_own_gpus_that_come_free(self, company):
        blocker, job = self.rented(company)
        company.work()
        self.free_the_fleet(company, blocker, job)
        assert [purchase for purchase, _, _ in held(job)] == ["own"]
        assert fresh(job).state == "running" and not any(run.cost for run in runs(job))
        assert not fresh(job).planned_cost and "rented" not in company.why(job).text
        assert [step for step in steps(company) if step["job"] == job.pk and step["action"] != "start"] == []

    def test_it_stays_once_data_is_being_copied(self, company):
        blocker, job = self.rented(company, data_gb=100)
        company.work()
        self.free_the_fleet(company, blocker, job)
        assert held(job)[0][0] == "on_demand"

    def test_it_stays_once_it_is_marked_as_done(self, company):
        blocker, job = self.rented(company)
        company.work()
        (key,) = [step["key"] for step in steps(company) if step["action"] == "rent"]
        assert company.api(company.planner).post(f"/api/v1/do-next/{key}/done/").status_code < 300
        self.free_the_fleet(company, blocker, job)
        assert held(job)[0][0] == "on_demand"

    def test_a_pinned_start_is_kept(self, company):
        blocker, job = self.rented(company)
        pin = {"start": local("10:00").isoformat()}
        assert company.api(company.planner).post(f"/api/v1/jobs/{job.pk}/pin/", pin).status_code < 300
        company.work()
        work_at(company, "09:31")
        company.submit("experiment", gpus=1, not_before="20:00")  # So a plan is made while it is prepared.
        company.work()
        self.free_the_fleet(company, blocker, job)
        assert held(job)[0][:2] == ("on_demand", local("10:00"))


class TestPreemption:
    def fill(self, company, team=None, **fields):
        fields = {"checkpointable": True, "preemptible": True, "team": team or company.language, **fields}
        jobs = [company.submit("experiment", gpus=32, hours=24, **fields) for _ in range(4)]
        company.work()
        assert all(fresh(job).state == "running" for job in jobs)
        return jobs

    def test_an_urgent_job_stops_only_as_many_as_it_needs(self, company):
        jobs = self.fill(company)
        company.go_to("09:10")
        urgent = company.submit(gpus=64, hours=2, urgent=True)
        company.work()
        assert held(urgent) == [("own", local("09:10"), local("11:10"))]
        paused = [job for job in jobs if fresh(job).state == "waiting"]
        assert company.why(paused[0]).text.startswith("It was stopped today 09:10")
        assert [step["action"] for step in steps(company)].count("pause") == 2
        assert len(paused) == 2 and all(runs(job)[0].work_lost == 0 for job in paused)
        work_at(company, "11:10")
        assert [held(job)[-1][:2] for job in paused] == [("own", local("11:10"))] * 2
        assert "pause" not in [step["action"] for step in steps(company)]

    def test_the_preview_says_how_many_running_jobs_would_be_stopped(self, company):
        self.fill(company)
        job = {"name": "x", "team": "language", "kind": "finetune", "gpus": 64, "hours": 2, "urgent": True}
        job |= {"gpu_type": "H100", "deadline": local("20:00").isoformat()}
        likely = (
            company.api(company.planner).post("/api/v1/jobs/preview/", job, format="json").json()["likely"]
        )
        assert (likely["preempts"], likely["displaces"]) == (2, False)

    def test_jobs_that_are_not_preemptible_stay(self, company):
        jobs = self.fill(company, preemptible=False)
        urgent = company.submit(gpus=64, hours=2, urgent=True)
        company.work()
        assert held(urgent)[0][0] == "on_demand" and all(fresh(job).state == "running" for job in jobs)

    def test_a_team_under_its_guarantee_gets_gpus_after_the_minimum_run_time(self, company):
        company.stop_renting()
        company.vision.guaranteed_percent = 40
        company.vision.save()
        self.fill(company)
        job = company.submit("experiment", gpus=32, hours=24, team=company.vision)
        work_at(company, "09:30")
        assert not runs(job)
        work_at(company, "09:45")
        assert held(job)[0][:2] == ("own", local("09:45"))

    def test_two_teams_with_guarantees_do_not_take_turns(self, company):
        company.stop_renting()
        for team in (company.language, company.vision):
            team.guaranteed_percent = 50
            team.save()
        for team in (company.language, company.vision):
            company.submit("training", gpus=128, hours=24, team=team, checkpointable=True, preemptible=True)
            company.work()
        for hour in range(10, 14):
            work_at(company, f"{hour}:00")
        assert Run.objects.count() == 1

    def test_a_preempted_job_goes_on_on_spot_and_comes_home(self, company):
        job = company.submit("training", gpus=128, hours=72, checkpointable=True, preemptible=True)
        company.work()
        company.go_to("10:00")
        urgent = company.submit(gpus=128, hours=30, urgent=True, deadline="2026-03-08 09:00")
        company.work()
        work_at(company, "11:00")
        assert "after its minimum run time" in company.why(job).text
        work_at(company, "14:00")
        company.report(urgent, "finished")
        company.work()
        work_at(company, "15:00")
        assert [purchase for purchase, _, _ in held(job)] == ["own", "spot", "own"]
        assert held(job)[1][2] == local("14:00")

    def test_a_job_that_was_rented_at_its_latest_safe_start_still_comes_home(self, company):
        blocker = company.submit("training", gpus=128, hours=200)
        company.work()
        fields = {"checkpointable": True, "preemptible": True, "deadline": "2026-03-05 12:00"}
        job = company.submit("batch", gpus=64, hours=24, **fields)
        for hour in range(9, 18):
            work_at(company, f"{hour:02}:30")
        assert [purchase for purchase, _, _ in held(job)] == ["spot"]
        company.report(blocker, "finished")
        company.work()
        work_at(company, "18:30")
        assert [purchase for purchase, _, _ in held(job)] == ["spot", "own"]
        assert held(job)[0][2] == local("17:30") and held(job)[1][2] < fresh(job).deadline

    @pytest.mark.parametrize(("hours", "allowance"), [(7, 0), (3, 300)])
    def test_a_job_whose_deadline_is_at_risk_is_not_preempted(self, company, hours, allowance):
        company.rules(overrun_percent=allowance)
        job = company.submit("batch", gpus=128, hours=hours, checkpointable=True, preemptible=True)
        company.work()
        company.submit(gpus=64, hours=2, urgent=True)
        company.work()
        assert fresh(job).state == "running" and len(runs(job)) == 1


@pytest.mark.parametrize(("threshold", "yields"), [(700, False), (800, True)])
def test_a_job_with_a_deadline_yields_unless_its_rent_of_768_would_need_approval(company, threshold, yields):
    company.rules(approval_above=threshold)
    job = company.submit("batch", 128, 2, deadline="2026-03-06 09:00", checkpointable=True, preemptible=True)
    company.work()
    company.go_to("09:10")
    company.submit(gpus=128, hours=1, urgent=True)
    start_ready_jobs(now=timezone.now())
    assert fresh(job).state == ("waiting" if yields else "running")
