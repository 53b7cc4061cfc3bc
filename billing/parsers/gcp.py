"""Google Cloud's billing export to BigQuery."""

import re
from collections.abc import Iterator
from decimal import Decimal
from itertools import chain
from typing import Any
from zoneinfo import ZoneInfo

from billing.parsers.base import InvoiceParser, ParsedLine, Quantity, RowType, reclassified
from billing.parsers.cells import parse_nested
from billing.parsers.formats import InvoiceFormat, columns
from billing.states import LineKind
from core.imports.documents import is_json, read_json
from core.imports.errors import BadValue
from core.imports.numbers import parse_amount
from core.imports.sheets import Sheet
from core.imports.tables import Row
from core.imports.unpacking import UnpackedFile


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
            resource="resource.name",
            location="location.region",
            zone="location.zone",
            quantity="usage.amount_in_pricing_units",
            unit="usage.pricing_unit",
            tags="labels",
        ),
        provider="GCP",
        month_zone=ZoneInfo("America/Los_Angeles"),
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
            kind = LineKind.COMMITMENT if "commit" in name.lower() else LineKind.CREDIT
            line_type = reclassified(row_type.line_type, kind, f"Credit: {name}"[:200])
            lines.append((line_type, None, credit, credit))
        return lines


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
