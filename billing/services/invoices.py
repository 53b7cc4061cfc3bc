"""Storing, manually entering and withdrawing invoices."""

import csv
import hashlib
import os
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime, tzinfo
from decimal import Decimal
from functools import cache, partial
from pathlib import Path
from typing import Any
from uuid import uuid4

from dateutil.relativedelta import relativedelta
from django.core.exceptions import ValidationError
from django.core.files import File
from django.db import transaction

from billing.identity.verdicts import REISSUE, TYPED_IN, Verdict
from billing.lines import unpack_lines
from billing.models import Batch, Invoice, Item
from billing.models.invoices import stored_file
from billing.parsers.staging import StagedInvoice
from billing.services.decisions import decisions_carry
from billing.services.reconciliations import confirm_runs, mark_stale
from core.errors import Conflict
from core.files import store, sync_folder
from core.imports.importers import import_file
from core.imports.tables import Options
from core.models import Installation, User
from core.money import ZERO, total
from core.services import audit
from core.slots import day_of, instant, midnight, to_datetime
from fleet.models import Provider

BATCH_TOTALS = ("fingerprint", "first_at", "last_at", "total", "amortized_total", "num_lines")


def keep_file(path: Path, digest: str, *, is_ours: bool) -> None:
    """A file of our own never changes, so a link to it will do where the file system has links."""
    target = stored_file(digest)
    if is_ours:
        with suppress(OSError):
            target.parent.mkdir(exist_ok=True)
            os.link(path, target)
            sync_folder(target.parent)
    if not target.exists():
        with path.open("rb") as file:
            store(target, iter(lambda: file.read(2**20), b""))


def invoice_store(
    staged: StagedInvoice,
    provider: Provider,
    verdict: Verdict,
    month: date,
    *,
    by: User | None,
    now: datetime,
) -> Invoice:
    """Make the staged lines visible. Call it in the transaction that reached the verdict."""
    stored, kept, replaced = verdict.stored, verdict.kept, verdict.replaced
    is_part = verdict.action == "add"
    if stored and is_part and stored.is_frozen:  # That version stays as it was when its month was closed.
        is_part, kept, replaced = False, list(stored.batches.all()), [stored]
    Invoice.objects.filter(pk__in=[each.pk for each in replaced]).update(state=Invoice.State.REPLACED)
    if stored and is_part:
        invoice = stored
    else:
        invoice = _new_version(staged, provider, verdict, month, now)
        if stored and kept:
            invoice.number, invoice.starts_at, invoice.ends_at = (
                stored.number,
                stored.starts_at,
                stored.ends_at,
            )
            invoice.amortized_total = stored.amortized_total and ZERO
    start, end = _period(staged)
    invoice.starts_at = min(start, invoice.starts_at or start)
    invoice.ends_at = max(end, invoice.ends_at or end)
    numbers = {staged.key.number} if staged.key.number else {*staged.numbers, *invoice.number.split(", ")}
    invoice.number = ", ".join(sorted(numbers - {""}))[:200]
    invoice.total = total([invoice.total, staged.total, *(part.total for part in kept)])
    invoice.num_lines += staged.num_lines + sum(part.num_lines for part in kept)
    if staged.format.has_amortized_cost or invoice.amortized_total is not None:
        amortized = (part.amortized_total for part in kept)
        invoice.amortized_total = total([invoice.amortized_total or ZERO, staged.amortized, *amortized])
    if is_part:  # A worker may be matching it, and keeps its lease in other columns.
        invoice.save(
            update_fields=["starts_at", "ends_at", "number", "total", "num_lines", "amortized_total"]
        )
    else:
        invoice.save()
    for part in kept:
        _copy_batch(part.pk, invoice)
    batch = staged.as_batch()
    batch.invoice = invoice
    batch.save(update_fields=["invoice", *BATCH_TOTALS])
    before = {"total": total(each.total for each in replaced)} if replaced else {}
    action = "got a further part" if verdict.action == "add" else "re-issued" if replaced else "added"
    audit.log(invoice, action, by=by, before=before, after={"total": invoice.total})
    _succeed(invoice, replaced, verdict)
    first, last = to_datetime(staged.first_at), to_datetime(staged.last_at)
    mark_stale(provider=provider, ends_at__gte=first, starts_at__lte=last)
    mark_stale(pk=invoice.pk)
    return invoice


