import io
import json
import random
from dataclasses import replace
from datetime import datetime

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.core.management import CommandError, call_command
from django.utils import timezone

from core.imports.errors import Unreadable
from core.imports.tables import Options
from core.slots import DAY, HOUR
from planner.models import LaunchRules, PlanningRules, Replay
from planner.simulation.replay.assumptions import Assumptions, ReplayConfig
from planner.simulation.replay.baselines import BACKFILL, QUOTA, Rule
from planner.simulation.replay.live import play_live
from planner.simulation.replay.logs import Log, LoggedJob, read_log
from planner.simulation.replay.rule_simulator import RuleSimulator
from planner.simulation.replay.run import replay, simulated_fleet
from planner.simulation.replay.spot_traces import SpotTrace
from planner.simulation.replay.workload import arrivals_in
from planner.simulation.replays import play_next
from tests.files import SAVINGS

EXACT = Assumptions(estimate_error=0, teams=1)
TIMER = Rule(timer_hours=2, smallest_first=True, reservations=1)
POLICIES = {"gpuplan": None, "backfill": BACKFILL, "quota": QUOTA, "timer": TIMER}


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (path := tmp_path / "log").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_log("log", path, Options(**options))

    return read


def played(jobs, rule, trace=None, **asked):
    """Without a rule, gpuplan plays."""
    config, rules = ReplayConfig(**{"gpus": 8, "days": 1, "assumptions": EXACT, **asked}), PlanningRules()
    arrivals = arrivals_in(jobs, config, rules)
    simulated = replace(simulated_fleet(arrivals, config, rules, timezone.now(), []), spot_trace=trace)
    start = simulated.empty.now
    if rule is None:
        return start, play_live(simulated, arrivals, until=start + DAY)
    return start, RuleSimulator(simulated, arrivals).play(rule, start + DAY)


def stays(start, job):
    """Each run's pool (1 is own, 2 on demand and 3 spot), start and end, in hours."""
    return [(run.pool_id, (run.start - start) / HOUR, (run.end - start) / HOUR) for run in job.runs]


@pytest.mark.parametrize(
    ("name", "jobs", "days"),
    [
        ("microsoft_itp_cluster10.csv", 260, 32.8),
        ("helios_venus_2vc_2020-09.csv", 1867, 25.7),
        ("slurm_sacct_sonar_2024-11.txt", 16, 0.2),
        ("slurm_sacct_sonar_2025-09.txt", 65, 18.5),
        ("alibaba_openb_pods_default.csv", 6203, 149.3),
    ],
)
def test_a_public_log_gives_its_jobs_and_its_span(shared, name, jobs, days):
    log = read_log(name, shared / "traces" / "jobs" / name, Options())
    assert len(log.jobs) == pytest.approx(jobs, rel=0.02)
    assert (log.jobs[-1].submit - log.jobs[0].submit) / DAY == pytest.approx(days, abs=0.2 + days / 8)
    assert name.startswith("slurm") or not any(job.limit for job in log.jobs)


def test_sacct_counts_each_gpu_once_and_leaves_out_steps_and_pending_jobs(read):
    log = read(
        "JobID|JobName|Account|Submit|Elapsed|Timelimit|AllocTRES\n"
        '1|"a|b|ml|2026-02-03T10:00:00|1-02:00:00|2-00:00:00|cpu=8,gres/gpu:a100=4,gres/gpu=4,gres/gpumem=9G\n'
        "1.batch|batch|ml|2026-02-03T10:00:00|1-02:00:00||gres/gpu=4\n"
        "2|b|ml|2026-02-03T11:00:00|00:00:00|UNLIMITED|\n"
        "3_1|c|cv|2026-02-04T00:00:30|05:10|Partition_Limit|gres/gpu:v100=2\n"
        "4|backfilled|cv|2026-02-04T00:01:00|05:10|365-00:00:00|gres/gpu=1\n"
    )
    assert log.jobs == [
        LoggedJob(10 * HOUR, 26 * HOUR, 4, 2 * DAY, team="ml"),
        LoggedJob(DAY + 30, 310, 2, team="cv"),
        LoggedJob(DAY + 60, 310, 1, team="cv"),
    ]


