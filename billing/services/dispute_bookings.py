"""Books disputes and their credits on top of what matching found.

It needs no new match, so it also works in a closed month. That month's entries stay as they are, and the
difference to them is a correction.
"""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from decimal import Decimal

from django.db import transaction

from billing.matching import bookings
from billing.matching.bookings import Amounts, negated, packed, plus, summed, unpacked
from billing.matching.types import MORE_FLAGGED, Payer
from billing.models import Dispute, Invoice, Item, Reconciliation, Subject
from billing.selectors.disputes import credit_items
from billing.selectors.invoices import current_results, decision_on
from billing.selectors.scope import Scope
from billing.states import DisputeState, Remainder, Status
from core.models import Installation
from core.money import ZERO, exactly, shared_out, to_cents, total
from core.services import audit
from core.slots import day_of, instant
from planner.models import Rental

DISPUTED, CREDITED = Payer(None, Remainder.DISPUTED), Payer(None, Remainder.CREDITED)


@transaction.atomic
@exactly()
def disputes_book(provider_id: int, now: datetime) -> None:
    """Bring the provider's disputes and results into line with each other. Doing it again changes nothing."""
    disputes = list(Dispute.objects.filter(provider=provider_id).select_related("invoice").order_by("-pk"))
    if not disputes:
        return
    Installation.objects.select_for_update().get()
    results = list(current_results().filter(invoice__provider=provider_id).defer("spend").order_by("invoice"))
    before = {dispute.pk: audit.values_of(dispute) for dispute in disputes}
    by_machine = _follow_corrections(disputes, results, now)
    credits = _follow_credits(disputes)
    for dispute in disputes:
        if audit.record(dispute, "followed its invoices", by=None, before=before[dispute.pk]):
            dispute.save()
    changes = defaultdict[int, list[tuple[Subject, Amounts]]](list)
    for machine, claims in by_machine.items():
        changes[machine.reconciliation_id].append((machine, _book_machine(machine, claims)))
    groups = Subject.objects.filter(reconciliation__in=results, kind=Subject.Kind.LINES)
    wanted = groups.filter(details__has_key="moves")
    wanted |= groups.filter(reconciliation__invoice__batches__items__in=list(credits))
    for group in Subject.objects.filter(pk__in=wanted.values("pk")):
        amount = total(credits.get(pk, ZERO) for pk in group.details["items"])
        if amount or group.details.get("moves"):
            changes[group.reconciliation_id].append((group, _book_credit(group, amount)))
    for result in results:
        if result.pk in changes:
            _book_result(result, changes[result.pk])


def disputes_book_credits(now: datetime) -> None:
    """Book again where a credit's invoice has been withdrawn, since that starts no match."""
    lost = Dispute.objects.filter(credit_line__batch__invoice__state=Invoice.State.WITHDRAWN)
    for provider_id in {dispute.provider_id for dispute in lost if dispute.credited}:
        disputes_book(provider_id, now)


def _follow_corrections(
    disputes: Sequence[Dispute], results: Sequence[Reconciliation], now: datetime
) -> dict[Subject, list[Dispute]]:
    """Find each dispute's machine, and note what the provider has taken off it. The newest come first."""
    keys = {dispute.subject_key for dispute in disputes}
    subjects = Subject.objects.filter(reconciliation__in=results, key__in=keys)
    machines = {(each.reconciliation_id, each.key): each for each in subjects}
    by_machine = defaultdict[Subject, list[Dispute]](list)
    for dispute in disputes:
        found = ((each, machines.get((each.pk, dispute.subject_key))) for each in _versions(dispute, results))
        versions = sorted(found, key=lambda pair: pair[1] is None)
        if not versions:
            continue
        result, machine = versions[0]
        if machine:
            # What newer disputes have recovered is not recovered again.
            newer = total(each.corrected for each in by_machine[machine])
            stated = machine.details.get("stated") if dispute.is_amortized else None
            lowered = dispute.billed - Decimal(stated or machine.amount)
            if dispute.gpu_billed is not None and "gpu_billed" in machine.details:
                lowered = max(lowered, dispute.gpu_billed - Decimal(machine.details["gpu_billed"]))
            _note_correction(dispute, lowered - newer, now)
            dispute.invoice = result.invoice
            by_machine[machine].append(dispute)
        elif _is_replaced_by(dispute.invoice, result.invoice):
            # Where no line names a machine, this one may still be billed among them.
            names_machines = result.subjects.filter(kind=Subject.Kind.MACHINE, details__has_id=True).exists()
            lowered = dispute.invoice.total - result.invoice.total
            _note_correction(dispute, dispute.amount if names_machines else lowered, now)
    return by_machine


