"""What becomes of a run and its job once the release is confirmed."""

from datetime import timedelta

from django.db.models import Q

from core.slots import Instant, instant, to_datetime
from fleet.models import Purchase
from fleet.services.backends import pool_suspend
from planner.dispatch import prices, spot
from planner.dispatch.alarms import alarm_raise, alarms_clear
from planner.dispatch.causes import AS_PLANNED
from planner.dispatch.create import withdraw
from planner.dispatch.holds import refusal_subject
from planner.dispatch.run_results import CLOCK_SKEW_SECONDS
from planner.logs.selectors import last_lines
from planner.models import Job, Launch, LaunchRules
from planner.scheduling import run_events
from planner.scheduling.run_state import JobNotice, WorkingCopy
from planner.scheduling.snapshot import RunSnapshot
from planner.states import Ending, JobState, RunState

# Another team's launch that ended alike within this time shows that the fault is the pool's.
SHARED_FAULT_WINDOW = timedelta(minutes=30)
FAILURES = (Ending.FAILED, Ending.LOST)
FINAL = (Ending.REJECTED, Ending.UNSAVED, Ending.TIME_LIMIT, Ending.DEADLINE)
POOL_FAULTS = (Ending.NO_CAPACITY, Ending.NO_ANSWER, Ending.NEEDS_ADMIN, Ending.MISMATCH)
# A program that never began is safe to try again, whatever the job says.
ATTEMPTS_TO_BEGIN = 3
NO_PROGRESS = "It was rented several times in a row and kept no work, so it is not tried again."


def close_run(working: WorkingCopy, run: RunSnapshot, launch: Launch, rules: LaunchRules) -> None:
    ending = Ending(launch.ending)
    now = working.before.now
    at = max(run.start + 1, min(now, instant(launch.released_at or launch.created_at)))
    cause = launch.cause
    run = working.edit_run(run, end_confirmed=True)
    if ending == Ending.COMPLETED:  # The fast path hands its GPUs on, and the next slot's plan follows.
        run_events.finished(working, run.job_id, "Its output and marker exist, and it is released", at)
        return
    working.reasons_to_replan.append("A launched job has ended")
    if ending == Ending.ALREADY_COMPLETE:
        withdraw(working, run, cause)
        working.close_job(run.job_id, JobState.COMPLETED, now)
        working.notices.append(JobNotice(run.job_id, "finished", f"{cause}."))
        return
    why_no_retry = _why_no_retry(launch, now)
    if ending == Ending.CANCELLED:
        _stop(working, run, launch, at, cause, RunState.CANCELLED)
        working.close_job(run.job_id, JobState.CANCELLED, now)
    elif why_no_retry:
        _stop(working, run, launch, at, cause, RunState.FAILED)
        working.close_job(run.job_id, JobState.FAILED, now)
        working.notices.append(JobNotice(run.job_id, "failed", f"{cause}. {why_no_retry}{_quote(launch)}"))
    else:
        loss = _stop(working, run, launch, at, cause, RunState.RETRYABLE)
        if ending == Ending.PAUSED and not loss and launch.detail != AS_PLANNED:
            detail = f"{launch.detail.rstrip('.')}. No work is lost, and it goes on from its checkpoint."
            working.notices.append(JobNotice(run.job_id, "was paused", detail))
        elif ending != Ending.PAUSED or loss:
            working.notices.append(_retry_notice(launch, cause, loss))
    _avoid_repeat(working, run, launch, cause, rules)
    if why_no_retry == NO_PROGRESS and ending != Ending.CANCELLED:
        text = f"{launch.job}: {cause}. {why_no_retry}"
        alarm_raise(f"launch {launch.pk} fruitless", text, launch.get_absolute_url(), now=to_datetime(now))


def _retry_notice(launch: Launch, cause: str, loss: str) -> JobNotice:
    headline = "was interrupted" if launch.has_begun else "was not launched"
    is_too_costly = launch.ending == Ending.CEILING
    outlook = "It is no longer rented there, until it is edited." if is_too_costly else "It is planned again."
    detail = " ".join(filter(None, [f"{cause}.", loss, outlook]))
    return JobNotice(launch.job_id, headline, detail + (_quote(launch) if launch.ending in FAILURES else ""))


def _quote(launch: Launch) -> str:
    """The last lines of its log, for a notice. Only those who may read the log get notices."""
    lines = last_lines(launch)
    return lines and f"\n\nThe end of its log:\n{lines}"


def _why_no_retry(launch: Launch, now: Instant) -> str:
    """Why the job fails for good. Empty if it goes on."""
    job = launch.job
    if launch.ending in FINAL:
        return "It is not tried again."
    if launch.ending in (*FAILURES, Ending.RECLAIMED) and job.deadline and instant(job.deadline) <= now:
        return "At its deadline retries end."
    if _made_no_progress(launch):
        return NO_PROGRESS
    if launch.ending not in FAILURES:
        return ""
    failures = job.launches.filter(ending__in=FAILURES, has_begun=launch.has_begun).count()
    allowed = job.retries if launch.has_begun else ATTEMPTS_TO_BEGIN - 1
    return "It has no retries left." if failures > allowed else ""


