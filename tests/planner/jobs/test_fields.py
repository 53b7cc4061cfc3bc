"""Each field of a job reaches the form, the API, the job sheet, a group's members and the snapshot."""

from decimal import Decimal

from django.utils import timezone

from planner.jobs.already_running import RUNNING_FIELDS
from planner.jobs.api import JobSerializer
from planner.jobs.fields import FIELDS
from planner.jobs.forms import JobForm
from planner.jobs.importer import SHEET
from planner.models import Job
from planner.plans.snapshots import load_snapshot


def test_the_form_the_api_and_the_sheet_have_the_fields_of_the_model():
    model = {field.name for field in (*Job._meta.fields, *Job._meta.many_to_many) if field.editable} - {"id"}
    writable = {name for name, field in JobSerializer().fields.items() if not field.read_only}
    assert model == set(FIELDS)
    assert {*model, *RUNNING_FIELDS} == set(JobForm.base_fields)
    assert writable == {*JobForm.base_fields, "replaces"}  # Only the command of a move sends that.
    assert {column.key for column in SHEET.columns} == {name for name in model if FIELDS[name].is_imported}


def test_a_sweeps_fields_reach_the_snapshots_of_its_members(company):
    values = {"data_gb": 5.0, "cost_ceiling": Decimal(70), "needs_isolation": True, "checkpointable": True}
    company.submit(count=2, **values)
    members = load_snapshot(timezone.now()).jobs.values()
    assert [{name: getattr(job, name) for name in values} for job in members] == [values, values]


def test_gpus_alone_replace_an_inference_profile(company):
    api, path = company.api(company.lead), f"/api/v1/jobs/{company.submit('inference', 4, None).pk}/"
    assert api.patch(path, {"gpus": 6}).json()["profile"] == [{"from": "00:00", "gpus": 6}]
    assert api.patch(path, {"gpus": 6, "profile": [{"from": "00:00", "gpus": 2}]}).status_code == 400
