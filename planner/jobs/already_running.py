"""Jobs that run before gpuplan hears of them, and new estimates for jobs that have started."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from django.core.exceptions import ValidationError
from django.db.models import Sum

from core.errors import Conflict
from core.models import User
from fleet.models import Pool
from fleet.selectors import own_pools
from planner.dispatch.spending import alarm_on_rise
from planner.jobs.models import MAX_HOURS
from planner.models import Job
from planner.runs.services import Report, job_report
from planner.runs.unit_of_work import working_copy_at
from planner.scheduling import run_events
from planner.states import RunState

# Without an estimate, a job that has outlasted its forecast is expected to run this many times its age.
AGE_FACTOR = 2
RUNNING_FIELDS = ("started_at", "percent_done", "running_on")


@dataclass(frozen=True)
class AlreadyRunning:
    started_at: datetime | None = None
    percent_done: float | None = None
    running_on: Pool | None = None

    def __bool__(self) -> bool:
        return any(vars(self).values())


def clean_running(job: Job, running: AlreadyRunning, now: datetime) -> AlreadyRunning:
    """Fills in the pool and the start, and fits a new job's forecast to them. Raises ValidationError."""
    name = "started_at" if running.started_at else "percent_done"
    if job.pk or job.is_group:
        raise ValidationError({name: "This is for a single new job. For another, report its start."})
    if not (running.started_at or running.percent_done):
        raise ValidationError({"started_at": "Say when it started, or how much of it is done."})
    if running.started_at and running.started_at > now:
        raise ValidationError({"started_at": "This time has yet to come. Use the earliest start for that."})
    if not (running.started_at or job.hours):
        raise ValidationError(
            {"started_at": "Give its start or its estimate, to tell how long it will take."}
        )
    pool = running.running_on or _usual_pool(job)
    if not pool.gpu_type.speed:
        raise ValidationError({"running_on": f"{pool.gpu_type} has no speed yet."})
    _expect(job, job.stated_work or job.work)
    pace = (job.gpus or 0) * pool.gpu_type.speed  # A100 hours in an hour
    share = (running.percent_done or 0) / 100
    started_at = running.started_at or now - timedelta(hours=share * job.work / pace)
    if now - started_at > timedelta(hours=MAX_HOURS):
        raise ValidationError({name: "A job cannot have run for more than a year."})
    done = pace * ((now - started_at) / timedelta(hours=1))
    if share and done:
        _expect(job, done / share)
    elif done >= job.work and job.hours:
        raise ValidationError(
            {"hours": "By this estimate it would be over. Give its whole run time, or its progress."}
        )
    elif not job.hours:
        _expect(job, max(job.work, AGE_FACTOR * done))
    return AlreadyRunning(started_at.replace(microsecond=0), running.percent_done, pool)


def overbooking(job: Job, pool: Pool) -> str:
    """A warning if the runs on record leave it too few GPUs. What is reported counts all the same."""
    running = pool.runs.filter(state=RunState.RUNNING, slice="")
    held = running.aggregate(gpus=Sum("num_gpus", default=0))["gpus"]
    if not pool.is_own or held + job.size <= (pool.gpus or 0):
        return ""
    return (
        f"{pool} has {pool.gpus:,} GPUs, and other runs on record hold {held:,}. "
        "Report those that have ended or never started."
    )


def start_record(job: Job, running: AlreadyRunning, *, by: User | None, now: datetime) -> None:
    """For a job that has just been stored, with what `clean_running` gave."""
    job_report(job, Report.STARTED, by=by, now=now, pool=running.running_on, at=running.started_at)


def estimate_change(job: Job, *, by: User | None, now: datetime) -> None:
    """Fit a started job's runs to its stored estimate, which counts as given. Raises ValidationError."""
    _expect(job, job.stated_work or job.work)
    job.save(update_fields=["work", "expected_hours"])
    with working_copy_at(now, by=by) as working, alarm_on_rise(working, job.pk):
        try:
            run_events.estimate_changed(working, job.pk, "Its estimate was changed", job.work)
        except Conflict as refusal:
            raise ValidationError({"hours": str(refusal)}) from None


def _expect(job: Job, work: float) -> None:
    job.work, job.expected_hours = work, work / job.work_per_stated_hour


def _usual_pool(job: Job) -> Pool:
    """The only own pool of its GPU type, or the only one of those at its team's home site."""
    pools = [pool for pool in own_pools() if job.gpu_type_id in (None, pool.gpu_type_id)]
    at_home = [pool for pool in pools if pool.site_id == job.team.home_site_id]
    if len(found := at_home or pools) != 1:
        raise ValidationError({"running_on": "Say on which pool it runs."})
    return found[0]
