import secrets
import string
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from functools import cached_property
from typing import Any, Self

from django.db import models
from django.urls import reverse
from django.utils.crypto import salted_hmac

from core.fields import ExactDecimalField
from core.models import Singleton
from core.validators import Between
from fleet.backends.interface import Order, Worker, WorkerState
from fleet.models import Backend
from fleet.tariff import Tariff
from planner.jobs.models import Job
from planner.runs.models import Run
from planner.scheduling.spot_policy import Situation
from planner.states import Ending

ACTIVE_WORKER_STATES = (WorkerState.PENDING, WorkerState.STARTING, WorkerState.RUNNING)


def random_word(length: int = 8) -> str:
    return "".join(secrets.choice(string.ascii_lowercase + string.digits) for _ in range(length))


class LaunchRules(Singleton):
    installation_id = models.CharField(
        max_length=8,
        default=random_word,
        editable=False,
        db_column="mark",
        help_text="On all that this installation starts.",
    )
    is_stopped = models.BooleanField(
        "stop all new launches", default=False, help_text="Running jobs continue."
    )
    database_identity = models.CharField(max_length=32, blank=True, editable=False)
    is_copy = models.BooleanField(
        default=False, editable=False, help_text="It touches no machine until launches go on."
    )
    admin_daily_rent_budget = ExactDecimalField(
        null=True, blank=True, editable=False, help_text="As an admin set it. Planners may only go below."
    )
    admin_approval_above = ExactDecimalField(
        null=True, blank=True, editable=False, help_text="As an admin set it. Planners may only go below."
    )
    price_tolerance_percent = models.PositiveIntegerField(
        "price tolerance, %",
        default=5,
        validators=[Between(0, 100)],
        help_text="How far a fresh price may exceed the plan's. Cost limits and approvals are exact.",
    )
    start_minutes = models.PositiveIntegerField(
        "start timeout, minutes",
        default=20,
        validators=[Between(3, 1440)],
        help_text="A run that has not started by then gives back what it has, and is planned again.",
    )
    unavailable_minutes = models.PositiveIntegerField(
        "back-off after no capacity, minutes",
        default=30,
        validators=[Between(1, 1440)],
        help_text="After it had no capacity, or took a spot machine back.",
    )
    grace_seconds = models.PositiveIntegerField(
        "checkpoint grace period, seconds", default=120, validators=[Between(5, 600)]
    )
    most_interruptions = models.PositiveIntegerField(
        "spot interruptions in a row",
        default=Situation.most_interruptions,
        validators=[Between(1, 100)],
        help_text="After this many runs that were too short to pay off, a job moves to on demand.",
    )

    class Meta:
        verbose_name = verbose_name_plural = "launch rules"

    def clean(self) -> None:
        if not self.is_stopped:  # Letting a copy launch makes it the original.
            self.is_copy = False

    @property
    def has_rent_limit(self) -> bool:
        """Whether an admin has set one. Until then, nothing is launched on a back end that spends money."""
        return self.admin_daily_rent_budget is not None or self.admin_approval_above is not None


class Stale(Exception):
    """Someone else has changed the launch. The next pass reads it afresh."""


@dataclass(frozen=True)
class TrackedWorker:
    """A worker as last seen. One that is not listed yet is known only from the answer to the request."""

    id: str
    state: str
    rank: int = 0
    machines: int = 1
    nodes: Sequence[str] = ()
    reason: str = ""
    was_reclaimed: bool = False
    is_listed: bool = False
    missing_since: int | None = None
    is_extra: bool = False  # A second one for its rank, which is ended on sight.

    @classmethod
    def of(cls, worker: Worker, *, is_listed: bool) -> Self:
        seen = (worker.rank, worker.machines, list(worker.nodes), worker.reason[:300], worker.was_reclaimed)
        return cls(worker.id, str(worker.state), *seen, is_listed)

    def as_worker(self, key: str) -> Worker:
        return Worker(self.id, key, WorkerState(self.state), self.machines, self.rank)

    @property
    def is_over(self) -> bool:
        return self.state not in ACTIVE_WORKER_STATES


