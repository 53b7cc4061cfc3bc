import django_tables2 as tables
from django import forms
from django.http import HttpResponse
from django.shortcuts import render
from django.utils import timezone
from django.utils.html import format_html

from core.models import Role
from core.tables import EDIT
from core.web.access import SignedIn, button
from core.web.forms import RecordForm
from core.web.pages import RecordPages
from core.web.tables import Amount, Moment, Table, buttons
from planner.filters import Filter
from planner.models import Alarm, IdleCost, MetricSource
from planner.usage.idle_alerts import PREFIX
from planner.usage.sizing import recent_advice
from planner.usage.speeds import speed_correct, speed_corrections
from planner.usage.utilization import USUAL_DAYS, period_start, use_since

MOST_SHOWN = 15


class PeriodFilter(Filter):
    days = forms.IntegerField(required=False, min_value=1, max_value=366)


def efficiency(request: SignedIn) -> HttpResponse:
    form = PeriodFilter(request.GET)
    user = request.user
    now = timezone.now()
    days = form.valid_values().get("days", USUAL_DAYS)
    use = use_since(user, period_start(days, now), now)
    advice = recent_advice(user, use.since, now)
    context = {
        "filter": form,
        "days": days,
        "periods": {1: "Day", 7: "Week", 30: "Month"},
        "use": use,
        "jobs": use.jobs[:MOST_SHOWN],
        "advice": advice[:MOST_SHOWN],
        "advice_count": len(advice),
    }
    if user.is_planner:
        context |= {
            "corrections": speed_corrections(now),
            "failing": MetricSource.objects.exclude(error=""),
            "alarms": Alarm.objects.filter(subject__startswith=PREFIX, cleared_at=None)[:MOST_SHOWN],
        }
    return render(request, "planner/usage/efficiency.html", context)


@button(Role.PLANNER)
def correct_speed(request: SignedIn, pk: int) -> str:
    correction = speed_correct(pk, by=request.user, now=timezone.now())
    return f"{correction.gpu_type} now has the speed {correction.speed:g}."


class IdleCostForm(RecordForm[IdleCost]):
    class Meta(RecordForm.Meta):
        model = IdleCost
        fields = ["gpu_type", "ownership", "power"]


class IdleCostTable(Table):
    gpu_type = tables.Column("GPU type")
    ownership = Amount("Ownership")
    power = Amount("Power")
    hourly = Amount("An idle hour", orderable=False)
    actions = buttons(EDIT)


class SourceForm(RecordForm[MetricSource]):
    class Meta(RecordForm.Meta):
        model = MetricSource
        fields = ["name", "slug", "url", "site", "matchers", "credential"]


class SourceTable(Table):
    name = tables.Column()
    url = tables.Column("URL")
    site = tables.Column()
    variable = tables.Column("Credential", orderable=False)
    read_until = Moment("Read until")
    error = tables.Column("Last error")
    actions = buttons(EDIT)

    def render_error(self, value: str) -> str:
        return format_html('<span class="bad">{}</span>', value)


IDLE_COSTS = RecordPages(
    "idle-cost",
    lambda: IdleCost.objects.select_related("gpu_type"),
    IdleCostTable,
    IdleCostForm,
    search=["gpu_type__name"],
    about="What an hour of an own GPU costs, in the installation's currency. It changes no plan.",
)
SOURCES = RecordPages(
    "metric-source",
    lambda: MetricSource.objects.select_related("site"),
    SourceTable,
    SourceForm,
    search=["name", "url"],
    about="Prometheus servers that scrape dcgm-exporter. Each is read every five minutes.",
    write_role=Role.ADMIN,
)
