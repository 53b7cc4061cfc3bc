"""Users and teams, the installation, the audit log, notifications, uploads and repeated requests."""

import os
import uuid
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self
from zoneinfo import ZoneInfo

from django.conf import settings
from django.contrib.auth.models import AbstractUser, UserManager
from django.contrib.auth.password_validation import validate_password
from django.core.exceptions import ValidationError
from django.core.serializers.json import DjangoJSONEncoder
from django.core.validators import MaxLengthValidator
from django.db import models
from django.urls import reverse
from django.utils import timezone
from django.utils.crypto import salted_hmac

from core.encryption import EncryptedTextField, is_undecryptable
from core.fields import ExactDecimalField
from core.names import refuse_look_alikes
from core.validators import Between, currency_code, known_time_zone, time_zones


class Role(models.TextChoices):
    """In rising order: each role may do all that the ones before it may."""

    LEAD = "lead", "Team lead"
    PLANNER = "planner", "Capacity planner"
    ADMIN = "admin", "Admin"


RANKS = {role.value: rank for rank, role in enumerate(Role)}


class Team(models.Model):
    name = models.CharField(max_length=100, unique=True)
    slug = models.SlugField("short name", unique=True, blank=True, help_text="Used in the API and in files.")
    home_site = models.ForeignKey(
        "fleet.Site", models.PROTECT, related_name="teams", help_text="Where the team's data is."
    )
    may_rent = models.BooleanField(
        "may use rented GPUs", default=True, help_text="Otherwise its jobs run only on own GPUs."
    )
    monthly_rent_budget = ExactDecimalField(
        null=True,
        blank=True,
        validators=[Between(0, 10**12)],
        help_text="For rent and copying. No plan goes past it. Empty: none.",
    )
    guaranteed_percent = models.FloatField(
        "fair share, %",
        default=0,
        validators=[Between(0, 100)],
        help_text="Its guaranteed share of the own GPU hours. The unused part is lent.",
    )
    priority_hours = models.PositiveIntegerField(
        "weekly limit on urgent or important work",
        null=True,
        blank=True,
        validators=[Between(0, 10**9)],
        help_text="In A100 hours. Empty: no limit.",
    )

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name

    def clean(self) -> None:
        left = 100 - sum(Team.objects.exclude(pk=self.pk).values_list("guaranteed_percent", flat=True))
        if (self.guaranteed_percent or 0) > left + 1e-9:
            raise ValidationError({"guaranteed_percent": f"The other teams' fair shares leave {left:.4g} %."})


class Users(UserManager["User"]):
    def create_superuser(
        self, username: str, email: str | None = None, password: str | None = None, **fields: Any
    ) -> "User":
        """Django's command checks no password from the environment, and offers to skip its check."""
        user = self.model(username=username, email=email or "")
        refuse_look_alikes(user)
        if password is not None:
            validate_password(password, user)
        return super().create_superuser(username, email, password, **{"role": Role.ADMIN, **fields})


class User(AbstractUser):
    role = models.CharField(max_length=10, choices=Role, default=Role.LEAD)
    teams = models.ManyToManyField(
        Team, related_name="leads", blank=True, help_text="A team lead sees and manages these teams' jobs."
    )
    oidc_identity = models.TextField(
        blank=True, default="", editable=False, help_text="The provider's issuer and subject."
    )
    session_salt = models.CharField(
        max_length=32, blank=True, default="", editable=False, help_text="A new one ends all sessions."
    )

    objects: ClassVar[Users] = Users()

    class Meta:
        ordering = ["username"]
        constraints = [
            models.UniqueConstraint(
                fields=["oidc_identity"], condition=~models.Q(oidc_identity=""), name="one_user_per_identity"
            )
        ]

    def clean(self) -> None:
        super().clean()
        admins = User.objects.filter(role=Role.ADMIN, is_active=True)
        if not (self.is_admin and self.is_active) and list(admins.values_list("pk", flat=True)) == [self.pk]:
            raise ValidationError("This is the only admin. Make another one first.")

    def get_session_auth_hash(self) -> str:
        """Sessions, reset links and device cookies are valid only while this stays the same."""
        of_password = super().get_session_auth_hash()
        if not self.session_salt:
            return of_password
        return salted_hmac(self.session_salt, of_password, algorithm="sha256").hexdigest()

    def has_role(self, role: str) -> bool:
        return RANKS[self.role] >= RANKS[role]

    @property
    def is_planner(self) -> bool:
        return self.has_role(Role.PLANNER)

    @property
    def is_admin(self) -> bool:
        return self.role == Role.ADMIN

    @cached_property
    def team_ids(self) -> frozenset[int]:
        return frozenset(self.teams.values_list("pk", flat=True))

    def sees_team(self, team_id: int) -> bool:
        return self.is_planner or team_id in self.team_ids

    def visible_teams(self) -> models.QuerySet[Team]:
        return Team.objects.all() if self.is_planner else self.teams.all()


