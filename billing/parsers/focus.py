"""The FinOps Open Cost and Usage Specification (FOCUS)."""

from collections.abc import Mapping
from typing import Any

from billing.parsers.base import InvoiceParser
from billing.parsers.formats import InvoiceFormat, columns
from core.imports.tables import Row, Table

UNALLOCATED = "(unallocated)"


class FocusParser(InvoiceParser):
    format = InvoiceFormat(
        *columns(
            "FOCUS",
            amount="!BilledCost",
            start="!ChargePeriodStart",
            category="!ChargeCategory",
            end="ChargePeriodEnd",
            amortized="EffectiveCost",
            currency="BillingCurrency",
            period_start="BillingPeriodStart",
            number="InvoiceId",
            provider="ServiceProviderName ProviderName Provider",
            host="HostProviderName",
            issuer="InvoiceIssuerName InvoiceIssuer",
            payer="BillingAccountId",
            account="SubAccountId",
            account_name="SubAccountName",
            service="ServiceName",
            family="ServiceCategory",
            sku="SkuId",
            description="ChargeDescription",
            meter="SkuMeter x_UsageType",
            details="SkuPriceDetails",
            azure_details="x_SkuDetails",
            resource="ResourceId",
            part="AllocatedResourceId",
            split_method="AllocatedMethodId",
            location="RegionId Region",
            zone="AvailabilityZone",
            quantity="PricingQuantity ConsumedQuantity UsageQuantity",
            unit="PricingUnit ConsumedUnit UsageUnit",
            pricing="PricingCategory",
            correction="ChargeClass",
            commitment="CommitmentDiscountType CommitmentDiscountId",
            commitment_status="CommitmentDiscountStatus",
            reservation_status="CapacityReservationStatus",
            corrected_line="oci_BackReferenceNumber x_oci_BackReferenceNumber",
            tags="Tags",
        ),
        has_amortized_cost=True,
    )
    more_words = ("azure_details", "split_method", "corrected_line")

    def __init__(self, table: Table) -> None:
        super().__init__(table)
        if "corrected_line" in self.cells.at:  # Oracle bills by the month of use, whatever period it states.
            self.cells.at.pop("period_start", None)

    def words(self, row: Row, stated: Mapping[str, str]) -> Mapping[str, str]:
        words = {}
        if stated["split_method"] and not stated["part"]:
            words["part"] = UNALLOCATED
        if stated["corrected_line"]:  # Oracle's dialect has no ChargeClass.
            words["correction"] = "correction"
        return words

    def details(self, row: Row) -> dict[str, Any]:
        return self.cells.details(row, "azure_details") | super().details(row)
