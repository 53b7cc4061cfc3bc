from decimal import Decimal
from functools import cached_property

import django_tables2 as tables
from django.utils import timezone

from core.models import Installation
from core.money import format_rate
from core.web.tables import Amount, Moment, Number, Table, buttons
from fleet.models import Pool, Quote
from fleet.selectors import quotes_in_force

EDIT = "core/edit_button.html"


class GpuTypeTable(Table):
    name = tables.Column()
    platform = tables.Column()
    memory_gb = Number("Memory, GB")
    speed = Number("Speed (A100 = 1)")
    actions = buttons(EDIT)


class ProviderTable(Table):
    name = tables.Column()
    slug = tables.Column("Short name")
    sites = tables.ManyToManyColumn()
    actions = buttons(EDIT)


class SiteTable(Table):
    name = tables.Column()
    slug = tables.Column("Short name")
    provider = tables.Column("Run by", default="Us")
    copy_minutes = Number("Copy time, min")
    copy_price_per_gb = Amount("Price per GB")
    actions = buttons(EDIT)

    def render_copy_price_per_gb(self, value: Decimal) -> str:
        return format_rate(value, self.currency)

    @cached_property
    def currency(self) -> str:
        return Installation.load().currency


class PoolTable(Table):
    site = tables.Column(order_by="site__name")
    gpu_type = tables.Column("GPU type")
    purchase = tables.Column()
    slug = tables.Column("Short name")
    gpus = Number("GPUs", orderable=False, default="By quote")
    lead_minutes = Number("Lead time, min")
    staffed_from = tables.Column("Staffed", empty_values=())
    actions = buttons(EDIT)

    def render_staffed_from(self, record: Pool) -> str:
        hours = (
            f"{record.staffed_from:%H:%M}–{record.staffed_until:%H:%M}" if record.staffed_from else "Always"
        )
        return hours if record.staffed_at_weekends else f"{hours} on weekdays"


class RackTable(Table):
    name = tables.Column()
    pool = tables.Column()
    num_gpus = Number("GPUs")
    gpus_per_node = Number("GPUs in a node")
    state = tables.TemplateColumn(template_name="fleet/rack_state.html")
    actions = buttons("fleet/rack_buttons.html")


class QuoteTable(Table):
    site = tables.Column(order_by="site__name")
    gpu_type = tables.Column("GPU type")
    purchase = tables.Column()
    price_per_gpu_hour = Amount("Per GPU hour")
    surcharge_percent = Amount("Surcharge, %")
    instance_gpus = Number("Instance")
    max_gpus = Number("Limit")
    valid_from = Moment("From")
    valid_until = Moment("Until")
    state = tables.Column(empty_values=(), orderable=False)
    actions = buttons(EDIT)

    def render_price_per_gpu_hour(self, record: Quote) -> str:
        return format_rate(record.price_per_gpu_hour, record.currency)

    def render_state(self, record: Quote) -> str:
        now = timezone.now()
        if record.valid_from > now:
            return "Upcoming"
        if record.valid_until and record.valid_until <= now:
            return "Ended"
        return "In force" if record.pk in self.in_force else "Superseded"

    @cached_property
    def in_force(self) -> set[int]:
        return quotes_in_force(timezone.now())


class OutageTable(Table):
    kind = tables.Column()
    pool = tables.Column()
    rack = tables.Column(default="All")
    starts_at = Moment("From")
    ends_at = Moment("Until", default="Open")
    note = tables.Column()
    actions = buttons(EDIT)


class ReservationTable(Table):
    team = tables.Column()
    pool = tables.Column()
    num_gpus = Number("GPUs")
    starts_at = Moment("From")
    ends_at = Moment("Until")
    note = tables.Column()
    actions = buttons(EDIT)
