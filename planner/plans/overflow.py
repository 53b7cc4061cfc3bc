"""Marks the jobs that wait outside the plan, tells their teams, and asks for a plan when room is free."""

from collections import Counter
from collections.abc import Collection
from datetime import datetime

from django.urls import reverse

from core.prepared import prepared
from core.services.notifications import Message, notify
from core.slots import to_datetime
from core.text import count
from planner.jobs.notifications import tell_members_left_out
from planner.models import Job, Plan, ReplanRequest
from planner.plans.replan_requests import request_replan
from planner.scheduling.snapshot import Snapshot


def mark_outside(job_ids: Collection[int], snapshot: Snapshot) -> None:
    """Marks these jobs and their groups, and tells a team when its first jobs are left outside."""
    jobs = [job for pk in job_ids if (job := snapshot.jobs.get(pk)) and job.is_waiting]
    wanted = {job.id for job in jobs} | {job.parent_id for job in jobs if job.parent_id}
    tell_members_left_out([job.id for job in jobs], now=to_datetime(snapshot.now))
    marked = dict(prepared(Job).filter(is_outside_plan=True).order_by().values_list("pk", "team"))
    Job.objects.filter(pk__in=marked.keys() - wanted).update(is_outside_plan=False)
    Job.objects.filter(pk__in=wanted - marked.keys()).update(is_outside_plan=True)
    told = set(marked.values())
    newly_outside = Counter(job.team_id for job in jobs if job.team_id not in told)
    path = f"{reverse('job-list')}?show=outside"
    messages = [
        Message(f"The plan leaves out {count(number, 'job')}", path, "Each one's page says why.", team_id)
        for team_id, number in newly_outside.items()
    ]
    notify(messages, now=to_datetime(snapshot.now))


def replan_when_room_is_free(*, now: datetime) -> None:
    """Ask for a plan if a job has ended while others wait outside: a planned end asks for none."""
    plan = Plan.objects.current()
    if plan is None or not plan.jobs_outside or ReplanRequest.objects.exists() or Plan.objects.draft():
        return
    if Job.objects.filter(closed_at__gt=plan.made_at).exists():
        request_replan("There is room for jobs outside the plan", by=None, now=now)
