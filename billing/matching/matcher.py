"""Allocates the machines' hours to runs: by id or tag first, then by type, location and time."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from billing.lines import Line
from billing.matching.run_hours import RunHours
from billing.matching.types import ExpectedRun, Interval, Machine, MatchLimits, Span, is_same_location
from billing.states import COMMITTED, MatchRule
from core.slots import HOUR, Instant

BLOCK = 6 * HOUR
# The best fits are settled first, so that a poor one only gets what nobody else explains.
FITS = (0.97, 0.85, 0.6, 0.3, 0.0)
RIVAL_MARGIN = 0.05


class Uptime(NamedTuple):
    """When a machine was probably on. `length` is less than the span where a bucket hides the exact time."""

    start: Instant
    end: Instant
    length: float


def family(gpu_type: str) -> str:
    return gpu_type.partition(" ")[0].lower()


class Matcher:
    def __init__(
        self, runs: Sequence[ExpectedRun], period: Span, late_window: Span, limits: MatchLimits
    ) -> None:
        self.limits = limits
        self.run_hours = {run.id: RunHours(run, period, late_window) for run in runs}
        self.by_time: defaultdict[tuple[str, int], list[RunHours]] = defaultdict(list)
        self.late_window = late_window
        for hours in self.run_hours.values():
            for block in self._blocks(hours.run.start, hours.run.end):
                self.by_time[family(hours.run.gpu_type), block].append(hours)
                self.by_time["", block].append(hours)

    def likeliest_run(self, machine: Machine, lines: Sequence[Line]) -> ExpectedRun | None:
        """The run that best fits these lines, for a machine whose invoice gives no hours or no size."""
        start, end = min(line.start for line in lines), max(line.end for line in lines)
        amount = float(sum(line.amount for line in lines))

        def likeness(run: ExpectedRun) -> float:
            overlap = max(0, min(end, run.end) - max(start, run.start))
            cost = float(run.prices[0][2]) * run.gpus * (run.end - run.start) / HOUR
            span = max(end, run.end) - min(start, run.start)
            return overlap / span * (1 + min(cost, amount) / max(cost, amount, 1e-9))

        runs = machine.linked or [hours.run for hours in self._near(machine, start, end)]
        return max(runs, key=likeness, default=None)

    def match(self, machines: Sequence[Machine]) -> None:
        billed = [machine for machine in machines if machine.intervals]
        for machine in sorted(billed, key=lambda machine: MatchRule.values.index(machine.rule)):
            for run in sorted(machine.linked, key=lambda run: run.start):
                self._allocate(machine, self.run_hours[run.id], is_repeat=False)
        for machine in billed:
            if machine.linked:
                self._allocate_rest(machine, machine.linked)
        unlinked = [machine for machine in billed if machine.rule == MatchRule.TIME]
        uptimes = {machine: _uptime(machine) for machine in unlinked}
        for least_fit in FITS:
            self._drop_billed_runs()
            for machine in unlinked:
                if machine.has_id:
                    self._match_by_time(machine, uptimes[machine], least_fit)
        for machine in unlinked:
            if not machine.has_id:
                self._match_pooled(machine)
        for machine in unlinked:
            self._allocate_rest(machine, machine.runs)
        for machine in billed:
            # Repeated lines are real if a run accounts for them too.
            for run in machine.runs if machine.intervals[-1].is_repeat else ():
                self._allocate(machine, self.run_hours[run.id], is_repeat=True)
        self._drop_billed_runs()
        for machine in unlinked:
            if not machine.portions:
                machine.doubt = ""
            elif not machine.doubt:
                machine.doubt = self._doubt(machine, uptimes[machine])

    def _drop_billed_runs(self) -> None:
        for run_hours in self.by_time.values():
            run_hours[:] = [hours for hours in run_hours if hours.total_left]

    def _allocate(self, machine: Machine, hours: RunHours, *, is_repeat: bool) -> None:
        for interval in machine.intervals:
            if interval.is_repeat == is_repeat:
                hours.allocate(machine, interval)

    def _allocate_rest(self, machine: Machine, runs: Iterable[ExpectedRun]) -> None:
        """Match leftover machine time with leftover run time nearby, up to the machine's share of the run."""
        rest = [interval for interval in machine.intervals if interval.left and not interval.is_repeat]
        for run in runs if rest else ():
            is_anywhere = machine.rule == MatchRule.ADMIN or (machine.linked and not run.is_confirmed)
            most = (machine.max_gpus or run.gpus) * (run.end - run.start)
            most -= sum(portion.seconds for portion in machine.portions if portion.run is run)
            for interval in rest:
                is_near = interval.start < run.end + HOUR and interval.end > run.start - HOUR
                if most > 0 and (is_anywhere or is_near):
                    most -= self.run_hours[run.id].allocate_rest(machine, interval, most)

    def _match_by_time(self, machine: Machine, uptime: Uptime, least_fit: float) -> None:
        if self._is_explained(machine):
            return
        start, end, length = uptime
        leeway = math.inf
        if least_fit > 0.8 and length > 0.9 * (end - start):
            # A close fit covers the machine's middle, and begins about when it does.
            leeway = end - start - length * least_fit + length * (1 / least_fit - 1)
            start = (start + end) // 2
            end = start + 1
        fits = (
            (fit, hours)
            for hours in self._near(machine, start, end)
            if hours.total_left
            and abs(hours.run.start - uptime.start) <= leeway
            and (fit := _fit(machine, uptime, hours.run)) > least_fit
        )
        for _, hours in sorted(fits, key=lambda each: -each[0]):
            if not machine.portions or _has_room_for(machine, hours.run):
                self._allocate(machine, hours, is_repeat=False)
                if self._is_explained(machine):
                    break

    def _match_pooled(self, machine: Machine) -> None:
        for interval in machine.intervals:
            near = self._near(machine, interval.start, interval.end)
            affinities = {hours: _affinity(machine, interval, hours.run) for hours in near}
            for hours in sorted(affinities, key=lambda hours: -affinities[hours]):
                if affinities[hours]:
                    hours.allocate(machine, interval)

    def _is_explained(self, machine: Machine) -> bool:
        left = sum(interval.left for interval in machine.intervals if not interval.is_repeat)
        return left <= (self.limits.grace_seconds * (machine.gpus or 1) if machine.portions else 0)

    def _doubt(self, machine: Machine, uptime: Uptime) -> str:
        """Why a match by time alone is uncertain, if it is."""
        runs = machine.runs
        if other := next((run for run in runs if run.gpu_type != machine.gpu_type), None):
            billed_type = machine.gpu_type or "nothing of the GPU type"
            return f"The invoice says {billed_type}, and {other.name} ran on {other.gpu_type}."
        if not machine.has_id:
            return ""
        used = sum(interval.seconds for interval in machine.intervals if not interval.is_repeat)
        if 2 * sum(portion.seconds for portion in machine.portions) < used:
            return "Only the time links it to a run, and that explains under half of its hours."
        least = min(_fit(machine, uptime, run) for run in runs) - RIVAL_MARGIN
        teams = {run.team_id for run in runs}
        for hours in self._near(machine, uptime.start, uptime.end):
            is_unbilled = hours.total_left > 0.1 * hours.due > 0
            is_rival = is_unbilled and hours.run.team_id not in teams
            if is_rival and _fit(machine, uptime, hours.run) >= max(least, 0.3):
                return f"{hours.run.name}, of another team, fits it as well and is not billed."
        return ""

    def _near(self, machine: Machine, start: Instant, end: Instant) -> Iterator[RunHours]:
        kind = family(machine.gpu_type)
        blocks = [self.by_time.get((kind, block), ()) for block in self._blocks(start, end)]
        for hours in blocks[0] if len(blocks) == 1 else dict.fromkeys(chain(*blocks)):
            run = hours.run
            if run.start < end and run.end > start and is_same_location(machine.location, run.location):
                yield hours

    def _blocks(self, start: Instant, end: Instant) -> range:
        first, last = self.late_window
        return range(max(start, first) // BLOCK, (min(end, last) - 1) // BLOCK + 1)


def _uptime(machine: Machine) -> Uptime:
    intervals = [interval for interval in machine.intervals if not interval.is_repeat] or machine.intervals
    first, last = intervals[0], max(intervals, key=lambda interval: interval.end)
    if not machine.max_gpus:
        return Uptime(first.start, last.end, last.end - first.start)
    length = sum(interval.seconds for interval in intervals) / machine.max_gpus
    if first is last or first.end > last.start:
        return Uptime(first.start, last.end, length)
    start = max(first.start, first.end - first.seconds // machine.max_gpus)
    return Uptime(start, min(last.end, last.start + last.seconds // machine.max_gpus), length)


def _fit(machine: Machine, uptime: Uptime, run: ExpectedRun) -> float:
    """1 if both have the same times, less for each other thing that differs."""
    overlap = min(uptime.length, min(uptime.end, run.end) - max(uptime.start, run.start))
    fit = overlap / (uptime.length + run.end - run.start - overlap)
    if machine.intervals[0].purchase not in ("", COMMITTED, run.purchase):
        fit *= 0.9
    if machine.team_id not in (None, run.team_id):
        fit *= 0.8
    if machine.gpu_type != run.gpu_type or (machine.gpus or 0) > run.gpus:
        fit *= 0.8
    return fit


def _has_room_for(machine: Machine, run: ExpectedRun) -> bool:
    """A machine that has a run gets another only if nearly all of that lies in its unexplained time."""
    max_gpus = machine.max_gpus or run.gpus
    room = sum(
        min(interval.left, max_gpus * max(0, min(interval.end, run.end) - max(interval.start, run.start)))
        for interval in machine.intervals
        if not interval.is_repeat
    )
    end = min(run.end, max(each.end for each in machine.intervals) + HOUR)
    return room >= 0.8 * min(max_gpus, run.gpus) * (end - run.start)


def _affinity(machine: Machine, interval: Interval, run: ExpectedRun) -> int:
    """How well a line without a machine id fits the run. 0 if its tags name another team."""
    if machine.team_id not in (None, run.team_id):
        return 0
    is_exact = (interval.start, interval.end) == (run.start, run.end)
    is_same_purchase = interval.purchase in ("", run.purchase)
    return 1 + 4 * (machine.gpu_type == run.gpu_type) + 2 * is_same_purchase + is_exact
