"""Turns a machine's lines into intervals of GPU time: measured, checked for repeats, and merged."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from datetime import date
from decimal import Decimal
from itertools import accumulate
from typing import Any, NamedTuple

from billing.lines import Line
from billing.matching.types import ExpectedRun, Interval, Machine
from billing.states import COMMITTED, LineKind
from core.money import ZERO, shared_out, to_fine
from core.slots import DAY, HOUR, Instant

# A fee for years ahead is shown in the month that billed it.
MOST_DAYS = 31
USUAL_SIZES = (1, 2, 4, 8, 16)
RunFinder = Callable[[Machine, Sequence[Line]], ExpectedRun | None]
DayOf = Callable[[Instant], date]


class BilledItem(NamedTuple):
    """An item and its lines."""

    kind: str
    description: str
    purchase: str
    unit: str
    unit_seconds: float | None
    is_per_gpu: bool
    lines: Sequence[Line]


def prepare(
    machine: Machine, items: Sequence[BilledItem], seen: set[Any], likeliest_run: RunFinder, day_of: DayOf
) -> None:
    """Fill in the machine's intervals and other charges. `seen` collects its lines across invoices."""
    for item in items:
        for line in item.lines:
            add_to_days(machine.days, line, day_of)
    items = _at_amortized_cost(machine, items)
    gpu_items = [item for item in items if item.kind == LineKind.GPU]
    price = _infer_from_run(machine, gpu_items, likeliest_run)
    intervals = []
    for item in gpu_items:
        for line, interval in zip(item.lines, _intervals(machine, item, price), strict=True):
            interval.is_repeat = _is_repeat(seen, item, line)
            intervals.append(interval)
    machine.intervals = _merge_full_hours(intervals, machine.max_gpus)
    others = [item for item in items if item.kind != LineKind.GPU]
    if not others:
        return
    is_on = _overlap_test(machine.intervals)
    for item in others:
        is_on_pod = item.kind == LineKind.STORAGE and "network" not in item.description.lower()
        may_repeat = machine.has_id and item.kind in (LineKind.STORAGE, LineKind.TRANSFER)
        for line in item.lines:
            if may_repeat and _is_repeat(seen, item, line):
                machine.duplicate_extras += line.amount
                continue
            machine.extras[item.kind] = machine.extras.get(item.kind, ZERO) + line.amount
            if is_on_pod and not is_on(line.start, line.end):
                machine.stored_while_off.append((line.start, line.end, line.amount))


def _at_amortized_cost(machine: Machine, items: Sequence[BilledItem]) -> Sequence[BilledItem]:
    """Put covered lines at their amortized cost, so that flags and payers do not depend on the format."""
    if all(item.purchase != COMMITTED for item in items):
        return items
    quantities = {
        (index, position): line.quantity or ZERO
        for index, item in enumerate(items)
        if item.purchase == COMMITTED and item.kind == LineKind.GPU
        for position, line in enumerate(item.lines)
    }
    stated = shared_out(machine.stated_cover, quantities) if machine.stated_cover and quantities else {}
    changed = list(items)
    for index, item in enumerate(items):
        if item.purchase != COMMITTED:
            continue
        lines = []
        for position, line in enumerate(item.lines):
            amount = line.amortized if machine.is_amortized else line.amount
            amount += stated.get((index, position), ZERO)
            machine.cover += amount - line.amount
            machine.gpu_cover += amount - line.amount if item.kind == LineKind.GPU else ZERO
            lines.append(line._replace(amount=amount, amortized=amount if stated else line.amortized))
        changed[index] = item._replace(lines=lines)
    if stated:
        machine.stated_cover = ZERO
    return changed


