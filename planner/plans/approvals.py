"""Approving the rent that a plan has for a job."""

from datetime import datetime
from decimal import Decimal

from core.errors import Conflict
from core.models import User
from core.money import format_money, to_cents
from core.services import audit
from planner.jobs.notifications import tell_owners
from planner.models import Job
from planner.runs.unit_of_work import working_copy_at
from planner.scheduling import rent


def rent_approve(job: Job, *, shown: Decimal, by: User | None, now: datetime) -> None:
    """Approves the job's whole rent, or its group's, unless that has risen above the amount `shown`."""
    with working_copy_at(now, by=by) as working:
        snapshot = working.snapshot()
        live = snapshot.jobs.get(job.pk)
        placement = snapshot.placements.get(job.pk)
        if not (live and placement and live.is_waiting and placement.cost):
            message = "The plan has no rent for this job that could be approved."
            raise Conflict(message, code="nothing_to_approve")
        approval = rent.approval_for(live, snapshot)
        if approval.amount > to_cents(shown):
            then, present = (format_money(each, snapshot.currency, 2) for each in (shown, approval.amount))
            message = f"The rent has risen from {then} to {present}. Nothing was approved."
            raise Conflict(message, code="rent_risen")
        for job_id, amount in approval.rents.items():
            working.edit_job(job_id, approved_rent=max(amount, snapshot.jobs[job_id].approved_rent))
        audit.log(job, "rent approved", by=by, after={"approved_rent": approval.amount})
        tell_owners([job], "had its rent approved", by=by, now=now)
