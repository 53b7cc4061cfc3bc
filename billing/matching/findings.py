"""The flags on a matched machine. No amount is flagged twice."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import tzinfo
from decimal import Decimal
from typing import NamedTuple

from billing.matching.types import ExpectedRun, FlaggedAmount, Interval, Machine, MatchLimits, QuotedPrice
from billing.states import COMMITTED, ON_DEMAND, SPOT, Flag
from core.money import ZERO, format_rate, to_fine
from core.slots import FOREVER, HOUR, Instant, to_datetime
from core.text import count, duration, moment

# What a price is multiplied by when it is charged for the wrong unit.
UNIT_MISTAKES = {
    60: "by the minute",
    3600: "by the second",
    24: "a day's price by the hour",
    730: "a month's price by the hour",
}


class _Charge(NamedTuple):
    """An amount for some GPU seconds, beside what they should cost if bought as `ordered`."""

    seconds: int
    amount: Decimal
    expected: Decimal
    ordered: str
    is_forecast: bool = False


@dataclass(frozen=True)
class MachineChecker:
    limits: MatchLimits
    quoted: QuotedPrice
    currency: str
    zone: tzinfo

    def inspect(self, machine: Machine) -> None:
        found: dict[Flag, FlaggedAmount] = {}
        checks = (self._prices, self._duplicates, self._after_release, self._storage)
        parts = [finding for check in checks for finding in check(machine)]
        for finding in parts:
            first = found.get(finding.flag)
            found[finding.flag] = first._replace(amount=first.amount + finding.amount) if first else finding
        if rate := found.get(Flag.RATE):
            found[Flag.RATE] = rate._replace(amount=rate.amount - machine.discount)
        least = self.limits.least_amount
        machine.findings = [each for each in found.values() if each.amount >= least and each.amount > 0]
        flags = {each.flag for each in machine.findings}
        machine.run_findings = [each for each in parts if each.run and each.flag in flags]

    def _prices(self, machine: Machine) -> Iterator[FlaggedAmount]:
        for interval, run, seconds, expected, amount in machine.portions:
            charge = _Charge(seconds, amount, expected, run.purchase, is_forecast=run.is_forecast)
            if run.is_priced and (finding := self._price(machine, interval, charge)):
                yield finding._replace(run=run)
        release = released_at(machine)
        runs = machine.runs
        for interval in machine.intervals:
            is_free = interval.purchase == COMMITTED or not interval.amount_left
            if not (is_free or (interval.is_repeat and (machine.has_id or runs))):
                seconds = interval.left - seconds_after(machine, interval, release)
                if finding := self._price_without_run(machine, interval, seconds, runs):
                    yield finding

    def _price_without_run(
        self, machine: Machine, interval: Interval, seconds: int, runs: list[ExpectedRun]
    ) -> FlaggedAmount | None:
        """Check the price of the interval's `seconds` that no run accounts for."""
        amount = interval.amount_left
        if interval.left:
            amount = to_fine(amount * seconds / interval.left)
        if runs and interval.is_inferred and not interval.unit_error:
            grace = self.limits.grace_seconds * (machine.gpus or runs[0].gpus)
            is_above = seconds > grace and seconds > interval.seconds * self.limits.rate
            if is_above and all(run.is_confirmed for run in runs):
                text = "The invoice gives no hours, and is above its runs: a higher rate, or idle time."
                return FlaggedAmount(Flag.RATE, amount, text)
            return None
        ordered = machine.ordered or (runs[0].purchase if runs and machine.has_id else interval.purchase)
        ordered = SPOT if ordered == SPOT else ON_DEMAND
        price = self.quoted(machine, ordered, (interval.start, interval.end))
        if price is None and interval.seconds and machine.gpu_type and not (runs or interval.is_unsized):
            machine.lacks_quote = True
        if price is not None and seconds and not interval.is_unsized:
            disks = runs[0].disk_price * HOUR if runs and machine.has_disks_inside else ZERO
            price = disks + max([price, *(each for run in runs for _, _, each in run.prices)])
            expected = to_fine(price * seconds / HOUR)
            return self._price(machine, interval, _Charge(seconds, amount, expected, ordered))
        if interval.unit_error and not runs:
            return FlaggedAmount(Flag.UNIT, interval.amount, interval.unit_error)
        return None

    def _price(self, machine: Machine, interval: Interval, charge: _Charge) -> FlaggedAmount | None:
        """Flag what exceeds the expected amount, under its likeliest cause."""
        seconds, amount, expected, ordered, is_forecast = charge
        if interval.is_untimed:  # Nothing can be checked, so all of it is in question.
            return FlaggedAmount(Flag.UNIT, amount, interval.unit_error)
        # A second either way is rounding.
        most = expected * (1 + self.limits.rate) * (seconds + (machine.gpus or 1)) / seconds
        if interval.purchase == COMMITTED or amount <= most:
            return None
        excess = amount - expected
        if interval.unit_error:
            return FlaggedAmount(Flag.UNIT, excess, interval.unit_error)
        rate, quoted = amount * HOUR / seconds, expected * HOUR / seconds
        billed = f"{self._rate(rate)} a GPU hour is billed"
        prices = f"{billed}, and {self._rate(quoted)} was quoted."
        if ordered == SPOT:
            on_demand = self.quoted(machine, ON_DEMAND, (interval.start, interval.end))
            if interval.purchase == ON_DEMAND or (on_demand and abs(rate - on_demand) <= rate / 50):
                return FlaggedAmount(Flag.SPOT, excess, f"It was rented as spot: {prices}")
        mistakes = {machine.gpus or 1: "a whole machine's price for each GPU", **UNIT_MISTAKES}
        for factor, mistake in mistakes.items():
            if factor > 1 and abs(rate - factor * quoted) <= rate / 50:
                return FlaggedAmount(Flag.UNIT, excess, f"It seems to be charged {mistake}: {prices}")
        if ordered == COMMITTED:
            return FlaggedAmount(Flag.RATE, excess, f"A commitment should cover it, and {billed}.")
        return None if is_forecast else FlaggedAmount(Flag.RATE, excess, prices)

    def _duplicates(self, machine: Machine) -> Iterator[FlaggedAmount]:
        repeats = [interval for interval in machine.intervals if is_duplicate(machine, interval)]
        if amount := machine.duplicate_extras + sum(interval.amount_left for interval in repeats):
            first = f", first at {self._moment(repeats[0].start)}" if repeats else ""
            text = f"Lines appear twice with the same time, quantity and amount{first}."
            yield FlaggedAmount(Flag.DUPLICATE, amount, text)

    def _after_release(self, machine: Machine) -> Iterator[FlaggedAmount]:
        release = released_at(machine)
        grace = self.limits.grace_seconds
        late = [
            (interval, seconds)
            for interval in machine.intervals
            if not interval.is_repeat and (seconds := seconds_after(machine, interval, release))
        ]
        gpus = machine.gpus or max((run.gpus for run in machine.runs), default=1)
        length = sum(seconds for _, seconds in late) / gpus
        untimed = [each for each in machine.intervals if not each.seconds and each.start >= release + grace]
        if length > grace or untimed:
            amount = sum((to_fine(each.amount * seconds / each.seconds) for each, seconds in late), ZERO)
            amount += sum(each.amount for each in untimed if not each.is_repeat)
            event = "its release" if machine.rented else "its last run ended"
            how_long = f" for {duration(length)}" if length else ""
            text = f"It is billed{how_long} after {event}, on {self._moment(release)}."
            yield FlaggedAmount(Flag.AFTER_RELEASE, amount, text)

    def _storage(self, machine: Machine) -> Iterator[FlaggedAmount]:
        grace = self.limits.grace_seconds
        needed = [(run.start - grace, run.kept_until + grace) for run in (*machine.runs, *machine.linked)]
        if machine.rented and not machine.intervals:
            needed.append(machine.rented)
        idle = [
            (start, end, amount)
            for start, end, amount in machine.stored_while_off
            if not any(start < until and end > since for since, until in needed)
        ]
        if idle and (machine.is_pod or machine.intervals or needed):
            hours = count(sum(end - start for start, end in {line[:2] for line in idle}) / HOUR, "hour")
            since = self._moment(min(idle)[0])
            text = f"Its disk is billed for {hours} in which it did not run, from {since}."
            yield FlaggedAmount(Flag.STOPPED_STORAGE, sum((amount for _, _, amount in idle), ZERO), text)

    def _rate(self, price: Decimal) -> str:
        return format_rate(round(price, 4), self.currency)

    def _moment(self, at: Instant) -> str:
        return moment(to_datetime(at), zone=self.zone)


def is_duplicate(machine: Machine, interval: Interval) -> bool:
    """Whether it is billed twice. Equal lines without an id may be two machines, unless a run has one."""
    if not (interval.is_repeat and interval.amount_left):
        return False
    return machine.has_id or any(portion.interval.start == interval.start for portion in machine.portions)


def released_at(machine: Machine) -> Instant:
    """The machine's recorded release, or else the confirmed end of the last run that it was started for."""
    if machine.rented:
        return machine.rented[1]
    runs = machine.runs
    if not (machine.has_id and runs):
        return FOREVER
    last = max(runs, key=lambda run: run.end)
    was_there_before = not machine.linked and machine.intervals[0].end < min(run.start for run in runs) - HOUR
    return last.end if last.is_released and not was_there_before else FOREVER


def seconds_after(machine: Machine, interval: Interval, at: Instant) -> int:
    """The interval's unexplained seconds that cannot lie before `at`."""
    if interval.end <= at:
        return 0
    if interval.start >= at:
        return interval.left
    if not machine.max_gpus:
        return 0
    return max(0, min(interval.left, interval.seconds - machine.max_gpus * (at - interval.start)))
