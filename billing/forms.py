"""The forms for rules, rentals, decisions and manually entered invoices, and the lists' filters."""

import re
from datetime import timedelta
from typing import Any

from django import forms
from django.conf import settings
from django.core.exceptions import ValidationError
from django.core.files.uploadedfile import UploadedFile

from billing.models import BillRule, InternalRate, Invoice, MonthMail, Subject, Tolerances
from billing.selectors.invoices import candidate_runs, decision_on
from billing.states import Flag, LineKind, Status
from core.currency_codes import validate_currency
from core.dates import local_moment
from core.models import Installation, Team
from core.money import exact_text, total
from core.web.forms import DayField, RecordForm
from planner.filters import Filter, choice
from planner.models import Rental, Run

MOST_LINES = 100  # Django takes 1,000 fields in a form.


class RunIdsField(forms.CharField):
    """Run numbers as text, since a list to choose from would have every run there ever was."""

    def __init__(self, **options: Any) -> None:
        super().__init__(required=False, max_length=5000, **options)

    def prepare_value(self, value: Any) -> Any:
        return ", ".join(str(run.pk) for run in value) if isinstance(value, list) else value

    def clean(self, value: Any) -> list[Run]:
        words = re.findall(r"[^\s,;]+", super().clean(value))
        if wrong := [word for word in words if not re.fullmatch("[0-9]{1,18}", word)]:
            raise ValidationError(f"“{wrong[0]}” is not the number of a run.")
        runs = Run.objects.in_bulk(set(map(int, words)))
        if missing := set(map(int, words)) - set(runs):
            raise ValidationError(f"There is no run {min(missing)}.")
        return list(runs.values())


class RentalForm(RecordForm[Rental]):
    runs = RunIdsField(help_text="Their numbers, with commas between. Empty: they are matched by time.")

    class Meta(RecordForm.Meta):
        model = Rental
        fields = [
            "provider",
            "resource_id",
            "started_at",
            "released_at",
            "gpu_type",
            "num_gpus",
            "purchase",
            "team",
            "runs",
        ]


class BillRuleForm(RecordForm[BillRule]):
    switch, kinds_by_field = "effect", {"team": list(BillRule.TEAM_EFFECTS)}

    class Meta(RecordForm.Meta):
        model = BillRule
        fields = ["field", "value", "effect", "team", "provider"]


class InternalRateForm(RecordForm[InternalRate]):
    class Meta(RecordForm.Meta):
        model = InternalRate
        fields = ["gpu_type", "rate"]


class TolerancesForm(RecordForm[Tolerances]):
    class Meta(RecordForm.Meta):
        model = Tolerances
        fields = ["rate_percent", "grace_minutes", "least_amount"]


class MonthMailForm(RecordForm[MonthMail]):
    class Meta(RecordForm.Meta):
        model = MonthMail
        fields = ["recipients"]
        widgets = {"recipients": forms.Textarea({"rows": 3})}

    @property
    def sends_email(self) -> bool:
        return settings.SENDS_EMAIL

    @property
    def is_demo(self) -> bool:
        return Installation.load().is_demo


class DecisionForm(forms.Form):
    status = forms.ChoiceField(choices=[each for each in Status.choices if each[0] != Status.FINE])
    comment = forms.CharField(required=False, max_length=2000)
    hours = forms.DecimalField(required=False, max_digits=20)
    amount = forms.DecimalField(required=False, max_digits=20)


class AssignmentForm(forms.Form):
    """Assigns a machine to runs, or splits it between teams."""

    runs = forms.TypedMultipleChoiceField(
        coerce=int, required=False, widget=forms.CheckboxSelectMultiple, label="It served these runs"
    )
    more_runs = RunIdsField(label="Other runs", help_text="Their numbers.")

    def __init__(self, data: Any, subject: Subject) -> None:
        decision = decision_on(subject)
        run_ids, shares = (decision.run_ids, decision.shares) if decision else ([], {})
        initial = {"runs": run_ids} | {f"team-{pk}": share for pk, share in shares.items()}
        super().__init__(data, initial=initial)
        choices = [(run.pk, _run_label(run)) for run in candidate_runs(subject, run_ids)]
        self.fields["runs"].choices = choices  # type: ignore[attr-defined]
        self.teams = {f"team-{team.pk}": team for team in Team.objects.all()}
        for name, team in self.teams.items():
            self.fields[name] = forms.DecimalField(
                label=team.name, required=False, min_value=0, max_value=100, decimal_places=4
            )

    def team_fields(self) -> list[forms.BoundField]:
        return [self[name] for name in self.teams]

    def service_arguments(self) -> dict[str, Any]:
        values = self.cleaned_data
        shares = {team: values[name] for name, team in self.teams.items() if values[name]}
        return {"run_ids": [*values["runs"], *(run.pk for run in values["more_runs"])], "shares": shares}


