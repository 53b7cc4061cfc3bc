"""What the invoices say about one GPU type at one site, hour by hour. Spot is left out."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import lru_cache
from typing import Any

from django.db.models import Max

from billing.matching.machines import prepare
from billing.matching.types import Interval, Machine, Span, is_same_location
from billing.models import Match, Subject
from billing.selectors.invoices import current_results
from billing.selectors.lines import with_items
from billing.states import COMMITTED, SPOT, Basis
from core.imports.formats import plain
from core.slots import HOUR, Instant, instant, to_datetime
from fleet.models import Site

Hourly = Counter[Instant]  # GPU seconds, by the start of the hour


@dataclass
class BilledHours:
    """`covered` is the part of `all` that a commitment paid for. `known` hours lie on an invoice."""

    all: Hourly = field(default_factory=Hourly)
    covered: Hourly = field(default_factory=Hourly)
    known: set[Instant] = field(default_factory=set)
    runs: defaultdict[int, list[Span]] = field(default_factory=lambda: defaultdict(list))

    def has_run(self, run_id: int, hour: Instant) -> bool:
        """Whether that hour of the run is on an invoice that the run is matched with."""
        return any(start < hour + HOUR and hour < end for start, end in self.runs.get(run_id, ()))


def by_hour(start: Instant, end: Instant) -> Iterator[tuple[Instant, int]]:
    for hour in range(start // HOUR * HOUR, end, HOUR) if start < end else ():
        yield hour, min(end, hour + HOUR) - max(start, hour)


def billed_hours(site: Site, gpu_type: str, start: Instant, end: Instant) -> BilledHours:
    results = current_results().filter(
        invoice__provider=site.provider_id or 0,
        invoice__starts_at__lt=to_datetime(end),
        invoice__ends_at__gt=to_datetime(start),
    )
    rows = list(results.defer("spend").annotate(last_at=Max("invoice__batches__last_at")))
    has_billed = {each.invoice.month for each in rows if each.invoice.basis == Basis.BILLED}
    found = BilledHours()
    for result in rows:
        invoice = result.invoice
        if invoice.basis != Basis.BILLED and invoice.month in has_billed:
            continue
        # An export in the middle of a month says nothing about the rest of it.
        period = instant(invoice.starts_at), min(instant(invoice.ends_at), result.last_at)
        identity = (result.made_at, invoice.series, invoice.total, result.estimate)
        part = _on_invoice(result.pk, identity, period, gpu_type, plain(site.location))
        found.all.update(part.all)
        found.covered.update(part.covered)
        found.known |= part.known
        for run_id, spans in part.runs.items():
            found.runs[run_id] += spans
    return found


@lru_cache(maxsize=128)
def _on_invoice(result_id: int, identity: object, period: Span, gpu_type: str, location: str) -> BilledHours:
    """Cached, since a result never changes. `identity` tells apart two with one id, as after a restore."""
    found, machines, hours = BilledHours(), [], {}
    subjects = Subject.objects.filter(reconciliation=result_id, kind=Subject.Kind.MACHINE)
    unclear: set[Span] = set()
    has_gpu_time = False
    for key, details in subjects.values_list("key", "details").iterator():
        has_gpu_time |= bool(details["gpu_hours"])
        is_here = is_same_location(location, plain(details["location"]))
        if not (is_here and details["start"] and details["gpu_type"] in ("", gpu_type)):
            continue
        if details["gpu_type"] and details["gpu_hours"]:
            machines.append(Machine(0, key, "", details["has_id"], details["items"], gpus=details["gpus"]))
            hours[key] = details["gpu_hours"]
        else:
            unclear.add((details["start"], details["end"]))
    if has_gpu_time:  # An invoice for fees or storage alone does not list the use.
        found.known = {hour for hour, _ in by_hour(*period)}
        found.known -= {hour for span in unclear for hour, _ in by_hour(*span)}
    matches = Match.objects.filter(reconciliation=result_id, gpu_seconds__gt=0)
    runs = defaultdict[str, list[Span]](list)
    for key, run_id, *times in matches.values_list("subject_key", "run", "run__starts_at", "run__ends_at"):
        if key in hours:
            runs[key].append((instant(times[0]), instant(times[1])))
            found.runs[run_id] = [period]
    for machine, items in with_items(machines):
        prepare(machine, items, set[Any](), lambda *_: None, lambda _: date.min)
        intervals = [each for each in machine.intervals if not each.is_repeat]
        _infer_times(intervals, hours[machine.key])
        for interval in (each for each in intervals if each.purchase != SPOT):
            part = _spread(interval, runs[machine.key], machine.max_gpus)
            found.all.update(part)
            if interval.purchase == COMMITTED:
                found.covered.update(part)
    return found


def _infer_times(intervals: Sequence[Interval], gpu_hours: float) -> None:
    """Lines that give only money share the hours that matching has worked out for them."""
    inferred = [each for each in intervals if each.is_inferred]
    left = max(0, gpu_hours * HOUR - sum(each.seconds for each in intervals))
    if amount := sum(each.amount for each in inferred):
        for each in inferred:
            each.seconds = max(0, round(left * float(each.amount / amount)))


def _spread(interval: Interval, runs: Sequence[Span], max_gpus: int | None) -> Hourly:
    """A line for many hours lies where its machine's runs were, as far as it fits, and else evenly."""
    whole, during = Hourly(dict(by_hour(interval.start, interval.end))), Hourly()
    for start, end in runs if len(whole) > 1 else ():
        during.update(dict(by_hour(max(start, interval.start), min(end, interval.end))))
    during &= whole
    in_runs = (
        min(interval.seconds, max_gpus * during.total()) if max_gpus else interval.seconds * bool(during)
    )
    spread = Hourly()
    for seconds, weights in ((in_runs, during), (interval.seconds - in_runs, whole - during or whole)):
        length = weights.total()
        spread.update({hour: round(seconds * each / length) for hour, each in weights.items()})
    return +spread
