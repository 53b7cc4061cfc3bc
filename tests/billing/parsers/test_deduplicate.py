import pytest

from billing.models import Invoice
from tests.billing.books import at, charge, focus, hours


def test_a_reissue_replaces_the_bill_and_both_stay_on_record(books):
    lines = hours("vm", at(3), at(4))
    first, second = books.bill(lines), books.bill([*lines, charge("Goodwill", -76, category="Credit")])
    assert books.bill(lines) == first
    assert list(Invoice.objects.values_list("version", "state")) == [(2, "current"), (1, "replaced")]
    assert sum(books.chargeback(second.month).values()) == 500


def test_later_days_are_a_further_part_and_other_lines_for_the_same_days_are_asked_about(books):
    invoice = books.bill(hours("vm", at(3), at(4)))
    assert books.bill(hours("vm", at(4), at(5))) == invoice
    other = hours("other", at(3), at(3, 1))
    assert "replaces it or is a further part" in books.take("invoice", focus(other))["errors"][0]["message"]
    assert books.bill(other, earlier="add").total == 49 * 24


@pytest.mark.parametrize(
    "second",
    [
        focus(hours("vm", at(1), at(8))),
        focus(hours("vm", at(1), at(11))).replace("B-2", "B-99"),
        "Provider,Invoice,Date,Description,Amount,Currency\nCloudco,B-2,2026-02-03,H100,5,EUR\n",
    ],
    ids=["an older draft", "another number", "another format"],
)
def test_what_may_or_may_not_be_the_same_bill_is_asked_about(books, second):
    books.bill(hours("vm", at(1), at(11)))
    assert books.take("invoice", second)["questions"] == ["earlier"]


def test_one_part_is_reissued_and_the_other_stays(books):
    books.bill(hours("a", at(1), at(2)))
    first = books.bill(hours("b", at(1), at(2)), earlier="add")
    second = books.bill(hours("b", at(1), at(3)))
    assert (first.total, second.total, second.num_lines, books.parts(second)) == (
        48 * 24,
        72 * 24,
        72,
        {"never_run": 72 * 24},
    )
