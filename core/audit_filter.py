"""What the audit log's page and its file can be narrowed to."""

from datetime import datetime, time, timedelta
from typing import Any

from django import forms
from django.db.models import QuerySet
from django.utils import timezone

from core.models import ChangeRecord, User
from core.web.forms import DayField


class AuditFilter(forms.Form):
    who = forms.ModelChoiceField(
        User.objects.all(), required=False, to_field_name="username", empty_label="Everyone"
    )
    action = forms.ChoiceField(required=False)
    object_type = forms.ChoiceField(required=False, label="Type")
    first_day = DayField(required=False)
    last_day = DayField(required=False)

    def __init__(self, data: Any) -> None:
        super().__init__(data)
        for name, everything in (("action", "All actions"), ("object_type", "All types")):
            known = ChangeRecord.objects.order_by(name).values_list(name, flat=True).distinct()
            self.fields[name].choices = [("", everything), *((each, each) for each in known)]  # type: ignore[attr-defined]
        for name in ("first_day", "last_day"):
            self.fields[name].widget.attrs["title"] = self[name].label

    def records(self) -> QuerySet[ChangeRecord]:
        """None for a filter that makes no sense, which must not pass for a narrower one."""
        if not self.is_valid():
            return ChangeRecord.objects.none()
        values = self.cleaned_data
        first, last = (
            day and timezone.make_aware(datetime.combine(day, time()))
            for day in (values["first_day"], values["last_day"])
        )
        wanted = {
            "user": values["who"],
            "action": values["action"],
            "object_type": values["object_type"],
            "at__gte": first,
            "at__lt": last and last + timedelta(days=1),
        }
        rows = ChangeRecord.objects.select_related("user")
        return rows.filter(**{lookup: value for lookup, value in wanted.items() if value})
