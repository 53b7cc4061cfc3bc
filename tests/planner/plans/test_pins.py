"""Pinned starts that no plan could keep."""

import pytest
from django.core.exceptions import ValidationError
from django.utils import timezone

from core.models import Notification
from fleet.models import Outage
from fleet.services.outages import outage_save
from planner.plans.overrides import job_pin
from tests.company import fresh, local


def pin(company, job, start, pool=None):
    job_pin(job, pool=pool, start=local(start), by=company.planner, now=timezone.now())


def assert_pin_holds(company, job, start, pool=None):
    pin(company, job, start, pool)
    company.plan()
    assert (fresh(job).pinned_start, fresh(job).planned_start) == (local(start), local(start))


@pytest.mark.parametrize("has_started", [False, True])
def test_a_start_before_the_end_of_a_dependency_is_refused(company, has_started):
    first, second = company.submit(name="prepare", urgent=True), company.submit()
    second.after.add(first)
    if has_started:
        company.plan()
        company.go_to("09:30")
    with pytest.raises(ValidationError, match=r"after prepare, which cannot end before .*11:15"):
        pin(company, second, "11:00")
    assert fresh(second).pinned_start is None
    assert_pin_holds(company, second, "11:15")


@pytest.mark.parametrize("checkpointable", [False, True])
def test_a_start_on_gpus_that_running_jobs_hold_is_refused(company, checkpointable):
    company.submit(gpus=128, urgent=True)
    company.plan()
    company.go_to("09:30")
    job = company.submit(checkpointable=checkpointable)
    pinned = {"pool": company.pool.slug, "start": local("11:00").isoformat()}
    answer = company.api(company.planner).post(f"/api/v1/jobs/{job.pk}/pin/", pinned)
    assert answer.status_code == 400
    assert "jobs that have started hold 128" in answer.text
    form = {"pin-pool": company.pool.pk, "pin-start": "2026-03-03T11:00"}
    page = company.browser(company.planner).post(f"/jobs/{job.pk}/pin/", form, follow=True)
    assert "jobs that have started hold 128" in page.text
    assert_pin_holds(company, job, "11:00")  # It is rented.
    assert_pin_holds(company, job, "11:15", company.pool)


def test_a_start_before_the_data_can_arrive_is_refused(company):
    job = company.submit(data_gb=100)
    with pytest.raises(ValidationError, match="data cannot be copied there before"):
        pin(company, job, "09:15", company.cloud.pools.get(purchase="on_demand"))


def test_a_dropped_pin_names_its_cause(company):
    job = company.submit()
    assert_pin_holds(company, job, "15:00", company.pool)
    outage_save(Outage(pool=company.pool, starts_at=local("14:00"), ends_at=local("16:00")), by=None)
    company.plan()
    notice = Notification.objects.get(user=company.planner, title="The pin on finetune was dropped")
    assert "has 0 for it" in notice.body
