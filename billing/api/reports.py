from datetime import date
from decimal import Decimal
from typing import Any

from django.http import Http404
from django.utils import timezone
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import mixins, serializers, status
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from billing.models import ClosedMonth, MonthMail
from billing.reports import REPORTS
from billing.selectors.chargeback import chargeback_of
from billing.selectors.closing import chargeback_gaps, check_can_close
from billing.selectors.disputes import open_amounts
from billing.selectors.runs import bill_of
from billing.services.month_mail import month_mail
from billing.services.months import month_close
from core.api.base import (
    AmountField,
    ApiView,
    InstantField,
    RecordSerializer,
    SingletonView,
    StrictSerializer,
)
from core.api.parameters import refuse_unknown
from core.models import Role
from core.web.forms import DayField
from fleet.expected_charges import ChargeKind
from planner.models import Run
from planner.runs.selectors import visible_runs

OPTIONS = {
    name: field.label or "As 2026-03."
    for report in REPORTS.values()
    for name, field in report.base_fields.items()
}


class ReportSerializer(StrictSerializer):
    tables = serializers.DictField(
        child=serializers.ListField(child=serializers.DictField()),
        help_text="The rows of each CSV, by its name.",
    )
    notes = serializers.ListField(child=serializers.CharField())


class ReportViewSet(ApiView[Run]):
    queryset = Run.objects.none()
    serializer_class = ReportSerializer
    read_role = Role.VIEWER
    lookup_url_kwarg, lookup_value_regex = "name", "[a-z]+"

    @extend_schema(
        summary="A report, with the options of its page",
        parameters=[
            OpenApiParameter("name", str, "path", enum=list(REPORTS)),
            *(OpenApiParameter(name, description=str(label)) for name, label in OPTIONS.items()),
        ],
    )
    def retrieve(self, request: Request, name: str) -> Response:
        if name not in REPORTS:
            raise Http404
        refuse_unknown(request, REPORTS[name].base_fields)
        report = REPORTS[name](request.query_params, self.user, timezone.now())
        if not report.is_valid():
            raise serializers.ValidationError(
                {field: list(map(str, errors)) for field, errors in report.errors.items()}
            )
        result = report.compute()
        tables = {section.name: list(map(_exact, section.records())) for section in result.tables}
        return Response({"tables": tables, "notes": result.notes})


def _exact(record: dict[str, Any]) -> dict[str, Any]:
    return {key: f"{value:f}" if isinstance(value, Decimal) else value for key, value in record.items()}


class ClosedMonthSerializer(StrictSerializer):
    month = serializers.DateField(format="%Y-%m", input_formats=["%Y-%m"])
    closed_at = serializers.DateTimeField(read_only=True)

    def validate_month(self, month: date) -> date:
        DayField().validate(month)
        return month


class OpenAmountSerializer(StrictSerializer):
    label = serializers.CharField()  # type: ignore[assignment]
    amount = serializers.DecimalField(max_digits=None, decimal_places=2)
    currency, url = serializers.CharField(), serializers.CharField()


class ClosingSerializer(ClosedMonthSerializer):
    closed_at = serializers.DateTimeField(read_only=True, allow_null=True)
    dry_run = serializers.BooleanField(default=False, help_text="Only say what is still open.")
    open_amounts = OpenAmountSerializer(many=True, read_only=True)
    warnings = serializers.ListField(
        child=serializers.CharField(), read_only=True, help_text="What is not charged, or not converted."
    )


class SendingSerializer(ClosedMonthSerializer):
    closed_at = None  # type: ignore[assignment]
    recipients = serializers.ListField(child=serializers.EmailField(), read_only=True)


class ClosedMonthViewSet(mixins.ListModelMixin, ApiView[ClosedMonth]):
    queryset = ClosedMonth.objects.defer("usage", "summary")
    serializer_class = ClosedMonthSerializer
    write_role = Role.ADMIN
    atomic_actions = ("create", "send")

    @extend_schema(
        summary="Close a month permanently, or see what is still open in it",
        request=ClosingSerializer,
        responses={200: ClosingSerializer, 201: ClosingSerializer},
    )
    def create(self, request: Request) -> Response:
        asked, now = self.parsed(ClosingSerializer), timezone.now()
        month = asked["month"]
        check_can_close(month, now)
        found = {"open_amounts": open_amounts(month), "warnings": chargeback_gaps(chargeback_of(month, now))}
        closed_at = None if asked["dry_run"] else month_close(month, by=self.user, now=now).closed_at
        answer = ClosingSerializer({**asked, **found, "closed_at": closed_at})
        return Response(answer.data, status.HTTP_201_CREATED if closed_at else status.HTTP_200_OK)

    @extend_schema(
        summary="Mail a closed month's page again", request=SendingSerializer, responses=SendingSerializer
    )
    @action(["post"], detail=False)
    def send(self, request: Request) -> Response:
        month = self.parsed(SendingSerializer)["month"]
        recipients = month_mail(month, by=self.user, now=timezone.now())
        return Response(SendingSerializer({"month": month, "recipients": recipients}).data)


class MonthMailSerializer(RecordSerializer[MonthMail]):
    recipients = serializers.ListField(child=serializers.EmailField(), required=False)

    class Meta:
        model = MonthMail
        fields = ["recipients"]


class MonthMailView(SingletonView):
    model = MonthMail
    serializer_class = MonthMailSerializer
    read_role = write_role = Role.ADMIN


class ChargeSerializer(StrictSerializer):
    kind = serializers.ChoiceField(ChargeKind.choices)
    start, end = InstantField(), InstantField()
    quantity, rate, amount = AmountField(), AmountField(), AmountField()
    unit, currency = serializers.CharField(), serializers.CharField()


class CheckSerializer(StrictSerializer):
    item = serializers.CharField(source="label")
    expected, billed = AmountField(), AmountField()
    verdict = serializers.CharField()
    is_fine = serializers.BooleanField()


class RunBillSerializer(StrictSerializer):
    planned = ChargeSerializer(many=True, source="estimate.planned", default=list)
    actual = ChargeSerializer(many=True, source="estimate.actual", default=list)
    checks = CheckSerializer(many=True, help_text="In the installation's currency. Empty until it is billed.")


class RunBillViewSet(ApiView[Run]):
    queryset = Run.objects.none()
    serializer_class = RunBillSerializer
    read_role = Role.VIEWER

    def get_queryset(self) -> Any:
        return visible_runs(self.user)

    @extend_schema(summary="A run's estimates, and what its invoices had")
    def retrieve(self, request: Request, pk: str) -> Response:
        return Response(RunBillSerializer(bill_of(self.get_object(), timezone.now())).data)
