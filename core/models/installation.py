import os
from typing import Any, Self
from zoneinfo import ZoneInfo

from django.core.serializers.json import DjangoJSONEncoder
from django.db import models

from core.models.accounts import User
from core.prepared import prepared
from core.validators import currency_code, known_time_zone, time_zones


class Singleton(models.Model):
    """A table of one row, made with its defaults on first use."""

    objects: models.Manager[Any]

    class Meta:
        abstract = True

    def __str__(self) -> str:
        return str(self._meta.verbose_name).capitalize()

    @classmethod
    def load(cls) -> Self:
        row: Self = prepared(cls).filter(pk=1).first() or cls.objects.get_or_create(pk=1)[0]
        return row


def machine_time_zone() -> str:
    """The settings put it into the environment, before Django sets the process's zone to UTC."""
    name = os.environ.get("GPUPLAN_TIME_ZONE", "")
    return name if name in time_zones() else "UTC"


class Installation(Singleton):
    time_zone = models.CharField(
        max_length=60,
        default=machine_time_zone,
        validators=[known_time_zone],
        help_text="Times are shown in it, and a day ends at its midnight.",
    )
    currency = models.CharField(
        max_length=3,
        default="EUR",
        validators=[currency_code],
        help_text="Of all plans. It is fixed once something has been rented.",
    )
    # Set only when the demo fills an empty database. Signing in without a password depends on it.
    is_demo = models.BooleanField(default=False, editable=False)

    @property
    def zone(self) -> ZoneInfo:
        return ZoneInfo(self.time_zone)


class ChangeRecord(models.Model):
    """Who changed what. `before` and `after` hold only the fields that differ."""

    at = models.DateTimeField(auto_now_add=True)
    user = models.ForeignKey(User, models.PROTECT, null=True, related_name="+")
    action = models.CharField(max_length=30)
    object_type = models.CharField(max_length=50)
    object_id = models.BigIntegerField()
    label = models.CharField(max_length=250)
    before = models.JSONField(encoder=DjangoJSONEncoder, default=dict)
    after = models.JSONField(encoder=DjangoJSONEncoder, default=dict)
    address = models.CharField(max_length=45, blank=True, default="", help_text="The caller's, for sign-ins.")

    class Meta:
        ordering = ["-pk"]
        indexes = [models.Index(fields=["action", "at"]), models.Index(fields=["object_type"])]

    def __str__(self) -> str:
        return f"{self.action} {self.object_type} {self.label}"

    @property
    def summary(self) -> str:
        """`gpus: 8 → 16` for a change, and the values that are set for anything else."""
        parts = []
        for name, value in (self.before | self.after).items():
            if name in self.before and name in self.after:
                parts.append(f"{name}: {_shown(self.before[name])} → {_shown(value)}")
            elif value not in (None, "", [], {}):
                parts.append(f"{name}: {value}")
        return "; ".join(parts)


def _shown(value: object) -> object:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return "–" if value in (None, "", []) else value
