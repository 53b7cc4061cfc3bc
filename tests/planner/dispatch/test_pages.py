"""Launch records, and the pages and routes of launches."""

import json

import pytest
from django.test import Client
from django.utils import timezone

from core.services import audit
from fleet.backends.registry import BACKEND_TYPES
from fleet.models import Backend, Pool, StorageRoot, Tenancy
from fleet.services.backends import backend_save
from planner.jobs.services import job_cancel
from planner.models import Job, Launch
from tests.company import fresh

HOSTILE = "=<script>alert(1)</script>"
JOB = {"name": "j", "team": "language", "kind": "batch", "gpus": 8, "hours": 1, "urgent": True}
JOB |= {"image": "x", "command": ["echo", "$(id); '"]}


@pytest.fixture
def roots(company):
    for location, team in (
        ("/data", None),
        ("/data/vision", company.vision),
        ("s3://bucket/a", company.language),
    ):
        audit.save(StorageRoot(location=location, team=team), by=None)
    return StorageRoot.objects.get(location="/data")


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("output_location", "/etc", "not under a storage root"),
        ("output_location", "/database", "not under a storage root"),
        ("input_location", "/data/vision/x", "not under a storage root"),
        ("output_location", "/data/.gpuplan/x", "other teams"),
        ("input_location", "/data", "other teams"),
        ("checkpoint_location", "/data/../etc", "cannot contain"),
        ("input_location", "https://example.org/x", "absolute folder"),
        ("environment", {"HF_TOKEN": "hf_123"}, "looks like a secret"),
        ("environment", {"A": "secret:../b"}, "small letters"),
        ("environment", {"A B": "c"}, "no name for a variable"),
        ("environment", {"GPUPLAN_RUN": "c"}, "is set by gpuplan"),
        ("environment", ["A=b"], "names with texts"),
        ("useless_after_deadline", True, "no deadline"),
    ],
)
def test_a_bad_launch_record_is_refused_with_its_cause(company, roots, field, value, cause):
    answer = company.api(company.lead).post("/api/v1/jobs/", JOB | {field: value})
    assert answer.status_code == 400 and field in answer.text and cause in answer.text


def test_the_form_takes_a_launch_record_and_a_sweep_inherits_it(company, roots):
    record = {
        "output_location": "s3://bucket/a//b/",
        "environment": "MAX_TOKENS=1=2\r\n\r\nHF_TOKEN=secret:hf",
    }
    form = JOB | record | {"team": company.language.pk, "command": "go", "count": 2}
    assert company.browser(company.lead).post("/jobs/add/", form).status_code == 302
    stored = ("s3://bucket/a/b", {"MAX_TOKENS": "1=2", "HF_TOKEN": "secret:hf"}, "terminate")
    assert list(Job.objects.values_list("output_location", "environment", "cleanup")) == [stored] * 3


def test_a_job_is_planned_only_where_it_can_be_launched(company, roots):
    company.stop_renting()
    backend = backend_save(Backend(name="k", root=roots, volume="v"), by=None, pools=[company.pool])
    api = company.api(company.lead)
    assert "An admin must map its team" in api.post("/api/v1/jobs/", JOB).text
    audit.save(Tenancy(backend=backend, team=company.language, name="words"), by=None)
    assert "no image" in api.post("/api/v1/jobs/", JOB | {"image": ""}).text
    pk = api.post("/api/v1/jobs/", JOB | {"environment": {"KEY": "secret:k"}}).json()["id"]
    company.plan()
    manifest = api.get(f"/api/v1/jobs/{pk}/launch/").json()
    (container,) = manifest["spec"]["template"]["spec"]["containers"]
    variables = {each["name"]: each for each in container["env"]}
    assert (manifest["metadata"]["namespace"], container["resources"]["limits"]["nvidia.com/gpu"]) == (
        "words",
        "8",
    )
    assert json.loads(variables["GPUPLAN_RUN"]["value"])["command"] == JOB["command"]
    assert variables["KEY"]["valueFrom"]["secretKeyRef"]["name"] == "k" and not Launch.objects.exists()


