from django.utils import timezone
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from core.api.base import ModelViewSet, NameRelatedField, RecordSerializer, StrictSerializer
from core.models import Role
from fleet.forms import BackendForm
from fleet.models import Backend, Pool, StorageRoot, Tenancy
from fleet.services.backends import backend_save, backend_test
from planner.dispatch import prices
from planner.models import LaunchRules


class BackendSerializer(RecordSerializer[Backend]):
    pools = NameRelatedField(slug_field="slug", queryset=Pool.objects.all(), many=True, required=False)

    class Meta:
        model = Backend
        fields = ["id", *BackendForm.Meta.fields, "pools", "looked_at", "priced_at", "error"]


class BackendFindingSerializer(StrictSerializer):
    is_fine = serializers.BooleanField()
    text = serializers.CharField()


class ConnectionTestSerializer(StrictSerializer):
    findings = BackendFindingSerializer(many=True)


class RefreshedSerializer(StrictSerializer):
    pools = serializers.IntegerField()


class BackendViewSet(ModelViewSet[Backend]):
    queryset = Backend.objects.select_related("root").prefetch_related("pools")
    serializer_class = BackendSerializer
    write_role = Role.ADMIN
    save = staticmethod(backend_save)

    @extend_schema(
        summary="Test the connection; nothing is started", request=None, responses=ConnectionTestSerializer
    )
    @action(detail=True, methods=["post"])
    def test(self, request: Request, pk: str) -> Response:
        findings = backend_test(self.get_object(), LaunchRules.load().installation_id)
        return Response(ConnectionTestSerializer({"findings": findings}).data)

    @extend_schema(
        summary="Ask the provider for its pools' prices", request=None, responses=RefreshedSerializer
    )
    @action(detail=True, methods=["post"])
    def prices(self, request: Request, pk: str) -> Response:
        return Response({"pools": prices.refresh(self.get_object(), timezone.now)})


class StorageRootSerializer(RecordSerializer[StorageRoot]):
    class Meta:
        model = StorageRoot
        fields = "__all__"


class StorageRootViewSet(ModelViewSet[StorageRoot]):
    queryset = StorageRoot.objects.select_related("team")
    serializer_class = StorageRootSerializer
    write_role = Role.ADMIN


class TenancySerializer(RecordSerializer[Tenancy]):
    class Meta:
        model = Tenancy
        fields = "__all__"


class TenancyViewSet(ModelViewSet[Tenancy]):
    queryset = Tenancy.objects.select_related("backend", "team")
    serializer_class = TenancySerializer
    write_role = Role.ADMIN