@pytest.mark.parametrize("saving", SAVINGS)
def test_a_sheet_reads_the_same_however_it_was_saved(read, saving):
    rows = [
        ["submit_time", "duration (min)", "team", "gpus"],
        [datetime.fromisoformat("2026-02-13 08:00"), 90, "Übung", 8],
        [datetime.fromisoformat("2026-02-14 09:00"), 2, "b", 1],
    ]
    assert read(SAVINGS[saving](rows)).jobs == [
        LoggedJob(8 * HOUR, 5400, 8, team="Übung"),
        LoggedJob(33 * HOUR, 120, 1, team="b"),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("submit,gpus\n1,1\n", "no column for “duration”"),
        ("submit,gpus,duration\n1,many,5\n", "Row 2, column gpus"),
        ("submit,gpus,duration\n1,1,-5\n", "ends before it starts"),
        ("submit,gpus,duration\n1,0,5\n", "no job that ran on GPUs"),
    ],
)
def test_a_bad_log_is_refused_with_its_cause(read, text, cause):
    with pytest.raises(Unreadable, match=cause):
        read(text)


def test_backfill_lets_a_job_ahead_only_where_it_delays_none(db):
    sizes = [(4, 2), (8, 1), (4, 3), (4, 2)]
    start, jobs = played(
        [LoggedJob(0, hours * HOUR, gpus, kind="experiment") for gpus, hours in sizes], POLICIES["backfill"]
    )
    assert [(each.runs[0].start - start) / HOUR for each in jobs] == [0, 2, 3, 0]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (BACKFILL, [(2, 0.5, 2.5), (2, 0.5, 1.5)]),
        (Rule(timer_hours=2), [(2, 2.5, 4.5), (2, 2.5, 3.5)]),
        (Rule(timer_hours=0, starburst_factor=0.25), [(2, 4.5, 6.5), (2, 1.5, 2.5)]),
        (Rule(timer_hours=24), [(1, 5, 7), (1, 7, 8)]),
        (Rule(timer_hours=24, smallest_first=True), [(1, 6, 8), (1, 5, 6)]),
        (Rule(timer_hours=0, uses_slack=True, deadline_margin=9), [(2, 2, 4), (1, 5, 6)]),
    ],
)
def test_a_rule_rents_a_job_when_it_has_waited_its_time(db, rule, expected):
    waiting = [
        LoggedJob(0, hours * HOUR, gpus, deadline=20 * HOUR, kind="finetune")
        for gpus, hours in [(8, 2), (4, 1)]
    ]
    first = LoggedJob(0, 5 * HOUR, 8, limit=1 if rule.smallest_first else None, kind="finetune", deadline=DAY)
    start, jobs = played([first, *waiting], rule)
    assert [stay for job in jobs[1:] for stay in stays(start, job)] == expected


def test_a_rule_passes_over_gpus_that_are_too_slow_for_a_deadline(company):
    slow = company.add_pool(company.north, "A100", 128)
    due = [LoggedJob(0, 2 * HOUR, 128, kind="finetune", deadline=hours * HOUR) for hours in (4, 4, 9)]
    _, jobs = played(due, TIMER, gpus=None)
    pools = [job.runs[0].pool_id for job in jobs]
    assert (pools[0], pools[2]) == (company.pool.pk, slow.pk) and jobs[1].runs[0].tariff
    assert all(job.finish <= job.job.deadline for job in jobs)


def test_under_a_rule_a_reclaimed_job_goes_on_on_demand_from_its_checkpoint(db):
    trace = SpotTrace("trace", DAY, ((int(1.75 * HOUR), 5 * HOUR),))
    log = [LoggedJob(hour * HOUR, 3 * HOUR, 16, kind="training") for hour in (0, 2, 5)]
    start, jobs = played(log, TIMER, trace)
    assert [stays(start, job) for job in jobs] == [
        [(3, 0.5, 1.75), (2, 1.75, 4)],
        [(2, 2.5, 5.5)],
        [(3, 5.5, 8.5)],
    ]


def test_gpuplan_sits_out_a_short_spot_outage_and_goes_on_from_its_checkpoint(db):
    trace = SpotTrace("trace", DAY, ((2 * HOUR + 600, 2 * HOUR + 1200),))
    start, (job,) = played([LoggedJob(0, 6 * HOUR, 16, kind="training")], None, trace)
    first, second = job.runs
    assert (first.pool_id, first.end - start, second.pool_id) == (3, 2 * HOUR + 600, 3)
    assert first.work_lost > 0 and first.work_kept / first.work_per_second == pytest.approx(1.5 * HOUR)
    assert second.start - first.end >= 60 * LaunchRules().unavailable_minutes
    assert second.end - second.start == 4.5 * HOUR + second.resume_seconds


