from contextlib import AbstractContextManager, nullcontext
from copy import copy
from dataclasses import asdict
from decimal import Decimal
from functools import cache
from typing import Any, cast

import django_filters
from django.db.models import Prefetch, QuerySet
from django.utils import timezone
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from core.api.base import (
    AmountField,
    InstantField,
    NameRelatedField,
    NoDeleteModelViewSet,
    RecordSerializer,
    StrictSerializer,
    filled,
)
from core.models import Role
from fleet.backends.registry import kind_choices
from fleet.models import Pool
from planner.dispatch.selectors import launch_request_for, usual_kind
from planner.jobs import services
from planner.jobs.explanations import explain_job
from planner.jobs.fields import EDITABLE, RELATIONS
from planner.jobs.models import MAX_HOURS
from planner.jobs.selectors import visible_jobs
from planner.models import Job
from planner.plans import approvals, overrides
from planner.runs import services as run_services


class JobsSerializer(serializers.ListSerializer[Job]):
    """Reads the links from plain lists. Django's managers, three for each job, would double a page's time."""

    def to_representation(self, data: Any) -> Any:
        for name, field in cast(JobSerializer, self.child).fields.items():
            if name in RELATIONS and self.context.get("has_listed_links"):
                field.source_attrs = [f"listed_{name}"]
            elif isinstance(field, serializers.DateTimeField):
                field.timezone = timezone.get_current_timezone()
        return super().to_representation(data)


class FinishRangeSerializer(StrictSerializer):
    p10 = InstantField(help_text="One such job in ten ends sooner.")
    p90 = InstantField(help_text="One such job in ten ends later.")


class JobSerializer(RecordSerializer[Job]):
    finish_range = FinishRangeSerializer(read_only=True, allow_null=True)
    is_foreign = serializers.BooleanField(
        source="is_external", read_only=True, help_text="It was submitted straight to a scheduler."
    )
    preemptible = serializers.BooleanField(
        required=False, help_text="It needs checkpoints. With them, the default is the team's."
    )
    after = serializers.PrimaryKeyRelatedField(
        many=True,
        required=False,
        queryset=Job.objects.all(),
        pk_field=serializers.IntegerField(min_value=1, max_value=10**18),
        help_text="It starts once these have completed.",
    )

    class Meta:
        model = Job
        list_serializer_class = JobsSerializer
        fields = [
            *("id", *(field.name for field in EDITABLE), *RELATIONS),
            *("group", "is_foreign", "state", "submitted_at", "closed_at", "work", "throughput"),
            *("pinned_pool", "pinned_start", "planned_start", "planned_finish", "planned_pool"),
            *("planned_cost", "is_late", "is_outside_plan", "expected_hours", "finish_range"),
        ]

    def get_fields(self) -> dict[str, Any]:
        return {name: copy(field) for name, field in _job_fields().items()}

    def to_representation(self, instance: Job) -> dict[str, Any]:
        return super().to_representation(instance) | {"preemptible": bool(instance.preemptible)}


@cache
def _job_fields() -> dict[str, Any]:
    """Deriving them from the model for each request would take a tenth of a submission's time."""
    return super(JobSerializer, JobSerializer()).get_fields()


class JobFilterSet(django_filters.FilterSet):
    team = django_filters.CharFilter("team__slug")
    group = django_filters.NumberFilter("group_id", min_value=1, max_value=10**18)
    top_level = django_filters.BooleanFilter(
        "group", "isnull", help_text="True leaves out the members of groups."
    )

    class Meta:
        model = Job
        fields = ["kind", "state", "is_late", "is_outside_plan", "urgent"]


