from django.db.models import QuerySet
from django.utils import timezone
from drf_spectacular.utils import extend_schema
from rest_framework import mixins, serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from core.api.base import AmountField, ApiView, ReadOnlyModelViewSet, RecordSerializer, StrictSerializer
from core.models import Role, Team
from planner.models import FairnessCost, TopUp
from planner.teams.selectors import standings
from planner.teams.services import top_up_ask, top_up_decide


class BudgetSerializer(StrictSerializer):
    limit, spent, planned = (AmountField() for _ in range(3))


class StandingSerializer(StrictSerializer):
    team = serializers.CharField(source="team.slug")
    entitled, used, borrowed, lent = (serializers.FloatField(help_text="Own GPU hours.") for _ in range(4))
    recent_use = serializers.FloatField(help_text="As a share of the own GPUs, fading with the half-life.")
    waiting_jobs, longest_wait_seconds = (serializers.IntegerField() for _ in range(2))
    waiting_work, priority_hours = (serializers.FloatField(help_text="A100 hours.") for _ in range(2))
    budget = BudgetSerializer(allow_null=True, help_text="For this month.")


class DaysSerializer(serializers.Serializer[None]):
    days = serializers.IntegerField(min_value=1, max_value=92, default=7)


class StandingViewSet(ApiView[Team]):
    queryset = Team.objects.none()
    serializer_class = StandingSerializer
    filter_backends = []
    read_role = Role.VIEWER
    parameters = {"list": ["days"]}

    @extend_schema(
        summary="Entitled, used, borrowed and waiting, for your teams", parameters=[DaysSerializer]
    )
    def list(self, request: Request) -> Response:
        (query := DaysSerializer(data=request.query_params)).is_valid(raise_exception=True)
        rows = standings(self.user, query.validated_data["days"], timezone.now())
        return self.get_paginated_response(StandingSerializer(self.paginate_queryset(rows), many=True).data)


class FairnessCostSerializer(RecordSerializer[FairnessCost]):
    class Meta:
        model = FairnessCost
        fields = "__all__"


class FairnessCostViewSet(ReadOnlyModelViewSet[FairnessCost]):
    queryset = FairnessCost.objects.all()
    serializer_class = FairnessCostSerializer


class TopUpSerializer(RecordSerializer[TopUp]):
    class Meta:
        model = TopUp
        fields = ["id", "team", "amount", "reason", "month", "state"]


class TopUpViewSet(mixins.CreateModelMixin, ReadOnlyModelViewSet[TopUp]):
    queryset = TopUp.objects.none()
    serializer_class = TopUpSerializer
    read_role, write_role = Role.VIEWER, Role.LEAD

    def get_queryset(self) -> QuerySet[TopUp]:
        return TopUp.objects.filter(team__in=self.user.visible_teams()).select_related("team")

    def perform_create(self, serializer: serializers.BaseSerializer[TopUp]) -> None:
        serializer.instance = top_up_ask(TopUp(**serializer.validated_data), by=self.user)

    @extend_schema(request=None)
    @action(detail=True, methods=["post"], write_role=Role.ADMIN)
    def approve(self, request: Request, pk: str) -> Response:
        top_up_decide(self.get_object(), approve=True, by=self.user, now=timezone.now())
        return self.retrieve(request)

    @extend_schema(request=None)
    @action(detail=True, methods=["post"], write_role=Role.ADMIN)
    def decline(self, request: Request, pk: str) -> Response:
        top_up_decide(self.get_object(), approve=False, by=self.user, now=timezone.now())
        return self.retrieve(request)
