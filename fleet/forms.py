from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

from django import forms
from django.db.models import Model, Q, QuerySet

from core.web.forms import RecordForm
from fleet import models
from fleet.backends.registry import BACKEND_TYPES
from fleet.models.commitments import KINDS_BY_FIELD
from fleet.models.hardware import MAX_GPUS
from fleet.models.quotes import RATES_PER_GB
from fleet.selectors import active_pools, active_racks, own_pools, own_sites, provider_sites, usable_sites
from fleet.services.quotes import TERMS

M = TypeVar("M", bound=Model)
# The fields of a back end that only some kinds have.
KIND_FIELDS = dict.fromkeys(name for rules in BACKEND_TYPES.values() for name in rules.form_fields)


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
AccountForm = _form(models.Account, "cluster", "name", "team")
StorageRootForm = _form(models.StorageRoot, "location", "team")
TenancyForm = _form(models.Tenancy, "backend", "team", "name", "unix_user", "instance_profile")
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


class ClusterForm(FleetForm[models.Cluster]):
    choices = {"site": own_sites}
    fixed_once_saved = ("kind", "site")
    switch = "kind"
    kinds_by_field = dict.fromkeys(["address", "token", "authority"], (models.Cluster.Kind.KUBERNETES,))

    class Meta(RecordForm.Meta):
        model = models.Cluster
        fields = [
            *("name", "kind", "site", "default_team", "gpu_type", "usual_hours", "stale_minutes"),
            *("address", "token", "authority"),
        ]
        widgets = {
            "token": forms.PasswordInput({"autocomplete": "off"}),
            "authority": forms.Textarea({"rows": 3}),
        }


class BackendForm(RecordForm[models.Backend]):
    pools = forms.ModelMultipleChoiceField(
        models.Pool.objects.none(),
        required=False,
        widget=forms.CheckboxSelectMultiple,
        help_text="gpuplan then starts every job there that has a command, which may cost money.",
    )
    switch = "kind"
    kinds_by_field = {
        name: tuple(kind for kind, rules in BACKEND_TYPES.items() if name in rules.form_fields)
        for name in KIND_FIELDS
    }

    class Meta(RecordForm.Meta):
        model = models.Backend
        fields = ["name", "kind", "root", *KIND_FIELDS]

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        own = Q(backend=self.instance.pk or 0)
        self.offer("pools", active_pools().filter(own | Q(backend=None, site__in=usable_sites())))
        self.offer("root", models.StorageRoot.objects.filter(team=None))
        if self.instance.pk:
            self.initial["pools"] = list(self.instance.pools.all())
            self.freeze("kind")

    def service_arguments(self) -> dict[str, Any]:
        return {"pools": self.cleaned_data["pools"]}
