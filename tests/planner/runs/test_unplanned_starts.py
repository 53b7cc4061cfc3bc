"""A job that is reported as started where or when the plan did not expect it."""

from datetime import date
from decimal import Decimal

import pytest
from django.utils import timezone

from billing.models import InternalRate
from billing.selectors.payers import PayerFilter
from billing.selectors.spend import spend_between
from fleet.models import Window
from tests.company import fresh, local, runs


@pytest.mark.parametrize(("gpus", "cost"), [(64, 256), (256, 1536)], ids=["own", "rented"])
@pytest.mark.parametrize("window", ["Nights", ""])
def test_it_is_expected_to_end_when_its_work_does(company, window, gpus, cost):
    InternalRate.objects.create(gpu_type=company.h100, rate=2)
    limit = (
        {"window": Window.objects.create(name=window, weekly="22:00-06:00")}
        if window
        else {"not_before": "22:00"}
    )
    job = company.submit(gpus=gpus, deadline="2026-03-04 12:00", **limit)
    company.plan()
    company.go_to("10:00")
    company.report(job, "started")
    (run,) = runs(job)
    assert {run.planned_end, run.ends_at, fresh(job).planned_finish} == {local("12:00")}
    company.go_to("13:00")
    day = date(2026, 3, 3)
    (amounts,) = spend_between(
        day,
        day,
        by="team",
        step="day",
        basis="billed",
        payers=PayerFilter(company.planner),
        now=timezone.now(),
    ).rows.values()
    assert (amounts.planned, amounts.run) == (Decimal(cost), Decimal(cost))
