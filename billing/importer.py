"""Imports invoices. A file may hold several: one for each provider, account, month and currency."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, replace
from datetime import date
from decimal import Decimal
from typing import Any
from uuid import UUID

from billing.identity import wording
from billing.identity.differences import Differences, compare_lines
from billing.identity.overlaps import Overlaps
from billing.identity.verdicts import Judge, Verdict
from billing.models import Batch, Invoice, Source
from billing.parsers import previews
from billing.parsers.providers import UNNAMED, Providers
from billing.parsers.registry import PARSERS
from billing.parsers.rows import RowReader
from billing.parsers.sheet import SheetParser
from billing.parsers.staging import ITEM_COLUMNS, StagedInvoice, Staging
from billing.selectors.lines import exported_lines
from billing.services.invoices import invoice_store, keep_file, month_of
from billing.services.reconciliations import confirm_runs, is_closed, reconcile_stale
from core.imports.errors import Unreadable
from core.imports.formats import plain
from core.imports.importers import Importer
from core.imports.report import Outcome, Report, storable
from core.imports.sheets import Sheet
from core.imports.tables import Table
from core.imports.unpacking import UnpackedFile
from core.models import Installation, Role, User
from core.money import exact_text, exactly, total
from core.slots import instant
from fleet.models import GpuAlias, Provider, Quote

MOST_INVOICES = 500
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
        self.source = Source(
            name=self.name[-200:], user=self.by, imported_at=self.now, upload_key=self.upload_key
        )
        self.staging = Staging(self.source)
        self.invoices: list[StagedInvoice] = []
        self.records: list[dict[str, Any]] = []  # of the first rows, each with its invoice's `batch`
        self.overlaps = Overlaps(Installation.load().zone)
        self.compared: dict[object, Differences] = {}
        self.months: dict[object, date] = {}
        self.replaced: list[Invoice] = []
        self.provider_ids: set[int] = set()
        self.is_whole = False
        aliases = GpuAlias.objects.exclude(instance_gpus=None).values_list("alias", flat=True)
        products = Quote.objects.filter(commitment=None).order_by().values_list("product", flat=True)
        # A product called `large` or `8` must not make a GPU of every line with that word.
        self.instances = {
            plain(name)
            for name in (*aliases, *products.distinct())
            if re.search(r"[a-z]\d|\d[a-z]", name.lower()) and re.search(r"[._-]", name)
        }
        # An answer about the stored invoices changes nothing in how the file is read.
        options = asdict(replace(self.options, earlier="", basis=""))
        settings = (ITEM_COLUMNS, str(self.overlaps.zone), Installation.load().currency)
        self.context = json.dumps([options, settings, sorted(self.instances)], sort_keys=True)

    def resume(self) -> bool:
        kept = self.upload_key and previews.preview_resume(
            self.upload_key, self.context, by=self.by, now=self.now
        )
        if not kept:
            return False
        self.source, state = kept
        self.digest, self.records, self.is_whole = self.source.digest, state["records"], True
        self.options = replace(self.options, mapping=state["mapping"])
        self.report.restore(state["report"])
        providers, renamed = Providers(), dict(Provider.objects.values_list("pk", "name"))
        for values, provider_id in state["invoices"]:
            staged = StagedInvoice.from_json(values, PARSERS[values["format"]].format)
            name = staged.key.provider
            name = providers.named(name if name == UNNAMED else renamed.get(provider_id, name)).name
            staged.key = staged.key._replace(provider=name)
            self.invoices.append(staged)
        return True

    def convert(self, part: UnpackedFile) -> Sheet | None:
        return next(filter(None, (parser.convert(part) for parser in PARSERS.values())), None)

    def read(self, table: Table) -> None:
        parser = PARSERS[table.layout.format.name](table)
        parser.check_header()
        if not self.source.pk:
            self.source.digest = self.digest
            self.source.save()
        reader = RowReader(parser, self.staging, Providers(), self.instances)
        with exactly():
            reader.read()
        for staged, number, record in reader.records:
            self.records.append(storable({"row": number, "batch": staged.batch_id, **record}))
        if len(self.staging.invoices) > MOST_INVOICES:
            raise Unreadable(f"{self.name} holds more than the limit of {MOST_INVOICES} invoices. Split it.")

    def after_reading(self) -> None:
        self.invoices = [staged for staged in self.staging.invoices.values() if staged.num_lines]
        if self.report.errors:
            return
        self.staging.flush()
        self.source.sheets, providers = self.staging.sheets, Providers()
        state = {
            "context": self.context,
            "report": self.report.to_json(),
            "mapping": dict(self.options.mapping),
            "records": self.records,
            "invoices": [(each.to_json(), providers.named(each.key.provider).pk) for each in self.invoices],
        }
        previews.preview_keep(self.source, state)
        self.is_whole = True

    def before_applying(self) -> None:
        """Reading stored lines is the slow part, and needs no lock. `compare` finds them read."""
        verdicts = self._judge(Report(self.kind))
        self._differences(verdicts)
        for staged, verdict in verdicts.items():
            self._month(staged, verdict)
        if not any(verdict.is_asked for verdict in verdicts.values()):
            keep_file(self.path, self.digest, is_ours=self.upload_key is not None)

    def compare(self) -> None:
        report = self.report
        self.verdicts = self._judge(report)
        billed = defaultdict[str, Decimal](Decimal)
        for staged, verdict in self.verdicts.items():
            self._describe(staged, verdict)
            billed[staged.key.currency] = total([billed[staged.key.currency], staged.total])
        self._count(self._differences(self.verdicts))
        actions = {verdict.action for verdict in self.verdicts.values()}
        report.changes_nothing = actions == {"known"} and not report.errors
        report.summary |= {
            "billed": {currency: exact_text(amount) for currency, amount in billed.items()},
            "gpu_rows": sum(staged.gpu_lines for staged in self.invoices),
            "invoices": [
                {
                    "provider": self._provider_name(staged, verdict),
                    "account": staged.key.account,
                    "month": (month := self._month(staged, verdict)) and f"{month:%Y-%m}",
                    "currency": staged.key.currency,
                    "basis": verdict.basis,
                    "total": exact_text(staged.total),
                    "gpu_total": exact_text(staged.gpu_total),
                    "amortized_total": exact_text(staged.amortized),
                    "action": "ask" if verdict.is_asked else verdict.action,
                    "replaces": [invoice.pk for invoice in verdict.replaced],
                    "replaced_by": verdict.later and verdict.later.pk,
                }
                for staged, verdict in self.verdicts.items()
            ],
        }

    def apply(self) -> None:
        previews.preview_use(self.source)
        providers = Providers()
        entries = self.report.summary["invoices"]
        for entry, (staged, verdict) in zip(entries, self.verdicts.items(), strict=True):
            invoice, month = verdict.stored, self._month(staged, verdict)
            if not (invoice and verdict.action == "known"):
                assert month
                provider = providers.saved(entry["provider"])
                invoice = invoice_store(staged, provider, verdict, month, by=self.by, now=self.now)
            entry["id"] = invoice.pk
            shown = verdict.later or invoice
            self.report.links[shown.get_absolute_url()] = f"Open {shown}"
            self.replaced += verdict.replaced
            self.provider_ids |= {each.provider_id for each in (invoice, *verdict.replaced)}

    def finish(self) -> None:
        is_waiting = self.upload_key and self.is_whole and not self.report.applied
        if self.source.pk and not is_waiting:
            previews.discard_hidden(self.source)
        if self.report.applied:
            reconcile_stale(self.now, only=self.provider_ids)
            for old in self.replaced:  # Its provider may have no invoice left for these days.
                confirm_runs(old.provider_id, (instant(old.starts_at), instant(old.ends_at)))

    @classmethod
    def discard(cls, upload_key: UUID) -> None:
        previews.discard_previews([upload_key])

    @classmethod
    def export(cls, user: User) -> Iterator[dict[str, object]]:
        return exported_lines(SheetParser.format.name)

    def _judge(self, report: Report) -> dict[StagedInvoice, Verdict]:
        bases = {each: PARSERS[each.format.name].basis(each, self.options, report) for each in self.invoices}
        if not self.is_whole:  # What is missing from it would pass for a difference.
            return {staged: Verdict(basis) for staged, basis in bases.items()}
        return Judge(bases, self.options.earlier, self.overlaps).judge()

    def _month(self, staged: StagedInvoice, verdict: Verdict) -> date | None:
        if not self.is_whole:
            return staged.key.month
        if (key := (staged, verdict.stored, verdict.twin)) not in self.months:
            self.months[key] = month_of(staged, verdict)
        return self.months[key]

    def _provider_name(self, staged: StagedInvoice, verdict: Verdict) -> str:
        """A re-issue stays with its provider, unless it names another that is known, or was given one."""
        name, stored = staged.key.provider, verdict.stored
        if stored is None or name == stored.provider.name or stored.provider.name == UNNAMED:
            return name
        if name == UNNAMED or verdict.action == "known":
            return stored.provider.name
        is_given = plain(name) == plain(self.options.provider) and not stored.provider.sites.exists()
        return name if is_given or Provider.objects.filter(name=name).exists() else stored.provider.name

    def _differences(self, verdicts: dict[StagedInvoice, Verdict]) -> Differences | None:
        """All its invoices are compared at once, since a line may have moved from one to another."""
        replaced = {each.pk: each for verdict in verdicts.values() for each in verdict.replaced}
        if not replaced:
            return None
        dropped = (part for verdict in verdicts.values() for part in verdict.dropped_batches)
        old = {part.pk: replaced[part.invoice_id or 0].currency for part in dropped}
        fresh = [staged for staged, verdict in verdicts.items() if verdict.action != "known"]
        new = {staged.batch_id: staged.key.currency for staged in fresh}
        formats = {each.format for each in replaced.values()} | {staged.format.name for staged in fresh}
        if (key := (*old, None, *new)) not in self.compared:
            with exactly():
                self.compared[key] = compare_lines(old, new, is_one_format=len(formats) == 1)
        return self.compared[key]

    def _count(self, differences: Differences | None) -> None:
        report = self.report
        known = {staged.batch_id for staged, verdict in self.verdicts.items() if verdict.action == "known"}
        rows = sum(staged.num_lines for staged in self.invoices)
        new = sum(staged.num_lines for staged in self.invoices if staged.batch_id not in known)
        changed = 0
        if differences:
            new, changed = len(differences.added - differences.changed), len(differences.changed)
            report.differences = differences.listed()
            self._note_replacement(differences)
        report.counts.update(new=new, changed=changed, unchanged=rows - new - changed)
        report.records = []
        for position, record in enumerate(self.records):
            outcome: Outcome = "unchanged" if record["batch"] in known else "new"
            if differences and position not in differences.added:
                outcome = "unchanged"
            if differences and position in differences.changed:
                outcome = "changed"
            report.records.append({"outcome": outcome} | {k: v for k, v in record.items() if k != "batch"})
        if known and not differences and not new:
            report.differences = []

    def _note_replacement(self, differences: Differences) -> None:
        """The difference in money, and what a user must have seen before it is imported."""
        amounts = defaultdict[str, list[Decimal]](list)
        dropped: dict[int, Batch] = {}
        for staged, verdict in self.verdicts.items():
            if verdict.action != "known":
                amounts[staged.key.currency].append(staged.total)
            dropped |= {part.pk: part for part in verdict.dropped_batches}
            if verdict.replaced:
                parts = sorted(part.pk for part in verdict.dropped_batches)
                self.report.replaces.append(f"{parts} by {exact_text(staged.total)} {staged.key.currency}")
        for part in dropped.values():
            assert part.invoice
            amounts[part.invoice.currency].append(part.total.copy_negate())
        self.report.summary["removed"] = differences.removed
        self.report.summary["difference"] = {code: exact_text(total(each)) for code, each in amounts.items()}

    def _describe(self, staged: StagedInvoice, verdict: Verdict) -> None:
        report = self.report
        if verdict.is_asked:
            report.questions["earlier"] = None
            report.error(wording.question(staged, verdict))
            return
        if verdict.stored or verdict.doubts:
            report.offered["earlier"] = None
        note = wording.summary(staged, verdict, self._provider_name(staged, verdict))
        month = self._month(staged, verdict)
        if verdict.action != "known" and month and is_closed(month):
            note += " The month is closed, so the difference is charged back as a correction."
        if len(report.notes) < 100:
            report.notes = {note: None} | report.notes
