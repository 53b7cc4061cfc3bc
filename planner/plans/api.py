from typing import Any, cast

from django.db.models import QuerySet
from django.shortcuts import get_object_or_404
from django.utils import timezone
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from rest_framework import exceptions, serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from core.api.base import (
    AmountField,
    ReadOnlyModelViewSet,
    RecordSerializer,
    SingletonView,
    StrictSerializer,
    filled,
)
from core.api.policies import user_of
from core.models import Role
from planner.models import Plan, PlanningRules
from planner.plans import services
from planner.plans.forms import PlanningRulesForm
from planner.plans.rent_limits import planning_rules_save
from planner.plans.replan_requests import replan_now
from planner.plans.selectors import plan_before, plan_diff, planning_status, visible_plans

MONEY_FIELDS = ("cost", "rent", "horizon_rent", "lower_bound")


class PlanSerializer(RecordSerializer[Plan]):
    author = serializers.CharField(source="author.username", default=None)
    published_by = serializers.CharField(source="published_by.username", default=None)

    class Meta:
        model = Plan
        exclude = ["packed_scenario", "packed_answer"]

    def to_representation(self, instance: Plan) -> dict[str, Any]:
        hidden = () if user_of(self.context["request"]).sees_all_teams else MONEY_FIELDS
        return dict(super().to_representation(instance)) | dict.fromkeys(hidden)


class StatusSerializer(StrictSerializer):
    plan = serializers.IntegerField(source="plan.pk", default=None)
    draft = serializers.IntegerField(source="draft.pk", default=None)
    solve = serializers.CharField(source="solve.state", default=None, help_text="solving, improving or null")
    is_waiting = serializers.BooleanField(help_text="Some change is not in a plan yet.")
    error = serializers.CharField()
    solver_is_alive = serializers.BooleanField()


class PlaceSerializer(StrictSerializer):
    pool = serializers.CharField()
    start = serializers.DateTimeField()
    cost = AmountField()


class ChangeSerializer(StrictSerializer):
    job = serializers.IntegerField()
    name = serializers.CharField()
    labels = serializers.ListField(child=serializers.CharField())
    before = PlaceSerializer(allow_null=True)
    after = PlaceSerializer(allow_null=True)
    cost_change = AmountField()


class DiffSerializer(StrictSerializer):
    old = serializers.IntegerField()
    new = serializers.IntegerField()
    moved = serializers.IntegerField()
    newly_rented = serializers.IntegerField()
    newly_late = serializers.IntegerField()
    rent_change = AmountField()
    cost_change = AmountField(allow_null=True)
    changes = ChangeSerializer(many=True)


class AgainstSerializer(serializers.Serializer[None]):
    against = serializers.IntegerField(
        required=False, min_value=1, max_value=10**18, help_text="Default: the plan before."
    )


class PlanViewSet(ReadOnlyModelViewSet[Plan]):
    """Members and team leads see plans without their money."""

    queryset = Plan.objects.none()
    serializer_class = PlanSerializer
    filterset_fields = ["state"]
    search_fields = ["cause"]
    atomic_actions = ("replan", "publish", "discard")
    read_role = Role.VIEWER

    def get_queryset(self) -> QuerySet[Plan]:
        return visible_plans(self.user).select_related("published_by")

    @extend_schema(summary="The current plan; 404 before the first")
    @action(detail=False)
    def current(self, request: Request) -> Response:
        if (plan := Plan.objects.current()) is None:
            raise exceptions.NotFound("There is no plan yet.")
        return Response(self.get_serializer(plan).data)

    @extend_schema(summary="What planning is doing", responses=StatusSerializer)
    @action(detail=False)
    def status(self, request: Request) -> Response:
        return Response(StatusSerializer(planning_status(timezone.now())).data)

    @extend_schema(summary="Ask for a new plan", request=None, responses={202: StatusSerializer})
    @action(detail=False, methods=["post"])
    def replan(self, request: Request) -> Response:
        replan_now(by=self.user, now=timezone.now())
        return Response(self.status(request).data, status=202)

    @extend_schema(summary="The scenario file", responses=OpenApiTypes.OBJECT)
    @action(detail=True, read_role=Role.PLANNER)
    def scenario(self, request: Request, pk: str) -> Response:
        return Response(self.get_object().scenario)

    @extend_schema(summary="The plan file", responses=OpenApiTypes.OBJECT)
    @action(detail=True, read_role=Role.PLANNER)
    def plan(self, request: Request, pk: str) -> Response:
        return Response(self.get_object().answer["plan"])

    @extend_schema(
        summary="What differs from another plan", parameters=[AgainstSerializer], responses=DiffSerializer
    )
    @action(detail=True)
    def diff(self, request: Request, pk: str) -> Response:
        query = AgainstSerializer(data=request.query_params)
        query.is_valid(raise_exception=True)
        plan = self.get_object()
        against = query.validated_data.get("against")
        other = get_object_or_404(self.get_queryset(), pk=against) if against else plan_before(plan)
        if other is None:
            raise exceptions.NotFound("There is no earlier plan.")
        return Response(DiffSerializer(plan_diff(other, plan, self.user)).data)

    @extend_schema(summary="Make the draft the current plan", request=None)
    @action(detail=True, methods=["post"])
    def publish(self, request: Request, pk: str) -> Response:
        services.draft_publish(self.get_object(), by=self.user, now=timezone.now())
        return self.retrieve(request)

    @extend_schema(summary="Discard the draft", request=None)
    @action(detail=True, methods=["post"])
    def discard(self, request: Request, pk: str) -> Response:
        services.draft_discard(self.get_object(), by=self.user, now=timezone.now())
        return self.retrieve(request)


class PlanningRulesSerializer(RecordSerializer[PlanningRules]):
    class Meta:
        model = PlanningRules
        fields = PlanningRulesForm.Meta.fields


class PlanningRulesView(SingletonView):
    model = PlanningRules
    serializer_class = PlanningRulesSerializer

    def perform_update(self, serializer: serializers.BaseSerializer[Any]) -> None:
        values = serializer.validated_data
        rules, _ = filled(cast(PlanningRules, serializer.instance), values)
        planning_rules_save(rules, by=self.user, fields=values)
