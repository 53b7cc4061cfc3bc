"""From an sbatch script to a job's fields, and from those to an order."""

import json
import os
import subprocess

import pytest
from django.utils import timezone

from core.errors import Conflict
from fleet.backends.interface import Order
from fleet.backends.runner.embedding import runner_command, runner_variables
from fleet.backends.slurm.script import order_script
from fleet.models import GpuType, Tenancy
from fleet.services.backends import connect
from planner.dispatch.orders import order_for
from planner.models import Job
from tests.company import fresh
from tests.planner.dispatch.launching import give


def script(*lines):
    return "\n".join(["#!/bin/bash", *(f"#SBATCH {line}" for line in lines), "echo work", ""])


@pytest.fixture
def api(company):
    return company.api(company.lead)


@pytest.fixture
def read(api):
    def read(*lines, **request):
        request = {"script": script(*lines) if lines else None, "directory": "/home/ada"} | request
        return api.post("/api/v1/jobs/read-script/", request).json()

    return read


@pytest.fixture
def submit(api, read):
    def submit(*lines, **request):
        answer = api.post("/api/v1/jobs/", read(*lines, **request)["job"])
        assert answer.status_code == 201, answer.json()
        return Job.objects.get(pk=answer.json()["id"])

    return submit


def order_of(job, backend, **more):
    key = f"gp-abcd1234-{job.pk}-aaaaaa"
    return order_for(
        fresh(job), backend.pools.get(), backend, key=key, seconds=60, now=timezone.now(), **more
    )


def test_a_script_gives_the_jobs_fields_and_nothing_is_saved(company, read):
    first = company.submit()
    lines = (
        *("-J llm -N 2 --gres=gpu:nvidia_h100_80gb_hbm3:8 -t 1-12 -A LANGUAGE", "--array=0-9:3%2 -D run"),
        *(f"-d afterok:{first.pk} --begin=18:00 --deadline=2026-03-20", "--export=NONE,SEED=7"),
        "-p big --mem=64G -o %x.out",
    )
    found = read(*lines)
    assert found["job"] == {
        "name": "llm",
        "team": "language",
        "kind": "finetune",
        "gpus": 16,
        "gpu_type": "H100",
        "hours": 36,
        "array": "0-9:3",
        "count": 4,
        "max_running": 2,
        "after": [first.pk],
        "not_before": "2026-03-03T18:00:00+01:00",
        "deadline": "2026-03-21T00:00:00+01:00",
        "command": script(*lines),
        "batch_script": True,
        "working_directory": "/home/ada/run",
        "environment": {"SEED": "7", "SLURM_SUBMIT_DIR": "/home/ada"},
    }
    assert found["slurm_only"] == ["--chdir=run", "--mem=64G", "--output=%x.out"]
    assert found["ignored"] == [{"option": "--partition=big", "reason": "the plan chooses the place"}]
    assert (found["notes"], Job.objects.count()) == ([], 1)


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("--gpus=a100:1", "A100"),
        ("-G1 --constraint='ib&a100'", "A100"),
        ("-G1 -p a100", "A100"),
        ("--gres=gpu:hopper:1", "H100"),
        ("-G1", "H100"),
        ("--gres=gpu:unheard-of:1", "unheard-of"),
    ],
)
def test_the_gpu_type_by_any_name_or_else_the_clusters(company, read, line, name):
    company.pool.selector = "hopper"
    company.pool.save()
    before = GpuType.objects.count()
    assert (read(line)["job"]["gpu_type"], GpuType.objects.count()) == (name, before)


def test_fields_win_over_options_and_those_over_the_script(read):
    job = read("-J a -G8 -t60", options=["-J", "b", "-t120"], job={"name": "c", "gpus": "A100:2"})["job"]
    assert [job[name] for name in ("name", "gpus", "gpu_type", "hours")] == ["c", 2, "A100", 2]


def test_the_kind_follows_from_the_size(read):
    kinds = [read(line)["job"]["kind"] for line in ("-G1", "-G8", "-G8 -a1-4")]
    assert kinds == ["experiment", "training", "experiment"]


def test_the_team_is_the_accounts_or_the_only_one_or_the_last(company, read, submit, tmp_path):
    backend = give(company, company.pool, tmp_path, "slurm", "language-jobs")
    Tenancy.objects.create(backend=backend, team=company.vision, name="cv", unix_user="vision-jobs")
    assert read("-G1 -A grant-7")["ignored"][0]["reason"] == "no team has this account"
    assert "a team that you are not in" in read("-G1 -A cv")["detail"]
    company.lead.teams.add(company.vision)
    assert read("-G1")["detail"] == "Name the team with --team: language or vision."
    assert submit("-G1 -A cv").team == company.vision
    assert read("-G1")["job"]["team"] == "vision" and "last job" in read("-G1")["notes"][0]


