"""Recurring and dependent jobs."""

from itertools import islice, pairwise
from zoneinfo import ZoneInfo

import pytest
from django.core.exceptions import ValidationError
from django.utils import timezone

from core.slots import instant
from planner.jobs.services import job_cancel, job_save
from planner.models import Job
from planner.scheduling.recurrence import occurrences, rule_fault
from tests.company import ZONE, fresh, local, runs

JOB = {"name": "j", "team": "language", "kind": "batch", "gpus": 8, "hours": 1}


def real(job):
    return [run for run in runs(job) if run.ends_at > run.starts_at]


def link(company, job, *earlier):
    return job_save(fresh(job), by=company.planner, related={"after": earlier})


def chain(company, deadline="15:00", **fields):
    """Three jobs of an hour and a half. Only the last has a deadline."""
    jobs = [company.submit("training", 64, 1.5, name=name, value=0, **fields) for name in ("first", "second")]
    jobs.append(company.submit("batch", 64, 1.5, name="last", deadline=deadline))
    for earlier, later in pairwise(jobs):
        link(company, later, earlier)
    return jobs


@pytest.mark.parametrize(
    ("eve", "times"),
    [
        ("2026-03-27 12:00", ["03-28 02:30+0100", "03-29 03:00+0200", "03-30 02:30+0200"]),
        ("2026-10-23 12:00", ["10-24 02:30+0200", "10-25 02:30+0200", "10-26 02:30+0100"]),
    ],
)
def test_a_job_at_half_past_two_runs_exactly_once_when_clocks_change(company, eve, times):
    company.go_to(eve)
    series = company.submit("batch", 8, 0.5, deadline=None, cron="30 2 * * *", due_hours=1)
    for day in times:
        for hour in ("00:05", "02:45", "03:20", "12:00"):
            company.plan()
            company.go_to(f"2026-{day[:5]} {hour}")
    done = series.members.filter(state="completed").order_by("not_before")
    assert [f"{run.starts_at.astimezone(ZONE):%m-%d %H:%M%z}" for job in done for run in real(job)] == times
    assert fresh(series).state == "waiting" and series.members.filter(state="waiting").count() == 1


def test_a_rule_is_in_its_own_zone_and_names_no_time_twice():
    times = list(
        islice(
            occurrences("*/30 * * * *", ZoneInfo("America/New_York"), instant(local("2026-03-08 06:40"))), 5
        )
    )
    assert [later - one for one, later in pairwise(times)] == [1800] * 4
    second_half_past_two = instant(local("2026-10-25 02:30")) + 3600
    assert next(occurrences("30 2 * * *", ZONE, second_half_past_two - 60)) == instant(
        local("2026-10-26 02:30")
    )


@pytest.mark.parametrize(
    "rule", ["nightly", "* * * * *", "0 0 30 2 *", "61 0 * * *", "0 0 * * * *", "r 2 * * *", "@reboot"]
)
def test_a_bad_rule_is_refused(rule):
    assert rule_fault(rule) and not rule_fault("@weekly")


def test_a_recurring_job_is_skipped_edited_and_ended(company):
    api = company.api(company.lead)
    body = JOB | {"cron": "0 12 * * *", "time_zone": "UTC", "deadline": "2026-03-03T15:00:00Z"}
    series = Job.objects.get(pk=api.post("/api/v1/jobs/", body).json()["id"])
    today, tomorrow = series.members.order_by("not_before")
    assert (series.due_hours, today.not_before, tomorrow.deadline) == (
        3,
        local("13:00"),
        local("2026-03-04 16:00"),
    )
    job_cancel(today, by=company.lead, now=timezone.now())
    assert set(company.plan().placements) == {tomorrow.pk} and fresh(series).is_open
    assert api.patch(f"/api/v1/jobs/{series.pk}/", {"cron": "0 6 * * 1"}).status_code == 200
    assert [job.not_before for job in series.members.filter(state="waiting")] == [local("2026-03-09 07:00")]
    assert "Next occurrences" in company.browser(company.lead).get(series.get_absolute_url()).text
    job_cancel(series, by=company.lead, now=timezone.now())
    company.go_to("2026-03-16 00:05")
    assert not Job.objects.filter(closed_at=None)


def test_each_night_follows_that_night_of_the_job_before_it(company):
    nightly = {"gpus": 8, "hours": 1, "deadline": None, "due_hours": 4}
    train, test = (company.submit(name=name, cron="0 22 * * *", **nightly) for name in ("train", "test"))
    link(company, test, train)
    company.go_to("2026-03-04 00:05")
    assert [[each.name for each in job.after.all()] for job in test.members.order_by("not_before")] == [
        [f"train 2026-03-0{day} 22:00"] for day in (3, 4, 5)
    ]


def test_the_last_deadline_pulls_a_chain_forward_even_onto_rented_gpus(company, check_plan):
    company.submit("training", 128, 12)
    company.plan()
    company.go_to("09:20")
    jobs = chain(company)
    plan = company.plan()
    check_plan(plan.scenario, plan.answer["plan"])
    booked = [plan.placements[job.pk] for job in jobs]
    assert all(one.finish <= later.start for one, later in pairwise(booked)) and booked[0].cost > 0
    assert booked[-1].finish <= instant(local("15:00"))
    assert "after first" in company.why(jobs[1]).text and "last" in company.why(jobs[0]).text


