from django.utils import timezone

from billing.services.reconciliations import mark_stale_by_runs
from planner.models import RunEvent
from tests.billing.books import at, hours
from tests.company import fresh


def test_only_an_event_of_a_run_in_its_period_makes_an_invoice_stale(books):
    inside = books.run(at(3), at(3, 1))
    outside = books.run(at(2, month=3), at(2, 1, month=3))
    invoice = books.bill(hours("a", at(3), at(3, 1)))
    for run, marks in ((outside, 0), (inside, 1)):
        RunEvent.objects.create(run=run, at=timezone.now(), state="completed")
        mark_stale_by_runs()
        assert fresh(invoice).stale_marks == marks