def add_to_days(days: dict[date, list[Decimal]], line: Line, day_of: DayOf) -> None:
    """Add its billed and amortized cost. A line for many days, like a month's tax, is spread over them."""
    if line.end - line.start < 2 * DAY:
        sums = days.get(day := day_of(line.start)) or days.setdefault(day, [ZERO, ZERO])
        sums[0] += line.amount
        sums[1] += line.amortized
        return
    noons = dict.fromkeys(map(day_of, range(line.start + DAY // 2, line.end, DAY)[:MOST_DAYS]), 1)
    for column, amount in enumerate((line.amount, line.amortized)):
        for day, share in shared_out(amount, noons).items():
            days.setdefault(day, [ZERO, ZERO])[column] += share


def separate_disks(machine: Machine) -> None:
    """Move the disks' estimate from GPU time to storage. RunPod's first API has one amount for both."""
    for index, portion in enumerate(machine.portions if machine.has_disks_inside else ()):
        disks = min(portion.amount - portion.expected, to_fine(portion.run.disk_price * portion.seconds))
        if disks > 0 and not portion.interval.is_inferred:
            machine.portions[index] = portion._replace(amount=portion.amount - disks)
            machine.extras[LineKind.STORAGE] = machine.extras.get(LineKind.STORAGE, ZERO) + disks


def mark_seen(seen: set[Any], items: Sequence[BilledItem]) -> None:
    """Note the lines of an earlier invoice, so that they count as repeats."""
    for item in items:
        for line in item.lines:
            _is_repeat(seen, item, line)


def _is_repeat(seen: set[Any], item: BilledItem, line: Line) -> bool:
    # Half an hour under a commitment and half an hour on demand look alike, and are not the same.
    what = item.purchase == COMMITTED if item.kind == LineKind.GPU else item.description
    known = len(seen)
    amount = line.amortized or line.amount if item.purchase == COMMITTED else line.amount
    seen.add((what, line.start, line.end, line.quantity, amount))
    return len(seen) == known and line.amount > 0


def _is_timed(item: BilledItem) -> bool:
    return item.unit_seconds is not None and all(line.quantity is not None for line in item.lines)


def _infer_from_run(
    machine: Machine, items: Sequence[BilledItem], likeliest_run: RunFinder
) -> Decimal | None:
    """Fill in a missing type or size from the likeliest run. Return the price that turns money into time."""
    if all(_is_timed(item) and (machine.gpus or item.is_per_gpu) for item in items):
        return None
    lines = [line for item in items for line in item.lines]
    run = likeliest_run(machine, lines)
    if run is None or not (price := max(price for _, _, price in run.prices)):
        return None
    machine.gpu_type = machine.gpu_type or run.gpu_type
    timed = [
        (line, item.unit_seconds or 0)
        for item in items
        if _is_timed(item) and not item.is_per_gpu
        for line in item.lines
    ]
    if hours := sum(float(line.quantity or 0) * seconds for line, seconds in timed) / HOUR:
        by_price = float(sum(line.amount for line, _ in timed) / price) / hours
        machine.gpus = machine.gpus or _infer_gpus(machine, run, by_price)
        return price
    fullest = max(line.amount * HOUR / (line.end - line.start) for line in lines)
    is_like_run = Decimal("0.99") <= fullest / price / run.gpus <= Decimal("1.5")
    if is_like_run and machine.has_id and not machine.gpus:
        machine.gpus = run.gpus
    # More than a full hour's worth in one hour can only be a higher rate.
    return max(price, fullest / machine.max_gpus) if machine.max_gpus else price


def _infer_gpus(machine: Machine, run: ExpectedRun, by_price: float) -> int:
    """The machine's likely size. `by_price` is its size if its rate is right, which is yet to be checked."""
    for size in USUAL_SIZES:
        if size > run.gpus and abs(by_price / size - 1) < 0.02:
            machine.doubt = (
                f"It costs as much as {size} GPUs, and its run had {run.gpus}. Its size or price differs."
            )
            return size
    sizes = {run.gpus, *(size for size in USUAL_SIZES if size <= run.gpus)}
    return min(sizes, key=lambda size: abs(math.log(max(by_price, 0.01) / size)))


def _intervals(machine: Machine, item: BilledItem, price: Decimal | None) -> Iterator[Interval]:
    if _is_timed(item):
        each = (item.unit_seconds or 0) * (1 if item.is_per_gpu else machine.gpus or 1)
        seconds = [max(0, min(10**13, round(float(line.quantity or 0) * each))) for line in item.lines]
    else:
        seconds = [min(10**13, round(line.amount * HOUR / price)) if price else 0 for line in item.lines]
    is_inferred = not _is_timed(item)
    errors = [""] * len(seconds)
    if is_untimed := bool(item.unit) and item.unit_seconds is None:
        errors = [f"GPU time is billed in “{item.unit}”."] * len(seconds)
    elif machine.max_gpus:
        _cap_at_elapsed_time(item.lines, seconds, errors, machine.max_gpus)
    for line, used, error in zip(item.lines, seconds, errors, strict=True):
        yield Interval(
            line.start,
            line.end,
            used,
            line.amount,
            line.amortized,
            item.purchase,
            unit_error=error,
            is_untimed=is_untimed,
            is_inferred=is_inferred,
            is_unsized=not (is_inferred or item.is_per_gpu or machine.gpus),
        )


def _cap_at_elapsed_time(lines: Sequence[Line], seconds: list[int], errors: list[str], max_gpus: int) -> None:
    """Scale down quantities above what the machine could use in the line's time, plus an hour's rounding."""
    over = [
        index
        for index, line in enumerate(lines)
        if seconds[index] > max_gpus * (line.end - line.start + HOUR)
    ]
    if not over:
        return
    ratio = max(seconds[index] / max_gpus / (lines[index].end - lines[index].start) for index in over)
    factor = next((factor for factor in sorted((max_gpus, 60, HOUR)) if ratio <= factor * 1.02), ratio)
    # A short last line has the same fault without showing it.
    for index in range(len(lines)) if 2 * len(over) >= len(lines) - 1 else over:
        seconds[index] = round(seconds[index] / factor)
        errors[index] = f"Its quantity is {factor:,.4g} times the time that has passed."


def _merge_full_hours(intervals: list[Interval], max_gpus: int | None) -> list[Interval]:
    """Merge equal, fully used intervals in a row, so that a large invoice fits in memory."""
    merged: list[Interval] = []
    pieces = 0
    for interval in sorted(intervals, key=lambda interval: (interval.is_repeat, interval.start)):
        if merged and max_gpus and _continues(last := merged[-1], pieces, interval, max_gpus):
            last.end = interval.end
            last.seconds += interval.seconds
            last.amount += interval.amount
            last.amortized += interval.amortized
            pieces += 1
        else:
            merged.append(interval)
            pieces = 1
    for interval in merged:
        interval.left, interval.amount_left = interval.seconds, interval.amount
    return merged


def _continues(last: Interval, pieces: int, new: Interval, gpus: int) -> bool:
    """Whether `new` is one more of the equal, fully used `pieces` of `last`, on the same day."""
    return (
        last.end == new.start
        and (last.purchase, last.is_repeat, last.unit_error) == (new.purchase, new.is_repeat, new.unit_error)
        and new.seconds == gpus * (new.end - new.start)
        and last.seconds == pieces * new.seconds == gpus * (last.end - last.start)
        and last.amount == pieces * new.amount
        and last.start // DAY == new.start // DAY
    )


def _overlap_test(intervals: Sequence[Interval]) -> Callable[[Instant, Instant], bool]:
    ordered = sorted((interval.start, interval.end) for interval in intervals)
    starts, ends = [start for start, _ in ordered], list(accumulate((end for _, end in ordered), max))

    def overlaps(start: Instant, end: Instant) -> bool:
        begun = bisect_left(starts, end)
        return begun > 0 and ends[begun - 1] > start

    return overlaps
