from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

from django import forms
from django.db.models import Model, QuerySet

from core.web.forms import RecordForm
from fleet import models
from fleet.models.commitments import KINDS_BY_FIELD
from fleet.models.hardware import MAX_GPUS
from fleet.models.quotes import RATES_PER_GB
from fleet.selectors import active_racks, own_pools, own_sites, provider_sites
from fleet.services.quotes import TERMS

M = TypeVar("M", bound=Model)


class FleetForm(RecordForm[M]):
    choices: Mapping[str, Callable[[], QuerySet[Any]]] = {}  # by field
    fixed_once_saved: Sequence[str] = ()

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        for name, rows in self.choices.items():
            self.offer(name, rows())
        if self.instance.pk:
            self.freeze(*self.fixed_once_saved)


def _form(model: type[Model], *fields: str) -> Any:
    return forms.modelform_factory(model, RecordForm, fields=fields)


GpuTypeForm = _form(models.GpuType, "name", "memory_gb", "platform", "speed")
GpuAliasForm = _form(models.GpuAlias, "alias", "gpu_name", "instance_gpus")
ProviderForm = _form(models.Provider, "name", "slug", "is_allowed")
SITE_TERMS = ("region", "bandwidth_gbit", "copy_minutes", "copy_price_per_gb", "time_zone")
SiteForm = _form(models.Site, "name", "slug", "provider", "location", *SITE_TERMS)
OwnSiteForm = _form(models.Site, "name", "slug", *SITE_TERMS)
WindowForm = _form(models.Window, "name", "weekly")
StorageRootForm = _form(models.StorageRoot, "location", "team")
FleetDefaultsForm = _form(
    models.FleetDefaults,
    *("own_copy_minutes", "cloud_copy_minutes", "gpus_per_rack", "gpus_per_node"),
    *("spot_surcharge_percent", "max_spot_gpus", "stale_days"),
)


class PoolForm(RecordForm[models.Pool]):
    gpus = forms.IntegerField(
        label="GPUs",
        min_value=0,
        max_value=MAX_GPUS,
        help_text="They are put into racks of the default size.",
    )
    field_order = ["site", "gpu_type", "gpus"]

    class Meta(RecordForm.Meta):
        model = models.Pool
        fields = [
            *("site", "gpu_type", "slug", "lead_minutes"),
            *("staffed_from", "staffed_until", "staffed_at_weekends", "partition"),
        ]

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if not self.instance.pk:
            self.offer("site", own_sites())
            return
        self.freeze("site", "gpu_type")
        self.initial["gpus"] = self.instance.gpus
        if not self.instance.is_own:
            del self.fields["gpus"]

    def service_arguments(self) -> dict[str, Any]:
        return {"gpus": self.cleaned_data.get("gpus")}


class RackForm(FleetForm[models.Rack]):
    choices = {"pool": own_pools}
    fixed_once_saved = ("pool", "num_gpus", "gpus_per_node")

    class Meta(RecordForm.Meta):
        model = models.Rack
        fields = ["pool", "name", "num_gpus", "gpus_per_node"]


class QuoteForm(RecordForm[models.Quote]):
    headings = {"site": "What", "rate": "Price", "valid_from": "When", "max_gpus": "Further terms"}

    class Meta(RecordForm.Meta):
        model = models.Quote
        fields = [
            *("site", "gpu_type", "purchase", "product", "instance_gpus", "interconnect"),
            *("rate", "currency", "unit", "per_instance", "valid_from", "valid_until", "weekly"),
            *("max_gpus", "surcharge_percent", "min_billed_seconds", "billing_step_seconds", *RATES_PER_GB),
            *("source", "not_planned"),
        ]

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.offer("site", provider_sites())
        choice = cast(forms.NullBooleanSelect, self.fields["interconnect"].widget)
        choice.choices = [("unknown", "By instance type"), ("true", "Yes"), ("false", "No")]
        if self.instance.is_used:
            self.freeze(*TERMS)
            self.fields["rate"].help_text = "A run has used this quote. For a new price, add one."


class CommitmentForm(FleetForm[models.Commitment]):
    choices = {"site": provider_sites}
    switch = "kind"
    kinds_by_field = KINDS_BY_FIELD

    class Meta(RecordForm.Meta):
        model = models.Commitment
        fields = [
            *("kind", "name", "site", "gpu_type", "num_gpus", "instance_gpus", "money_per_hour"),
            *("rate_per_gpu_hour", "total_price", "currency", "starts_at", "months", "ends_at"),
        ]


class OutageForm(FleetForm[models.Outage]):
    choices = {"pool": own_pools, "rack": active_racks}

    class Meta(RecordForm.Meta):
        model = models.Outage
        fields = ["kind", "pool", "rack", "starts_at", "ends_at", "note"]


class ReservationForm(FleetForm[models.Reservation]):
    choices = {"pool": own_pools}

    class Meta(RecordForm.Meta):
        model = models.Reservation
        fields = ["pool", "team", "num_gpus", "starts_at", "ends_at", "note"]


class ExchangeRateForm(FleetForm[models.ExchangeRate]):
    class Meta:
        model = models.ExchangeRate
        fields = ["day", "currency", "per_euro"]
        labels = {"per_euro": "For one euro"}
        help_texts = {
            "day": "The rate holds from this day until the next that has one.",
            "currency": "An ISO 4217 code, such as USD.",
            "per_euro": "How much of the currency one euro buys.",
        }
        widgets = {"day": forms.DateInput({"type": "date"}, "%Y-%m-%d")}