def test_gpuplan_meets_a_deadline_on_demand_when_spot_does_not_come_back(db):
    trace = SpotTrace("trace", DAY, ((2 * HOUR, DAY),))
    start, (job,) = played([LoggedJob(0, 6 * HOUR, 16, kind="batch", deadline=12 * HOUR)], None, trace)
    assert job.runs[-1].pool_id == 2 and job.finish <= start + 12 * HOUR


@pytest.mark.parametrize("policy", POLICIES)
def test_no_policy_runs_on_spot_in_an_outage(db, policy):
    rng, outage = random.Random(1), (5000, 9000)
    log = [LoggedJob(1200 * index, rng.uniform(600, 3 * HOUR), 8, kind="training") for index in range(20)]
    assumed = Assumptions(preemptible=True, wait_price=50)
    start, jobs = played(log, POLICIES[policy], SpotTrace("trace", 3 * HOUR, (outage,)), assumptions=assumed)
    spot = [run for each in jobs for run in each.runs if run.pool_id == 3]
    assert any(run.work_lost for run in spot)
    for run in spot:
        since = (run.start - start - outage[1]) % (3 * HOUR)
        assert since + run.end - run.start <= 3 * HOUR - (outage[1] - outage[0])
    for each in filter(lambda each: each.finish, jobs):
        worked = sum(
            run.work_per_second * max(0, run.end - run.start - run.resume_seconds) for run in each.runs
        )
        assert worked - sum(run.work_lost for run in each.runs) == pytest.approx(each.true_work, abs=0.02)


@pytest.mark.parametrize("policy", POLICIES)
def test_short_jobs_do_not_inflate_demand(db, policy):
    """Each holding a slot, they would need six times the fleet."""
    _, jobs = played(
        [LoggedJob(150 * index, 100, 8, kind="finetune") for index in range(500)], POLICIES[policy]
    )
    assert not any(run.tariff for each in jobs for run in each.runs)
    assert all(each.runs[-1].completes for each in jobs)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("seed", range(2))
def test_no_policy_overbooks_or_starts_early_or_gains_or_loses_work(db, policy, seed):
    rng = random.Random(seed)
    log = sorted(
        (
            LoggedJob(rng.uniform(0, DAY), rng.lognormvariate(7.5, 1.7), rng.choice([1, 4, 4, 16]))
            for _ in range(120)
        ),
        key=lambda job: job.submit,
    )
    _, jobs = played(log, POLICIES[policy], gpus=24, assumptions=Assumptions(seed=seed, estimate_error=60))
    own = [run for each in jobs for run in each.runs if run.tariff is None]
    assert (
        max(sum(other.num_gpus for other in own if other.start <= run.start < other.end) for run in own) == 24
    )
    for each in (each for each in jobs if each.runs):
        assert each.runs[0].start >= each.job.release + 1800 * bool(each.runs[0].tariff)
        worked = sum(
            run.work_per_second * max(0, run.end - run.start - run.resume_seconds) for run in each.runs
        )
        assert (
            worked == pytest.approx(each.true_work, abs=0.01)
            if each.runs[-1].completes
            else worked < each.true_work
        )


def test_the_figures_of_a_day_that_can_be_worked_out_by_hand(db):
    jobs = [
        LoggedJob(0, 30 * HOUR, 8, kind="experiment"),
        LoggedJob(HOUR, 2 * HOUR, 4, kind="finetune", deadline=3 * HOUR),
        LoggedJob(22 * HOUR, 5 * HOUR, 2, kind="experiment"),
    ]
    answer = replay(
        Log(jobs, []), ReplayConfig(gpus=8, days=1, buy=4, commit=4, assumptions=EXACT), timezone.now()
    )
    for figures in answer["policies"].values():
        assert [figures[key] for key in ("rent", "undone_value", "cost", "missed", "own_busy")] == [
            24,
            8,
            32,
            1,
            1,
        ]
        # gpuplan gathers events for a few seconds before it plans a rent.
        assert figures["mean_wait_hours"] == pytest.approx((0.5 + 2) / 3, abs=10 / HOUR)
        # Of the two jobs without a deadline, the one with 10 of the 250 GPU hours waits.
        assert (figures["mean_priced_wait_hours"], figures["work_weighted_wait_hours"]) == (1, 0.08)
        # The last job waits 2 h, each at 1.00 and a 24th of the value of its 20 A100 hours.
        assert (figures["waiting_cost"], figures["total_cost"]) == (3.67, 35.67)
    assert [(each["cost"], each["fixed_cost"]) for each in answer["fleets"].values()] == [
        (0, 105.6),
        (8, 172.8),
    ]
    # The 8 GPUs that are there cost 1.10 an hour in every row.
    rows = (answer["policies"]["optimize"], answer["fleets"]["buy"])
    assert [(each["owning_cost"], each["full_cost"]) for each in rows] == [(211.2, 246.87), (211.2, 316.8)]
    assert answer["verdict"][3] == (
        "Buying 4 H100 for €1.10 a GPU hour costs €317 in all, €69.93 (28.3%) more than going on renting. "
        "It misses 0 deadlines against 1."
    )


