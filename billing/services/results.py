"""Stores and deletes what matching found."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any

from billing.matching import bookings
from billing.matching.allocation import PREPAID, Ledger, MachineResult, payer_of, run_key
from billing.matching.types import ExpectedRun, Machine
from billing.models import Entry, Match, Reconciliation, Subject
from billing.states import COMMITTED, LineKind, Part, Status
from core.bulk import delete_rows, insert_rows
from core.money import ZERO, exact_text, to_fine, total
from core.slots import HOUR

# The values of a model's fields after `reconciliation`, in their order.
Row = tuple[Any, ...]
# Smaller entries count in the parts, and are not listed.
LEAST_LISTED = Decimal("0.005")


def write_hidden(result: Reconciliation, ledger: Ledger) -> None:
    parts = dict.fromkeys(Part, ZERO)
    for (_, part), amount in ledger.entries.items():
        parts[part] += amount
    flagged = defaultdict[str, list[Decimal]](list)
    for outcome in ledger.machines:
        for finding in outcome.machine.findings:
            flagged[finding.flag].append(finding.amount)
    result.estimate = ledger.estimate
    result.assumed = ledger.assumed
    result.own_estimate = ledger.own_estimate
    result.parts = {part: exact_text(amount) for part, amount in parts.items()}
    shared = bookings.sharing(ledger.chargeback)
    charges = bookings.plus(ledger.chargeback, shared)
    result.chargeback, result.itemized = bookings.by_team(charges), bookings.itemized(charges)
    result.shared = bookings.packed(shared)
    result.spend = [
        [day.isoformat(), *rest, *map(exact_text, amounts)] for (day, *rest), amounts in ledger.spend.items()
    ]
    result.flags = {flag: [len(amounts), exact_text(total(amounts))] for flag, amounts in flagged.items()}
    result.to_review = sum(outcome.status == Status.REVIEW for outcome in ledger.machines)
    result.save()
    _insert(Subject, result, _subjects(ledger))
    _insert(Entry, result, _entries(ledger, result.exchange_rate))
    _insert(Match, result, _matches(ledger))


def discard(result: Reconciliation) -> None:
    for model in (Subject, Entry, Match):
        delete_rows(model.objects.filter(reconciliation=result))
    Reconciliation.objects.filter(pk=result.pk).delete()


def _insert(model: type[Subject | Entry | Match], result: Reconciliation, rows: Iterable[Row]) -> None:
    columns = [field.attname for field in model._meta.fields if not field.primary_key]
    insert_rows(model, columns, ((result.pk, *row) for row in rows))


def _entries(ledger: Ledger, exchange_rate: Decimal | None) -> Iterator[Row]:
    entries = dict(ledger.entries)
    for run, is_here in ledger.runs.items():
        if is_here and exchange_rate:  # This part exists only in the installation's currency.
            change = sum(run.planned.values()) * exchange_rate - run.own_planned
            entries[run_key(run), Part.CURRENCY] = to_fine(change)
    for (key, part), amount in entries.items():
        if abs(amount) >= LEAST_LISTED:
            yield key, part.value, f"{amount:f}", abs(float(amount))


def _subjects(ledger: Ledger) -> Iterator[Row]:
    no_findings = (Status.FINE.value, "", "0")
    for outcome in ledger.machines:
        machine = outcome.machine
        size = f"{machine.gpus}×{machine.gpu_type}" if machine.gpus and machine.gpu_type else machine.gpu_type
        about = ", ".join(filter(None, [size, machine.product, machine.region]))
        flags = "".join(f",{finding.flag}," for finding in machine.findings)
        review = (str(outcome.status), flags, f"{machine.flagged:f}")
        details = json.dumps(_details(outcome))
        yield machine.key, "machine", machine.label, about, None, f"{outcome.amount:f}", *review, details
    for group in ledger.groups:
        details = json.dumps({"items": group.item_ids, "payer": group.payer})
        yield group.key, "lines", group.label, group.about, None, f"{group.amount:f}", *no_findings, details
    for run, is_here in ledger.runs.items():
        planned = sum(run.planned.values(), ZERO) if is_here else ZERO
        about = f"Run {run.id}, {run.gpus}×{run.gpu_type}, {run.purchase.replace('_', ' ')}"
        if not run.is_confirmed:
            about += ", assumed"
        yield (run_key(run), "run", run.name, about, run.id, f"{planned:f}", *no_findings, "{}")


def _details(outcome: MachineResult) -> dict[str, Any]:
    machine = outcome.machine
    intervals = machine.intervals
    seconds = sum(each.seconds for each in intervals)
    amount = total(each.amount for each in intervals)
    payers = outcome.payers
    if outcome.charged != outcome.amount:
        payers = payers | {PREPAID: outcome.amount - outcome.charged}
    return (_for_disputes(outcome) if machine.decision else {}) | {
        "items": machine.item_ids,
        "reason": outcome.reason,
        "findings": [
            {"flag": each.flag, "amount": exact_text(each.amount), "text": each.text}
            for each in machine.findings
        ],
        "blamed": sorted({(each.run.id, each.flag) for each in machine.run_findings if each.run}),
        "payers": bookings.by_team(payers),
        "charged": exact_text(outcome.charged),
        "gpu_cost": exact_text(amount),
        # What only the provider can change, in any format.
        "stated": exact_text(outcome.amount + (machine.cover if machine.is_amortized else ZERO)),
        "gpu_billed": exact_text(amount - (ZERO if machine.is_amortized else machine.gpu_cover)),
        "has_id": machine.has_id,
        "rental": machine.rental_id,
        "gpu_type": machine.gpu_type,
        "gpus": machine.gpus,
        "product": machine.product,
        "location": machine.region,
        "purchase": intervals[0].purchase if intervals else "",
        "start": min((each.start for each in intervals), default=None),
        "end": max((each.end for each in intervals), default=None),
        "gpu_hours": seconds / HOUR,
        "rate": exact_text(round(amount * HOUR / seconds, 6)) if seconds else None,
        "lacks_quote": machine.lacks_quote,
    }


def _for_disputes(outcome: MachineResult) -> dict[str, Any]:
    """The machine as it is without its disputes, which are booked on top."""
    flagged = ((payer_of(each.run), each.amount) for each in outcome.machine.run_findings if each.run)
    return {
        "status": outcome.status,
        "charges": bookings.packed(outcome.payers),
        "flagged": bookings.packed(bookings.summed(flagged)),
        "spent_as": outcome.purchase,
    }


def _covers(machine: Machine) -> dict[ExpectedRun, Decimal]:
    """By how much each run's amortized amount exceeds what was billed for it."""
    covers = defaultdict[ExpectedRun, Decimal](Decimal)
    if machine.gpu_cover:
        seconds = sum(each.seconds for each in machine.intervals if each.purchase == COMMITTED)
        for portion in machine.portions:
            if portion.interval.purchase == COMMITTED:
                covers[portion.run] += to_fine(machine.gpu_cover * portion.seconds / seconds)
    return covers


def _matches(ledger: Ledger) -> Iterator[Row]:
    for outcome in ledger.machines:
        machine = outcome.machine
        covers = _covers(machine)
        for run, match in outcome.matches.items():
            billed = match.amount - covers[run]
            extras = (match.extras.get(kind, ZERO) for kind in (LineKind.STORAGE, LineKind.TRANSFER))
            amounts = (f"{each:f}" for each in (match.expected, billed, match.amortized, *extras))
            yield machine.key, run.id, machine.rule.value, outcome.is_doubtful, match.seconds, *amounts
