"""The AWS Cost and Usage Report."""

from decimal import Decimal

from billing.parsers.base import InvoiceParser, RowType
from billing.parsers.formats import InvoiceFormat, columns
from billing.states import LineKind
from core.imports.tables import Row
from core.money import ZERO

# By the type of line, the fields that add to its amortized cost and those that are subtracted.
AMORTIZED_PARTS = {
    "savingsplancoveredusage": (["plan_amount"], []),
    "discountedusage": (["reserved_amount"], []),
    "savingsplanrecurringfee": (["plan_total_amount"], ["plan_used_amount"]),
    "rifee": (["unused_upfront_amount", "unused_recurring_amount"], []),
    "savingsplannegation": ([], []),
    "savingsplanupfrontfee": ([], []),
}


class AwsParser(InvoiceParser):
    format = InvoiceFormat(
        *columns(
            "AWS Cost and Usage Report",
            amount="!lineItem/UnblendedCost",
            start="!lineItem/UsageStartDate",
            category="!lineItem/LineItemType",
            end="lineItem/UsageEndDate",
            currency="lineItem/CurrencyCode",
            period_start="bill/BillingPeriodStartDate",
            number="bill/InvoiceId",
            payer="bill/PayerAccountId",
            account="lineItem/UsageAccountId",
            account_name="lineItem/UsageAccountName",
            service="lineItem/ProductCode",
            family="product/productFamily",
            sku="lineItem/UsageType",
            description="lineItem/LineItemDescription",
            gpu="product/instanceType",
            resource="lineItem/ResourceId",
            location="product/regionCode product/region",
            zone="lineItem/AvailabilityZone",
            quantity="lineItem/UsageAmount",
            unit="pricing/unit",
            pricing="pricing/term",
            commitment="reservation/ReservationARN",
            tags="resource_tags",
            plan_amount="savingsPlan/SavingsPlanEffectiveCost",
            plan_total_amount="savingsPlan/TotalCommitmentToDate",
            plan_used_amount="savingsPlan/UsedCommitment",
            reserved_amount="reservation/EffectiveCost",
            unused_upfront_amount="reservation/UnusedAmortizedUpfrontFeeForBillingPeriod",
            unused_recurring_amount="reservation/UnusedRecurringFee",
        ),
        provider="AWS",
        has_amortized_cost=True,
    )

    def amortized_cost(self, row: Row, row_type: RowType) -> Decimal | None:
        if row_type.category not in AMORTIZED_PARTS:
            is_upfront_fee = row_type.category == "fee" and row_type.line_type.kind == LineKind.COMMITMENT
            return ZERO if is_upfront_fee else None
        added, subtracted = AMORTIZED_PARTS[row_type.category]
        return self._sum(row, added) - self._sum(row, subtracted)

    def _sum(self, row: Row, names: list[str]) -> Decimal:
        return sum((self.cells.number(row, name) or ZERO for name in names), ZERO)
