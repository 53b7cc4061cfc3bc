from decimal import Decimal
from functools import cached_property

import django_tables2 as tables
from django.template.loader import render_to_string
from django.utils import timezone
from django.utils.html import format_html

from core.models import Installation
from core.money import format_money, format_rate
from core.web.tables import Amount, Moment, Number, Table, YesNo, buttons
from fleet.comparison import PriceRow
from fleet.connections import Connection
from fleet.models import Outage, Pool, Quote, Site, TeamMapping

EDIT = "core/edit_button.html"


class GpuTypeTable(Table):
    name = tables.Column()
    platform = tables.Column()
    memory_gb = Number("Memory, GB")
    speed = Number("Speed (A100 = 1)", default="Needs a speed")
    actions = buttons(EDIT)


class ProviderTable(Table):
    name = tables.Column()
    slug = tables.Column("Short name")
    is_allowed = YesNo("Allowed")
    actions = buttons(EDIT)


class TableInOurCurrency(Table):
    @cached_property
    def currency(self) -> str:
        return Installation.load().currency


class SiteTable(TableInOurCurrency):
    name = tables.Column()
    slug = tables.Column("Short name")
    provider = tables.Column("Operator", default="Own")
    region = tables.Column("Residency")
    bandwidth_gbit = Number("Bandwidth, Gbit/s", default="No limit")
    copy_minutes = Number("Start-up, min")
    copy_price_per_gb = Amount("Price per GB")
    actions = buttons(EDIT)

    def render_bandwidth_gbit(self, value: float) -> str:
        return f"{value:,g}"

    def render_copy_price_per_gb(self, value: Decimal) -> str:
        return format_rate(value, self.currency)


class OwnSiteTable(SiteTable):
    actions = buttons("fleet/own_site_buttons.html")


class PoolTable(Table):
    site = tables.Column(order_by="site__name")
    gpu_type = tables.Column("GPU type")
    purchase = tables.Column()
    product = tables.Column()
    slug = tables.Column("Short name")
    gpus = Number("GPUs", orderable=False, default="By quote")
    lead_minutes = Number("Lead time, min")
    staffed_from = tables.Column("Staffed", empty_values=())
    actions = buttons("fleet/pool_buttons.html")

    def render_staffed_from(self, record: Pool) -> str:
        opens, closes = record.staffed_from, record.staffed_until
        hours = f"{opens:%H:%M}–{closes:%H:%M}" if opens else "Always"
        return hours if record.staffed_at_weekends else f"{hours} on weekdays"


class RackTable(Table):
    name = tables.Column()
    pool = tables.Column()
    num_gpus = Number("GPUs")
    gpus_per_node = Number("GPUs in a node")
    state = tables.TemplateColumn(template_name="fleet/rack_state.html")
    actions = buttons("fleet/rack_buttons.html")


class QuoteTable(Table):
    site = tables.TemplateColumn(template_name="fleet/quote_site.html", order_by="site__name")
    gpu_type = tables.Column("GPU type")
    purchase = tables.Column(attrs={"td": {"class": "text-nowrap"}})
    instance_gpus = Number("Instance")
    price_per_gpu_hour = Amount("Per GPU hour")
    weekly = tables.Column("Hours", default="Always")
    max_gpus = Number("Limit")
    valid_from = Moment("From")
    valid_until = Moment("Until")
    actions = buttons(EDIT)

    def render_price_per_gpu_hour(self, record: Quote) -> str:
        return format_rate(record.price_per_gpu_hour, record.currency)


class Price(Number):
    def render(self, value: Decimal, table: "PriceTable") -> str:  # type: ignore[override]
        return format_money(value, table.currency, places=2 if value >= 1 or not value else 3)


class PriceTable(TableInOurCurrency):
    site = tables.TemplateColumn(template_name="fleet/listing_site.html", verbose_name="Offer")
    gpu_type = tables.Column("GPU type")
    purchase = tables.Column(attrs={"td": {"class": "text-nowrap"}})
    instance_gpus = Number("Instance")
    as_quoted = Number("As quoted", orderable=False)
    price = Price("Per GPU hour")
    lowest = Price("Week's lowest")
    per_work = Price("Per A100 hour")
    state = tables.TemplateColumn(template_name="fleet/listing_state.html", orderable=False)

    def render_as_quoted(self, record: PriceRow) -> str:
        return format_html('<span title="{}">{}</span>', record.conversion, format_rate(*record.as_quoted))


class RegionTable(Table):
    provider = tables.Column(order_by="provider__name")
    name = tables.Column("Site")
    location = tables.Column()
    region = tables.Column("Residency")
    num_quotes = Number("Quotes")
    is_allowed = tables.Column("Allowed")
    actions = buttons("fleet/region_buttons.html")

    def render_is_allowed(self, record: Site) -> str:
        if record.provider and not record.provider.is_allowed:
            return "No, provider not allowed"
        return "Yes" if record.is_allowed else "No"


class GpuAliasTable(Table):
    alias = tables.Column("Name in files")
    gpu_name = tables.Column("GPU type")
    instance_gpus = Number("GPUs in an instance")
    actions = buttons(EDIT)


class WindowTable(Table):
    name = tables.Column()
    weekly = tables.Column("Hours")
    actions = buttons(EDIT)


class RateTable(Table):
    day = tables.DateColumn(format="Y-m-d")
    currency = tables.Column()
    per_euro = Amount("For one euro")
    actions = buttons(EDIT)


class OutageTable(Table):
    kind = tables.Column()
    pool = tables.Column()
    rack = tables.Column(default="All")
    node = tables.Column(default="All", order_by="node__name")
    starts_at = Moment("From")
    ends_at = Moment("Until", default="Open")
    note = tables.Column()
    actions = buttons(EDIT)

    def render_kind(self, value: str, record: Outage) -> str:
        return "Restricted" if record.is_in_service else value

    def render_actions(self, record: Outage) -> str:
        if record.follows_slurm(timezone.now()):
            return "Change it in Slurm"
        return render_to_string(EDIT, {"record": record, "edit_view": "outage-edit"})


class ReservationTable(Table):
    team = tables.Column()
    pool = tables.Column()
    num_gpus = Number("GPUs")
    starts_at = Moment("From")
    ends_at = Moment("Until")
    note = tables.Column()
    actions = buttons(EDIT)


class ConnectionTable(Table):
    name = tables.Column(linkify=True)
    kind_label = tables.Column("Kind")
    observing = tables.TemplateColumn(template_name="fleet/cluster_state.html", orderable=False)
    launching = tables.TemplateColumn(template_name="fleet/backend_state.html", orderable=False)
    actions = buttons("fleet/connection_buttons.html")


class StorageRootTable(Table):
    location = tables.Column()
    team = tables.Column(order_by="team__name", default="All teams")
    actions = buttons(EDIT)


class TeamMappingTable(Table):
    team = tables.Column(order_by="team__name")
    connection = tables.Column(empty_values=(), order_by=("cluster__name", "backend__name"))
    name = tables.Column("Account or namespace")
    unix_user = tables.Column("Unix user")
    instance_profile = tables.Column()
    use = tables.Column("Used for", empty_values=(), orderable=False)
    actions = buttons(EDIT)

    def render_connection(self, record: TeamMapping) -> str:
        connection = Connection.of_mapping(record)
        return format_html('<a href="{}">{}</a>', connection.get_absolute_url(), connection.name)

    def render_use(self, record: TeamMapping) -> str:
        if record.cluster_id and record.backend_id:
            return "Observing and launching"
        return "Observing" if record.cluster_id else "Launching"
