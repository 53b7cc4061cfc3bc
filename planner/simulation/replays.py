"""Requests for replays from the page and the API. A side process plays them, one at a time."""

from collections.abc import Callable
from dataclasses import asdict
from datetime import datetime
from typing import Any

from django.core.files.uploadedfile import UploadedFile
from django.db import transaction
from django.db.models import QuerySet

from core.imports.tables import Options
from core.models import User
from planner.models import Replay
from planner.simulation.own_log import own_log
from planner.simulation.replay.assumptions import ReplayConfig
from planner.simulation.replay.comparison import Progress
from planner.simulation.replay.logs import read_log
from planner.simulation.replay.run import replay
from planner.simulation.replay.spot_traces import SpotTrace
from planner.simulation.replay.waiting_prices import compare_prices
from planner.simulation.services import simulate_next, simulation_ask


def log_replays() -> QuerySet[Replay]:
    return Replay.objects.filter(kind=Replay.Kind.LOG)


def replay_ask(
    log: "UploadedFile[Any] | Replay | None",
    config: ReplayConfig,
    *,
    by: User | None,
    now: datetime,
    spot_trace: SpotTrace | None = None,
) -> Replay:
    """Queue a replay. `log` is a file, an earlier replay whose log is used again, or None for own runs."""
    asked = Replay(question=asdict(config), asked_by=by, asked_at=now)
    asked.spot_trace = asdict(spot_trace) if spot_trace else None
    return simulation_ask(asked, log or own_log(config, now))


def price_comparison() -> Replay | None:
    return Replay.objects.filter(kind=Replay.Kind.WAITING_PRICES).first()


@transaction.atomic
def price_comparison_ask(*, by: User | None, now: datetime) -> Replay:
    """Queue a replay of the recent jobs in place of the last one, unless that is still in progress."""
    if (last := price_comparison()) and last.in_progress:
        return last
    Replay.objects.filter(kind=Replay.Kind.WAITING_PRICES).delete()
    return simulation_ask(Replay(kind=Replay.Kind.WAITING_PRICES, question={}, asked_by=by, asked_at=now))


def play_next(clock: Callable[[], datetime]) -> bool:
    """Run the oldest queued replay. Returns False if there is none."""
    return simulate_next(Replay.objects.all(), clock, _answer)


def _answer(asked: Replay, now: datetime, on_progress: Progress) -> dict[str, Any]:
    if asked.kind == Replay.Kind.WAITING_PRICES:
        return compare_prices(now, on_progress)
    config = ReplayConfig.from_json(asked.question)
    options = Options(date_order=config.date_order, decimal_mark=config.decimal_mark)
    log = read_log(asked.log_name, asked.log_path, options)
    trace = SpotTrace.from_json(asked.spot_trace) if asked.spot_trace else None
    return replay(log, config, now, on_progress, trace)
