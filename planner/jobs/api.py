from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from typing import Any

import django_filters
from django.db.models import Prefetch, QuerySet
from django.utils import timezone
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.permissions import SAFE_METHODS
from rest_framework.request import Request
from rest_framework.response import Response

from core.api.base import AmountField, NoDeleteModelViewSet, StrictSerializer, filled
from core.api.parameters import PAGING
from core.dates import local_moment
from core.models import Role
from planner.dispatch.holds import holds_on
from planner.dispatch.selectors import launch_request_for, usual_kind
from planner.jobs import services
from planner.jobs.access import hide_program, require_may_change
from planner.jobs.explanations import explain_job
from planner.jobs.fields import RELATIONS
from planner.jobs.selectors import HAS_NOT_ENDED, visible_jobs
from planner.jobs.serializers import (
    ApprovalSerializer,
    BackendChoiceSerializer,
    ExplanationSerializer,
    JobSerializer,
    PinSerializer,
    PreviewSerializer,
    ProposalAnswerSerializer,
    ReportSerializer,
)
from planner.jobs.summary import GROUPINGS, summary_of
from planner.models import Job
from planner.plans import approvals, overrides
from planner.runs import services as run_services


class JobFilterSet(django_filters.FilterSet):
    team = django_filters.CharFilter("team__slug")
    submitted_by = django_filters.CharFilter("submitted_by__username", help_text="Its owner's user name.")
    project = django_filters.CharFilter(lookup_expr="iexact")
    open = django_filters.BooleanFilter(method="filter_open", help_text="True: it has not ended.")
    group = django_filters.NumberFilter("group_id", min_value=1, max_value=10**18)
    top_level = django_filters.BooleanFilter(
        "group", "isnull", help_text="True leaves out the members of groups."
    )

    class Meta:
        model = Job
        fields = ["kind", "state", "is_late", "is_outside_plan", "urgent"]

    def filter_open(self, jobs: QuerySet[Job], name: str, is_open: bool) -> QuerySet[Job]:
        return jobs.filter(HAS_NOT_ENDED if is_open else ~HAS_NOT_ENDED)


class GroupingSerializer(serializers.Serializer[None]):
    by = serializers.ChoiceField(list(GROUPINGS), default="owner")


class JobCountsSerializer(StrictSerializer):
    name = serializers.CharField(help_text="The owner or project. Empty for the jobs that have none.")
    jobs, waiting, started, late = (serializers.IntegerField() for _ in range(4))
    cost = AmountField(help_text="Rent and copying, spent and planned.")


class JobViewSet(NoDeleteModelViewSet[Job]):
    """Members and team leads see their teams' jobs. A member changes only their own.

    A viewer sees all jobs, without `command` and `environment`.
    """

    queryset = Job.objects.none()
    serializer_class = JobSerializer
    filterset_class = JobFilterSet
    search_fields = ["name"]
    read_role = write_role = Role.MEMBER
    viewer_actions = ("list", "retrieve", "summary", "explanation")
    parameters = {"summary": ["by", "search", *JobFilterSet.base_filters, *PAGING]}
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
            .select_related("team", "submitted_by", "gpu_type", "window", "planned_pool", "pinned_pool")
            .prefetch_related(*(Prefetch(name, to_attr=f"listed_{name}") for name in RELATIONS))
        )

    def get_object(self) -> Job:
        job: Job = super().get_object()
        if self.request.method not in SAFE_METHODS:  # So that the refusal comes before faults in the body.
            require_may_change(self.user, job)
        return job

    def get_serializer(self, *arguments: Any, **options: Any) -> serializers.BaseSerializer[Job]:
        if arguments:
            hide_program(self.user, arguments[0] if options.get("many") else arguments[:1])
        return super().get_serializer(*arguments, **options)

    def writing(self) -> AbstractContextManager[None]:
        return nullcontext() if self.action == "create" else super().writing()  # `job_save` takes the lock.

    def acting(self) -> dict[str, Any]:
        return {"by": self.user, "now": timezone.now()}

    @extend_schema(
        summary="Jobs by owner or by project; a group counts as one",
        parameters=[GroupingSerializer],
        responses=JobCountsSerializer(many=True),
    )
    @action(detail=False)
    def summary(self, request: Request) -> Response:
        (query := GroupingSerializer(data=request.query_params)).is_valid(raise_exception=True)
        rows: Any = summary_of(self.filter_queryset(visible_jobs(self.user)), query.validated_data["by"])
        return self.get_paginated_response(JobCountsSerializer(self.paginate_queryset(rows), many=True).data)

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
        job, now = self.get_object(), timezone.now()
        why = explain_job(job, now)
        holds = (
            f"{hold.pool or 'It'} is held until {local_moment(hold.until, now)}: {hold.cause}."
            for hold in holds_on(job, self.user, now)
        )
        return Response(ExplanationSerializer(asdict(why) | {"text": " ".join([why.text, *holds])}).data)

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
