"""None of these tests may use the database: a workload is played without an installation."""

import io
import json
import os
import random
import subprocess
import sys

import pytest
from django.core.management import CommandError, call_command

from core.slots import DAY, HOUR
from planner.models import PlanningRules
from planner.simulation.replay.live import play_live
from planner.simulation.replay.workload_file import read_workload
from tests.conftest import SHARED

MODES = [[], ["--preemptible"]]


def short_workload():
    """Six hours of arrivals that need about twice the own GPUs."""
    rng, jobs = random.Random(3), []
    for number in range(24):
        kind = ("training", "batch", "experiment", "finetune")[number % 4]
        submit, seconds = 900 * number + rng.randrange(900), rng.randrange(300, 4 * HOUR)
        estimate = round(seconds * rng.lognormvariate(0, 0.4))
        job = {"id": f"j{number}", "team": f"team-{number % 3}", "kind": kind, "submit": submit}
        job |= {"gpus": rng.choice([1, 4, 8]), "estimate": estimate, "seconds": seconds, "value": 2.0}
        job |= {"checkpointable": kind != "finetune", "own_only": kind == "experiment"}
        if kind in ("batch", "finetune"):
            job["deadline"] = submit + 2 * max(estimate, seconds) + 2 * HOUR
        jobs.append(job)
    return {
        "format": "gpuplan-workload/1",
        "estimates": "noisy",
        "gpus": 16,
        "gpu_type": "H100",
        "speed": 2.0,
        "currency": "EUR",
        "price": {"on_demand": 3.0, "spot": 1.38},
        "wait_price": 1.0,
        "week_seconds": DAY,
        "copy_seconds": 1800,
        "resume_seconds": 900,
        "jobs": jobs,
    }


@pytest.fixture
def save(tmp_path):
    def save(workload):
        (path := tmp_path / "workload.json").write_text(json.dumps(workload))
        return path

    return save


@pytest.fixture
def play(save, tmp_path):
    """Returns the summary and the runs."""

    def play(workload, *options):
        runs, out = tmp_path / "runs.json", io.StringIO()
        call_command("replay", save(workload), "--runs", runs, "--json", *options, stdout=out)
        return json.loads(out.getvalue()), json.loads(runs.read_text())["runs"]

    return play


