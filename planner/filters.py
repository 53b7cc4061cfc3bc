"""The filters above lists and charts. They live in the query string."""

from typing import Any

from django import forms
from django.http import HttpRequest

PERIODS = {1: "Last 24 hours", 7: "Last 7 days", 30: "Last 30 days"}


def chosen_days(request: HttpRequest) -> int:
    return next((days for days in PERIODS if str(days) == request.GET.get("days")), 7)


def choice(everything: str, choices: Any, label: str | None = None) -> forms.ChoiceField:
    return forms.ChoiceField(choices=[("", everything), *choices], required=False, label=label)


class Filter(forms.Form):
    def valid_values(self) -> dict[str, Any]:
        """A filter that makes no sense is left out, and the page shows its error."""
        self.is_valid()
        return {name: value for name, value in self.cleaned_data.items() if value}
