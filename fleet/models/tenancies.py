"""What keeps teams apart on a back end: each has an identity and a storage prefix of its own."""

import getpass

from django.core.exceptions import ValidationError
from django.core.validators import RegexValidator
from django.db import models

from core.models import Team
from fleet.backends.interface import UNIX_USER
from fleet.models.backends import Backend


class Tenancy(models.Model):
    """The identity under which a team's jobs run on a back end."""

    backend = models.ForeignKey(Backend, models.CASCADE, related_name="tenancies", verbose_name="back end")
    team = models.ForeignKey(Team, models.CASCADE, related_name="+")
    name = models.CharField(
        "namespace or account",
        max_length=63,
        blank=True,
        validators=[RegexValidator(r"\A[A-Za-z0-9][A-Za-z0-9_.-]*\Z", "Use letters, digits and . - _ only.")],
        help_text="Kubernetes: the team's own namespace. Slurm: its account, if the cluster has accounts.",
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
        ordering = ["backend", "team"]
        verbose_name, verbose_name_plural = "team mapping", "team mappings"
        constraints = [
            models.UniqueConstraint(
                fields=["backend", "team"],
                name="one_tenancy",
                violation_error_message="This team is mapped there already.",
            )
        ]

    def __str__(self) -> str:
        return f"{self.team} as {self.identity or self.name}"

    @property
    def identity(self) -> str:
        """The team's user, namespace or instance profile, or else the back end's volume."""
        fields = self.backend.rules.mapping_fields
        return str(getattr(self, fields[0])) if fields else self.backend.volume

    def is_shared_with(self, other: "Tenancy") -> bool:
        ours, theirs = self.backend, other.backend
        if ours.kind != theirs.kind or self.team_id == other.team_id:
            return False
        if ours.rules.identities_are_per_profile and ours.profile != theirs.profile:
            return False
        return self.identity.lower() == other.identity.lower()

    def clean(self) -> None:
        if not (self.backend_id and self.team_id):
            return
        kind = self.backend.rules.label
        fields = self.backend.rules.mapping_fields
        if not self.backend.identity_label:
            raise ValidationError({"backend": f"Without a network volume, {kind} needs no team mappings."})
        unused = {"name", "unix_user", "instance_profile"} - set(fields)
        errors = {name: f"{kind} does not use this." for name in unused if getattr(self, name)}
        if fault := self._identity_fault():
            errors[fields[0] if fields else "backend"] = fault
        if errors:
            raise ValidationError(errors)

    def _identity_fault(self) -> str:
        label = self.backend.identity_label
        if not self.identity:
            return f"Each team needs its own {label} on {self.backend}."
        if self.unix_user in ("root", getpass.getuser()):
            return f"Jobs that run as {self.unix_user} could read gpuplan's secret key and database."
        if self.backend.rules.is_reserved(self.identity):
            return f"The {label} {self.identity} is not one team's own, and a job could read its Secrets."
        others = Tenancy.objects.exclude(pk=self.pk).select_related("backend", "team")
        if other := next(filter(self.is_shared_with, others), None):
            return f"{other.team} has this {label}. Teams that share one can read each other's data."
        return ""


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
