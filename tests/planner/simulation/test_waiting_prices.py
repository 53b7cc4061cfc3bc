from decimal import Decimal

import pytest
from django.utils import timezone

from core.slots import DAY, HOUR
from planner.jobs.services import job_cancel
from planner.models import PlanningRules, Replay
from planner.simulation.replay import waiting_prices
from planner.simulation.replay.recent_jobs import recent_jobs
from planner.simulation.replays import play_next

PAGE, ASK = "/settings/rules/waiting/", "/settings/rules/waiting/replay/"


def arrivals_by_name():
    simulated, arrivals = recent_jobs(timezone.now(), PlanningRules.load())
    return simulated, {each.name: each for each in arrivals}


def test_recent_jobs_have_their_true_run_times_and_their_own_estimates(company):
    early = company.submit("training", hours=4, name="early", min_memory_gb=40)
    company.submit("training", hours=30, name="running")
    company.submit("training", name="far off", not_before="2026-03-09 12:00")
    company.plan()
    company.go_to("13:00")
    company.report(early, "finished")
    job_cancel(company.submit(name="cancelled"), by=company.planner, now=timezone.now())
    _, arrivals = arrivals_by_name()
    ran = (timezone.now() - early.runs.get().starts_at).total_seconds()
    # Times are on A100 GPUs, which are half as fast.
    assert {name: (each.seconds, each.estimate) for name, each in arrivals.items()} == {
        "early": (2 * ran, 8 * HOUR),
        "running": (60 * HOUR, 60 * HOUR),
    }
    assert ran < 4 * HOUR and arrivals["early"].needs["min_memory_gb"] == 40


def test_a_job_that_began_before_the_seven_days_arrives_with_its_rest(company):
    job = company.submit("training", hours=240)
    company.plan()
    company.go_to("2026-03-11 12:00")
    done = (timezone.now() - job.runs.get().starts_at).total_seconds() - 7 * DAY
    (arrival,) = arrivals_by_name()[1].values()
    assert (arrival.submit, arrival.seconds) == (0, pytest.approx(2 * (240 * HOUR - done), abs=1))


def test_online_inference_is_no_job_and_takes_its_gpus_off_the_fleet(company):
    company.submit("inference", 48, None)
    company.plan()
    company.go_to("2026-03-04 00:15")
    company.plan()
    simulated, arrivals = arrivals_by_name()
    assert not arrivals and simulated.own_gpus == pytest.approx(128 - 48, abs=2)


@pytest.mark.parametrize(
    ("current", "prices"),
    [((2, 50), [0.2, 0.6, 2, 6, 20]), ((0, 0), [0, 0.1, 0.3, 1, 3, 10]), ((0, 10_000), [0, 0, 0])],
)
def test_the_levels_lie_around_the_current_prices_and_can_all_be_set(current, prices):
    rules = PlanningRules(wait_price=Decimal(current[0]), wait_value_percent=current[1])
    levels = waiting_prices.levels_around(rules)
    assert current in levels and [float(price) for price, _ in levels] == prices
    assert max(percent for _, percent in levels) <= 10_000


def test_a_planner_sees_that_higher_prices_buy_shorter_waits_with_more_rent(company):
    for number in range(4):
        company.submit("training", gpus=128, hours=3, name=f"job {number}")
    browser = company.browser(company.planner)
    assert PAGE in browser.get("/settings/rules/").text
    assert "Not replayed yet" in browser.get(PAGE).text
    for _ in range(2):
        browser.post(ASK)
    assert "<progress" in browser.get(PAGE).text
    assert play_next(timezone.now) and not play_next(timezone.now)
    (listed,) = company.api(company.planner).get("/api/v1/waiting-prices/").json()["results"]
    low, *_, high = listed["answer"]["levels"]
    assert (low["finished"], high["finished"]) == (4, 4)
    assert low["rent"] < high["rent"] and low["mean_priced_wait_hours"] > high["mean_priced_wait_hours"]
    assert "3, current" in browser.get(PAGE).text
    assert company.api(company.planner).get("/api/v1/replays/").json()["results"] == []
    company.rules(wait_price=7)
    assert "The prices have changed since" in browser.get(PAGE).text


def test_the_page_says_when_there_are_no_jobs_or_the_replay_fails_and_can_stop_it(company, monkeypatch):
    def ask_and_play():
        assert company.api(company.planner).post("/api/v1/waiting-prices/").status_code == 201
        play_next(timezone.now)
        return browser.get(PAGE).text

    browser = company.browser(company.planner)
    assert "No jobs to replay" in ask_and_play()
    company.submit()
    monkeypatch.setattr(waiting_prices, "MAX_JOBS", 0)
    assert "could not be replayed: The last 7 days have 1 jobs" in ask_and_play()
    browser.post(ASK)
    browser.post(f"/replays/{Replay.objects.get().pk}/delete/")
    assert "Not replayed yet" in browser.get(PAGE).text
