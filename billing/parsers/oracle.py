"""Oracle Cloud's cost report. Its FOCUS report is read by the parser for FOCUS."""

import re
from collections.abc import Mapping

from billing.parsers.base import InvoiceParser
from billing.parsers.formats import InvoiceFormat, columns
from core.imports.tables import YES, Row


class OracleParser(InvoiceParser):
    """The cost and the quantity include their overage, so the columns for that are not added."""

    format = InvoiceFormat(
        *columns(
            "Oracle cost report",
            amount="!cost/myCost",
            start="!lineItem/intervalUsageStart",
            end="lineItem/intervalUsageEnd",
            currency="cost/currencyCode",
            payer="lineItem/tenantId",
            account="product/compartmentId",
            account_name="product/compartmentName",
            service="product/service",
            sku="cost/productSku",
            description="product/Description",
            meter="product/resource",
            resource="product/resourceId",
            location="product/region",
            quantity="usage/billedQuantity",
            unit="cost/skuUnitDescription",
            billing_unit="cost/billingUnitReadable",
            correction="lineItem/isCorrection",
        ),
        provider="Oracle",
    )
    more_words = ("billing_unit",)

    def unit(self, row: Row) -> str:
        """Such as `GPU Per Hour`, or else `ONE GPU HOURS`."""
        return super().unit(row) or re.sub(r"^ONE\b| NONE$", "", self.cells.text(row, "billing_unit")).strip()

    def words(self, row: Row, stated: Mapping[str, str]) -> Mapping[str, str]:
        """A correction is a further row for a time that has been billed, and adds no hours."""
        return {"correction": "correction" if stated["correction"].lower() in YES else ""}
