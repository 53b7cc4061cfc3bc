"""Requests for capacity plans from the page and the API. A process of their own answers them."""

from collections.abc import Callable
from dataclasses import asdict
from datetime import datetime
from typing import Any

from django.core.exceptions import ValidationError
from django.core.files.uploadedfile import UploadedFile

from core.imports.errors import Unreadable
from core.imports.tables import Options
from core.models import User
from planner.capacity.advice import Progress
from planner.capacity.answer import capacity_plan
from planner.capacity.company import Company
from planner.capacity.history import NO_HISTORY, past_runs
from planner.capacity.question import Question
from planner.models import CapacityPlan
from planner.simulation.replay.logs import read_log
from planner.simulation.services import simulate_next, simulation_ask


def capacity_plan_ask(
    question: Question, log: "UploadedFile[Any] | CapacityPlan | None", *, by: User | None, now: datetime
) -> CapacityPlan:
    """`log` is a file, an earlier plan whose log is used again, or None for the own history."""
    if log is None and not past_runs(now).exists():
        raise ValidationError({"log": NO_HISTORY})
    try:
        Company(question, now)  # What it lacks is said at once, while the form can still be corrected.
    except Unreadable as error:
        raise ValidationError(str(error)) from None
    return simulation_ask(CapacityPlan(question=asdict(question), asked_by=by, asked_at=now), log)


def answer_next(clock: Callable[[], datetime]) -> bool:
    """Answer the oldest queued question. Returns False if there is none."""
    return simulate_next(CapacityPlan.objects.all(), clock, _answer)


def _answer(asked: CapacityPlan, now: datetime, on_progress: Progress) -> dict[str, Any]:
    question = Question.from_json(asked.question)
    options = Options(date_order=question.date_order, decimal_mark=question.decimal_mark)
    log = read_log(asked.log_name, asked.log_path, options) if asked.log_digest else None
    return capacity_plan(question, log, now, on_progress)
