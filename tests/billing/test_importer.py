from billing.models import Invoice, Item, RawBlock, Source
from billing.models.invoices import stored_file
from billing.selectors.lines import ItemLines
from tests.billing.books import at, focus, hours


def test_one_bad_row_names_its_cell_and_leaves_nothing_behind(take):
    lines = focus(hours("vm", at(1), at(26))).splitlines()
    lines[550] = lines[550].replace("24.0000000000,24", "lots,24")
    (error,) = take("invoice", "\n".join(lines))["errors"]
    assert (error["row"], error["column"]) == (551, "BilledCost")
    assert not any(model.objects.exists() for model in (Invoice, Item, RawBlock, Source))


def test_the_file_and_each_raw_row_are_kept(books):
    text = focus(hours("vm", at(1), at(26)))
    invoice = books.upload(text)
    assert stored_file(Source.objects.get().digest).read_bytes() == text.encode()
    ((_, _, raw),) = ItemLines(books.machine(invoice, "vm").details["items"])[480:481]
    assert (raw.number, dict(raw.cells)["ChargePeriodStart"]) == (482, "2026-02-21T00:00:00Z")