class Launch(models.Model):
    """The capacity for one run, from the intent to the confirmed release. Write it with `save_changes`."""

    class State(models.TextChoices):
        INTENDED = "intended", "Pending"
        REQUESTED = "requested", "Requested"
        RUNNING = "running", "Running"
        RELEASING = "releasing", "Releasing"
        RELEASED = "released", "Released"

    run = models.OneToOneField(Run, models.PROTECT, related_name="launch")
    job = models.ForeignKey(Job, models.PROTECT, related_name="launches")
    backend = models.ForeignKey(Backend, models.PROTECT, related_name="launches")
    key = models.CharField(max_length=63, unique=True, help_text="The idempotency key.")
    state = models.CharField(max_length=20, choices=State, default=State.INTENDED)
    version = models.PositiveIntegerField(default=0)
    is_followed = models.BooleanField(default=True, help_text="Its run is up to date with it.")
    frozen_order = models.JSONField(null=True)
    tariff = models.JSONField(null=True, help_text="The quote as refreshed just before renting.")

    created_at = models.DateTimeField()
    sends = models.PositiveSmallIntegerField(default=0)
    sent_at = models.DateTimeField(null=True, help_text="Written before each call.")
    is_answered = models.BooleanField(default=False)
    workers = models.JSONField(default=list, help_text="Every worker that it has had, as last seen.")
    held_at = models.DateTimeField(null=True, help_text="When it got its GPUs.")
    running_at = models.DateTimeField(null=True)
    ending = models.CharField(max_length=20, choices=Ending.choices, blank=True)
    detail = models.CharField(max_length=500, blank=True)
    ending_at = models.DateTimeField(null=True)
    released_at = models.DateTimeField(null=True, help_text="When the provider confirmed the release.")
    closed_at = models.DateTimeField(null=True, db_index=True)
    holds_until = models.DateTimeField(null=True, help_text="The end of the hold on its job or its pool.")

    allowance = ExactDecimalField(null=True, help_text="What is left of the job's cost limit.")
    seconds_allowed = models.PositiveIntegerField(null=True)
    rate = ExactDecimalField(default=Decimal(0), help_text="The hourly cost of its machines and disks.")
    disk_rate = ExactDecimalField(default=Decimal(0))
    earlier_disk_rate = ExactDecimalField(
        default=Decimal(0), help_text="The hourly cost of the disks that the job's earlier runs keep."
    )
    usd_rate = ExactDecimalField(null=True, help_text="What a dollar was worth.")
    most_usd = ExactDecimalField(null=True, help_text="The highest hourly price for one machine.")
    accrued = ExactDecimalField(default=Decimal(0), help_text="The cost up to `accrued_at`.")
    accrued_at = models.DateTimeField(null=True)
    overrun = ExactDecimalField(default=Decimal(0), help_text="The cost above its cost limit.")
    overrun_seconds = models.PositiveIntegerField(default=0, help_text="The time past its first limit.")

    mismatch = models.CharField(max_length=300, blank=True, help_text="How the grant differs from the order.")
    missing_output = models.CharField(max_length=300, null=True, help_text="Null: not looked for.")  # noqa: DJ001
    exit_code = models.SmallIntegerField(null=True, help_text="The program's. 128 + N after signal N.")
    has_begun = models.BooleanField(default=False, help_text="Its runner has left a receipt.")
    checkpoint_at = models.DateTimeField(null=True)
    their_checkpoint = models.BigIntegerField(null=True, help_text="The same, by the machine's clock.")
    has_disks = models.BooleanField(default=False, db_index=True, help_text="Its machines are only stopped.")
    keeps_disks = models.BooleanField(default=False, help_text="Nobody has asked to delete its disks.")
    kept_disk_rate = ExactDecimalField(null=True, help_text="The kept disks' hourly cost. Null: not known.")
    disks_expire_at = models.DateTimeField(null=True, help_text="When the cost limit has them deleted.")
    disks_warned_at = models.DateTimeField(null=True)
    disks_kept_until = models.DateTimeField(null=True, help_text="Someone has agreed to pay until then.")
    disks_deleted_at = models.DateTimeField(null=True)
    # The runner's reports write these, but never prove that a run is complete.
    heard_at = models.DateTimeField(null=True)
    percent = models.FloatField(null=True)
    reported_end = models.CharField(max_length=20, blank=True)

    class Meta:
        ordering = ["-pk"]
        verbose_name_plural = "launches"
        constraints = [
            models.UniqueConstraint(
                fields=["job"], condition=models.Q(closed_at=None), name="one_open_launch"
            )
        ]

    def __str__(self) -> str:
        return self.key

    def get_absolute_url(self) -> str:
        return reverse("launch", args=[self.pk])

    @cached_property
    def order(self) -> Order:
        return Order.from_json(self.frozen_order or {})

    @property
    def agreed_tariff(self) -> Tariff | None:
        return Tariff.from_json(self.tariff)

    @property
    def tracked_workers(self) -> list[TrackedWorker]:
        return [TrackedWorker(**row) for row in self.workers]

    @property
    def ordered_workers(self) -> list[TrackedWorker]:
        """The tracked workers without the extra ones."""
        return [worker for worker in self.tracked_workers if not worker.is_extra]

    @property
    def cause(self) -> str:
        """Why it ended, without a final full stop."""
        return ". ".join(filter(None, [self.get_ending_display(), self.detail.strip().rstrip(".")]))

    @property
    def token(self) -> str:
        """The runner's token. It is derived, so that it is stored nowhere and a repeated request is equal."""
        return f"{self.key}.{salted_hmac('gpuplan.launch', self.key, algorithm='sha256').hexdigest()}"

    def save_changes(self, **values: Any) -> None:
        """Writes the values that differ, in one statement. Raises Stale if the row has a newer version."""
        if changed := {name: value for name, value in values.items() if getattr(self, name) != value}:
            changed["version"] = self.version + 1
            is_released = changed.get("state") == Launch.State.RELEASED
            if is_released or changed.keys() & {"held_at", "running_at", "released_at"}:
                changed["is_followed"] = False
            if not Launch.objects.filter(pk=self.pk, version=self.version).update(**changed):
                raise Stale(self.key)
            vars(self).update(changed)

    def end(self, ending: Ending, detail: str, now: datetime, **values: Any) -> None:
        self.save_changes(ending=ending, detail=detail[:500], ending_at=now, **values)


class Alarm(models.Model):
    """Something that may cost money, and needs a person."""

    subject = models.CharField(max_length=500, help_text="Only one is open for each.")
    text = models.CharField(max_length=800)
    path = models.CharField(max_length=200)
    raised_at = models.DateTimeField()
    acknowledged_at = models.DateTimeField(null=True)
    cleared_at = models.DateTimeField(null=True)

    class Meta:
        ordering = ["-pk"]
        constraints = [
            models.UniqueConstraint(
                fields=["subject"], condition=models.Q(cleared_at=None), name="one_open_alarm"
            )
        ]

    def __str__(self) -> str:
        return self.text
