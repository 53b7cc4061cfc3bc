"""What becomes of a run and its job once the release is confirmed."""

from datetime import timedelta

from core.slots import Instant, instant, to_datetime
from fleet.models import Purchase
from fleet.services.backends import pool_suspend
from planner.dispatch import prices, spot
from planner.dispatch.alarms import alarm_raise, alarms_clear
from planner.dispatch.create import withdraw
from planner.dispatch.run_results import CLOCK_SKEW_SECONDS
from planner.models import Job, Launch, LaunchRules
from planner.scheduling import run_events
from planner.scheduling.run_state import JobNotice, WorkingCopy
from planner.scheduling.snapshot import RunSnapshot
from planner.states import Ending, JobState, RunState

HALF_HOUR = timedelta(minutes=30)
FAILURES = (Ending.FAILED, Ending.LOST)
FINAL = (Ending.REJECTED, Ending.UNSAVED, Ending.TIME_LIMIT, Ending.DEADLINE)
POOLS_FAULT = (Ending.NO_CAPACITY, Ending.NO_ANSWER, Ending.NEEDS_ADMIN, Ending.MISMATCH)
# A program that never began is safe to try again, whatever the job says.
TRIES_TO_BEGIN = 3
FRUITLESS = "It was rented several times in a row and kept no work, so it is not tried again."
# A job that has outlasted its estimate is not done, so some work is always left to plan.
LEAST_SECONDS_LEFT = 300


def close_run(working: WorkingCopy, run: RunSnapshot, launch: Launch, rules: LaunchRules) -> None:
    ending, now = Ending(launch.ending), working.before.now
    at = max(run.start + 1, min(now, instant(launch.released_at or launch.created_at)))
    cause = ". ".join(filter(None, [str(ending.label), launch.detail.strip().rstrip(".")]))
    run = working.edit_run(run, end_confirmed=True)
    working.reasons_to_replan.append("A launched job has ended")
    if ending == Ending.COMPLETED:
        run_events.finished(working, run.job_id, "Its output and marker exist, and it is released", at)
        return
    if ending == Ending.ALREADY_COMPLETE:
        withdraw(working, run, cause)
        working.close_job(run.job_id, JobState.COMPLETED, now)
        working.notices.append(JobNotice(run.job_id, "finished", f"{cause}."))
        return
    why_final = _why_final(launch, now)
    state = (
        RunState.CANCELLED
        if ending == Ending.CANCELLED
        else RunState.FAILED
        if why_final
        else RunState.RETRYABLE
    )
    loss = _stop(working, run, launch, at, cause, state)
    if ending == Ending.CANCELLED:
        working.close_job(run.job_id, JobState.CANCELLED, now)
    elif why_final:
        working.close_job(run.job_id, JobState.FAILED, now)
        working.notices.append(JobNotice(run.job_id, "failed", f"{cause}. {why_final}"))
    elif ending != Ending.PAUSED or loss:
        headline = "was interrupted" if launch.has_begun else "was not launched"
        outlook = (
            "It is no longer rented there, until it is edited."
            if ending == Ending.CEILING
            else "It is planned again."
        )
        working.notices.append(
            JobNotice(run.job_id, headline, " ".join(filter(None, [f"{cause}.", loss, outlook])))
        )
    _learn(working, run, launch, cause, rules)
    if why_final == FRUITLESS and ending != Ending.CANCELLED:
        text, path = f"{launch.job}: {cause}. {why_final}", launch.get_absolute_url()
        alarm_raise(f"launch {launch.pk} fruitless", text, path, now=to_datetime(now))


def _why_final(launch: Launch, now: Instant) -> str:
    """Empty if the job goes on."""
    job = launch.job
    if launch.ending in FINAL:
        return "It is not tried again."
    if launch.ending in (*FAILURES, Ending.RECLAIMED) and job.deadline and instant(job.deadline) <= now:
        return "At its deadline retries end."
    if _made_no_progress(launch):
        return FRUITLESS
    if launch.ending not in FAILURES:
        return ""
    failures = job.launches.filter(ending__in=FAILURES, has_begun=launch.has_begun).count()
    allowed = job.retries if launch.has_begun else TRIES_TO_BEGIN - 1
    return "It has no retries left." if failures > allowed else ""


