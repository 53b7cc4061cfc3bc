"""The form of a question. The API and the `capacity` command validate with it too."""

from dataclasses import MISSING, asdict, fields
from functools import cached_property
from typing import Any, Self

from django import forms
from django.forms import BaseFormSet, formset_factory

from core.imports.formats import plain
from fleet.models import FleetDefaults
from fleet.models.hardware import MAX_GPUS
from planner.capacity import question as parts
from planner.capacity import row_forms
from planner.capacity.question import MAX_MONTHS, Question
from planner.capacity.row_forms import GpuTypeField, RowForm, number, rate, whole
from planner.simulation.forms import LogFormatForm

MAX_OPTIONS, MAX_ROWS = 10, 50
LISTS: dict[str, tuple[type[RowForm], type]] = {
    "purchases": (row_forms.PurchaseForm, parts.PurchaseOption),
    "commitments": (row_forms.CommitmentForm, parts.CommitmentOption),
    "retirements": (row_forms.RetirementForm, parts.RetirementOption),
    "teams": (row_forms.TeamForm, parts.TeamGrowth),
    "projects": (row_forms.ProjectForm, parts.Project),
}
ONCE_EACH = {"retirements": "pool", "teams": "team"}
PRICE_FIELDS = ("on_demand_price", "spot_price", "rent_trend", "own_price", "power_price", "interest")


class QuestionForm(LogFormatForm):
    name = forms.CharField(max_length=100, required=False, help_text="To tell it from other plans.")
    months = whole("Months", 1, MAX_MONTHS, "From next month on.")
    demand_percent = number("Demand next month, %", 1, 1000, "Of the mean in the log or the history.")
    growth = rate("Growth of demand")
    gpu_type = GpuTypeField(
        label="The demand's GPUs",
        required=False,
        help_text="What a log's jobs ran on. Default: as your largest pool, or H100 if Own GPUs is set.",
    )
    gpus = whole("Own GPUs", 0, MAX_GPUS, "In place of your fleet and quotes. Empty: use those.")
    on_demand_price = number(
        "On demand, per GPU hour", 0.01, 10**6, "Empty: your quotes, or 3.00 if Own GPUs is set."
    )
    spot_price = number(
        "Spot, per GPU hour", 0, 10**6, "0: none. Empty: your quotes, or 1.20 if Own GPUs is set."
    )
    rent_trend = rate("Trend of rents", "Negative if they fall.")
    own_price = number("A GPU you own, per hour", 0, 10**6, "Where no idle cost is on record.")
    power_price = number("Power, per kWh", 0, 10**4)
    interest = number("Interest, % a year", 0, 100, "On what is paid up front.")

    def __init__(self, data: Any = None, files: Any = None, *, like: Question | None = None) -> None:
        self.like = asdict(like, dict_factory=_as_typed) if like else {"purchases": [{}], "commitments": [{}]}
        super().__init__(data, files, initial=self.like)
        self.types, self.pools = row_forms.planned_types(), row_forms.own_pools()
        self.unit_gpus = FleetDefaults.load().gpus_per_node
        self._prepare(self, Question, "Default")

    @classmethod
    def of_json(cls, given: Any, files: Any = None) -> Self:
        """The form for a question as the API and a file have it."""
        if not isinstance(given, dict):
            raise forms.ValidationError("The question must be a JSON object.")
        data = _texts(given, "", QuestionForm.base_fields, "", skip=set(LISTS))
        for name, (row_form, _) in LISTS.items():
            rows = given.get(name) or []
            if not (isinstance(rows, list) and all(isinstance(row, dict) and row for row in rows)):
                raise forms.ValidationError({name: "It must be a list of objects."})
            # As initial forms, so that a row of nulls is refused and not skipped.
            data |= {f"{name}-TOTAL_FORMS": len(rows), f"{name}-INITIAL_FORMS": len(rows)}
            for index, row in enumerate(rows):
                data |= _texts(row, f"{name}-{index}-", row_form.base_fields, f"{name}[{index}].")
        return cls(data, files)

    def _prepare(self, form: forms.BaseForm, part: type, no_type: str = "") -> None:
        """Fill in the choices, and show the defaults in the empty fields."""
        if isinstance(field := form.fields.get("gpu_type"), GpuTypeField):
            field.offer(self.types, no_type)
        if isinstance(field := form.fields.get("pool"), forms.ChoiceField):
            field.choices = [("", ""), *self.pools]
        for each in fields(part):
            if each.name in form.fields and each.default not in (MISSING, None, ""):
                default = self.unit_gpus if each.name == "unit_gpus" else each.default
                form.fields[each.name].widget.attrs["placeholder"] = default

    @cached_property
    def lists(self) -> dict[str, "BaseFormSet[RowForm]"]:
        made = {}
        for name, (row_form, part) in LISTS.items():
            # Shown as extra forms, so that a row which is emptied is dropped.
            rows = [] if self.is_bound else self.like.get(name, [])
            kind = formset_factory(row_form, extra=len(rows), max_num=MAX_ROWS, validate_max=True)
            formset = made[name] = kind(self.data if self.is_bound else None, prefix=name)
            formset.template = formset.empty_form  # type: ignore[attr-defined]
            for form in (*formset, formset.template):  # type: ignore[attr-defined]
                self._prepare(form, part)
            for form, row in zip(formset, rows, strict=False):
                form.initial = row
        return made

    def _rows(self, name: str) -> list[RowForm]:
        return [form for form in self.lists[name] if form.is_valid() and form.cleaned_data]

    def clean(self) -> None:
        settings = {"months": Question.months, "unit_gpus": self.unit_gpus} | _given(self.cleaned_data)
        for name in LISTS:
            for form in self._rows(name) if "months" in self.cleaned_data else ():
                form.check_against(settings)
        for name, key in ONCE_EACH.items():
            seen = set()
            for form in self._rows(name):
                if (value := plain(form.cleaned_data[key])) in seen:
                    form.add_error(key, "It is in the list already.")
                seen.add(value)
        for formset in self.lists.values():
            for error in formset.non_form_errors():
                self.add_error(None, f"{formset.form.title}: {error}")
        if any(form.errors for formset in self.lists.values() for form in formset):
            return
        options = sum(len(self._rows(name)) for name in ("purchases", "commitments", "retirements"))
        if not options:
            self.add_error(None, "Give at least one purchase, commitment or retirement to weigh.")
        elif options > MAX_OPTIONS:
            self.add_error(None, f"There are {options} options, and the limit is {MAX_OPTIONS}.")

    def is_valid(self) -> bool:
        return super().is_valid() and not self.faults()

    def faults(self) -> dict[str, list[str]]:
        """All errors, by their place in the JSON, such as `purchases[0].price`."""
        errors = {"": self.errors}
        for name, formset in self.lists.items():
            errors |= {f"{name}[{index}].": form.errors for index, form in enumerate(formset)}
        return {
            place + name: list(map(str, texts))
            for place, each in errors.items()
            for name, texts in each.items()
        }

    def question(self) -> Question:
        given = {
            name: value
            for name, value in _given(self.cleaned_data).items()
            if name in QuestionForm.base_fields
        }
        return Question.from_json(
            given | {name: [_given(row.cleaned_data) for row in self._rows(name)] for name in LISTS}
        )

    def demand_fields(self) -> list[forms.BoundField]:
        shown = [field for field in self.visible_fields() if field.name not in PRICE_FIELDS]
        return sorted(shown, key=lambda field: field.name in LogFormatForm.base_fields)

    def price_fields(self) -> list[forms.BoundField]:
        return [self[name] for name in PRICE_FIELDS]


