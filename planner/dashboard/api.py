from decimal import ROUND_HALF_UP

from django.utils import timezone
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import exceptions, serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from core.api.base import (
    AmountField,
    ApiView,
    InstantField,
    StrictSerializer,
)
from core.api.parameters import PAGING
from core.models import Role
from planner.dashboard.action_items import ActionRow, open_proposals, visible_action_items
from planner.dashboard.filters import DayFilter
from planner.dashboard.selectors import load_days
from planner.models import Plan, Run
from planner.plans.overrides import action_item_resolve
from planner.scheduling.action_items import Action


class FiguresSerializer(StrictSerializer):
    important_on_time = serializers.IntegerField()
    important_due = serializers.IntegerField()
    own_busy = serializers.FloatField(allow_null=True)
    rent_on_demand = serializers.DecimalField(None, 2, rounding=ROUND_HALF_UP)
    rent_spot = serializers.DecimalField(None, 2, rounding=ROUND_HALF_UP)
    copying = serializers.DecimalField(None, 2, rounding=ROUND_HALF_UP)
    undone_value = serializers.DecimalField(None, 2, rounding=ROUND_HALF_UP)
    total_cost = serializers.DecimalField(None, 2, rounding=ROUND_HALF_UP)
    experiments_done = serializers.IntegerField()
    experiments = serializers.IntegerField()


class DaySerializer(StrictSerializer):
    as_of = serializers.DateTimeField(help_text="When the facts behind the figures were read.")
    currency = serializers.CharField()
    plan = FiguresSerializer()
    quota = FiguresSerializer()


class DayViewSet(ApiView[Plan]):
    queryset = Plan.objects.none()
    serializer_class = DaySerializer
    read_role = Role.VIEWER
    lookup_url_kwarg, lookup_value_regex = "day", "[0-9-]{10}"

    @extend_schema(
        summary="A day's figures beside the quota rule's",
        parameters=[OpenApiParameter("day", OpenApiTypes.DATE, "path")],
    )
    def retrieve(self, request: Request, day: str) -> Response:
        form = DayFilter({"day": day})
        if not form.is_valid():
            raise exceptions.ValidationError(dict(form.errors))
        days = load_days(self.user, form.cleaned_data["day"], now=timezone.now())
        if (figures := days.figures()) is None:
            raise exceptions.NotFound("Nothing ran on this day, and no plan reaches it.")
        answer = {"as_of": days.as_of, "currency": days.installation.currency}
        return Response(DaySerializer(answer | {"plan": figures[0], "quota": figures[1]}).data)


class ActionItemSerializer(StrictSerializer):
    key = serializers.CharField()
    action = serializers.ChoiceField(Action.choices)
    at = InstantField()
    sentence = serializers.CharField()
    job = serializers.IntegerField(source="job_id")
    pool = serializers.CharField()
    num_gpus = serializers.IntegerField()
    cost = AmountField(allow_null=True, help_text="Of this run alone.")
    whole_rent = AmountField(allow_null=True, help_text="Of the job, to its end.")
    rent_to_approve = AmountField(
        allow_null=True, help_text="The whole rent of the job, or of all its group."
    )
    needs_approval = serializers.BooleanField()
    is_next = serializers.BooleanField(help_text="Only then can it be answered.")


class ProposalSerializer(StrictSerializer):
    job = serializers.IntegerField(source="job.id")
    pause = serializers.ListField(source="proposal.pause", child=serializers.IntegerField())
    finish = InstantField(source="proposal.finish")
    saving = AmountField(
        source="proposal.saving",
        allow_null=True,
        help_text="The rent, less the paused jobs' restarts. Null if the pause is to meet a deadline.",
    )
    waiting_cost = AmountField(
        source="proposal.waiting_cost", help_text="The price of the paused jobs' wait."
    )


class HoursSerializer(serializers.Serializer[None]):
    hours = serializers.IntegerField(min_value=1, max_value=168, default=24)


class DoNextViewSet(ApiView[Run]):
    queryset = Run.objects.none()
    serializer_class = ActionItemSerializer
    filter_backends = []
    atomic_actions = ("done", "decline")
    read_role = write_role = Role.MEMBER
    parameters = {"list": ["hours"], "proposals": PAGING}
    lookup_url_kwarg, lookup_value_regex = "key", "[a-z0-9-]+"

    @extend_schema(summary="What to rent, start, pause and release", parameters=[HoursSerializer])
    def list(self, request: Request) -> Response:
        (query := HoursSerializer(data=request.query_params)).is_valid(raise_exception=True)
        rows, _ = visible_action_items(self.user, timezone.now(), query.validated_data["hours"])
        return self.get_paginated_response(ActionItemSerializer(self.paginate_queryset(rows), many=True).data)

    @extend_schema(
        summary="Pauses that would save a deadline or a rent", responses=ProposalSerializer(many=True)
    )
    @action(detail=False, read_role=Role.PLANNER)
    def proposals(self, request: Request) -> Response:
        proposals = self.paginate_queryset(open_proposals())
        return self.get_paginated_response(ProposalSerializer(proposals, many=True).data)

    @extend_schema(request=None, parameters=[OpenApiParameter("key", str, "path")])
    @action(detail=True, methods=["post"])
    def done(self, request: Request, key: str) -> Response:
        item = action_item_resolve(key, done=True, by=self.user, now=timezone.now())
        return Response(ActionItemSerializer(ActionRow.of(item)).data)

    @extend_schema(request=None, parameters=[OpenApiParameter("key", str, "path")])
    @action(detail=True, methods=["post"])
    def decline(self, request: Request, key: str) -> Response:
        item = action_item_resolve(key, done=False, by=self.user, now=timezone.now())
        return Response(ActionItemSerializer(ActionRow.of(item)).data)
