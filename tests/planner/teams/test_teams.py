"""Guarantees, budgets and limits of teams, through live planning."""

from collections import Counter
from datetime import timedelta
from decimal import Decimal

import pytest
from django.core.exceptions import ValidationError
from django.utils import timezone

from core.services import audit
from core.slots import instant
from fleet.models import Quote
from planner.models import Run, TopUp
from planner.teams.fairness import measure_fairness
from tests.company import ZONE, fresh, local

JOB = {"name": "j", "team": "language", "kind": "batch", "gpus": 8, "hours": 1, "urgent": True}


def give(team, **terms):
    vars(team).update(terms)
    audit.save(team, by=None)


def wait(company, hours):
    company.go_to(f"{timezone.localtime(timezone=ZONE) + timedelta(hours=hours):%Y-%m-%d %H:%M}")


def test_a_flooding_team_and_a_latecomer_each_get_their_share_over_a_week(company):
    company.stop_renting()
    for team in (company.language, company.vision):
        give(team, guaranteed_percent=50)
    company.rules(patience_hours=None, aging_percent=0)
    company.submit("experiment", 32, 6, count=300, value=3)
    for step in range(42):
        if step == 6:
            came = timezone.now()
            company.submit("experiment", 32, 6, count=70, team=company.vision)
        company.plan()
        wait(company, 4)
    hours = Counter()
    for run in Run.objects.filter(starts_at__lt=timezone.now(), ends_at__gt=came).select_related("job"):
        hours[run.job.team_id] += (
            min(run.ends_at, timezone.now()) - max(run.starts_at, came)
        ).total_seconds()
    assert hours.total() > 0.95 * 4 * 6 * 86400
    assert 0.47 < hours[company.vision.pk] / hours.total() < 0.6
    assert Run.objects.filter(job__team=company.vision).earliest("starts_at").starts_at <= came + timedelta(
        hours=6.5
    )

    rows = company.api(company.lead).get("/api/v1/standings/").json()["results"]
    assert [(row["team"], round(row["entitled"]), row["waiting_jobs"] > 100) for row in rows] == [
        ("language", 64 * 168, True)
    ]
    assert rows[0]["borrowed"] == pytest.approx(max(0, rows[0]["used"] - 64 * 168))


def test_an_unused_share_is_lent_and_the_plan_says_what_fairness_costs(company):
    company.stop_renting()
    give(company.vision, guaranteed_percent=50)
    sweep = company.submit("experiment", 64, 6, count=20, value=3)
    assert sum(each.start == instant(local("09:15")) for each in company.plan().placements.values()) == 2
    company.submit("experiment", 64, 6, count=10, team=company.vision)
    company.plan()
    measure_fairness(timezone.now(), iterations=300)
    assert (
        Decimal(company.api(company.planner).get("/api/v1/fairness-costs/").json()["results"][0]["amount"])
        > 1000
    )
    assert [
        "Fairness costs" in company.browser(user).get("/").text for user in (company.planner, company.lead)
    ] == [True, False]
    assert "under their fair share" in company.why(sweep.members.last()).text


def test_a_gang_of_1024_starts_within_two_days_under_a_stream_of_small_jobs(company):
    company.stop_renting()
    company.pool.delete()
    company.add_pool(company.north, "H100", 1024)
    gang, submitted = None, timezone.now()
    for step in range(8):
        for hours in (5, 7):
            company.submit("experiment", 128, hours, count=5, value=4, team=company.vision)
        company.plan()
        wait(company, 1 if step == 0 else 6)
        gang = gang or company.submit("experiment", 1024, 4)
        if fresh(gang).runs.exists():
            break
    company.plan()
    assert submitted + timedelta(hours=20) < fresh(gang).planned_start < submitted + timedelta(hours=48)


def test_a_waiting_experiment_gains_value_each_day(company):
    company.submit("training", 128, 100)
    company.stop_renting()
    company.plan()
    company.go_to("09:20")
    job = company.submit("experiment", 8, 1)
    company.go_to("2026-03-05 10:00")
    (row,) = (row for row in company.plan().scenario["jobs"] if row["id"] == str(job.pk))
    # After two days each of its 16 A100 hours is worth 1.50, and an hour's wait costs a 24th of that.
    assert row["wait_price"] == 1 + 16 * 1.5 / 24


def test_guarantees_cannot_pass_the_whole(company):
    give(company.language, guaranteed_percent=70)
    with pytest.raises(ValidationError, match="leave 30 %"):
        give(company.vision, guaranteed_percent=31)


