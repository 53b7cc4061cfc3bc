"""One row of each of a question's lists. What is left empty takes the default in `question.py`."""

from typing import Any, ClassVar

from django import forms

from core.imports.formats import plain
from core.models import Team
from core.web.forms import SuggestInput
from fleet.models import GpuType, Purchase, Site
from fleet.models.hardware import MAX_GPUS
from fleet.selectors import active_pools
from planner.capacity.question import MAX_MONTHS


def whole(label: str, low: int, high: int, about: str = "", *, required: bool = False) -> forms.Field:
    return forms.IntegerField(label=label, min_value=low, max_value=high, help_text=about, required=required)


def number(label: str, low: float, high: float, about: str = "", *, required: bool = False) -> forms.Field:
    return forms.FloatField(label=label, min_value=low, max_value=high, help_text=about, required=required)


def rate(label: str, about: str = "", *, required: bool = False) -> forms.Field:
    return number(f"{label}, % a year", -90, 400, about, required=required)


class GpuTypeField(forms.ChoiceField):
    """Its choices are set by `QuestionForm`, which reads them once for all rows."""

    def to_python(self, value: Any) -> str:
        text = str(super().to_python(value))
        return next((str(name) for name, _ in self.choices if text and plain(name) == plain(text)), text)  # type: ignore[misc,union-attr]

    def offer(self, names: list[str], empty: str) -> None:
        self.choices = [("", empty), *((name, name) for name in names)]
        known = ", ".join(names).replace("%", "%%")
        self.error_messages["invalid_choice"] = f"There is no GPU type “%(value)s”. There are: {known}."


def planned_types() -> list[str]:
    return list(GpuType.objects.exclude(speed=None).values_list("name", flat=True))


def own_pools() -> list[tuple[str, str]]:
    return [(pool.slug, str(pool)) for pool in active_pools().filter(purchase=Purchase.OWN)]


class RowForm(forms.Form):
    title: ClassVar[str]
    noun: ClassVar[str]

    def check_against(self, question: dict[str, Any]) -> None:
        """Add the errors that depend on the rest of the question."""


class _UnitsForm(RowForm):
    def check_against(self, question: dict[str, Any]) -> None:
        given = self.cleaned_data
        given["unit_gpus"] = given["unit_gpus"] or question["unit_gpus"]
        if (given["max_gpus"] or MAX_GPUS) < given["unit_gpus"]:
            self.add_error("max_gpus", f"That is less than one unit of {given['unit_gpus']} GPUs.")


class PurchaseForm(_UnitsForm):
    title, noun = "What you could buy", "purchase"
    gpu_type = GpuTypeField(label="GPU type")
    site = forms.CharField(
        max_length=100,
        required=False,
        help_text="It may be a new one. Empty: that of your largest pool.",
        widget=SuggestInput(lambda: Site.objects.filter(provider=None).values_list("name", flat=True)),
    )
    unit_gpus = whole("GPUs in a node or rack", 1, 4096, "It is bought in these units.")
    max_gpus = whole("At most, GPUs", 1, MAX_GPUS, "What there is power and space for.")
    price = number("Price per GPU", 0.01, 10**9, "With its share of the server and network.")
    kilowatts = number("Power per GPU, kW", 0, 100, "The mean, with server and cooling.")
    space_price = number("Space and upkeep", 0, 10**7, "Per GPU and month.")
    hourly_price = number("All-in price per GPU hour", 0.001, 10**6, "In place of price, power and space.")
    life_months = whole("Useful life, months", 1, 120)
    delivery_months = whole("Delivery time, months", 0, MAX_MONTHS - 1)

    def clean(self) -> None:
        given = self.cleaned_data
        if given.get("hourly_price") and any(
            given.get(name) for name in ("price", "kilowatts", "space_price")
        ):
            self.add_error("hourly_price", "It covers price, power and space. Give either it or those.")
        elif not self.errors and not (given["hourly_price"] or given["price"]):
            self.add_error("price", "Give a price per GPU, or an all-in price per GPU hour.")
        if name := plain(given.get("site", "")):
            rented = Site.objects.exclude(provider=None).values_list("name", "slug")
            if any(name in map(plain, names) for names in rented):
                self.add_error("site", "That is a provider's site. Enter a commitment instead.")

    def check_against(self, question: dict[str, Any]) -> None:
        super().check_against(question)
        if (self.cleaned_data["delivery_months"] or 0) >= question["months"]:
            self.add_error("delivery_months", "It would arrive after the plan's last month.")


class CommitmentForm(_UnitsForm):
    title, noun = "What you could commit to", "commitment"
    gpu_type = GpuTypeField(label="GPU type")
    hourly_price = number("Price per GPU hour", 0.001, 10**6, "With the part paid up front.", required=True)
    term_months = whole("Term, months", 1, 60)
    upfront_percent = number("Paid up front, %", 0, 100)
    unit_gpus = whole("GPUs in an instance", 1, 4096)
    max_gpus = whole("At most, GPUs", 1, MAX_GPUS)


class RetirementForm(RowForm):
    title, noun = "What you could retire", "pool"
    pool = forms.ChoiceField(error_messages={"invalid_choice": "There is no own pool “%(value)s”."})
    hourly_saving = number("Saving per GPU hour", 0, 10**6, "Power, space and upkeep.", required=True)
    resale_price = number("Resale price per GPU", 0, 10**9)
    by_month = whole("By month", 1, MAX_MONTHS, "Empty: only if it pays.")

    def check_against(self, question: dict[str, Any]) -> None:
        if question.get("gpus") is not None:
            self.add_error("pool", "Only a pool of your own fleet can be retired. Leave “Own GPUs” empty.")


class TeamForm(RowForm):
    title, noun = "Teams that grow differently", "team"
    team = forms.CharField(
        max_length=200,
        help_text="As it is named in the demand.",
        widget=SuggestInput(lambda: Team.objects.values_list("name", flat=True)),
    )
    growth = rate("Growth", required=True)


class ProjectForm(RowForm):
    title, noun = "Projects to come", "project"
    name = forms.CharField(max_length=100)
    gpus = whole("GPUs", 1, MAX_GPUS, "Of the demand's type, day and night.", required=True)
    from_month = whole("From month", 1, MAX_MONTHS, "1 is next month.")
    months = whole("For months", 1, 120, "Empty: for good.")

    def check_against(self, question: dict[str, Any]) -> None:
        if (self.cleaned_data["from_month"] or 1) > question["months"]:
            self.add_error("from_month", "It would begin after the plan's last month.")
