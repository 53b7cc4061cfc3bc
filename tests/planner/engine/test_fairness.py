"""Teams' budgets and shares, and jobs that are out of patience."""

import argparse
import json
import random
from collections import Counter

import pytest

from planner.engine import (
    ScenarioError,
    SlotPlacement,
    TeamShare,
    check,
    cli,
    exact,
    parse_scenario,
    quota_plan,
    solve,
    without_fairness,
)
from tests.planner.engine import brute_force
from tests.planner.engine.samples import cloud, document, job, pool, random_document, scenario, with_teams

HALVES = [{"id": "flood", "share": 0.5}, {"id": "late", "share": 0.5}]


@pytest.fixture(autouse=True)
def without_cp_sat(monkeypatch):
    monkeypatch.setattr(exact, "MAX_JOBS", 0)


def plan(day, iterations=200, **options):
    result = solve(day, seconds=None, iterations=iterations, needs_bound=False, **options)
    assert not check(day, result.placements).violations
    return result


def roll(pools, arrivals, hours, step, teams=(), **fields):
    """Replan every `step` hours, with started jobs pinned and use fading. Returns jobs and their starts."""
    waiting, running, started = {}, [], []
    recent, own_gpus = {team["id"]: 0.0 for team in teams}, sum(each["gpus"] for each in pools)
    for now in range(0, hours, step):
        waiting |= {row["id"]: (row, now) for row in arrivals(now)}
        jobs = [row | {"waited_hours": now - since} for row, since in waiting.values()]
        jobs += [
            row | {"pinned": {"pool": at, "runs": [[0, end - now]]}} for row, at, end in running if end > now
        ]
        rows = [team | {"recent_use": recent[team["id"]]} for team in teams]
        for each in plan(scenario(pools, jobs, 16, teams=rows, **fields), 50).placements:
            if each.job in waiting and each.runs[0][0] < step:
                row, start = waiting.pop(each.job)[0], now + each.runs[0][0]
                running.append((row, each.pool, start + row["work"] // row["gpus"]))
                started.append((row, start))
        for team in recent:
            held = sum(row["gpus"] for row, _, end in running if row["team"] == team and end > now + step - 1)
            recent[team] += (held / own_gpus - recent[team]) * (1 - 0.5 ** (step / 24))
    return started


@pytest.mark.parametrize(
    ("teams", "message"),
    [
        (
            [{"id": "a", "share": 0.6}, {"id": "b", "share": 0.5}],
            r"teams\[1\].share: brings the shares to 1.1",
        ),
        ([{"id": "a"}, {"id": "a"}], r"teams\[1\].id"),
        ([{"id": "a", "recent_use": 2}], r"teams\[0\].recent_use: must be at most 1"),
        ([{"id": "a", "budgets": [{"end": 4, "amount": -1}]}], r"teams\[0\].budgets\[0\].amount"),
    ],
)
def test_faulty_team_is_refused_with_its_path(teams, message):
    with pytest.raises(ScenarioError, match=message):
        scenario([pool()], [], teams=teams)


def test_budget_binds_its_own_team_only_and_counts_started_jobs():
    started = job("started", pinned={"pool": "cloud", "runs": [[0, 2]]})
    jobs = [started, job("second"), job("third"), job("other", team="speech")]
    day = scenario([cloud()], jobs, teams=[{"id": "vision", "budgets": [{"end": 8, "amount": 32}]}])
    for placements in (plan(day).placements, quota_plan(day)):
        assert Counter(day.job_by_id[each.job].team for each in placements) == {"vision": 2, "speech": 1}
    (violation,) = check(day, [SlotPlacement(row["id"], "cloud", ((0, 2),)) for row in jobs]).violations
    assert (violation.subject, violation.team) == ("teams[0].budgets[0].amount", "vision")
    with pytest.raises(ScenarioError, match=r"teams\[0\].budgets\[0\].amount: leaves no room"):
        plan(scenario([cloud()], jobs, teams=[{"id": "vision", "budgets": [{"end": 8, "amount": 15}]}]))


@pytest.mark.parametrize("seed", range(20))
def test_bound_holds_under_team_budgets(seed):
    day = parse_scenario(with_teams(random_document(seed, 3, 6), seed, chains=False, fairness=False))
    result, scores = solve(day, seconds=None, iterations=2_000), brute_force.all_scores(day)
    assert result.score.rank == pytest.approx(brute_force.optimum(scores), abs=1e-5)
    assert result.lower_bound <= brute_force.least_cost(scores, result.score.tiers) + 1e-5


@pytest.mark.parametrize("seed", range(15))
def test_plans_keep_every_rule_and_a_warm_start_is_never_lost(seed):
    day = parse_scenario(with_teams(random_document(seed, 25, 24, 5), seed))
    first = plan(day)
    assert plan(day, 20, warm_start=first.placements, seed=1).score.rank <= first.score.rank
    assert not check(day, quota_plan(day)).violations


def test_gpus_that_come_later_do_not_make_up_for_waiting():
    day = scenario([pool(gpus=16)], [job("a", team="late")], teams=HALVES)
    assert check(day, [SlotPlacement("a", "own", ((3, 5),))]).shares["late"] == TeamShare(0.5, 40, 16, 24)


def test_team_below_its_share_lately_is_made_up_by_one_above_it():
    jobs = [
        job(f"{team}-{n}", team=team, value=value)
        for team, value in (("flood", 9), ("late", 1))
        for n in range(16)
    ]
    teams = [HALVES[0] | {"recent_use": 0.75}, HALVES[1] | {"recent_use": 0.1}]
    day = scenario([pool(gpus=32)], jobs, teams=teams)
    assert plan(day).score.shares == {
        "flood": TeamShare(0.25, 48, 48, 0),
        "late": TeamShare(0.75, 144, 144, 0),
    }
    assert check(day, plan(without_fairness(day)).placements).shares["late"].given == 0


def test_unused_share_is_lent():
    day = scenario([pool(gpus=16)], [job(f"job-{n}", team="flood") for n in range(8)], teams=HALVES)
    assert plan(day).score.own_busy == 1


@pytest.mark.parametrize(("pools", "start"), [([pool()], 2), ([pool(), cloud(price=5)], 0)])
def test_share_sends_a_deadline_to_rented_gpus_but_never_makes_it_late(pools, start):
    jobs = [job("due", team="flood", deadline=2, priority=3), job("late", team="late", own_only=True)]
    result = plan(scenario(pools, jobs, teams=[{"id": "late", "share": 1}]))
    assert (result.placements[1].runs[0][0], result.score.late_jobs) == (start, {})


def test_flooding_team_and_latecomer_each_get_their_share_over_a_week():
    def arrivals(now):
        team, count, value = {0: ("flood", 300, 9), 24: ("late", 80, 1)}.get(now, ("", 0, 0))
        return [job(f"{team}-{n}", hours=3 + n % 3, team=team, value=value) for n in range(count)]

    started, hours = roll([pool(gpus=32)], arrivals, 168, 3, HALVES), Counter()
    for row, start in started:
        hours[row["team"]] += row["work"] * (start >= 24)
    assert min(start for row, start in started if row["team"] == "late") <= 24 + 4
    assert min(hours.values()) >= 0.45 * 32 * 144


@pytest.mark.parametrize(
    ("fields", "starts"),
    [({}, False), ({"patience_hours": 24}, True), ({"patience_hours": 24, "teams": HALVES}, True)],
)
def test_gang_starts_within_two_days_under_a_stream_of_small_jobs(fields, starts):
    dice = random.Random(0)

    def arrivals(now):
        small = [
            job(f"{now}-{n}", 128, dice.randint(3, 7), team=dice.choice(["flood", "late"]), value=9)
            for n in range(6 if now else 40)
        ]
        return small + [job("gang", 1024, 6, team="late", value=0.1)] * (now == 3)

    assert any(row["id"] == "gang" for row, _ in roll([pool(gpus=1024)], arrivals, 48, 3, **fields)) == starts


def test_overdue_gang_starts_once_started_jobs_and_deadlines_leave_room():
    jobs = [
        job("gang", 16, 3, value=0, waited_hours=30),
        job("started", pinned={"pool": "own", "runs": [[0, 2]]}),
        job("tight", hours=3, deadline=3),
        job("loose", release=2, deadline=8),
        job("short", hours=1, value=9),
        job("long", hours=4, value=9),
    ]
    placements = plan(scenario([pool(gpus=16)], jobs, patience_hours=24)).placements
    starts = {each.job: each.runs[0][0] for each in placements}
    assert starts == {"gang": 3, "started": 0, "tight": 0, "loose": 6, "short": 2, "long": 6}


def test_json_summary_shows_each_teams_share(tmp_path, capsys):
    path, parser = tmp_path / "day.json", argparse.ArgumentParser()
    path.write_text(json.dumps(document([pool(gpus=16)], [job(team="late")], teams=HALVES)))
    cli.add_arguments(parser)
    cli.run(parser.parse_args([str(path), "--out", str(tmp_path / "plan.json"), "--iterations=50", "--json"]))
    shares = json.loads(capsys.readouterr().out)["shares"]
    assert shares["late"] == {"fraction": 0.5, "entitled": 16, "given": 16, "short": 0}
