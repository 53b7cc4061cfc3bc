"""Google Cloud's billing export to BigQuery, and the cost table of its console."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from datetime import timedelta
from decimal import Decimal
from itertools import chain, takewhile
from typing import Any
from zoneinfo import ZoneInfo

from billing.parsers.base import InvoiceParser, ParsedLine, Quantity, RowType, reclassified
from billing.parsers.cells import day_or_none, parse_nested
from billing.parsers.classify import LineType
from billing.parsers.formats import InvoiceFormat, columns
from billing.states import LineKind
from core.imports.documents import is_json, read_json
from core.imports.errors import BadValue
from core.imports.formats import header_of, plain
from core.imports.numbers import parse_amount
from core.imports.sheets import Sheet
from core.imports.tables import Row, Table
from core.imports.unpacking import UnpackedFile
from core.slots import Instant, day_of, midnight

PACIFIC = ZoneInfo("America/Los_Angeles")
# The lines above a cost table's header.
HEADING = {"invoicenumber": "number", "billingaccountid": "payer", "currency": "currency"}


class GcpParser(InvoiceParser):
    format = InvoiceFormat(
        *columns(
            "GCP billing export",
            amount="!cost",
            credits="!credits",
            start="!usage_start_time",
            description="!sku.description",
            end="usage_end_time",
            category="cost_type",
            currency="currency",
            month="invoice.month",
            payer="billing_account_id",
            account="project.id",
            account_name="project.name",
            service="service.description",
            sku="sku.id",
            resource="resource.name resource.global_name",
            location="location.region",
            zone="location.zone",
            quantity="usage.amount_in_pricing_units",
            unit="usage.pricing_unit",
            tags="labels",
        ),
        provider="GCP",
        month_zone=PACIFIC,
    )

    @classmethod
    def convert(cls, part: UnpackedFile) -> Sheet | None:
        """BigQuery writes the export as JSON with objects inside objects."""
        if not (is_json(part) and re.search(r'"sku"\s*:\s*\{', part.head)):
            return None
        records = chain.from_iterable(each if isinstance(each, list) else [each] for each in read_json(part))
        return Sheet.of_records(part.name, [{"credits": []} | dict(_flat(record)) for record in records])

    def lines(self, row: Row, row_type: RowType, quantity: Quantity, amount: Decimal) -> list[ParsedLine]:
        lines = super().lines(row, row_type, quantity, amount)
        for name, credit in row.read(self.format.keys["credits"], _credits) or ():
            line_type = reclassified(row_type.line_type, _kind_of_credit(name), f"Credit: {name}"[:200])
            lines.append((line_type, None, credit, credit))
        return lines


class GcpCostTableParser(InvoiceParser):
    """One invoice. Credits are rows of their own, and a row covers whole days."""

    format = InvoiceFormat(
        *columns(
            "GCP cost table",
            amount="!UnroundedCost Cost",
            description="!SKUDescription",
            category="!CostType",
            credit="!CreditType",
            start="!UsageStartDate",
            end="UsageEndDate",
            payer="BillingAccountID",
            account="ProjectID",
            account_name="ProjectName",
            service="ServiceDescription",
            sku="SKUID",
            quantity="UsageAmount",
            unit="UsageUnit",
        ),
        provider="GCP",
        zone=PACIFIC,
        month_zone=PACIFIC,
    )
    more_words = ("credit",)

    def __init__(self, table: Table) -> None:
        super().__init__(table)
        above = takewhile(lambda row: row[0] < table.layout.header_number, table.sheet.rows())
        heading = {plain(pair[0]): pair[1] for _, cells in above if len(pair := header_of(cells)) > 1}
        self.cells.defaults |= {name: heading[label] for label, name in HEADING.items() if label in heading}
        self.cells.defaults["month"] = self._month(heading.get("invoicedate", ""))
        if "payer" not in self.cells.defaults and "payer" in self.cells.at:  # The rows of tax have none.
            payers = (cells[self.cells.at["payer"]] for cells in self.cells.rows_with("payer"))
            self.cells.defaults["payer"] = str(next(filter(None, payers), "")).strip()

    def words(self, row: Row, stated: Mapping[str, str]) -> Mapping[str, str]:
        if not (name := stated["credit"]):
            return {}
        return {"category": _kind_of_credit(name), "description": f"Credit: {name}"}

    def is_total(self, row: Row, row_type: RowType, quantity: Quantity, amount: Decimal) -> bool:
        if is_total := row_type.category.endswith("total"):
            row.skip("It is a total.")
            self.table.report.rows -= 1
        return is_total

    def end(self, start: Instant, stated: Instant | None, quantity: Quantity, line_type: LineType) -> Instant:
        """The stated day is the last one."""
        return midnight(day_of(stated or start, PACIFIC), PACIFIC, 1)

    def _month(self, invoice_date: str) -> str:
        """An invoice is dated at the end of its month or just after. Else most rows end in that month."""
        if day := day_or_none(invoice_date, PACIFIC):
            return f"{day - timedelta(days=5):%Y%m}"
        name = "end" if "end" in self.cells.at else "start"
        days = (day_or_none(cells[self.cells.at[name]], PACIFIC) for cells in self.cells.rows_with(name))
        months = Counter(f"{day:%Y%m}" for day in days if day)
        return max(months, key=lambda month: (months[month], month), default="")


def _kind_of_credit(name: str) -> LineKind:
    is_commitment = re.search("commit|fee.utilization", name, re.IGNORECASE)
    return LineKind.COMMITMENT if is_commitment else LineKind.CREDIT


def _credits(cell: Any) -> list[tuple[str, Decimal]]:
    """Each credit's type and amount."""
    entries = parse_nested(cell)
    try:
        return [
            (str(each.get("type") or each.get("name") or ""), parse_amount(str(each["amount"]), ".").value)
            for each in ([entries] if isinstance(entries, dict) and entries else entries)
        ]
    except (AttributeError, TypeError, KeyError):
        raise BadValue("each credit needs its amount") from None


def _flat(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _flat(each, f"{name}.{key}" if name else key)
    else:
        yield name, value
