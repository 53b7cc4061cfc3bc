"""The commands, API calls and imports that the released docs show still run, on the released data."""

import json
import subprocess

import pytest
import time_machine
from django.test import Client

from benchmarks.live import GPUPLAN
from fleet.models import Rack
from planner.engine import read_scenario, solve
from planner.models import Job, Plan
from tests.planner.usage.measuring import scrapes
from tests.upgrades.invented import LAST_MOMENT
from tests.upgrades.make_dump import OLDEST

SCENARIO = """
{"format": "gpuplan-scenario/1", "slots": 8, "slot_minutes": 60, "resume_slots": 1, "currency": "EUR",
 "sites": [{"id": "west", "copy_slots": 1}, {"id": "cloud", "copy_slots": 2}],
 "pools": [
  {"id": "west-h100", "site": "west", "gpu_type": "H100", "memory_gb": 80, "speed": 2.0,
   "platform": "cuda", "purchase": "own", "gpus": 8},
  {"id": "spot-h100", "site": "cloud", "gpu_type": "H100", "memory_gb": 80, "speed": 2.0,
   "platform": "cuda", "purchase": "spot", "gpus": null, "price": 1.2, "surcharge": 0.15}],
 "jobs": [
  {"id": "tune", "kind": "finetune", "data_sites": ["west"], "release": 0, "gpus": 8, "work": 64,
   "deadline": 4, "priority": 2},
  {"id": "embed", "kind": "batch", "data_sites": ["west"], "release": 0, "gpus": 8, "work": 48,
   "deadline": 6, "priority": 3, "checkpointable": true}]}
"""
NODE = {
    "metadata": {"name": "gpu-1", "labels": {"nvidia.com/gpu.product": "NVIDIA-A100-SXM4-80GB"}},
    "status": {"capacity": {"nvidia.com/gpu": "8"}},
}
FILES = {
    "vms.csv": (
        "InstanceType,AcceleratorName,AcceleratorCount,vCPUs,MemoryGiB,Price,Region,GpuInfo,SpotPrice\n"
        "gpu_1x_h100,H100,1,26,200,2.49,us-east-1,,\n"
    ),
    "offer.csv": "Card,Tarif\nH100,2.10\n",
    "nodes.json": json.dumps({"kind": "List", "items": [NODE | {"kind": "Node"}]}),
    "log.txt": "JobID|Account|Submit|ElapsedRaw|TimelimitRaw|AllocTRES\n"
    "1|vision|2026-01-01T00:00:00|3600|120|gres/gpu=8\n"
    "2|vision|2026-01-08T01:00:00|3600|120|gres/gpu=8\n",
}
COMMANDS = {
    "import quotes vms.csv --provider Lambda --dry-run": "1 new",
    "import quotes offer.csv --provider Acme --currency EUR --map gpu_type=Card --map rate=Tarif": "1 new",
    "import fleet nodes.json --site North --json": '"new": 1',
    "import metrics node.prom --site North": "new",
    "replay log.txt --from-day 7 --days 7": "gpuplan",
    "replay log.txt --gpus 512 --buy 128 --commit 128": "128",
    "replay log.txt --days 30 --buy 64 --buy-type B200 --buy-site Oslo --own-price 2.40": "64 B200 at Oslo",
    "capacity log.txt --gpus 256 --months 24 --buy B200=2.40 --commit H100=1.80:12": "as now",
    "token admin --list": "Invented",
    "token admin --revoke 2": "",
}


@pytest.fixture
def place(restored):
    place = restored(OLDEST, "sqlite")
    with time_machine.travel(LAST_MOMENT, tick=False):
        yield place


def test_the_commands(place, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in (FILES | {"node.prom": scrapes("10:40", "10:50", [0.5], Hostname="gpu-1")}).items():
        (tmp_path / name).write_text(text)
    for command, expected in COMMANDS.items():
        assert expected in place.run(*command.split()), command


def test_the_api_calls(place):
    token = place.run("token", "admin", "--days", "30").split()[0]
    client = Client(headers={"Authorization": f"Bearer {token}"})

    def api(route, body=None):
        if body is None:
            answer = client.get(f"/api/v1/{route}")
        else:
            answer = client.post(f"/api/v1/{route}", body, content_type="application/json")
        assert answer.status_code < 300, (route, answer.text)
        return answer.json()

    tuning = {"team": "language", "kind": "finetune", "gpus": 64, "hours": 2}
    batch = {"team": "language", "kind": "batch", "gpus": 8, "hours": 1}
    due = {"deadline": "2027-01-15T18:00:00Z"}
    nightly = {"cron": "30 2 * * *", "time_zone": "Europe/Berlin", "due_hours": 5}
    with place.opened():
        hotfix = api("jobs/", {"name": "hotfix", "gpu_type": "H100", "urgent": True} | tuning | due)["id"]
        assert api("jobs/", {"name": "retrain"} | tuning | nightly)["cron"] == nightly["cron"]
        assert api("jobs/", {"name": "evaluate", "after": [hotfix]} | batch | due)["after"] == [hotfix]
        api(f"jobs/{hotfix}/explanation/")
        running = Job.objects.get(name="invented-first")
        api(f"jobs/{running.pk}/report/", {"event": "needs_longer", "hours": 2})
        api(f"racks/{Rack.objects.first().pk}/fail/", {})
        assert api("plans/current/")["id"] == Plan.objects.current().pk
        assert api(f"plans/{Plan.objects.current().pk}/scenario/")["format"] == "gpuplan-scenario/1"


def test_the_optimizer_as_a_library_and_a_command(tmp_path):
    (tmp_path / "day.json").write_text(SCENARIO)
    result = solve(read_scenario(str(tmp_path / "day.json")), seconds=10)
    assert (result.score.cost, result.lower_bound, result.gap) == pytest.approx((33.12, 33.12, 0))
    assert result.stopped_by
    command = [*GPUPLAN, "solve", tmp_path / "day.json", "--out", tmp_path / "plan.json", "--seconds", "10"]
    subprocess.run(command, check=True)
    plan = json.loads((tmp_path / "plan.json").read_text())
    assert {each["job"]: each["pool"] for each in plan["placements"]} == {
        "tune": "west-h100",
        "embed": "spot-h100",
    }
