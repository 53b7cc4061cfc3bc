from functools import partial
from typing import Any

from django import forms

from core.models import Team, User
from core.web.forms import SuggestInput
from planner.filters import Filter, choice
from planner.jobs.selectors import likely_owners, recent_projects
from planner.states import Kind


def suggest_people(form: forms.BaseForm, user: User) -> None:
    """Makes the form's `owner` and `project` suggest those that the user sees."""
    form.fields["owner"].widget = SuggestInput(partial(likely_owners, user), placeholder="Any owner", size=11)
    projects = partial(recent_projects, user)
    form.fields["project"].widget = SuggestInput(projects, placeholder="Any project", size=11)


class JobFilter(Filter):
    team = forms.ModelChoiceField(
        Team.objects.all(), required=False, to_field_name="slug", empty_label="All teams"
    )
    kind = choice("All kinds", Kind.choices)


class PeopleFilter(Filter):
    owner = forms.CharField(required=False, max_length=150)
    project = forms.CharField(required=False, max_length=100)

    def __init__(self, data: Any, user: User) -> None:
        super().__init__(data)
        suggest_people(self, user)

    def lookups(self, *, owner: str = "submitted_by") -> dict[str, Any]:
        """Its values, as conditions on a model that has its owner in this field."""
        values = self.valid_values()
        if name := values.pop("owner", ""):
            values[f"{owner}__username"] = name
        return values


class JobListFilter(PeopleFilter, JobFilter):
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
    by = choice("Not grouped", [("owner", "By owner"), ("project", "By project")], label="Grouping")
