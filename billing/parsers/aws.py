"""The AWS Cost and Usage Report, legacy and 2.0.

Negotiated discounts are rows of their own in the one and columns in the other. Both then have net columns.
"""

from collections.abc import Mapping
from decimal import Decimal
from functools import cached_property

from billing.parsers.base import InvoiceParser, ParsedLine, Quantity, RowType
from billing.parsers.formats import InvoiceFormat, columns
from billing.states import LineKind
from core.imports.tables import NOTHING, Row
from core.money import ZERO, to_fine

DISCOUNTS = {"edpdiscount", "privateratediscount", "bundleddiscount", "sppdiscount", "distributordiscount"}
POD_SHARE = "splitlineitem"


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
            tags="resource_tags tags",
            parent="splitLineItem/ParentResourceId",
            net_amount="lineItem/NetUnblendedCost",
            discount_amount="discount/TotalDiscount",
            plan_amount="savingsPlan/SavingsPlanEffectiveCost",
            net_plan_amount="savingsPlan/NetSavingsPlanEffectiveCost",
            plan_total_amount="savingsPlan/TotalCommitmentToDate",
            plan_used_amount="savingsPlan/UsedCommitment",
            plan_upfront_amount="savingsPlan/AmortizedUpfrontCommitmentForBillingPeriod",
            net_plan_upfront_amount="savingsPlan/NetAmortizedUpfrontCommitmentForBillingPeriod",
            reserved_amount="reservation/EffectiveCost",
            net_reserved_amount="reservation/NetEffectiveCost",
            unused_upfront_amount="reservation/UnusedAmortizedUpfrontFeeForBillingPeriod",
            net_unused_upfront_amount="reservation/NetUnusedAmortizedUpfrontFeeForBillingPeriod",
            unused_recurring_amount="reservation/UnusedRecurringFee",
            net_unused_recurring_amount="reservation/NetUnusedRecurringFee",
        ),
        provider="AWS",
        has_amortized_cost=True,
    )
    more_words = ("parent",)

    def words(self, row: Row, stated: Mapping[str, str]) -> Mapping[str, str]:
        """Split cost allocation adds rows for pods, whose time and cost their machine's rows have too."""
        return {"category": POD_SHARE} if stated["parent"] else {}

    def billed_cost(self, row: Row, row_type: RowType) -> Decimal | None:
        gross = self.cells.number(row, "amount", required=row_type.category != POD_SHARE)
        if gross is None:
            return ZERO if row_type.category == POD_SHARE else None
        if (net := self.cells.number(row, "net_amount")) is not None:
            return net
        if row_type.category in DISCOUNTS:
            return ZERO if self._has_net_costs else gross
        return gross + (self.cells.number(row, "discount_amount") or 0)

    def lines(self, row: Row, row_type: RowType, quantity: Quantity, amount: Decimal) -> list[ParsedLine]:
        is_repeated = row_type.category in ("savingsplannegation", POD_SHARE)
        return super().lines(row, row_type, None if is_repeated else quantity, amount)

    def amortized_cost(self, row: Row, row_type: RowType) -> Decimal | None:
        """Covered use has its share of the commitment, and a fee keeps only the share that was not used."""
        at = self.cells.at
        spreads_plans = "plan_amount" in at or "net_plan_amount" in at
        spreads_reservations = "reserved_amount" in at or "net_reserved_amount" in at
        match row_type.category:
            case "savingsplancoveredusage" if spreads_plans:
                return self._net(row, "plan_amount")
            case "savingsplanrecurringfee" if spreads_plans:
                return self._unused_plan(row)
            case "savingsplannegation" | "savingsplanupfrontfee" if spreads_plans:
                return ZERO
            case "discountedusage" if spreads_reservations:
                return self._net(row, "reserved_amount")
            case "rifee" if spreads_reservations:
                return self._net(row, "unused_upfront_amount") + self._net(row, "unused_recurring_amount")
            case "fee" if spreads_reservations and self._buys_reserved_instances(row, row_type):
                return ZERO
        return None

    def _buys_reserved_instances(self, row: Row, row_type: RowType) -> bool:
        """AWS spreads no other fee, not even that of a Capacity Block."""
        if row_type.line_type.kind != LineKind.COMMITMENT or "CapacityBlock" in row_type.sku:
            return False
        arn = self.cells.text(row, "commitment")
        return "commitment" not in self.cells.at or (bool(arn) and "capacity-reservation" not in arn)

    def _unused_plan(self, row: Row) -> Decimal:
        """It has no net column, so it gets the discount that the plan's own fees have."""
        number = self.cells.number
        unused = (number(row, "plan_total_amount") or ZERO) - (number(row, "plan_used_amount") or ZERO)
        fee = number(row, "amount") or ZERO
        net_fee = number(row, "net_amount")
        net_fee = fee + (number(row, "discount_amount") or ZERO) if net_fee is None else net_fee
        if upfront := number(row, "net_plan_upfront_amount") and number(row, "plan_upfront_amount"):
            fee, net_fee = fee + upfront, net_fee + self._net(row, "plan_upfront_amount")
        return to_fine(unused * net_fee / fee) if fee and net_fee != fee else unused

    def _net(self, row: Row, name: str) -> Decimal:
        net = self.cells.number(row, f"net_{name}")
        return (self.cells.number(row, name) or ZERO) if net is None else net

    @cached_property
    def _has_net_costs(self) -> bool:
        """Then the rows of discounts only repeat what is taken off the others."""
        if (index := self.cells.at.get("net_amount")) is None:
            return False
        texts = (str(cells[index] or "") for cells in self.cells.rows_with("net_amount"))
        return any(text.strip().lower() not in NOTHING for text in texts)
