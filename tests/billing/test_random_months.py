"""Random months of an admin's work, checked after each step against a plain model of what was billed."""

import csv
import io
import os
import random
from collections import Counter
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from decimal import Decimal

import pytest
from django.utils import timezone

from billing.models import Dispute, Invoice
from billing.selectors.chargeback import chargeback_of
from billing.selectors.invoices import machines_of, result_of
from billing.selectors.month_summary import summary_of
from billing.services.invoices import invoice_withdraw
from billing.services.reconciliations import reconcile_stale
from core.services import audit
from core.slots import HOUR, to_datetime
from fleet.models import Provider
from gpuplan.demo.focus import BillLine, write_focus
from tests.billing.books import at

SEEDS, STEPS = int(os.environ.get("BILLING_SEEDS", "6")), 24
MONTHS = [date(2026, month, 1) for month in (1, 2, 3)]
PRICE = Decimal(24)


@dataclass(frozen=True)
class Line:
    machine: str
    start: int
    hours: int

    @property
    def amount(self):
        return self.hours * PRICE


@dataclass
class Bill:
    """What a provider has really billed. `payers` and `claims` are by machine."""

    provider: Provider
    number: str
    month: int
    currency: str
    is_focus: bool
    lines: list
    revisions: int = 0
    payers: dict = field(default_factory=dict)
    claims: dict = field(default_factory=dict)

    def amounts(self):
        amounts = Counter()
        for line in self.lines:
            amounts[line.machine] += line.amount
        return amounts

    def text(self, provider):
        number, text = self.number + f"-R{self.revisions}" * bool(self.revisions), io.StringIO()
        if self.is_focus:
            lines = (
                BillLine(
                    *(each.start, each.start + each.hours * HOUR, "8x H100 machine"),
                    *(Decimal(each.hours), PRICE),
                    resource=each.machine,
                )
                for each in self.lines
            )
            period = at(1, 0, self.month), at(1, 0, self.month + 1)
            write_focus(text, lines, provider, number, period, self.currency, BillingAccountId=self.number)
            return text.getvalue()
        columns = "provider number currency start end resource gpu gpus quantity unit amount"
        (writer := csv.writer(text)).writerow(columns.split())
        for each in self.lines:
            times = (
                to_datetime(moment).isoformat() for moment in (each.start, each.start + each.hours * HOUR)
            )
            size = ("H100", 8, each.hours, "hours", each.amount)
            writer.writerow([provider, number, self.currency, *times, each.machine, *size])
        return text.getvalue()