def _new_version(
    staged: StagedInvoice, provider: Provider, verdict: Verdict, month: date, now: datetime
) -> Invoice:
    versions = Invoice.objects.filter(basis=verdict.basis)
    if earlier := verdict.stored or verdict.twin:
        series = earlier.series
        is_taken = versions.current().filter(series=series).exists()
    else:
        series = staged.key.series
        is_taken = versions.filter(series=series).exists()
    if is_taken:  # By the other half of an invoice that was split, or by one that has become another since.
        series = uuid4().hex
    return Invoice(
        provider=provider,
        provider_name=staged.key.provider,
        account=staged.key.account,
        series=series,
        version=versions.filter(series=series).count() + 1,
        format=staged.format.name,
        basis=verdict.basis,
        month=month,
        currency=staged.key.currency,
        total=0,
        num_lines=0,
        is_whole_in_scope=staged.format.is_gpu_cloud,
        is_invented=any("invented" in number.lower() for number in staged.numbers),
        imported_at=now,
    )


def _succeed(invoice: Invoice, replaced: Sequence[Invoice], verdict: Verdict) -> None:
    """Give it the history and the decisions of the invoices whose place it takes."""
    for old in replaced:
        history = Invoice.objects.filter(series=old.series, basis=old.basis)
        if not history.current().exists():
            history.update(series=invoice.series)
        mark_stale(provider=old.provider_id, ends_at__gte=old.starts_at, starts_at__lte=old.ends_at)
    withdrawn = [verdict.twin] if verdict.twin and verdict.twin.basis == invoice.basis else []
    for old in (*replaced, *verdict.donors, *withdrawn):
        if (old.provider_id, old.month) != (invoice.provider_id, invoice.month):
            decisions_carry(old, invoice)


def month_of(staged: StagedInvoice, verdict: Verdict) -> date:
    """The month in which it is charged back. A re-issue keeps it, and with it the decisions."""
    if verdict.stored:
        return verdict.stored.month
    if stated := staged.key.month or staged.stated_month:
        return stated
    zone = _zone(staged)
    first, last = (day_of(at, zone).replace(day=1) for at in (staged.first_at, staged.last_at - 1))
    if first == last:
        return first
    if verdict.twin and first <= verdict.twin.month <= last:
        return verdict.twin.month
    if staged.issued_month:
        return min(max(first, staged.issued_month), last)
    day, amounts = cache(partial(day_of, zone=zone)), defaultdict[date, Decimal](Decimal)
    for lines in Item.objects.filter(batch=staged.batch_id).values_list("lines", flat=True).iterator():
        for line in unpack_lines(lines):
            amounts[day(line.start).replace(day=1)] += abs(line.amount)
    return max(sorted(amounts), key=amounts.__getitem__)


def _zone(staged: StagedInvoice) -> tzinfo:
    return staged.format.month_zone or Installation.load().zone


def _copy_batch(batch_id: int, invoice: Invoice) -> None:
    """Give the new version a copy of the part, so that the earlier version stays whole."""
    part = Batch.objects.get(pk=batch_id)
    items = Item.objects.filter(batch=batch_id).order_by("pk")
    item_ids = list(items.values_list("pk", flat=True))
    part.pk, part.invoice = None, invoice
    part.save(force_insert=True)
    for first in range(0, len(item_ids), 200):
        copies = list(items.filter(pk__in=item_ids[first : first + 200]))
        for item in copies:
            item.pk, item.batch = None, part
        Item.objects.bulk_create(copies)


def _period(staged: StagedInvoice) -> tuple[datetime, datetime]:
    """A numbered sheet covers its own days, or the one month that they lie in."""
    zone = _zone(staged)
    first, last = day_of(staged.first_at, zone), day_of(staged.last_at - 1, zone)
    if staged.key.month or (first.year, first.month) == (last.year, last.month):
        first = staged.key.month or first.replace(day=1)
        last = first + relativedelta(months=1, days=-1)
    return to_datetime(midnight(first, zone)), to_datetime(midnight(last, zone, 1))


def invoice_enter(
    rows: Sequence[Mapping[str, Any]], pdf: "File[Any] | None", *, by: User, now: datetime, earlier: str = ""
) -> Invoice:
    """Import manually entered rows as an invoice sheet. A number that was typed in before is a re-issue.

    If it overlaps another invoice, the error is under `earlier`, which takes replace or add.
    """
    with tempfile.TemporaryDirectory(prefix="gpuplan-") as folder:
        sheet = Path(folder) / "sheet"
        with sheet.open("w", newline="", encoding="utf-8") as text:
            writer = csv.DictWriter(text, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
        digest = _keep_pdf(pdf) if pdf else ""
        options = Options(earlier=earlier or REISSUE, decimal_mark=".")
        report = import_file("invoice", TYPED_IN, sheet, options, by=by, now=now, apply=True)
    if "earlier" in report.questions:
        raise ValidationError({"earlier": [error["message"] for error in report.errors]})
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
