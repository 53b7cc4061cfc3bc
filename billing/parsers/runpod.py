"""Replies of RunPod's billing API."""

import re
from datetime import UTC
from decimal import Decimal
from functools import cached_property

from dateutil.relativedelta import relativedelta

from billing.parsers.base import InvoiceParser, ParsedLine, Quantity, RowType, reclassified
from billing.parsers.cells import day_or_none
from billing.parsers.classify import LineType
from billing.parsers.formats import InvoiceFormat, columns
from billing.states import LineKind
from core.imports.tables import Row
from core.money import ZERO
from core.slots import DAY, Instant, instant, to_datetime


class RunPodV1Parser(InvoiceParser):
    format = InvoiceFormat(
        *columns(
            "RunPod billing reply",
            amount="!amount",
            start="!time",
            quantity="!timeBilledMs",
            resource="podId",
            gpu="gpuTypeId gpuId",
        ),
        provider="RunPod",
        defaults={"currency": "USD", "unit": "ms", "service": "Pods", "category": "gpu"},
        is_gpu_cloud=True,
        is_pod=True,
    )

    def end(self, start: Instant, stated: Instant | None, quantity: Quantity, line_type: LineType) -> Instant:
        return instant(to_datetime(start) + self._bucket_length)

    def lines(self, row: Row, row_type: RowType, quantity: Quantity, amount: Decimal) -> list[ParsedLine]:
        if not quantity:
            disk = reclassified(row_type.line_type, LineKind.STORAGE, "Disk of a stopped pod")
            return [(disk, quantity, amount, amount)]
        return super().lines(row, row_type, quantity, amount)

    @cached_property
    def _bucket_length(self) -> relativedelta:
        """The reply does not state how long its buckets are, so their starts must show it."""
        at = self.cells.at
        rows = list(self.cells.rows_with("start", "quantity"))
        times = {str(cells[at["start"]]) for cells in rows}
        if any(re.search(r"[ T](?!00)\d\d?:00", text) for text in times):
            return relativedelta(hours=1)
        days = {day for text in times if (day := day_or_none(text, UTC))}
        quantities = (str(cells[at["quantity"]]) for cells in rows)
        longest = max(map(int, filter(str.isdecimal, quantities)), default=0)
        if days and all(day.day == 1 for day in days):
            return relativedelta(months=1)
        is_longer_than_a_day = len(days) > 2 or ("resource" in at and longest > 1001 * DAY)
        is_weekly = is_longer_than_a_day and len({day.weekday() for day in days}) == 1
        return relativedelta(days=7 if is_weekly else 1)


class RunPodV2Parser(InvoiceParser):
    format = InvoiceFormat(
        *columns(
            "RunPod billing reply, version 2",
            amount="!totalAmount",
            start="!startTime",
            end="!endTime",
            gpu_amount="!gpuAmount podGpuAmount",
            disk_amount="diskAmount podDiskAmount",
            resource="podId clusterId serverlessId",
        ),
        provider="RunPod",
        defaults={"currency": "USD", "service": "Pods", "category": "gpu"},
        is_gpu_cloud=True,
        is_pod=True,
    )

    def lines(self, row: Row, row_type: RowType, quantity: Quantity, amount: Decimal) -> list[ParsedLine]:
        gpu, disk = (self.cells.number(row, name) or ZERO for name in ("gpu_amount", "disk_amount"))
        parts = {LineKind.GPU: gpu, LineKind.STORAGE: disk, LineKind.OTHER: amount - gpu - disk}
        if abs(parts[LineKind.OTHER]) < Decimal("1e-9"):  # Its amounts are binary fractions.
            parts[LineKind.GPU if gpu else LineKind.STORAGE] += parts.pop(LineKind.OTHER)
        kinds = [kind for kind in parts if parts[kind]] or [LineKind.STORAGE]
        return [
            (reclassified(row_type.line_type, kind, kind.label), None, parts[kind], parts[kind])
            for kind in kinds
        ]


class RunPodVolumeParser(InvoiceParser):
    format = InvoiceFormat(
        *columns(
            "RunPod network volume bill",
            amount="!totalAmount",
            start="!startTime",
            end="!endTime",
            resource="!networkVolumeId",
        ),
        provider="RunPod",
        defaults={
            "currency": "USD",
            "payer": "Network volumes",
            "service": "Network volumes",
            "description": "Network volume",
            "category": "storage",
        },
        is_gpu_cloud=True,
    )
