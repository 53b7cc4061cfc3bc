"""What the page, the command and the API say about a file whose invoices are all on record."""

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.core.management import call_command

from billing.models import Invoice
from tests.billing.books import at, focus, hours

OLD, NEW = (focus(hours("vm", at(3), at(3, 4), price=price)) for price in ("24", "20"))


@pytest.fixture
def current(books):
    books.upload(OLD)
    return books.upload(NEW)


def file_of(text):
    return {"kind": "invoice", "file": SimpleUploadedFile("bill.csv", text.encode())}


def totals():
    return list(Invoice.objects.current().values_list("total", flat=True))


def test_the_page_does_not_call_an_earlier_version_imported(company, current):
    browser = company.browser(company.admin)
    address = browser.post("/files/", file_of(OLD)).url
    preview = browser.get(address).text
    assert "Importing it would change nothing." in preview and "Ready to import" not in preview
    assert "It is an earlier version of Cloudco, February 2026" in preview and "€80.00" in preview
    page = browser.post(f"{address}apply/", follow=True).text
    assert "bill.csv is on record already, so nothing changed." in page
    assert f'href="{current.get_absolute_url()}"' in page
    for text in (page, browser.get("/files/").text):
        assert ">Already on record<" in text and ">Imported<" not in text
    assert totals() == [80]


def test_the_page_calls_a_restored_version_imported(company, current):
    browser = company.browser(company.admin)
    address = browser.post("/files/", file_of(OLD)).url
    browser.post(address, {"earlier": "replace"})
    assert "bill.csv is imported." in browser.post(f"{address}apply/", follow=True).text
    assert ">Imported<" in browser.get("/files/").text
    assert totals() == [96]


@pytest.mark.parametrize(
    ("text", "flags", "ending"),
    [
        (OLD, [], "It is on record already, so nothing changed."),
        (NEW, [], "It is on record already, so nothing changed."),
        (OLD, ["--dry-run"], "It is on record already, so importing it would change nothing."),
        (OLD, ["--earlier", "replace"], "Imported."),
    ],
    ids=["earlier", "current", "dry run", "restored"],
)
def test_the_command_ends_with_what_happened(current, tmp_path, capsys, text, flags, ending):
    (path := tmp_path / "bill.csv").write_text(text)
    call_command("import", "invoice", path, *flags)
    assert capsys.readouterr().out.splitlines()[-1] == ending


def test_the_api_names_the_version_that_counts(company, current):
    api = company.api(company.admin)
    created = api.post("/api/v1/uploads/", file_of(OLD), format="multipart").json()
    applied = api.post(f"/api/v1/uploads/{created['id']}/apply/").json()
    assert (created["state"], applied["state"], applied["report"]["applied"]) == ("ready", "applied", True)
    for report in (created["report"], applied["report"]):
        (entry,) = report["invoices"]
        assert (report["changes_nothing"], entry["action"], entry["replaced_by"]) == (
            True,
            "known",
            current.pk,
        )


def test_a_file_with_a_new_invoice_beside_an_earlier_version_changes_something(books, current):
    march = focus(hours("other", at(3, 0, 3), at(3, 1, 3)), month=3)
    report = books.take("invoice", OLD + march.split("\n", 1)[1])
    assert [entry["replaced_by"] for entry in report["invoices"]] == [current.pk, None]
    assert not report["changes_nothing"] and sorted(totals()) == [24, 80]
