"""What people decide over the plan: pins, proposed pauses, and answers to action items."""

import re
from collections.abc import Collection, Sequence
from datetime import datetime
from decimal import Decimal

from django.core.exceptions import ValidationError
from django.db.models import Q, QuerySet

from core.errors import Conflict
from core.models import User
from core.queues import enqueue_on_commit
from core.services import audit
from core.slots import FOREVER, HOUR, SLOT, instant, round_up, to_datetime
from fleet.models import Pool
from planner.dispatch.spending import alarm_on_rise
from planner.jobs.access import require_may_change
from planner.jobs.models import PLANNED
from planner.jobs.notifications import tell_owners
from planner.models import Job, Plan
from planner.plans.replan_requests import request_replan
from planner.runs.unit_of_work import working_copy_at
from planner.scheduling import rent, run_events
from planner.scheduling.action_items import POSTPONE_HOURS, Action, ActionItem, due_actions
from planner.scheduling.advance import commit
from planner.scheduling.eligibility import blocker
from planner.scheduling.pins import pin_blocker
from planner.scheduling.rent_offers import take_offer
from planner.scheduling.run_state import JobNotice, WorkingCopy
from planner.scheduling.scenario_builder import build_problem
from planner.states import JobState, RunState, Trust

MOST_RENT = Decimal(10**18)


def job_pin(job: Job, *, pool: Pool | None, start: datetime | None, by: User | None, now: datetime) -> None:
    """Pin a waiting job to a pool, a start or both. With neither, remove its pin."""
    with working_copy_at(now, by=by, pool=pool) as working:
        live = working.jobs.get(job.pk)
        if live is None or not live.is_waiting:
            raise Conflict("Only a single job that is waiting can be pinned.", code="not_waiting")
        at = instant(start) if start else None
        if at and live.throughput is not None:
            raise ValidationError({"start": "Online inference starts when its profile says."})
        if at and (at % SLOT or at <= working.before.now or at < live.release):
            message = "Choose a quarter hour that lies ahead, after the job's earliest start."
            raise ValidationError({"start": message})
        working.edit_job(job.pk, pinned_pool_id=pool.pk if pool else None, pinned_start=at)
        if pool and (reason := blocker(working.jobs[job.pk], working.fleet, instant(now))):
            raise ValidationError({"pool": f"The job cannot run there. {reason}"})
        working.void_placement(job.pk)
        if at and (reason := pin_blocker(build_problem(working.snapshot()), job.pk)):
            raise ValidationError({"start": f"The job cannot start then. {reason}"})
        action, cause = ("pinned", "A job was pinned") if pool or start else ("unpinned", "A pin was removed")
        audit.log(job, action, by=by, after={"pool": str(pool), "start": start})
        tell_owners([job], f"was {action}", by=by, now=now)
        request_replan(cause, by=by, now=now, at_once=True)
    job.refresh_from_db()


def proposal_answer(
    job: Job, *, accept: bool, pause: Collection[int] = (), by: User | None, now: datetime
) -> None:
    """Answers the current plan's proposal to pause other jobs for this one. `pause` are those agreed to."""
    with working_copy_at(now, by=by) as working:
        plan = Plan.objects.current()
        live = working.jobs.get(job.pk)
        proposal = next((each for each in plan.proposals if each.job_id == job.pk), None) if plan else None
        if proposal is None or live is None or not (live.is_waiting or proposal.saving):
            raise Conflict("This proposal no longer stands.", code="stale")
        if accept and not set(proposal.pause) <= set(pause):
            message = "The proposal has changed, and pauses other jobs. Nothing is paused."
            raise Conflict(message, code="stale")
        action = "pause accepted" if accept else "pause declined"
        audit.log(job, action, by=by, after={"pause": proposal.pause})
        if not accept:
            Job.objects.filter(pk=job.pk).update(declined_pauses=True)
            return
        if proposal.saving:
            take_offer(working, proposal)
            enqueue_on_commit("planner.tasks.dispatch")
            request_replan("Jobs were paused in place of a rent", by=by, now=now, at_once=True)
            return
        next_slot = round_up(working.before.now + 1)
        for job_id in proposal.pause:
            if job_id in working.jobs and working.jobs[job_id].state == JobState.RUNNING:
                working.stop_at(job_id, next_slot, "A planner paused it for urgent work")
                detail = "It makes room for urgent work, and goes on later."
                working.notices.append(JobNotice(job_id, "will be paused", detail))
        request_replan("A pause for urgent work was accepted", by=by, now=now, at_once=True)


def action_item_resolve(key: str, *, done: bool, by: User, now: datetime) -> ActionItem:
    return action_items_resolve([key], done=done, by=by, now=now)[0]


