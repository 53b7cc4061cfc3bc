"""The API for members' limits, and for use by owner and project."""

from collections import defaultdict
from datetime import timedelta
from functools import cached_property
from typing import Any

import django_filters
from django.db.models import QuerySet
from django.utils import timezone
from drf_spectacular.utils import extend_schema, extend_schema_field
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from core.api.base import AmountField, ApiView, ModelViewSet, RecordSerializer, StrictSerializer
from core.api.policies import user_of
from core.models import Role, User
from planner.models import MemberLimit, Run
from planner.runs.selectors import visible_runs
from planner.teams.api import DaysSerializer
from planner.teams.member_limits import limit_remove, limit_save
from planner.teams.people import GROUPINGS, Usage, month_usage, usage_by, visible_limits


class MemberLimitSerializer(RecordSerializer[MemberLimit]):
    user = serializers.SlugRelatedField("username", queryset=User.objects.all(), help_text="A user name.")
    gpus_in_use = serializers.SerializerMethodField()
    rent_this_month = serializers.SerializerMethodField(help_text="Spent, and to come for started jobs.")

    class Meta:
        model = MemberLimit
        fields = ["id", "team", "user", "max_gpus", "monthly_rent", "gpus_in_use", "rent_this_month"]

    @cached_property
    def usage(self) -> defaultdict[tuple[Any, ...], Usage]:
        limits = visible_limits(user_of(self.context["request"]))
        return month_usage(set(limits.values_list("team", flat=True)), timezone.now())

    def get_gpus_in_use(self, limit: MemberLimit) -> float:
        return self.usage[limit.team_id, limit.user_id].gpus_in_use

    @extend_schema_field(AmountField())
    def get_rent_this_month(self, limit: MemberLimit) -> str:
        return f"{self.usage[limit.team_id, limit.user_id].rent:.2f}"


class MemberLimitFilterSet(django_filters.FilterSet):
    team = django_filters.CharFilter("team__slug")
    user = django_filters.CharFilter("user__username")


class MemberLimitViewSet(ModelViewSet[MemberLimit]):
    """A lead sets the limits of their teams' members. A member reads their own."""

    queryset = MemberLimit.objects.none()
    serializer_class = MemberLimitSerializer
    filterset_class = MemberLimitFilterSet
    read_role, write_role = Role.VIEWER, Role.LEAD
    save, remove = staticmethod(limit_save), staticmethod(limit_remove)

    def get_queryset(self) -> QuerySet[MemberLimit]:
        return visible_limits(self.user)


class UsageQuerySerializer(DaysSerializer):
    by = serializers.ChoiceField(list(GROUPINGS), default="owner")


class UsageFilterSet(django_filters.FilterSet):
    team = django_filters.CharFilter("team__slug")
    owner = django_filters.CharFilter("owner__username")
    project = django_filters.CharFilter()


class UsageSerializer(StrictSerializer):
    name = serializers.CharField(help_text="The owner or project. Empty for the runs that have none.")
    gpus_in_use, own_gpu_hours, rented_gpu_hours = (serializers.FloatField() for _ in range(3))
    rent = AmountField(help_text="With copying.")


class TeamUsageViewSet(ApiView[Run]):
    queryset = Run.objects.none()
    serializer_class = UsageSerializer
    filterset_class = UsageFilterSet
    read_role = Role.VIEWER
    parameters = {"list": ["by", "days"]}

    @extend_schema(summary="Your teams' use, by owner or by project", parameters=[UsageQuerySerializer])
    def list(self, request: Request) -> Response:
        (query := UsageQuerySerializer(data=request.query_params)).is_valid(raise_exception=True)
        now, asked = timezone.now(), query.validated_data
        runs = self.filter_queryset(visible_runs(self.user))
        rows: Any = usage_by(asked["by"], runs, now - timedelta(days=asked["days"]), now)
        return self.get_paginated_response(UsageSerializer(self.paginate_queryset(rows), many=True).data)
