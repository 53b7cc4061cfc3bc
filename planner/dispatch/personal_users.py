"""Whether a job runs as its owner's own Unix user, and where its files then are."""

from core.errors import Conflict
from core.models import User
from fleet.backends.interface import USERS_FOLDER
from fleet.backends.locations import is_under
from fleet.models import Backend, Tenancy
from planner.jobs.models import LOCATIONS
from planner.models import Job


def personal_user(job: Job, backend: Backend, *, team_user: str, team_folder: str, checkpoints: str) -> str:
    """Empty if the job runs as its team. `checkpoints` are those that it resumes from. Raises Conflict."""
    owner = job.submitted_by
    if not (backend.rules.runs_batch_scripts and owner and owner.unix_user not in ("", team_user)):
        return ""
    name = owner.unix_user
    is_shared = User.objects.filter(unix_user=name, is_active=True).exclude(pk=owner.pk).exists()
    if is_shared or Tenancy.objects.filter(unix_user=name).exists():
        raise Conflict(f"The Unix user of {owner}, {name}, is also someone else's.", code="not_mapped")
    if team_folder.startswith("/"):  # Only the team's user can enter it.
        if checkpoints and is_under(checkpoints, team_folder):
            return ""
        for location in filter(None, (getattr(job, each) for each in LOCATIONS)):
            if is_under(location, team_folder):
                fault = f"The job runs as {name}, and only {team_user} can enter {team_folder}."
                raise Conflict(fault, code="not_under_root")
    return name


def personal_folder(job: Job, root: str) -> str:
    """Empty without a Unix user, and in a bucket, where the user's own credentials decide."""
    name = job.submitted_by.unix_user if job.submitted_by else ""
    return f"{root}/{USERS_FOLDER}/{name}" if name and root.startswith("/") else ""
