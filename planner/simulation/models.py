from datetime import datetime
from pathlib import Path
from typing import Any

from django.conf import settings
from django.core.exceptions import ValidationError
from django.db import models
from django.urls import reverse
from django.utils.text import capfirst

from core.fields import ExactDecimalField
from core.models import User
from core.money import format_money, format_rate
from core.text import count
from core.validators import Between
from fleet.models import Pool, Site
from planner.plans.rules import AMOUNT


class Simulation(models.Model):
    """A question that takes minutes or hours to answer. `planner/simulation_kinds.py` lists the kinds."""

    class State(models.TextChoices):
        QUEUED = "queued", "Queued"
        RUNNING = "running", "Running"
        DONE = "done", "Done"
        FAILED = "failed", "Failed"

    IN_PROGRESS = (State.QUEUED, State.RUNNING)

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
        abstract = True
        ordering = ["-pk"]

    @property
    def log_path(self) -> Path:
        return Path(settings.DATA_FOLDER) / "logs" / self.log_digest

    @property
    def in_progress(self) -> bool:
        return self.state in self.IN_PROGRESS


class Replay(Simulation):
    class Kind(models.TextChoices):
        LOG = "log", "A job log"
        WAITING_PRICES = "waiting_prices", "The recent jobs, at several prices of waiting"

    kind = models.CharField(max_length=20, choices=Kind, default=Kind.LOG)
    spot_trace = models.JSONField(null=True)

    def __str__(self) -> str:
        return f"Replay of {self.log_name if self.kind == self.Kind.LOG else 'the recent jobs'}"

    def get_absolute_url(self) -> str:
        return reverse("replay", args=[self.pk]) if self.kind == self.Kind.LOG else reverse("waiting-prices")


class WhatIf(models.Model):
    class State(models.TextChoices):
        QUEUED = "queued", "Queued"
        SOLVING = "solving", "Solving"
        DONE = "done", "Done"
        FAILED = "failed", "Failed"

    racks = models.IntegerField(
        "racks to add",
        default=0,
        blank=True,
        validators=[Between(-5000, 5000)],
        help_text="A negative number loses them.",
    )
    racks_pool = models.ForeignKey(
        Pool, models.SET_NULL, null=True, blank=True, related_name="+", verbose_name="in the pool"
    )
    lost_site = models.ForeignKey(
        Site, models.SET_NULL, null=True, blank=True, related_name="+", verbose_name="lose the site"
    )
    price_per_gpu_hour = ExactDecimalField(
        "new price per GPU hour", null=True, blank=True, validators=[Between(0, 10**7)]
    )
    priced_pool = models.ForeignKey(
        Pool, models.SET_NULL, null=True, blank=True, related_name="+", verbose_name="for the pool"
    )
    demand_percent = models.PositiveIntegerField(
        "demand, %", default=100, validators=[Between(1, 500)], help_text="Of the work that has not started."
    )
    daily_rent_budget = ExactDecimalField(null=True, blank=True, validators=[AMOUNT])
    compare_budgets = models.BooleanField(
        "chart rent against work done", default=False, help_text="Plans the day under several rent budgets."
    )

    question = models.CharField(max_length=500, blank=True, editable=False)
    asked_by = models.ForeignKey(
        User, models.PROTECT, null=True, blank=True, related_name="+", editable=False
    )
    asked_at = models.DateTimeField(editable=False)
    state = models.CharField(max_length=20, choices=State, default=State.QUEUED, editable=False)
    heartbeat_at = models.DateTimeField(null=True, blank=True, editable=False)
    attempts = models.PositiveSmallIntegerField(default=0, editable=False)
    answer = models.JSONField(null=True, blank=True, editable=False)
    error = models.CharField(max_length=500, blank=True, editable=False)

    class Meta:
        ordering = ["-pk"]
        verbose_name = "what-if"

    def __str__(self) -> str:
        return self.question

    def get_absolute_url(self) -> str:
        return reverse("what-if", args=[self.pk])

    def clean(self) -> None:
        if bool(self.racks) != bool(self.racks_pool):
            missing = "racks_pool" if self.racks else "racks"
            raise ValidationError({missing: "Give both the racks and their pool."})
        if self.racks_pool and not self.racks_pool.is_own:
            raise ValidationError({"racks_pool": "Only own pools have racks."})
        if self.racks_pool and -self.racks > (have := self.racks_pool.racks.filter(retired_at=None).count()):
            raise ValidationError({"racks": f"{self.racks_pool} has only {count(have, 'rack')}."})
        if (self.price_per_gpu_hour is None) != (self.priced_pool is None):
            raise ValidationError({"priced_pool": "Give both the new price and its pool."})
        if self.priced_pool and self.priced_pool.is_own:
            raise ValidationError({"priced_pool": "Only rented pools have a price."})
        if not self.describe(""):
            raise ValidationError("Change at least one thing, or ask for the chart of budgets.")

    @property
    def affected_jobs(self) -> list[dict[str, Any]]:
        """The jobs that the change affects, with starts as datetimes. Older answers name no jobs."""

        def parsed(place: dict[str, Any] | None) -> dict[str, Any] | None:
            return place and place | {"start": datetime.fromisoformat(place["start"])}

        jobs = (self.answer or {}).get("jobs", ())
        return [job | {"before": parsed(job["before"]), "after": parsed(job["after"])} for job in jobs]

    def describe(self, currency: str) -> str:
        parts = []
        if self.racks:
            verb = "add" if self.racks > 0 else "lose"
            parts.append(f"{verb} {count(abs(self.racks), 'rack')} in {self.racks_pool}")
        if self.lost_site:
            parts.append(f"lose {self.lost_site}")
        if self.price_per_gpu_hour is not None:
            parts.append(f"{self.priced_pool} at {format_rate(self.price_per_gpu_hour, currency)}")
        if self.demand_percent != 100:
            parts.append(f"demand at {self.demand_percent} %")
        if self.daily_rent_budget is not None:
            parts.append(f"a daily rent budget of {format_money(self.daily_rent_budget, currency)}")
        if self.compare_budgets:
            parts.append("compare rent budgets")
        return str(capfirst(", ".join(parts)))