class Admin:
    """The methods that the weights below name are the steps."""

    def __init__(self, books, seed):
        self.books, self.company, self.random = books, books.company, random.Random(seed)
        self.providers = [self.company.cloud.provider, audit.save(Provider(name="Nimbus"), by=None)]
        self.bills, self.closed, self.made = [], {}, 0

    def send(self, bill, name=None):
        """A question is answered as the admin would. Without one, the default must be right."""
        text = bill.text(name or bill.provider.name)
        if errors := self.books.take("invoice", text)["errors"]:
            is_new = bill not in self.bills
            # An invoice with machines of its own is in doubt only if its total happens to be another's.
            assert not is_new or "the same total" in errors[0]["message"]
            assert self.books.take("invoice", text, earlier="add" if is_new else "replace")["errors"] == []

    def stored(self, bill):
        return (
            Invoice.objects.current().filter(batches__items__resource=bill.lines[0].machine).distinct().get()
        )

    def upload(self):
        self.made += 1
        month, first = self.random.choice((1, 2)), self.random.randint(2, 20)
        lines = [
            Line(f"vm-{self.made}-{machine}", at(first + day, 2, month), self.random.randint(6, 20))
            for machine in range(3)
            for day in range(3)
        ]
        currency, is_focus = self.random.choice(("EUR", "EUR", "USD")), self.random.random() < 0.5
        bill = Bill(
            self.random.choice(self.providers), f"C-{1000 + self.made}", month, currency, is_focus, lines
        )
        self.send(bill)
        self.bills.append(bill)

    def upload_again(self, bill):
        self.random.shuffle(bill.lines)
        self.send(bill)

    def upload_in_the_other_format(self, bill):
        bill.is_focus = not bill.is_focus
        self.send(bill)

    def correct(self, bill):
        """It drops a line, lengthens one, or moves one into the other month. Every machine keeps a line."""
        index, change = self.random.randrange(len(bill.lines)), self.random.choice(("drop", "raise", "move"))
        line = bill.lines[index]
        if change == "drop" and sum(each.machine == line.machine for each in bill.lines) > 1:
            del bill.lines[index]
        elif change == "move":
            bill.lines[index] = replace(line, start=at(self.random.randint(2, 25), index / 4, 3 - bill.month))
        else:
            bill.lines[index] = replace(line, hours=line.hours + 1)
        bill.revisions += self.random.random() < 0.5
        self.send(
            bill, self.random.choice((None, None, bill.provider.name.upper(), f"{bill.provider.name} Ltd"))
        )

    def rename(self):
        provider = self.random.choice(self.providers)
        provider.name = f"{self.random.choice(('Alto', 'Brisk', 'Cirro'))} {self.random.randrange(10**6)}"
        audit.save(provider, by=None)

    def withdraw(self, bill):
        invoice_withdraw(self.stored(bill), by=self.company.admin)
        self.bills.remove(bill)

    def decide(self, bill):
        if (invoice := self.stored(bill)).month not in self.closed:
            machine = self.random.choice(bill.lines).machine
            team = bill.payers[machine] = self.random.choice((self.company.language, self.company.vision))
            self.books.decide(invoice, machine, status="accepted", shares={team: Decimal(100)})

    def dispute(self, bill):
        machine = self.random.choice(bill.lines).machine
        if (invoice := self.stored(bill)).month not in self.closed and machine not in bill.claims:
            bill.claims[machine] = self.books.dispute(invoice, machine, hours=Decimal(2)).pk

    def settle(self, bill):
        for dispute in Dispute.objects.filter(pk__in=bill.claims.values()):
            if dispute.is_pending and dispute.uncorrected:
                self.books.settle(dispute, self.random.choice(("sent", "refused")))

    def close(self):
        if month := next((each for each in MONTHS[:2] if each not in self.closed), None):
            self.books.close(month)
            self.closed[month] = self.books.chargeback(month)

    def check(self):
        reconcile_stale(timezone.now())
        current = list(Invoice.objects.current())
        assert [invoice.error for invoice in current if invoice.error] == []
        machines = [each for invoice in current for each in machines_of(result_of(invoice))]
        billed, owed = Counter(), Counter()
        for bill in self.bills:
            billed.update(bill.amounts())
            owed[bill.currency] += bill.amounts().total()
        assert sorted((each.label, each.amount) for each in machines) == sorted(billed.items())

        assert {month: self.books.chargeback(month) for month in self.closed} == self.closed
        charged, by_team = Counter(), Counter()
        for key, amount in (row for month in MONTHS for row in self.books.chargeback(month).items()):
            charged[key.currency] += amount
            by_team[key.team_id or key.remainder, key.currency] += amount
        assert without_zeros(charged) == without_zeros(owed)
        self.check_decisions(by_team)

    def check_summaries(self):
        """Each month's page has its chargeback, and no recovered amount shows twice."""
        recovered = Counter()
        for month in MONTHS:
            chargeback = chargeback_of(month, timezone.now())
            summary = summary_of(chargeback, timezone.now())
            assert sum(line.confirmed for line in summary.spend.lines) == sum(chargeback.converted.values())
            assert not [line for line in summary.spend.lines if line.purchase in ("commitment", "other")]
            for line in summary.disputes:
                recovered[line.id] += line.recovered
        assert without_zeros(recovered) == without_zeros(
            {each.pk: each.recovered for each in Dispute.objects.all()}
        )

    def check_decisions(self, by_team):
        """Each team pays for its machines, less what is still claimed of them."""
        expected = Counter()
        for bill in self.bills:
            claims = {each.label: each for each in Dispute.objects.filter(pk__in=bill.claims.values())}
            assert claims.keys() == bill.claims.keys()
            for machine, amount in bill.amounts().items():
                claimed = claims[machine].outstanding if machine in claims else 0
                expected["disputed", bill.currency] += claimed
                if machine in bill.payers:
                    expected[bill.payers[machine].pk, bill.currency] += amount - claimed
        payers = {"disputed", self.company.language.pk, self.company.vision.pk}
        found = {key: amount for key, amount in by_team.items() if key[0] in payers}
        assert without_zeros(found) == without_zeros(expected)


def without_zeros(amounts):
    return {key: amount for key, amount in amounts.items() if amount}


STEP_WEIGHTS = {"upload": 3, "rename": 1, "close": 0.7}
BILL_STEP_WEIGHTS = {
    "upload_again": 1,
    "upload_in_the_other_format": 1,
    "correct": 5,
    "withdraw": 0.5,
    "decide": 4,
    "dispute": 2,
    "settle": 1.5,
}


@pytest.mark.parametrize("seed", range(SEEDS))
def test_each_charge_counts_once_decisions_stay_and_closed_months_never_change(books, take, seed):
    take("rates", "Date,USD\n2025-12-31,1.25\n")
    admin = Admin(books, seed)
    for _ in range(STEPS):
        weights = STEP_WEIGHTS | BILL_STEP_WEIGHTS if admin.bills else {"upload": 1}
        (step,) = admin.random.choices(list(weights), weights.values())
        subject = [admin.random.choice(admin.bills)] if step in BILL_STEP_WEIGHTS else []
        print(step, *(each.number for each in subject))  # A failure shows the steps that led to it.
        books.company.clock.shift(timedelta(minutes=1))
        getattr(admin, step)(*subject)
        admin.check()
    admin.check_summaries()
