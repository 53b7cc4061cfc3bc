"""Jobs with a choice of sizes."""

from datetime import timedelta

import pytest
from django.core.exceptions import ValidationError

from planner.jobs.forecasts import history_of
from planner.states import JobState
from tests.company import fresh, local, runs

CHOICES = {"gpus": None, "gpu_choices": [32, 64, 128]}


def hours_of(run):
    return (run.ends_at - run.starts_at) / timedelta(hours=1)


def test_on_an_idle_fleet_it_starts_at_once_at_its_largest_size(company):
    job = company.submit("training", hours=8.1, **CHOICES)
    company.work()
    (run,) = runs(job)
    assert (fresh(job).state, fresh(job).gpus, fresh(job).chosen_gpus) == (JobState.RUNNING, 32, 128)
    assert (run.num_gpus, run.speed) == (128, company.h100.speed)
    assert hours_of(run) == pytest.approx(8.1 / 1.8**2, abs=0.001)


def test_it_takes_the_size_that_is_free_rather_than_wait(company):
    company.submit("training", gpus=64, hours=40)
    company.work()
    job = company.submit("training", hours=9, **CHOICES)
    company.work()
    assert [(run.num_gpus, run.cost, round(hours_of(run), 2)) for run in runs(job)] == [(64, 0, 5)]


@pytest.mark.parametrize(("deadline", "size"), [("2026-03-05 12:00", 32), ("19:00", 128)])
def test_it_is_rented_at_the_smallest_size_that_meets_its_deadline(company, deadline, size):
    company.submit("training", gpus=128, hours=100)
    company.work()
    job = company.submit(hours=20, deadline=deadline, **CHOICES)
    placement = company.plan().placements[job.pk]
    assert placement.num_gpus == size
    assert not fresh(job).is_late
    assert f"It gets {size} GPUs." in company.why(job).text


def test_the_preview_names_the_size_that_it_gets(company):
    body = {"name": "big", "team": "language", "kind": "training", "gpu_type": "H100", "hours": 8}
    api = company.api(company.lead)
    preview = api.post("/api/v1/jobs/preview/", body | {"gpu_choices": [128, 32]}, format="json").json()
    created = api.post("/api/v1/jobs/", body | {"gpu_choices": [128, 32]}, format="json").json()
    company.work()
    stored = api.get(f"/api/v1/jobs/{created['id']}/").json()
    assert (stored["gpu_choices"], stored["gpus"]) == ([32, 128], 32)
    assert preview["likely"]["gpus"] == stored["chosen_gpus"] == 128


def test_it_keeps_its_size_after_a_failure_and_chooses_again_if_it_never_started(company):
    company.stop_renting()
    kept = company.submit("training", hours=32.4, checkpointable=True, **CHOICES)
    company.work()
    company.go_to("12:00")
    company.report(kept, "failed", retry=True)
    assert fresh(kept).chosen_gpus == 128
    assert company.plan().placements[kept.pk].num_gpus == 128
    company.report(kept, "failed", retry=False)

    free = company.submit("training", hours=32.4, **CHOICES)
    company.work()
    company.report(free, "never_started")
    assert (fresh(free).chosen_gpus, fresh(free).work) == (None, pytest.approx(free.work))


def test_a_stopped_job_of_a_sweep_keeps_its_size_when_the_estimate_is_edited(company):
    company.stop_renting()
    sweep = company.submit(
        "training", gpus=None, gpu_choices=[16, 64], hours=20, checkpointable=True, count=2
    )
    company.work()
    company.go_to("12:00")
    member = sweep.members.filter(chosen_gpus=64).first()
    company.report(member, "paused")
    work = fresh(member).work
    company.api(company.lead).patch(f"/api/v1/jobs/{sweep.pk}/", {"hours": 40}, format="json")
    assert (fresh(member).chosen_gpus, fresh(member).work) == (64, pytest.approx(2 * work))
    assert "16–64" in company.browser(company.lead).get("/jobs/").text


def test_run_times_are_learned_at_the_size_of_the_estimate(company):
    job = company.submit("training", hours=6.48, **CHOICES)
    company.work()
    company.report(job, "started")
    company.clock.move_to(runs(job)[0].starts_at + timedelta(hours=2))
    company.report(job, "finished")
    (learned,) = history_of(company.language.pk)
    assert learned.hours == pytest.approx(learned.submission.hours)


def test_a_reported_start_has_the_planned_size(company):
    job = company.submit("training", hours=8.1, not_before="12:00", **CHOICES)
    company.plan()
    company.go_to("11:00")
    company.report(job, "started")
    assert [(run.num_gpus, run.ends_at) for run in runs(job)] == [(128, local("13:30"))]


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"gpus": 48, "gpu_choices": [32, 64]}, "gpus"),
        ({"gpus": 1, "gpu_choices": [1, 2], "gpu_share": 0.5}, "gpu_share"),
        ({"gpu_choices": [64, 0]}, "gpu_choices"),
        ({"kind": "inference", "gpu_choices": [64]}, "gpu_choices"),
    ],
)
def test_impossible_choices_are_refused(company, fields, field):
    with pytest.raises(ValidationError) as refusal:
        company.submit(**fields)
    assert field in refusal.value.message_dict
