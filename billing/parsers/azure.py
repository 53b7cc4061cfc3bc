"""Azure's cost exports, of actual and of amortized cost."""

import re
from collections.abc import Mapping
from decimal import Decimal

from billing.parsers.base import InvoiceParser, RowType
from billing.parsers.formats import InvoiceFormat, columns
from billing.parsers.staging import StagedInvoice
from billing.states import COMMITTED, Basis, LineKind
from core.imports.formats import plain
from core.imports.report import Report
from core.imports.tables import Options, Row

BASIS_OF_COMMITTED = {"usage": Basis.AMORTIZED, "purchase": Basis.BILLED}
PRICE_BLOCK = re.compile(r"(?!1\b)\d+[KMB]?\b[ /]*")


class AzureParser(InvoiceParser):
    format = InvoiceFormat(
        *columns(
            "Azure cost export",
            amount="!CostInBillingCurrency Cost PreTaxCost ExtendedCost",
            start="!Date UsageDateTime UsageDate",
            service="!MeterCategory",
            category="ChargeType",
            currency="BillingCurrency BillingCurrencyCode Currency",
            period_start="BillingPeriodStartDate",
            period_end="BillingPeriodEndDate",
            number="InvoiceId",
            payer="BillingProfileId BillingAccountId",
            account="SubscriptionId SubscriptionGuid",
            account_name="SubscriptionName",
            family="ServiceFamily",
            sku="MeterId",
            description="Product ProductName",
            meter="MeterName",
            publisher="PublisherType",
            details="AdditionalInfo",
            resource="ResourceId InstanceId",
            location="ResourceLocation ResourceLocationNormalized Location",
            quantity="Quantity UsageQuantity ConsumedQuantity",
            unit="UnitOfMeasure",
            pricing="PricingModel",
            tags="Tags",
        ),
        provider="Azure",
        date_order="month",
    )
    more_words = ("publisher",)

    def unit(self, row: Row) -> str:
        """`10 Hours` is the block that has a price. The quantity counts single hours all the same."""
        unit = super().unit(row)
        block = PRICE_BLOCK.match(unit)
        return (unit[block.end() :] or "Units") if block else unit

    def words(self, row: Row, stated: Mapping[str, str]) -> Mapping[str, str]:
        words = {"description": stated["description"] or stated["meter"]}
        # Software has the size and the hours of the machine that it runs on.
        is_software = plain(stated["publisher"]) == "marketplace" or "licenses" in plain(stated["service"])
        if is_software and plain(stated["category"]) in ("", "usage"):
            words["category"] = LineKind.OTHER
        return words

    def basis_shown_by(self, row_type: RowType, amount: Decimal) -> str:
        """Both exports have one header, and differ only in the rows of reservations and savings plans."""
        if row_type.category.startswith("unused"):
            return Basis.AMORTIZED
        if amount and row_type.line_type.purchase == COMMITTED:
            return BASIS_OF_COMMITTED.get(row_type.category, "")
        return ""

    @classmethod
    def basis(cls, staged: StagedInvoice, options: Options, report: Report) -> str:
        given = options.basis
        shown = staged.bases
        if len(shown) > 1 and not given:
            report.questions["basis"] = None
            report.error("The export has rows of both actual and amortized cost. Say which it is.")
        elif given and shown and given not in shown:
            report.questions["basis"] = None
            report.error(
                f"Its rows for reservations show that this export does not hold {Basis(given).label.lower()}."
            )
        elif not shown:  # Then the uploader may know better.
            report.offered["basis"] = None
        basis = str(given or min(shown, default=Basis.BILLED))
        report.note(
            "This export holds amortized cost, which Azure does not invoice. It stays out of chargeback."
            if basis == Basis.AMORTIZED
            else "This export is taken as actual cost. Azure leaves the tax out of it."
        )
        return basis
