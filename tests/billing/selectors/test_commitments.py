"""A commitment's use, from runs and invoices. An hour of its 8 GPUs costs 8.00."""

from decimal import Decimal

import pytest
from django.utils import timezone

from billing.selectors.commitments import commitment_uses
from core.slots import DAY, HOUR, to_datetime
from fleet.models import Commitment
from fleet.services.quotes import commitment_save
from gpuplan.demo.focus import BillLine, cut, machine_lines
from gpuplan.demo.history import PastJob, record_history
from tests.billing.books import at, charge, hours

START, END = at(1, month=1), at(1, month=4)
FEBRUARY_HOURS = 28 * 24 * 8


def commit(books, name="Deal", start=START):
    times = {"starts_at": to_datetime(start), "ends_at": to_datetime(END)}
    what = {"site": books.company.cloud, "gpu_type": books.company.h100, "num_gpus": 8, "currency": "EUR"}
    return commitment_save(
        Commitment(name=name, total_price=Decimal(8 * (END - start) // HOUR), **what, **times), by=None
    )


def figures():
    return {use.commitment.name: (use.used, use.known, use.waste) for use in commitment_uses(timezone.now())}


def month_end():
    return BillLine(at(28), at(28, 24), "VAT", Decimal(1), Decimal(1), "", category="Tax")


def test_without_runs_and_invoices_nothing_is_known_and_nothing_wasted(books):
    commit(books)
    books.bill([charge("Reservation fee", "500", category="Purchase"), month_end()])
    assert figures() == {"Deal": (0, 0, None)}
    assert (
        books.company.browser(books.company.planner).get("/prices/commitments/").text.count("Not known") == 2
    )


def test_covered_and_on_demand_hours_count_up_to_its_size_and_others_do_not(books):
    commit(books)
    books.bill(
        [
            *hours("covered", at(2), at(2, 4), "0", pricing="Committed"),
            *hours("a", at(3), at(3, 3)),
            *hours("b", at(3, 2), at(3, 5)),
            *hours("spot", at(4), at(4, 3), "9.6", pricing="Dynamic"),
            *hours("other", at(5), at(5, 3), description="8x A100 machine"),
            month_end(),
        ]
    )
    assert figures() == {"Deal": (72, FEBRUARY_HOURS, FEBRUARY_HOURS - 72)}
    commit(books, "Later", START + DAY)
    assert [figures()[name][0] for name in ("Deal", "Later")] == [72, 8]


@pytest.mark.parametrize("step", [HOUR, DAY])
def test_a_run_and_its_lines_count_once_at_the_runs_time(books, step):
    run = books.run(at(3, 4), at(3, 7))
    commit(books)
    commit(books, "Later", START + DAY)
    assert figures() == {"Deal": (24, 24, 0), "Later": (0, 24, 24)}
    books.bill([*machine_lines(run, "a", is_tagged=True, step=step), month_end()])
    assert [figures()[name][:2] for name in ("Deal", "Later")] == [(24, FEBRUARY_HOURS), (0, FEBRUARY_HOURS)]


def test_a_run_that_the_invoice_does_not_list_counts_and_the_rest_of_the_month_is_not_known(books):
    commit(books)
    pool = books.company.cloud.pools.get(product="Deal")
    record_history([PastJob("job", books.company.language, pool, 4, [(at(2), at(2, 2))])])
    books.bill(list(cut(BillLine(at(3), at(3, 1), "8x H100 machine", Decimal(1), Decimal(24), resource="a"))))
    assert figures()["Deal"][:2] == (16, 49 * 8)
