from decimal import Decimal

from django.core.exceptions import ValidationError
from django.db import models
from django.db.models.functions import Cast
from django.utils.functional import cached_property

from core.fields import ExactDecimalField
from core.models import Team, User
from core.validators import Between, plausible_time
from fleet.models import GpuType, Pool, Provider
from fleet.models.hardware import MAX_GPUS
from fleet.models.quotes import RENTED
from planner.jobs.models import Job
from planner.states import OPEN_RUN_STATES, RunState, Trust

CONFIRMED_COMPLETION = models.Q(completes=True, end_confirmed=True)


class Run(models.Model):
    """A job's uninterrupted time on a pool. Until it is over, `ends_at` and `cost` are what is expected."""

    job = models.ForeignKey(Job, models.CASCADE, related_name="runs")
    team = models.ForeignKey(
        Team, models.PROTECT, related_name="runs", db_index=False, help_text="Who pays: the job's team then."
    )
    owner = models.ForeignKey(
        User,
        models.PROTECT,
        null=True,
        blank=True,
        related_name="+",
        help_text="The job's, when the run began.",
    )
    project = models.CharField(
        max_length=100, blank=True, default="", db_index=True, help_text="The job's, when the run began."
    )
    pool = models.ForeignKey(Pool, models.PROTECT, related_name="runs")
    reservation_id = models.BigIntegerField(null=True)
    num_gpus = models.PositiveIntegerField()
    speed = models.FloatField()
    racks = models.JSONField(default=list, help_text="Pairs of a rack's id and the GPUs held on it.")
    nodes = models.JSONField(default=list, help_text="The same by node, where a scheduler has said.")
    placed = models.JSONField(
        default=list,
        help_text="As planned: [node id, GPUs] for each node, or [node id, 1, GPU, slice], from 0.",
    )
    gpu_share = models.FloatField(default=1, help_text="The fraction of a GPU that it holds.")
    shared_nodes_id = models.BigIntegerField(null=True)
    slice = models.CharField(max_length=100, blank=True, default="", help_text="Empty: whole GPUs.")
    state = models.CharField(max_length=20, choices=RunState.choices, db_index=True)
    trust = models.CharField(max_length=20, choices=Trust.choices)
    end_confirmed = models.BooleanField()
    prepared_at = models.DateTimeField()
    starts_at = models.DateTimeField()
    ends_at = models.DateTimeField(db_index=True)
    resume_seconds = models.PositiveIntegerField()
    completes = models.BooleanField(help_text="The job is done when this run is.")
    work_kept = models.FloatField(help_text="In A100 hours, once the run is over.")
    work_lost = models.FloatField(help_text="In A100 hours.")
    tariff = models.JSONField(null=True, help_text="The quotes, frozen when the run was committed.")
    copy_cost = ExactDecimalField(default=Decimal(0))
    copied_gb = models.FloatField(default=0)
    container_disk_gb = models.PositiveIntegerField(default=0, help_text="The job's, when the run began.")
    volume_disk_gb = models.PositiveIntegerField(default=0)
    network_volume_gb = models.PositiveIntegerField(default=0)
    cost = ExactDecimalField(default=Decimal(0), help_text="With the spot surcharge, as plans count it.")
    planned_start = models.DateTimeField(help_text="As expected when the run was committed.")
    planned_end = models.DateTimeField()
    planned_tariff = models.JSONField(null=True)
    is_launched = models.BooleanField(default=False, help_text="gpuplan starts and ends it.")
    is_billed = models.BooleanField(default=False, help_text="An invoice confirms it.")

    class Meta:
        ordering = ["-starts_at", "-pk"]
        indexes = [
            models.Index(fields=["starts_at", "id"], name="run_start"),
            models.Index(fields=["num_gpus", "id"], name="run_size"),
            models.Index(fields=["trust", "starts_at", "id", "state", "job"], name="run_trust"),
            models.Index(Cast("cost", models.FloatField()), "id", name="run_cost"),
            models.Index(
                fields=["job", "state", "trust", "starts_at", "ends_at", "num_gpus", "pool", "cost"],
                name="run_of_job",
            ),
            models.Index(fields=["team", "ends_at"], condition=CONFIRMED_COMPLETION, name="run_history"),
            # All that a team's list filters and sorts by, so that it reads only the rows of its page.
            models.Index(
                fields=["team", "state", "trust", "starts_at", "ends_at", "num_gpus", "pool", "cost", "job"],
                name="run_of_team",
            ),
        ]

    def __str__(self) -> str:
        return f"{self.job} on {self.pool}"

    @property
    def is_open(self) -> bool:
        return self.state in OPEN_RUN_STATES

    @cached_property
    def listed_events(self) -> list["RunEvent"]:
        """Its events. A list prefetches into this, which saves creating a manager for each run."""
        return list(self.events.all())

    @property
    def is_certain(self) -> bool:
        """Whether it is known to have happened. Only such runs count in chargeback and savings."""
        return self.trust == Trust.CONFIRMED or self.is_billed


class RunEvent(models.Model):
    run = models.ForeignKey(Run, models.CASCADE, related_name="events")
    at = models.DateTimeField()
    state = models.CharField(max_length=20, choices=RunState.choices)
    cause = models.CharField(max_length=300)
    user = models.ForeignKey(User, models.PROTECT, null=True, related_name="+")

    class Meta:
        ordering = ["pk"]

    def __str__(self) -> str:
        return f"{self.state}: {self.cause}"


class Rental(models.Model):
    """One rented machine from start to release, whoever started it."""

    provider = models.ForeignKey(Provider, models.PROTECT, related_name="rentals")
    resource_id = models.CharField(
        max_length=400, help_text="As on the invoice, such as the instance or pod id."
    )
    gpu_type = models.ForeignKey(
        GpuType, models.PROTECT, null=True, blank=True, related_name="+", verbose_name="GPU type"
    )
    num_gpus = models.PositiveIntegerField(
        "GPUs",
        null=True,
        blank=True,
        validators=[Between(1, MAX_GPUS)],
        help_text="For an invoice that does not say.",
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
