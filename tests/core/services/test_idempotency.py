"""The answer to a repeated form or `Idempotency-Key`. security/test_writes_once.py tries every route."""

import re
from datetime import timedelta

import pytest
from django.db import OperationalError, connection
from django.utils import timezone

from core.models import ApiToken, IdempotencyRecord
from core.services.idempotency import KEPT_FOR, forget_old_requests
from fleet.models import Cluster
from fleet.services.clusters import cluster_save
from planner.models import Job
from tests.company import fresh
from tests.html_forms import open_form

JOB = {"name": "once", "team": "language", "kind": "training", "gpus": 8, "hours": 1}
KEY = {"Idempotency-Key": "k"}


def test_a_repeat_gets_the_first_answer_although_the_job_has_changed_since(company):
    api = company.api(company.lead)
    first = api.post("/api/v1/jobs/", JOB, headers=KEY)
    api.post(f"/api/v1/jobs/{first.json()['id']}/cancel/")
    repeat = api.post("/api/v1/jobs/", JOB, headers=KEY)
    assert (repeat.status_code, repeat.json()) == (201, first.json())
    assert (first.get("Idempotent-Replayed"), repeat["Idempotent-Replayed"]) == (None, "true")
    assert Job.objects.get().state == "cancelled"


def test_a_key_belongs_to_one_user_and_one_request(company):
    lead, planner = company.api(company.lead), company.api(company.planner)
    ids = {api.post("/api/v1/jobs/", JOB, headers=KEY).json()["id"] for api in (lead, planner)}
    assert len(ids) == 2
    for path, body in (("jobs/", JOB | {"gpus": 16}), (f"jobs/{min(ids)}/cancel/", None)):
        answer = lead.post(f"/api/v1/{path}", body, headers=KEY)
        assert (answer.status_code, answer.json()["code"]) == (422, "idempotency_key_reused")
    assert Job.objects.filter(closed_at=None).count() == 2


def test_a_key_is_forgotten_in_the_end(company):
    api = company.api(company.lead)
    for age, jobs in ((timedelta(), 1), (KEPT_FOR, 1), (timedelta(seconds=1), 2)):
        company.clock.shift(age)
        forget_old_requests(now=timezone.now())
        api.post("/api/v1/jobs/", JOB, headers=KEY)
        assert Job.objects.count() == jobs


def fail_once_at(table):
    failures = [OperationalError("The connection is lost")]

    def wrapper(execute, sql, *rest):
        if failures and sql.startswith(f'INSERT INTO "{table}"'):
            raise failures.pop()
        return execute(sql, *rest)

    return connection.execute_wrapper(wrapper)


def test_a_create_that_an_outage_undid_is_carried_out_by_its_repeat(company):
    api = company.api(company.lead)
    with fail_once_at("planner_job"), pytest.raises(OperationalError):
        api.post("/api/v1/jobs/", JOB, headers=KEY)
    assert (api.post("/api/v1/jobs/", JOB, headers=KEY).status_code, Job.objects.count()) == (201, 1)


def test_another_request_that_failed_is_not_tried_again_blindly(company):
    cluster = cluster_save(Cluster(name="c", site=company.north, default_team=company.vision), by=None)
    api, path = company.api(company.admin), f"/api/v1/clusters/{cluster.pk}/token/"
    with fail_once_at("core_changerecord"), pytest.raises(OperationalError):
        api.post(path, headers=KEY)
    answer = api.post(path, headers=KEY)
    assert (answer.status_code, answer.json()["code"]) == (409, "outcome_unknown")
    assert not fresh(cluster).report_digest


def test_a_double_click_says_once_what_was_done(company):
    browser = company.browser(company.lead)
    form = open_form(browser, "/jobs/add/")
    for _ in range(2):
        answer = form.send(browser, **JOB | {"team": company.language.pk})
    text = browser.get(answer["Location"]).text
    assert (text.count("once is submitted."), text.count("had already been sent")) == (1, 1)
    assert Job.objects.count() == 1


def test_a_button_that_was_refused_can_be_pressed_again(company):
    job, browser = company.submit(not_before="09:15"), company.browser(company.lead)
    company.plan()
    form = open_form(browser, f"/jobs/{job.pk}/", f"/jobs/{job.pk}/report/")
    form.send(browser, event="progress", percent="50")
    assert fresh(job).state != "running"
    company.go_to("09:30")
    form.send(browser, event="progress", percent="50")
    assert job.runs.get().trust != "assumed"


def test_reloading_a_token_page_keeps_the_token_and_soon_stops_showing_it(company):
    cluster = cluster_save(Cluster(name="c", site=company.north, default_team=company.vision), by=None)
    browser = company.browser(company.admin)
    form = open_form(browser, f"/fleet/clusters/{cluster.pk}/state/")
    secret = re.search(r"gpc_[\w-]+", form.send(browser).text)[0]
    digest = fresh(cluster).report_digest
    assert secret in form.send(browser).text
    with connection.cursor() as cursor:
        cursor.execute("SELECT answer FROM core_idempotencyrecord")
        assert secret not in cursor.fetchone()[0]
    company.clock.shift(timedelta(minutes=3))
    assert form.send(browser).status_code == 302
    forget_old_requests(now=timezone.now())
    assert secret not in IdempotencyRecord.objects.get().answer
    assert (form.send(browser).status_code, fresh(cluster).report_digest) == (302, digest)


def test_one_users_form_is_not_answered_to_another(company):
    form = open_form(browser := company.browser(company.lead), "/account/")
    secret = re.search(r"gpt_[\w-]+", form.send(browser, name="mine").text)[0]
    assert secret not in form.send(company.browser(company.planner), name="mine").text
    assert ApiToken.objects.count() == 2
