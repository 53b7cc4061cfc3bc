"""Asking and answering what-ifs. They read a snapshot, and write nothing but their own row."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from decimal import Decimal
from functools import cached_property
from typing import Any

from django.db import transaction
from django.db.models import Q, QuerySet
from django.utils import timezone

from core.errors import Conflict
from core.leases import work_off_next
from core.models import Installation, User
from core.money import to_cents
from core.queues import enqueue_on_commit
from core.services import audit
from core.slots import day_of, instant, midnight, to_datetime
from fleet.dominated_pools import PoolFilter
from fleet.models import FleetDefaults, Pool
from fleet.snapshot import Fleet
from planner.engine import Score, check
from planner.models import Plan, PlanningRules, WhatIf
from planner.plans.snapshots import period_snapshot
from planner.scheduling import what_if
from planner.scheduling.added_gpus import AddedGpus
from planner.scheduling.diff import Version, changes_between, last_stops
from planner.scheduling.kpis import Figures, Period, period_of, replayed, rewound
from planner.scheduling.lateness import late_jobs
from planner.scheduling.recheck import recheck
from planner.scheduling.scenario_builder import PlanningProblem, build_problem
from planner.scheduling.search import SolveLimits, search
from planner.scheduling.snapshot import Placement, Snapshot
from planner.simulation.additions import gpu_model, site_in
from planner.simulation.what_if_costs import FixedCosts, WhatIfCosts

MAX_SECONDS = 5  # for each plan; a chart of budgets makes seven
MAX_WAITING = 20
MAX_JOBS_NAMED = 200
BUDGET_PERCENTS = (0, 20, 40, 60, 80)  # of the rent without a budget


@transaction.atomic
def what_if_ask(question: WhatIf, *, by: User | None, now: datetime | None = None) -> WhatIf:
    if WhatIf.objects.filter(state=WhatIf.State.QUEUED).count() >= MAX_WAITING:
        raise Conflict(f"{MAX_WAITING} what-ifs are waiting already, which is the limit.", code="limit")
    question.asked_by, question.asked_at = by, now or timezone.now()
    question.racks = question.racks or 0
    question.full_clean()
    question.question = question.describe(Installation.load().currency)[:500]
    question.save()
    audit.log(question, "asked", by=by)
    enqueue_on_commit("planner.tasks.answer_what_ifs")
    return question


def answer_next(clock: Callable[[], datetime], *, iterations: int | None = None) -> bool:
    """Answer the oldest queued what-if. Returns False if there is none."""

    def answer(question: WhatIf, claimed: QuerySet[WhatIf]) -> dict[str, Any]:
        # One thread leaves a core for live planning.
        limits = SolveLimits(min(MAX_SECONDS, PlanningRules.load().solve_seconds), iterations, threads=1)
        return {"answer": _answer(question, clock(), limits)}

    return work_off_next(WhatIf.objects.all(), WhatIf.State.SOLVING, clock, answer)


@dataclass(frozen=True)
class _Variant:
    """A plan for a snapshot, scored as a live plan is."""

    problem: PlanningProblem
    placements: Mapping[int, Placement]

    @cached_property
    def score(self) -> Score:
        return check(self.problem.scenario, self.problem.slot_placements(self.placements.values()))

    @cached_property
    def late(self) -> frozenset[int]:
        return frozenset(late_jobs(self.problem, self.placements, self.score))

    def figures(self, today: Figures) -> dict[str, Any]:
        return {
            "late": len(self.late),
            "own_busy_today": today.own_busy,
            "rent_today": str(to_cents(today.spend)),
            "work_today": round(today.work_done),
            "experiments_today": today.experiments_done,
        }

    def figures_from_now(self, fixed: FixedCosts) -> dict[str, Any]:
        problem, score = self.problem, self.score
        today = _today(replace(problem.snapshot, placements=self.placements, late_in_plan=self.late))
        waiting = sum(int(job.id) not in self.placements for job in problem.scenario.jobs)
        return {
            **fixed.with_plan(score),
            **self.figures(today.figures()),
            "cost": f"{score.cost:.2f}",
            "rent": f"{score.spend:.2f}",
            "waiting": waiting + len(problem.outside),
        }

    def place_of(self, job_id: int) -> dict[str, Any] | None:
        if (placement := self.placements.get(job_id)) is None:
            return None
        pool = self.problem.snapshot.fleet.pools[placement.pool_id]
        return {"pool": pool.name, "start": to_datetime(placement.start).isoformat()}


def _plan(problem: PlanningProblem, limits: SolveLimits, start_from: Mapping[int, Placement]) -> _Variant:
    answer = search(problem, limits, start_from.values())
    return _Variant(answer.problem, answer.placements)


def _today(snapshot: Snapshot) -> Period:
    today = day_of(snapshot.now, snapshot.zone)
    return period_of(snapshot, midnight(today, snapshot.zone), midnight(today, snapshot.zone, 1))


def _answer(question: WhatIf, now: datetime, limits: SolveLimits) -> dict[str, Any]:
    zone = Installation.load().zone
    today = day_of(instant(now), zone)
    priced, lost = question.priced_pool_id or 0, question.lost_site_id or 0
    affected_pools = frozenset(Pool.objects.filter(Q(pk=priced) | Q(site=lost)).values_list("pk", flat=True))
    wanted = PoolFilter(pools=frozenset({priced}), unreliable_pools=affected_pools)
    plan = Plan.objects.current()
    live = period_snapshot(now, midnight(today, zone), midnight(today, zone, 1), plan=plan, wanted=wanted)
    baseline = changed = _baseline(live, plan, limits)
    live = replace(live, placements=baseline.placements)
    changes = _changes(question, live.fleet)
    snapshot = what_if.changed(live, changes)
    if snapshot != live:
        changed = _plan(build_problem(snapshot), limits, baseline.placements)
    affected = _affected_jobs(baseline, changed)
    end = max(baseline.problem.horizon.end, changed.problem.horizon.end)
    costs = WhatIfCosts(live, changes, live.now, end)
    answer = {
        "currency": live.currency,
        "as_of": now.isoformat(),
        "until": to_datetime(end).isoformat(),
        "baseline": baseline.figures_from_now(costs.baseline),
        "changed": changed.figures_from_now(costs.changed(baseline.placements, changed.placements)),
        "notes": costs.notes,
        "affected": len(affected),
        "jobs": affected[:MAX_JOBS_NAMED],
    }
    if not question.compare_budgets:
        return answer
    of_today = WhatIfCosts(live, changes, midnight(today, zone), midnight(today, zone, 1)).changed()
    return answer | {"budgets": _budgets(snapshot, changed, limits, of_today.total)}


def _baseline(live: Snapshot, plan: Plan | None, limits: SolveLimits) -> _Variant:
    """The live plan as it is. If that is out of date, the plan that would follow it."""
    waiting = {(job.id, job.revision) for job in live.jobs.values() if job.is_waiting}
    if plan and waiting <= plan.considered:
        checked = recheck(live, live.placements, waiting)
        if not (checked.unplaceable or checked.score.violations):
            return _Variant(replace(checked.problem, snapshot=live), checked.placements)
    return _plan(build_problem(live), limits, live.placements)


def _affected_jobs(baseline: _Variant, changed: _Variant) -> list[dict[str, Any]]:
    """The jobs whose placements differ, newly late ones first. One that more demand adds has no id."""
    snapshot = changed.problem.snapshot
    known = [job.id for job in snapshot.jobs.values() if job.is_open]
    old = Version(baseline.placements, known, baseline.late, last_stops(baseline.problem.snapshot))
    new = Version(changed.placements, known, changed.late, last_stops(snapshot))
    return [
        {
            "id": change.job_id if change.job_id > 0 else None,
            "name": snapshot.jobs[change.job_id].name,
            "changes": list(change.labels),
            "before": baseline.place_of(change.job_id),
            "after": changed.place_of(change.job_id),
        }
        for change in changes_between(old, new, lambda pool: not snapshot.fleet.pools[pool].is_own)
    ]


def _budgets(
    snapshot: Snapshot, variant: _Variant, limits: SolveLimits, fixed_cost: Decimal
) -> list[dict[str, Any]]:
    """Today's figures under several rent budgets. Each covers a whole day, so it plans from midnight."""
    day = _today(snapshot)

    def row(budget: Decimal | None) -> dict[str, Any]:
        nonlocal variant  # Each plan starts from the one before it.
        problem = rewound(day, what_if.with_budget(snapshot, budget))
        variant = _plan(problem, limits, variant.placements)
        today = replayed(day, variant.problem, variant.placements).figures()
        return variant.figures(today) | {
            "cost": str(to_cents(today.total_cost)),
            "full_cost": str(to_cents(today.total_cost) + fixed_cost),
            "budget": None if budget is None else str(budget),
        }

    rows = [row(None)]
    most = Decimal(rows[0]["rent_today"])
    # Rounded to two significant digits.
    budgets = {Decimal(int(Decimal(f"{most * share / 100:.2g}"))) for share in BUDGET_PERCENTS}
    for budget in sorted(budgets, reverse=True) if most else ():
        rows.insert(0, row(budget))
    return rows


def _added_gpus(question: WhatIf, fleet: Fleet) -> AddedGpus | None:
    if not question.added_gpus:
        return None
    if question.added_gpu_type is None:
        raise ValueError("Its GPU type has been deleted.")
    is_bought = question.added_purchase == WhatIf.Purchase.BOUGHT
    return AddedGpus(
        question.added_gpus,
        gpu_model(question.added_gpu_type),
        site_in(fleet, question.added_site, is_bought=is_bought, region=question.added_region),
        question.added_price_per_gpu_hour,
        is_on_demand=question.added_purchase == WhatIf.Purchase.ON_DEMAND,
    )


def _changes(question: WhatIf, fleet: Fleet) -> what_if.Changes:
    defaults = FleetDefaults.load()
    return what_if.Changes(
        racks_pool_id=question.racks_pool_id,
        racks=question.racks,
        gpus_per_rack=defaults.gpus_per_rack,
        gpus_per_node=defaults.gpus_per_node,
        added=_added_gpus(question, fleet),
        lost_site_id=question.lost_site_id,
        priced_pool_id=question.priced_pool_id,
        price_per_gpu_hour=question.price_per_gpu_hour,
        demand_percent=question.demand_percent,
        daily_rent_budget=question.daily_rent_budget,
    )
