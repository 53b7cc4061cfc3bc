from datetime import datetime

from django.core.exceptions import ValidationError
from django.db import models

from core.models import Team
from core.validators import Between, plausible_time, valid_week
from fleet.models.hardware import MAX_GPUS, Node, Pool, Rack


class Outage(models.Model):
    """A failure interrupts the jobs on its racks. Maintenance lets started jobs finish."""

    UNLISTED = "not listed with GPUs"  # The note for a node that its scheduler does not have.
    MIXED = "a launch could get its GPUs of another type"  # Launches keep off such a node's host.

    class Kind(models.TextChoices):
        MAINTENANCE = "maintenance", "Maintenance"
        FAILURE = "failure", "Failure"

    kind = models.CharField(
        max_length=20,
        choices=Kind,
        default=Kind.MAINTENANCE,
        help_text="A failure interrupts the jobs on these racks. Maintenance lets started jobs finish.",
    )
    pool = models.ForeignKey(Pool, models.CASCADE, related_name="outages")
    rack = models.ForeignKey(
        Rack,
        models.CASCADE,
        null=True,
        blank=True,
        related_name="outages",
        help_text="Empty: the whole pool.",
    )
    starts_at = models.DateTimeField("from", blank=True, validators=[plausible_time], help_text="Empty: now.")
    ends_at = models.DateTimeField(
        "until", null=True, blank=True, validators=[plausible_time], help_text="Empty: until it is repaired."
    )
    note = models.CharField(max_length=200, blank=True)
    node = models.ForeignKey(
        Node,
        models.CASCADE,
        null=True,
        blank=True,
        related_name="+",
        editable=False,
        help_text="A scheduler has reported only this node.",
    )
    num_gpus = models.PositiveIntegerField(null=True, blank=True, editable=False, help_text="Of that node.")
    is_in_service = models.BooleanField(
        default=False, editable=False, help_text="Its GPUs count towards utilization, but take no new job."
    )
    reservation = models.CharField(
        max_length=100,
        blank=True,
        default="",
        editable=False,
        help_text="The one in Slurm that it stands for.",
    )

    class Meta:
        ordering = ["-starts_at", "-pk"]

    def __str__(self) -> str:
        kind = "Restriction" if self.is_in_service else self.get_kind_display()
        return f"{kind} of {self.node or self.rack or self.pool}"

    def clean(self) -> None:
        if self.pool_id and not self.pool.is_own:
            raise ValidationError({"pool": "Outages are for own pools. To stop renting, end the quote."})
        if self.rack and self.rack.pool_id != self.pool_id:
            raise ValidationError({"rack": f"{self.rack} is not in this pool."})
        if self.starts_at and self.ends_at and self.ends_at < self.starts_at:
            raise ValidationError({"ends_at": "The outage must end after it begins."})

    def follows_slurm(self, now: datetime) -> bool:
        """Until a reservation has ended, the next report would undo any change to it."""
        return bool(self.reservation and self.ends_at and self.ends_at > now)


class Reservation(models.Model):
    """GPUs that only one team's jobs may use, for jobs that begin and end inside the window."""

    pool = models.ForeignKey(Pool, models.CASCADE, related_name="reservations")
    team = models.ForeignKey(Team, models.PROTECT, related_name="reservations")
    num_gpus = models.PositiveIntegerField("GPUs", validators=[Between(1, MAX_GPUS)])
    starts_at = models.DateTimeField("from", validators=[plausible_time])
    ends_at = models.DateTimeField("until", validators=[plausible_time])
    note = models.CharField(max_length=200, blank=True)

    class Meta:
        ordering = ["-starts_at", "-pk"]

    def __str__(self) -> str:
        return f"{self.num_gpus} GPUs of {self.pool} for {self.team}"

    def clean(self) -> None:
        if not (self.pool_id and self.starts_at and self.ends_at and self.num_gpus):
            return
        if not self.pool.is_own:
            raise ValidationError({"pool": "Only own GPUs can be reserved."})
        if self.ends_at <= self.starts_at:
            raise ValidationError({"ends_at": "The reservation must end after it begins."})


class Window(models.Model):
    """Named hours, such as nights, to which a job can be limited."""

    API_KEY = "name"

    name = models.CharField(max_length=50, unique=True)
    weekly = models.CharField(
        "hours",
        max_length=300,
        validators=[valid_week],
        help_text="Every week, in the installation's time zone: Mon-Fri 22:00-06:00; Sat-Sun.",
    )

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name
