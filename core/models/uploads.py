import uuid
from functools import cached_property
from pathlib import Path

from django.conf import settings
from django.db import models
from django.urls import reverse

from core.models.accounts import User


class Upload(models.Model):
    """An uploaded file. Its bytes are kept in the data folder."""

    class State(models.TextChoices):
        READING = "reading", "Reading"
        READY = "ready", "Ready to import"
        REFUSED = "refused", "Needs attention"
        APPLYING = "applying", "Importing"
        APPLIED = "applied", "Imported"

    AT_WORK = (State.READING, State.APPLYING)

    kind = models.CharField(max_length=20)
    name = models.CharField(max_length=200)
    size = models.BigIntegerField()
    key = models.UUIDField(default=uuid.uuid4, unique=True)
    user = models.ForeignKey(User, models.PROTECT, related_name="+")
    uploaded_at = models.DateTimeField()
    options = models.JSONField(default=dict)
    state = models.CharField(max_length=20, choices=State, default=State.READING)
    heartbeat_at = models.DateTimeField(null=True)
    attempts = models.PositiveSmallIntegerField(default=0)
    percent_done = models.PositiveSmallIntegerField(default=0)
    report = models.JSONField(null=True)

    class Meta:
        ordering = ["-pk"]

    def __str__(self) -> str:
        return self.name

    def get_absolute_url(self) -> str:
        return reverse("upload", args=[self.pk])

    @property
    def path(self) -> Path:
        return Path(settings.DATA_FOLDER) / "uploads" / self.key.hex

    @property
    def is_at_work(self) -> bool:
        return self.state in self.AT_WORK

    @cached_property
    def changes_nothing(self) -> bool:
        """A list annotates this, and need not load the reports."""
        return bool(self.report and self.report.get("changes_nothing"))

    @property
    def state_label(self) -> str:
        is_checked = self.state in (self.State.READY, self.State.APPLIED)
        return "Already on record" if is_checked and self.changes_nothing else self.get_state_display()


class SavedMapping(models.Model):
    """A corrected column mapping, found again by provider or, without one, by the header."""

    kind = models.CharField(max_length=20)
    provider = models.CharField(max_length=200)
    header = models.CharField(max_length=64)
    mapping = models.JSONField()

    def __str__(self) -> str:
        return f"{self.kind} of {self.provider}"
