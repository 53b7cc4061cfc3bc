"""Imports quotes. A new price becomes a new quote, so that quotes which runs have used never change."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import chain
from typing import Any, get_args

from django.core.exceptions import ValidationError
from django.db.models import QuerySet
from django.utils import timezone

from core.imports.importers import Importer
from core.imports.report import Outcome
from core.imports.sheets import Sheet
from core.imports.tables import Row, Table
from core.imports.unpacking import UnpackedFile
from core.models import Installation, Role, User
from core.services import audit
from core.slots import instant, round_up, to_datetime
from core.text import count, listing
from fleet.currencies import Converter
from fleet.importers import spot_history
from fleet.importers.cards import card_in
from fleet.importers.names import GpuNames, SiteNames
from fleet.importers.quote_formats import OUR_SHEET, PART_OF_A_GPU, READERS, RUNPOD, SKYPILOT, SURVEY, Quoted
from fleet.models import FleetDefaults, Quote, Site
from fleet.models.quotes import RATES_PER_GB
from fleet.services.quotes import complete_quote, sync_rented_pools

COMPARED = ["price_per_gpu_hour", "currency", "max_gpus", "min_billed_seconds", "billing_step_seconds"]
COMPARED += ["surcharge_percent", *RATES_PER_GB, "valid_until"]
EXAMPLE = {
    "provider": "Example Cloud",
    "location": "example-1",
    "gpu_type": "H100",
    "instance_gpus": 8,
    "currency": "EUR",
    "unit": "hour",
    "source": "An invented example",
}
NIGHTS = "Mon-Fri 22:00-06:00; Sat-Sun"


class QuoteImporter(Importer):
    kind, label, role = "quotes", "Quotes", Role.ADMIN
    about = (
        "Our own sheet, a SkyPilot catalog, RunPod's GPU list, the "
        "gpurentalprices survey, or AWS spot price history."
    )
    formats = (OUR_SHEET, SKYPILOT, RUNPOD, SURVEY, spot_history.AWS_SPOT)
    asks_for = ("provider", "currency", "allow")
    shown = (
        *("provider", "location", "gpu_type", "instance_gpus", "purchase"),
        *("price_per_gpu_hour", "currency", "product", "weekly", "valid_until"),
    )
    examples = (
        EXAMPLE | {"purchase": "on demand", "rate": "24.00", "per": "instance"},
        EXAMPLE | {"purchase": "spot", "rate": "0.95", "per": "gpu", "weekly": NIGHTS, "max_gpus": 256},
    )

    def begin(self) -> None:
        self.names = GpuNames(self.report)
        self.spot = spot_history.SpotSeries(self.report, self.names)
        self.offers: list[tuple[Row, Quoted]] = []

    def convert(self, part: UnpackedFile) -> Sheet | None:
        return spot_history.from_text_output(part)

    def read(self, table: Table) -> None:
        table.is_machine_made = table.layout.format is not OUR_SHEET
        if table.layout.format is spot_history.AWS_SPOT:
            self.spot.read(table)
            return
        for row in table:
            offers = list(READERS[table.layout.format.name](row))
            self.offers.extend((row, quoted) for quoted in offers if not row.failed)

    def compare(self) -> None:
        self.sites = SiteNames()
        self.defaults: dict[str, Any] = {
            "currency": Installation.load().currency,
            "surcharge_percent": FleetDefaults.load().spot_surcharge_percent,
        }
        self.added: list[Quote] = []
        self.replaced: list[int] = []
        self.ended: set[int] = set()
        self.confirmed: set[int] = set()
        self.slot_end = to_datetime(round_up(instant(self.now)))  # when a new price first holds
        self.seen_again: dict[datetime, list[int]] = {}
        stored: dict[tuple[Any, ...], list[Quote]] = {}
        for quote in _plain_quotes():
            stored.setdefault((*quote.pool_key, quote.weekly), []).append(quote)
        currencies = set()
        entries = list(self._entries())
        self._backdate_undated([quote for _, _, quote in entries])
        for row, quoted, quote in entries:
            outcome = self._outcome(quote, quoted, stored.get((*quote.pool_key, quote.weekly), []))
            if outcome is None:
                row.skip("gpuplan has seen a newer price for it.")
                continue
            if quote.weekly and not quote.site.time_zone:
                self.report.note(
                    "Weekly hours are in the installation's zone, unless you give the site its own."
                )
            self.report.record(outcome, row.number, **_record(quote), gpu_name=quoted.gpu_name)
            currencies.add(quote.currency)
            if quote.valid_until and quote.valid_until <= self.now:
                self.report.note("Some quotes have ended already. They are kept, and never planned on.")
            if quote.not_planned:
                self.report.note(f"Some quotes are for comparison only, because {quote.not_planned}.")
        self.spot.compare(self.sites, allowed=self.options.allow)
        self.report.summary["offers"] = sum(self.report.counts[outcome] for outcome in get_args(Outcome))
        self._note_missing_prerequisites(
            currencies | {self.spot.currency} if self.spot.read_prices else currencies
        )

    def apply(self) -> None:
        self.names.save()
        self.sites.save(allow=self.options.allow)
        Quote.objects.filter(pk__in=self.replaced, is_used=False).delete()
        Quote.objects.filter(pk__in=self.ended - self.confirmed).update(valid_until=self.slot_end)
        for observed_at, ids in self.seen_again.items():
            Quote.objects.filter(pk__in=ids).update(observed_at=observed_at)
        for quote in self.spot.apply(source=self.name, now=self.now):
            complete_quote(quote, now=self.now, **self.defaults)
            self.added.append(quote)
        Quote.objects.bulk_create(self.added)
        if self.added or self.options.allow:
            sync_rented_pools()
            audit.announce(Quote(), by=self.by, now=self.now)

    @classmethod
    def export(cls, user: User) -> Iterator[dict[str, object]]:
        """Yield the latest quotes that have not ended."""
        quotes = _plain_quotes().exclude(valid_until__lte=timezone.now()).order_by("pk")
        latest = {
            (*quote.pool_key, quote.weekly, quote.valid_from): quote
            for quote in quotes.select_related("site__provider", "gpu_type")
        }
        for quote in latest.values():
            row = {column.key: getattr(quote, column.key, None) for column in OUR_SHEET.columns}
            row |= {"per": "instance" if quote.per_instance else "gpu", "memory_gb": quote.gpu_type.memory_gb}
            yield row | {key: value for key, value in _record(quote).items() if key in row}

    def _quote(self, row: Row, quoted: Quoted) -> Quote | None:
        """Build the unsaved quote, or report why the row gives none."""
        terms, card = dict(quoted.terms), card_in(quoted.gpu_name)
        if terms.get("instance_gpus") is None:
            aliased = map(self.names.instance_gpus, (quoted.gpu_name, terms["product"]))
            terms["instance_gpus"] = next(filter(None, aliased), (card and card.gpus) or 1)
        if card and card.is_more_than(quoted.memory_gb):
            terms["not_planned"] = terms.get("not_planned") or PART_OF_A_GPU
        if terms.get("per_instance", False) is None and (gpus := terms["instance_gpus"]) > 1:
            row.ask("per", "rate", f"The price could be for one GPU or for all {gpus}. Say which.")
        elif not (site := self._site(row, quoted)):
            advice = "Add one to the file, or say whose prices these are."
            row.ask("provider", "provider", f"It names no provider. {advice}")
        elif not terms.get("valid_from") and terms.get("valid_until") and terms["valid_until"] <= self.now:
            row.skip("It has ended already.")
        elif not 0 <= (quoted.memory_gb or 0) <= 100_000:
            row.error("memory_gb", "This is no GPU's memory in GB.")
        else:
            quote = Quote(site=site, gpu_type=self.names.gpu_type(quoted.gpu_name, quoted.memory_gb), **terms)
            quote.per_instance = bool(quote.per_instance)
            quote.source = quote.source or self.name
            try:
                complete_quote(quote, now=self.now, **self.defaults)
                return quote
            except ValidationError as error:
                row.refuse(error)
        return None

    def _site(self, row: Row, quoted: Quoted) -> Site | None:
        if not quoted.provider:
            return self.sites.rented_site_named(quoted.location)
        allowed = row.table.layout.format is OUR_SHEET or self.options.allow
        return self.sites.rented_site(quoted.provider, quoted.location, allowed=allowed)

    def _entries(self) -> Iterator[tuple[Row, Quoted, Quote]]:
        """Yield the valid offers. A catalog may list a product twice; in our own sheet that is a mistake."""
        seen: dict[tuple[Any, ...], list[tuple[Row, Quote]]] = {}
        for row, quoted in self.offers:
            if not (quote := self._quote(row, quoted)):
                continue
            duplicates = seen.setdefault((*_product(quote), quote.valid_from), [])
            duplicates.append((row, quote))
            first_row, first = duplicates[0]
            if first is quote:
                yield row, quoted, quote
            elif row.table.layout.format is not OUR_SHEET:
                quote.product = f"{quote.product[:90]} ({len(duplicates)})".strip()
                yield row, quoted, quote
            elif _has_same_terms(quote, first):
                row.skip(f"It repeats row {first_row.number}.")
            else:
                row.error("rate", f"Row {first_row.number} has other terms for the same product and time.")

    def _backdate_undated(self, quotes: list[Quote]) -> None:
        """Start an undated quote just before the file's dated ones that have begun, so that it hides none."""
        begun = [each for each in quotes if not each.is_undated and each.is_valid_at(self.now)]
        begun.sort(key=lambda quote: quote.valid_from, reverse=True)
        starts = {_product(quote): quote.valid_from for quote in begun}
        for quote in quotes:
            if quote.is_undated and _product(quote) in starts:
                quote.valid_from = starts[_product(quote)] - timedelta(seconds=1)

    def _outcome(self, quote: Quote, quoted: Quoted, newest_first: list[Quote]) -> Outcome | None:
        """Compare a quote with the stored ones, and queue the changes. None if a newer price is stored.

        An undated quote is about the price from now on.
        """
        begun = [each for each in newest_first if each.valid_from <= self.now]
        current = [each for each in begun if each.valid_until_or_never > self.slot_end]
        if quote.is_undated:
            # A file that comes again must not undo a later price that it brought itself.
            undated = [each for each in current if each.is_undated]
            again = (each for each in undated if self.is_repeat and each.rate == quote.rate)
            newest = [each for each in newest_first[:1] if each in begun and quote.valid_until]
            ending_alike = (each for each in newest if each.valid_until == quote.valid_until)
            known = next(chain(again, ending_alike, current), None)
        else:
            known = next((each for each in newest_first if each.valid_from == quote.valid_from), None)
        if known and quoted.terms.get("surcharge_percent") is None:
            quote.surcharge_percent = known.surcharge_percent
        if known and quote.interconnect is None:
            quote.interconnect = known.interconnect
        if known and _has_same_terms(quote, known):
            if quote.observed_at > known.observed_at and not self.is_repeat:
                self.seen_again.setdefault(quote.observed_at, []).append(known.pk)
            self.confirmed.add(known.pk)
            return "unchanged"
        if known and quote.is_undated and quote.observed_at < known.observed_at:
            return None
        self.added.append(quote)
        if known and known.valid_from == quote.valid_from:
            self.replaced.append(known.pk)
        if quote.is_valid_at(self.now):
            hiding = [each for each in current if quote.is_undated or each.valid_from > quote.valid_from]
            self.ended |= {each.pk for each in hiding if quote.is_undated or each.is_undated}
            if any(each.pk not in self.ended for each in hiding):
                self.report.note("Some quotes do not hold now, as one for the same product began later.")
        return "changed" if known else "new"

    def _note_missing_prerequisites(self, currencies: set[str]) -> None:
        notes = []
        converter = Converter(self.defaults["currency"], self.now.date())
        if (closed := sum(not site.may_rent for site in self.sites.seen.values())) and not self.options.allow:
            regions = count(closed, "region")
            notes.append(f"Not planned on until an admin allows them, under Regions: {regions}.")
        if foreign := listing(sorted(code for code in currencies if not converter.conversion(code))):
            notes.append(f"Prices in {foreign} are not planned on until exchange rates are imported.")
        self.report.notes = dict.fromkeys(notes) | self.report.notes
        self.names.note_unknown()


def _product(quote: Quote) -> tuple[object, ...]:
    """Identify the quote's product by names, as its site and type may not be stored yet."""
    return (quote.site.name, quote.gpu_type.name, *quote.pool_key[2:], quote.weekly)


def _has_same_terms(quote: Quote, other: Quote) -> bool:
    return all(
        getattr(quote, name) == getattr(other, name) for name in (*COMPARED, "not_planned", "interconnect")
    )


def _record(quote: Quote) -> dict[str, Any]:
    site, provider = quote.site, str(quote.site.provider)
    location = site.location or (None if site.name == provider else site.name)
    names = ("product", "instance_gpus", "purchase", "weekly", *COMPARED)
    terms = {name: getattr(quote, name) for name in names}
    return {"provider": provider, "location": location, "gpu_type": quote.gpu_type.name, **terms}


def _plain_quotes() -> QuerySet[Quote]:
    return Quote.objects.filter(commitment=None, forecast__isnull=True)
