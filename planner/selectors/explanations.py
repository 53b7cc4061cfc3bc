"""Explanations for a page of jobs, from one look at the plan."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

from django.db.models import Q

from planner.models import Job
from planner.planning.explain import Explanation
from planner.selectors.jobs import explainer_with
from planner.states import JobState


def explain_jobs(jobs: Sequence[Job], now: datetime) -> list[Explanation]:
    """Of open jobs, without what would help. A group is explained by the member that most needs it."""
    if not jobs:
        return []
    members = Job.objects.filter(group__in=[job.pk for job in jobs if job.is_group], closed_at=None)
    members = members.alias(waits=Q(state=JobState.WAITING)).order_by("waits", "is_late", "-pk")
    neediest = dict(members.values_list("group", "pk"))  # The last of each group stays.
    subjects = [neediest.get(job.pk) if job.is_group else job.pk for job in jobs]
    explainer = explainer_with([pk for pk in subjects if pk], now)

    def explain(job: Job, subject: int | None) -> Explanation:
        if subject is None:
            return Explanation(job.state, "It waits for its first day.")
        facts = explainer.snapshot.jobs[subject]
        found = explainer.explain(facts, with_help=False)
        return replace(found, text=f"{facts.name}: {found.text}") if job.is_group else found

    return list(map(explain, jobs, subjects))
