from django.db import models


class ProcessRole(models.TextChoices):
    """What must run beside the web server. All but the clock are Celery queues."""

    CLOCK = "clock", "Clock"
    SOLVE = "solve", "Planning"
    SHORT = "short", "Runs and notifications"
    LONG = "long", "Imports and what-ifs"
    DISPATCH = "dispatch", "Launches"


class Process(models.Model):
    """A worker or a clock, which says every few seconds that it is there."""

    part = models.CharField(max_length=20, choices=ProcessRole)
    host = models.CharField(max_length=255)
    pid = models.PositiveIntegerField()
    started_at = models.DateTimeField()
    seen_at = models.DateTimeField()
    is_ready = models.BooleanField(default=False)

    class Meta:
        ordering = ["part", "host", "pid"]
        constraints = [models.UniqueConstraint(fields=["part", "host", "pid"], name="one_row_a_process")]

    def __str__(self) -> str:
        return f"{self.part} on {self.host}"
