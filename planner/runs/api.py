from typing import Any

import django_filters
from django.db.models import Prefetch, QuerySet
from django.utils import timezone
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from core.api.base import ReadOnlyModelViewSet, RecordSerializer, StrictSerializer
from core.models import Role
from planner.models import Run, RunEvent
from planner.runs.selectors import visible_runs
from planner.runs.services import runs_review


class RunEventSerializer(RecordSerializer[RunEvent]):
    class Meta:
        model = RunEvent
        fields = ["at", "state", "cause"]


class RunSerializer(RecordSerializer[Run]):
    events = RunEventSerializer(many=True, read_only=True, source="listed_events")
    owner = serializers.CharField(source="owner.username", read_only=True, allow_null=True)

    class Meta:
        model = Run
        exclude = ["reservation_id", "speed", "resume_seconds", "planned_tariff", "nodes"]


class RunFilterSet(django_filters.FilterSet):
    job = django_filters.NumberFilter("job_id", min_value=1, max_value=10**18)
    pool = django_filters.CharFilter("pool__slug")
    team = django_filters.CharFilter("team__slug")
    owner = django_filters.CharFilter("owner__username")

    class Meta:
        model = Run
        fields = ["state", "trust", "project"]


class RunIdsSerializer(StrictSerializer):
    runs = serializers.ListField(
        child=serializers.IntegerField(min_value=1, max_value=10**18), max_length=20_000
    )


class ReviewedSerializer(StrictSerializer):
    changed = serializers.IntegerField()


class RunViewSet(ReadOnlyModelViewSet[Run]):
    queryset = Run.objects.none()
    serializer_class = RunSerializer
    filterset_class = RunFilterSet
    atomic_actions = ("confirm", "dismiss")
    read_role, write_role = Role.VIEWER, Role.MEMBER

    def get_queryset(self) -> QuerySet[Run]:
        events: Any = Prefetch("events", to_attr="listed_events")
        runs = visible_runs(self.user).select_related(None)
        return runs.select_related("pool", "team", "owner").prefetch_related(events)

    @extend_schema(summary="Confirm assumed runs", request=RunIdsSerializer, responses=ReviewedSerializer)
    @action(detail=False, methods=["post"])
    def confirm(self, request: Request) -> Response:
        return self._review(confirm=True)

    @extend_schema(summary="Dismiss assumed runs", request=RunIdsSerializer, responses=ReviewedSerializer)
    @action(detail=False, methods=["post"])
    def dismiss(self, request: Request) -> Response:
        """Says that they never took place."""
        return self._review(confirm=False)

    def _review(self, *, confirm: bool) -> Response:
        ids = set(self.parsed(RunIdsSerializer)["runs"])
        if unknown := ids - set(visible_runs(self.user).filter(pk__in=ids).values_list("pk", flat=True)):
            raise serializers.ValidationError({"runs": f"There is no run {min(unknown)} among yours."})
        return Response({"changed": runs_review(ids, confirm=confirm, by=self.user, now=timezone.now())})
