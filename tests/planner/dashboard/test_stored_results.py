"""The worker stores what pages show. Pages filter it, and are right too when the worker lags or is down."""

from datetime import timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from core.services import audit
from planner.dashboard.refresh import refresh_if_due
from planner.jobs import explanations
from planner.jobs.services import job_cancel
from planner.models import Plan, PlanningRules, StoredResult
from planner.plans import snapshots
from planner.plans.replanning import replan_if_due
from planner.runs.services import runs_review
from tests.company import ITERATIONS, fresh, local, runs

PAGES = (
    *("/", "/?team=vision", "/?kind=experiment", "/?site=cloud", "/plan.csv", "/fleet/", "/upcoming/"),
    *("/do-next/?hours=24", "/api/v1/do-next/", "/api/v1/days/2026-03-03/"),
)


@pytest.fixture
def jobs(company):
    """One runs, another team's is rented, and one waits."""
    running = company.submit("training", 128, 400, name="long")
    company.plan()
    company.go_to("10:00")
    rented = company.submit(gpus=256, important=True, team=company.vision, name="top-secret")
    waiting = company.submit("experiment", 64, 5, name="patient")
    company.plan()
    return {"running": running, "rented": rented, "waiting": waiting}


@pytest.fixture
def snapshots_loaded(monkeypatch):
    loaded, load = [], snapshots.load_snapshot

    def counting(now, **scope):
        loaded.append(now)
        return load(now, **scope)

    monkeypatch.setattr(snapshots, "load_snapshot", counting)
    return loaded


def content(browser, path):
    answer = browser.get(path)
    assert answer.status_code == 200, path
    lines = answer.text.splitlines()
    return [line for line in lines if "csrf" not in line.lower() and "data-plan" not in line]


def as_of():
    return StoredResult.objects.get(name="explanations").as_of


def test_pages_load_no_snapshot_and_write_nothing_even_just_after_a_change(company, jobs, snapshots_loaded):
    browser, new = company.browser(company.planner), company.submit()
    snapshots_loaded.clear()
    with CaptureQueriesContext(connection) as queries:
        for path in (*PAGES, *(f"/jobs/{job.pk}/" for job in (new, *jobs.values()))):
            content(browser, path)
    assert not snapshots_loaded
    assert not [each for each in queries if each["sql"].startswith(("INSERT", "UPDATE", "DELETE"))]


@pytest.mark.parametrize("role", ["planner", "lead"])
def test_pages_are_the_same_with_nothing_stored(company, jobs, role):
    browser = company.browser(getattr(company, role))
    paths = (*PAGES, f"/jobs/{jobs['waiting'].pk}/", f"/jobs/{jobs['running'].pk}/")
    stored = [content(browser, path) for path in paths]
    StoredResult.objects.all().delete()
    assert [content(browser, path) for path in paths] == stored


def test_an_idle_worker_stores_tomorrow_and_the_week_until_the_next_change(company, jobs, snapshots_loaded):
    browser, paths = company.browser(company.planner), ("/?week=1", "/?day=2026-03-04")
    computed = [content(browser, path) for path in paths]
    for _ in paths:
        refresh_if_due(now=timezone.now())
    snapshots_loaded.clear()
    assert [content(browser, path) for path in paths] == computed
    assert not snapshots_loaded
    job_cancel(jobs["rented"], by=None, now=timezone.now())
    assert browser.get("/?week=1").context["ours"].spend == 0


def test_a_stored_draft_is_kept_apart_from_the_current_plan(company, jobs, snapshots_loaded):
    PlanningRules.objects.update(review_first=True)
    company.submit(gpus=256, important=True, name="only-drafted")
    company.plan()
    refresh_if_due(now=timezone.now())
    browser = company.browser(company.planner)
    snapshots_loaded.clear()
    drawn = ["only-drafted" in browser.get(f"/plan.csv?{query}").text for query in ("", "draft=1")]
    assert (drawn, snapshots_loaded) == ([False, True], [])


def test_each_user_sees_only_their_own_part(company, jobs):
    planner, lead = company.browser(company.planner), company.browser(company.lead)
    for path in ("/", "/fleet/", "/plan.csv", "/do-next/?hours=24"):
        assert ["top-secret" in browser.get(path).text for browser in (planner, lead)] == [True, False]
    assert [browser.get("/").context["ours"].spend > 0 for browser in (planner, lead)] == [True, False]
    company.lead.teams.add(company.vision)
    assert "top-secret" in lead.get("/").text


def test_a_job_that_has_changed_is_never_shown_with_its_old_reason(company, jobs):
    browser, new = company.browser(company.planner), company.submit(gpus=256, important=True)

    def why(job):
        return browser.get(f"/jobs/{job.pk}/").context["why"]

    job_cancel(jobs["waiting"], by=None, now=timezone.now())
    assert (why(jobs["waiting"]).text, why(new).code) == ("It is cancelled.", "pending")
    company.refresh()
    company.clock.shift(timedelta(seconds=5))
    replan_if_due(timezone.now, iterations=ITERATIONS)
    assert (why(new).code, "because" in why(new).text) == ("rented", False)
    company.refresh()
    assert (why(new).code, "because" in why(new).text) == ("rented", True)


