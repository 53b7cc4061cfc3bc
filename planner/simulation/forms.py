"""The forms of what-ifs and replays. The API and the `replay` command validate with them too."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any, cast

from django import forms
from django.db.models import QuerySet

from core.imports.errors import Unreadable
from core.web.forms import RecordForm, SuggestInput
from fleet.models import GpuType, Purchase, Site
from fleet.models.hardware import MAX_GPUS
from fleet.selectors import active_pools, own_sites, provider_sites, usable_sites
from planner.models import WhatIf
from planner.simulation.additions import site_fault, site_named
from planner.simulation.replay.assumptions import MAX_DAYS, Assumptions, ReplayConfig
from planner.simulation.replay.spot_traces import MAX_BYTES, SpotTrace, read_spot_trace

ASSUMED = [each.name for each in fields(Assumptions)]
# For each way of adding GPUs, its fields: how many, their type, their site and their price.
OPTIONS = {
    "buy": ("buy", "buy_type", "buy_site", "own_price"),
    "commit": ("commit", "commit_type", "commit_site", "committed_price"),
}
OPTION_FIELDS = [name for names in OPTIONS.values() for name in names]
FIELD_BY_TYPE: dict[object, type[forms.Field]] = {int: forms.IntegerField, bool: forms.BooleanField}


def _site_input(sites: Callable[[], QuerySet[Site]]) -> SuggestInput:
    return SuggestInput(lambda: sites().values_list("name", flat=True))


class WhatIfForm(RecordForm[WhatIf]):
    headings = {"added_gpus": "Add GPUs of any type, at any site"}

    class Meta(RecordForm.Meta):
        model = WhatIf
        fields = [
            *("racks", "racks_pool", "price_per_gpu_hour", "priced_pool"),
            *("lost_site", "demand_percent", "daily_rent_budget", "compare_budgets"),
            *("added_gpus", "added_gpu_type", "added_site", "added_price_per_gpu_hour"),
            *("added_purchase", "added_region"),
        ]
        widgets = {"added_site": _site_input(usable_sites)}

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.offer("racks_pool", active_pools().filter(purchase=Purchase.OWN))
        self.offer("priced_pool", active_pools().exclude(purchase=Purchase.OWN))
        self.offer("added_gpu_type", GpuType.objects.exclude(speed=None))
        cast(forms.ChoiceField, self.fields["added_purchase"]).choices = [("", "–"), *WhatIf.Purchase.choices]


def _gpus(label: str, about: str) -> forms.IntegerField:
    return forms.IntegerField(label=label, help_text=about, required=False, min_value=1, max_value=MAX_GPUS)


class GpuTypeField(forms.ModelChoiceField):  # type: ignore[type-arg]
    """A type that is planned on, by its name in any letter case."""

    def __init__(self, **options: Any) -> None:
        super().__init__(GpuType.objects.exclude(speed=None), to_field_name="name", required=False, **options)

    def to_python(self, value: Any) -> GpuType | None:
        if value in self.empty_values:
            return None
        known = {each.name: each for each in GpuType.objects.exclude(speed=None)}
        by_folded_name = {name.casefold(): each for name, each in known.items()}
        if found := known.get(value) or by_folded_name.get(str(value).casefold()):
            return found
        raise forms.ValidationError(
            f"There is no GPU type {str(value)[:50]!r} with a speed. Known: {', '.join(known)}. "
            "A planner adds one under GPU types."
        )


def _site(label: str, sites: Callable[[], QuerySet[Site]], about: str) -> forms.CharField:
    widget = _site_input(sites)
    return forms.CharField(label=label, help_text=about, required=False, max_length=100, widget=widget)


class AssumptionsForm(forms.Form):
    """The settings that need no database. What is left empty takes its default."""

    buy = _gpus("Compare with buying", "This many more GPUs.")
    commit = _gpus("Compare with committing to", "This many GPUs at a provider.")

    def __init__(self, data: Any = None, files: Any = None, *, like: ReplayConfig | None = None) -> None:
        like = like or ReplayConfig()
        super().__init__(data, files, initial=vars(like) | vars(like.assumptions))
        for each in fields(Assumptions):
            kind = FIELD_BY_TYPE.get(each.type, forms.FloatField)
            self.fields[each.name] = kind(required=False, **each.metadata)

    def config(self) -> ReplayConfig:
        given = {name: value for name, value in self.cleaned_data.items() if value is not None}
        given |= {name: value.name for name, value in given.items() if isinstance(value, GpuType)}
        assumptions = Assumptions(**{name: given[name] for name in ASSUMED if name in given})
        settings = {each.name: given[each.name] for each in fields(ReplayConfig) if each.name in given}
        return ReplayConfig(assumptions=assumptions, **settings)


class LogFormatForm(forms.Form):
    """For a log that leaves open how its dates or numbers are written."""

    date_order = forms.ChoiceField(
        label="The log's dates",
        required=False,
        choices=[("", "As the log shows"), ("day", "Day first: 31/12"), ("month", "Month first: 12/31")],
    )
    decimal_mark = forms.ChoiceField(
        label="The log's decimal mark",
        required=False,
        choices=[("", "As the log shows"), (".", "Point: 1.5"), (",", "Comma: 1,5")],
    )


class ReplayForm(AssumptionsForm, LogFormatForm):
    gpus = _gpus("Own GPUs", "They stand in for a fleet. Empty: your own fleet and quotes.")
    gpu_type = GpuTypeField(label="The log's GPUs", empty_label=None)
    from_day = forms.IntegerField(
        required=False, min_value=0, max_value=100_000, help_text="The log's first day is 0."
    )
    days = forms.IntegerField(required=False, min_value=1, max_value=MAX_DAYS, help_text=f"Up to {MAX_DAYS}.")
    spot_trace = forms.FileField(
        required=False, help_text="JSON that says when spot GPUs are reclaimed. Empty: they never are."
    )
    buy_type = GpuTypeField(label="Type to buy", empty_label="As the largest own pool")
    buy_site = _site(
        "Site of the bought GPUs", own_sites, "An own site, or a new name. Empty: where most such GPUs are."
    )
    commit_type = GpuTypeField(label="Type to commit to", empty_label="As the largest own pool")
    commit_site = _site("Site of the committed GPUs", provider_sites, "A provider's site, or a new name.")
    field_order = ["log", "gpus", "gpu_type", "from_day", "days"]

    def __init__(self, data: Any = None, files: Any = None, *, like: ReplayConfig | None = None) -> None:
        super().__init__(data, files, like=like)
        # A default price that is filled in would pass for the price of whichever type is chosen.
        for _, type_field, _, price in OPTIONS.values():
            default = getattr(Assumptions(), price)
            self.fields[price].widget.attrs["placeholder"] = f"{default:.2f}"
            if self.initial[price] == default and not self.initial[type_field]:
                self.initial = {**self.initial, price: None}

    def offer_trace(self, earlier: SpotTrace) -> None:
        """Offer to play an earlier replay's trace again, where no other is sent."""
        self.earlier_trace, label = earlier, f"Use {earlier.name} again"
        self.fields["same_trace"] = forms.BooleanField(required=False, initial=True, label=label)

    def clean_same_trace(self) -> None:
        if self.cleaned_data["same_trace"] and not self.cleaned_data.get("spot_trace"):
            self.cleaned_data["spot_trace"] = self.earlier_trace

    def clean_spot_trace(self) -> SpotTrace | None:
        if (file := self.cleaned_data["spot_trace"]) is None:
            return None
        try:
            return read_spot_trace("".join(filter(str.isprintable, file.name)), file.read(MAX_BYTES + 1))
        except Unreadable as error:
            raise forms.ValidationError(str(error)) from None

    def main_fields(self) -> list[forms.BoundField]:
        return [field for field in self if field.name not in (*ASSUMED, *OPTION_FIELDS)]

    def option_fields(self) -> list[forms.BoundField]:
        return [self[name] for name in OPTION_FIELDS]

    def assumed_fields(self) -> list[forms.BoundField]:
        return [self[name] for name in ASSUMED if name not in OPTION_FIELDS]

    def clean(self) -> None:
        config = self.config()
        assumed = config.assumptions
        if assumed.training + assumed.finetune + assumed.batch > 100:
            self.add_error("batch", "Training, fine-tuning and batch make more than 100 %.")
        if not GpuType.objects.filter(name=config.gpu_type).exclude(speed=None).exists():
            self.add_error("gpu_type", "Say on which type of GPU the log's jobs ran.")
        for option in OPTIONS:
            self._check_option(option, config)

    def _check_option(self, option: str, config: ReplayConfig) -> None:
        gpus, type_field, site_field, price = OPTIONS[option]
        gpu_type, site = getattr(config, type_field), getattr(config, site_field)

        def is_left_out(name: str) -> bool:
            return name not in self.errors and self.cleaned_data.get(name) is None

        if (gpu_type or site) and is_left_out(gpus):
            self.add_error(gpus, "Say how many GPUs to add.")
        if gpu_type not in ("", config.gpu_type) and is_left_out(price):
            self.add_error(price, f"Give the price of an hour of one {gpu_type}.")
        # A stand-in fleet has none of the installation's sites.
        known = site_named(site, Site.objects.all()) if site and not config.gpus else None
        if fault := site_fault(known, is_bought=option == "buy"):
            self.add_error(site_field, fault)


class ReplayUploadForm(ReplayForm):
    log = forms.FileField(
        label="Job log",
        required=False,
        help_text="sacct --parsable2, or a sheet with submit time, duration and GPUs. Empty: your last days.",
    )
