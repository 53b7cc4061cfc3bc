from django.db import models

from planner.dispatch.models import Launch
from planner.jobs.models import Job


class JobLog(models.Model):
    """The output of all of a job's attempts and machines, as one growing text. Offsets count characters."""

    job = models.OneToOneField(Job, models.CASCADE, related_name="log")
    length = models.BigIntegerField(default=0, help_text="With what has been cut.")
    open_rank = models.IntegerField(null=True, help_text="The machine whose line is unfinished.")
    written_at = models.DateTimeField()
    is_expired = models.BooleanField(default=False)
    # The rest is about the latest attempt.
    launch = models.ForeignKey(Launch, models.CASCADE, related_name="+")
    attempt = models.PositiveIntegerField(default=1)
    attempt_start = models.BigIntegerField(default=0)
    received = models.JSONField(default=dict, help_text="The runner's session and offset, by rank.")
    backend_output = models.JSONField(null=True, help_text="By rank, from the release to the close.")
    is_attempt_closed = models.BooleanField(default=False)
    note = models.CharField(max_length=500, blank=True, help_text="Why it has left no output.")

    class Meta:
        indexes = [
            models.Index(fields=["written_at"], condition=models.Q(is_expired=False), name="kept_logs")
        ]

    def __str__(self) -> str:
        return f"The log of job {self.job_id}"

    def position(self, rank: int) -> tuple[int, int]:
        session, offset = self.received.get(str(rank), (0, 0))
        return session, offset


class LogChunk(models.Model):
    log = models.ForeignKey(JobLog, models.CASCADE, related_name="chunks", db_index=False)
    attempt = models.PositiveIntegerField()
    start = models.BigIntegerField()
    end = models.BigIntegerField()
    text = models.TextField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["log", "end"], name="one_chunk_per_end")]

    def __str__(self) -> str:
        return f"{self.start} to {self.end}"
