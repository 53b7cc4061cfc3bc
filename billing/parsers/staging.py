"""Groups a file's lines by invoice and item, and stores them hidden until the import is applied."""

import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

from billing.lines import pack_line, pack_rows
from billing.models import Batch, Item, RawBlock, Source
from billing.parsers.classify import LineType
from billing.parsers.formats import InvoiceFormat
from billing.states import LineKind
from core.bulk import insert_rows
from core.imports.formats import plain
from core.money import ZERO
from core.slots import FOREVER, Instant

PRIME = 2**64 - 59
MOST_LINES_HELD, MOST_ITEMS_HELD, MOST_BLOCKS_HELD = 200_000, 30_000, 100
ITEM_COLUMNS = ("batch_id", *LineType.__annotations__, "resource", "tags", "amount", "num_lines", "lines")


def number_words(number: str) -> list[str]:
    return re.findall(r"[^\W_]+", number.lower())


def fingerprint(*sums: int) -> str:
    return f"{sum(sums) % 2**64:x}"


class InvoiceKey(NamedTuple):
    """What tells a file's invoices apart. Our own sheet has a `number` or a `month`, the others a month."""

    provider: str
    account: str
    month: date | None
    number: str
    currency: str

    @property
    def series(self) -> str:
        account = plain(self.account).lstrip("0")  # A spreadsheet drops its leading zeros.
        words = (plain(self.provider), account, self.month, number_words(self.number), self.currency)
        return hashlib.sha256(repr(words).encode()).hexdigest()


@dataclass(eq=False)
class StagedInvoice:
    """A file's lines for one invoice."""

    key: InvoiceKey
    format: InvoiceFormat
    batch_id: int
    total: Decimal = ZERO
    amortized: Decimal = ZERO
    gpu_total: Decimal = ZERO
    num_lines: int = 0
    gpu_lines: int = 0
    first_at: Instant = FOREVER
    last_at: Instant = 0
    numbers: set[str] = field(default_factory=set)
    bases: set[str] = field(default_factory=set)  # what its lines prove it to be
    fingerprint: int = 0
    stated_month: date | None = None  # of a numbered invoice's billing period
    issued_month: date | None = None  # of its date

    def as_batch(self) -> Batch:
        return Batch(
            pk=self.batch_id,
            fingerprint=fingerprint(self.fingerprint),
            first_at=self.first_at,
            last_at=self.last_at,
            total=self.total,
            amortized_total=self.amortized,
            num_lines=self.num_lines,
        )

    def to_json(self) -> dict[str, Any]:
        values = {name: _to_json(value) for name, value in vars(self).items()}
        return values | {"key": list(map(_to_json, self.key)), "format": self.format.name}

    @classmethod
    def from_json(cls, values: dict[str, Any], invoice_format: InvoiceFormat) -> "StagedInvoice":
        key = InvoiceKey._make(map(_from_json, values["key"]))
        fields = {name: _from_json(each) for name, each in values.items()}
        fields.update(key=key, format=invoice_format)
        return cls(**fields)


JSON_TYPES: dict[str, Callable[[Any], Any]] = {"Decimal": Decimal, "date": date.fromisoformat, "set": set}


def _to_json(value: Any) -> Any:
    if (name := type(value).__name__) in JSON_TYPES:
        return {name: sorted(value) if isinstance(value, set) else str(value)}
    return value


def _from_json(value: Any) -> Any:
    if isinstance(value, dict):
        ((name, written),) = value.items()
        return JSON_TYPES[name](written)
    return value


class StagedItem:
    """The lines of one item. `digest` changes with any of its texts, and is part of stored fingerprints."""

    __slots__ = ("amount", "digest", "is_gpu", "line_type", "lines", "resource", "staged", "tags")

    def __init__(self, staged: StagedInvoice, line: LineType, sku: str, resource: str, tags: str) -> None:
        self.staged = staged
        self.line_type = line
        self.resource = resource
        self.tags = tags
        self.amount = ZERO
        self.is_gpu = line.kind == LineKind.GPU
        self.lines: list[str] = []
        identity = f"{line.account.lstrip('0')}|{sku or line.gpu or line.kind}|{resource}|"
        identity += "" if sku or resource else line.description
        texts = (line.kind, line.description, line.purchase, line.location, line.gpu, line.gpus, line.unit)
        everything = identity + "|".join(map(str, (*texts, tags))) + line.part
        self.digest = int.from_bytes(hashlib.blake2b(everything.encode(), digest_size=8).digest())


class Staging:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.invoices: dict[str, StagedInvoice] = {}
        self.items: dict[Any, StagedItem] = {}
        self.sheets: list[dict[str, Any]] = []
        self.rows: list[tuple[int, int, Sequence[Any]]] = []
        self.blocks: list[RawBlock] = []
        self.position = -1
        self.lines_held = 0

    def invoice(self, key: InvoiceKey, invoice_format: InvoiceFormat) -> StagedInvoice:
        if (series := key.series) not in self.invoices:
            batch = Batch.objects.create(source=self.source)
            self.invoices[series] = StagedInvoice(key, invoice_format, batch.pk)
        return self.invoices[series]

    def add_row(self, number: int, cells: Sequence[Any]) -> None:
        if self.lines_held >= MOST_LINES_HELD or len(self.items) >= MOST_ITEMS_HELD:
            self._write_items()
        self.position += 1
        self.rows.append((len(self.sheets) - 1, number, cells))
        if len(self.rows) == RawBlock.ROWS:
            self._pack_rows()

    def add_line(
        self,
        item: StagedItem,
        start: Instant,
        end: Instant,
        quantity: Decimal | None,
        amount: Decimal,
        amortized: Decimal,
    ) -> None:
        """Add a line of the row that was added last."""
        staged = item.staged
        staged.total += amount
        staged.amortized += amortized
        if item.is_gpu:
            staged.gpu_total += amount
            staged.gpu_lines += 1
        if start < staged.first_at:
            staged.first_at = start
        if end > staged.last_at:
            staged.last_at = end
        # Python's hash of a number is the same for equal values, in every process.
        mixed = ((item.digest * 31 + start) * 1_000_003 + end) * 998_244_353
        mixed += hash(amount) * 7 + _rounded_hash(quantity)
        staged.fingerprint += mixed * mixed % PRIME
        item.amount += amount
        item.lines.append(pack_line(self.position, start, end, quantity, amount, amortized))
        self.lines_held += 1

    def flush(self) -> None:
        self._write_items()
        self._pack_rows()
        self._write_blocks()

    def _pack_rows(self) -> None:
        if self.rows:
            number = self.position // RawBlock.ROWS
            self.blocks.append(RawBlock(source=self.source, number=number, packed=pack_rows(self.rows)))
            self.rows = []
        if len(self.blocks) >= MOST_BLOCKS_HELD:
            self._write_blocks()

    def _write_blocks(self) -> None:
        RawBlock.objects.bulk_create(self.blocks)
        self.blocks = []

    def _write_items(self) -> None:
        rows = (
            (
                item.staged.batch_id,
                *vars(item.line_type).values(),
                item.resource,
                item.tags,
                f"{item.amount:f}",
                len(item.lines),
                "\n".join(item.lines),
            )
            for item in self.items.values()
            if item.lines
        )
        insert_rows(Item, ITEM_COLUMNS, rows)
        self.items.clear()
        self.lines_held = 0


@lru_cache(maxsize=10_000)
def _rounded_hash(quantity: Decimal | None) -> int:
    """A hash of the first 12 digits, since a spreadsheet may drop the others."""
    return hash(float(f"{float(quantity or 0):.12g}"))
