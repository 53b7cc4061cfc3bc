"""Work that is due past the horizon, against the capacity until then."""

from datetime import timedelta

import pytest
from django.utils import timezone

from fleet.models import Site
from planner.jobs.services import job_save
from planner.models import Job, Run
from tests.company import fresh


@pytest.fixture
def lab(company):
    """In twelve days, its 48 GPUs have 13,824 hours: 36 runs of 8 GPUs for 48 hours."""
    company.north = Site.objects.create(name="Lab", slug="lab", copy_minutes=0)
    company.add_pool(company.north, "H100", 48)
    company.pool.racks.update(retired_at=timezone.now() - timedelta(hours=12))
    company.language.home_site = company.north
    company.language.save()
    company.due = timezone.now() + timedelta(days=12, hours=1)
    return company


def preview(lab, count, **fields):
    body = {"name": "runs", "team": "language", "kind": "batch", "gpu_type": "H100", "gpus": 8, "hours": 48}
    body |= {"count": count, "deadline": lab.due.isoformat(), **fields}
    return lab.api(lab.lead).post("/api/v1/jobs/preview/", body, format="json").json()["warning"]


def sweep(lab, count, **fields):
    return lab.submit("batch", gpus=8, hours=48, count=count, deadline=lab.due, **fields)


def test_the_preview_warns_of_the_shortfall_and_its_rent(lab):
    assert preview(lab, 36) == ""
    warning = preview(lab, 60)
    assert "own GPUs have no room for 9,216 GPU hours" in warning
    assert warning.endswith("Renting them would cost about €27,648.")
    lab.stop_renting()
    assert preview(lab, 60).endswith("24 jobs may not be rented, and would be late.")


def test_the_preview_counts_the_work_that_is_there_already(lab):
    sweep(lab, 36)
    lab.work()
    assert "no room for 384 GPU hours" in preview(lab, 1)


def test_a_monthly_budget_limits_what_can_be_rented(lab):
    lab.language.monthly_rent_budget = 12_000
    lab.language.save()
    assert "14 jobs cannot be rented" in preview(lab, 60)


def test_work_that_cannot_be_done_in_time_is_late_from_the_first_plan(lab):
    lab.stop_renting()
    group = sweep(lab, 60)
    lab.work()
    late = group.members.filter(is_late=True)
    assert (late.count(), lab.plan().jobs_late, fresh(group).is_late) == (24, 24, True)
    assert lab.why(late[0]).text == (
        "It has no place in the plan: own GPUs have no room for it before its deadline. "
        "Its rent would be about €1,152, but it may not be rented."
    )


def test_work_that_will_be_rented_is_not_late_and_says_so(lab):
    group = sweep(lab, 60)
    lab.work()
    assert (fresh(group).is_late, fresh(group).planned_cost) == (False, 27_648)
    texts = [lab.why(job).text for job in group.members.filter(planned_start=None).order_by("-pk")[:1]]
    assert "so it will be rented for about €1,152" in texts[0]


def test_other_deadlines_do_not_make_far_work_rent_early(lab):
    group = sweep(lab, 60)
    lab.work()
    for _ in range(2):
        lab.submit(gpus=16, hours=10, deadline=timezone.now() + timedelta(days=3))
        lab.work()
    assert not group.members.exclude(planned_pool=None).exclude(planned_pool__purchase="own").exists()


def test_far_work_starts_early_enough_beside_work_without_a_deadline(lab):
    lab.stop_renting()
    lab.submit("training", gpus=8, hours=47, count=40)
    group = sweep(lab, 30)
    while timezone.now() < lab.due:
        lab.work()
        lab.clock.shift(timedelta(hours=24))
        lab.go_to(timezone.localtime(timezone.now()).strftime("%Y-%m-%d %H:%M"))
    ends = Run.objects.filter(job__group=group, completes=True).values_list("ends_at", flat=True)
    assert len(ends) == 30
    assert max(ends) <= lab.due
    assert Job.objects.filter(kind="training", state="completed").exists()


def test_a_chain_that_is_too_long_for_its_far_deadline_is_late(lab):
    earlier = []
    for step in range(3):
        fields = {"name": f"step {step}", "team": lab.language, "gpu_type": lab.h100, "gpus": 8, "hours": 120}
        job = Job(kind="batch", deadline=lab.due, **fields)
        earlier = [job_save(job, by=lab.planner, related={"after": earlier})]
    lab.work()
    assert list(Job.objects.filter(is_late=True)) == earlier