@pytest.mark.parametrize("mode", MODES)
def test_the_checker_accepts_the_runs_and_agrees_with_the_summary(play, tmp_path, mode):
    if not (script := SHARED / "workloads" / "check_runs.py").exists():
        pytest.skip("../shared/workloads/check_runs.py is missing")
    summary, runs = play(short_workload(), *mode)
    files = [tmp_path / "workload.json", tmp_path / "runs.json"]
    done = subprocess.run([sys.executable, script, *files, *mode], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    judged = json.loads(done.stdout)
    assert {run["place"] for run in runs} > {"own"}
    assert [summary["rent"], summary["waiting_cost"], summary["missed"]] == pytest.approx(
        [judged["rent"], judged["waiting"], judged["missed"]], abs=0.1
    )


@pytest.mark.parametrize("mode", MODES)
def test_later_arrivals_and_unknown_run_times_change_no_earlier_decision(play, mode):
    def until_cut(runs):
        return sorted(
            (run["job"], run["place"], run["start"], min(run["end"], cut))
            for run in runs
            if run["start"] < cut
        )

    workload, cut = short_workload(), 4 * HOUR
    _, runs = play(workload, *mode)
    unfinished = {run["job"] for run in runs if run["end"] > cut}
    for job in workload["jobs"]:
        if job["submit"] >= cut:
            job.update(gpus=16, team="newcomers", estimate=9 * HOUR)
        if job["id"] in unfinished:
            job["seconds"] *= 2
    _, changed = play(workload, *mode)
    assert unfinished & {job for job, *_ in until_cut(runs)}
    assert until_cut(changed) == until_cut(runs)
    assert changed != runs


def test_it_repeats_exactly_in_a_process_without_an_installation(play, tmp_path):
    _, runs = play(short_workload(), "--preemptible")
    home, again = tmp_path / "home", tmp_path / "again.json"
    clean = {name: value for name, value in os.environ.items() if not name.startswith(("DJANGO", "DATABASE"))}
    command = ["replay", tmp_path / "workload.json", "--runs", again, "--preemptible"]
    done = subprocess.run(
        [sys.executable, "-m", "gpuplan", *command],
        env=clean | {"GPUPLAN_HOME": str(home), "PYTHONHASHSEED": "7"},
        capture_output=True,
        text=True,
    )
    assert done.stdout.startswith("24 jobs in"), done.stderr
    assert json.loads(again.read_text())["runs"] == runs
    assert not list(home.glob("*.sqlite3"))


def test_a_workload_has_the_shipped_rules_and_its_own_prices_and_times(save):
    changes = {"wait_price": 4, "resume_seconds": 1800, "copy_seconds": 2700, "estimates": "limit"}
    workload = read_workload(save(short_workload() | changes))
    empty = workload.simulated.empty
    assert empty.rules == PlanningRules(wait_price=4, resume_minutes=30).facts
    assert [
        (pool.site.copy_minutes, [float(offer.price_with_surcharge) for offer in pool.offers])
        for pool in empty.fleet.pools.values()
    ] == [(0, []), (45, [3]), (45, [1.38])]
    assert [each.is_time_limit for each in workload.arrivals[:4]] == [True, False, True, False]


def test_without_runs_a_workload_gives_the_report(save):
    call_command("replay", save(short_workload()), "--json", stdout=(out := io.StringIO()))
    policies = json.loads(out.getvalue())["policies"]
    assert set(policies) == {"optimize", "tuned", "backfill", "quota"}
    assert policies["tuned"]["total_cost"] < policies["quota"]["total_cost"]


@pytest.mark.parametrize(
    ("top", "job", "cause"),
    [
        ({"format": "gpuplan-workload/2"}, {}, 'format: must be "gpuplan-workload/1"'),
        ({"price": {"spot": 1}}, {}, "price.on_demand: is missing"),
        ({"jobs": []}, {}, "jobs: is empty"),
        ({"week_seconds": 60}, {}, "ends before the last job"),
        ({}, {"id": "j0"}, 'has the id "j0" twice'),
        ({}, {"seconds": "long"}, r"jobs\[1\].seconds: must be a number"),
        ({}, {"own_only": True, "gpus": 17}, "more than the 16 own GPUs"),
        ({}, {"deadline": 0}, "before the job is submitted"),
    ],
)
def test_a_bad_workload_is_refused_with_its_cause(play, tmp_path, top, job, cause):
    workload = short_workload()
    workload["jobs"][1] |= job
    with pytest.raises(CommandError, match=cause):
        play(workload | top)
    assert not (tmp_path / "runs.json").exists()


def test_options_that_cannot_apply_are_refused(save, tmp_path):
    path = save(short_workload())
    (log := tmp_path / "log.csv").write_text("submit,gpus,duration\n0,1,60\n")
    for arguments, cause in [
        ((path, "--gpus=8", "--days=2"), "--gpus and --days cannot be used with a workload"),
        ((path, "--runs", path), "would overwrite"),
        ((path, "--runs", tmp_path / "no" / "runs.json"), "cannot be written"),
        ((log, "--runs", tmp_path / "runs.json"), "needs a workload"),
    ]:
        with pytest.raises(CommandError, match=cause):
            call_command("replay", *arguments)


def test_a_job_behind_one_that_keeps_overrunning_is_rented_in_time(tmp_path):
    common = {"team": "a", "gpus": 16, "value": 2.0, "checkpointable": False, "own_only": False, "submit": 0}
    blocker = common | {"id": "blocker", "kind": "training", "estimate": 900, "seconds": 10 * HOUR}
    due = {
        "id": "due",
        "kind": "batch",
        "submit": 60,
        "estimate": 1800,
        "seconds": 3000,
        "deadline": 3 * HOUR,
    }
    path = tmp_path / "slipping.json"
    path.write_text(json.dumps(short_workload() | {"jobs": [blocker, common | due]}))
    workload = read_workload(path)
    run = workload.runs_of(play_live(workload.simulated, workload.arrivals))[-1]
    assert (run["job"], run["place"]) == ("due", "on_demand") and run["end"] <= 3 * HOUR