class ReportSerializer(StrictSerializer):
    event = serializers.ChoiceField(run_services.Report.choices)
    percent = serializers.FloatField(
        required=False, min_value=0.1, max_value=100, help_text="For `progress`."
    )
    hours = serializers.FloatField(
        required=False, min_value=0.01, max_value=MAX_HOURS, help_text="For `needs_longer`."
    )
    pool = NameRelatedField(
        "slug", queryset=Pool.objects.all(), required=False, help_text="For `started`, if not as planned."
    )
    retry = serializers.BooleanField(
        default=None, allow_null=True, help_text="For `failed`. Default: if it is safe to rerun."
    )
    at = serializers.DateTimeField(
        required=False, help_text="When it started, paused, finished or failed, if not now."
    )
    note = serializers.CharField(required=False, max_length=200)


class PinSerializer(StrictSerializer):
    pool = NameRelatedField("slug", queryset=Pool.objects.all(), default=None, allow_null=True)
    start = serializers.DateTimeField(default=None, allow_null=True)


class ProposalAnswerSerializer(StrictSerializer):
    accept = serializers.BooleanField()
    pause = serializers.ListField(
        child=serializers.IntegerField(), required=False, help_text="To accept: the jobs that it named."
    )

    def validate(self, values: dict[str, Any]) -> dict[str, Any]:
        if values["accept"] and not values.get("pause"):
            raise serializers.ValidationError({"pause": "Name the jobs to pause, as the proposal does."})
        return values


class ApprovalSerializer(StrictSerializer):
    rent = AmountField(
        min_value=Decimal(0),
        max_value=overrides.MOST_RENT,
        help_text="The amount that was shown: `rent_to_approve` of the job's step.",
    )


class HelpSerializer(StrictSerializer):
    code = serializers.CharField()
    text = serializers.CharField()
    saves = AmountField()


class ExplanationSerializer(StrictSerializer):
    code = serializers.CharField(
        help_text="pending, planned, rented, waiting, late, nowhere, later, outside, started, "
        "or a final state"
    )
    text = serializers.CharField()
    helps = HelpSerializer(many=True)
    as_of = serializers.DateTimeField(help_text="When the facts behind it were read.")


class ProspectSerializer(StrictSerializer):
    pool = serializers.CharField()
    purchase = serializers.CharField()
    start = InstantField()
    finish = InstantField()
    finish_range = FinishRangeSerializer(allow_null=True)
    cost = AmountField()
    late_seconds = serializers.IntegerField()
    displaces = serializers.BooleanField(help_text="Work that has not started would move for it.")
    preempts = serializers.IntegerField(help_text="The running jobs that would be stopped for it.")
    chain_cost = AmountField(help_text="The rent that it adds to the jobs before it.")


class AdviceSerializer(StrictSerializer):
    code = serializers.CharField(help_text="stable, off_peak_spot, spot_with_fallback or weekend_spot")
    text = serializers.CharField()


class PreviewSerializer(StrictSerializer):
    expected_hours = serializers.FloatField(allow_null=True, help_text="The run time on its GPU type.")
    advice = AdviceSerializer()
    likely = ProspectSerializer(allow_null=True, help_text="What the first plan will give it.")
    cheapest = ProspectSerializer(allow_null=True)
    earliest = ProspectSerializer(allow_null=True)
    helps = HelpSerializer(many=True)
    note = serializers.CharField()


class BackendChoiceSerializer(serializers.Serializer[None]):
    backend = serializers.ChoiceField(kind_choices(), required=False, help_text="Default: its pool's.")


