"""Building, storing and publishing plans."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from decimal import Decimal

from django.db import transaction
from django.urls import reverse

from core import text
from core.errors import Conflict
from core.models import User
from core.money import format_money, to_cents, total
from core.prepared import prepared
from core.services import audit
from core.services.notifications import Message, notify
from core.slots import HOUR, to_datetime
from planner.engine import plan_to_dict
from planner.jobs.notifications import notify_teams, when
from planner.jobs.planned_fields import refresh_planned_fields
from planner.models import Plan
from planner.plans.bounds import bound_for, slot_prices
from planner.plans.models import pack
from planner.plans.overflow import mark_outside
from planner.plans.replan_requests import merge_causes, request_replan
from planner.runs.unit_of_work import advance_all, working_copy_at
from planner.scheduling import lateness, rent
from planner.scheduling.diff import Version, count_moves, last_stops
from planner.scheduling.explain import with_reasons
from planner.scheduling.lost_gpus import with_reinstated
from planner.scheduling.proposals import PauseProposal, propose_pauses
from planner.scheduling.recheck import CheckedPlan, recheck
from planner.scheduling.rent_offers import offer_pauses
from planner.scheduling.run_state import JobNotice
from planner.scheduling.scenario_builder import PlanningProblem
from planner.scheduling.search import SolveResult
from planner.scheduling.snapshot import Placements, Snapshot
from planner.teams.services import warn_of_budgets

MAX_HISTORY_POINTS = 200


def build_plan(checked: CheckedPlan, answer: SolveResult) -> Plan:
    """An unsaved draft. It takes seconds for a large plan, and needs no lock."""
    if checked.score.violations:
        raise ValueError(f"The checker refuses the plan: {checked.score.violations[0]}")
    problem, score = checked.problem, checked.score
    snapshot = problem.snapshot
    placements = {
        job_id: replace(each, whole_rent=rent.rent_under(snapshot.jobs[job_id], each, snapshot))
        for job_id, each in with_reasons(problem, checked.placements).items()
    }
    bound = bound_for(problem.data, answer)
    late = lateness.late_jobs(problem, placements, score)
    shortfalls = lateness.far_shortfalls(problem, placements).items()
    version = Version(placements, snapshot.jobs, late, last_stops(snapshot))
    current = Plan.objects.current()
    history = answer.result.history[:: len(answer.result.history) // MAX_HISTORY_POINTS + 1]
    plan = Plan(
        state=Plan.State.DRAFT,
        starts_at=to_datetime(problem.horizon.start),
        ends_at=to_datetime(problem.horizon.end),
        currency=snapshot.currency,
        cost=_cents(score.cost),
        rent=to_cents(total(placement.whole_rent for placement in placements.values())),
        horizon_rent=_cents(score.spend),
        lower_bound=None if bound is None else _cents(bound),
        gap=replace(answer.result, score=score, lower_bound=bound).gap,
        jobs_placed=len(checked.slot_placements),
        jobs_waiting=len(problem.scenario.jobs) - len(checked.slot_placements),
        jobs_outside=len(problem.outside),
        pools_outside=problem.pools_outside,
        jobs_late=len(late),
        jobs_moved=count_moves(current.version, version) if current else 0,
        seconds=answer.result.seconds,
        packed_scenario=pack(problem.data),
        packed_answer=pack(
            {
                "plan": plan_to_dict(checked.slot_placements, bound, is_priced=problem.scenario.is_priced),
                "bookings": [placement.to_json() for placement in placements.values()],
                "considered": [[job.id, job.revision] for job in snapshot.jobs.values()],
                "late": late,
                "later_rents": [[pk, str(each.rent)] for pk, each in shortfalls if not each.is_late],
                "stopped": list(version.stopped.items()),
                "outside": sorted(problem.outside),
                "first_slot": answer.problem.scenario.now,
                "proposals": [proposal.to_json() for proposal in _proposals(problem, placements)],
                "slot_prices": slot_prices(answer),
                "history": [[round(point.seconds, 2), point.cost, point.lower_bound] for point in history],
            }
        ),
    )
    plan.placements  # noqa: B018 - parsed now, and not under the lock
    return plan


def plan_store(plan: Plan, snapshot: Snapshot, *, cause: str, author: User | None) -> None:
    """Save it as the current plan, or as the draft when planners review first. The caller holds the lock."""
    if (latest := prepared(Plan).first()) and latest.published_at is None:
        # It also answers what the unpublished drafts before it did.
        cause = "; ".join(merge_causes(f"{latest.cause}; {cause}".split("; ")))
    had_draft = Plan.objects.filter(state=Plan.State.DRAFT).update(state=Plan.State.DISCARDED)
    plan.made_at = to_datetime(snapshot.now)
    plan.cause = cause[:500]
    plan.author = author
    plan.save()
    if not snapshot.rules.review_first:
        _make_current(plan, snapshot, by=None)
    elif not had_draft:
        notify([Message("A draft plan waits for review", reverse("plan-list"), cause)], now=plan.made_at)


def draft_publish(plan: Plan, *, by: User | None, now: datetime) -> None:
    """Make the draft current. If it no longer fits the facts, asks for a new one and raises Conflict."""
    with transaction.atomic():
        snapshot = advance_all(now)
        _require_draft(plan)
        if not recheck(snapshot, plan.placements, plan.considered).unplaceable:
            _make_current(plan, snapshot, by=by)
            audit.log(plan, "published", by=by)
            return
        plan.state = Plan.State.DISCARDED
        plan.save(update_fields=["state"])
        request_replan("The draft was out of date", by=by, now=now, at_once=True)
    message = "This draft no longer fits what has happened since. A new one is being made."
    raise Conflict(message, code="stale")


def draft_discard(plan: Plan, *, by: User | None, now: datetime) -> None:
    """Discard the draft. Jobs that the current plan does not have cannot start, so they get another."""
    with working_copy_at(now) as working:
        _require_draft(plan)
        plan.state = Plan.State.DISCARDED
        plan.save(update_fields=["state"])
        audit.log(plan, "discarded", by=by)
        current = Plan.objects.current()
        known = current.considered if current else frozenset()
        if any(job.is_waiting and (job.id, job.revision) not in known for job in working.jobs.values()):
            request_replan("Jobs wait for a published plan", by=by, now=now)


def _require_draft(plan: Plan) -> None:
    plan.refresh_from_db(fields=["state"])
    if plan.state != Plan.State.DRAFT:
        raise Conflict(f"{plan} is not a draft any more: it is {plan.state}.", code="stale")


def _make_current(plan: Plan, before: Snapshot, *, by: User | None) -> None:
    earlier = Plan.objects.current()
    Plan.objects.filter(state=Plan.State.CURRENT).update(state=Plan.State.SUPERSEDED)
    plan.state = Plan.State.CURRENT
    plan.published_at = to_datetime(before.now)
    plan.published_by = by
    plan.save(update_fields=["state", "published_at", "published_by"])
    after = replace(
        before,
        placements=plan.placements,
        late_in_plan=frozenset(plan.late_jobs),
        later_rents=plan.later_rents,
    )
    known = [job.id for job in after.jobs.values() if (job.id, job.revision) in plan.considered]
    # A shorter horizon drops the jobs that begin beyond it, and that is no move.
    inside = [job_id for job_id in known if after.jobs[job_id].release < plan.ends_at.timestamp()]
    newly_late = refresh_planned_fields(after, known, states_changed=False)
    notify_teams(after, [*newly_late, *_moves(with_reinstated(before), after, inside)])
    mark_outside(plan.outside_jobs, after)
    warn_of_budgets(after)
    notify(_planner_messages(plan, earlier, before, after), now=plan.published_at)


def _moves(before: Snapshot, after: Snapshot, job_ids: list[int]) -> Iterator[JobNotice]:
    for job in (after.jobs[job_id] for job_id in job_ids):
        old, new = before.placement_of(job), after.placement_of(job)
        if old and new is None:
            detail = f"It was to start {when(after, old.start)}, and now has no planned start."
            yield JobNotice(job.id, "lost its place in the plan", detail)
        elif old and new and abs(new.start - old.start) > HOUR:
            detail = f"It was to start {when(after, old.start)}, and now starts {when(after, new.start)}."
            yield JobNotice(job.id, "was moved", detail)


def _proposals(problem: PlanningProblem, placements: Placements) -> list[PauseProposal]:
    """At most one for a job. An offer also meets the deadline, and says what it saves."""
    found = [*propose_pauses(problem, placements), *offer_pauses(problem, placements)]
    return list({proposal.job_id: proposal for proposal in found}.values())


def _planner_messages(
    plan: Plan, earlier: Plan | None, before: Snapshot, after: Snapshot
) -> Iterator[Message]:
    asked = {job.id for job in before.jobs.values() if rent.needs_approval(job, before)}
    waiting = (job.id for job in after.jobs.values() if rent.needs_approval(job, after))
    if new := [rent.rent_of(after.jobs[job_id], after) for job_id in waiting if job_id not in asked]:
        amount = format_money(total(new), after.currency)
        title = f"Rent of {amount} for {text.count(len(new), 'job')} waits for approval"
        yield Message(title, reverse("do-next"))
    proposed = {proposal.job_id for proposal in earlier.proposals} if earlier else set()
    for proposal in plan.proposals:
        if proposal.job_id not in proposed and (job := after.jobs.get(proposal.job_id)):
            saved = f"{after.money(proposal.saving)} of the rent of " if proposal.saving else ""
            title = f"Pausing {text.count(len(proposal.pause), 'job')} would save {saved}{job.name}"
            yield Message(title, reverse("do-next"))


def _cents(amount: float) -> Decimal:
    return Decimal(f"{max(0.0, amount):.2f}")
