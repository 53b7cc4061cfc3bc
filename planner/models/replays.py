from pathlib import Path

from django.conf import settings
from django.db import models
from django.urls import reverse

from core.models import User


class Replay(models.Model):
    class State(models.TextChoices):
        QUEUED = "queued", "Queued"
        RUNNING = "running", "Running"
        DONE = "done", "Done"
        FAILED = "failed", "Failed"

    log_name = models.CharField(max_length=200)
    log_digest = models.CharField(max_length=64)
    question = models.JSONField()
    asked_by = models.ForeignKey(User, models.PROTECT, null=True, related_name="+")
    asked_at = models.DateTimeField()
    state = models.CharField(max_length=20, choices=State, default=State.QUEUED)
    percent_done = models.PositiveSmallIntegerField(default=0)
    heartbeat_at = models.DateTimeField(null=True)
    attempts = models.PositiveSmallIntegerField(default=0)
    answer = models.JSONField(null=True)
    error = models.TextField(blank=True)

    class Meta:
        ordering = ["-pk"]

    def __str__(self) -> str:
        return f"Replay of {self.log_name}"

    def get_absolute_url(self) -> str:
        return reverse("replay", args=[self.pk])

    @property
    def log_path(self) -> Path:
        return Path(settings.DATA_FOLDER) / "logs" / self.log_digest

    @property
    def is_at_work(self) -> bool:
        return self.state in (self.State.QUEUED, self.State.RUNNING)
