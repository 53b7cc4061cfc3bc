from decimal import Decimal

import django_tables2 as tables

from billing.models import BillRule, Dispute, Invoice
from core.money import format_money, format_rate
from core.tables import EDIT
from core.web.tables import Amount, Moment, Number, Table, buttons
from fleet.tables import TableInOurCurrency
from planner.models import Rental


class InvoiceTable(Table):
    provider = tables.TemplateColumn(
        template_name="billing/cells/invoice.html",
        verbose_name="Invoice",
        order_by=("provider__name", "month"),
    )
    month = tables.DateColumn(format="F Y")
    num_lines = Number("Lines")
    total = Amount()
    to_review = tables.TemplateColumn(template_name="billing/cells/invoice_state.html", verbose_name="State")
    imported_at = Moment("Imported")

    def render_total(self, value: Decimal, record: Invoice) -> str:
        return format_money(value, record.currency, 2)


class MachineTable(Table):
    pick = tables.TemplateColumn(template_name="billing/cells/pick.html", verbose_name="", orderable=False)
    label = tables.TemplateColumn(template_name="billing/cells/subject.html", verbose_name="Machine")
    status = tables.TemplateColumn(template_name="billing/cells/findings.html", verbose_name="Findings")
    amount = Amount("Billed")
    flagged = Amount()

    def render_amount(self, value: Decimal) -> str:
        return format_money(value, self.context["invoice"].currency, 2)

    def render_flagged(self, value: Decimal) -> str:
        return self.render_amount(value) if value else "–"


class DisputeTable(Table):
    label = tables.TemplateColumn(template_name="billing/cells/dispute.html", verbose_name="Machine")
    provider = tables.Column(order_by="provider__name")
    month = tables.DateColumn(format="F Y")
    state = tables.TemplateColumn(template_name="billing/cells/dispute_state.html")
    amount = Amount("Claimed")
    outstanding = Amount("Still open", orderable=False)
    recovered = Amount(orderable=False)

    def render_amount(self, value: Decimal, record: Dispute) -> str:
        return format_money(value, record.currency, 2) if value else "–"

    render_outstanding = render_recovered = render_amount


class RentalTable(Table):
    resource_id = tables.Column("Machine")
    provider = tables.Column(order_by="provider__name")
    gpu_type = tables.Column("GPUs", empty_values=())
    team = tables.Column(order_by="team__name")
    started_at = Moment("Started")
    released_at = Moment("Released")
    actions = buttons(EDIT)

    def render_gpu_type(self, record: Rental) -> str:
        return " ".join(map(str, filter(None, [record.num_gpus, record.gpu_type]))) or "–"


class BillRuleTable(Table):
    field = tables.Column("Lines whose")
    value = tables.Column("Is")
    effect = tables.Column("Then they")
    provider = tables.Column(default="All", order_by="provider__name")
    actions = buttons(EDIT)

    def render_effect(self, record: BillRule) -> str:
        return record.get_effect_display().replace("a team", str(record.team))


class InternalRateTable(TableInOurCurrency):
    gpu_type = tables.Column("GPU type", order_by="gpu_type__name")
    rate = Amount("Per GPU hour")
    actions = buttons(EDIT)

    def render_rate(self, value: Decimal) -> str:
        return format_rate(value, self.currency)
