from typing import Any

from django.db.models import QuerySet
from django.utils import timezone
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from core.api.base import (
    AmountField,
    ModelViewSet,
    RecordSerializer,
    SingletonView,
    StrictSerializer,
)
from core.api.policies import user_of
from core.models import Role
from core.web.access import require
from fleet import forms, models, selectors
from fleet.models.hardware import MAX_GPUS
from fleet.services import backends, hardware, outages, quotes, reservations, sites


def serializer_like(form: Any) -> type[RecordSerializer[Any]]:
    """Make a serializer with the id and the fields of a model form."""
    meta = type("Meta", (), {"model": form.Meta.model, "fields": ["id", *form.Meta.fields]})
    return type(f"{form.Meta.model.__name__}Serializer", (RecordSerializer,), {"Meta": meta})


class GpuTypeViewSet(ModelViewSet[models.GpuType]):
    queryset = models.GpuType.objects.all()
    serializer_class = serializer_like(forms.GpuTypeForm)
    search_fields = ["name"]
    read_role = Role.VIEWER


class ProviderViewSet(ModelViewSet[models.Provider]):
    queryset = models.Provider.objects.all()
    serializer_class = serializer_like(forms.ProviderForm)
    search_fields = ["name", "slug"]
    write_role = Role.ADMIN


class SiteSerializer(RecordSerializer[models.Site]):
    class Meta:
        model = models.Site
        fields = ["id", *forms.SiteForm.Meta.fields, "is_allowed"]

    def validate_is_allowed(self, value: bool) -> bool:
        require(user_of(self.context["request"]), Role.ADMIN)
        return value


class SiteViewSet(ModelViewSet[models.Site]):
    queryset = models.Site.objects.select_related("provider")
    serializer_class = SiteSerializer
    search_fields = ["name", "slug"]
    read_role = Role.VIEWER
    save = staticmethod(sites.site_save)
    remove = staticmethod(sites.site_delete)
    parts = (models.SpotHistory,)


class PoolSerializer(RecordSerializer[models.Pool]):
    gpus = serializers.IntegerField(
        required=False,
        allow_null=True,
        min_value=0,
        max_value=MAX_GPUS,
        help_text="Raising it adds racks. Null for a rented pool.",
    )

    class Meta:
        model = models.Pool
        fields = ["id", "purchase", "product", "instance_gpus", "gpus", "cluster"]
        fields += ["unavailable_until", "unavailable_because"]
        fields += forms.PoolForm.Meta.fields
        read_only_fields = ["purchase"]


class PoolViewSet(ModelViewSet[models.Pool]):
    queryset = selectors.active_pools().prefetch_related("racks")
    serializer_class = PoolSerializer
    search_fields = ["slug", "site__name", "gpu_type__name"]
    filterset_fields = ["purchase"]
    read_role = Role.VIEWER
    save = staticmethod(hardware.pool_save)
    remove = staticmethod(hardware.pool_remove)
    parts = (models.Rack, models.Outage)

    @extend_schema(summary="Lift the pool's hold after a refused launch", request=None)
    @action(detail=True, methods=["post"])
    def resume(self, request: Request, pk: str) -> Response:
        with self.writing():
            backends.pool_resume(self.get_object(), by=self.user, now=timezone.now())
        return self.retrieve(request)


class RackSerializer(RecordSerializer[models.Rack]):
    site = serializers.CharField(source="pool.site.slug", read_only=True)
    gpu_type = serializers.CharField(source="pool.gpu_type.name", read_only=True)
    state = serializers.CharField(read_only=True, default="up", help_text="up, failure or maintenance")

    class Meta:
        model = models.Rack
        fields = ["id", *forms.RackForm.Meta.fields, "site", "gpu_type", "state"]
        extra_kwargs = {"name": {"required": False}}


class FailureSerializer(StrictSerializer):
    note = serializers.CharField(max_length=200, required=False, allow_blank=True)


