"""Which jobs gpuplan starts itself, and on which pools it cannot."""

from fleet.snapshot import PoolSnapshot
from planner.scheduling.snapshot import JobSnapshot

# A start that could not be sent for this long is planned again.
LATEST_SEND_SECONDS = 600


def launches(job: JobSnapshot, pool: PoolSnapshot) -> bool:
    """A job without a command is started by hand, also where there is a back end."""
    return job.has_command and pool.launcher is not None


def launch_blocker(job: JobSnapshot, pool: PoolSnapshot) -> str:
    if not (job.has_command and pool.launcher):
        return ""
    if pool.launcher.needs_image and not job.has_image:
        return "it has a command and no image"
    if pool.launcher.teams is not None and job.team_id not in pool.launcher.teams:
        return f"its team has no {pool.launcher.identity} of its own there"
    return ""
