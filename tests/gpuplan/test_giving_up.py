"""Work that kills its worker is given up after a few attempts, says so, and holds up no other."""

from datetime import timedelta

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.utils import timezone

from billing.services import reconciliations
from core.imports.tables import Options
from core.leases import LEASE
from core.models import Delivery
from core.services import notifications, uploads
from planner.models import FairnessCost, WhatIf
from planner.simulation import replays, what_ifs
from planner.simulation.replay.assumptions import ReplayConfig
from planner.teams import fairness
from tests.billing.books import Books, at, hours
from tests.company import fresh


class Killed(BaseException):
    """Like a kill, it passes every handler of errors."""


def deaths(company, work, module, step, *, apart=LEASE * 2):
    """How many of ten workers in turn die in `step`."""
    calls = []

    def die(*arguments, **options):
        calls.append(arguments)
        raise Killed

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, step, die)
        for _ in range(10):
            company.clock.shift(apart)
            try:
                work()
            except Killed:
                continue
            break
    return len(calls)


def says_so(company, row):
    return "The worker stopped 3 times" in company.browser(company.admin).get(row.get_absolute_url()).text


def test_a_what_if_is_given_up_and_the_next_is_answered(company):
    first, second = (what_ifs.what_if_ask(WhatIf(demand_percent=n), by=company.planner) for n in (500, 50))
    assert deaths(company, lambda: what_ifs.answer_next(timezone.now), what_ifs, "_answer") == 3
    assert what_ifs.answer_next(timezone.now, iterations=10)
    assert (fresh(first).state, fresh(second).state) == ("failed", "done") and says_so(company, first)


def test_a_worker_that_was_taken_for_dead_does_not_overwrite_the_answer(company, monkeypatch):
    question = what_ifs.what_if_ask(WhatIf(demand_percent=50), by=company.planner)

    def overtaken(*arguments):
        monkeypatch.undo()
        company.clock.shift(LEASE * 2)
        what_ifs.answer_next(timezone.now, iterations=10)
        raise ValueError("too late")

    monkeypatch.setattr(what_ifs, "_answer", overtaken)
    what_ifs.answer_next(timezone.now)
    assert (fresh(question).state, fresh(question).error) == ("done", "")


def test_a_replay_is_given_up(company):
    log = SimpleUploadedFile("log.csv", b"submit,gpus,duration\n0,8,60\n")
    asked = replays.replay_ask(log, ReplayConfig(), by=company.planner, now=timezone.now())
    assert deaths(company, lambda: replays.play_next(timezone.now), replays, "read_log") == 3
    assert fresh(asked).state == "failed" and says_so(company, asked)


def test_an_upload_is_given_up(company, monkeypatch):
    monkeypatch.setattr(uploads, "INLINE_BYTES", 0)
    file = SimpleUploadedFile("jobs.csv", b"name,team,kind,gpus,hours\none,language,experiment,8,1\n")
    upload = uploads.upload_create("jobs", file, Options(), by=company.admin, now=timezone.now())
    assert deaths(company, lambda: uploads.work_on_next(timezone.now), uploads, "import_file") == 3
    assert fresh(upload).state == "refused" and says_so(company, upload)


def test_matching_an_invoice_is_given_up_until_something_about_it_changes(company, take):
    invoice = Books(company, take).bill(hours("a", at(3, 10), at(3, 12)))

    def match():
        reconciliations.reconcile_stale(timezone.now())

    reconciliations.mark_stale(pk=invoice.pk)
    assert deaths(company, match, reconciliations, "_reconcile") == 3 and says_so(company, invoice)
    reconciliations.mark_stale(pk=invoice.pk)
    match()
    assert (fresh(invoice).error, fresh(invoice).stale_marks) == ("", 0)


def test_the_cost_of_fairness_is_tried_once_for_a_plan(company):
    company.language.guaranteed_percent = 50
    company.language.save()
    company.submit()
    company.plan()

    def measure():
        fairness.measure_fairness(timezone.now(), iterations=10)

    assert deaths(company, measure, fairness, "cost_of_fairness", apart=timedelta(minutes=20)) == 1
    company.submit()
    company.plan()
    measure()
    assert FairnessCost.objects.count() == 1


def test_a_message_is_given_up_and_the_admins_are_told(company):
    Delivery.objects.create(email="lead@example.org", title="news", body="", due_at=timezone.now())

    def deliver():
        notifications.deliver_due(now=timezone.now())

    assert deaths(company, deliver, notifications, "_send", apart=timedelta(days=1)) == 8
    assert not Delivery.objects.exists()
    assert company.news(company.admin) == ["A message to lead@example.org could not be sent"]


def test_a_message_that_cannot_be_written_holds_up_no_other(company, settings, mailoutbox):
    settings.EMAIL_BACKEND = "django.core.mail.backends.locmem.EmailBackend"
    for title in ("two\nlines", "news"):
        Delivery.objects.create(email="lead@example.org", title=title, body="", due_at=timezone.now())
    notifications.deliver_due(now=timezone.now())
    assert [mail.subject for mail in mailoutbox] == ["news"]