@pytest.mark.parametrize("kind", BACKEND_TYPES)
def test_a_lead_sees_and_downloads_what_would_be_sent(company, kind):
    company.pool.delete()
    Pool.objects.update(product="p5.48xlarge", instance_gpus=8)
    type(company.spot).objects.update(product="p5.48xlarge", instance_gpus=8)
    type(company.cloud).objects.update(location="us-east-1")
    job, browser = (
        company.submit(gpus=8, name=HOSTILE, image="train:1", command="go"),
        company.browser(company.lead),
    )
    company.plan()
    page = browser.get(f"/jobs/{job.pk}/launch/?backend={kind}").text
    assert "Download" in page and "<script>alert" not in page
    assert "attachment" in browser.get(f"/jobs/{job.pk}/launch/{kind}/")["Content-Disposition"]
    assert company.api(company.lead).get(f"/api/v1/jobs/{job.pk}/launch/?backend={kind}").status_code == 200


def test_only_an_admin_gives_a_pool_a_back_end_that_suits_it(company, roots):
    body = {"name": "r", "kind": "runpod", "root": "/data", "volume": "v", "pools": [company.pool.slug]}
    assert company.api(company.planner).post("/api/v1/backends/", body).status_code == 403
    assert (
        "RunPod cannot start jobs on North" in company.api(company.admin).post("/api/v1/backends/", body).text
    )
    form = body | {"kind": "slurm", "launches": "on", "pools": [company.pool.pk]}
    assert company.browser(company.admin).post("/fleet/clusters/add/", form).status_code == 302
    assert fresh(company.pool).backend.kind == "slurm"


def test_a_token_is_good_for_its_own_run_only_and_proves_nothing(company, cloud):
    launch = company.start(job := company.submit(gpus=8, image="x", command="go", urgent=True))
    company.run_for(40)

    def report(token, path="runner-reports", **receipt):
        receipt = {"rank": 0, "outcome": "running", "started_at": 1, "at": 1} | receipt
        return Client().post(
            f"/api/v1/{path}/", receipt, "application/json", headers={"Authorization": f"Bearer {token}"}
        )

    assert [
        report(token).status_code for token in ("", launch.key, f"{launch.key}.é", launch.token[:-1])
    ] == [401] * 4
    assert (report(launch.token, "jobs").status_code, report(launch.token, percent=101).status_code) == (
        401,
        400,
    )
    assert report(launch.token, outcome="completed", percent=40).json() == {"stop": False}
    company.run_for(40)
    assert (fresh(job).state, fresh(launch).percent) == ("running", 40)
    shown = company.browser(company.lead).get(launch.get_absolute_url()).text
    shown += company.api(company.lead).get(f"/api/v1/launches/{launch.pk}/").text
    assert launch.token not in shown + str(Launch.objects.values().get()) and "(hidden)" in shown
    job_cancel(job, by=company.lead, now=timezone.now())
    assert report(launch.token).json() == {"stop": True}
    company.run_for(60)
    assert report(launch.token).status_code == 401


def test_launches_show_text_as_text_and_only_to_their_team(company, cloud):
    fields = {"gpus": 8, "image": HOSTILE, "command": HOSTILE, "environment": {"A": HOSTILE}, "urgent": True}
    ours, theirs = (
        company.submit(name=HOSTILE, **fields),
        company.submit(name="theirs", team=company.vision, **fields),
    )
    launch, browser = company.start(ours), company.browser(company.lead)
    company.run_for(40)
    for path in ("/launches/", launch.get_absolute_url(), ours.get_absolute_url()):
        page = browser.get(path).text
        assert "&lt;script&gt;" in page and "<script>alert" not in page and "theirs" not in page
    assert browser.get(theirs.launches.get().get_absolute_url()).status_code == 404
    assert company.api(company.lead).get("/api/v1/launches/").json()["count"] == 1
    company.browser(company.planner).post("/launches/switch/")
    assert "New launches are stopped" in browser.get("/jobs/").text