class RackViewSet(ModelViewSet[models.Rack]):
    queryset = selectors.active_racks()
    serializer_class = RackSerializer
    search_fields = ["name", "pool__slug"]
    read_role = Role.VIEWER
    save = staticmethod(hardware.rack_save)
    remove = staticmethod(hardware.rack_remove)

    def get_queryset(self) -> QuerySet[models.Rack]:
        return selectors.racks_with_state(timezone.now())

    @extend_schema(summary="Mark the rack as failed, and plan its jobs again", request=FailureSerializer)
    @action(detail=True, methods=["post"])
    def fail(self, request: Request, pk: str) -> Response:
        with self.writing():
            outages.rack_fail(
                self.get_object(), by=self.user, now=timezone.now(), **self.parsed(FailureSerializer)
            )
        return self.retrieve(request)

    @extend_schema(summary="Put the rack back into service", request=None)
    @action(detail=True, methods=["post"])
    def repair(self, request: Request, pk: str) -> Response:
        with self.writing():
            outages.rack_repair(self.get_object(), by=self.user, now=timezone.now())
        return self.retrieve(request)


class QuoteSerializer(RecordSerializer[models.Quote]):
    price_per_gpu_hour = AmountField(
        required=False, help_text="Give this, or `rate` with its `unit` and `per_instance`."
    )

    class Meta:
        model = models.Quote
        fields = ["id", *forms.QuoteForm.Meta.fields]
        fields += ["price_per_gpu_hour", "observed_at", "forecast", "is_used"]
        extra_kwargs = {"rate": {"required": False}}

    def validate(self, values: dict[str, Any]) -> dict[str, Any]:
        price = values.pop("price_per_gpu_hour", None)
        if price is None or price == getattr(self.instance, "price_per_gpu_hour", None):
            return values
        if values.get("rate", rate := getattr(self.instance, "rate", None)) not in (rate, price):
            raise serializers.ValidationError({"rate": "Give either the rate or the price per GPU hour."})
        return values | {"price": price}


class CommitmentViewSet(ModelViewSet[models.Commitment]):
    queryset = models.Commitment.objects.select_related("site", "gpu_type")
    serializer_class = serializer_like(forms.CommitmentForm)
    write_role = Role.ADMIN
    save = staticmethod(quotes.commitment_save)
    remove = staticmethod(quotes.commitment_delete)
    parts = (models.Quote,)


class GpuAliasViewSet(ModelViewSet[models.GpuAlias]):
    queryset = models.GpuAlias.objects.all()
    serializer_class = serializer_like(forms.GpuAliasForm)
    search_fields = ["alias", "gpu_name"]
    write_role = Role.ADMIN


class WindowViewSet(ModelViewSet[models.Window]):
    queryset = models.Window.objects.all()
    serializer_class = serializer_like(forms.WindowForm)
    read_role = Role.VIEWER
    write_role = Role.ADMIN


class ExchangeRateSerializer(RecordSerializer[models.ExchangeRate]):
    class Meta:
        model = models.ExchangeRate
        fields = ["id", "day", "currency", "per_euro"]


class ExchangeRateViewSet(ModelViewSet[models.ExchangeRate]):
    queryset = models.ExchangeRate.objects.all()
    serializer_class = ExchangeRateSerializer
    filterset_fields = ["day", "currency"]
    write_role = Role.ADMIN


class QuoteViewSet(ModelViewSet[models.Quote]):
    queryset = models.Quote.objects.select_related("site", "gpu_type")
    serializer_class = QuoteSerializer
    search_fields = ["site__name", "gpu_type__name"]
    filterset_fields = ["purchase"]
    write_role = Role.ADMIN
    save = staticmethod(quotes.quote_save)
    remove = staticmethod(quotes.quote_withdraw)


class OutageSerializer(RecordSerializer[models.Outage]):
    node = serializers.CharField(read_only=True, allow_null=True, help_text="If only one is out.")

    class Meta:
        model = models.Outage
        fields = ["id", *forms.OutageForm.Meta.fields, "node", "num_gpus"]


class OutageViewSet(ModelViewSet[models.Outage]):
    queryset = models.Outage.objects.select_related("pool", "node")
    serializer_class = OutageSerializer
    filterset_fields = ["kind"]
    save = staticmethod(outages.outage_save)
    remove = staticmethod(outages.outage_delete)


class ReservationViewSet(ModelViewSet[models.Reservation]):
    queryset = models.Reservation.objects.select_related("pool", "team")
    serializer_class = serializer_like(forms.ReservationForm)
    save = staticmethod(reservations.reservation_save)


class FleetDefaultsSerializer(RecordSerializer[models.FleetDefaults]):
    class Meta:
        model = models.FleetDefaults
        fields = forms.FleetDefaultsForm.Meta.fields


class FleetDefaultsView(SingletonView):
    model = models.FleetDefaults
    serializer_class = FleetDefaultsSerializer
