"""One month means the same, line by line, in every export of AWS."""

from collections import Counter

import pytest

from billing.lines import unpack_lines
from billing.models import Item
from tests.billing import same_month
from tests.billing.same_month import BLOCK_FEE, CREDIT, DISK_RATE, MACHINES, TAX, UNUSED, write_month


@pytest.mark.parametrize("form", ["cur2", "cur", "focus"])
def test_each_machine_has_its_hours_and_amortized_cost_and_the_rest_its_name(books, tmp_path, form):
    invoice = books.upload(write_month(tmp_path, form))
    amortized, hours = Counter(), Counter()
    for item in Item.objects.all():
        for line in unpack_lines(item.lines):
            amortized[item.resource, item.kind] += line.amortized
            if item.kind == "gpu":
                hours[item.resource, item.gpu, item.purchase] += line.quantity * int(item.unit_seconds) / 3600
    assert hours == {(each.id, "p5.48xlarge", each.purchase): each.hours for each in MACHINES}
    assert amortized == {
        **{(each.id, "gpu"): each.amortized for each in MACHINES},
        **{(each.id, "storage"): each.hours * DISK_RATE for each in MACHINES},
        ("", "commitment"): UNUSED + BLOCK_FEE,
        ("", "tax"): TAX,
        ("", "credit"): CREDIT,
    }
    assert (invoice.total, invoice.amortized_total) == (same_month.BILLED, amortized.total())
    assert books.flags(invoice) == {}
    assert {"Vision", "Language"} <= set(books.payers(invoice))