def _made_no_progress(launch: Launch) -> bool:
    """Whether its last few rented launches all ended without a checkpoint. Spot has a rule of its own."""
    tries = max(ATTEMPTS_TO_BEGIN, launch.job.retries + 1)
    paid = launch.job.launches.filter(held_at__isnull=False, tariff__isnull=False)
    was_cut_short = Q(ending=Ending.PAUSED, checkpoint_at=None) & ~Q(detail=AS_PLANNED)
    counted = paid.exclude(ending__in=(Ending.RECLAIMED, Ending.NEEDS_ADMIN)).exclude(was_cut_short)
    latest = list(counted.values_list("pk", "checkpoint_at")[:tries])
    return len(latest) == tries and latest[0][0] == launch.pk and not any(saved for _, saved in latest)


def _stop(working: WorkingCopy, run: RunSnapshot, launch: Launch, at: Instant, cause: str, state: str) -> str:
    """Ends the run in `state`. Returns what was lost, as a sentence."""
    if launch.held_at is None:
        withdraw(working, run, cause)
        if state == RunState.FAILED:
            working.step(run, state, working.before.now, "It is not tried again")
        return ""
    if run.state != RunState.RUNNING:  # It was paid for, and did no work.
        run = working.edit_run(run, resume_seconds=at - run.start)
    saved_at = instant(launch.checkpoint_at) if launch.checkpoint_at else 0
    is_fresh = launch.ending_at and saved_at >= instant(launch.ending_at) - CLOCK_SKEW_SECONDS
    if launch.ending == Ending.PAUSED and is_fresh:
        working.pause(run, at, cause)
        loss = ""
    else:
        loss = working.interrupt(run, at, cause, state=state, saved_at=saved_at)
    if saved_at:
        working.leave_some_work(run)
    return loss if launch.has_begun else ""


def _avoid_repeat(
    working: WorkingCopy, run: RunSnapshot, launch: Launch, cause: str, rules: LaunchRules
) -> None:
    """Holds the job, suspends the pool or raises an alarm, so that the next plan avoids the same fault."""
    ending = launch.ending
    pool = working.fleet.pools[run.pool_id]
    now = to_datetime(working.before.now)
    has_lost_spot = pool.purchase == Purchase.SPOT and ending in (Ending.RECLAIMED, Ending.NO_CAPACITY)
    is_jobs_fault = ending in POOL_FAULTS and launch.backend.is_scheduler and not _affects_others(launch)
    until = now + timedelta(minutes=rules.unavailable_minutes)
    if is_jobs_fault or ending == Ending.ALREADY_RUNNING:
        Job.objects.filter(pk=run.job_id).update(held_until=until)
        Launch.objects.filter(pk=launch.pk).update(holds_until=until)
    elif has_lost_spot or ending in POOL_FAULTS or (ending == Ending.PRICE and _quote_stands(launch)):
        pool_suspend(pool.id, cause, minutes=rules.unavailable_minutes, now=now)
        Launch.objects.filter(pk=launch.pk).update(holds_until=until)
    if ending == Ending.CEILING:
        working.edit_job(run.job_id, declined_pools=working.jobs[run.job_id].declined_pools | {pool.id})
    if has_lost_spot and working.jobs[run.job_id].is_open:
        spot.decide(working, run.job_id, rules)
    if ending == Ending.NEEDS_ADMIN:
        subject = refusal_subject(launch.backend_id)
        alarms_clear(subject, now=now, only_acknowledged=True)  # So that it is raised again.
        text = f"{launch.backend} refuses to launch. {launch.detail}"
        alarm_raise(subject, text, launch.backend.get_absolute_url(), now=now)
    elif ending in (Ending.UNSAVED, Ending.MISMATCH):
        text = f"{launch.job}: {cause}." + (" Its disks are kept, and billed." if launch.keeps_disks else "")
        alarm_raise(f"launch {launch.pk} {ending}", text, launch.get_absolute_url(), now=now)


def _affects_others(launch: Launch) -> bool:
    """Whether another team has just met the same fault. One team's quota must not suspend a whole pool."""
    others = Launch.objects.filter(run__pool=launch.run.pool_id).exclude(job__team=launch.job.team_id)
    recent = others.filter(closed_at__gt=launch.created_at - SHARED_FAULT_WINDOW)
    return recent.order_by("-closed_at").values_list("ending", flat=True).first() == launch.ending


def _quote_stands(launch: Launch) -> bool:
    """Whether the next plan would again take the price that was just found to be wrong."""
    offer = prices.offer_at(launch.run.pool, launch.created_at)
    planned = launch.run.tariff
    return bool(offer and planned and offer.quote_id == planned[0]["quote_id"])
