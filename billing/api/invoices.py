from decimal import Decimal
from typing import Any

import django_filters
from django.db.models import QuerySet
from django.utils import timezone
from drf_spectacular.utils import OpenApiParameter, extend_schema, extend_schema_field
from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from billing.models import Invoice, Reconciliation, Subject
from billing.selectors.invoices import machines_of, named_payers, result_of, waterfall
from billing.services import decisions, invoices
from billing.states import Flag, Status
from core.api.base import AmountField, ReadOnlyModelViewSet, RecordSerializer, StrictSerializer
from core.api.parameters import PAGING
from core.errors import Conflict
from core.models import Role, Team

MATCHING_STATE = ("stale_marks", "matching_since", "matching_attempts")


class InvoiceSerializer(RecordSerializer[Invoice]):
    class Meta:
        model = Invoice
        exclude = ["series", "is_whole_in_scope", "pdf_digest", *MATCHING_STATE]


class StepSerializer(StrictSerializer):
    key = serializers.CharField()
    amount = AmountField(help_text="In the invoice's currency.")
    own = AmountField(allow_null=True, help_text="In the installation's currency.")


class ShareSerializer(StrictSerializer):
    team = serializers.CharField()
    unallocated = serializers.CharField(help_text="Why no team pays it.")
    amount = AmountField()


class ReconciliationSerializer(RecordSerializer[Reconciliation]):
    waterfall = serializers.SerializerMethodField()
    chargeback = serializers.SerializerMethodField()

    class Meta:
        model = Reconciliation
        fields = [
            "made_at",
            "waterfall",
            "assumed",
            "conversion",
            "chargeback",
            "flags",
            "to_review",
            "notes",
        ]

    @extend_schema_field(StepSerializer(many=True))
    def get_waterfall(self, result: Reconciliation) -> Any:
        return StepSerializer(waterfall(result), many=True).data

    @extend_schema_field(ShareSerializer(many=True))
    def get_chargeback(self, result: Reconciliation) -> Any:
        return ShareSerializer(named_payers(result.chargeback), many=True).data


class FindingSerializer(StrictSerializer):
    flag = serializers.ChoiceField(Flag.choices)
    amount = AmountField()
    text = serializers.CharField()


class MachineSerializer(RecordSerializer[Subject]):
    findings = FindingSerializer(many=True)
    reason = serializers.CharField(source="details.reason", help_text="Why it is in doubt.")

    class Meta:
        model = Subject
        fields = ["key", "label", "about", "amount", "status", "reason", "findings"]


class DecisionSerializer(StrictSerializer):
    machines = serializers.ListField(
        child=serializers.CharField(), min_length=1, max_length=900, help_text="Their keys."
    )
    status = serializers.ChoiceField([Status.ACCEPTED, Status.DISPUTED, Status.REVIEW], required=False)
    comment = serializers.CharField(required=False, allow_blank=True, max_length=2000)
    hours = serializers.DecimalField(20, 6, required=False, help_text="Disputes only these of each machine.")
    amount = serializers.DecimalField(20, 6, required=False, help_text="Disputes only this of each machine.")
    runs = serializers.ListField(
        child=serializers.IntegerField(min_value=1, max_value=10**18),
        max_length=900,
        required=False,
        source="run_ids",
    )
    shares = serializers.DictField(
        child=serializers.DecimalField(7, 4), required=False, help_text="Per cent, by a team's short name."
    )

    def validate_shares(self, shares: dict[str, Decimal]) -> dict[Team, Decimal]:
        teams = {team.slug: team for team in Team.objects.all()}
        if unknown := set(shares) - set(teams):
            raise serializers.ValidationError(f"There is no team {min(unknown)!r}.")
        return {teams[slug]: share for slug, share in shares.items()}


class MachineQuerySerializer(serializers.Serializer[None]):
    status = serializers.ChoiceField(Status.choices, required=False)


class InvoiceFilterSet(django_filters.FilterSet):
    provider = django_filters.CharFilter("provider__slug")

    class Meta:
        model = Invoice
        fields = ["state", "month"]


class InvoiceViewSet(ReadOnlyModelViewSet[Invoice]):
    """Invoices come in through /uploads/."""

    queryset = Invoice.objects.select_related("provider")
    serializer_class = InvoiceSerializer
    filterset_class = InvoiceFilterSet
    parameters = {"machines": ["status", *PAGING]}
    write_role = Role.ADMIN

    def filter_queryset(self, queryset: QuerySet[Any]) -> QuerySet[Any]:
        return super().filter_queryset(queryset) if self.action == "list" else queryset

    @extend_schema(
        summary="The cost breakdown and the allocation to teams", responses=ReconciliationSerializer
    )
    @action(detail=True)
    def reconciliation(self, request: Request, pk: str) -> Response:
        return Response(ReconciliationSerializer(self._result()).data)

    @extend_schema(
        summary="Its machines, with what is flagged",
        parameters=[OpenApiParameter("status", enum=Status.values)],
        filters=False,
        responses=MachineSerializer(many=True),
    )
    @action(detail=True)
    def machines(self, request: Request, pk: str) -> Response:
        query = MachineQuerySerializer(data=request.query_params)
        query.is_valid(raise_exception=True)
        machines: Any = machines_of(self._result()).filter(**query.validated_data).order_by("key")
        page: Any = self.paginate_queryset(machines)
        return self.get_paginated_response(MachineSerializer(page, many=True).data)

    @extend_schema(
        summary="Assign, split, accept or dispute machines",
        request=DecisionSerializer,
        responses=ReconciliationSerializer,
    )
    @action(detail=True, methods=["post"])
    def decide(self, request: Request, pk: str) -> Response:
        values = self.parsed(DecisionSerializer)
        keys = set(values.pop("machines"))
        subjects = list(machines_of(self._result()).filter(key__in=keys))
        if unknown := keys - {subject.key for subject in subjects}:
            raise serializers.ValidationError({"machines": f"This invoice has no machine {min(unknown)!r}."})
        decisions.decide(subjects, by=self.user, now=timezone.now(), **values)
        return self.reconciliation(request, pk)

    @extend_schema(summary="Withdraw it. It stays on record", request=None)
    @action(detail=True, methods=["post"])
    def withdraw(self, request: Request, pk: str) -> Response:
        invoices.invoice_withdraw(invoice := self.get_object(), by=self.user)
        return Response(InvoiceSerializer(invoice).data)

    def _result(self) -> Reconciliation:
        if (result := result_of(self.get_object())) is None:
            raise Conflict("This invoice is not matched yet.", code="not_matched")
        return result
