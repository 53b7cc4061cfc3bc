from functools import partial
from typing import cast

from django.utils import timezone
from drf_spectacular.utils import extend_schema
from rest_framework import exceptions, serializers, viewsets
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from core.api.authentication import MachineAuthentication
from core.api.base import ModelViewSet, RecordSerializer, StrictSerializer
from core.errors import Conflict
from core.models import Role
from core.services.tokens import digest_of
from fleet.backends.errors import BackendError
from fleet.backends.slurm.parse import view_from
from fleet.forms import ClusterForm
from fleet.models import Account, Cluster, Pool
from fleet.services import clusters
from planner.clusters.sync import cluster_sync


class ClusterSerializer(RecordSerializer[Cluster]):
    class Meta:
        model = Cluster
        fields = ["id", *ClusterForm.Meta.fields, "synced_at", "error", "warnings"]
        extra_kwargs = {"token": {"write_only": True}}

    def validate(self, values: dict[str, object]) -> dict[str, object]:
        return {"token": "", **values}  # Then the service keeps it only for the same address.


class SecretSerializer(StrictSerializer):
    token = serializers.CharField()


class ClusterViewSet(ModelViewSet[Cluster]):
    queryset = Cluster.objects.select_related("site", "default_team", "gpu_type")
    serializer_class = ClusterSerializer
    write_role = Role.ADMIN
    save = staticmethod(clusters.cluster_save)
    remove = staticmethod(clusters.cluster_remove)
    parts = (Account, Pool)  # Its pools stay, and are no longer observed.

    @extend_schema(
        summary="Create or replace the Slurm script's token", request=None, responses=SecretSerializer
    )
    @action(detail=True, methods=["post"])
    def token(self, request: Request, pk: str) -> Response:
        if (cluster := self.get_object()).kind != Cluster.Kind.SLURM:
            raise Conflict("Only Slurm needs one.", code="not_slurm")
        return Response({"token": clusters.report_token_create(cluster, by=self.user)})


class AccountSerializer(RecordSerializer[Account]):
    class Meta:
        model = Account
        fields = "__all__"


class AccountViewSet(ModelViewSet[Account]):
    queryset = Account.objects.select_related("cluster", "team")
    serializer_class = AccountSerializer
    write_role = Role.ADMIN


class ClusterAuthentication(MachineAuthentication):
    scheme_name = "clusterToken"
    refusal = "This is no cluster's token."

    def find(self, secret: str) -> Cluster | None:
        return Cluster.objects.filter(report_digest=digest_of(secret)).first()


class SlurmReportSerializer(StrictSerializer):
    squeue, sacct, sinfo = (serializers.CharField(allow_blank=True, trim_whitespace=False) for _ in range(3))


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