class JobViewSet(NoDeleteModelViewSet[Job]):
    """A team lead sees and manages the jobs of their own teams."""

    queryset = Job.objects.none()
    serializer_class = JobSerializer
    filterset_class = JobFilterSet
    search_fields = ["name"]
    read_role = write_role = Role.LEAD
    save = staticmethod(services.job_save)
    atomic_actions = ("create", "cancel", "report", "pin", "approve", "proposal")

    def get_serializer_context(self) -> dict[str, Any]:
        return {**super().get_serializer_context(), "has_listed_links": self.action == "list"}

    def get_queryset(self) -> QuerySet[Job]:
        if self.action == "create":
            return self.queryset
        jobs = visible_jobs(self.user)
        if self.action != "list":
            return jobs.select_related("window", "pinned_pool").prefetch_related(*RELATIONS)
        return (
            jobs.select_related(None)
            .select_related("team", "gpu_type", "window", "planned_pool", "pinned_pool")
            .prefetch_related(*(Prefetch(name, to_attr=f"listed_{name}") for name in RELATIONS))
        )

    def writing(self) -> AbstractContextManager[None]:
        return nullcontext() if self.action == "create" else super().writing()  # `job_save` takes the lock.

    def acting(self) -> dict[str, Any]:
        return {"by": self.user, "now": timezone.now()}

    @extend_schema(summary="What would likely become of a job; nothing is saved", responses=PreviewSerializer)
    @action(detail=False, methods=["post"])
    def preview(self, request: Request) -> Response:
        job, arguments = filled(Job(), self.parsed(JobSerializer))
        found = services.job_preview(job, **arguments, **self.acting())
        return Response(PreviewSerializer(vars(found) | {"expected_hours": job.expected_hours}).data)

    @extend_schema(
        summary="Why it is rented, waits or is late, and what would help", responses=ExplanationSerializer
    )
    @action(detail=True)
    def explanation(self, request: Request, pk: str) -> Response:
        return Response(ExplanationSerializer(asdict(explain_job(self.get_object(), timezone.now()))).data)

    @extend_schema(summary="Cancel the job, or all jobs of a group", request=None)
    @action(detail=True, methods=["post"])
    def cancel(self, request: Request, pk: str) -> Response:
        services.job_cancel(self.get_object(), **self.acting())
        return self.retrieve(request)

    @extend_schema(summary="Report the job's status", request=ReportSerializer)
    @action(detail=True, methods=["post"])
    def report(self, request: Request, pk: str) -> Response:
        run_services.job_report(self.get_object(), **self.parsed(ReportSerializer), **self.acting())
        return self.retrieve(request)

    @extend_schema(
        summary="Pin the job to a pool or a start; with neither, remove the pin", request=PinSerializer
    )
    @action(detail=True, methods=["post"], write_role=Role.PLANNER)
    def pin(self, request: Request, pk: str) -> Response:
        overrides.job_pin(self.get_object(), **self.parsed(PinSerializer), **self.acting())
        return self.retrieve(request)

    @extend_schema(summary="Approve the whole rent; 409 if it has risen", request=ApprovalSerializer)
    @action(detail=True, methods=["post"], write_role=Role.PLANNER)
    def approve(self, request: Request, pk: str) -> Response:
        job = self.get_object()
        approvals.rent_approve(job, shown=self.parsed(ApprovalSerializer)["rent"], **self.acting())
        return self.retrieve(request)

    @extend_schema(
        summary="Answer the proposal to pause other jobs for this one", request=ProposalAnswerSerializer
    )
    @action(detail=True, methods=["post"], write_role=Role.PLANNER)
    def proposal(self, request: Request, pk: str) -> Response:
        overrides.proposal_answer(self.get_object(), **self.parsed(ProposalAnswerSerializer), **self.acting())
        return self.retrieve(request)

    @extend_schema(
        summary="What to submit for it. Nothing is sent",
        parameters=[BackendChoiceSerializer],
        filters=False,
        responses={
            200: {
                "type": "object",
                "description": "A Kubernetes Job, Slurm's `script`, or the provider's request.",
            }
        },
    )
    @action(detail=True)
    def launch(self, request: Request, pk: str) -> Response:
        query = BackendChoiceSerializer(data=request.query_params)
        query.is_valid(raise_exception=True)
        job = self.get_object()
        kind = query.validated_data.get("backend", usual_kind(job))
        return Response(launch_request_for(job, kind, timezone.now()).request)
