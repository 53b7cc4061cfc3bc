from django.db import models

from core.models import Team
from fleet.models import Cluster, Pool
from planner.jobs.models import Job

# A job that spans pools is a job in each, and its slices are one beside its whole GPUs.
# The key of all but the first goes on with ` (pool ID)` or ` (slices)`.
PART = " ("


def part_key(key: str, pool_id: int) -> str:
    return f"{key}{PART}pool {pool_id})"


def slices_key(key: str) -> str:
    return f"{key}{PART}slices)"


class SchedulerJob(models.Model):
    """A job in a scheduler, and what the plan had for it when it began."""

    cluster = models.ForeignKey(
        Cluster,
        models.SET_NULL,
        null=True,
        related_name="scheduler_jobs",
        help_text="Empty: it was removed. The site's next cluster then knows the job.",
    )
    key = models.CharField(max_length=400, help_text="The scheduler's id.")
    job = models.ForeignKey(Job, models.CASCADE, related_name="scheduler_jobs")
    account = models.CharField(max_length=100, blank=True, default="", help_text="Or its namespace.")
    raw_id = models.CharField(
        max_length=20, blank=True, default="", help_text="Slurm's number for it, if that is not its key."
    )
    user = models.CharField(max_length=150, blank=True, default="", help_text="As the scheduler names them.")
    team = models.ForeignKey(
        Team, models.SET_NULL, null=True, related_name="+", help_text="The last team of its account."
    )
    was_mapped = models.BooleanField(default=False, help_text="Its account had a team while it was open.")
    hold_reason = models.CharField(
        max_length=200, blank=True, default="", help_text="While it is held, in the scheduler's words."
    )
    replacement = models.ForeignKey(
        Job, models.SET_NULL, null=True, related_name="+", help_text="The last job submitted in its place."
    )
    planned_start = models.DateTimeField(null=True)
    planned_pool = models.ForeignKey(Pool, models.SET_NULL, null=True, related_name="+")
    started_at = models.DateTimeField(null=True)
    pool = models.ForeignKey(Pool, models.SET_NULL, null=True, related_name="+")
    num_gpus = models.PositiveIntegerField(default=0)
    their_start = models.BigIntegerField(default=0, help_text="Its latest start, by the scheduler's clock.")
    has_vanished = models.BooleanField(default=False, help_text="Its end is only inferred.")
    ended_at = models.DateTimeField(null=True, db_index=True)

    class Meta:
        db_table = "planner_sighting"
        indexes = [models.Index(fields=["cluster", "key"])]

    def __str__(self) -> str:
        return self.key
