"""Books each amount of an invoice twice: to a part of the waterfall, and to whoever pays."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from typing import Any

from billing.matching.currencies import RunsByCurrency
from billing.matching.findings import is_duplicate, released_at, seconds_after
from billing.matching.run_hours import RunHours
from billing.matching.types import MORE_FLAGGED, ExpectedRun, Interval, Machine, MatchLimits, Payer, Span
from billing.states import COMMITTED, ON_DEMAND, PART_BY_KIND, LineKind, Part, Remainder, Status
from core.money import ZERO, shared_out, to_fine

CONFIRMING_SHARE = 0.9  # An invoice confirms a run if it has this share of the run's hours.
ESTIMATED_EXTRAS = (LineKind.STORAGE, LineKind.TRANSFER)
PREPAID = Payer(None, Remainder.PREPAID)


@dataclass
class RunCharges:
    """What one machine was billed for one run."""

    seconds: int = 0
    expected: Decimal = ZERO
    amount: Decimal = ZERO
    amortized: Decimal = ZERO
    extras: dict[str, Decimal] = field(default_factory=dict)


@dataclass
class MachineResult:
    """A machine with its review status, its runs' charges and its payers."""

    machine: Machine
    amount: Decimal
    matches: dict[ExpectedRun, RunCharges]
    status: str = Status.FINE
    reason: str = ""
    purchase: str = ""
    payers: dict[Payer, Decimal] = field(default_factory=dict)

    @property
    def charged(self) -> Decimal:
        """Its amortized cost, which its payers share."""
        return self.amount + self.machine.cover + self.machine.stated_cover

    @property
    def is_doubtful(self) -> bool:
        return bool(self.machine.doubt) and self.reason == self.machine.doubt


@dataclass
class LineGroup:
    """Lines that belong to no machine."""

    key: str
    label: str
    about: str
    part: Part
    payer: Payer
    amount: Decimal = ZERO
    credits: Decimal = ZERO  # its negative items, as a positive amount
    cover: Decimal = ZERO  # amortized less billed cost
    item_ids: list[int] = field(default_factory=list)
    days: dict[date, list[Decimal]] = field(default_factory=dict)


def run_key(run: ExpectedRun) -> str:
    return f"run-{run.id}"


def payer_of(run: ExpectedRun) -> Payer:
    return Payer(run.team_id, job_kind=run.kind, owner_id=run.owner_id, project=run.project)


