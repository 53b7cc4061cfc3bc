"""Invented members, a viewer and projects, and who owns the demo's jobs."""

from collections import defaultdict
from itertools import cycle

from django.db.models import OuterRef, Subquery

from core.models import Role, Team, User
from gpuplan.demo.reference_day import LEAD_TEAM
from planner.models import Job, MemberLimit, Run

PEOPLE = {"member": Role.MEMBER, "viewer": Role.VIEWER}  # Those whom a visitor can sign in as.
MEMBERS_PER_TEAM = 3
PROJECTS = ("invented-next-release", "invented-long-context", "invented-small-models", "")


def add_people() -> None:
    for name, role in PEOPLE.items():
        User.objects.create_user(name, role=role)
    Team.objects.get(slug=LEAD_TEAM).people.add(User.objects.get(username="member"))
    for team in Team.objects.all():
        for number in range(team.people.filter(role=Role.MEMBER).count() + 1, MEMBERS_PER_TEAM + 1):
            team.people.add(User.objects.create_user(f"invented-{team.slug}-{number}", role=Role.MEMBER))


def hand_out_jobs() -> None:
    """Gives the jobs that have no owner to their teams' members in turn, and most of them a project."""
    for team in Team.objects.all():
        members = cycle(team.people.filter(role=Role.MEMBER))
        jobs = team.jobs.filter(submitted_by=None, group=None).order_by("pk").values_list("pk", flat=True)
        batches = defaultdict(list)
        for pk, owner, project in zip(jobs, members, cycle(PROJECTS), strict=False):
            batches[owner, project].append(pk)
        for (owner, project), job_ids in batches.items():
            for lookup in ("pk__in", "group__in"):
                Job.objects.filter(**{lookup: job_ids}).update(submitted_by=owner, project=project)
    job = Job.objects.filter(pk=OuterRef("job_id")).order_by()
    runs = Run.objects.filter(owner=None)
    runs.update(owner=Subquery(job.values("submitted_by")), project=Subquery(job.values("project")))


def add_member_limit() -> None:
    """As high as the team's budget, so that it does not change the reference day."""
    team, member = Team.objects.get(slug=LEAD_TEAM), User.objects.get(username="member")
    MemberLimit.objects.create(team=team, user=member, monthly_rent=team.monthly_rent_budget)