def _is_replaced_by(old: Invoice, new: Invoice) -> bool:
    return old.state == old.State.REPLACED or (old != new and old.series == new.series)


def _versions(dispute: Dispute, results: Sequence[Reconciliation]) -> list[Reconciliation]:
    """The result of its invoice, or else those of the invoices that may have taken its place."""
    old = dispute.invoice
    if old.is_current:
        return [each for each in results if each.invoice_id == old.pk]
    later = [
        each
        for each in results
        if (each.invoice.month, each.invoice.currency) == (dispute.month, dispute.currency)
        and each.invoice.basis == old.basis
        and each.invoice_id > old.pk
    ]
    same = [each for each in later if each.invoice.series == old.series]
    accounts = [each for each in later if each.invoice.account in (old.account, "") or not old.account]
    return same or accounts or (later if old.state == old.State.REPLACED else [])


def _note_correction(dispute: Dispute, lowered: Decimal, now: datetime) -> None:
    dispute.corrected = min(dispute.amount, max(ZERO, lowered))
    if dispute.corrected and not to_cents(dispute.uncorrected):
        dispute.corrected = dispute.amount
    if dispute.is_pending and not dispute.uncorrected:
        dispute.state_before_correction, dispute.state = dispute.state, DisputeState.CREDITED
        dispute.settled_at = now
    elif dispute.state_before_correction and dispute.uncorrected:
        dispute.state, dispute.state_before_correction = dispute.state_before_correction, ""
        dispute.settled_at = None


def _follow_credits(disputes: Sequence[Dispute]) -> dict[int, Decimal]:
    """Find each credit line in the current version of its invoice. Return what is claimed of each."""
    claimed = defaultdict[int, Decimal](Decimal)
    for dispute in reversed(disputes):
        dispute.credited = ZERO
        if line := _current_credit_line(dispute):
            left = -line.amount - claimed[line.pk]
            dispute.credit_line = line
            dispute.credited = max(ZERO, min(dispute.credit_agreed, dispute.uncorrected, left))
            claimed[line.pk] += dispute.credited
    return claimed


def _current_credit_line(dispute: Dispute) -> Item | None:
    if (line := dispute.credit_line) is None or dispute.credit_month is None:
        return None
    items = credit_items(dispute)
    alike = items.filter(batch__invoice__month=dispute.credit_month, resource=line.resource, pk__gt=line.pk)
    return (
        items.filter(pk=line.pk).first()
        or alike.filter(description=line.description).first()
        or next((each for each in alike if each.amount == line.amount), None)
    )


def _book_machine(machine: Subject, disputes: Sequence[Dispute]) -> Amounts:
    """Hold back what is claimed or credited from the machine's payers. Return the change."""
    details = machine.details
    held, credited = total(each.outstanding for each in disputes), total(each.credited for each in disputes)
    if "charges" not in details:
        stored = unpacked(details["payers"])
        if DISPUTED not in stored or (stored[DISPUTED], ZERO) == (held, credited):
            return {}
        # It was matched before results named whose the disputed amount is.
        released = shared_out(stored[DISPUTED], _usual_payers(machine))
        moves = plus(negated(released), {DISPUTED: stored[DISPUTED]})
        details |= {"charges": packed(plus(stored, negated(moves))), "moves": packed(moves)}
        details |= {"flagged": packed(released), "status": Status.ACCEPTED}
    taken = bookings.taken(held + credited, unpacked(details["charges"]), unpacked(details["flagged"]))
    # A credit has to meet its line in full, whatever the machine's payers were charged.
    rest = max(ZERO, total(taken.values()) - credited)
    moves = plus(negated(taken), {CREDITED: credited, DISPUTED: rest})
    moves = plus(moves, {Payer(None, Remainder.PREPAID): -total(moves.values())})
    is_disputed = held and details["reason"] != MORE_FLAGGED
    return _move(machine, moves, Status.DISPUTED if is_disputed else details["status"])