def action_items_resolve(keys: Sequence[str], *, done: bool, by: User, now: datetime) -> list[ActionItem]:
    """Mark all the items as done or declined, or none of them. Done does not approve a rent."""
    job_ids = {int(found[1]) for key in keys if (found := re.match(r"[a-z]+-([0-9]{1,17})-", key))}
    with working_copy_at(now, by=by, also_jobs=job_ids) as working:
        snapshot = working.snapshot()
        items = due_actions(snapshot, 0, FOREVER)
        visible = {item.key: item for item in items if by.sees_team(item.job.team_id)}
        if len(job_ids) < len(keys) or not visible.keys() >= set(keys):
            raise Conflict("This step has changed, or is no longer in the plan.", code="stale")
        items = [visible[key] for key in keys]
        jobs = Job.objects.in_bulk(job_ids)
        for item in items:
            require_may_change(by, jobs[item.job.id])
            if done and item.run.is_open and rent.needs_approval(item.job, snapshot):
                raise Conflict("This rent waits for a planner's approval.", code="needs_approval")
            if not item.is_next:
                raise Conflict("An earlier step of this job comes first.", code="not_next")
            if not done and item.job.pinned_start and not by.is_planner:
                raise Conflict("A planner has pinned this start. Ask them to remove the pin.", code="pinned")
            answer = _carry_out if done else _decline
            answer(working, item, "Marked as done" if done else "Declined")
            audit.log(jobs[item.job.id], f"{item.action} {'done' if done else 'declined'}", by=by)
        headline = "had a step marked as done" if done else "had a step declined"
        detail = f"{items[0].sentence}. {'' if done else items[0].effect_of_declining}"
        tell_owners(jobs.values(), headline, detail, by=by, now=now)
        if not done:
            request_replan("A step was declined", by=by, now=now, at_once=True)
        elif any(item.at > instant(now) and item.action != Action.RENT for item in items):
            request_replan("A step was done early", by=by, now=now, at_once=True)
    return items


def with_declines(job: Job, now: datetime) -> QuerySet[Job]:
    """The job, or those of its group, on which a declined step or proposal still has an effect."""
    own = Q(group=job) if job.is_group else Q(pk=job.pk)
    waiting = Job.objects.filter(PLANNED, own, state=JobState.WAITING)
    return waiting.filter(Q(held_until__gt=now) | Q(declined_pauses=True) | ~Q(declined_pools=[]))


def declines_undo(job: Job, *, by: User | None, now: datetime) -> None:
    """Let the job, or all of its group, use every pool again and start at once."""
    require_may_change(by, job)
    with working_copy_at(now, by=by) as working:
        job_ids = [each.pk for each in with_declines(job, now) if working.jobs[each.pk].is_waiting]
        if not job_ids:
            raise Conflict("Nothing that was declined holds this job back.", code="stale")
        Job.objects.filter(pk__in=job_ids).update(held_until=None, declined_pauses=False)
        for job_id in job_ids:
            working.edit_job(job_id, declined_pools=frozenset())
            working.void_placement(job_id)
        audit.log(job, "decline undone", by=by)
        tell_owners([job], "had a decline undone", by=by, now=now)
        request_replan("A decline was undone", by=by, now=now, at_once=True)


def _carry_out(working: WorkingCopy, item: ActionItem, cause: str) -> None:
    job_id, run = item.job.id, item.run
    now = working.before.now
    if item.action == Action.RENT:
        if item.job.is_waiting:
            run = commit(working, working.before.placements[job_id], now, cause)[0]
        run_events.confirm(working, run, cause, with_end=False)
    elif item.action == Action.START:
        if run.state in (RunState.QUEUED, RunState.PROVISIONING):
            run_events.started(working, job_id, cause, now)
        else:
            run_events.confirm(working, run, cause, with_end=False)
    elif not run.is_open:
        run_events.confirm(working, run, cause)
    elif run.completes:
        run_events.finished(working, job_id, cause, now)
    else:
        run_events.paused(working, job_id, cause, now)


def _decline(working: WorkingCopy, item: ActionItem, cause: str) -> None:
    job, run = item.job, item.run
    if item.action in (Action.PAUSE, Action.RELEASE):
        with alarm_on_rise(working, job.id):
            if run.completes:
                run_events.needs_longer(working, job.id, cause, POSTPONE_HOURS)
            else:
                run_events.keep_running(working, job.id, cause)
        return
    if run.id and (run.trust == Trust.ASSUMED or run.state == RunState.PROVISIONING):
        run_events.dismiss(working, run, cause)
    working.void_placement(job.id)
    if item.action == Action.RENT:
        working.edit_job(job.id, declined_pools=job.declined_pools | {item.pool.id})
    else:
        working.edit_job(job.id, pinned_start=None)
        until = max(working.before.now, run.start) + POSTPONE_HOURS * HOUR
        Job.objects.filter(pk=job.id).update(held_until=to_datetime(until))