def test_a_worker_that_is_short_of_time_explains_only_the_jobs_that_have_changed(company, jobs, monkeypatch):
    monkeypatch.setattr(explanations, "RENEWAL_SECONDS", 0)
    earlier, new = timezone.now(), company.submit(gpus=256, important=True)
    company.plan()
    unchanged, changed = explanations.explain_jobs([fresh(jobs["running"]), fresh(new)], timezone.now())
    assert (unchanged.as_of, changed.as_of, "because" in changed.text) == (earlier, timezone.now(), True)


def test_a_page_names_the_plan_and_the_time_of_what_it_shows(company, jobs):
    browser, shown = company.browser(company.planner), Plan.objects.current()
    company.submit()
    company.clock.shift(timedelta(seconds=30))
    replan_if_due(timezone.now, iterations=ITERATIONS)
    before = browser.get("/")
    assert (before.context["plan"], "As of today 10:00:05" in before.text) == (shown, True)
    version = before.context["planning"].version
    refresh_if_due(now=timezone.now())
    after = browser.get("/")
    assert (after.context["plan"].pk > shown.pk, "As of today 10:00:35" in after.text) == (True, True)
    assert after.context["planning"].version != version  # So open pages reload.


def test_an_answered_step_leaves_the_list_at_once(company, jobs):
    api = company.api(company.planner)
    step = next(each for each in api.get("/api/v1/do-next/").json()["results"] if each["action"] == "rent")
    assert api.post(f"/api/v1/do-next/{step['key']}/done/").json() == step
    assert step not in api.get("/api/v1/do-next/").json()["results"]
    assert api.post(f"/api/v1/do-next/{step['key']}/done/").status_code == 409


def test_what_a_stopped_worker_left_is_not_shown_for_long(company, jobs):
    job_cancel(jobs["rented"], by=None, now=timezone.now())
    company.clock.shift(timedelta(minutes=6))
    context = company.browser(company.planner).get("/").context
    assert (context["as_of"], context["ours"].spend) == (timezone.now(), 0)


def test_the_worker_refreshes_after_a_change_and_each_minute_but_not_after_a_sign_in(company, jobs):
    def refreshes_after(seconds):
        company.clock.shift(timedelta(seconds=seconds))
        refresh_if_due(now=timezone.now())
        return as_of() == timezone.now()

    audit.log_access("sign-in failed", None, by=None)
    assert not refreshes_after(2)
    company.north.name = "Renamed"
    audit.save(company.north, by=None)
    assert [refreshes_after(seconds) for seconds in (2, 2, 60)] == [True, False, True]


def test_the_worker_rests_for_as_long_as_it_worked(company, jobs):
    began = as_of()
    StoredResult.objects.update(stored_at=began + timedelta(seconds=10))
    company.submit()
    refresh_if_due(now=began + timedelta(seconds=19))
    assert as_of() == began
    refresh_if_due(now=began + timedelta(seconds=21))
    assert as_of() > began


def test_a_finished_day_stays_stored_until_one_of_its_runs_is_corrected(company, jobs, snapshots_loaded):
    def rent_and_whether_computed():
        snapshots_loaded.clear()
        rent = company.browser(company.planner).get("/?day=2026-03-03").context["ours"].rent_on_demand
        return rent, bool(snapshots_loaded)

    company.go_to("2026-03-04 09:00")
    company.go_to("2026-03-04 12:00")
    assert rent_and_whether_computed() == (1536, False)
    assert StoredResult.objects.filter(as_of__lt=local("2026-03-04 00:00")).count() == 0
    runs_review([runs(jobs["rented"])[0].pk], confirm=False, by=None, now=timezone.now())
    assert rent_and_whether_computed() == (0, True)
    company.refresh()
    assert rent_and_whether_computed() == (0, False)


def test_a_finished_days_run_that_moves_to_another_team_is_hidden_at_once(company, jobs):
    company.go_to("2026-03-04 09:00")
    lead = company.browser(company.lead)
    assert ",long," in lead.get("/plan.csv?day=2026-03-03").text
    jobs["running"].runs.update(team=company.vision)  # As the first mapping of a scheduler's account does.
    assert ",long," not in lead.get("/plan.csv?day=2026-03-03").text


def test_suggestions_are_computed_when_asked_for(company):
    company.submit(gpus=128, hours=6, deadline="15:15")
    job = company.submit(gpus=256, deadline="14:00")
    company.plan()
    browser = company.browser(company.lead)
    assert "?suggest=1" in browser.get(f"/jobs/{job.pk}/").text
    helps = browser.get(f"/jobs/{job.pk}/?suggest=1").context["why"].helps
    assert "checkpoints" in [each.code for each in helps]
