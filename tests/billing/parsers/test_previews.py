"""An upload's preview reads the file, and its import takes what was read."""

from datetime import timedelta

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.utils import timezone

from billing.models import Batch, Invoice, Item, RawBlock, Source
from billing.models.invoices import stored_file
from billing.parsers.previews import discard_abandoned
from core.imports import importers
from core.imports.tables import Options
from core.models import Upload
from core.services import uploads
from fleet.models import Provider
from tests.billing.identity.test_verdicts import CHEAPER, A, B, C, counted, sheet


@pytest.fixture
def reads(monkeypatch):
    names, read = [], importers._read
    monkeypatch.setattr(importers, "_read", lambda each, *rest: names.append(each.name) or read(each, *rest))
    return names


@pytest.fixture
def preview(company):
    def preview(text, **options):
        file = SimpleUploadedFile("bill.csv", text.encode())
        return uploads.upload_create(
            "invoice", file, Options(**options), by=company.admin, now=timezone.now()
        )

    return preview


def apply(upload, **options):
    return uploads.upload_apply(upload, by=upload.user, options=Options(**options) if options else None)


def is_empty():
    return not any(model.objects.exists() for model in (Source, Batch, Item, RawBlock))


def test_the_file_is_read_once_also_when_a_question_is_answered(books, preview, reads):
    upload = preview(text := sheet(A, B, C))
    seen = upload.report
    assert not Invoice.objects.exists()
    done = apply(upload).report
    assert [done[name] for name in ("records", "rows", "notes")] == [seen["records"], 3, seen["notes"]]
    assert stored_file(Source.objects.get().digest).read_text() == text
    asked = preview(sheet(A, CHEAPER, C, number="7"))
    assert (asked.state, apply(asked, earlier="replace").state) == ("refused", "applied")
    assert (len(reads), counted(), sum(books.payers(Invoice.objects.first()).values())) == (2, [1380], 1380)


def test_other_options_have_it_read_again(preview, reads):
    apply(preview(sheet(A, provider="")), provider="Cloudco")
    assert (len(reads), Source.objects.count(), Invoice.objects.get().provider.name) == (2, 1, "Cloudco")


def test_the_import_is_checked_against_what_was_stored_after_the_preview(preview, reads):
    first, same, reissue, other = map(
        preview, [sheet(A, B), sheet(A, B), sheet(A, CHEAPER), sheet(A, number="7")]
    )
    Provider.objects.filter(name="Cloudco").update(name="Nimbus", slug="nimbus")
    assert [apply(each).state for each in (first, same, reissue, other)] == [
        "applied",
        "applied",
        "ready",
        "refused",
    ]
    assert (counted(), Invoice.objects.get().provider.name) == ([1100], "Nimbus")
    assert (apply(reissue).state, counted(), len(reads)) == ("applied", [980], 4)
    assert Batch.objects.filter(invoice=None).count() == 1


def test_what_nobody_imports_is_deleted(company, take, preview):
    take("invoice", sheet(A), apply=False)
    assert is_empty()
    uploads.upload_discard(preview(sheet(A)))
    assert is_empty()
    Upload.objects.filter(pk=preview(sheet(A)).pk).delete()  # As a large one is discarded.
    discard_abandoned(timezone.now())
    assert is_empty()
    upload = preview(sheet(A))
    discard_abandoned(timezone.now())
    assert not is_empty()
    discard_abandoned(timezone.now() + timedelta(days=2))
    assert is_empty()
    assert (apply(upload).state, counted()) == ("applied", [500])
