from typing import Any, cast

import django_filters
from django.db.models import QuerySet
from django.utils import timezone
from drf_spectacular.utils import extend_schema, extend_schema_field
from rest_framework import exceptions, serializers, viewsets
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from core.api.authentication import MachineAuthentication, TokenThrottle
from core.api.base import (
    AmountField,
    ApiView,
    ModelViewSet,
    ReadOnlyModelViewSet,
    RecordSerializer,
    SingletonView,
    StrictSerializer,
)
from core.models import Role
from core.money import exact_text
from fleet.backends.runner.receipts import Outcome
from fleet.backends.storage import log_part_from, receipt_from
from fleet.models import StorageRoot
from planner.dispatch import services
from planner.dispatch.alarms import alarm_acknowledge
from planner.dispatch.forms import LaunchRulesForm
from planner.dispatch.holds import holds_on, job_hold_lift
from planner.dispatch.limits import cost_with_disks, hard_deadline, kept_disk_cost
from planner.dispatch.status import checks_of, request_of, visible_launches
from planner.jobs.selectors import visible_jobs
from planner.logs.services import log_receive
from planner.models import Alarm, Job, Launch, LaunchRules


class LaunchSerializer(RecordSerializer[Launch]):
    cost = serializers.SerializerMethodField(help_text="So far, at the granted rate, with kept disks.")
    kept_disk_cost = serializers.SerializerMethodField()

    class Meta:
        model = Launch
        fields = [
            *("id", "key", "job", "run", "backend", "state", "ending", "detail", "workers", "percent"),
            *("created_at", "held_at", "running_at", "checkpoint_at", "released_at", "closed_at"),
            *("rate", "cost", "allowance", "overrun", "overrun_seconds", "has_disks"),
            *("kept_disk_rate", "kept_disk_cost", "disks_expire_at", "exit_code"),
        ]

    @extend_schema_field(AmountField())
    def get_cost(self, launch: Launch) -> str:
        return exact_text(cost_with_disks(launch, timezone.now()))

    @extend_schema_field(AmountField())
    def get_kept_disk_cost(self, launch: Launch) -> str:
        return exact_text(kept_disk_cost(launch, timezone.now()))


class LaunchCheckSerializer(StrictSerializer):
    name = serializers.CharField(help_text="quote, admitted, output or bill")
    is_fine = serializers.BooleanField(allow_null=True, help_text="Null: not known, or it does not apply.")
    text = serializers.CharField()


class LaunchDetailSerializer(LaunchSerializer):
    checks = serializers.SerializerMethodField()
    request = serializers.SerializerMethodField(help_text="As it was sent, without the run's token.")

    class Meta(LaunchSerializer.Meta):
        fields = [*LaunchSerializer.Meta.fields, "checks", "request"]

    @extend_schema_field(LaunchCheckSerializer(many=True))
    def get_checks(self, launch: Launch) -> Any:
        return LaunchCheckSerializer(checks_of(launch, timezone.now()), many=True).data

    def get_request(self, launch: Launch) -> dict[str, Any] | None:
        return request_of(launch)


class LaunchFilterSet(django_filters.FilterSet):
    job = django_filters.NumberFilter("job_id", min_value=1, max_value=10**18)

    class Meta:
        model = Launch
        fields = ["state", "ending"]


class LaunchViewSet(ReadOnlyModelViewSet[Launch]):
    queryset = Launch.objects.none()
    filterset_class = LaunchFilterSet
    read_role = write_role = Role.MEMBER

    def get_queryset(self) -> QuerySet[Launch]:
        return visible_launches(self.user)

    def get_serializer_class(self) -> type[LaunchSerializer]:
        return LaunchSerializer if self.action == "list" else LaunchDetailSerializer

    @extend_schema(summary="Delete its stopped machines, with their disks", request=None)
    @action(detail=True, methods=["post"], url_path="discard-disks")
    def discard_disks(self, request: Request, pk: str) -> Response:
        services.launch_discard_disks(self.get_object(), by=self.user)
        return self.retrieve(request)

    @extend_schema(summary="Keep its disks for 14 days from now, even past the cost limit", request=None)
    @action(detail=True, methods=["post"], url_path="keep-disks")
    def keep_disks(self, request: Request, pk: str) -> Response:
        services.launch_keep_disks(self.get_object(), by=self.user, now=timezone.now())
        return self.retrieve(request)

    @extend_schema(summary="Stop all new launches", request=None, responses={204: None})
    @action(detail=False, methods=["post"], write_role=Role.PLANNER)
    def stop(self, request: Request) -> Response:
        services.launches_switch(stop=True, by=self.user)
        return Response(status=204)

    @extend_schema(
        summary="Resume launches; a copy of the database takes over", request=None, responses={204: None}
    )
    @action(detail=False, methods=["post"], write_role=Role.PLANNER)
    def resume(self, request: Request) -> Response:
        services.launches_switch(stop=False, by=self.user)
        return Response(status=204)


