from typing import Any

import django_filters
from django.db.models import QuerySet
from django.utils import timezone
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from billing.models import Dispute, Item
from billing.selectors.disputes import all_disputes, credit_lines
from billing.services.disputes import dispute_change
from billing.states import DisputeState
from core.api.base import AmountField, ReadOnlyModelViewSet, RecordSerializer, StrictSerializer
from core.models import Role


class DisputeSerializer(RecordSerializer[Dispute]):
    machine = serializers.CharField(source="subject_key", help_text="Its key.")
    outstanding = AmountField(help_text="What is still claimed.")
    recovered = AmountField(help_text="By corrected invoices and by a credit line.")

    class Meta:
        model = Dispute
        exclude = ["subject_key", "gpu_billed", "is_amortized", "state_before_correction", "user"]


class DisputeChangeSerializer(StrictSerializer):
    state = serializers.ChoiceField(DisputeState.choices)
    answer = serializers.CharField(required=False, allow_blank=True, max_length=2000)
    credit_line = serializers.PrimaryKeyRelatedField(
        queryset=Item.objects.defer("lines"),
        pk_field=serializers.IntegerField(min_value=1, max_value=10**18),
        required=False,
        style={"base_template": "input.html"},
    )
    amount = serializers.DecimalField(20, 6, required=False, help_text="Of the credit line, if not all.")


class CreditLineSerializer(RecordSerializer[Item]):
    invoice = serializers.IntegerField(source="batch.invoice_id")

    class Meta:
        model = Item
        fields = ["id", "invoice", "description", "resource", "amount"]


class DisputeFilterSet(django_filters.FilterSet):
    provider = django_filters.CharFilter("provider__slug")

    class Meta:
        model = Dispute
        fields = ["state", "month"]


class DisputeViewSet(ReadOnlyModelViewSet[Dispute]):
    """Disputes are opened through /invoices/ID/decide/."""

    queryset = all_disputes()
    serializer_class = DisputeSerializer
    filterset_class = DisputeFilterSet
    write_role = Role.ADMIN
    atomic_actions = ("state",)

    def filter_queryset(self, queryset: QuerySet[Any]) -> QuerySet[Any]:
        return super().filter_queryset(queryset) if self.action == "list" else queryset

    @extend_schema(summary="Send, settle or reopen it", request=DisputeChangeSerializer)
    @action(detail=True, methods=["post"])
    def state(self, request: Request, pk: str) -> Response:
        dispute, values = self.get_object(), self.parsed(DisputeChangeSerializer)
        return Response(
            DisputeSerializer(dispute_change(dispute, by=self.user, now=timezone.now(), **values)).data
        )

    @extend_schema(
        summary="The credit lines that may settle it, the likeliest first",
        filters=False,
        responses=CreditLineSerializer(many=True),
    )
    @action(detail=True, url_path="credit-lines", pagination_class=None)
    def credit_lines(self, request: Request, pk: str) -> Response:
        lines: Any = credit_lines(self.get_object())
        return Response(CreditLineSerializer(lines, many=True).data)
