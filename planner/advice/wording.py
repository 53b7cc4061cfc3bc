"""Advice in sentences."""

from datetime import datetime

from core.dates import local_moment
from core.models import Installation
from core.money import ZERO, format_money
from core.slots import to_datetime
from core.text import count, duration
from planner.advice.models import Advice, StoredMove
from planner.clusters.models import SchedulerJob
from planner.scheduling.suggestions import Suggestion

BEING_FORECAST = "It waits in its scheduler. Its likely start follows the cluster's next report."
# A narrower range says nothing.
LEAST_RANGE_SECONDS = 900


def when(at: datetime, now: datetime) -> str:
    return "now" if at <= now else local_moment(at, now)


def suggestions_of(advice: Advice, now: datetime) -> tuple[Suggestion, ...]:
    currency = Installation.load().currency
    return tuple(
        Suggestion(
            each.move.kind, _move_in_words(each, now, currency), max(ZERO, each.move.net_saving or ZERO)
        )
        for each in advice.stored_moves
    )


def _move_in_words(stored: StoredMove, now: datetime, currency: str) -> str:
    move = stored.move
    gain = f" and ends {duration(move.saved_seconds)} sooner" if move.saved_seconds else ""
    cost = f"for {format_money(move.cost, currency)}" if move.cost else "free of rent"
    doubt = " That is more than the time is worth." if (move.net_saving or 0) < 0 else ""
    return f"{stored.action}: it starts {when(to_datetime(move.start), now)}{gain}, {cost}.{doubt}"


def forecast_in_words(advice: Advice, now: datetime) -> str:
    reason = f" ({advice.reason})" if advice.reason else ""
    ahead = f", behind {count(advice.jobs_ahead, 'job')}" if advice.jobs_ahead else ""
    waits = f"It waits in {advice.cluster} as job {advice.key}{reason}{ahead}."
    if not (advice.likely_start and advice.start_p10 and advice.start_p90):
        if advice.startable_since:
            return f"{waits} GPUs are free for it, so it waits for something else. Its start is not known."
        return f"{waits} It cannot start until more of the nodes that it may use are in service."
    start = f"It will likely start {when(advice.likely_start, now)} on {advice.pool}"
    if (advice.start_p90 - max(now, advice.start_p10)).total_seconds() >= LEAST_RANGE_SECONDS:
        start += f" (between {when(advice.start_p10, now)} and {when(advice.start_p90, now)})"
    return f"{waits} {start}."


def hold_in_words(held: SchedulerJob) -> str:
    reason = f" ({held.hold_reason})" if held.hold_reason else ""
    where = f"It is held in {held.cluster or 'its scheduler'} as job {held.key}{reason}."
    return f"{where} Free GPUs would not start it, so it has no likely start."
