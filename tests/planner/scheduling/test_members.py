"""Members' limits, a sweep's limit on running jobs, and turns inside a team."""

from datetime import timedelta

import pytest
from django.core.exceptions import ValidationError
from django.utils import timezone

from core.models import User
from planner.jobs.services import job_save
from planner.models import Job, MemberLimit, Run
from planner.runs.tick import follow_clock
from tests.company import fresh, local, runs


@pytest.fixture
def people(company):
    company.one, company.two = (User.objects.create_user(name) for name in ("one", "two"))
    company.language.people.add(company.one, company.two)
    return company


def submit(company, user, kind="experiment", gpus=8, hours=1, **fields):
    fields = {"name": kind, "team": company.language, "gpu_type": company.h100, **fields}
    return job_save(Job(kind=kind, gpus=gpus, hours=hours, **fields), by=user)


def limit(company, **fields):
    MemberLimit.objects.update_or_create(team=company.language, user=company.one, defaults=fields)


def pass_time(company, hours, minutes=15):
    for _ in range(round(hours * 60 / minutes)):
        company.work()
        company.clock.shift(timedelta(minutes=minutes))
        follow_clock(now=timezone.now())


def peak(**which):
    held = [run for run in Run.objects.filter(**which) if run.ends_at > run.starts_at]
    return max(
        sum(run.num_gpus for run in held if run.starts_at <= each.starts_at < run.ends_at) for each in held
    )


def test_a_sweep_runs_at_most_so_many_at_once_and_the_plan_knows_when_it_ends(people):
    group = submit(people, people.one, count=6, max_running=2)
    people.work()
    assert group.members.filter(state="running").count() == 2
    assert timedelta(hours=3) <= fresh(group).planned_finish - timezone.now() <= timedelta(hours=3.5)
    assert "at most 2 jobs of its sweep may run at once" in people.why(group).text
    pass_time(people, 4, minutes=30)
    assert (fresh(group).state, peak()) == ("completed", 16)


def test_the_next_job_starts_as_soon_as_one_ends_early(people):
    group = submit(people, people.one, count=3, max_running=1, hours=5)
    people.work()
    people.clock.shift(timedelta(minutes=7))
    people.report(group.members.get(state="running"), "finished")
    people.work()
    assert sorted(group.members.values_list("state", flat=True)) == ["completed", "running", "waiting"]


def test_a_job_that_overruns_holds_back_the_next(people):
    group = submit(people, people.one, count=2, max_running=1)
    people.work()
    people.report(group.members.get(state="running"), "needs_longer", hours=3)
    people.clock.shift(timedelta(hours=2))
    follow_clock(now=timezone.now())
    assert sorted(group.members.values_list("state", flat=True)) == ["running", "waiting"]


def test_a_member_never_holds_more_gpus_than_the_limit_own_or_rented(people):
    limit(people, max_gpus=24)
    submit(people, people.two, "training", gpus=120, hours=30)
    people.work()
    group = submit(people, people.one, "batch", count=9, deadline=local("16:00"))
    pass_time(people, 8, minutes=30)
    assert (fresh(group).state, fresh(group).is_late) == ("completed", False)
    assert peak(job__submitted_by=people.one) == 24


def test_work_that_the_limit_makes_late_is_shown_as_late(people):
    limit(people, max_gpus=8)
    group = submit(
        people, people.one, "batch", count=4, hours=2, deadline=timezone.now() + timedelta(hours=5)
    )
    people.work()
    late = group.members.filter(is_late=True)
    assert late.count() == 2
    assert "its owner may use at most 8 GPUs at once" in people.why(late[0]).text


def test_a_long_sweep_under_a_limit_is_planned_as_far_as_the_horizon_goes(people):
    group = submit(people, people.one, count=200, max_running=2, hours=10)
    people.work()
    assert 6 <= group.members.exclude(planned_start=None).count() <= 10
    assert people.why(group.members.order_by("pk").last()).text.startswith(
        "Its turn comes after the plan's end"
    )


def test_a_job_above_the_limit_is_refused_and_a_choice_of_sizes_keeps_to_it(people):
    limit(people, max_gpus=40)
    with pytest.raises(ValidationError, match="its owner may use at most 40"):
        submit(people, people.one, gpus=64)
    submit(people, people.one, gpus=16, hours=30)
    people.work()
    job = submit(people, people.one, "training", hours=8, gpu_choices=[8, 16, 32, 64])
    people.work()
    assert [run.num_gpus for run in runs(job)] == [16]


def test_a_job_with_a_deadline_goes_before_its_owners_sweep(people):
    limit(people, max_gpus=16)
    submit(people, people.one, count=20)
    people.work()
    job = submit(people, people.one, "batch", gpus=16, deadline=timezone.now() + timedelta(hours=3))
    pass_time(people, 3)
    assert (fresh(job).state, fresh(job).is_late, peak()) == ("completed", False, 16)


def test_a_members_rent_stays_within_the_monthly_limit(people):
    limit(people, monthly_rent=120)
    submit(people, people.two, "training", gpus=128, hours=100)
    people.work()
    group = submit(people, people.one, "batch", count=4, hours=2, deadline=local("14:00"))
    colleague = submit(people, people.two, "batch", gpus=64, hours=2, deadline=local("14:00"))
    pass_time(people, 6, minutes=60)
    assert sum(run.cost for run in Run.objects.filter(job__group=group)) == 96
    assert fresh(colleague).state == "completed"
    again = submit(people, people.one, "batch", hours=2, deadline=local("22:00"))
    people.work()
    assert "its owner's monthly limit leaves €24.00" in people.why(again).text


@pytest.mark.parametrize(("gpus", "hours"), [(1, 1), (8, 6), (64, 3)])
def test_a_sweep_does_not_starve_a_colleague(people, gpus, hours):
    people.stop_renting()
    submit(people, people.one, gpus=4, count=300)
    people.work()
    job, submitted = submit(people, people.two, gpus=gpus, hours=hours), timezone.now()
    pass_time(people, 1.5)
    assert runs(job)[0].starts_at - submitted <= timedelta(minutes=75)


def test_two_sweeps_share_the_gpus(people):
    people.stop_renting()
    submit(people, people.one, count=100)
    people.work()
    second = submit(people, people.two, count=100)
    pass_time(people, 4.5, minutes=30)
    assert 24 <= Run.objects.filter(job__group=second).count() <= 48
    assert Run.objects.count() == 80


@pytest.mark.parametrize("count", [1, 4])
def test_a_job_with_a_limit_on_running_jobs_has_a_preview(people, count):
    body = {"name": "sweep", "team": "language", "kind": "experiment", "gpus": 8, "max_running": 2}
    answer = people.api(people.one).post("/api/v1/jobs/preview/", body | {"count": count}, format="json")
    assert answer.json()["likely"]["pool"] == "North H100"


def test_rented_gpus_do_not_cost_a_member_their_turn(people):
    submit(people, people.one, count=60, hours=2)
    people.work()
    submit(people, people.two, "batch", gpus=256, hours=20, deadline=timezone.now() + timedelta(hours=23))
    people.work()
    job = submit(people, people.two, gpus=2)
    people.work()
    assert fresh(job).planned_start - timezone.now() < timedelta(hours=2.5)


def test_a_project_takes_the_spelling_that_its_team_uses(people):
    first, second = (submit(people, people.one, project=name) for name in ("Alignment", "alignment"))
    assert first.project == second.project == "Alignment"
    assert len(people.api(people.one).get("/api/v1/jobs/?project=ALIGNMENT").json()["results"]) == 2
