"""February's runs and bills of the small company, seen from March."""

import io
from datetime import UTC, date, datetime
from decimal import Decimal

from django.utils import timezone

from billing.models import Dispute, Invoice, Subject
from billing.selectors.chargeback import chargeback_of
from billing.selectors.invoices import machines_of, named_payers, result_of, waterfall
from billing.services.decisions import decide
from billing.services.disputes import dispute_change
from billing.services.months import month_close
from billing.services.reconciliations import reconcile_stale
from core.money import total
from core.slots import HOUR, instant
from fleet.models import Pool, Quote
from gpuplan.demo.focus import BillLine, cut, write_focus
from gpuplan.demo.history import PastJob, record_history

FEBRUARY, MARCH = date(2026, 2, 1), date(2026, 3, 1)


def at(day, hour=0, month=2):
    return instant(datetime(2026, month, day, tzinfo=UTC)) + round(hour * HOUR)


def hours(resource, start, end, price="24", description="8x H100 machine", **fields):
    """Hourly lines for a machine of eight. The quote is 24.00 on demand and 9.60 as spot."""
    return list(
        cut(BillLine(start, end, description, Decimal(1), Decimal(price), resource=resource, **fields))
    )


def charge(description, amount, **fields):
    return BillLine(at(1), at(2), description, Decimal(1), Decimal(amount), **{"unit": "", **fields})


def tag(run):
    return f'{{"gpuplan-run": "{run.pk}"}}'


def focus(lines, month=2, currency="EUR", provider="Cloudco"):
    write_focus(
        text := io.StringIO(), lines, provider, f"B-{month}", (at(1, 0, month), at(1, 0, month + 1)), currency
    )
    return text.getvalue()


class Books:
    def __init__(self, company, take):
        self.company, self.take = company, take
        Quote.objects.update(valid_from=datetime(2026, 1, 1, tzinfo=UTC))

    def past(self, start, end, gpus=8, purchase="on_demand", team=None, name="job", **fields):
        pool = Pool.objects.filter(purchase=purchase).order_by("pk").last()
        stays = fields.pop("stays", [(start, end)])
        return PastJob(name, team or self.company.language, pool, gpus, stays, **fields)

    def run(self, *arguments, **fields):
        return record_history([self.past(*arguments, **fields)])[-1]

    def upload(self, content, **options):
        report = self.take("invoice", content, **options)
        assert not report["errors"]
        return Invoice.objects.get(pk=report["summary"]["invoices"][0]["id"])

    def bill(self, lines, *, earlier="", **heading):
        return self.upload(focus(lines, **heading), earlier=earlier)

    def result(self, invoice):
        reconcile_stale(timezone.now())
        invoice.refresh_from_db()
        assert not invoice.error
        return result_of(invoice)

    def parts(self, invoice):
        """Those that are not zero. It also checks that they, and those who pay, add up."""
        result = self.result(invoice)
        assert total([result.estimate, *map(Decimal, result.parts.values())]) == invoice.total
        assert total(Decimal(row[2]) for row in result.chargeback) == invoice.total
        *steps, last = waterfall(result)
        assert sum(step.amount for step in steps) == last.amount
        return {step.key: step.amount for step in steps if step.amount}

    def flags(self, invoice):
        machines = machines_of(self.result(invoice))
        return {
            (each.label, found["flag"]): round(Decimal(found["amount"]), 2)
            for each in machines
            for found in each.findings
        }

    def payers(self, invoice):
        return {
            share.team or share.unallocated: share.amount
            for share in named_payers(self.result(invoice).chargeback)
        }

    def machine(self, invoice, label) -> Subject:
        return machines_of(self.result(invoice)).get(label=label)

    def decide(self, invoice, label, **decision):
        decide([self.machine(invoice, label)], by=self.company.admin, now=timezone.now(), **decision)

    def dispute(self, invoice, label, **part):
        self.decide(invoice, label, status="disputed", comment="Too much", **part)
        return Dispute.objects.filter(label=label).latest("pk")

    def settle(self, dispute, state, **details):
        return dispute_change(dispute, state, by=self.company.admin, now=timezone.now(), **details)

    def close(self, month):
        reconcile_stale(timezone.now())
        return month_close(month, by=self.company.admin, now=timezone.now())

    def chargeback(self, month):
        return chargeback_of(month, timezone.now()).rows


def totals(report):
    assert not report["errors"]
    return {currency: Decimal(amount) for currency, amount in report["summary"]["billed"].items()}


def typed(**fields):
    heading = {"provider": "Cloudco", "number": "R-7", "first_day": "2026-02-01", "last_day": "2026-02-28"}
    lines = [
        {"category": "gpu", "description": "Rent", "gpu": "H100", "quantity": "32", "amount": "96.000"},
        {"category": "tax", "description": "VAT", "amount": "4"},
        {"category": "gpu"},
    ]
    cells = {
        f"form-{index}-{name}": value for index, line in enumerate(lines) for name, value in line.items()
    }
    return (
        heading
        | cells
        | {"currency": "eur", "total": "100", "form-TOTAL_FORMS": 3, "form-INITIAL_FORMS": 0}
        | fields
    )
