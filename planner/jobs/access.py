"""Who may submit and change jobs. The services ask, so every way in agrees. None is gpuplan itself."""

from collections.abc import Iterable

from django.core.exceptions import PermissionDenied

from core.models import User
from planner.models import Job, Run


def may_change(user: User, job: Job) -> bool:
    return user.may_change(job.team_id, job.submitted_by_id)


def require_may_submit(by: User | None) -> None:
    if by and by.is_viewer:
        raise PermissionDenied("A viewer cannot submit or change jobs.")


def require_may_change(by: User | None, job: Job) -> None:
    require_may_submit(by)
    if by and not may_change(by, job):
        raise _refusal(by, job.pk, job.team_id, job.submitted_by)


def require_may_change_runs(by: User | None, runs: Iterable[Run]) -> None:
    """A run stays with the team that paid for it, even if its job has moved."""
    require_may_submit(by)
    for run in runs:
        if by and not by.may_change(run.team_id, run.owner_id):
            raise _refusal(by, run.job_id, run.team_id, run.owner)


def hide_program(user: User, jobs: Iterable[Job]) -> None:
    """Blanks what a viewer must not read, in jobs that are about to be shown and are not saved."""
    for job in jobs if user.is_viewer else ():
        job.command, job.environment = None, {}


def _refusal(by: User, job_id: int, team_id: int, owner: User | None) -> PermissionDenied:
    if not by.sees_team(team_id):
        return PermissionDenied(f"Job {job_id} belongs to another team.")
    if owner is None:
        return PermissionDenied(f"Job {job_id} has no owner. Only a team lead can change it.")
    return PermissionDenied(f"Job {job_id} belongs to {owner}. Only they or a team lead can change it.")
