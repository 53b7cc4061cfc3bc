from datetime import date
from decimal import Decimal

import pytest

from fleet.models import ExchangeRate
from tests.billing.books import at, hours


@pytest.mark.parametrize("has_rate", [True, False])
def test_runs_are_matched_once_across_two_currencies(books, has_rate):
    if has_rate:
        ExchangeRate.objects.create(day=date(2026, 2, 2), currency="USD", per_euro=Decimal("1.25"))
    books.run(at(3), at(3, 10)), books.run(at(5), at(5, 4), team=books.company.vision)
    books.run(at(7), at(7, 4))
    euros = books.bill([*hours("a", at(3), at(3, 10)), *hours("c", at(7), at(7, 3))])
    lines = [*hours("b", at(5), at(5, 4), "30"), *hours("d", at(7, 3), at(7, 4), "30")]
    dollars = books.bill(lines, currency="USD", earlier="add")
    assert (books.payers(euros), books.payers(dollars)) == (
        {"Language": 312},
        {"Vision": 120, "Language": 30},
    )
    assert books.flags(euros) == books.flags(dollars) == {}
    # The shared run is estimated where most of it is billed.
    assert books.parts(euros) == {"estimate": 336, "unbilled": -24}
    assert books.parts(dollars) == ({"estimate": 120, "unbilled": 30} if has_rate else {"rate": 150})


def test_split_rows_raise_no_flag(books, shared):
    assert books.flags(books.upload((shared / "cases" / "focus-1.3-split.csv").read_text())) == {}
