from datetime import datetime
from functools import cached_property
from typing import Any, ClassVar

from django.contrib.auth.models import AbstractUser, UserManager
from django.contrib.auth.password_validation import validate_password
from django.core.exceptions import ValidationError
from django.db import models
from django.db.models.functions import Concat, Left
from django.utils import timezone
from django.utils.crypto import salted_hmac

from core.fields import CodeListField, ExactDecimalField
from core.names import refuse_look_alikes
from core.validators import Between, unprivileged_unix_user


class Role(models.TextChoices):
    """In rising order of what they may change. What they see differs: a viewer sees every team."""

    VIEWER = "viewer", "Viewer"
    MEMBER = "member", "Member"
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
    preemptible_by_default = models.BooleanField(
        default=False, help_text="For new jobs with checkpoints that do not say."
    )
    regions = CodeListField(
        "residency regions", help_text="Its jobs run only at sites in these, such as EU. Empty: anywhere."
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


class Accounts(Users):
    """Leaves out the stand-ins, so that nothing lists, edits or signs in as one."""

    use_in_migrations = False

    def get_queryset(self) -> models.QuerySet["User"]:
        return super().get_queryset().filter(scheduler_name="")


class User(AbstractUser):
    """An account, or a stand-in that owns the jobs of a scheduler's user who has none."""

    role = models.CharField(max_length=10, choices=Role, default=Role.LEAD)
    teams = models.ManyToManyField(
        Team,
        related_name="people",
        blank=True,
        help_text="A member or team lead submits for these teams, and sees their jobs.",
    )
    unix_user = models.CharField(
        "Unix user",
        max_length=32,
        blank=True,
        default="",
        validators=[unprivileged_unix_user],
        help_text="Their jobs run as this user on Slurm. Empty: as their team's user.",
    )
    oidc_identity = models.TextField(
        blank=True, default="", editable=False, help_text="The provider's issuer and subject."
    )
    session_salt = models.CharField(
        max_length=32, blank=True, default="", editable=False, help_text="A new one ends all sessions."
    )

    scheduler_name = models.CharField(
        max_length=150, blank=True, default="", editable=False, help_text="Only a stand-in has one."
    )
    successor = models.ForeignKey(
        "self",
        models.SET_NULL,
        null=True,
        blank=True,
        editable=False,
        related_name="+",
        help_text="The account that has taken over a stand-in's jobs.",
    )

    objects: ClassVar[Accounts] = Accounts()
    with_stand_ins: ClassVar[models.Manager["User"]] = models.Manager()

    class Meta:
        ordering = ["username"]
        constraints = [
            models.UniqueConstraint(
                fields=["oidc_identity"], condition=~models.Q(oidc_identity=""), name="one_user_per_identity"
            )
        ]

    def save(self, *args: Any, **options: Any) -> None:
        if not self.scheduler_name and "username" in (options.get("update_fields") or ["username"]):
            # An account may take a stand-in's name. No account's has a space.
            stand_in = User.with_stand_ins.filter(username=self.username).exclude(scheduler_name="")
            stand_in.update(
                username=Concat(
                    Left("username", 120), models.Value(" #"), "pk", output_field=models.CharField()
                )
            )
        super().save(*args, **options)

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
    def is_viewer(self) -> bool:
        return self.role == Role.VIEWER

    @property
    def is_lead(self) -> bool:
        return self.has_role(Role.LEAD)

    @property
    def is_planner(self) -> bool:
        return self.has_role(Role.PLANNER)

    @property
    def is_admin(self) -> bool:
        return self.role == Role.ADMIN

    @cached_property
    def team_ids(self) -> frozenset[int]:
        return frozenset(self.teams.values_list("pk", flat=True))

    @property
    def sees_all_teams(self) -> bool:
        return self.is_planner or self.is_viewer

    def sees_team(self, team_id: int) -> bool:
        return self.sees_all_teams or team_id in self.team_ids

    def manages_team(self, team_id: int) -> bool:
        return self.is_planner or (self.is_lead and team_id in self.team_ids)

    def may_change(self, team_id: int, owner_id: int | None) -> bool:
        """Whether they may change a job or run that has this team and owner."""
        is_theirs = self.role == Role.MEMBER and owner_id == self.pk and team_id in self.team_ids
        return is_theirs or self.manages_team(team_id)

    def visible_teams(self) -> models.QuerySet[Team]:
        return Team.objects.all() if self.sees_all_teams else self.teams.all()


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
