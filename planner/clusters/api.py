from functools import partial
from typing import cast

from django.utils import timezone
from drf_spectacular.utils import extend_schema
from rest_framework import exceptions, serializers, viewsets
from rest_framework.decorators import action
from rest_framework.fields import empty
from rest_framework.request import Request
from rest_framework.response import Response

from core.api.authentication import MachineAuthentication
from core.api.base import ModelViewSet, NameRelatedField, RecordSerializer, StrictSerializer
from core.errors import Conflict
from core.models import Role, User
from core.services.tokens import digest_of
from fleet.backends.errors import BackendError
from fleet.backends.slurm.parse import view_from
from fleet.connection_forms import KIND_FIELDS, OBSERVING_FIELDS
from fleet.connections import Connection
from fleet.models import Account, Backend, Cluster, Pool, TeamMapping, Tenancy
from fleet.services import clusters, connections, team_mappings
from fleet.services.backends import backend_save
from planner.clusters.healthcheck import connection_test
from planner.clusters.sync import cluster_sync
from planner.dispatch import prices


class ClusterSerializer(RecordSerializer[Cluster]):
    backend = serializers.CharField(
        source="backend.name",
        read_only=True,
        allow_null=True,
        help_text="Its launch settings, in `backends/`.",
    )

    class Meta:
        model = Cluster
        fields = ["id", "name", "kind", *OBSERVING_FIELDS, "backend", "synced_at", "error", "warnings"]
        extra_kwargs = {"token": {"write_only": True}}

    def validate(self, values: dict[str, object]) -> dict[str, object]:
        return {"token": "", **values}  # Then the service keeps it only for the same address.


class SecretSerializer(StrictSerializer):
    token = serializers.CharField()


class BackendFindingSerializer(StrictSerializer):
    is_fine = serializers.BooleanField()
    text = serializers.CharField()


class ConnectionTestSerializer(StrictSerializer):
    findings = BackendFindingSerializer(many=True)


def _tested(part: Cluster | Backend, by: User) -> Response:
    findings = connection_test(Connection.of(part), by=by, clock=timezone.now)
    return Response(ConnectionTestSerializer({"findings": findings}).data)


describe_test = extend_schema(
    summary="Test the connection; nothing is started", request=None, responses=ConnectionTestSerializer
)


class ClusterViewSet(ModelViewSet[Cluster]):
    queryset = Cluster.objects.select_related("site", "default_team", "gpu_type", "backend")
    serializer_class = ClusterSerializer
    write_role = Role.ADMIN
    save = staticmethod(clusters.cluster_save)
    remove = staticmethod(connections.observing_remove)
    parts = (TeamMapping, Pool, Backend)  # Its pools and its launch settings stay.

    @describe_test
    @action(detail=True, methods=["post"])
    def test(self, request: Request, pk: str) -> Response:
        return _tested(self.get_object(), self.user)

    @extend_schema(
        summary="Create or replace the Slurm script's token", request=None, responses=SecretSerializer
    )
    @action(detail=True, methods=["post"])
    def token(self, request: Request, pk: str) -> Response:
        if (cluster := self.get_object()).kind != Cluster.Kind.SLURM:
            raise Conflict("Only Slurm needs one.", code="not_slurm")
        return Response({"token": clusters.report_token_create(cluster, by=self.user)})


class AccountSerializer(RecordSerializer[Account]):
    name = serializers.CharField(max_length=100, help_text="An account or namespace.")
    cluster = NameRelatedField(slug_field="name", queryset=Cluster.objects.all())

    class Meta:
        model = Account
        fields = ["id", "name", "cluster", "team"]


class AccountViewSet(ModelViewSet[Account]):
    queryset = Account.objects.select_related("cluster", "team")
    serializer_class = AccountSerializer
    write_role = Role.ADMIN
    save = staticmethod(team_mappings.account_save)
    remove = staticmethod(team_mappings.account_remove)


class Switch(serializers.BooleanField):
    default_empty_html = empty  # In form data, DRF would take its absence for false.


class BackendSerializer(RecordSerializer[Backend]):
    pools = NameRelatedField(slug_field="slug", queryset=Pool.objects.all(), many=True, required=False)
    is_enabled = Switch(required=False, help_text="Whether it launches. A new one does.")

    class Meta:
        model = Backend
        fields = ["id", "name", "kind", "is_enabled", "cluster", "root", *KIND_FIELDS, "pools"]
        fields += ["looked_at", "priced_at", "error"]


class RefreshedSerializer(StrictSerializer):
    pools = serializers.IntegerField()


class BackendViewSet(ModelViewSet[Backend]):
    queryset = Backend.objects.select_related("root", "cluster").prefetch_related("pools")
    serializer_class = BackendSerializer
    write_role = Role.ADMIN
    save = staticmethod(backend_save)
    remove = staticmethod(connections.backend_remove)

    @describe_test
    @action(detail=True, methods=["post"])
    def test(self, request: Request, pk: str) -> Response:
        return _tested(self.get_object(), self.user)

    @extend_schema(
        summary="Ask the provider for its pools' prices", request=None, responses=RefreshedSerializer
    )
    @action(detail=True, methods=["post"])
    def prices(self, request: Request, pk: str) -> Response:
        return Response({"pools": prices.refresh(self.get_object(), timezone.now)})


class TenancySerializer(RecordSerializer[Tenancy]):
    backend = NameRelatedField(slug_field="name", queryset=Backend.objects.all())

    class Meta:
        model = Tenancy
        fields = ["id", "name", "unix_user", "instance_profile", "backend", "team"]


class TenancyViewSet(ModelViewSet[Tenancy]):
    queryset = Tenancy.objects.select_related("backend", "team")
    serializer_class = TenancySerializer
    write_role = Role.ADMIN
    save = staticmethod(team_mappings.tenancy_save)


class ClusterAuthentication(MachineAuthentication):
    scheme_name = "clusterToken"
    refusal = "This is no cluster's token."

    def find(self, secret: str) -> Cluster | None:
        return Cluster.objects.filter(report_digest=digest_of(secret)).first()


class SlurmReportSerializer(StrictSerializer):
    squeue, sacct, sinfo = (serializers.CharField(allow_blank=True, trim_whitespace=False) for _ in range(3))
    accounts = serializers.CharField(allow_blank=True, required=False, help_text="One on each line.")
    reservations = serializers.CharField(
        allow_blank=True, required=False, help_text="As scontrol shows them."
    )
    scheduler = serializers.CharField(
        allow_blank=True,
        required=False,
        help_text="The line of scontrol's settings with SchedulerParameters.",
    )


class SlurmReportViewSet(viewsets.ViewSet):
    authentication_classes = [ClusterAuthentication]
    permission_classes = ()

    @extend_schema(
        summary="For the script on a Slurm login node", request=SlurmReportSerializer, responses={204: None}
    )
    def create(self, request: Request) -> Response:
        (report := SlurmReportSerializer(data=request.data)).is_valid(raise_exception=True)
        fetch = partial(view_from, **report.validated_data)
        try:
            cluster_sync(cast(Cluster, request.auth), fetch, timezone.now)
        except BackendError as error:
            raise exceptions.ValidationError(str(error)) from None
        return Response(status=204)
