from datetime import date

from django import forms

from fleet.selectors import usable_sites
from planner.filters import Filter, choice
from planner.jobs.filters import JobFilter, PeopleFilter
from planner.scheduling.action_items import Action


class UpcomingFilter(PeopleFilter, JobFilter):
    show = choice("All states", {"late": "Late", "waiting": "Waiting", "running": "Started"}.items())
    whose = choice("Submitted by anyone", [("mine", "Submitted by me")])


class ActionItemFilter(Filter):
    action = choice("All steps", Action.choices)
    hours = choice(
        "Next 4 hours", [("12", "Next 12 hours"), ("24", "Next 24 hours"), ("168", "The whole plan")]
    )


class DayFilter(JobFilter):
    site = forms.ModelChoiceField(
        usable_sites(), required=False, to_field_name="slug", empty_label="All sites"
    )
    day = forms.DateField(required=False, input_formats=["%Y-%m-%d"])
    week = forms.BooleanField(required=False)
    job = forms.IntegerField(required=False)
    draft = forms.BooleanField(required=False)

    def clean_day(self) -> date | None:
        day: date | None = self.cleaned_data["day"]
        if day and not 2000 <= day.year < 2100:
            raise forms.ValidationError("Choose a day between the years 2000 and 2099.")
        return day
