"""Invoices that an earlier release stored are recognised in new files."""

from django.utils import timezone

from billing.models import Invoice
from billing.models.invoices import stored_file
from core.imports.importers import import_file
from core.imports.tables import Options
from fleet.models import Provider


def test_a_released_invoice_is_known_after_a_rename_and_its_reissue_is_asked_about(released, tmp_path):
    def report_on(text):
        (path := tmp_path / "bill.csv").write_text(text)
        return import_file("invoice", path.name, path, Options(), by=None, now=timezone.now(), apply=False)

    place = released("sqlite")
    place.run("migrate")
    with place.opened():
        invoice = Invoice.objects.current().get()
        Provider.objects.filter(pk=invoice.provider_id).update(name="Renamed", slug="renamed")
        text = stored_file(invoice.batches.get().source.digest).read_text()
        (same,) = report_on(text).summary["invoices"]
        reissue = report_on(text.replace(invoice.number, "ANOTHER-7"))
    assert (same["action"], same["provider"]) == ("known", "Renamed")
    assert (list(reissue.questions), reissue.differences) == (["earlier"], [])
