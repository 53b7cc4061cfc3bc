import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property, lru_cache
from typing import Any

import msgspec
from django.db import models
from django.urls import reverse

from core.fields import ExactDecimalField
from core.models import Singleton, User
from core.prepared import prepared
from planner.scheduling.diff import Version
from planner.scheduling.proposals import PauseProposal
from planner.scheduling.snapshot import Placement, pairs

LARGEST_USEFUL_GAP = 0.25


@dataclass(frozen=True)
class SlotPrices:
    """What one more GPU is worth an hour, by scenario pool, for each slot from `start` on."""

    start: int
    by_pool: Mapping[str, Sequence[float]]


def pack(document: dict[str, Any]) -> bytes:
    return zlib.compress(json.dumps(document, separators=(",", ":"), allow_nan=False).encode(), level=3)


@lru_cache(maxsize=2)
def _parse_placements(section: bytes) -> dict[int, Placement]:
    """Cached, as each step of planning loads the current plan's placements anew while it holds the lock."""
    return {row["job_id"]: Placement.from_json(row) for row in msgspec.json.decode(section)}


class _PlacementKey(msgspec.Struct):
    job_id: int


_PLACEMENT_KEY = msgspec.json.Decoder(_PlacementKey)


class Plans(models.Manager["Plan"]):
    def get_queryset(self) -> models.QuerySet["Plan"]:
        return super().get_queryset().defer("packed_answer", "packed_scenario")

    def current(self) -> "Plan | None":
        return prepared(Plan).filter(state=Plan.State.CURRENT).first()

    def draft(self) -> "Plan | None":
        return prepared(Plan).filter(state=Plan.State.DRAFT).first()


class Plan(models.Model):
    """One answer to one scenario. Only its state and who published it ever change."""

    class State(models.TextChoices):
        DRAFT = "draft", "Draft"
        CURRENT = "current", "Current"
        SUPERSEDED = "superseded", "Superseded"
        DISCARDED = "discarded", "Discarded"

    state = models.CharField(max_length=20, choices=State)
    made_at = models.DateTimeField()
    cause = models.CharField(max_length=500)
    author = models.ForeignKey(User, models.PROTECT, null=True, related_name="+")
    published_at = models.DateTimeField(null=True)
    published_by = models.ForeignKey(User, models.PROTECT, null=True, related_name="+")
    starts_at = models.DateTimeField()
    ends_at = models.DateTimeField()
    currency = models.CharField(max_length=3)
    cost = ExactDecimalField(
        help_text="Rent, copying and the value of work not done, over the plan's horizon."
    )
    rent = ExactDecimalField(help_text="The whole rent and copying of its jobs, also outside its horizon.")
    horizon_rent = ExactDecimalField(help_text="Rent and copying, over the plan's horizon.")
    lower_bound = ExactDecimalField(
        null=True, help_text="No plan that is as punctual costs less. Null: none proven."
    )
    gap = models.FloatField(
        null=True, help_text="The most that it costs above the best possible: 0.021 is 2.1 %."
    )
    jobs_placed = models.PositiveIntegerField()
    jobs_waiting = models.PositiveIntegerField()
    jobs_outside = models.PositiveIntegerField(default=0, help_text="Waiting jobs that it leaves out.")
    pools_outside = models.PositiveIntegerField(default=0, help_text="Rented pools that it leaves out.")
    jobs_late = models.PositiveIntegerField()
    jobs_moved = models.PositiveIntegerField()
    seconds = models.FloatField(help_text="How long the optimizer searched.")
    # Compressed JSON, a tenth of the size: a busy day makes hundreds of plans.
    packed_scenario = models.BinaryField()
    packed_answer = models.BinaryField()

    objects = Plans()

    class Meta:
        ordering = ["-pk"]
        indexes = [models.Index(fields=["state"], name="plan_state")]
        constraints = [
            models.UniqueConstraint(
                fields=["state"],
                condition=models.Q(state__in=["draft", "current"]),
                name="one_current_one_draft",
            )
        ]

    def __str__(self) -> str:
        return f"Plan {self.pk}"

    def get_absolute_url(self) -> str:
        return reverse("plan", args=[self.pk])

    @cached_property
    def scenario(self) -> dict[str, Any]:
        return dict(json.loads(zlib.decompress(self.packed_scenario)))

    @cached_property
    def answer(self) -> dict[str, Any]:
        return dict(json.loads(zlib.decompress(self.packed_answer)))

    @cached_property
    def _sections(self) -> dict[str, msgspec.Raw]:
        """The answer's parts, not parsed yet: a page needs only a small one."""
        if "packed_answer" not in vars(self):
            self.packed_answer = prepared(Plan).values_list("packed_answer", flat=True).get(pk=self.pk)
        return msgspec.json.decode(zlib.decompress(self.packed_answer), type=dict[str, msgspec.Raw])

    def _section(self, name: str) -> Any:
        return msgspec.json.decode(self._sections.get(name, b"[]"))  # Earlier releases stored fewer.

    @cached_property
    def placements(self) -> dict[int, Placement]:
        return dict(_parse_placements(bytes(self._sections["bookings"])))

    def placement_for(self, job_id: int) -> Placement | None:
        """One job's placement, without parsing the others."""
        for row in msgspec.json.decode(self._sections["bookings"], type=list[msgspec.Raw]):
            if _PLACEMENT_KEY.decode(row).job_id == job_id:
                return Placement.from_json(msgspec.json.decode(row))
        return None

    @cached_property
    def considered(self) -> frozenset[tuple[int, int]]:
        """The id and revision of each job that the plan knew."""
        return frozenset(pairs(self._section("considered")))

    @property
    def late_jobs(self) -> set[int]:
        return set(self._section("late"))

    @property
    def later_rents(self) -> dict[int, Decimal]:
        return {job_id: Decimal(rent) for job_id, rent in self._section("later_rents")}

    @property
    def version(self) -> Version:
        """What a comparison with another plan looks at."""
        known = {job_id for job_id, _ in self.considered}
        return Version(self.placements, known, self.late_jobs, dict(self._section("stopped")))

    @property
    def has_weak_bound(self) -> bool:
        """Whether the bound is so far below the cost that the gap says nothing about the plan."""
        return self.gap is not None and self.gap > LARGEST_USEFUL_GAP

    @property
    def undone_value(self) -> Decimal:
        """Its cost beyond the rent inside its horizon: waiting, opportunity cost, and later rent."""
        return Decimal(self.cost - self.horizon_rent)

    @property
    def outside_jobs(self) -> set[int]:
        return set(self._section("outside"))

    @property
    def slot_prices(self) -> SlotPrices:
        return SlotPrices(**self._section("slot_prices"))

    @property
    def first_slot(self) -> int:
        """The first slot in which a job could start."""
        return int(self._section("first_slot"))

    @property
    def history(self) -> list[list[float | None]]:
        """The search's seconds, cost and bound."""
        return list(self._section("history"))

    @property
    def proposals(self) -> list[PauseProposal]:
        return [PauseProposal.from_json(row) for row in self._section("proposals")]