class Ledger:
    """One invoice's bookings. `estimate` and all entries add up to its total, and so does `chargeback`."""

    def __init__(self, period: Span, limits: MatchLimits, currency: str) -> None:
        self.currency = currency
        self.period = period
        self.limits = limits
        self.estimate = self.assumed = self.own_estimate = ZERO
        self.entries: defaultdict[tuple[str, Part], Decimal] = defaultdict(Decimal)
        self.chargeback: defaultdict[Payer, Decimal] = defaultdict(Decimal)
        self.spend: dict[tuple[Any, ...], list[Decimal]] = {}
        self.machines: list[MachineResult] = []
        self.groups: list[LineGroup] = []
        self.runs: dict[ExpectedRun, bool] = {}  # whether its estimate is on this invoice

    def book_group(self, group: LineGroup) -> None:
        self.groups.append(group)
        self.entries[group.key, group.part] += group.amount
        self.chargeback[group.payer] += group.amount
        self.book_cover(group.payer, group.cover)
        purchase = COMMITTED if group.part == Part.COMMITMENTS else ""
        self._spend(group.days, [{group.payer: group.amount}] * 2, "", purchase)

    def book_cover(self, payer: Payer, amount: Decimal) -> None:
        """Charge amortized cost beyond the billed one, out of what was paid in advance."""
        self.chargeback[payer] += amount
        self.chargeback[PREPAID] -= amount

    def book_machine(self, machine: Machine) -> None:
        outcome = MachineResult(machine, sum((billed for billed, _ in machine.days.values()), ZERO), {})
        self.machines.append(outcome)
        for interval, run, seconds, expected, amount in machine.portions:
            part = Part.COMMITMENTS if COMMITTED in (run.purchase, interval.purchase) else Part.RATE
            self.entries[machine.key, part] += amount - expected
            match = outcome.matches.setdefault(run, RunCharges())
            match.seconds += seconds
            match.expected += expected
            match.amount += amount
            amortized = to_fine(interval.amortized * seconds / interval.seconds)
            # An invoice that does not say what covered hours are worth has not made them free.
            match.amortized += expected if not amortized and interval.purchase == COMMITTED else amortized
        self.entries[machine.key, Part.COMMITMENTS] -= machine.cover
        self._book_unexplained(machine)
        self._book_extras(outcome)
        outcome.status, outcome.reason = self._status(outcome)
        outcome.payers = _payers(outcome)
        for payer, amount in outcome.payers.items():
            self.chargeback[payer] += amount
        self.chargeback[PREPAID] += outcome.amount - outcome.charged
        purchases = [each.purchase or ON_DEMAND for each in machine.intervals]
        users = defaultdict[Payer, Decimal](Decimal)
        if COMMITTED in purchases:  # Then amortized cost goes by use, since nothing may be billed.
            for run, match in outcome.matches.items():
                users[payer_of(run)] += match.seconds
        outcome.purchase = machine.portions[0].run.purchase if machine.portions else next(iter(purchases), "")
        payers = (outcome.payers, users or outcome.payers)
        self._spend(machine.days, payers, machine.gpu_type, outcome.purchase)

    def _book_unexplained(self, machine: Machine) -> None:
        """Book the GPU time that no run accounts for."""
        self.entries[machine.key, Part.NEVER_RUN] += machine.duplicate_extras
        if machine.rented:
            part = Part.IDLE
        elif machine.portions and machine.has_id:
            # Until someone confirms a run's times, more hours on its machine are likelier its own than idle.
            part = Part.IDLE if any(run.is_confirmed for run in machine.runs) else Part.HOURS
        else:
            part = Part.NEVER_RUN
        for interval in machine.intervals:
            never_run = _never_run(machine, interval)
            self.entries[machine.key, Part.NEVER_RUN] += never_run
            self.entries[machine.key, part] += interval.amount_left - never_run

    def _book_extras(self, outcome: MachineResult) -> None:
        """Storage and transfer are set against the estimates of the machine's runs."""
        machine = outcome.machine
        seconds = {run: match.seconds for run, match in outcome.matches.items()}
        weights = seconds or dict.fromkeys(machine.linked, 1)
        for kind, amount in machine.extras.items():
            if not (weights and kind in ESTIMATED_EXTRAS):
                self.entries[machine.key, PART_BY_KIND[kind]] += amount
                continue
            for run, share in shared_out(amount, weights).items():
                outcome.matches.setdefault(run, RunCharges()).extras[kind] = share
                self.runs.setdefault(run, False)
                self.entries[run_key(run), PART_BY_KIND[kind]] += share

    def _status(self, outcome: MachineResult) -> tuple[str, str]:
        """The machine's review status, and the reason for it where its findings give none."""
        machine = outcome.machine
        decision = machine.decision
        if decision and decision.status != Status.REVIEW:
            margin = self.limits.least_amount / 2
            if any(each.amount > decision.seen.get(each.flag, ZERO) + margin for each in machine.findings):
                return Status.REVIEW, MORE_FLAGGED
            if decision.status == Status.ACCEPTED:
                return Status.ACCEPTED, ""
        is_split = decision and decision.shares
        if machine.doubt and not is_split:
            return Status.REVIEW, machine.doubt
        has_payer = is_split or outcome.matches or machine.linked or machine.team_id
        if not has_payer and abs(outcome.charged) >= self.limits.least_amount:
            return Status.REVIEW, "No run and no rule says whose it is."
        # The dispute itself is booked later, and the rest of the machine is charged as usual.
        if decision and decision.status == Status.DISPUTED:
            return Status.ACCEPTED if machine.findings else Status.FINE, ""
        return Status.REVIEW if machine.findings else Status.FINE, ""

    def _spend(
        self,
        days: Mapping[date, Sequence[Decimal]],
        payers: Sequence[Mapping[Payer, Decimal]],  # of billed, and of amortized cost
        gpu_type: str,
        purchase: str,
    ) -> None:
        for day, amounts in days.items():
            for column, amount in enumerate(amounts):
                for payer, share in shared_out(amount, payers[column]).items():
                    whose = (payer.team_id, payer.owner_id, payer.project)
                    key = (day, *whose, payer.job_kind, gpu_type, purchase)
                    self.spend.setdefault(key, [ZERO, ZERO])[column] += share


