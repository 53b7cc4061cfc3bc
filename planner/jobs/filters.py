from django import forms

from core.models import Team
from planner.filters import Filter, choice
from planner.states import Kind


class JobFilter(Filter):
    team = forms.ModelChoiceField(
        Team.objects.all(), required=False, to_field_name="slug", empty_label="All teams"
    )
    kind = choice("All kinds", Kind.choices)


class JobListFilter(JobFilter):
    show = choice(
        "All states",
        {
            "open": "Open",
            "waiting": "Waiting",
            "ready": "Backlog, with sweeps expanded",
            "running": "Started",
            "late": "Late",
            "outside": "Outside the plan",
            "closed": "Ended",
        }.items(),
    )