class Solve(models.Model):
    """A worker's claim on the waiting requests. It lapses when the heartbeat stops."""

    class State(models.TextChoices):
        SOLVING = "solving", "Solving"
        IMPROVING = "improving", "Improving"
        DONE = "done", "Done"
        FAILED = "failed", "Failed"
        LOST = "lost", "Lost"

    AT_WORK = (State.SOLVING, State.IMPROVING)

    state = models.CharField(max_length=20, choices=State, default=State.SOLVING, db_index=True)
    started_at = models.DateTimeField()
    heartbeat_at = models.DateTimeField()
    planned_seconds = models.FloatField(default=0)
    progress = models.JSONField(default=list)
    stop_requested = models.BooleanField(default=False)
    error = models.CharField(max_length=500, blank=True)

    class Meta:
        ordering = ["-pk"]

    def __str__(self) -> str:
        return f"Solve {self.pk}"


class ReplanRequest(models.Model):
    """A reason to plan again. It stays until a plan that has taken it into account is stored."""

    cause = models.CharField(max_length=300)
    user = models.ForeignKey(User, models.PROTECT, null=True, related_name="+")
    changes_facts = models.BooleanField(default=True)
    due_at = models.DateTimeField()
    attempts = models.PositiveIntegerField(default=0, help_text="The solves that have taken it.")
    solve = models.ForeignKey(Solve, models.SET_NULL, null=True, related_name="requests")

    class Meta:
        ordering = ["pk"]

    def __str__(self) -> str:
        return self.cause


class Clock(Singleton):
    """How far the periodic tasks have come. Its row is also the lock on jobs, runs and plans."""

    advanced_to = models.DateTimeField(null=True, db_column="followed_to")
    ticked_at = models.DateTimeField(null=True)
    frozen_at = models.DateTimeField(
        null=True, db_column="held_at", help_text="Planning stays at this time until the next plan."
    )
    demand = models.JSONField(
        null=True, help_text="Of the jobs that have yet to arrive, as of the last tick."
    )
    fast_path_mark = models.CharField(max_length=100, default="", help_text="What its last pass had seen.")
    solver_seen_at = models.DateTimeField(null=True)
    launches_reviewed_at = models.DateTimeField(null=True)
    digest_day = models.DateField(null=True)