def test_no_plan_passes_a_budget_until_it_is_topped_up(company):
    company.pool.delete()
    give(company.language, monthly_rent_budget=Decimal(1000))
    company.submit()
    company.plan()
    company.go_to("2026-03-05 09:05")
    jobs = [company.submit(deadline="2026-03-05 20:00") for _ in range(3)]
    other = company.submit(deadline="2026-03-05 20:00", team=company.vision)
    placements = company.plan().placements
    (lucky,) = (job for job in jobs if job.pk in placements)
    assert other.pk in placements and not any("rent budget" in title for title in company.news())
    assert "budget" in company.why(next(job for job in jobs if job != lucky)).text

    body = {"team": "language", "amount": "200", "reason": "A launch"}
    assert company.api(company.lead).post("/api/v1/top-ups/", body | {"team": "vision"}).status_code == 400
    pk = company.api(company.lead).post("/api/v1/top-ups/", body).json()["id"]
    for user, status in ((company.planner, 403), (company.admin, 200), (company.admin, 409)):
        assert company.api(user).post(f"/api/v1/top-ups/{pk}/approve/").status_code == status
    assert sum(job.pk in company.plan().placements for job in jobs) == 2
    company.submit(gpus=8, deadline="2026-03-05 20:00")
    company.plan()
    assert [title for title in company.news() if "rent budget" in title] == [
        "Language has spent or planned 96% of this month's rent budget"
    ]


def test_a_budget_counts_rounding_and_rent_past_the_horizon(company):
    company.pool.delete()
    give(company.language, monthly_rent_budget=Decimal(3000))
    Quote.objects.update(billing_step_seconds=3600)
    company.submit("training", 8, 100, count=2, value=50)
    company.submit(gpus=64, hours=0.25, count=20)
    assert 2500 < sum(each.cost for each in company.plan().placements.values()) <= 3000


def test_a_new_month_has_a_new_budget(company):
    company.pool.delete()
    give(company.language, monthly_rent_budget=Decimal(400))
    company.go_to("2026-03-31 09:05")
    jobs = [company.submit(deadline="2026-04-01 20:00") for _ in range(2)]
    placements = company.plan().placements
    assert all(placements[job.pk].completes for job in jobs)
    assert max(each.start for each in placements.values()) >= instant(local("2026-03-31 23:45"))


def test_a_lead_asks_for_a_top_up_on_the_teams_page(company):
    give(company.language, monthly_rent_budget=Decimal(10))
    browser, path = company.browser(company.lead), f"/teams/{company.language.pk}/"
    assert browser.post(path, {"amount": "50", "reason": "<b>more</b>"}).status_code == 302
    assert "&lt;b&gt;more" in company.browser(company.admin).get("/teams/").text
    company.browser(company.admin).post(f"/teams/top-ups/{TopUp.objects.get().pk}/decide/", {"approve": ""})
    assert "€60" in browser.get(path).text and browser.get(f"/teams/{company.vision.pk}/").status_code == 404


def test_a_team_may_mark_only_so_much_as_urgent_or_important(company):
    give(company.language, priority_hours=20)
    api = company.api(company.lead)
    first, _, refused = (api.post("/api/v1/jobs/", JOB) for _ in range(3))
    assert "may mark 20 A100 hours a week" in refused.text
    plain = api.post("/api/v1/jobs/", JOB | {"urgent": False, "deadline": "2026-03-04T10:00"}).json()["id"]
    assert api.patch(f"/api/v1/jobs/{plain}/", {"important": True}).status_code == 400
    assert api.patch(f"/api/v1/jobs/{first.json()['id']}/", {"name": "renamed"}).status_code == 200
    api.post(f"/api/v1/jobs/{first.json()['id']}/cancel/")
    for more in ({"count": 2}, {"cron": "@daily", "hours": 0.5}):
        assert api.post("/api/v1/jobs/", JOB | more).status_code == 400
    assert api.patch(f"/api/v1/jobs/{plain}/", {"important": True}).status_code == 200
    assert company.api(company.planner).post("/api/v1/jobs/", JOB).status_code == 201


def test_the_limit_is_not_got_round_by_recurring_or_unmarking(company):
    give(company.language, priority_hours=10)
    api, once = company.api(company.lead), {"cron": "30 9 * * *", "repeats_until": "2026-03-03T10:00"}
    assert (
        api.post("/api/v1/jobs/", JOB | {"cron": "@hourly", "not_before": "2026-04-01T00:00"}).status_code
        == 400
    )
    assert api.post("/api/v1/jobs/", JOB | once).status_code == 201
    small = api.post("/api/v1/jobs/", JOB | {"gpus": 1, "deadline": "2026-03-04T10:00"}).json()["id"]
    company.plan()
    company.go_to("09:20")
    assert "has started as such" in api.patch(f"/api/v1/jobs/{small}/", {"urgent": False}).text
    company.go_to("12:00")
    assert api.post("/api/v1/jobs/", JOB).status_code == 400


def test_a_job_that_rounding_puts_past_the_budget_gets_own_gpus_later(company):
    give(company.language, monthly_rent_budget=Decimal(80))
    Quote.objects.update(billing_step_seconds=3600)
    company.submit("training", 128, 3)
    company.plan()
    company.go_to("09:20")
    job = company.submit(gpus=64, hours=0.25, deadline="10:30")
    assert company.plan().placements[job.pk].start == instant(local("12:15"))
