"""Whether each invoice in a file is new, known, a re-issue, or a further part of a stored one."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Literal

from billing.identity.overlaps import Overlaps, Side, may_be_one_provider
from billing.models import Batch, Invoice
from billing.parsers.providers import UNNAMED
from billing.parsers.staging import StagedInvoice
from core.slots import DAY
from fleet.models import Provider

Action = Literal["new", "known", "replace", "add"]
REPLACE, ADD, REISSUE = "replace", "add", "reissue"
TYPED_IN = "typed-in.csv"  # the file name of a manual entry


@dataclass
class Verdict:
    """While there is a question, it holds what the answer `replace` would do."""

    basis: str
    action: Action = "new"
    stored: Invoice | None = None  # that it is, joins or succeeds
    replaced: list[Invoice] = field(default_factory=list)
    kept: list[Batch] = field(default_factory=list)  # the stored parts that the new version has too
    doubts: dict[Invoice, str] = field(default_factory=dict)  # what it overlaps, and how
    is_asked: bool = False
    is_own: bool = False  # `stored` has the same provider, account, currency, and month or number
    donors: list[Invoice] = field(default_factory=list)  # others whose decisions it takes over
    twin: Invoice | None = None  # the same invoice, withdrawn or on the other basis
    later: Invoice | None = None  # the current version, if it is known as a replaced one

    @property
    def dropped_batches(self) -> list[Batch]:
        return [part for each in self.replaced for part in each.batches.all() if part not in self.kept]


class Judge:
    """Judges a file's invoices together, against the invoices that are stored at this moment.

    `choice` is replace, add or empty. A manual entry says reissue: it replaces one with its number unasked.
    """

    def __init__(self, bases: Mapping[StagedInvoice, str], choice: str, overlaps: Overlaps) -> None:
        self.choice = choice
        self.overlaps = overlaps
        self.sides = {staged: Side.of_file(staged, basis) for staged, basis in bases.items()}
        self.verdicts = {staged: Verdict(basis) for staged, basis in bases.items()}
        invoices = Invoice.objects.select_related("provider").prefetch_related("batches").order_by("-pk")
        self.stored = {invoice: Side.of_stored(invoice) for invoice in invoices}
        self.current = [invoice for invoice in self.stored if invoice.is_current]
        self.live_series = {(invoice.series, invoice.basis): invoice for invoice in self.current}
        self.providers = set(Provider.objects.values_list("name", flat=True))
        self.held: set[Invoice] = set()  # which the file has, as they are or with a further part
        self.gone: set[Invoice] = set()  # which it replaces

    def judge(self) -> dict[StagedInvoice, Verdict]:
        unknown = [staged for staged in self.sides if not self._recognise(staged)]
        for staged in unknown:
            self._compare_with_own(staged)
        reissued = set(self.gone)
        for staged in unknown:
            self._find_rivals(staged, reissued)
        for staged in unknown:
            self._find_moved_away(staged)
        is_any_asked = any(verdict.doubts for verdict in self.verdicts.values())
        for staged in unknown:
            self._apply_choice(staged, may_overrule=not is_any_asked)
        for staged in unknown:
            self._succeed_nearest(staged)
        for staged in unknown:
            self._find_donors(staged)
        return self.verdicts

    def _recognise(self, staged: StagedInvoice) -> bool:
        """Whether a stored version, or a part of one, has just these lines."""
        side, verdict = self.sides[staged], self.verdicts[staged]
        # Replacing the current version with an earlier one restores that.
        may_be_earlier = self.choice not in (REPLACE, REISSUE)
        for invoice in (*self.current, *(self.stored if may_be_earlier else ())):
            other = self.stored[invoice]
            if side.fingerprints.isdisjoint(other.fingerprints) or not self._is_same(side, other):
                continue
            if invoice.state != Invoice.State.WITHDRAWN and (invoice.series, side.basis) in self.live_series:
                verdict.action, verdict.stored = "known", invoice
                verdict.later = None if invoice.is_current else self.live_series[invoice.series, side.basis]
                self.held.add(invoice)
                return True
        return False

    def _is_same(self, side: Side, other: Side) -> bool:
        """Whether nothing in their headings tells apart two sides with the same lines."""
        if (side.basis, side.currency) != (other.basis, other.currency):
            return False
        is_listed = side.words <= other.words or min(side.numbers) in ", ".join(sorted(other.numbers))
        if not is_listed or (side.payer and other.payer and side.payer != other.payer):
            return False
        if side.identity == other.identity:
            return True
        if self.choice in (REPLACE, ADD):
            return False
        if side.provider == other.provider != UNNAMED:
            return True
        # Two providers may well charge the same for a day, but not under one number or for one machine.
        is_nameless = side.provider == UNNAMED or side.provider not in self.providers
        if not is_nameless or (other.provider == UNNAMED and side.provider != UNNAMED):
            return False
        is_alike = may_be_one_provider(side.provider, other.provider)
        return bool(side.words) or is_alike or self.overlaps.footprint(side).has_ids

    def _compare_with_own(self, staged: StagedInvoice) -> None:
        """Compare it with the current invoice of the same provider, account, currency and month or number."""
        side, verdict = self.sides[staged], self.verdicts[staged]
        twins = [invoice for invoice, other in self.stored.items() if other.identity == side.identity]
        own = [invoice for invoice in twins if invoice.is_current and invoice.basis == side.basis]
        if not own:
            verdict.twin = next((each for each in twins if each.state != Invoice.State.REPLACED), None)
            return
        invoice = verdict.stored = max(own, key=lambda each: self._covered(each, side)) if own[1:] else own[0]
        other, verdict.is_own = self.stored[invoice], True
        is_apart = side.first_at >= other.last_at or side.last_at <= other.first_at
        is_typed_again = self.choice == REISSUE and bool(staged.key.number)
        if is_typed_again and all(part.source.name == TYPED_IN for part in other.batches):
            verdict.action = "replace"
        elif not staged.key.number and is_apart and not self._repeats(side, other):
            verdict.action = "add"
        elif not is_typed_again and (kept := self._untouched_parts(staged, other)) is not None:
            verdict.action, verdict.kept = "replace", kept
        else:
            # Other lines for the same days may be a further part, or the same use exported in another way.
            verdict.action = "add"
            verdict.doubts[invoice] = "the same number" if staged.key.number else "the same month"
            return
        if verdict.action == "add":
            self.held.add(invoice)
        else:
            self._replace(verdict, invoice)

    def _repeats(self, side: Side, other: Side) -> bool:
        """Whether a part for other hours has a machine and a day of the stored parts."""
        gap = max(side.first_at - other.last_at, other.first_at - side.last_at)
        footprint = self.overlaps.footprint
        return 0 < gap < DAY and footprint(side).share_of_days_in(footprint(other)) > 0

    def _untouched_parts(self, staged: StagedInvoice, other: Side) -> list[Batch] | None:
        """The stored parts that it leaves alone, if it is plainly a re-issue of the others."""
        side, footprint = self.sides[staged], self.overlaps.footprint
        ours = footprint(side)
        shares = {part: footprint(other, [part]).share_of_lines_in(ours) for part in other.batches}
        touched = [part for part in other.batches if shares[part]]
        kept = [part for part in other.batches if not shares[part]]
        if not touched or (side.words and other.words and side.words.isdisjoint(other.words)):
            return None
        is_whole = all(
            shares[part] >= 0.5 and side.first_at <= part.first_at + DAY and side.last_at >= part.last_at
            for part in touched
        )
        if not is_whole:
            return [] if staged.key.number else None
        for part in kept:
            theirs = footprint(other, [part])
            if theirs.shares_machine_days(ours) and not theirs.shares_machine_days(footprint(other, touched)):
                return None
        return kept

    def _find_rivals(self, staged: StagedInvoice, reissued: set[Invoice]) -> None:
        """Note the other invoices that it overlaps, but for those that its stored version was kept beside."""
        side, verdict = self.sides[staged], self.verdicts[staged]
        earlier = self.stored[verdict.stored] if verdict.stored else None
        for invoice in self.current:
            other = self.stored[invoice]
            if invoice == verdict.stored or invoice in reissued or other.basis != side.basis:
                continue
            reason = self.overlaps.reason(side, other)
            is_settled = earlier and reason and self.overlaps.reason(earlier, other) == reason
            if is_settled and (verdict.action == "replace" or reason == "the same number"):
                continue
            if reason and not (invoice in self.held and reason == "the same number"):
                verdict.doubts[invoice] = reason

    def _find_moved_away(self, staged: StagedInvoice) -> None:
        """A month of the earlier file is missing from this one if all its lines have got other dates."""
        verdict = self.verdicts[staged]
        earlier = {*verdict.replaced, *verdict.doubts}
        sources = {part.source_id for invoice in earlier for part in self.stored[invoice].batches}
        met = self.held | self.gone | {each for other in self.verdicts.values() for each in other.doubts}
        for invoice in self.current:
            other = self.stored[invoice]
            if invoice in met or other.period is None or other.currency != staged.key.currency:
                continue
            if all(part.source_id in sources for part in other.batches):
                gained = self._charges(self.sides[staged]) - self._charges(
                    *map(self.stored.__getitem__, earlier)
                )
                if self._charges(other) <= gained:
                    verdict.doubts[invoice] = "the same lines under other dates"

    def _apply_choice(self, staged: StagedInvoice, *, may_overrule: bool) -> None:
        """An answer is for the invoices that were asked about. If there are none, it overrules."""
        side, verdict = self.sides[staged], self.verdicts[staged]
        own = verdict.stored
        if not verdict.doubts:
            if own and may_overrule and self.choice == ADD:
                verdict.action, verdict.replaced, verdict.kept = "add", [], []
            elif own and may_overrule and self.choice == REPLACE and not self._has_moved_in(staged):
                verdict.kept = []
                self._replace(verdict, own)
            return
        verdict.is_asked = self.choice not in (REPLACE, ADD)
        if self.choice == ADD:
            return
        for invoice, reason in verdict.doubts.items():
            if invoice == own:
                if not self._has_moved_in(staged):
                    self._replace(verdict, invoice)
            elif reason.endswith(("dates", "number")) or self._covered(invoice, side) >= 0.5:
                self._replace(verdict, invoice)

    def _succeed_nearest(self, staged: StagedInvoice) -> None:
        """Settle which invoice it succeeds, where it overlaps only a little of each, or shares one."""
        side, verdict = self.sides[staged], self.verdicts[staged]
        if self.choice == ADD or not verdict.doubts:
            return
        footprint = self.overlaps.footprint
        if verdict.action == "new":
            shares = {
                each: footprint(side).share_of_days_in(footprint(self.stored[each]))
                for each in verdict.doubts
            }
            nearest = max(shares, key=shares.__getitem__)
            # The answer may be meant for another of the file's invoices, and must not cost a whole month.
            if nearest not in self.held and (shares[nearest] >= 0.5 or not self.gone):
                self._replace(verdict, nearest)
        if verdict.replaced and verdict.stored is None:
            verdict.stored = max(
                verdict.replaced,
                key=lambda each: (self._covered(each, side) > 0, abs(each.total), -each.month.toordinal()),
            )

    def _find_donors(self, staged: StagedInvoice) -> None:
        """Decisions follow a machine that has moved here from an invoice that the file replaces."""
        side, verdict = self.sides[staged], self.verdicts[staged]
        footprint = self.overlaps.footprint
        for other, theirs in self.verdicts.items():
            for invoice in theirs.replaced if other is not staged else ():
                if invoice in verdict.replaced or invoice.provider.name != side.provider:
                    continue
                before, ours = footprint(self.stored[invoice]), footprint(side)
                left = before.days.keys() - footprint(self.sides[other]).days.keys()
                if not left.isdisjoint(ours.days) and invoice not in verdict.donors:
                    verdict.donors.append(invoice)

    def _replace(self, verdict: Verdict, invoice: Invoice) -> None:
        if verdict.action == "add" and invoice != verdict.stored and verdict.stored:
            # A further part that replaces another invoice makes a new version of its own.
            if verdict.stored not in verdict.replaced:
                verdict.replaced.append(verdict.stored)
            verdict.kept = list(self.stored[verdict.stored].batches)
        verdict.action = "replace"
        if invoice not in verdict.replaced:
            verdict.replaced.append(invoice)
        self.gone.add(invoice)

    def _has_moved_in(self, staged: StagedInvoice) -> bool:
        """Whether all its lines have left the file's other invoices, so that it says nothing of its month."""
        others = [each for each in self.sides if each is not staged and self.verdicts[each].stored]
        earlier = {self.verdicts[each].stored for each in others}
        lost = self._charges(*(self.stored[each] for each in earlier if each))
        lost -= self._charges(*(self.sides[each] for each in others))
        own = self.verdicts[staged].stored
        is_moved = own and others and self._charges(self.sides[staged]) <= lost
        return bool(is_moved and own and not self._covered(own, self.sides[staged]))

    def _covered(self, invoice: Invoice, side: Side) -> float:
        return self.overlaps.footprint(self.stored[invoice]).share_of_days_in(self.overlaps.footprint(side))

    def _charges(self, *sides: Side) -> Counter[tuple[str, Decimal]]:
        return sum((self.overlaps.footprint(side).charges for side in sides), Counter())
