"""The state of planning, and plans as a user may see them."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django.db.models import Exists, QuerySet, Subquery

from core.models import User
from core.money import ZERO
from core.prepared import prepared
from core.slots import instant, slot_of, to_datetime
from fleet.models import Cluster, Pool, Purchase
from planner.dispatch.alarms import active_alarms
from planner.jobs.explanations import EXPLANATIONS
from planner.models import Alarm, Clock, Job, LaunchRules, Plan, ReplanRequest, Solve, StoredResult
from planner.plans.solver_lease import solver_is_alive
from planner.scheduling.diff import changes_between
from planner.scheduling.snapshot import Placement


@dataclass(frozen=True)
class Status:
    plan: Plan | None
    draft: Plan | None
    solve: Solve | None  # the one at work
    error: str
    is_waiting: bool
    solver_is_alive: bool
    slot: int
    results_version: str | None
    clusters: list[Cluster]
    alarms: QuerySet[Alarm]
    launches_stopped: bool
    lacks_rent_limit: bool  # while a back end that spends money has pools

    @property
    def version(self) -> str:
        """Changes when open pages are out of date: with each plan and slot, and with new stored results."""
        plans = (plan.pk if plan else 0 for plan in (self.plan, self.draft))
        return "-".join(map(str, [*plans, self.slot, self.results_version]))

    @property
    def latest_point(self) -> dict[str, Any] | None:
        if not (self.solve and self.solve.progress):
            return None
        seconds, cost, bound = self.solve.progress[-1]
        return {"seconds": seconds, "cost": cost, "bound": bound}

    @property
    def percent_done(self) -> int:
        point = self.latest_point
        planned = self.solve.planned_seconds if self.solve else 0
        return min(100, round(100 * point["seconds"] / planned)) if point and planned else 0


def planning_status(now: datetime) -> Status:
    """What planning is doing. Every page shows it, and asks for it again each second or two."""
    ended = prepared(Solve).filter(state__in=[Solve.State.DONE, Solve.State.FAILED])
    live = prepared(Plan).filter(state__in=[Plan.State.CURRENT, Plan.State.DRAFT]).order_by()
    plans = {plan.state: plan for plan in live}
    rented = Pool.objects.exclude(purchase=Purchase.OWN).filter(backend__is_enabled=True)
    rules = LaunchRules.objects.annotate(launches_rented=Exists(rented)).first()
    stored = StoredResult.objects.filter(name=EXPLANATIONS).values("version")  # They are stored last.
    clock = Clock.objects.values_list("ticked_at", Subquery(stored)).first()
    ticked_at, results_version = clock or (None, None)
    return Status(
        plan=plans.get(Plan.State.CURRENT),
        draft=plans.get(Plan.State.DRAFT),
        solve=prepared(Solve).filter(state__in=Solve.AT_WORK).first(),
        error=ended.values_list("error", flat=True).first() or "",
        is_waiting=prepared(ReplanRequest).exists(),
        solver_is_alive=solver_is_alive(now=now),
        clusters=list(prepared(Cluster).exclude(synced_at=None).defer("authority", "token")),
        alarms=active_alarms(),
        launches_stopped=bool(rules and rules.is_stopped),
        lacks_rent_limit=bool(rules and rules.launches_rented and not rules.has_rent_limit),
        slot=slot_of(instant(ticked_at or now)),
        results_version=results_version,
    )


def visible_plans(user: User) -> QuerySet[Plan]:
    """All plans for planners, and the published ones for others."""
    plans = Plan.objects.select_related("author")
    return plans if user.is_planner else plans.exclude(published_at=None)


def plan_before(plan: Plan) -> Plan | None:
    return Plan.objects.filter(pk__lt=plan.pk).exclude(published_at=None).first()


def plan_diff(old: Plan, new: Plan, user: User) -> dict[str, Any]:
    """What differs between two plans. A team lead gets only their own teams' jobs and money."""
    pools = {pool.pk: pool for pool in Pool.objects.select_related("site", "gpu_type")}
    changes = changes_between(old.version, new.version, lambda pk: pk not in pools or not pools[pk].is_own)
    changed = Job.objects.filter(pk__in=[change.job_id for change in changes]).order_by()
    if not user.sees_all_teams:
        changed = changed.filter(team__in=user.team_ids)
    names = dict(changed.values_list("pk", "name"))
    pool_names = {pk: str(pool) for pk, pool in pools.items()}

    def place(placement: Placement | None) -> dict[str, Any] | None:
        if placement is None:
            return None
        pool = pool_names.get(placement.pool_id, "A removed pool")
        return {"pool": pool, "start": to_datetime(placement.start), "cost": placement.whole_rent}

    rows: list[dict[str, Any]] = [
        {
            "job": change.job_id,
            "name": names[change.job_id],
            "labels": change.labels,
            "before": place(change.before),
            "after": place(change.after),
            "cost_change": change.cost_change,
        }
        for change in changes
        if change.job_id in names
    ]
    return {
        "old": old.pk,
        "new": new.pk,
        "moved": sum("moved" in row["labels"] for row in rows),
        "newly_rented": sum("newly rented" in row["labels"] for row in rows),
        "newly_late": sum("newly late" in row["labels"] for row in rows),
        "rent_change": sum((row["cost_change"] for row in rows), ZERO),
        "cost_change": new.cost - old.cost if user.sees_all_teams else None,
        "changes": rows,
    }
