"""`gpuplan submit` and the other commands, with the real API behind them."""

import json
import shlex

import pytest

from gpuplan.client.api import Api
from gpuplan.client.errors import Refused
from gpuplan.client.main import run
from planner.models import Job

SCRIPT = (
    "#!/bin/bash\n#SBATCH -J llm -N2 --gres=gpu:h100:8\n#SBATCH -t 2:00:00 --mem=1G -q high\nsrun train\n"
)


@pytest.fixture
def gpuplan(company, monkeypatch, tmp_path, capsys):
    """Requests go to Django's test client, which shares the test's clock."""
    client = company.api(company.lead)

    def request(_, path, data, key):
        answer = client.generic("POST" if data else "GET", f"/api/v1/{path}", data, "application/json")
        if answer.status_code >= 400:
            raise Refused(answer.json()["detail"], answer.status_code, answer.json()["code"])
        return answer.json()

    monkeypatch.setattr(Api, "_request", request)
    monkeypatch.setenv("GPUPLAN_URL", "http://127.0.0.1")
    monkeypatch.setenv("GPUPLAN_TOKEN", "unused")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "llm.sbatch").write_text(SCRIPT)

    def gpuplan(line):
        name, *arguments = shlex.split(line)
        status = run(name, arguments)
        printed, error = capsys.readouterr()
        assert error.count("\n") == status
        return error if status else printed

    return gpuplan


def test_a_dry_run_shows_start_place_and_cost_and_saves_nothing(gpuplan):
    lines = gpuplan("submit llm.sbatch --dry-run").splitlines()
    assert lines[0] == "Would submit: llm (16 H100; training for language)"
    assert lines[1].startswith("  Likely      Tue 3 Mar 09:") and lines[1].endswith("North H100, 0.00 EUR")
    assert lines[2:] == [
        "  On Slurm    --mem=1G (ignored elsewhere)",
        "  Ignored     --qos=high: the plan decides when it runs",
    ]
    assert json.loads(gpuplan("submit llm.sbatch --dry-run --json"))["id"] is None
    assert not Job.objects.exists()


def test_it_says_what_would_make_a_rented_job_cheaper(company, gpuplan):
    company.submit("training", 128, 6)
    company.work()
    printed = gpuplan("submit -G H100:64 -t 2:00:00 --deadline 13:00 --dry-run -- python tune.py")
    assert "Cloud" in printed and "384.00 EUR" in printed and "Would help" in printed


@pytest.mark.parametrize("encode", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
def test_a_script_is_stored_as_it_is_with_its_arguments(gpuplan, tmp_path, encode):
    (tmp_path / "llm.sbatch").write_bytes(encode(SCRIPT))
    job = json.loads(gpuplan("submit llm.sbatch first --json --project p -- --lr 1"))
    assert job["command"] == [SCRIPT, "first", "--lr", "1"]
    assert (job["gpus"], job["hours"], job["project"], job["working_directory"]) == (
        16,
        2,
        "p",
        str(tmp_path),
    )


def test_flags_and_a_command(gpuplan, monkeypatch):
    monkeypatch.setenv("SEED", "7")
    flags = "--gpu-choices 8,16 --scaling-efficiency 0.8 --independent-workers --preemptible --env SEED"
    gpuplan(f"submit {flags} --hours 3 --set retry_limit=1 -- python train.py '$(id) --json'")
    job = Job.objects.get()
    assert (job.name, job.command) == ("train.py", ["python", "train.py", "$(id) --json"])
    assert (job.gpus, job.gpu_choices, job.scaling_efficiency, job.retry_limit) == (8, [8, 16], 0.8, 1)
    assert job.independent_workers and job.preemptible and job.environment == {"SEED": "7"}


def test_yaml_values_are_read_as_they_are_meant(company, gpuplan, tmp_path):
    type(company.north).objects.update(region="NO")
    (tmp_path / "sweep.yml").write_text(
        "gpus: h100:2\ntime: 1:30:00\narray: 1-4%2\nregions: [NO]\nrerunnable: yes\nproject:\n"
        "deadline: 2026-03-09T12:00:00Z\nenvironment: {RATE: 1.10}\ncommand: [python, x.py, 010]\n"
    )
    job = json.loads(gpuplan("submit sweep.yml --json --env A=b"))
    wanted = {"name": "sweep", "gpus": 2, "gpu_type": "H100", "hours": 1.5, "count": 4, "max_running": 2}
    wanted |= {"regions": ["NO"], "rerunnable": True, "deadline": "2026-03-09T13:00:00+01:00"}
    wanted |= {"environment": {"RATE": "1.10", "A": "b"}, "command": ["python", "x.py", "010"]}
    assert {name: job[name] for name in wanted} == wanted
    (tmp_path / "more.yaml").write_text("script: llm.sbatch\nnodes: 4\n")
    assert json.loads(gpuplan("submit more.yaml --json"))["gpus"] == 32


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"gpus: 1\ndeadlin: tomorrow\n", "deadlin: There is no such field."),
        (b"gpus: 1\ngpus: 2\n", "has gpus twice"),
        (b"gpus: 1\n\tname: x\n", "line 2: This is not YAML"),
        (b"- gpus\n", "must have a job's fields"),
        (b"gpus: 1\ntime: [1]\n", "time takes one value"),
        (b"gpus: 1\nname: caf\xe9\n", "line 2: This is not UTF-8"),
        (b"script: gone.sh\n", "gone.sh: No such file"),
        (b"", "is empty"),
    ],
)
def test_a_faulty_file_is_one_line_and_submits_nothing(gpuplan, tmp_path, content, message):
    (tmp_path / "job.yaml").write_bytes(content)
    assert message in gpuplan("submit job.yaml") and not Job.objects.exists()


def test_a_job_of_an_array_goes_by_its_index(gpuplan):
    array = json.loads(gpuplan("submit llm.sbatch --array 0,10,11 --json"))["id"]
    assert gpuplan(f"cancel {array}_10").endswith(": llm #10\n")
    states = [job["state"] for job in json.loads(gpuplan(f"jobs {array} --json"))]
    assert states == ["waiting", "cancelled", "waiting"]
    assert "with the index 1 " in gpuplan(f"why {array}_1")
