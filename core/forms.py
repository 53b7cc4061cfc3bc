"""The forms for settings, tokens and uploads, and the audit log's filter."""

from dataclasses import replace
from datetime import datetime, time, timedelta
from typing import Any

from django import forms
from django.conf import settings
from django.db.models import QuerySet
from django.utils import timezone

from core.currency_codes import validate_currency
from core.imports.importers import IMPORTERS
from core.imports.tables import Options
from core.models import ChangeRecord, Channel, Installation, Team, Upload, User
from core.validators import time_zones
from core.web.forms import DayField, RecordForm

# The import options that are shown only when a file raises the question.
QUESTIONS = ("per", "decimal_mark", "date_order", "basis", "earlier")


class TeamForm(RecordForm[Team]):
    class Meta(RecordForm.Meta):
        model = Team
        fields = [
            "name",
            "slug",
            "home_site",
            "regions",
            "may_rent",
            "monthly_rent_budget",
            "guaranteed_percent",
            "priority_hours",
            "preemptible_by_default",
        ]

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.fields["guaranteed_percent"].required = False

    def clean_guaranteed_percent(self) -> float:
        return self.cleaned_data["guaranteed_percent"] or 0.0


class UserForm(RecordForm[User]):
    new_password = forms.CharField(
        strip=False, widget=forms.PasswordInput(attrs={"autocomplete": "new-password"}), label="Password"
    )
    unlink = forms.BooleanField(
        required=False,
        label="Forget the link to the sign-in provider",
        help_text="Whoever next signs in there with this e-mail address is linked anew.",
    )

    class Meta(RecordForm.Meta):
        model = User
        fields = ["username", "email", "role", "teams", "unix_user", "is_active"]
        help_texts = {
            "username": "",
            "email": "Notifications and links for a new password go here, once a mail server is set up.",
            "role": "A viewer reads all teams' plans and reports. A member changes only their own jobs.",
            "is_active": "Otherwise they cannot sign in. Their sessions, tokens and feeds are revoked.",
        }

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        password = self.fields["new_password"]
        password.required = not (self.instance.pk or settings.OIDC_ISSUER)
        if self.instance.pk:
            password.help_text = "Leave it empty to keep the present one."
        elif settings.OIDC_ISSUER:
            password.help_text = "Empty: they sign in through the provider only."
        if not self.instance.oidc_identity:
            del self.fields["unlink"]

    def service_arguments(self) -> dict[str, Any]:
        return super().service_arguments() | {
            "new_password": self.cleaned_data["new_password"],
            "unlink": self.cleaned_data.get("unlink", False),
        }


class ChannelForm(RecordForm[Channel]):
    class Meta(RecordForm.Meta):
        model = Channel
        fields = ["name", "address", "team"]
        widgets = {"address": forms.PasswordInput(attrs={"autocomplete": "new-password"})}

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if self.instance.pk:
            self.fields["address"].required = False
            self.fields["address"].help_text = "Leave it empty to keep the present one."

    def clean_address(self) -> str:
        return str(self.cleaned_data["address"] or self.instance.address)


class InstallationForm(RecordForm[Installation]):
    class Meta(RecordForm.Meta):
        model = Installation
        fields = ["time_zone", "currency"]
        widgets = {"time_zone": forms.Select(choices=[(name, name) for name in time_zones()])}
        help_texts = {
            "currency": "An ISO 4217 code. It is fixed once there is a job, a budget or another amount in it."
        }


class TokenForm(forms.Form):
    name = forms.CharField(max_length=100, label="Token name")
    days = forms.TypedChoiceField(
        label="Expiry",
        choices=[(7, "In a week"), (30, "In 30 days"), (90, "In 90 days"), (365, "In a year"), ("", "Never")],
        coerce=int,
        initial=90,
        required=False,
    )

    def expires_at(self, now: datetime) -> datetime | None:
        days = self.cleaned_data["days"]
        return now + timedelta(days=days) if days else None


