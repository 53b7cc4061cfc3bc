"""Asking and answering what-ifs. They read a snapshot, and write nothing but their own row."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from decimal import ROUND_CEILING, Decimal
from typing import Any

from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from core.errors import Conflict
from core.models import Installation, User
from core.money import to_cents
from core.services import changes
from core.slots import day_of, midnight
from core.tasks import nudge
from fleet.models import FleetDefaults
from planner.engine import check
from planner.models import PlanningRules, WhatIf
from planner.planning import what_if
from planner.planning.facts import Booking, Snapshot
from planner.planning.figures import period_of
from planner.planning.problem import build_problem
from planner.planning.search import Effort, search
from planner.selectors.snapshots import period_snapshot

logger = logging.getLogger(__name__)

LEASE = timedelta(minutes=1)
MAX_SECONDS = 5  # for each plan; a chart of budgets makes seven
MAX_WAITING = 20
BUDGET_SHARES = (0, 0.2, 0.4, 0.6, 0.8)


@transaction.atomic
def what_if_ask(question: WhatIf, *, by: User | None, now: datetime | None = None) -> WhatIf:
    from planner.tasks import answer_what_ifs  # The tasks import the services.

    if WhatIf.objects.filter(state=WhatIf.State.QUEUED).count() >= MAX_WAITING:
        raise Conflict(f"{MAX_WAITING} what-ifs are waiting already, which is the limit.", code="limit")
    question.asked_by, question.asked_at, question.racks = by, now or timezone.now(), question.racks or 0
    question.full_clean()
    question.question = question.in_words(Installation.load().currency)[:500]
    question.save()
    changes.log(question, "asked", by=by)
    nudge(answer_what_ifs)
    return question


def answer_next(clock: Callable[[], datetime], *, iterations: int | None = None) -> bool:
    """False when none is waiting."""
    abandoned = Q(state=WhatIf.State.SOLVING, heartbeat_at__lt=clock() - LEASE)
    waiting = WhatIf.objects.filter(Q(state=WhatIf.State.QUEUED) | abandoned)
    question = waiting.order_by("pk").first()
    if question is None:
        return False
    row = WhatIf.objects.filter(pk=question.pk)
    if waiting.filter(pk=question.pk).update(state=WhatIf.State.SOLVING, heartbeat_at=clock()):
        # One thread leaves a core for live planning.
        effort = Effort(min(MAX_SECONDS, PlanningRules.load().solve_seconds), iterations, threads=1)
        try:
            answer = _answer(question, clock(), _Trials(effort, lambda: row.update(heartbeat_at=clock())))
        except Exception as error:
            logger.exception("A what-if failed")
            row.update(state=WhatIf.State.FAILED, error=(str(error) or type(error).__name__)[:500])
        else:
            row.update(state=WhatIf.State.DONE, answer=answer)
    return True


@dataclass
class _Trials:
    effort: Effort
    heartbeat: Callable[[], object]

    def plan(self, snapshot: Snapshot, start_from: Iterable[Booking]) -> tuple[dict[str, Any], list[Booking]]:
        """The figures of the best plan for a snapshot, free of promises, and its bookings."""
        self.heartbeat()
        problem = build_problem(replace(snapshot, bookings={}))
        bookings = search(problem, self.effort, start_from).bookings
        score = check(problem.scenario, problem.placements(bookings.values()))
        start = midnight(day_of(snapshot.now, snapshot.zone), snapshot.zone)
        today = period_of(replace(snapshot, bookings=bookings), start, problem.horizon.midnights[0]).figures()
        figures = {
            "cost": f"{score.cost:.2f}",
            "rent": f"{score.cost - score.undone_value:.2f}",
            "late": len(score.late_jobs),
            "waiting": sum(int(job.id) not in bookings for job in problem.scenario.jobs),
            "own_busy_today": today.own_busy,
            "rent_today": str(to_cents(today.spend)),
            "work_today": round(today.work_done),
            "experiments_today": today.experiments_done,
        }
        return figures, list(bookings.values())


def _answer(question: WhatIf, now: datetime, trials: _Trials) -> dict[str, Any]:
    zone = Installation.load().zone
    today = day_of(int(now.timestamp()), zone)
    live = period_snapshot(now, midnight(today, zone), midnight(today, zone, 1))
    snapshot = what_if.changed(live, _changes(question))
    baseline, bookings = trials.plan(live, live.bookings.values())
    changed, bookings = (baseline, bookings) if snapshot == live else trials.plan(snapshot, bookings)
    answer = {"currency": live.currency, "as_of": now.isoformat(), "baseline": baseline, "changed": changed}
    return answer | ({"budgets": _budgets(snapshot, bookings, trials)} if question.compare_budgets else {})


def _budgets(snapshot: Snapshot, bookings: list[Booking], trials: _Trials) -> list[dict[str, Any]]:
    """From what started jobs cost today up to what a plan without a budget would spend."""
    unlimited, bookings = trials.plan(what_if.with_budget(snapshot, None), bookings)
    today = day_of(snapshot.now, snapshot.zone)
    started = period_of(
        replace(snapshot, bookings={}), midnight(today, snapshot.zone), midnight(today, snapshot.zone, 1)
    )
    least, most = started.figures().spend, Decimal(unlimited["rent_today"])
    rows = [unlimited | {"budget": None}]
    budgets = {
        (least + (most - least) * Decimal(str(share))).quantize(1, ROUND_CEILING) for share in BUDGET_SHARES
    }
    for budget in sorted(budgets, reverse=True) if most > least else ():
        figures, bookings = trials.plan(what_if.with_budget(snapshot, budget), bookings)
        rows.insert(0, figures | {"budget": str(budget)})
    return rows


def _changes(question: WhatIf) -> what_if.Changes:
    return what_if.Changes(
        racks_pool_id=question.racks_pool_id,
        racks=question.racks,
        gpus_per_rack=FleetDefaults.load().gpus_per_rack,
        lost_site_id=question.lost_site_id,
        priced_pool_id=question.priced_pool_id,
        price_per_gpu_hour=question.price_per_gpu_hour,
        demand_percent=question.demand_percent,
        daily_rent_budget=question.daily_rent_budget,
    )