class QuestionUploadForm(QuestionForm):
    log = forms.FileField(
        label="Job log",
        required=False,
        help_text="sacct --parsable2, or a sheet with submit time, duration and GPUs. Empty: your history.",
    )
    chosen_log = forms.CharField(required=False, widget=forms.HiddenInput)
    field_order = ["name", "log"]
    earlier_log = ""

    def clean_chosen_log(self) -> None:
        if (name := self.cleaned_data["chosen_log"]) and "log" not in self.files:
            self.add_error("log", f"Choose {name} again. Otherwise {self._other_demand()} is used.")

    def _other_demand(self) -> str:
        return self.earlier_log if self.earlier_log and self.data.get("same_log") else "your own history"

    def remember_log(self) -> None:
        """A browser forgets the file of a refused form. Other demand must not silently take its place."""
        if self.is_bound:
            file, self.data = self.files.get("log"), self.data.copy()  # type: ignore[attr-defined]
            is_warned = not file and set(self.faults()) == {"log"}  # It was the only thing to read.
            name = "" if is_warned else file.name if file else self.data.get("chosen_log", "")
            self.data["chosen_log"] = name
            if file and "log" not in self.errors:
                self.add_error("log", f"Choose {file.name} again: your browser does not keep it.")

    def offer_log(self, name: str) -> None:
        """Offer an earlier plan's log, for when no other is sent."""
        self.earlier_log = name
        self.fields["same_log"] = forms.BooleanField(required=False, initial=True, label=f"Use {name} again")
        self.fields["log"].help_text = "Another one. With neither, your own history is used."
        self.order_fields([*self.field_order, "same_log"])


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _texts(given: dict[str, Any], prefix: str, known: Any, place: str, skip: Any = ()) -> dict[str, Any]:
    values = {name: value for name, value in given.items() if name not in skip}
    errors = {f"{place}{name}": "There is no such field." for name in values if name not in known}
    nested = (name for name, value in values.items() if isinstance(value, list | dict | bool))
    if errors := {f"{place}{name}": "It must be a number or a text." for name in nested} | errors:
        raise forms.ValidationError(errors)
    return {prefix + name: "" if value is None else str(value) for name, value in values.items()}


def _as_typed(values: list[tuple[str, Any]]) -> dict[str, Any]:
    """45000 and not 45000.0."""
    return {
        name: int(each) if isinstance(each, float) and each.is_integer() else each for name, each in values
    }
