from datetime import datetime
from decimal import Decimal
from pathlib import Path
from typing import Any

from django.conf import settings
from django.core.exceptions import ValidationError
from django.db import models
from django.urls import reverse
from django.utils.text import capfirst

from core.fields import ExactDecimalField, short_code
from core.models import User
from core.money import format_money, format_rate
from core.text import count
from core.validators import Between
from fleet.models import GpuType, Pool, Site
from planner.plans.rules import AMOUNT
from planner.simulation.additions import site_fault, site_named
from planner.usage.models import IdleCost

MAX_ADDED_GPUS = 100_000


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

    class Purchase(models.TextChoices):
        BOUGHT = "own", "Bought"
        COMMITTED = "committed", "Committed"
        ON_DEMAND = "on_demand", "On demand"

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
    added_gpus = models.PositiveIntegerField(
        "GPUs to add", null=True, blank=True, validators=[Between(1, MAX_ADDED_GPUS)]
    )
    added_gpu_type = models.ForeignKey(
        GpuType, models.SET_NULL, null=True, blank=True, related_name="+", verbose_name="of the type"
    )
    added_site = models.CharField(
        "at the site",
        max_length=100,
        blank=True,
        default="",
        help_text="One of yours, a provider's, or a new name.",
    )
    added_price_per_gpu_hour = ExactDecimalField(
        "their price per GPU hour",
        null=True,
        blank=True,
        validators=[Between(0, 10**7)],
        help_text="If bought: written off, with power and space. Empty: the type's idle cost.",
    )
    added_purchase = models.CharField(
        "purchase option",
        max_length=10,
        choices=Purchase,
        blank=True,
        default="",
        help_text="Empty: committed at a provider's site, and otherwise bought.",
    )
    added_region = models.CharField(
        "residency region of a new site",
        max_length=20,
        blank=True,
        default="",
        validators=[short_code],
        help_text="Such as EU. Without one, jobs that are held to regions cannot use it.",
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
        self._clean_added_gpus()
        if not self.describe(""):
            raise ValidationError("Change at least one thing, or ask for the chart of budgets.")

    def _clean_added_gpus(self) -> None:
        """Validate them, and fill in their purchase option and price."""
        needed = ("added_gpus", "added_gpu_type", "added_site")
        optional = ("added_price_per_gpu_hour", "added_purchase", "added_region")
        given = {name for name in (*needed, *optional) if getattr(self, name) not in (None, "")}
        if not given:
            return
        if (gpu_type := self.added_gpu_type) is None or not given.issuperset(needed):
            missing = (name for name in needed if name not in given)
            raise ValidationError(dict.fromkeys(missing, "Added GPUs need a number, a type and a site."))
        if gpu_type.speed is None:
            raise ValidationError({"added_gpu_type": f"{gpu_type} has no speed. Enter one under GPU types."})
        site = site_named(self.added_site, Site.objects.all())
        if not self.added_purchase:
            self.added_purchase = (
                self.Purchase.COMMITTED if site and site.provider_id else self.Purchase.BOUGHT
            )
        is_bought = self.added_purchase == self.Purchase.BOUGHT
        if fault := site_fault(site, is_bought=is_bought):
            raise ValidationError({"added_site": fault})
        if site and site == self.lost_site:
            raise ValidationError({"added_site": f"This what-if loses {site}. Choose another site."})
        self.added_region = self.added_region.upper()
        if site and self.added_region not in ("", site.region):
            raise ValidationError({"added_region": f"{site} exists, and its region is set on its own page."})
        if self.added_price_per_gpu_hour is None:
            if not (entered := is_bought and IdleCost.objects.filter(gpu_type=gpu_type).first()):
                raise ValidationError(
                    {"added_price_per_gpu_hour": f"Give the price of an hour of one {gpu_type}."}
                )
            self.added_price_per_gpu_hour = entered.hourly

    def _added_in_words(self, currency: str) -> str:
        act = {"committed": "commit to", "on_demand": "rent up to"}.get(self.added_purchase, "buy")
        site = site_named(self.added_site, Site.objects.all()) or f"{self.added_site} (a new site)"
        price = format_rate(Decimal(self.added_price_per_gpu_hour), currency)
        return f"{act} {self.added_gpus:,} {self.added_gpu_type} at {site} for {price} a GPU hour"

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
        if self.added_gpus is not None:
            parts.append(self._added_in_words(currency))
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
