"""The preview, through the API and the real planner. scheduling/test_construction.py has random fleets."""

from datetime import datetime
from decimal import Decimal

import pytest

from planner.models import Job
from tests.company import local

JOB = {"name": "new", "team": "language", "kind": "finetune", "gpus": 128, "gpu_type": "H100", "hours": 3}


def preview_and_submit(company, body):
    api = company.api(company.planner)
    likely = api.post("/api/v1/jobs/preview/", body, format="json").json()["likely"]
    job = Job.objects.get(pk=api.post("/api/v1/jobs/", body, format="json").json()["id"])
    company.work()
    job.refresh_from_db()
    return likely, job


@pytest.mark.parametrize(("has_started", "cost"), [(False, 0), (True, 1152)])
def test_an_urgent_job_without_a_deadline_lands_where_its_preview_said(company, has_started, cost):
    company.submit("experiment", 128, 8)
    company.plan()
    if has_started:
        company.go_to("09:20")
    likely, job = preview_and_submit(company, JOB | {"urgent": True})
    assert (likely["pool"], datetime.fromisoformat(likely["start"])) == (
        str(job.planned_pool),
        job.planned_start,
    )
    assert Decimal(likely["cost"]) == job.planned_cost == cost
    assert likely["displaces"] != has_started


def test_inference_has_a_preview(company):
    body = JOB | {"kind": "inference", "gpus": 256, "hours": 2, "sites": ["north", "cloud"]}
    likely, service = preview_and_submit(company, body)
    block = service.members.get()
    assert datetime.fromisoformat(likely["start"]) == block.planned_start == local("09:15")
    assert (likely["pool"], Decimal(likely["cost"])) == (str(block.planned_pool), block.planned_cost)