def _book_credit(group: Subject, amount: Decimal) -> Amounts:
    """Set a credit against the amount that was held back for it, so that nobody gets it a second time."""
    if "payer" not in group.details:
        team_id = _team_by_rules(group)
        group.details["payer"] = Payer(team_id, "" if team_id else Remainder.TAX_AND_CREDITS)
    return _move(group, summed([(Payer(*group.details["payer"]), amount), (CREDITED, -amount)]), group.status)


def _move(subject: Subject, moves: Amounts, status: str) -> Amounts:
    change = plus(moves, negated(unpacked(subject.details.get("moves", ()))))
    if change or status != subject.status:
        subject.status = status
        subject.details["moves"] = packed(moves)
        if "payers" in subject.details:
            subject.details["payers"] = bookings.by_team(plus(unpacked(subject.details["payers"]), change))
        subject.save(update_fields=["status", "details"])
    return change


def _book_result(result: Reconciliation, changes: Sequence[tuple[Subject, Amounts]]) -> None:
    to_review = result.subjects.filter(status=Status.REVIEW).count()
    Reconciliation.objects.filter(pk=result.pk).exclude(to_review=to_review).update(to_review=to_review)
    if not any(change for _, change in changes):
        return
    amounts = bookings.stored_amounts(result.chargeback, result.itemized)
    amounts = plus(amounts, negated(unpacked(result.shared)), *(change for _, change in changes))
    shared = bookings.sharing(amounts)
    amounts = plus(amounts, shared)
    result.chargeback, result.itemized = bookings.by_team(amounts), bookings.itemized(amounts)
    result.shared = packed(shared)
    zone = Installation.load().zone
    for subject, change in () if result.invoice.is_frozen else changes:
        details = subject.details
        day = day_of(details.get("start") or instant(result.invoice.starts_at), zone).isoformat()
        what = (details.get("gpu_type", ""), details.get("spent_as", ""))
        for team_id, _, kind, owner_id, project, amount in packed(change):
            result.spend.append([day, team_id, owner_id, project, kind, *what, amount, amount])
    result.save(update_fields=["chargeback", "itemized", "shared", "spend"])


def _usual_payers(machine: Subject) -> Amounts:
    """Weights: an admin's split, or else the machine's runs, or else its rental's or its rules' team."""
    if (decision := decision_on(machine)) and decision.shares:
        return {Payer(int(team_id)): Decimal(share) for team_id, share in decision.shares.items()}
    matches = machine.reconciliation.matches.filter(subject_key=machine.key).select_related("run")
    blamed = {run_id for run_id, _ in machine.details["blamed"]}
    runs = summed(
        (Payer(each.run.team_id, "", "", each.run.owner_id, each.run.project), Decimal(each.gpu_seconds or 1))
        for each in matches
        if each.run_id in blamed or not blamed
    )
    rental = Rental.objects.filter(pk=machine.details["rental"] or 0).first()
    team_id = (rental and rental.team_id) or _team_by_rules(machine)
    return runs or {Payer(team_id, "" if team_id else Remainder.NO_TEAM): Decimal(1)}


def _team_by_rules(subject: Subject) -> int | None:
    item = Item.objects.defer("lines").get(pk=subject.details["items"][0])
    scope = Scope(subject.reconciliation.invoice.provider_id)
    return scope.apply(item.account, item.account_name, item.service, item.tags, item.kind).team_id