def _made_no_progress(launch: Launch) -> bool:
    """Whatever the cause, a job is not rented again and again for nothing. Spot has a rule of its own."""
    tries = max(TRIES_TO_BEGIN, launch.job.retries + 1)
    paid = launch.job.launches.filter(held_at__isnull=False, tariff__isnull=False).exclude(
        ending=Ending.RECLAIMED
    )
    latest = list(paid.values_list("pk", "checkpoint_at")[:tries])
    return len(latest) == tries and latest[0][0] == launch.pk and not any(saved for _, saved in latest)


def _stop(working: WorkingCopy, run: RunSnapshot, launch: Launch, at: Instant, cause: str, state: str) -> str:
    """Returns what was lost, as a sentence."""
    if launch.held_at is None:
        withdraw(working, run, cause)
        if state == RunState.FAILED:
            working.step(run, state, working.before.now, "It is not tried again")
        return ""
    if run.state != RunState.RUNNING:  # It was paid for, and did no work.
        run = working.edit_run(run, resume_seconds=at - run.start)
    job, saved_at = working.jobs[run.job_id], instant(launch.checkpoint_at) if launch.checkpoint_at else 0
    is_fresh = launch.ending_at and saved_at >= instant(launch.ending_at) - CLOCK_SKEW_SECONDS
    if launch.ending == Ending.PAUSED and is_fresh:
        working.pause(run, at, cause)
        loss = ""
    else:
        loss = working.interrupt(run, at, cause, state=state, saved_at=saved_at)
    if (short := LEAST_SECONDS_LEFT * run.work_per_second - working.work_left(job.id)) > 0 and saved_at:
        working.edit_job(job.id, work=job.work + short)
    return loss if launch.has_begun else ""


def _learn(working: WorkingCopy, run: RunSnapshot, launch: Launch, cause: str, rules: LaunchRules) -> None:
    """So that the next plan does not run into the same."""
    ending, pool, now = launch.ending, working.fleet.pools[run.pool_id], to_datetime(working.before.now)
    has_lost_spot = pool.purchase == Purchase.SPOT and ending in (Ending.RECLAIMED, Ending.NO_CAPACITY)
    is_jobs_own = ending in POOLS_FAULT and launch.backend.is_scheduler and not _affects_others(launch)
    if is_jobs_own or ending == Ending.ALREADY_RUNNING:
        Job.objects.filter(pk=run.job_id).update(
            held_until=now + timedelta(minutes=rules.unavailable_minutes)
        )
    elif has_lost_spot or ending in POOLS_FAULT or (ending == Ending.PRICE and _quote_stands(launch)):
        pool_suspend(pool.id, cause, minutes=rules.unavailable_minutes, now=now)
    if ending == Ending.CEILING:
        working.edit_job(run.job_id, declined_pools=working.jobs[run.job_id].declined_pools | {pool.id})
    if has_lost_spot and working.jobs[run.job_id].is_open:
        spot.decide(working, run.job_id, rules)
    if ending == Ending.NEEDS_ADMIN:
        subject = f"backend {launch.backend_id} refuses"
        alarms_clear(subject, now=now, only_seen=True)  # Someone has seen to it, and it goes on.
        text = f"{launch.backend} refuses to launch. {launch.detail}"
        alarm_raise(subject, text, launch.backend.get_absolute_url(), now=now)
    elif ending in (Ending.UNSAVED, Ending.MISMATCH):
        text = f"{launch.job}: {cause}." + " Its disks are kept, and billed." * launch.keeps_disks
        alarm_raise(f"launch {launch.pk} {ending}", text, launch.get_absolute_url(), now=now)


def _affects_others(launch: Launch) -> bool:
    """In a scheduler the cause is often one team's quota or one job's size, which must not stop the rest."""
    others = Launch.objects.filter(run__pool=launch.run.pool_id).exclude(job__team=launch.job.team_id)
    last = others.exclude(closed_at=None).order_by("-closed_at").first()
    return bool(
        last
        and last.closed_at
        and last.ending == launch.ending
        and last.closed_at > launch.created_at - HALF_HOUR
    )


def _quote_stands(launch: Launch) -> bool:
    """Whether the next plan would again take the price that was just found to be wrong."""
    offer, planned = prices.offer_at(launch.run.pool, launch.created_at), launch.run.tariff
    return bool(offer and planned and offer.quote_id == planned[0]["quote_id"])
