from typing import Any

from django.utils import timezone
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from core.api.base import AmountField, ApiView, ModelViewSet, RecordSerializer, StrictSerializer
from core.models import Role
from core.slots import Instant, to_datetime
from fleet.models import GpuType
from planner.jobs.selectors import visible_jobs
from planner.models import IdleCost, Job, MetricSource
from planner.usage.sizing import SizingAdvice, advice_on, recent_advice
from planner.usage.speeds import speed_correct, speed_corrections
from planner.usage.utilization import USUAL_DAYS, period_start, use_of_job, use_since


class IdleCostSerializer(RecordSerializer[IdleCost]):
    class Meta:
        model = IdleCost
        fields = "__all__"


class IdleCostViewSet(ModelViewSet[IdleCost]):
    queryset = IdleCost.objects.select_related("gpu_type")
    serializer_class = IdleCostSerializer


class MetricSourceSerializer(RecordSerializer[MetricSource]):
    variable = serializers.CharField(read_only=True, help_text="In the environment, with the credential.")

    class Meta:
        model = MetricSource
        fields = "__all__"


class MetricSourceViewSet(ModelViewSet[MetricSource]):
    queryset = MetricSource.objects.select_related("site")
    serializer_class = MetricSourceSerializer
    write_role = Role.ADMIN


class UsePeriodSerializer(serializers.Serializer[Any]):
    days = serializers.IntegerField(min_value=1, max_value=366, default=USUAL_DAYS)


class TallySerializer(StrictSerializer):
    """In GPU hours. Null means not measured."""

    id = serializers.IntegerField(allow_null=True)
    name = serializers.CharField()
    allocated_hours, measured_hours = serializers.FloatField(), serializers.FloatField()
    coverage = serializers.FloatField(help_text="The share of the allocated hours that was measured.")
    used_hours, idle_hours = serializers.FloatField(allow_null=True), serializers.FloatField(allow_null=True)
    used_share = serializers.FloatField(allow_null=True, help_text="Of the measured hours.")
    idle_cost = AmountField(allow_null=True)
    unpriced_hours = serializers.FloatField(
        help_text="Idle hours that the cost leaves out, because they have no price."
    )
    peak_compute, peak_memory_gb = (serializers.FloatField(allow_null=True) for _ in range(2))


class UseSerializer(StrictSerializer):
    since, until = serializers.DateTimeField(), serializers.DateTimeField()
    currency = serializers.CharField()
    total = TallySerializer()
    idle_rent, monthly_idle_cost = AmountField(allow_null=True), AmountField(allow_null=True)
    pools, teams, jobs, outside_runs = (TallySerializer(many=True) for _ in range(4))


class RightSizingSerializer(StrictSerializer):
    job = serializers.IntegerField(source="job.pk")
    name = serializers.CharField(source="job.name")
    findings = serializers.ListField(child=serializers.CharField())
    changes = serializers.SerializerMethodField(help_text="Fields for the next submission.")
    saved_gpu_hours = serializers.FloatField()
    saving = AmountField(allow_null=True)
    submit_url = serializers.CharField()

    def get_changes(self, advice: SizingAdvice) -> dict[str, Any]:
        return {name: str(value) if name == "gpu_type" else value for name, value in advice.changes.items()}


class JobUseSerializer(StrictSerializer):
    use = TallySerializer()
    advice = RightSizingSerializer(allow_null=True)


class SpeedCorrectionSerializer(StrictSerializer):
    id = serializers.IntegerField(source="gpu_type.pk")
    gpu_type = serializers.CharField()
    current = serializers.FloatField(source="gpu_type.speed")
    speed, lowest, highest = (serializers.FloatField() for _ in range(3))
    jobs = serializers.ListField(child=serializers.CharField())


def _since(request: Request) -> Instant:
    period = UsePeriodSerializer(data=request.query_params)
    period.is_valid(raise_exception=True)
    return period_start(period.validated_data["days"], timezone.now())


class UseViewSet(ApiView[Job]):
    queryset = Job.objects.none()
    read_role = Role.VIEWER
    filter_backends = ()
    parameters = {"summary": ["days"]}

    def get_queryset(self) -> Any:
        return visible_jobs(self.user)

    @extend_schema(
        summary="Allocated against really used", parameters=[UsePeriodSerializer], responses=UseSerializer
    )
    @action(detail=False)
    def summary(self, request: Request) -> Response:
        return Response(UseSerializer(use_since(self.user, _since(request), timezone.now())).data)

    @extend_schema(summary="A job's measured use, and its right-sizing", responses=JobUseSerializer)
    def retrieve(self, request: Request, pk: str) -> Response:
        job = self.get_object()
        now = timezone.now()
        return Response(JobUseSerializer({"use": use_of_job(job, now), "advice": advice_on(job, now)}).data)


class RightSizingViewSet(ApiView[Job]):
    queryset = Job.objects.none()
    serializer_class = RightSizingSerializer
    read_role = Role.VIEWER
    filter_backends = ()
    parameters = {"list": ["days"]}

    @extend_schema(summary="What finished jobs should ask for next time", parameters=[UsePeriodSerializer])
    def list(self, request: Request) -> Response:
        found: Any = recent_advice(self.user, to_datetime(_since(request)), timezone.now())
        return self.get_paginated_response(self.get_serializer(self.paginate_queryset(found), many=True).data)


class SpeedCorrectionViewSet(ApiView[GpuType]):
    queryset = GpuType.objects.all()
    serializer_class = SpeedCorrectionSerializer
    filter_backends = ()

    @extend_schema(summary="Speeds that runs of the same job on several GPU types suggest")
    def list(self, request: Request) -> Response:
        found: Any = speed_corrections(timezone.now())
        return self.get_paginated_response(self.get_serializer(self.paginate_queryset(found), many=True).data)

    @extend_schema(summary="Give the GPU type its corrected speed", request=None)
    @action(detail=True, methods=["post"])
    def apply(self, request: Request, pk: str) -> Response:
        correction = speed_correct(self.get_object().pk, by=self.user, now=timezone.now())
        return Response(SpeedCorrectionSerializer(correction).data)