class ApiToken(models.Model):
    class Scope(models.TextChoices):
        API = "api", "API"
        CALENDAR = "calendar", "Calendar feed"

    user = models.ForeignKey(User, models.CASCADE, related_name="tokens")
    name = models.CharField(max_length=100)
    scope = models.CharField(max_length=20, choices=Scope, default=Scope.API)
    digest = models.CharField(max_length=64, unique=True, editable=False)
    created_at = models.DateTimeField(auto_now_add=True)
    last_used_at = models.DateTimeField(null=True, blank=True)
    expires_at = models.DateTimeField(null=True, blank=True)

    class Meta:
        ordering = ["-pk"]
        verbose_name = "token"

    def __str__(self) -> str:
        return self.name

    def is_expired(self, now: datetime | None = None) -> bool:
        return self.expires_at is not None and self.expires_at <= (now or timezone.now())


class Singleton(models.Model):
    """A table of one row, made with its defaults on first use."""

    objects: models.Manager[Any]

    class Meta:
        abstract = True

    def __str__(self) -> str:
        return str(self._meta.verbose_name).capitalize()

    @classmethod
    def load(cls) -> Self:
        row: Self = cls.objects.get_or_create(pk=1)[0]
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


OTHER_KEY = "The address was stored under another secret key. Bring that key back, or enter it again."


class Notification(models.Model):
    user = models.ForeignKey(User, models.CASCADE, related_name="notifications")
    title = models.CharField(max_length=300)
    body = models.TextField(blank=True)
    path = models.CharField(max_length=200)
    created_at = models.DateTimeField()
    read_at = models.DateTimeField(null=True)

    class Meta:
        ordering = ["-pk"]
        indexes = [models.Index(fields=["user", "read_at"])]

    def __str__(self) -> str:
        return self.title


def apprise_address(address: str) -> None:
    import apprise

    if is_undecryptable(address):
        raise ValidationError(OTHER_KEY)
    if not apprise.Apprise().add([address]):
        raise ValidationError("Apprise does not know this address. Try jsons://host/path for a webhook.")


class Channel(models.Model):
    """A webhook, chat room or mailing list that gets a copy of notifications."""

    name = models.CharField(max_length=100, unique=True)
    address = EncryptedTextField(
        max_length=1000,
        validators=[apprise_address, MaxLengthValidator(1000)],
        help_text="An Apprise address: jsons://host/path, slack://…, mailtos://… and many more. "
        "It is never shown again.",
    )
    team = models.ForeignKey(
        Team,
        models.CASCADE,
        null=True,
        blank=True,
        help_text="Receives this team's notifications. Without a team, it receives the planners'.",
    )
    last_error = models.CharField(max_length=300, blank=True, editable=False)

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name


class Delivery(models.Model):
    """A message that has yet to be sent, for a channel or an e-mail address."""

    channel = models.ForeignKey(Channel, models.CASCADE, null=True)
    email = models.EmailField(blank=True)
    title = models.CharField(max_length=300)
    body = EncryptedTextField()  # It may hold a link that sets a password.
    attempts = models.PositiveSmallIntegerField(default=0)
    due_at = models.DateTimeField(db_index=True)

    def __str__(self) -> str:
        return self.title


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


class SavedMapping(models.Model):
    """A corrected column mapping, found again by provider or, without one, by the header."""

    kind = models.CharField(max_length=20)
    provider = models.CharField(max_length=200)
    header = models.CharField(max_length=64)
    mapping = models.JSONField()

    def __str__(self) -> str:
        return f"{self.kind} of {self.provider}"


class IdempotencyRecord(models.Model):
    """A write request that has been received, with its answer for when it is sent again."""

    key = models.CharField(max_length=64, primary_key=True, help_text="A digest of the user and their key.")
    fingerprint = models.CharField(max_length=64, help_text="A digest of what was sent.")
    received_at = models.DateTimeField(db_index=True)
    status = models.PositiveSmallIntegerField(null=True, help_text="Null while the request is running.")
    answer = EncryptedTextField(default="", help_text="JSON. It is encrypted, since it may hold a new token.")
    answer_expires_at = models.DateTimeField(null=True, help_text="Null: it is kept as long as the record.")

    def __str__(self) -> str:
        return self.key
