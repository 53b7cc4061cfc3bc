import django_tables2 as tables

from core.models import ChangeRecord
from core.web.tables import Amount, Moment, Number, Table, YesNo, buttons

EDIT = "core/edit_button.html"


class TeamTable(Table):
    name = tables.Column()
    slug = tables.Column("Short name")
    home_site = tables.Column()
    may_rent = YesNo("May leave the own sites")
    guaranteed_percent = Number("Guaranteed share, %")
    monthly_rent_budget = Amount()
    actions = buttons(EDIT)


class UserTable(Table):
    username = tables.Column("Name")
    email = tables.Column("E-mail")
    role = tables.Column()
    teams = tables.ManyToManyColumn()
    is_active = YesNo("Active")
    last_login = Moment("Last sign-in")
    actions = buttons(EDIT)


class ChannelTable(Table):
    name = tables.Column()
    team = tables.Column("For", default="Planners")
    last_error = tables.Column()
    actions = buttons(EDIT)


class ChangeTable(Table):
    at = Moment("When")
    user = tables.Column("Who", default="gpuplan")
    action = tables.Column()
    object_type = tables.Column("Type")
    label = tables.Column("Name")
    after = tables.Column("Changes", orderable=False)

    def render_after(self, record: ChangeRecord) -> str:
        changed = [name for name in record.after if name in record.before]
        return "; ".join(f"{name}: {record.before[name]} → {record.after[name]}" for name in changed)


class NotificationTable(Table):
    created_at = Moment("When")
    title = tables.TemplateColumn(template_name="core/notification.html", verbose_name="What")
