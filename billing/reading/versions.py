"""Whether a bill in a file is new, known, a re-issue, or a further part of one that is stored."""

from dataclasses import dataclass
from typing import Literal

from billing.models import Batch, Invoice
from billing.reading.formats import OUR_SHEET
from billing.reading.gathering import Bill
from core.errors import Conflict
from core.slots import HOUR

Action = Literal["new", "known", "replace", "add", "ask"]


@dataclass(frozen=True)
class Verdict:
    action: Action
    stored: Invoice | None = None


def fingerprint(*sums: int) -> str:
    return f"{sum(sums) % 2**64:x}"


def verdict_on(bill: Bill, basis: str, wish: str) -> Verdict:
    """`wish` is the uploader's word on the earlier file: replace, add or nothing."""
    versions = Invoice.objects.filter(series=bill.heading.series, basis=basis).exclude(
        state=Invoice.State.WITHDRAWN
    )
    versions = versions.prefetch_related("batches").order_by("-version")
    current = next((version for version in versions if version.is_current), None)
    for version in versions:
        sums = [int(batch.fingerprint, 16) for batch in version.batches.all()]
        has_lines = fingerprint(bill.fingerprint) in (fingerprint(*sums), *map(fingerprint, sums))
        is_restored = wish == "replace" and not version.is_current
        if (
            current
            and has_lines
            and not is_restored
            and (not bill.numbers or min(bill.numbers) in version.number)
        ):
            return Verdict("known", version)
    if current is None:
        return Verdict("new")
    batches = list(current.batches.all())
    if any(batch.pk not in bill.earlier for batch in batches):
        raise Conflict("Another file of this bill was imported meanwhile. Read this one again.", code="stale")
    return Verdict("replace" if wish == "replace" else "add" if wish else _judged(bill, batches), current)


def _judged(bill: Bill, batches: list[Batch]) -> Action:
    first, last = min(batch.first_at for batch in batches), max(batch.last_at for batch in batches)
    shares = [len(bill.found.intersection(batch.sample)) / len(batch.sample) for batch in batches]
    if min(shares) >= 0.5 and bill.first_at <= first + 24 * HOUR:
        return "replace"
    if bill.format is OUR_SHEET and bill.heading.number:
        return "replace" if any(shares) else "ask"
    # Other lines for the same days may be a further part, or the same use exported in another way.
    return "add" if bill.first_at >= last or bill.last_at <= first else "ask"
