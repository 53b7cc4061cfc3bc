"""Imports invoices. A file may hold several: one for each provider, account, month and currency."""

import re
from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal

from billing.models import Invoice, Source
from billing.parsers.deduplicate import DuplicateCheck, check_duplicate
from billing.parsers.providers import Providers
from billing.parsers.registry import PARSERS
from billing.parsers.rows import RowReader
from billing.parsers.sheet import SheetParser
from billing.parsers.staging import StagedInvoice, Staging, discard_hidden
from billing.selectors.lines import exported_lines
from billing.services.invoices import invoice_store, keep_file
from billing.services.reconciliations import is_closed, reconcile_stale
from core.imports.errors import Unreadable
from core.imports.formats import plain
from core.imports.importers import Importer
from core.imports.report import Outcome
from core.imports.sheets import Sheet
from core.imports.tables import Table
from core.imports.unpacking import UnpackedFile
from core.models import Role, User
from core.money import exact_text, exactly, format_money
from core.text import count
from fleet.models import GpuAlias, Quote

MOST_INVOICES = 500
OUTCOMES: dict[str, Outcome] = {"known": "unchanged", "replace": "changed"}
EXAMPLE = {"provider": "Example Cloud", "number": "INVENTED-1", "currency": "EUR"}


class InvoiceImporter(Importer):
    kind, label, role = "invoice", "Invoices", Role.ADMIN
    about = "FOCUS, an export from AWS, Azure, GCP or RunPod, or any other sheet."
    formats = tuple(parser.format.table for parser in PARSERS.values())
    asks_for = ("provider", "currency")
    edits_records = False
    shown = ("kind", "description", "resource", "gpu", "quantity", "unit", "amount", "currency")
    examples = (
        EXAMPLE
        | {
            "start": "2000-01-03 10:00",
            "end": "2000-01-03 12:30",
            "description": "An invented example",
            "resource": "vm-1",
            "gpu": "H100",
            "gpus": 8,
            "pricing": "on demand",
            "quantity": "2.5",
            "unit": "hours",
            "amount": "60.00",
        },
        EXAMPLE | {"description": "VAT", "category": "tax", "amount": "11.40"},
    )

    def begin(self) -> None:
        source = Source(name=self.name[-200:], digest=self.digest, user=self.by, imported_at=self.now)
        self.source = source if self.will_apply else None
        self.staging = Staging(self.source)
        self.readers: list[RowReader] = []
        self.provider_ids: set[int] = set()
        aliases = GpuAlias.objects.exclude(instance_gpus=None).values_list("alias", flat=True)
        products = Quote.objects.filter(commitment=None).order_by().values_list("product", flat=True)
        # A product called `large` or `8` must not make a GPU of every line with that word.
        self.instances = {
            plain(name)
            for name in (*aliases, *products.distinct())
            if re.search(r"[a-z]\d|\d[a-z]", name.lower()) and re.search(r"[._-]", name)
        }

    def convert(self, part: UnpackedFile) -> Sheet | None:
        return next(filter(None, (parser.convert(part) for parser in PARSERS.values())), None)

    def read(self, table: Table) -> None:
        parser = PARSERS[table.layout.format.name](table)
        parser.check_header()
        if self.source and not self.source.pk:
            self.source.save()
            keep_file(self.path, self.digest)
        reader = RowReader(parser, self.staging, Providers(), self.instances)
        self.readers.append(reader)
        with exactly():
            reader.read()
        if len(self.staging.invoices) > MOST_INVOICES:
            raise Unreadable(f"{self.name} holds more than the limit of {MOST_INVOICES} invoices. Split it.")

    def before_applying(self) -> None:
        self.staging.flush()

    def compare(self) -> None:
        self.checked: dict[StagedInvoice, tuple[str, DuplicateCheck]] = {}
        report = self.report
        billed = defaultdict[str, Decimal](Decimal)
        invoices = [staged for staged in self.staging.invoices.values() if staged.num_lines]
        for staged in invoices:
            basis = PARSERS[staged.format.name].basis(staged, self.options, report)
            duplicate = check_duplicate(staged, basis, self.options.earlier)
            self.checked[staged] = (basis, duplicate)
            self._describe(staged, duplicate)
            report.counts[OUTCOMES.get(duplicate.action, "new")] += staged.num_lines
            with exactly():
                billed[staged.key.currency] += staged.total
        report.records = [
            {"row": number, "outcome": OUTCOMES.get(self.checked[staged][1].action, "new"), **record}
            for reader in self.readers
            for staged, number, record in reader.records
        ]
        report.summary |= {
            "billed": {currency: exact_text(amount) for currency, amount in billed.items()},
            "gpu_rows": sum(staged.gpu_lines for staged in invoices),
            "invoices": [
                {
                    "provider": staged.key.provider,
                    "account": staged.key.account,
                    "month": staged.key.month and f"{staged.key.month:%Y-%m}",
                    "currency": staged.key.currency,
                    "basis": basis,
                    "total": exact_text(staged.total),
                    "gpu_total": exact_text(staged.gpu_total),
                    "amortized_total": exact_text(staged.amortized),
                    "action": duplicate.action,
                }
                for staged, (basis, duplicate) in self.checked.items()
            ],
        }

    def apply(self) -> None:
        assert self.source
        self.source.sheets = self.staging.sheets
        self.source.save()
        providers = Providers()
        entries = self.report.summary["invoices"]
        for entry, (staged, (basis, duplicate)) in zip(entries, self.checked.items(), strict=True):
            provider = providers.saved(staged.key.provider)
            invoice = invoice_store(staged, provider, basis, duplicate, by=self.by, now=self.now)
            entry["id"] = invoice.pk
            self.report.links[invoice.get_absolute_url()] = f"Open {invoice}"
            self.provider_ids.add(invoice.provider_id)

    def finish(self) -> None:
        if self.source and self.source.pk:
            discard_hidden(self.source)
        if self.report.applied:
            reconcile_stale(self.now, only=self.provider_ids)

    @classmethod
    def export(cls, user: User) -> Iterator[dict[str, object]]:
        return exported_lines(SheetParser.format.name)

    def _describe(self, staged: StagedInvoice, duplicate: DuplicateCheck) -> None:
        key = staged.key
        month = f"{key.month:%B %Y}" if key.month else ""
        name = ", ".join(filter(None, [key.provider, key.account, key.number, month]))
        size = _size(staged, key.currency)
        stored = duplicate.stored
        stored_size = _size(stored, stored.currency) if stored else ""
        if duplicate.action == "ask":
            self.report.questions["earlier"] = None
            self.report.error(
                f"{name} is stored already, with {stored_size}. "
                f"Say whether this file ({size}) replaces it or is a further part."
            )
            return
        if stored:
            self.report.offered["earlier"] = None
        consequence = _consequence(staged, duplicate, stored_size)
        if duplicate.action != "known" and key.month and is_closed(key.month):
            consequence += " The month is closed, so the difference is charged back as a correction."
        if len(self.report.notes) < 100:
            self.report.notes = {f"{name}: {size}.{consequence}": None} | self.report.notes


def _size(invoice: StagedInvoice | Invoice, currency: str) -> str:
    return f"{count(invoice.num_lines, 'line')}, {format_money(invoice.total, currency, 2)}"


def _consequence(staged: StagedInvoice, duplicate: DuplicateCheck, stored_size: str) -> str:
    if duplicate.action == "known":
        if duplicate.stored and duplicate.stored.is_current:
            return " It is stored already."
        return " It is a version that a later one has replaced."
    if duplicate.action == "replace":
        kept = f" Its other parts stay in it: {len(duplicate.kept)}." if duplicate.kept else ""
        return f" It replaces the stored version ({stored_size}), which stays on record.{kept}"
    if duplicate.action == "add":
        repeats = " It repeats some of its lines." if staged.shared_hashes else ""
        return f" It is added to the stored invoice ({stored_size}) as a further part.{repeats}"
    return ""
