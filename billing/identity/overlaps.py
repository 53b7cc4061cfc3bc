"""Whether two invoices, stored or in a file, are one, or may charge for the same thing."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, timedelta, tzinfo
from decimal import Decimal
from difflib import SequenceMatcher
from functools import cached_property, lru_cache

from billing.identity.footprints import Footprint, joined, read_footprint
from billing.models import Batch, Invoice
from billing.parsers.formats import InvoiceFormat
from billing.parsers.providers import UNNAMED
from billing.parsers.registry import PARSERS
from billing.parsers.staging import StagedInvoice, fingerprint, number_words
from core.imports.formats import plain
from core.money import total
from core.slots import DAY, Instant

REVISION = re.compile(r"(r|rev|v|c|k|corr|corrected|korr|reissue)\d*|[a-z]")


@dataclass(eq=False)
class Side:
    """One side of a comparison. `period` is the month that its file covers, wherever it is charged back."""

    provider: str
    account: str
    period: date | None
    numbers: frozenset[str]
    currency: str
    basis: str
    format: InvoiceFormat
    total: Decimal
    batches: Sequence[Batch]

    @classmethod
    def of_file(cls, staged: StagedInvoice, basis: str) -> "Side":
        key, numbers = staged.key, frozenset(staged.numbers)
        heading = (key.provider, key.account, key.month, numbers, key.currency)
        return cls(*heading, basis, staged.format, staged.total, [staged.as_batch()])

    @classmethod
    def of_stored(cls, invoice: Invoice) -> "Side":
        invoice_format = PARSERS[invoice.format].format
        is_numbered = invoice_format.is_keyed_by_number and invoice.number
        numbers = frozenset([invoice.number] if is_numbered else filter(None, invoice.number.split(", ")))
        period = None if is_numbered else (invoice.starts_at + timedelta(days=1)).date().replace(day=1)
        heading = (invoice.provider.name, invoice.account, period, numbers, invoice.currency)
        return cls(*heading, invoice.basis, invoice_format, invoice.total, list(invoice.batches.all()))

    @cached_property
    def first_at(self) -> Instant:
        return min((batch.first_at for batch in self.batches), default=0)

    @cached_property
    def last_at(self) -> Instant:
        return max((batch.last_at for batch in self.batches), default=0)

    @cached_property
    def words(self) -> set[tuple[str, ...]]:
        return {tuple(number_words(number)) for number in self.numbers}

    @cached_property
    def payer(self) -> str:
        """Empty also where the account is only the name of a file that said nothing else."""
        return plain(self.account).lstrip("0") if "payer" in self.format.keys or self.format.provider else ""

    @cached_property
    def identity(self) -> tuple[object, ...]:
        """Equal for the versions and parts of one invoice. The provider's name is its present one."""
        account = plain(self.account).lstrip("0") if self.provider == UNNAMED else self.payer
        return (self.provider, account, self.period or frozenset(self.words), self.currency)

    @cached_property
    def fingerprints(self) -> set[tuple[str, Decimal]]:
        """Of all its lines, and of each part. A correction may change nothing but the amortized cost."""
        parts = {(batch.fingerprint, batch.amortized_total) for batch in self.batches}
        whole = fingerprint(*(int(batch.fingerprint, 16) for batch in self.batches))
        return parts | {(whole, total(batch.amortized_total for batch in self.batches))}


