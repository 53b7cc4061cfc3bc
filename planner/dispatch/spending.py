"""The last check of a job's rent before it is launched, and alarms for rent that outgrows its limits.

A plan may be older than the limits, and a run may outlast its estimate.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from decimal import Decimal

from django.urls import reverse

from core.money import ZERO, format_money, total
from core.slots import Instant, day_of, midnight, to_datetime
from planner.dispatch.alarms import alarm_raise
from planner.scheduling import rent
from planner.scheduling.run_state import WorkingCopy
from planner.scheduling.snapshot import RunSnapshot
from planner.states import RunState

# The optimizer adds up its costs as floats.
ROUNDING = Decimal("0.01")
# Booting and releasing take a run a little past its plan.
OVERRUN_ALARM_FACTOR = Decimal("1.1")


def rent_blocker(working: WorkingCopy, run: RunSnapshot) -> str:
    """Why a rented run may not be launched. Empty if it may."""
    job = working.jobs[run.job_id]
    if not working.rules.has_rent_limit:
        return "an admin has yet to set a rent limit"
    whole_rent = rent.whole_rent(job, working.runs_of(job.id), working.before)
    if run.cost and rent.is_unapproved(job, whole_rent, working.before):
        return "its rent waits for approval"
    if not _fits_daily_budget(working, run):
        return "its rent does not fit the daily budget"
    return ""


def alarm_overruns(working: WorkingCopy) -> None:
    """Raises alarms for rent past its approval or the daily budget. Only a job's own limits stop a run."""
    snapshot = working.before
    now = to_datetime(snapshot.now)
    runs = working.runs.values()
    renting = [working.jobs[run.job_id] for run in runs if run.is_dispatched and run.tariff]
    threshold = snapshot.rules.approval_above
    for job in renting if threshold is not None else ():
        agreed = max(threshold or ZERO, job.approved_rent)
        if _cost(working.runs_of(job.id), 0, snapshot.now) > agreed * OVERRUN_ALARM_FACTOR:
            text = f"{job.name} has cost more than the {format_money(agreed, snapshot.currency)} agreed to."
            path = reverse("job", args=[job.id])
            alarm_raise(f"job {job.id} overspends", f"{text} Cancel it, or let it run.", path, now=now)
    today = day_of(snapshot.now, snapshot.zone)
    spent = _cost(runs, midnight(today, snapshot.zone), snapshot.now)
    budget = snapshot.rules.daily_rent_budget
    if renting and budget is not None and spent > budget * OVERRUN_ALARM_FACTOR:
        amount = format_money(budget, snapshot.currency)
        text = f"The rent of {today} is past the daily budget of {amount}, and rented machines still run."
        alarm_raise(f"budget of {today} exceeded", text, reverse("launch-list"), now=now)


@contextmanager
def alarm_on_rise(working: WorkingCopy, job_id: int) -> Iterator[None]:
    """Raises an alarm if the block lengthens a rented run past its approval or the daily budget."""
    job = working.jobs[job_id]
    snapshot = working.before
    before = rent.whole_rent(job, working.runs_of(job_id), snapshot)
    yield
    runs = working.runs_of(job_id)
    amount = rent.whole_rent(working.jobs[job_id], runs, snapshot)
    if not before or amount <= before:
        return
    if rent.is_unapproved(job, amount, snapshot):
        fault = "which nobody has approved"
    elif not all(_fits_daily_budget(working, run) for run in runs if run.is_open):
        fault = "which does not fit the daily budget"
    else:
        return
    shown = format_money(amount, snapshot.currency)
    # A script may report every minute, so there is one alarm each time that the rent doubles.
    subject = f"job {job_id} runs longer {int(amount).bit_length()}"
    text = f"{job.name} runs longer. Its rent rises to {shown}, {fault}. Cancel it, or let it run."
    alarm_raise(subject, text, reverse("job", args=[job_id]), now=to_datetime(snapshot.now))


def _fits_daily_budget(working: WorkingCopy, run: RunSnapshot) -> bool:
    """Whether the run fits on each of its days, beside the runs that are over, running or launched."""
    if (budget := working.rules.daily_rent_budget) is None:
        return True
    zone = working.before.zone
    begun = [
        each
        for each in working.runs.values()
        if each.id != run.id and (each.is_dispatched or each.state == RunState.RUNNING or not each.is_open)
    ]
    first = day_of(run.start, zone)
    for day in range((day_of(run.end - 1, zone) - first).days + 1):
        start, end = midnight(first, zone, day), midnight(first, zone, day + 1)
        own = _cost([run], start, end)
        if own and own + _cost(begun, start, end) > budget + ROUNDING:
            return False
    return True


def _cost(runs: Iterable[RunSnapshot], start: Instant, end: Instant) -> Decimal:
    return total(run.cost_between(start, end) for run in runs)
