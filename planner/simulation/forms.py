"""The forms of what-ifs and replays. The API and the `replay` command validate with them too."""

from dataclasses import fields
from typing import Any

from django import forms

from core.imports.errors import Unreadable
from core.web.forms import RecordForm
from fleet.models import GpuType, Purchase
from fleet.models.hardware import MAX_GPUS
from fleet.selectors import active_pools
from planner.models import WhatIf
from planner.simulation.replay.assumptions import MAX_DAYS, Assumptions, ReplayConfig
from planner.simulation.replay.spot_traces import MAX_BYTES, SpotTrace, read_spot_trace

ASSUMED = [each.name for each in fields(Assumptions)]
FIELD_BY_TYPE: dict[object, type[forms.Field]] = {int: forms.IntegerField, bool: forms.BooleanField}


class WhatIfForm(RecordForm[WhatIf]):
    class Meta(RecordForm.Meta):
        model = WhatIf
        fields = [
            *("racks", "racks_pool", "price_per_gpu_hour", "priced_pool"),
            *("lost_site", "demand_percent", "daily_rent_budget", "compare_budgets"),
        ]

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.offer("racks_pool", active_pools().filter(purchase=Purchase.OWN))
        self.offer("priced_pool", active_pools().exclude(purchase=Purchase.OWN))


def _gpus(label: str, about: str) -> forms.IntegerField:
    return forms.IntegerField(label=label, help_text=about, required=False, min_value=1, max_value=MAX_GPUS)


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
        if "gpu_type" in given:
            given["gpu_type"] = str(given["gpu_type"])
        assumptions = Assumptions(**{name: given[name] for name in ASSUMED if name in given})
        settings = {each.name: given[each.name] for each in fields(ReplayConfig) if each.name in given}
        return ReplayConfig(assumptions=assumptions, **settings)


class ReplayForm(AssumptionsForm):
    gpus = _gpus("Own GPUs", "They stand in for a fleet. Empty: your own fleet and quotes.")
    gpu_type = forms.ModelChoiceField(
        GpuType.objects.exclude(speed=None),
        to_field_name="name",
        required=False,
        empty_label=None,
        label="The log's GPUs",
    )
    from_day = forms.IntegerField(
        required=False, min_value=0, max_value=100_000, help_text="The log's first day is 0."
    )
    days = forms.IntegerField(required=False, min_value=1, max_value=MAX_DAYS)
    spot_trace = forms.FileField(
        required=False, help_text="JSON that says when spot GPUs are reclaimed. Empty: they never are."
    )
    field_order = ["log", "gpus", "gpu_type", "from_day", "days"]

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
        return [field for field in self if field.name not in ASSUMED]

    def assumed_fields(self) -> list[forms.BoundField]:
        return [self[name] for name in ASSUMED]

    def clean(self) -> None:
        config = self.config()
        assumed = config.assumptions
        if assumed.training + assumed.finetune + assumed.batch > 100:
            self.add_error("batch", "Training, fine-tuning and batch make more than 100 %.")
        if not GpuType.objects.filter(name=config.gpu_type).exclude(speed=None).exists():
            self.add_error("gpu_type", "Say on which type of GPU the log's jobs ran.")


class ReplayUploadForm(ReplayForm):
    log = forms.FileField(
        label="Job log",
        required=False,
        help_text="sacct --parsable2, or a sheet with submit time, duration and GPUs. Empty: your last days.",
    )
