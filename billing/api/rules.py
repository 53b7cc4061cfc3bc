from django.utils import timezone
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from billing.models import BillRule, InternalRate, Tolerances
from billing.selectors.rule_effects import rule_effect
from core.api.base import AmountField, ModelViewSet, RecordSerializer, SingletonView, StrictSerializer, filled
from core.models import Role
from planner.models import Rental
from planner.runs.rentals import rental_save


class RentalSerializer(RecordSerializer[Rental]):
    class Meta:
        model = Rental
        fields = "__all__"


class RentalViewSet(ModelViewSet[Rental]):
    queryset = Rental.objects.select_related("provider", "gpu_type", "team").prefetch_related("runs")
    serializer_class = RentalSerializer
    write_role = Role.ADMIN
    save = staticmethod(rental_save)


class BillRuleSerializer(RecordSerializer[BillRule]):
    class Meta:
        model = BillRule
        fields = "__all__"


class RuleChangeSerializer(RecordSerializer[BillRule]):
    rule = serializers.PrimaryKeyRelatedField(
        queryset=BillRule.objects.all(),
        pk_field=serializers.IntegerField(min_value=1, max_value=10**18),
        required=False,
    )
    delete = serializers.BooleanField(required=False)

    class Meta:
        model = BillRule
        exclude = ["id"]
        extra_kwargs = {"value": {"required": False}}


class RuleMoveSerializer(StrictSerializer):
    month = serializers.DateField()
    team = serializers.CharField()
    unallocated = serializers.CharField(help_text="Why no team pays it.")
    amount = AmountField(help_text="What it gains or loses.")
    currency = serializers.CharField()


class RuleEffectSerializer(StrictSerializer):
    lines = serializers.IntegerField()
    machines = serializers.IntegerField()
    moves = RuleMoveSerializer(many=True)
    is_estimate = serializers.BooleanField(help_text="A large invoice's machines are taken to have no runs.")


class BillRuleViewSet(ModelViewSet[BillRule]):
    queryset = BillRule.objects.select_related("provider", "team")
    serializer_class = BillRuleSerializer
    write_role = Role.ADMIN

    @extend_schema(
        summary="What adding this rule would move. With `rule`, what changing or deleting that one would",
        request=RuleChangeSerializer,
        responses=RuleEffectSerializer,
    )
    @action(detail=False, methods=["post"])
    def preview(self, request: Request) -> Response:
        values = self.parsed(RuleChangeSerializer)
        stored, is_deleted = values.pop("rule", None), values.pop("delete", False)
        if is_deleted and stored is None:
            raise serializers.ValidationError({"rule": "Say which rule is deleted."})
        rule = filled(stored or BillRule(), values)[0]
        rule.full_clean()
        return Response(RuleEffectSerializer(rule_effect(rule, timezone.now(), is_deleted=is_deleted)).data)


class InternalRateSerializer(RecordSerializer[InternalRate]):
    class Meta:
        model = InternalRate
        fields = "__all__"


class InternalRateViewSet(ModelViewSet[InternalRate]):
    queryset = InternalRate.objects.select_related("gpu_type")
    serializer_class = InternalRateSerializer
    write_role = Role.ADMIN


class TolerancesSerializer(RecordSerializer[Tolerances]):
    class Meta:
        model = Tolerances
        exclude = ["id"]


class TolerancesView(SingletonView):
    model = Tolerances
    serializer_class = TolerancesSerializer
    read_role = write_role = Role.ADMIN
