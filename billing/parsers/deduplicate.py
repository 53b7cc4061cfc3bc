"""Whether an invoice in a file is new, known, a re-issue, or a further part of a stored one."""

from dataclasses import dataclass
from typing import Literal

from billing.models import Batch, Invoice
from billing.parsers.staging import StagedInvoice
from core.errors import Conflict
from core.slots import DAY, instant

Action = Literal["new", "known", "replace", "add", "ask"]


@dataclass(frozen=True)
class DuplicateCheck:
    """`kept` are the stored parts that a re-issue of another part leaves as they are."""

    action: Action
    stored: Invoice | None = None
    kept: tuple[Batch, ...] = ()


def fingerprint(*sums: int) -> str:
    return f"{sum(sums) % 2**64:x}"


def check_duplicate(staged: StagedInvoice, basis: str, choice: str) -> DuplicateCheck:
    """Compare it with the stored versions. `choice` is replace, add or empty; a manual entry says reissue."""
    series = Invoice.objects.filter(series=staged.key.series, basis=basis)
    versions = series.exclude(state=Invoice.State.WITHDRAWN).prefetch_related("batches").order_by("-version")
    current = next((version for version in versions if version.is_current), None)
    if current is None:
        if choice != "add" and (other := _in_other_format(staged, basis)):
            return DuplicateCheck("replace" if choice == "replace" else "ask", other)
        return DuplicateCheck("new")
    # Replacing the current version with an earlier one restores that.
    for version in [current] if choice in ("replace", "reissue") else versions:
        sums = [int(batch.fingerprint, 16) for batch in version.batches.all()]
        has_lines = fingerprint(staged.fingerprint) in (fingerprint(*sums), *map(fingerprint, sums))
        if has_lines and (not staged.numbers or min(staged.numbers) in version.number):
            return DuplicateCheck("known", version)
    batches = list(current.batches.all())
    if any(batch.pk not in staged.stored_batch_ids for batch in batches):
        raise Conflict(
            "Another file of this invoice was imported meanwhile. Read this one again.", code="stale"
        )
    if choice:
        return DuplicateCheck("add" if choice == "add" else "replace", current)
    return _compare_parts(staged, current, batches)


def _in_other_format(staged: StagedInvoice, basis: str) -> Invoice | None:
    """What may be the same invoice in another format, such as one entered by hand before its file came."""
    key = staged.key
    others = Invoice.objects.current().filter(provider__name=key.provider, currency=key.currency, basis=basis)
    for other in others.exclude(format=staged.format.name):
        overlaps = instant(other.starts_at) < staged.last_at and instant(other.ends_at) > staged.first_at
        is_as_much = staged.total and abs(other.total - staged.total) <= abs(staged.total) / 1000
        if (overlaps and is_as_much) or staged.numbers & set(other.number.split(", ")):
            return other
    return None


def _compare_parts(staged: StagedInvoice, current: Invoice, batches: list[Batch]) -> DuplicateCheck:
    shared = staged.shared_hashes
    shares = {batch: len(shared.intersection(batch.sample)) / len(batch.sample) for batch in batches}
    touched = [batch for batch in batches if shares[batch]]
    numbers = staged.numbers
    is_renumbered = numbers and current.number and numbers.isdisjoint(current.number.split(", "))
    is_reissue = touched and all(
        shares[batch] >= 0.5 and staged.first_at <= batch.first_at + DAY and staged.last_at >= batch.last_at
        for batch in touched
    )
    if is_reissue and not is_renumbered:
        return DuplicateCheck("replace", current, tuple(batch for batch in batches if not shares[batch]))
    if staged.key.number:
        return DuplicateCheck("replace" if touched else "ask", current)
    # Other lines for the same days may be a further part, or the same use exported in another way.
    first, last = min(batch.first_at for batch in batches), max(batch.last_at for batch in batches)
    return DuplicateCheck("add" if staged.first_at >= last or staged.last_at <= first else "ask", current)