class Overlaps:
    """Compares sides. A batch never changes, so what is read of one is kept."""

    def __init__(self, zone: tzinfo) -> None:
        self.zone = zone
        self.footprints: dict[tuple[int, ...], Footprint] = {}

    def footprint(self, side: Side, batches: Sequence[Batch] = ()) -> Footprint:
        """Of the side, or of some of its batches."""
        ids = tuple(batch.pk for batch in batches or side.batches)
        if ids not in self.footprints:
            if len(ids) == 1:
                self.footprints[ids] = read_footprint(ids[0], side.format.month_zone or self.zone)
            else:
                self.footprints[ids] = joined(
                    self.footprint(side, [each]) for each in batches or side.batches
                )
        return self.footprints[ids]

    def reason(self, one: Side, other: Side) -> str:
        """Why they may charge for the same thing. Empty if nothing says so."""
        is_near = not _are_apart(one, other)
        if not is_near and not (one.words and other.words):
            return ""
        is_other_payer = one.payer and other.payer and one.payer != other.payer
        is_other_account = is_other_payer and one.format is other.format
        is_alike = not is_other_account and may_be_one_provider(one.provider, other.provider)
        if is_alike and one.currency == other.currency and _share_number(one, other):
            return "the same number"
        if not is_near:
            return ""
        ours, theirs = self.footprint(one), self.footprint(other)
        # A few hours around midnight are one day in UTC and another in the installation's zone.
        is_across_midnight = ours.all_days.isdisjoint(theirs.all_days) and _is_one_within_other(one, other)
        if ours.shares_machine_days(theirs, any_day=is_across_midnight and one.format is not other.format):
            return "the same machines on the same days"
        if is_other_account or not (ours.all_days & theirs.all_days or _is_one_within_other(one, other)):
            return ""
        if one.currency != other.currency:
            is_unnamed = not ours.has_ids and not theirs.has_ids
            is_repeated = is_alike and is_unnamed and ours.has_use and ours.share_of_lines_in(theirs) == 1
            return "the same lines in another currency" if is_repeated else ""
        if _share_number(one, other) and not (ours.has_ids and theirs.has_ids):
            return "the same number"
        is_as_much = one.total and abs(one.total - other.total) <= abs(one.total) / 1000
        if is_as_much and (
            one.format is not other.format if is_alike else not (ours.has_ids and theirs.has_ids)
        ):
            return "the same total for the same days"
        fewest = min(ours.charges.total(), theirs.charges.total())
        if 2 * (ours.unnamed_charges & theirs.unnamed_charges).total() > fewest:
            return "the same amounts on the same days"
        is_summary = (
            ours.has_use and theirs.has_use and (_is_summary(one, ours) or _is_summary(other, theirs))
        )
        if is_alike and (ours.shares_unnamed_days(theirs) or (is_summary and one.format is not other.format)):
            return "lines for the same days that no machine id tells apart"
        return ""


@lru_cache(maxsize=10_000)
def may_be_one_provider(name: str, other: str) -> bool:
    """Such as `Cloudco` and `CloudCo GmbH`, or any provider and none."""
    if UNNAMED in (name, other):
        return True
    short, long = sorted((plain(name), plain(other)), key=len)
    return (
        short == long or (len(short) > 2 and short in long) or SequenceMatcher(a=short, b=long).ratio() > 0.8
    )


def _is_one_within_other(one: Side, other: Side) -> bool:
    return (one.first_at - other.first_at) * (one.last_at - other.last_at) <= 0


def _are_apart(one: Side, other: Side) -> bool:
    """One follows the other. Within a day they may still be the same hours, misdated."""
    gap = max(one.first_at - other.last_at, other.first_at - one.last_at)
    is_next_month = bool(one.period and other.period and one.period != other.period)
    return gap == 0 or gap >= DAY or (gap > 0 and is_next_month)


def _share_number(one: Side, other: Side) -> bool:
    """Also where one is the other with the mark of a revision, as C-1001-R1 is."""
    for ours in one.words:
        for theirs in other.words:
            short, long = sorted((ours, theirs), key=len)
            rest = "".join(long[len(short) :])
            if short and long[: len(short)] == short and (not rest or REVISION.fullmatch(rest)):
                return True
    return False


def _is_summary(side: Side, footprint: Footprint) -> bool:
    """People wrote it, and named no machine, so its lines may stand for any of an export's."""
    return side.format.is_free_text and not footprint.has_ids
