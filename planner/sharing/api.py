from typing import Any

from django.core.exceptions import ValidationError
from django.db.models import QuerySet
from django.utils import timezone
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from core.api.base import ApiView, ModelViewSet, RecordSerializer
from core.models import Role
from fleet.models import SharedNodes
from fleet.services.sharing import nodes_named, shared_nodes_remove, shared_nodes_save
from planner.models import Job
from planner.sharing import autoscaling
from planner.sharing.demand import recommendations
from planner.sharing.forms import ScalingForm
from planner.sharing.selectors import configuration_at, shared_groups


class SliceKindSerializer(serializers.Serializer[Any]):
    name = serializers.CharField()
    memory_gb = serializers.FloatField()
    compute = serializers.FloatField(help_text="The share of the GPU's compute that it can count on.")
    gpu_fraction = serializers.FloatField(help_text="What it counts as in cost and utilization.")
    per_gpu = serializers.IntegerField()
    slowdown = serializers.FloatField()
    is_isolated = serializers.BooleanField()


class NodeNames(serializers.ListField):
    child = serializers.CharField()

    def to_representation(self, data: Any) -> list[str]:
        return [node.name for node in data.all()]


class SharedNodesSerializer(RecordSerializer[SharedNodes]):
    nodes = NodeNames(required=False, help_text="By name.")
    num_nodes = serializers.IntegerField(
        write_only=True, required=False, min_value=1, help_text="In place of `nodes`."
    )
    layout = serializers.DictField(
        child=serializers.IntegerField(min_value=1), required=False, help_text='For MIG: {"1g.10gb": 7}.'
    )
    kinds = SliceKindSerializer(many=True, read_only=True)

    class Meta:
        model = SharedNodes
        fields = [
            *("id", "pool", "nodes", "num_nodes", "mode", "layout", "replicas", "slowdown"),
            *("team", "across_teams", "uses_dra", "kinds"),
        ]


def _save(group: SharedNodes, *, related: Any = None, **arguments: Any) -> SharedNodes:
    nodes = nodes_named(group.pool, related["nodes"]) if related else None
    return shared_nodes_save(group, nodes=nodes, **arguments)


class SharedNodesViewSet(ModelViewSet[SharedNodes]):
    queryset = shared_groups()
    serializer_class = SharedNodesSerializer
    save, remove = staticmethod(_save), staticmethod(shared_nodes_remove)

    @extend_schema(responses={200: {"type": "object", "additionalProperties": {"type": "string"}}})
    @action(detail=True)
    def configuration(self, request: Request, pk: str) -> Response:
        """The files for all shared nodes at this group's site, by name."""
        return Response({file.name: file.text for file in configuration_at(self.get_object().pool.site_id)})


class SharingOptionSerializer(serializers.Serializer[Any]):
    mode = serializers.CharField(source="advice.setup.mode")
    layout = serializers.DictField(source="advice.setup.layout", child=serializers.IntegerField())
    replicas = serializers.IntegerField(source="advice.setup.replicas")
    team = serializers.CharField(source="team.slug", allow_null=True)
    num_nodes = serializers.IntegerField(source="advice.num_nodes")
    gpus_freed = serializers.FloatField(source="advice.gpus_freed", help_text="On average.")
    gpus_freed_at_peak = serializers.FloatField(source="advice.gpus_freed_at_peak")
    served = serializers.FloatField(
        source="advice.served", help_text="The share of the jobs' time on slices."
    )


class SharingAdviceSerializer(serializers.Serializer[Any]):
    pool = serializers.CharField(source="pool.slug")
    runs = serializers.IntegerField()
    mean_at_once = serializers.FloatField()
    most_at_once = serializers.IntegerField()
    options = SharingOptionSerializer(many=True, help_text="Alternatives. Empty if none frees a GPU.")


class SharingAdviceViewSet(ApiView[Any]):
    serializer_class = SharingAdviceSerializer
    filter_backends = ()

    def list(self, request: Request) -> Response:
        """What to set aside in each own pool, for the recent jobs that asked for part of a GPU."""
        page = self.paginate_queryset(recommendations(timezone.now()))
        return self.get_paginated_response(SharingAdviceSerializer(page, many=True).data)


class AutoscalingView(ApiView[Job]):
    read_role = write_role = Role.MEMBER
    queryset = Job.objects.none()

    def get_queryset(self) -> QuerySet[Job]:
        return autoscaling.visible_services(self.user)

    @extend_schema(
        parameters=[
            OpenApiParameter(name, description=str(field.help_text))
            for name, field in ScalingForm.base_fields.items()
        ],
        responses={200: {"type": "object", "description": "A KEDA ScaledObject."}},
    )
    def retrieve(self, request: Request, pk: int) -> Response:
        """For an inference service: its planned replicas as cron triggers, and a trigger for its queue."""
        service = self.get_object()
        blocks = autoscaling.blocks_of(service, timezone.now())
        form = autoscaling.scaling_form(service, blocks, request.query_params)
        if not form.is_valid():
            raise ValidationError(form.errors.as_data())
        return Response(autoscaling.manifest_of(service, blocks, form.scaling()))