@pytest.mark.parametrize("reported_at", ["10:30", "11:00"])
def test_a_chain_never_overlaps_and_meets_its_deadline_when_the_first_overruns(company, reported_at):
    """At 11:00 the second was assumed to have started already."""
    jobs = chain(company)
    company.plan()
    company.go_to(reported_at)
    company.report(jobs[0], "needs_longer", hours=0.75)
    company.plan()
    company.go_to("15:00")
    stays = [run for job in jobs for run in real(job)]
    assert [fresh(job).state for job in jobs] == ["completed"] * 3 and stays[0].ends_at >= local("11:30")
    assert len(stays) == 3 and all(one.ends_at <= later.starts_at for one, later in pairwise(stays))


def test_a_failure_holds_what_follows_and_says_so(company):
    first, second, last = chain(company)
    company.plan()
    company.go_to("10:00")
    company.report(first, "failed", retry=False)
    assert not company.plan().placements and {"second is held", "last is held"} <= set(company.news())
    company.go_to("12:00")
    assert (company.why(last).code, real(second)) == ("held", [])
    assert "first has failed" in company.why(last).text
    link(company, second, again := company.submit("training", 64, 0.5, name="again"))
    assert set(company.plan().placements) == {again.pk, second.pk, last.pk}


def test_a_job_after_a_sweep_waits_for_all_of_it(company):
    sweep = company.submit("experiment", 64, 1, count=3)
    link(company, summary := company.submit(gpus=8, hours=0.1), sweep)
    placements = company.plan().placements
    assert placements[summary.pk].start >= max(placements[each.pk].finish for each in sweep.members.all())


def test_cycles_and_what_never_completes_are_refused(company):
    first, _, last = chain(company)
    sweep = company.submit("experiment", 8, 1, count=2)
    link(company, sweep, last)
    endless = (company.submit("inference", 8, None), company.submit(deadline=None, cron="@daily"))
    for earlier in (first, last, sweep.members.first(), *endless):
        with pytest.raises(ValidationError, match=r"cycle|never completes"):
            link(company, first, earlier)
    theirs = company.submit(team=company.vision, name="secret")
    answer = company.api(company.lead).post("/api/v1/jobs/", JOB | {"urgent": True, "after": [theirs.pk]})
    assert answer.status_code == 400 and "secret" not in answer.text


def test_the_form_takes_a_chain_and_previews_it(company):
    first, browser = company.submit(), company.browser(company.lead)
    company.plan()
    form = JOB | {"team": company.language.pk, "deadline": "2026-03-03T20:00", "after": f"#{first.pk}"}
    assert "today 11:15" in browser.post("/jobs/preview/", form).text
    assert "no job 99" in browser.post("/jobs/add/", form | {"after": "99"}).text
    assert browser.post("/jobs/add/", form).status_code == 302
    assert list(Job.objects.first().after.all()) == [first]


def test_links_between_recurring_jobs_follow_new_times_and_an_ended_job_stays_ended(company):
    nightly = company.submit(name="nightly", deadline=None, cron="0 22 * * *")
    weekly = link(company, company.submit(deadline=None, cron="0 22 * * 0"), nightly)
    company.go_to("2026-03-07 00:05")
    assert weekly.members.get().after.get().name == "nightly 2026-03-08 22:00"
    job_cancel(nightly, by=company.lead, now=timezone.now())
    company.go_to("2026-03-08 00:05")
    assert (fresh(nightly).state, company.plan().placements, company.why(weekly).code) == (
        "cancelled",
        {},
        "held",
    )


def test_a_new_time_zone_moves_the_times_and_doubles_none(company):
    series = company.submit(deadline=None, cron="0 22 * * *")
    company.api(company.admin).patch("/api/v1/installation/", {"time_zone": "Europe/London"})
    company.go_to("2026-03-04 01:05")
    assert [job.not_before.hour for job in series.members.all()] == [22] * 3


def test_the_times_of_a_recurring_job_count_towards_the_limit_of_open_jobs(company, settings):
    settings.MAX_PLAN_JOBS = 100
    with pytest.raises(ValidationError, match="limit of 100"):
        company.submit(deadline=None, cron="*/15 * * * *")


def test_a_sweep_that_has_started_is_not_put_after_another_job_and_may_lose_a_member(company):
    sweep, other = (
        company.submit("experiment", 64, 1, count=3),
        company.submit(name="secret", team=company.vision, not_before="16:00"),
    )
    summary = link(company, company.submit(gpus=8), sweep, other)
    company.plan()
    company.go_to("09:30")
    with pytest.raises(ValidationError, match="have started"):
        link(company, sweep, other)
    job_cancel(sweep.members.first(), by=company.lead, now=timezone.now())
    assert summary.pk in company.plan().placements and not any("held" in title for title in company.news())
    assert "another team's job" in company.why(summary).text and "secret" not in company.why(summary).text