def _run_label(run: Run) -> str:
    return f"{run.job} ({run.team}, {run.num_gpus}×{run.pool.gpu_type}, {local_moment(run.starts_at)})"


class InvoiceFilter(Filter):
    state = choice("Current versions", [*Invoice.State.choices[1:], ("all", "All versions")])


class MachineFilter(Filter):
    status = choice("All machines", Status.choices)
    flag = choice("Flagged or not", Flag.choices)


class InvoiceForm(forms.Form):
    """An invoice that came on paper or as a PDF."""

    provider = forms.CharField(max_length=60)
    number = forms.CharField(
        max_length=100, label="Invoice number", help_text="The same number again is a re-issue."
    )
    first_day = DayField(label="Period from")
    last_day = DayField(label="Up to and including")
    currency = forms.CharField(max_length=3)
    total = forms.DecimalField(
        max_digits=20, label="Total on the invoice", help_text="The lines must add up to it."
    )
    pdf = forms.FileField(required=False, label="The PDF")
    earlier = forms.ChoiceField(
        required=False,
        label="The stored invoice",
        choices=[("", "–"), ("replace", "Is replaced by this one"), ("add", "Is kept: both count")],
        widget=forms.HiddenInput,
    )

    def show_question(self) -> None:
        """Offer the choice once it has been asked for."""
        if "earlier" in self.errors or self.data.get("earlier"):
            field = self.fields["earlier"]
            field.widget = forms.Select(choices=field.choices)  # type: ignore[attr-defined]

    def clean_currency(self) -> str:
        validate_currency(currency := str(self.cleaned_data["currency"]).upper())
        return currency

    def clean_pdf(self) -> "UploadedFile[Any] | None":
        pdf: UploadedFile[Any] | None = self.cleaned_data["pdf"]
        if pdf and b"%PDF-" not in pdf.read(1024):
            raise ValidationError("This is not a PDF. A table goes in under Files.")
        return pdf


class LineForm(forms.Form):
    category = forms.ChoiceField(choices=LineKind.choices, initial=LineKind.GPU, label="For")
    description = forms.CharField(max_length=200)
    gpu = forms.CharField(required=False, max_length=60, label="GPU type")
    resource = forms.CharField(required=False, max_length=200, label="Machine id")
    first_day = DayField(required=False, label="From")
    last_day = DayField(required=False, label="Until")
    quantity = forms.DecimalField(required=False, min_value=0, max_digits=20, label="GPU hours")
    amount = forms.DecimalField(max_digits=20)


LineForms = forms.formset_factory(LineForm, extra=5, max_num=MOST_LINES, absolute_max=MOST_LINES)


def sheet_rows(heading: dict[str, Any], lines: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The filled-in forms as rows of the invoice sheet."""
    if not lines:
        raise ValidationError("Fill in at least one line.")
    if (summed := total(line["amount"] for line in lines)) != heading["total"]:
        raise ValidationError({"total": f"The lines add up to {exact_text(summed)}."})
    rows = []
    for line in lines:
        first, last = (line[name] or heading[name] for name in ("first_day", "last_day"))
        if last < first:
            raise ValidationError(f"“{line['description']}” ends before it begins.")
        row = {name: heading[name] for name in ("provider", "number", "currency")}
        row |= {name: line[name] for name in ("category", "description", "gpu", "resource")}
        row |= {"start": first, "end": last + timedelta(days=1), "amount": f"{line['amount']:f}"}
        is_timed = line["category"] == LineKind.GPU and line["quantity"] is not None
        row["quantity"] = f"{line['quantity']:f}" if is_timed else ""
        row["unit"] = "GPU hours" if is_timed else ""
        rows.append(row)
    return rows
