"""Spend and chargeback by owner and by project."""

from dataclasses import replace
from decimal import Decimal

import pytest
from django.utils import timezone

from billing.models import ChargebackEntry, ClosedMonth, InternalRate, Reconciliation
from billing.services.months import month_close
from billing.services.reconciliations import mark_stale
from core.models import Role, User
from planner.models import Job, Run
from tests.billing.books import FEBRUARY, MARCH, at, charge, hours
from tests.billing.reports.test_reports import picked, table

BY_PROJECT = [
    ("Language", "No project", "Cloudco", "24.00"),
    ("Language", "atlas", "Cloudco", "72.00"),
    ("Language", "atlas", "Own GPUs", "24.00"),
    ("Unallocated: Tax and credits", "", "Cloudco", "10.00"),
]


@pytest.fixture
def february(books):
    alice, bob = books.company.person("alice"), books.company.person("bob")
    InternalRate.objects.create(gpu_type=books.company.h100, rate=Decimal("1.5"))
    books.run(at(3), at(3, 3), fields={"submitted_by": alice, "project": "atlas"})
    books.run(at(4), at(4, 1), fields={"submitted_by": bob})
    books.run(at(5), at(5, 2), purchase="own", fields={"submitted_by": bob, "project": "atlas"})
    books.lines = [
        *hours("a", at(3), at(3, 3)),
        *hours("b", at(4), at(4, 1)),
        charge("VAT", "10", category="Tax"),
    ]
    books.invoice = books.bill(books.lines)
    return books


def by_project(books, **asked):
    rows = table(books, "chargeback", "eur", by="project", **asked)
    return picked(rows, "payer", "project", "source", "amount")


def test_spend_is_grouped_and_filtered_by_owner_and_project(february):
    def spend(**asked):
        return picked(table(february, "spend", "spend", step="month", **asked), "group", "run", "invoiced")

    assert spend(by="owner") == [
        ("No owner", "0.00", "10.00"),
        ("alice", "72.00", "72.00"),
        ("bob", "48.00", "24.00"),
    ]
    assert spend(by="project", owner="bob") == [("No project", "24.00", "24.00"), ("atlas", "24.00", "0.00")]
    assert spend(by="team", project="atlas") == [("Language", "96.00", "72.00")]
    assert spend(by="owner", team="vision") == []


def test_chargeback_is_grouped_and_filtered_for_a_viewer_and_in_its_file(february):
    viewer = february.company.person("viewer", Role.VIEWER)
    assert by_project(february, user=viewer) == BY_PROJECT
    rows = table(february, "chargeback", "eur", owner="bob")
    assert picked(rows, "source", "amount") == [("Cloudco", "24.00"), ("Own GPUs", "24.00")]
    file = february.company.browser(viewer).get("/reports/chargeback/eur.csv?by=owner&owner=alice")
    assert file.text.lstrip("\ufeff").splitlines() == [
        "Cost allocation,Owner,For,Month,Entry,Invoice,Amount,Currency",
        "Language,alice,Cloudco,2026-02-01,Charge,B-2,72.00,EUR",
    ]


def test_a_later_change_of_project_or_name_moves_no_charge(february):
    Job.objects.update(project="other", name="renamed")
    User.objects.filter(username="alice").update(username="alicia")
    mark_stale()
    february.result(february.invoice)
    assert by_project(february) == BY_PROJECT
    assert by_project(february, owner="alicia") == [BY_PROJECT[1]]


def test_owners_cents_add_up_to_their_teams(books):
    InternalRate.objects.create(gpu_type=books.company.h100, rate=Decimal("0.335"))
    for day in (3, 4, 5):
        books.run(at(day), at(day, 1), 1, "own", fields={"submitted_by": books.company.person(f"p{day}")})
    assert picked(table(books, "chargeback", "eur"), "amount") == [("1.01",)]
    assert sorted(row["amount"] for row in table(books, "chargeback", "eur", by="owner")) == [
        "0.33",
        "0.34",
        "0.34",
    ]


def reissue(books):
    books.bill([replace(line, price=Decimal(20)) if line.resource == "a" else line for line in books.lines])


def test_a_closed_month_keeps_its_projects_and_a_correction_names_its_own(february):
    month_close(FEBRUARY, by=None, now=timezone.now())
    reissue(february)
    assert by_project(february) == BY_PROJECT
    assert by_project(february, month="2026-03") == [("Language", "atlas", "Cloudco", "-12.00")]


def test_a_month_that_was_closed_by_team_is_corrected_by_team(february):
    month_close(FEBRUARY, by=None, now=timezone.now())
    ClosedMonth.objects.update(is_itemized=False)
    ChargebackEntry.objects.update(owner=None, project="")
    Reconciliation.objects.update(itemized=[])
    assert Run.objects.exclude(project="").count() == 2
    assert february.chargeback(MARCH) == {}
    reissue(february)
    assert by_project(february, month="2026-03") == [("Language", "No project", "Cloudco", "-12.00")]
