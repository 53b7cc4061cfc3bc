"""What an earlier release stored gets its owners, and no team's costs change."""

from decimal import Decimal

from django.db import connections
from django.db.migrations.executor import MigrationExecutor

from billing.models import ClosedMonth, Invoice, Reconciliation
from planner.models import Run


def test_runs_take_their_jobs_owner_and_invoices_keep_their_spend(released):
    place = released("sqlite")
    with place.opened():
        executor = MigrationExecutor(connections["default"])
        old = executor.loader.project_state(list(executor.loader.applied_migrations)).apps
        owner = old.get_model("core", "User").objects.first().pk
        old.get_model("planner", "Job").objects.update(submitted_by=owner)
        old.get_model("billing", "Invoice").objects.update(is_frozen=False, stale_marks=0)
        before = dict(old.get_model("billing", "Reconciliation").objects.values_list("pk", "spend"))
    place.run("migrate")
    with place.opened():
        assert set(Run.objects.values_list("owner", "project")) == {(owner, "")}
        after = dict(Reconciliation.objects.values_list("pk", "spend"))
        assert set(Invoice.objects.current().values_list("stale_marks", flat=True)) == {1}
        assert set(ClosedMonth.objects.values_list("is_itemized", flat=True)) == {False}
    assert sum(Decimal(row[-2]) for rows in before.values() for row in rows) > 0
    assert after == {pk: [[*row[:2], None, "", *row[2:]] for row in rows] for pk, rows in before.items()}
