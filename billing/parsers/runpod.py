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

# The kind and description of each amount in a reply of version 2. The rest of its total is other charges.
AMOUNTS = {
    "gpu_amount": (LineKind.GPU, "GPU time"),
    "serverless_gpu_amount": (LineKind.GPU, "Serverless GPU time"),
    "cluster_gpu_amount": (LineKind.GPU, "Cluster GPU time"),
    "disk_amount": (LineKind.STORAGE, "Storage"),
    "serverless_disk_amount": (LineKind.STORAGE, "Serverless storage"),
    "cluster_disk_amount": (LineKind.STORAGE, "Cluster storage"),
    "volume_amount": (LineKind.STORAGE, "Network volumes"),
    "fast_volume_amount": (LineKind.STORAGE, "High-performance network volumes"),
    "network_amount": (LineKind.TRANSFER, "Cluster networking"),
}
REST = (LineKind.OTHER, "Other charges")


class RunPodV1Parser(InvoiceParser):
    format = InvoiceFormat(
        *columns(
            "RunPod billing reply",
            amount="!amount",
            start="!time",
            quantity="!timeBilledMs",
            resource="podId endpointId",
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
            serverless_gpu_amount="serverlessGpuAmount",
            cluster_gpu_amount="clusterGpuAmount",
            disk_amount="diskAmount podDiskAmount",
            serverless_disk_amount="serverlessDiskAmount",
            cluster_disk_amount="clusterDiskAmount",
            volume_amount="storageStandardAmount",
            fast_volume_amount="storageHighPerformanceAmount",
            network_amount="networkingAmount clusterNetworkingAmount",
            resource="podId clusterId serverlessId",
        ),
        provider="RunPod",
        defaults={"currency": "USD", "service": "Pods", "category": "gpu"},
        is_gpu_cloud=True,
        is_pod=True,
    )

    def lines(self, row: Row, row_type: RowType, quantity: Quantity, amount: Decimal) -> list[ParsedLine]:
        parts = {what: cost for name, what in AMOUNTS.items() if (cost := self.cells.number(row, name))}
        rest = amount - sum(parts.values(), ZERO)
        # Its amounts are binary fractions, which need not add up exactly.
        what = REST if abs(rest) >= Decimal("1e-9") else next(iter(parts), AMOUNTS["disk_amount"])
        parts[what] = parts.get(what, ZERO) + rest
        return [(reclassified(row_type.line_type, *what), None, cost, cost) for what, cost in parts.items()]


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
