"""A run's estimate beside what was invoiced for it."""

from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal

from django.db.models import QuerySet

from billing.models import Invoice, Match, Subject, Tolerances
from billing.states import Basis, Flag, LineKind
from core.money import ZERO, total
from core.slots import HOUR
from fleet.expected_charges import DISK_KINDS, GPU_KINDS, ChargeKind
from planner.models import Run
from planner.runs.estimates import Estimate, estimates_of, own_total

# The charges that a match has besides GPU time, by its field for them.
EXTRA_KINDS = {"storage": DISK_KINDS, "transfer": (ChargeKind.TRANSFER,)}


@dataclass(frozen=True)
class RunCheck:
    """In the installation's currency."""

    label: str
    expected: Decimal
    billed: Decimal
    verdict: str
    is_fine: bool


@dataclass(frozen=True)
class RunBill:
    estimate: Estimate | None
    matches: list[tuple[Match, Subject]]
    checks: list[RunCheck]


def current_matches() -> QuerySet[Match]:
    return Match.objects.filter(
        reconciliation__is_current=True, reconciliation__invoice__state=Invoice.State.CURRENT
    )


def bill_of(run: Run, now: datetime) -> RunBill:
    estimate = next(iter(estimates_of(Run.objects.filter(pk=run.pk), now)), None)
    rows = current_matches().filter(run=run).defer("reconciliation__spend")
    rows = rows.select_related("reconciliation__invoice__provider")
    matches = list(rows.filter(reconciliation__invoice__basis=Basis.BILLED)) or list(rows)
    subjects = Subject.objects.filter(
        reconciliation__in={match.reconciliation_id for match in matches},
        key__in={match.subject_key for match in matches},
    )
    subjects = subjects.select_related("reconciliation").defer("reconciliation__spend")
    by_key = {(subject.reconciliation_id, subject.key): subject for subject in subjects}
    pairs = [(match, by_key[match.reconciliation_id, match.subject_key]) for match in matches]
    return RunBill(estimate, pairs, _checks(estimate, pairs) if estimate and pairs else [])


def launch_check(run: Run, now: datetime) -> tuple[bool | None, str]:
    checks = bill_of(run, now).checks
    if not checks:
        return None, "No invoice has it yet."
    verdicts = " ".join(f"{check.label}: {check.verdict}." for check in checks)
    return all(check.is_fine for check in checks), verdicts


def _checks(estimate: Estimate, pairs: list[tuple[Match, Subject]]) -> list[RunCheck]:
    def billed(name: str) -> Decimal:
        amounts = (getattr(match, name) * (match.reconciliation.exchange_rate or 0) for match, _ in pairs)
        return sum(amounts, ZERO)

    tolerances = Tolerances.load()
    findings = (finding for _, subject in pairs for finding in subject.details["blamed"])
    flags = {flag for run_id, flag in findings if run_id == estimate.run.pk}
    hours = Decimal(sum(match.gpu_seconds for match, _ in pairs)) / HOUR
    due = total(charge.quantity for charge in estimate.actual if charge.kind == ChargeKind.GPU)
    faults = [Flag(flag).label for flag in (Flag.UNIT, Flag.SPOT, Flag.RATE) if flag in flags]
    if hours < due * Decimal("0.98"):
        faults.append(f"{hours:,.1f} of its {due:,.1f} GPU hours are billed")
    verdict = ". ".join(faults) or f"{hours:,.1f} GPU hours, in the expected unit"
    expected = own_total(estimate.actual, GPU_KINDS)
    checks = [RunCheck("GPU time", expected, billed("gpu_amount"), verdict, is_fine=not faults)]
    for name, kinds in EXTRA_KINDS.items():
        expected, amount = own_total(estimate.actual, kinds), billed(name)
        tolerance = max(tolerances.least_amount, expected * tolerances.rate_percent / 100)
        is_fine = abs(amount - expected) <= tolerance
        if is_fine:
            verdict = "As expected"
        elif not amount:
            verdict = "No line of its machines has it"
        else:
            verdict = "It differs" if expected else "Not expected"
        if expected or amount:
            checks.append(RunCheck(LineKind(name).label, expected, amount, verdict, is_fine))
    return checks
