from datetime import datetime

import django_tables2 as tables
from django.utils import timezone
from django.utils.text import Truncator

from core.dates import local_moment
from core.models import ApiToken, ChangeRecord
from core.web.tables import Amount, Cell, Moment, Number, Table, YesNo, buttons

EDIT = "core/edit_button.html"


class TeamTable(Table):
    name = tables.Column()
    slug = tables.Column("Short name")
    home_site = tables.Column()
    may_rent = YesNo("May use rented GPUs")
    guaranteed_percent = Number("Fair share, %")
    monthly_rent_budget = Amount()
    actions = buttons(EDIT)


class UserTable(Table):
    username = tables.Column("Name")
    email = tables.Column("E-mail")
    role = tables.Column()
    teams = tables.ManyToManyColumn()
    unix_user = tables.Column()
    is_active = YesNo("Active")
    last_login = Moment("Last sign-in")
    actions = buttons(EDIT)


class ChannelTable(Table):
    name = tables.Column()
    team = tables.Column("For", default="Planners")
    last_error = tables.Column()
    actions = buttons("core/channel_buttons.html")


class ChangeTable(Table):
    at = Moment("Time", order_by="pk")
    user = tables.Column("User", empty_values=())
    action = tables.Column()
    object_type = tables.Column("Type")
    label = tables.Column("Name")
    after = tables.Column("Changes", orderable=False, attrs={"td": {"class": "text-break"}})
    address = tables.Column("From")

    def render_user(self, record: ChangeRecord) -> str:
        return str(record.user or ("a visitor" if record.address else "gpuplan"))

    def render_after(self, record: ChangeRecord) -> str:
        return Truncator(record.summary).chars(300) or "–"


class TokenTable(Table):
    user = tables.Column()
    name = tables.Column()
    scope = tables.Column("For")
    created_at = Moment("Created")
    last_used_at = Moment("Last used")
    expires_at = tables.Column("Expires", default="Never")
    actions = buttons("core/revoke_button.html")

    def render_expires_at(self, record: ApiToken, value: datetime) -> str:
        return "Expired" if record.is_expired() else local_moment(value, timezone.now())


class NotificationTable(Table):
    created_at = Moment("Time")
    title = Cell("core/notification.html", verbose_name="What")