class OptionsForm(forms.Form):
    """What the uploader can say about a file, on the page, through the API and on the command line."""

    provider = forms.CharField(required=False, max_length=60, help_text="For rows that name none.")
    currency = forms.CharField(required=False, help_text="For amounts that name none, such as USD.")
    site = forms.CharField(required=False, max_length=100, help_text="For rows that name none.")
    cluster = forms.CharField(required=False, max_length=100, help_text="Its name, if there are several.")
    allow = forms.BooleanField(
        required=False,
        label="Allow its providers and regions",
        help_text="Otherwise a public catalog's new ones are only listed.",
    )
    per = forms.ChoiceField(
        required=False,
        label="A price is for",
        choices=[("", "–"), ("gpu", "One GPU"), ("instance", "A whole instance")],
    )
    decimal_mark = forms.ChoiceField(
        required=False, choices=[("", "–"), (".", "Point: 1,234.50"), (",", "Comma: 1.234,50")]
    )
    date_order = forms.ChoiceField(
        required=False,
        label="Dates begin with",
        choices=[("", "–"), ("day", "The day: 31/12/2026"), ("month", "The month: 12/31/2026")],
    )
    basis = forms.ChoiceField(
        required=False,
        label="The Azure export is",
        choices=[("", "–"), ("billed", "Actual cost"), ("amortized", "Amortized cost")],
    )
    earlier = forms.ChoiceField(
        required=False,
        label="The stored invoice",
        choices=[("", "–"), ("replace", "Is replaced by this one"), ("add", "Is kept: both count")],
    )

    def clean_currency(self) -> str:
        if currency := str(self.cleaned_data["currency"]).upper():
            validate_currency(currency)
        return currency

    def options(self) -> Options:
        names = OptionsForm.base_fields.keys() & self.fields.keys()
        return Options(**{name: self.cleaned_data[name] for name in names})


class ImportForm(OptionsForm):
    kind = forms.ChoiceField(widget=forms.RadioSelect)
    file = forms.FileField(
        help_text="CSV, TSV, XLSX, JSON or Parquet, also as gzip or zip. You see a preview first."
    )


class CorrectionForm(OptionsForm):
    """Only the options that apply to this file, and a choice of header for each of our columns."""

    def __init__(self, data: Any, upload: Upload) -> None:
        importer, report = IMPORTERS[upload.kind], upload.report or {}
        mapping = {f"column-{key}": name for key, name in report.get("mapping", {}).items()}
        super().__init__(data, initial=upload.options | mapping)
        raised = {*report.get("questions", ()), *report.get("offered", ())}
        asked = [name for name in QUESTIONS if name in raised or upload.options.get(name)]
        self.fields = {name: self.fields[name] for name in (*asked, *importer.asks_for)}
        self.columns = importer.formats[0].columns if report.get("header") else ()
        choices = [("", "–"), *((name, name) for name in dict.fromkeys(report.get("header", ())) if name)]
        for column in self.columns:
            label = column.key + " (needed)" * column.required
            self.fields[f"column-{column.key}"] = forms.ChoiceField(
                required=False, choices=choices, label=label, help_text=column.about
            )
        self.earlier_mapping = upload.options.get("mapping", {})

    def option_fields(self) -> list[forms.BoundField]:
        return [field for field in self if not field.name.startswith("column-")]

    def column_fields(self) -> list[forms.BoundField]:
        return [field for field in self if field.name.startswith("column-")]

    def options(self) -> Options:
        changed = {
            field.name.removeprefix("column-"): field.data or ""
            for field in self.column_fields()
            if field.name in self.changed_data
        }
        return replace(super().options(), mapping=self.earlier_mapping | changed)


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
        """The matching records. An invalid filter matches none, so that it cannot pass for a valid one."""
        if not self.is_valid():
            return ChangeRecord.objects.none()
        values = self.cleaned_data
        first, last = values["first_day"], values["last_day"]
        zone = timezone.get_current_timezone()
        wanted = {
            "user": values["who"],
            "action": values["action"],
            "object_type": values["object_type"],
            "at__gte": first and datetime.combine(first, time(), zone),
            "at__lt": last and datetime.combine(last + timedelta(days=1), time(), zone),
        }
        rows = ChangeRecord.objects.select_related("user")
        return rows.filter(**{lookup: value for lookup, value in wanted.items() if value})