class LaunchRulesSerializer(RecordSerializer[LaunchRules]):
    class Meta:
        model = LaunchRules
        fields = [*LaunchRulesForm.Meta.fields, "mark", "is_copy"]
        extra_kwargs = {"mark": {"source": "installation_id"}}


class LaunchRulesView(SingletonView):
    model = LaunchRules
    serializer_class = LaunchRulesSerializer
    write_role = Role.ADMIN


class AlarmSerializer(RecordSerializer[Alarm]):
    class Meta:
        model = Alarm
        exclude = ["subject"]


class AlarmViewSet(ReadOnlyModelViewSet[Alarm]):
    queryset = Alarm.objects.all()
    serializer_class = AlarmSerializer

    @extend_schema(summary="Acknowledge the alarm", request=None)
    @action(detail=True, methods=["post"])
    def acknowledge(self, request: Request, pk: str) -> Response:
        alarm_acknowledge(self.get_object(), by=self.user, now=timezone.now())
        return self.retrieve(request)


class RunAuthentication(MachineAuthentication):
    scheme_name = "runToken"
    refusal = "This is the token of no open run."

    def find(self, secret: str) -> Launch | None:
        return services.launch_with_token(secret)


class ReceiptSerializer(serializers.Serializer[None]):
    rank, started_at, at = (serializers.IntegerField() for _ in range(3))
    outcome = serializers.ChoiceField(list(Outcome))
    percent = serializers.FloatField(required=False, allow_null=True)


class InstructionSerializer(StrictSerializer):
    stop = serializers.BooleanField()
    deadline = serializers.IntegerField(
        required=False, allow_null=True, help_text="The present one, if it was launched with a hard deadline."
    )


class LogPartSerializer(serializers.Serializer[None]):
    key = serializers.CharField()
    rank, session = serializers.IntegerField(), serializers.IntegerField()
    pieces = serializers.ListField(child=serializers.ListField(), help_text="Pairs of offset and text.")


class LogThrottle(TokenThrottle):
    """Counts apart from the reports, so that a flood of output cannot hold up a request to stop."""

    def get_cache_key(self, request: Request, view: Any) -> str:
        return f"{super().get_cache_key(request, view)}-log"


class RunnerReportViewSet(viewsets.ViewSet):
    authentication_classes = [RunAuthentication]
    permission_classes = ()

    @extend_schema(summary="For the runner", request=ReceiptSerializer, responses=InstructionSerializer)
    def create(self, request: Request) -> Response:
        if (receipt := receipt_from(request.data)) is None:
            raise exceptions.ValidationError("This is no runner's receipt.")
        launch = cast(Launch, request.auth)
        answer: dict[str, object] = {"stop": services.launch_report(launch, receipt, now=timezone.now())}
        if launch.order.deadline and not LaunchRules.load().is_copy:
            answer["deadline"] = hard_deadline(launch.job)
        return Response(answer)

    @extend_schema(summary="For the runner: output", request=LogPartSerializer, responses={204: None})
    @action(detail=False, methods=["post"], throttle_classes=[LogThrottle])
    def log(self, request: Request) -> Response:
        launch = cast(Launch, request.auth)
        if launch.frozen_order is None or (part := log_part_from(request.data, launch.order)) is None:
            raise exceptions.ValidationError("This is no part of the run's log.")
        log_receive(launch, part, now=timezone.now())
        return Response(status=204)


class HoldSerializer(StrictSerializer):
    pool = serializers.CharField(
        source="pool.slug", allow_null=True, default=None, help_text="Null: the job."
    )
    cause = serializers.CharField()
    until = serializers.DateTimeField()


class HoldsSerializer(StrictSerializer):
    holds = HoldSerializer(many=True)


class HoldViewSet(ApiView[Job]):
    queryset = Job.objects.none()
    serializer_class = HoldsSerializer
    read_role, write_role = Role.VIEWER, Role.MEMBER

    def get_queryset(self) -> QuerySet[Job]:
        return visible_jobs(self.user)

    @extend_schema(summary="The holds on a waiting job and its pools, after launches that did not start")
    def holds(self, request: Request, pk: int) -> Response:
        found = holds_on(self.get_object(), self.user, timezone.now())
        return Response(HoldsSerializer({"holds": found}).data)

    @extend_schema(summary="Lift the job's own hold", request=None)
    def lift_hold(self, request: Request, pk: int) -> Response:
        job_hold_lift(self.get_object(), by=self.user, now=timezone.now())
        return self.holds(request, pk)


class StorageRootSerializer(RecordSerializer[StorageRoot]):
    class Meta:
        model = StorageRoot
        fields = "__all__"


class StorageRootViewSet(ModelViewSet[StorageRoot]):
    queryset = StorageRoot.objects.select_related("team")
    serializer_class = StorageRootSerializer
    write_role = Role.ADMIN