def _never_run(machine: Machine, interval: Interval) -> Decimal:
    """Of the interval's unexplained amount, what is a duplicate or follows the recorded release."""
    if is_duplicate(machine, interval):
        return interval.amount_left
    if not (machine.rented and interval.amount_left):
        return ZERO
    release = released_at(machine)
    if interval.left:
        return to_fine(interval.amount_left * seconds_after(machine, interval, release) / interval.left)
    return interval.amount_left if interval.start >= release else ZERO


def _payers(outcome: MachineResult) -> dict[Payer, Decimal]:
    """Who pays for the machine. What is flagged is held back from the teams until it is accepted."""
    payers = _charges(outcome)
    flagged = min(outcome.machine.flagged, max(ZERO, outcome.charged))
    holds_all = outcome.is_doubtful
    held = outcome.charged if holds_all else flagged
    if held and outcome.status == Status.REVIEW:
        rest = held
        for finding in () if holds_all else outcome.machine.run_findings:
            if finding.run and (payer := payer_of(finding.run)) in payers:
                share = min(rest, finding.amount)
                payers[payer] -= share
                rest -= share
        for payer, share in shared_out(rest, payers).items():
            payers[payer] -= share
        payers[Payer(None, Remainder.REVIEW)] = held
    return {payer: amount for payer, amount in payers.items() if amount} or dict([next(iter(payers.items()))])


def _charges(outcome: MachineResult) -> dict[Payer, Decimal]:
    """The machine's whole amount, split as an admin decided, or else by its runs' use."""
    machine = outcome.machine
    if machine.decision and (shares := machine.decision.shares):
        return shared_out(outcome.charged, {Payer(team_id): share for team_id, share in shares.items()})
    payers = defaultdict[Payer, Decimal](Decimal)
    used = Counter[Payer]()
    for run, match in outcome.matches.items():
        payers[payer_of(run)] += match.amount + sum(match.extras.values())
        used[payer_of(run)] += match.seconds
    used = used or Counter(map(payer_of, machine.linked))
    if not (used and machine.has_id) or (machine.rented and machine.team_id):
        used = Counter([Payer(machine.team_id, "" if machine.team_id else Remainder.NO_TEAM)])
    for payer, share in shared_out(outcome.charged - sum(payers.values()), used).items():
        payers[payer] += share
    return payers


def book_runs(
    run_hours: Iterable[RunHours],
    ledgers: Mapping[int, Ledger],
    main_invoice: int,
    billed_until: int,
    runs: RunsByCurrency,
) -> None:
    """Book each run's estimate on the invoice that has most of its hours."""
    start, end = ledgers[main_invoice].period
    portions = defaultdict(list)
    for ledger in ledgers.values():
        for outcome in ledger.machines:
            is_doubtful = outcome.is_doubtful
            for portion in outcome.machine.portions:
                portions[portion.run.id].append((ledger, portion, is_doubtful))
    for hours in run_hours:
        seconds = Counter[Ledger]()
        certain = 0
        for ledger, portion, is_doubtful in portions[hours.run.id]:
            seconds[ledger] += portion.seconds
            certain += 0 if is_doubtful else portion.seconds
        home = max(seconds, key=seconds.__getitem__, default=ledgers[main_invoice])
        run = runs.priced_in(home.currency, hours.run)
        key = run_key(run)
        unbilled = run.actual_gpu
        for ledger, portion, _ in portions[run.id]:
            is_due = start <= portion.interval.start < end
            due = runs.expected_as(run, portion) if is_due else ZERO
            unbilled -= due
            if ledger is not home or not is_due:  # It is estimated on another invoice.
                ledger.runs.setdefault(portion.run, False)
                ledger.entries[key, Part.UNBILLED] += portion.expected
                home.entries[key, Part.UNBILLED] -= due
        planned = sum(run.planned.values(), ZERO)
        if not (hours.due or planned or unbilled):
            continue
        home.runs[run] = True
        home.estimate += planned
        home.own_estimate += run.own_planned
        home.assumed += ZERO if run.is_confirmed or certain >= CONFIRMING_SHARE * hours.due else planned
        home.entries[key, Part.HOURS] += run.actual_gpu - run.planned.get(Part.HOURS, ZERO)
        is_over = seconds.total() >= CONFIRMING_SHARE * hours.due or (
            seconds and not run.is_confirmed and run.end <= billed_until
        )
        home.entries[key, Part.HOURS if is_over else Part.UNBILLED] -= unbilled
        for part in (Part.STORAGE, Part.TRANSFER):
            home.entries[key, part if seconds else Part.UNBILLED] -= run.planned.get(part, ZERO)
