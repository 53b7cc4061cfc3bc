"""`gpuplan solve`."""

import argparse
import json
import signal

import pytest

from benchmarks.engine_days import make_day
from planner.engine import check, cli, placements_from_dict, read_scenario
from tests.planner.engine.samples import document, job, pool


@pytest.fixture
def command(tmp_path, capsys):
    """Runs the command on a scenario, and returns its status, its output and its errors."""

    def run(day, *arguments):
        (tmp_path / "day.json").write_text(json.dumps(day))
        parser = argparse.ArgumentParser()
        cli.add_arguments(parser)
        paths = [str(tmp_path / "day.json"), "--out", str(tmp_path / "plan.json")]
        return cli.run(parser.parse_args([*paths, *arguments])), *capsys.readouterr()

    return run


def violations(folder):
    plan = placements_from_dict(json.loads((folder / "plan.json").read_text()))
    return check(read_scenario(folder / "day.json"), plan).violations


@pytest.mark.parametrize("policy", ["optimize", "quota"])
def test_it_writes_a_valid_plan_and_one_json_summary(command, tmp_path, policy):
    status, output, _ = command(document([pool()], [job()]), "--json", "--policy", policy)
    assert (status, json.loads(output)["placed"], violations(tmp_path)) == (0, 1, ())
    assert {path.name for path in tmp_path.iterdir()} == {"day.json", "plan.json"}


def test_it_shows_progress_and_starts_warm(command, tmp_path):
    day = make_day("tiny", 1)
    _, cold, errors = command(day, "--json", "--iterations", "30000")
    _, warm, _ = command(day, "--json", "--iterations", "0", "--warm-start", str(tmp_path / "plan.json"))
    assert "bound" in errors
    assert json.loads(warm)["cost"] <= json.loads(cold)["cost"]


def test_malformed_scenario_gets_one_message_and_no_plan(command, tmp_path):
    status, output, errors = command(document([pool()], [job(gpus=-1)]))
    assert (status, output) == (1, "")
    assert errors == "error: jobs[0].gpus: must be at least 1, not -1\n"
    assert not (tmp_path / "plan.json").exists()


def test_ctrl_c_writes_the_best_plan_so_far(command, tmp_path, monkeypatch):
    def interrupted_solve(*arguments, solve=cli.solve, **options):
        signal.raise_signal(signal.SIGINT)
        return solve(*arguments, **options)

    monkeypatch.setattr(cli, "solve", interrupted_solve)
    status, output, _ = command(make_day("tiny", 1), "--json", "--iterations", str(10**12))
    assert (status, json.loads(output)["stopped_by"], violations(tmp_path)) == (0, "cancelled", ())
