"""Which team is who on a connection. Each has an identity and a storage prefix of its own."""

import getpass
import re

from django.core.exceptions import ValidationError
from django.core.validators import RegexValidator
from django.db import models

from core.models import Team
from fleet.backends.interface import UNIX_USER
from fleet.models.backends import Backend
from fleet.models.clusters import Cluster

LAUNCHABLE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")


class TeamMapping(models.Model):
    """A team's account, namespace or instance profile on a connection.

    With `cluster`, the jobs that are seen under its name are the team's. With `backend`, the team's jobs are
    launched under it. Most have both. Save them through fleet.services.team_mappings.
    """

    cluster = models.ForeignKey(Cluster, models.CASCADE, null=True, blank=True, related_name="accounts")
    backend = models.ForeignKey(Backend, models.CASCADE, null=True, blank=True, related_name="tenancies")
    team = models.ForeignKey(Team, models.CASCADE, related_name="+")
    name = models.CharField(
        "account or namespace",
        max_length=100,
        blank=True,
        help_text="The team's Slurm account, or its Kubernetes namespace.",
    )
    unix_user = models.CharField(
        "Unix user",
        max_length=32,
        blank=True,
        validators=[RegexValidator(rf"\A{UNIX_USER.pattern}\Z", "This is not the name of a Unix user.")],
        help_text="Slurm: the team's own user, as whom its jobs run.",
    )
    instance_profile = models.CharField(
        max_length=128,
        blank=True,
        validators=[RegexValidator(r"\A[A-Za-z0-9_+=,.@-]+\Z", "Give the profile's name, not its ARN.")],
        help_text="EC2: the name of the team's own IAM instance profile.",
    )

    class Meta:
        db_table = "fleet_account"
        ordering = ["team", "name", "pk"]
        constraints = [
            models.UniqueConstraint(
                fields=["backend", "team"],
                name="one_tenancy",
                violation_error_message="This team is mapped there already.",
            ),
            models.UniqueConstraint(
                fields=["cluster", "name"],
                name="one_account",
                violation_error_message="This account has a team already.",
            ),
        ]

    def __str__(self) -> str:
        return f"{self.team} as {self.identity or self.name}"

    @property
    def identity(self) -> str:
        """The user, namespace or instance profile that it launches under, or else the connection's volume."""
        if self.backend is None:
            return ""
        fields = self.backend.rules.mapping_fields
        return str(getattr(self, fields[0])) if fields else self.backend.volume

    def is_shared_with(self, other: "TeamMapping") -> bool:
        ours, theirs = self.backend, other.backend
        if not (ours and theirs) or ours.kind != theirs.kind or self.team_id == other.team_id:
            return False
        if ours.rules.identities_are_per_profile and ours.profile != theirs.profile:
            return False
        return self.identity.lower() == other.identity.lower()

    def clean(self) -> None:
        if not self.team_id:
            return
        if errors := self._launching_faults(self.backend) if self.backend else self._observing_faults():
            raise ValidationError(errors)

    def _observing_faults(self) -> dict[str, str]:
        unused = [name for name in ("unix_user", "instance_profile") if getattr(self, name)]
        errors = dict.fromkeys(unused, "Only a mapping that is used for launching has this.")
        return errors if self.name else errors | {"name": "Give the account or namespace."}

    def _launching_faults(self, backend: Backend) -> dict[str, str]:
        kind, fields = backend.rules.label, backend.rules.mapping_fields
        if not backend.identity_label:
            return {"backend": f"Without a network volume, {kind} needs no team mappings."}
        unused = {"name", "unix_user", "instance_profile"} - set(fields)
        errors = {name: f"{kind} does not use this." for name in unused if getattr(self, name)}
        if self.name and not LAUNCHABLE_NAME.fullmatch(self.name):
            errors["name"] = "Use at most 63 letters, digits and . - _ only."
        if fault := self._identity_fault(backend):
            errors[fields[0] if fields else "backend"] = fault
        return errors

    def _identity_fault(self, backend: Backend) -> str:
        label = backend.identity_label
        if not self.identity:
            return f"Each team needs its own {label} on {backend}."
        if self.unix_user in ("root", getpass.getuser()):
            return f"Jobs that run as {self.unix_user} could read gpuplan's secret key and database."
        if backend.rules.is_reserved(self.identity):
            return f"The {label} {self.identity} is not one team's own, and a job could read its Secrets."
        others = Tenancy.objects.exclude(pk=self.pk).select_related("backend", "team")
        if other := next(filter(self.is_shared_with, others), None):
            return f"{other.team} has this {label}. Teams that share one can read each other's data."
        return ""


class AccountManager(models.Manager["Account"]):
    def get_queryset(self) -> models.QuerySet["Account"]:
        return super().get_queryset().exclude(cluster=None)


class Account(TeamMapping):
    """The mappings that give observed jobs their teams."""

    objects = AccountManager()  # type: ignore[misc]

    class Meta:
        proxy = True
        ordering = ["cluster", "name"]
        verbose_name = "team mapping"


class TenancyManager(models.Manager["Tenancy"]):
    def get_queryset(self) -> models.QuerySet["Tenancy"]:
        return super().get_queryset().exclude(backend=None)


class Tenancy(TeamMapping):
    """The mappings under which jobs are launched: at most one for a team on a connection."""

    objects = TenancyManager()  # type: ignore[misc]

    class Meta:
        proxy = True
        ordering = ["backend", "team"]
        verbose_name = "team mapping"


class TeamPrefix(models.Model):
    """The name under which a team's files and secrets are kept. No other team ever gets it.

    It outlasts a change of the team's short name, and the team. Of several, the latest is in use.
    """

    name = models.CharField(max_length=63, unique=True)
    team = models.ForeignKey(Team, models.SET_NULL, null=True, related_name="+")

    class Meta:
        ordering = ["pk"]
        verbose_name_plural = "team prefixes"

    def __str__(self) -> str:
        return self.name
