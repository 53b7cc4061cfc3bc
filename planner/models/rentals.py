from django.core.exceptions import ValidationError
from django.db import models

from core.models import Team
from core.validators import Between, plausible_time
from fleet.models import GpuType, Provider
from fleet.models.hardware import MAX_GPUS
from fleet.models.quotes import RENTED
from planner.models.runs import Run


class Rental(models.Model):
    """One rented machine from start to release, whoever started it."""

    provider = models.ForeignKey(Provider, models.PROTECT, related_name="rentals")
    resource_id = models.CharField(
        max_length=400, help_text="As on the bill, such as the instance or pod id."
    )
    gpu_type = models.ForeignKey(
        GpuType, models.PROTECT, null=True, blank=True, related_name="+", verbose_name="GPU type"
    )
    num_gpus = models.PositiveIntegerField(
        "GPUs",
        null=True,
        blank=True,
        validators=[Between(1, MAX_GPUS)],
        help_text="For a bill that does not say.",
    )
    purchase = models.CharField(max_length=10, choices=RENTED, blank=True, help_text="What was ordered.")
    team = models.ForeignKey(
        Team,
        models.PROTECT,
        null=True,
        blank=True,
        related_name="+",
        help_text="Who pays for the time without a run.",
    )
    started_at = models.DateTimeField("started", validators=[plausible_time])
    released_at = models.DateTimeField(
        "released", null=True, blank=True, validators=[plausible_time], help_text="Later charges are flagged."
    )
    runs = models.ManyToManyField(Run, blank=True, related_name="rentals")

    class Meta:
        ordering = ["-started_at", "-pk"]
        constraints = [
            models.UniqueConstraint(
                fields=["provider", "resource_id"],
                name="one_rental",
                violation_error_message="This machine is recorded already.",
            )
        ]

    def __str__(self) -> str:
        return self.resource_id

    def clean(self) -> None:
        if self.started_at and self.released_at and self.released_at <= self.started_at:
            raise ValidationError({"released_at": "It must be released after it starts."})
