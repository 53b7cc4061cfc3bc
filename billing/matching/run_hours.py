"""A run's GPU seconds, hour by hour, as an invoice's lines are allocated to them."""

from decimal import Decimal

from billing.matching.types import ExpectedRun, Interval, Machine, Portion, Span
from core.money import ZERO, to_fine
from core.slots import HOUR, Instant


def hours_of(start: Instant, end: Instant) -> range:
    return range(start // HOUR, -(-end // HOUR))


def seconds_in(hour: int, start: Instant, end: Instant) -> int:
    return max(0, min(end, (hour + 1) * HOUR) - max(start, hour * HOUR))


class RunHours:
    __slots__ = ("due", "hours", "left", "period", "prices", "run", "total_left")

    def __init__(self, run: ExpectedRun, period: Span, late_window: Span) -> None:
        """Hours outside `period` may be billed within `late_window`, unless another invoice has them."""
        self.run = run
        self.period = period
        self.due = run.gpus * max(0, min(run.end, period[1]) - max(run.start, period[0]))
        outside = run.gpus * (run.end - run.start) - self.due
        since, until = period if run.billed_elsewhere >= 0.9 * outside else late_window
        start, end = max(run.start, since), min(run.end, until)
        self.hours = hours_of(start, end)
        full = run.gpus * HOUR  # One shared object for all full hours saves memory.
        seconds = (seconds_in(hour, start, end) for hour in self.hours)
        self.left = [full if each == HOUR else run.gpus * each for each in seconds]
        self.total_left = sum(self.left)
        self.prices = [self._price(hour) for hour in self.hours] if len(run.prices) > 1 else None

    def allocate(self, machine: Machine, interval: Interval) -> None:
        """Match the interval with what the run used during it."""
        start, end = max(interval.start, self.run.start), min(interval.end, self.run.end)
        if start >= end or not (interval.left and self.total_left):
            return
        gpus = machine.max_gpus
        own_hours = hours_of(interval.start, interval.end)
        if gpus and interval.free is None:
            interval.free = [gpus * seconds_in(hour, interval.start, interval.end) for hour in own_hours]
        seconds, expected = 0, ZERO
        for hour in hours_of(start, end):
            if hour not in self.hours:
                continue
            taken = min(interval.left - seconds, self.left[hour - self.hours.start])
            if gpus and interval.free:
                taken = min(taken, gpus * seconds_in(hour, start, end), interval.free[hour - own_hours.start])
                interval.free[hour - own_hours.start] -= taken
            seconds += taken
            expected += self._use(hour, taken)
        self._book(machine, interval, seconds, expected)

    def allocate_rest(self, machine: Machine, interval: Interval, most: int) -> int:
        """Match up to `most` seconds from any hour: reported times are inexact, and rounding is billed."""
        start, end = self.period
        wanted = min(interval.left, most)
        seconds, expected = 0, ZERO
        for hour in self.hours if wanted and self.total_left else ():
            taken = min(wanted - seconds, self.left[hour - self.hours.start])
            if taken and (start <= hour * HOUR < end) == (start <= interval.start < end):
                seconds += taken
                expected += self._use(hour, taken)
        self._book(machine, interval, seconds, expected)
        return seconds

    def _use(self, hour: int, seconds: int) -> Decimal:
        index = hour - self.hours.start
        self.left[index] -= seconds
        return seconds * (self.prices[index] if self.prices else self.run.prices[0][2])

    def _book(self, machine: Machine, interval: Interval, seconds: int, price_seconds: Decimal) -> None:
        if not seconds:
            return
        is_last = seconds == interval.left
        amount = interval.amount_left if is_last else to_fine(interval.amount * seconds / interval.seconds)
        self.total_left -= seconds
        interval.left -= seconds
        interval.amount_left -= amount
        if not interval.left:
            interval.free = None
        machine.portions.append(Portion(interval, self.run, seconds, to_fine(price_seconds / HOUR), amount))

    def _price(self, hour: int) -> Decimal:
        overlaps = ((seconds_in(hour, start, end), price) for start, end, price in self.run.prices)
        parts = [(seconds, price) for seconds, price in overlaps if seconds]
        if len(parts) < 2:
            return parts[0][1] if parts else self.run.prices[0][2]
        return sum((seconds * price for seconds, price in parts), ZERO) / sum(seconds for seconds, _ in parts)
