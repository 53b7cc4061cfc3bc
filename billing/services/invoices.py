"""Storing, manually entering and withdrawing invoices."""

import csv
import hashlib
import tempfile
from collections.abc import Mapping, Sequence
from datetime import date, datetime
from pathlib import Path
from typing import Any

from dateutil.relativedelta import relativedelta
from django.core.exceptions import ValidationError
from django.core.files import File
from django.db import transaction

from billing.models import Batch, Invoice, Item
from billing.models.invoices import stored_file
from billing.parsers.deduplicate import DuplicateCheck, fingerprint
from billing.parsers.staging import StagedInvoice
from billing.services.reconciliations import confirm_runs, mark_stale
from core.errors import Conflict
from core.files import store
from core.imports.importers import import_file
from core.imports.tables import Options
from core.models import Installation, User
from core.money import ZERO, total
from core.services import audit
from core.slots import day_of, instant, midnight, to_datetime
from fleet.models import Provider


def keep_file(path: Path, digest: str) -> None:
    target = stored_file(digest)
    if not target.exists():
        with path.open("rb") as file:
            store(target, iter(lambda: file.read(2**20), b""))


def invoice_store(
    staged: StagedInvoice,
    provider: Provider,
    basis: str,
    duplicate: DuplicateCheck,
    *,
    by: User | None,
    now: datetime,
) -> Invoice:
    """Make the staged lines visible. Call it in the transaction that checked for duplicates."""
    stored = duplicate.stored
    key = staged.key
    if stored and duplicate.action == "known":
        return stored
    if stored and duplicate.action == "add":
        if stored.is_frozen:
            advice = "Upload the whole invoice again, with all its parts in one zip."
            raise Conflict(f"{stored} is in a closed month. {advice}", code="closed")
        invoice = stored
        action = "got a further part"
    else:
        action = "re-issued" if stored else "added"
        if stored:
            Invoice.objects.filter(pk=stored.pk).update(state=Invoice.State.REPLACED)
        invoice = Invoice(
            provider=provider,
            account=key.account,
            series=key.series,
            number=stored.number if stored and duplicate.kept else "",
            version=Invoice.objects.filter(series=key.series, basis=basis).count() + 1,
            format=staged.format.name,
            basis=basis,
            currency=key.currency,
            total=0,
            num_lines=0,
            is_whole_in_scope=staged.format.is_gpu_cloud,
            is_invented=any("invented" in number.lower() for number in staged.numbers),
            imported_at=now,
        )
    month, start, end = _period(staged)
    invoice.month = invoice.month or month
    invoice.starts_at = min(start, invoice.starts_at or start)
    invoice.ends_at = max(end, invoice.ends_at or end)
    invoice.number = ", ".join(sorted(staged.numbers | set(filter(None, invoice.number.split(", ")))))[:200]
    invoice.total = total([invoice.total, staged.total, *(part.total for part in duplicate.kept)])
    invoice.num_lines += staged.num_lines + sum(part.num_lines for part in duplicate.kept)
    if staged.format.has_amortized_cost:
        kept = (part.amortized_total for part in duplicate.kept)
        invoice.amortized_total = total([invoice.amortized_total or ZERO, staged.amortized, *kept])
    invoice.save()
    for part in duplicate.kept:
        _copy_batch(part, invoice)
    Batch.objects.filter(pk=staged.batch_id or 0).update(
        invoice=invoice,
        fingerprint=fingerprint(staged.fingerprint),
        sample=staged.sample,
        first_at=staged.first_at,
        last_at=staged.last_at,
        total=staged.total,
        amortized_total=staged.amortized,
        num_lines=staged.num_lines,
    )
    before = {"total": stored.total} if stored and stored is not invoice else {}
    audit.log(invoice, action, by=by, before=before, after={"total": invoice.total})
    first, last = to_datetime(staged.first_at), to_datetime(staged.last_at)
    mark_stale(provider=provider, ends_at__gte=first, starts_at__lte=last)
    mark_stale(pk=invoice.pk)
    return invoice


def _copy_batch(part: Batch, invoice: Invoice) -> None:
    """Give the new version a copy of the part, so that the earlier version stays whole."""
    items = Item.objects.filter(batch=part.pk).order_by("pk")
    item_ids = list(items.values_list("pk", flat=True))
    part.pk, part.invoice = None, invoice
    part.save(force_insert=True)
    for first in range(0, len(item_ids), 200):
        copies = list(items.filter(pk__in=item_ids[first : first + 200]))
        for item in copies:
            item.pk, item.batch = None, part
        Item.objects.bulk_create(copies)


def _period(staged: StagedInvoice) -> tuple[date, datetime, datetime]:
    """The month, start and end. A numbered sheet covers its own days, or the one month that they lie in."""
    zone = staged.format.month_zone or Installation.load().zone
    first, last = day_of(staged.first_at, zone), day_of(staged.last_at - 1, zone)
    month = staged.key.month or day_of((staged.first_at + staged.last_at) // 2, zone).replace(day=1)
    if staged.key.month or (first.year, first.month) == (last.year, last.month):
        first, last = month, month + relativedelta(months=1, days=-1)
    return month, to_datetime(midnight(first, zone)), to_datetime(midnight(last, zone, 1))


def invoice_enter(
    rows: Sequence[Mapping[str, Any]], pdf: "File[Any] | None", *, by: User, now: datetime
) -> Invoice:
    """Import manually entered rows as an invoice sheet. The same number again is a re-issue."""
    with tempfile.TemporaryDirectory(prefix="gpuplan-") as folder:
        sheet = Path(folder) / "sheet"
        with sheet.open("w", newline="", encoding="utf-8") as text:
            writer = csv.DictWriter(text, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
        digest = _keep_pdf(pdf) if pdf else ""
        options = Options(earlier="reissue", decimal_mark=".")
        report = import_file("invoice", "typed-in.csv", sheet, options, by=by, now=now, apply=True)
    if report.errors:
        raise ValidationError([_line_error(error) for error in report.errors])
    invoice = Invoice.objects.get(pk=report.summary["invoices"][0]["id"])
    if pdf:
        Invoice.objects.filter(pk=invoice.pk).update(pdf_name=str(pdf.name)[-200:], pdf_digest=digest)
    return invoice


def _keep_pdf(pdf: "File[Any]") -> str:
    """Store it, and return its digest."""
    digest = hashlib.sha256()
    for chunk in pdf.chunks():
        digest.update(chunk)
    store(stored_file(digest.hexdigest()), pdf.chunks())
    return digest.hexdigest()


def _line_error(error: Mapping[str, Any]) -> str:
    return f"Line {error['row'] - 1}: {error['message']}" if error["row"] else str(error["message"])


def invoice_withdraw(invoice: Invoice, *, by: User | None) -> None:
    """Take it out of all totals. It stays on record, and a closed month gets a correction."""
    with transaction.atomic():
        Installation.objects.select_for_update().get()
        if not Invoice.objects.current().filter(pk=invoice.pk).update(state=Invoice.State.WITHDRAWN):
            raise Conflict("Only the current version of an invoice can be withdrawn.", code="stale")
        audit.log(invoice, "withdrawn", by=by, before={"total": invoice.total})
        start, end = invoice.starts_at, invoice.ends_at
        mark_stale(provider=invoice.provider_id, ends_at__gte=start, starts_at__lte=end)
    invoice.refresh_from_db()
    confirm_runs(invoice.provider_id, (instant(start), instant(end)))