def test_dependencies_that_gpuplan_takes_more_strictly_say_so(read, submit):
    first = submit("-G1 -J nightly")
    for dependency in (first.pk, f"afterany:{first.pk}", "singleton"):
        found = read(f"-G1 -J nightly -d {dependency}")
        assert found["job"]["after"] == [first.pk] and "only if those jobs complete" in found["notes"][0]


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"script": script("-N2")}, "asks for no GPUs"),
        ({"script": "gpus: 8"}, "begins with #!"),
        ({"script": script("-G1", "-t 2h")}, "Line 3: --time=2h: Write it as"),
        ({"script": script("-G1 -d afternotok:1")}, "only for jobs to complete"),
        ({"script": script("-G1 -d afterok:1?afterok:2")}, "cannot wait for any one"),
        ({"script": script("-G1 -d afterok:$FIRST")}, "by their numbers"),
        ({"script": script("-G1 -a 0-5000")}, "limit of 5,000"),
        ({"script": script("-G1"), "options": ["--mem=1G\n#SBATCH --uid=0"]}, "control characters"),
        ({"options": ["-N2"], "job": {"gpus": 2, "command": "x"}}, "only for a script"),
        ({"job": {"gpus": "many"}}, "Write it as 8"),
    ],
)
def test_refusals_name_their_cause(read, request_, message):
    found = read(**request_)
    assert found["code"] == "invalid" and message in found["detail"]


def test_the_api_checks_scripts_and_arrays_that_come_straight_to_it(api):
    job = {"name": "x", "team": "language", "kind": "experiment", "gpus": 1, "hours": 1}
    made = api.post("/api/v1/jobs/", job | {"array": "3,5,9%2"}).json()
    assert (made["count"], made["max_running"], made["array"]) == (3, 2, "3,5,9")
    assert list(Job.objects.filter(group=made["id"]).values_list("name", flat=True)) == [
        "x #9",
        "x #5",
        "x #3",
    ]
    assert "array" in api.patch(f"/api/v1/jobs/{made['id']}/", {"array": "1-3"}).json()["errors"]
    for field, wrong in [
        ("array", {"array": "9-1"}),
        ("count", {"array": "1-3", "count": 2}),
        ("batch_script", {"batch_script": True}),
        ("batch_script", {"batch_script": True, "command": [7]}),
        ("command", {"batch_script": True, "command": script("-t never")}),
        ("working_directory", {"working_directory": "here"}),
    ]:
        assert field in api.post("/api/v1/jobs/", job | wrong).json()["errors"]


def test_only_its_owner_changes_what_runs_under_their_unix_user(company, api, submit):
    company.lead.unix_user = "ada"
    company.lead.save()
    path, planner = f"/api/v1/jobs/{submit('-G1 -t60').pk}/", company.api(company.planner)
    for change in (
        {"command": script("-G1")},
        {"environment": {"BASH_ENV": "/x"}},
        {"working_directory": "/x"},
    ):
        assert "only lead can change this" in planner.patch(path, change).json()["detail"]
    assert planner.patch(path, {"hours": 2}).status_code == 200
    assert api.patch(path, {"command": script("-G1")}).status_code == 200


def test_a_unix_user_that_is_also_anothers_is_not_used(company, submit, tmp_path):
    backend = give(company, company.pool, tmp_path, "slurm", "language-jobs")
    company.lead.unix_user = "ada"
    company.lead.save()
    order = order_of(job := submit("-G1"), backend)
    assert (order.identity, order.output) == ("ada", f"{tmp_path}/.users/ada/job-{job.pk}/output")
    type(company.lead).objects.filter(pk=company.planner.pk).update(unix_user="ada")
    with pytest.raises(Conflict, match="also someone else's"):
        order_of(job, backend)


def test_no_job_can_name_a_members_folder(company, api, read, tmp_path):
    give(company, company.pool, tmp_path, "slurm", "language-jobs")
    job = read("-G1", job={"input_location": f"{tmp_path}/.users/ada"})["job"]
    assert list(api.post("/api/v1/jobs/", job).json()["errors"]) == ["input_location"]


def test_the_order_has_the_runs_size_and_more_time_on_fewer_gpus(company, submit, tmp_path):
    backend = give(company, company.pool, tmp_path, "slurm", "language-jobs")
    job = submit("-N4 --gres=gpu:h100:8,tmp:5G --ntasks-per-node=8 -t60 --exclusive -q high -C 'h100&ib'")
    order = order_of(job, backend, num_gpus=16)
    assert Order.from_json(json.loads(json.dumps(order.to_json()))) == order
    assert (order.machines, order.runners, order.environment["GPUPLAN_GPUS"]) == (2, 1, "16")
    lines = order_script(order, connect(backend, "abcd1234").config).splitlines()
    assert {line.removeprefix("#SBATCH --") for line in lines if line.startswith("#SBATCH")} == {
        *(f"job-name={order.key}", f"comment=gpuplan:{job.pk}", "account=eyes", "export=NONE", "chdir=/"),
        *("output=/dev/null", "no-requeue", "nodes=2", "gres=gpu:8,tmp:5G", "time=120", "exclusive"),
        *("constraint=ib", "ntasks=16", "ntasks-per-node=8"),
    }


def test_elsewhere_a_script_runs_with_its_index_and_without_slurms_options(company, submit, tmp_path):
    backend = give(company, company.pool, tmp_path, "kubernetes", volume="shared")
    text = "#!/bin/bash\n#SBATCH -G2 -a 4,8 -o copy\necho $GPUPLAN_GPUS $SLURM_ARRAY_TASK_ID {é}"
    order = order_of(submit(script=text, job={"image": "x"}).members.first(), backend)
    variables = {"PATH": os.environ["PATH"], "GPUPLAN_INTERVAL_SECONDS": "0.1"}
    variables |= runner_variables(Order.from_json(order.to_json() | {"report_url": ""}))
    done = subprocess.run(runner_command(), env=variables, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "2 8 {é}\n"), done.stderr
    assert not (tmp_path / "copy").exists()
