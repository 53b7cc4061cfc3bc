import re

from django.core.files.uploadedfile import SimpleUploadedFile

from billing.models import Invoice
from planner.models import Rental
from tests.billing.books import at, charge, hours, typed
from tests.company import fresh
from tests.planner.jobs.test_confirmations import agree

HOSTILE = "=<script>alert(1)</script>"


def test_an_invoice_is_typed_in_with_its_pdf_and_matched(books):
    books.run(at(3), at(3, 4))
    browser = books.company.browser(books.company.admin)
    for fields, message in (
        ({"total": "101"}, "The lines add up to 100."),
        ({"pdf": SimpleUploadedFile("a.pdf", b"<html>")}, "This is not a PDF"),
        ({"form-0-amount": ""}, "This field is required"),
        ({"more": ""}, "form-7-amount"),
    ):
        assert message in browser.post("/bills/add/", typed(**fields)).text
    assert not Invoice.objects.exists()
    page = browser.post("/bills/add/", typed(pdf=SimpleUploadedFile("a.pdf", b"%PDF-1.7 x"))).url
    assert books.payers(Invoice.objects.get()) == {"Language": 96, "Tax and credits": 4}
    assert b"".join(browser.get(f"{page}pdf/").streaming_content) == b"%PDF-1.7 x"


def test_every_link_from_an_invoice_opens_and_text_stays_text(books):
    books.run(at(3), at(3, 4), name=HOSTILE)
    lines = [
        *hours(HOSTILE, at(3), at(3, 4), "30"),
        *hours("stray", at(9), at(9, 2), description=f"A100 {HOSTILE}"),
    ]
    invoice = books.bill([*lines, charge(HOSTILE, 3, service=HOSTILE)])
    books.decide(invoice, HOSTILE, status="disputed", comment=HOSTILE)
    browser, ahead, seen = books.company.browser(books.company.admin), {"/bills/"}, set()
    while ahead:
        seen.add(path := ahead.pop())
        answer = browser.get(path)
        assert answer.status_code == 200, path
        if "html" in answer["Content-Type"]:
            assert "<script>alert" not in answer.text, path
            ahead |= set(re.findall(r'href="(/(?:bills|reports|runs/\d)[^"#]*)', answer.text)) - seen
    assert {f"/bills/{invoice.pk}/{end}" for end in ("disputes.csv", "parts/rate/", "parts/estimate/")} < seen
    assert f",'{HOSTILE}," in browser.get(f"/bills/{invoice.pk}/disputes.csv").content.decode()


def test_machines_are_disputed_together_and_split_on_their_pages(books):
    invoice = books.bill([line for name in "abc" for line in hours(name, at(3), at(3, 1))])
    browser, page = books.company.browser(books.company.admin), invoice.get_absolute_url()
    shares = {f"team-{books.company.vision.pk}": 100}
    browser.post(books.machine(invoice, "a").get_absolute_url(), shares)
    everything = f"{page}decide/?status=review"
    assert (
        "Say what is wrong"
        in browser.post(everything, {"all": "on", "status": "disputed", "next": page}, follow=True).text
    )
    browser.post(everything, {"all": "on", "status": "disputed", "comment": "Not ours"})
    assert books.payers(invoice) == {"Vision": 24, "Disputed": 48}


def test_a_rental_is_recorded_with_its_runs(books):
    run, own = books.run(at(3), at(3, 1)), books.run(at(3), at(3, 1), purchase="own")
    browser = books.company.browser(books.company.admin)
    fields = {
        "provider": books.company.cloud.provider_id,
        "resource_id": "vm",
        "started_at": "2026-02-03T01:00",
    }
    for runs, message in (
        ("x", "not the number of a run"),
        (999, "no run 999"),
        (own.pk, "did not take place"),
    ):
        assert message in browser.post("/bills/rentals/add/", fields | {"runs": runs}).text
    browser.post("/bills/rentals/add/", fields | {"runs": run.pk})
    assert f'name="runs" value="{run.pk}"' in browser.get(f"/bills/rentals/{Rental.objects.get().pk}/").text


def test_withdrawing_an_invoice_says_what_leaves_the_books(books):
    invoice = books.bill(hours("vm-1", at(3), at(3, 2)))
    browser = books.company.browser(books.company.admin)
    asked = browser.post(f"{invoice.get_absolute_url()}withdraw/")
    assert ("€48.00" in asked.text, fresh(invoice).state) == (True, "current")
    agree(browser, asked)
    assert fresh(invoice).state == "withdrawn"