def test_the_command_plays_against_the_real_fleet_and_repeats_exactly(company, tmp_path):
    (path := tmp_path / "log.csv").write_text(
        "submit,gpus,hours\n" + "".join(f"{1000 * index},64,1.5\n" for index in range(20))
    )
    answers = []
    for _ in range(2):
        call_command("replay", path, "--days=1", "--json", stdout=(out := io.StringIO()))
        answers.append(json.loads(out.getvalue()))
    assert (answers[0]["own_gpus"], answers[0]) == (128, answers[1])
    for option, cause in (
        ("--days=0", "--days"),
        ("--from-day=9", "The log has days 0 to 0"),
        ("--batch=90", "more than 100"),
    ):
        with pytest.raises(CommandError, match=cause):
            call_command("replay", path, option)


def test_the_page_replays_in_a_worker_and_again_with_other_assumptions(company):
    browser = company.browser(company.planner)
    log = SimpleUploadedFile("<b>.csv", b"submit,gpus,duration\n0,16,7200\n")
    page = browser.post("/replays/", {"log": log, "gpus": 8, "days": 1, "buy": 8}).url
    assert "<progress" in browser.get(page).text
    browser.post(page, {"from_day": 3})
    while play_next(timezone.now):
        pass
    assert "Buy, commit or keep renting" in browser.get(page).text
    assert "No job was submitted in those days" in browser.get(Replay.objects.first().get_absolute_url()).text


def test_a_replay_takes_the_installations_rules_unless_it_is_given_others(company):
    company.rules(wait_price=5, wait_value_percent=0, overrun_percent=20)
    log = Log([LoggedJob(0, 2 * HOUR, 8, kind="experiment")] * 2, [])
    answers = [
        replay(log, ReplayConfig(gpus=8, days=1, assumptions=replace(EXACT, **given)), timezone.now())
        for given in ({}, {"wait_price": 0.5})
    ]
    assert [answer["policies"]["backfill"]["waiting_cost"] for answer in answers] == [10, 1]
    assert answers[0]["question"]["assumptions"]["overrun_percent"] == 20
    assert PlanningRules.load().wait_price == 5


def test_a_spot_trace_is_sent_with_the_log_and_kept_for_the_next_replay(company):
    def post(address, trace=None, **fields):
        files = {"spot_trace": SimpleUploadedFile("zone.json", trace)} if trace else {}
        return browser.post(
            address, {"gpus": 8, "days": 1, "training": 100, "finetune": 0, "batch": 0} | files | fields
        )

    browser, trace = company.browser(company.planner), b'{"metadata": {"gap_seconds": 600}, "data": [1]}'
    logs = [SimpleUploadedFile("log.csv", b"submit,gpus,duration\n0,16,3600\n") for _ in range(2)]
    assert "must be at most 1, not 2" in post("/replays/", trace.replace(b"[1]", b"[2]"), log=logs[0]).text
    page = post("/replays/", trace, log=logs[1]).url
    post(page, same_trace="on")
    post(page)
    while play_next(timezone.now):
        pass
    rents = [each.answer["policies"]["tuned"]["rent"] for each in Replay.objects.order_by("pk")]
    assert rents == [16 * 3, 16 * 3, 22.08]
    assert "Use zone.json again" in browser.get(page).text


def test_a_spreadsheets_day_numbers_are_not_taken_for_seconds(read):
    log = read("submit,duration,gpus\n46066.25,60,0.5\n46067.5,60,1\n")
    assert log.jobs == [LoggedJob(6 * HOUR, 60, 1), LoggedJob(36 * HOUR, 60, 1)]
