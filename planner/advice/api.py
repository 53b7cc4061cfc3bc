from typing import Any

import django_filters
from django.db.models import Q, QuerySet
from django.utils import timezone
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from core.api.base import AmountField, InstantField, ReadOnlyModelViewSet, RecordSerializer, StrictSerializer
from core.models import Role
from planner.advice import selectors
from planner.models import Advice
from planner.scheduling.cluster_queue.moves import MoveKind


class MoveStepSerializer(StrictSerializer):
    place = serializers.CharField(help_text="The cluster on which to run it.")
    command = serializers.CharField()


class MoveSerializer(StrictSerializer):
    kind = serializers.CharField(source="move.kind", help_text=", ".join(MoveKind))
    text = serializers.CharField(source="action")
    pool = serializers.CharField()
    gpus = serializers.IntegerField(source="move.gpus")
    start = InstantField(source="move.start")
    finish = InstantField(source="move.finish")
    saved_seconds = serializers.IntegerField(
        source="move.saved_seconds", allow_null=True, help_text="Null: the job would otherwise not start."
    )
    cost = AmountField(source="move.cost")
    net_saving = AmountField(
        source="move.net_saving", allow_null=True, help_text="The time's worth, less the cost."
    )
    is_advised = serializers.BooleanField(source="move.is_advised")
    steps = MoveStepSerializer(source="recipe.steps", many=True)
    notes = serializers.ListField(source="recipe.notes", child=serializers.CharField())


class QueueAdviceSerializer(RecordSerializer[Advice]):
    moves = MoveSerializer(source="stored_moves", many=True, read_only=True)

    class Meta:
        model = Advice
        fields = [
            *("job", "cluster", "key", "as_of", "reason", "jobs_ahead"),
            *("likely_start", "start_p10", "start_p90", "pool", "moves"),
        ]


class SavingsSerializer(StrictSerializer):
    jobs = serializers.IntegerField()
    saved_seconds = serializers.IntegerField()
    cost = AmountField()
    net_saving = AmountField()


class AdviceReviewSerializer(StrictSerializer):
    unfollowed = SavingsSerializer(help_text="What the advice that was not followed would have saved.")
    followed = serializers.IntegerField(help_text="The jobs that ran as advised on their own cluster.")
    forecasts = serializers.IntegerField()
    median_error_seconds = serializers.FloatField(allow_null=True, help_text="Of their first likely starts.")


class RankingSerializer(serializers.Serializer[None]):
    by = serializers.ChoiceField(list(selectors.RANKINGS), default="hours")


class AdviceFilterSet(django_filters.FilterSet):
    cluster = django_filters.CharFilter("cluster__name")
    team = django_filters.CharFilter("job__team__slug")
    is_advised = django_filters.BooleanFilter(help_text="True: it has a move that is worth its cost.")


class AdviceViewSet(ReadOnlyModelViewSet[Advice]):
    """The likely starts and moves of your teams' jobs that wait in a scheduler. The id is the job's."""

    queryset = Advice.objects.none()
    serializer_class = QueueAdviceSerializer
    filterset_class = AdviceFilterSet
    read_role = Role.VIEWER
    parameters = {"list": ["by"], "last_week": []}

    def get_queryset(self) -> QuerySet[Advice]:
        (query := RankingSerializer(data=self.request.query_params)).is_valid(raise_exception=True)
        return selectors.ranked(selectors.visible_advice(self.user), query.validated_data["by"])

    @extend_schema(parameters=[RankingSerializer])
    def list(self, request: Request, *arguments: Any, **options: Any) -> Response:
        return super().list(request, *arguments, **options)

    @extend_schema(
        summary="What following last week's advice would have saved",
        responses=AdviceReviewSerializer,
        filters=False,
    )
    @action(detail=False, url_path="last-week")
    def last_week(self, request: Request) -> Response:
        return Response(AdviceReviewSerializer(selectors.last_week(self.user, timezone.now(), Q())).data)
