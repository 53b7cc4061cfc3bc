"""Admins' rules and decisions. None of them points at a line, so they survive a re-upload."""

from decimal import Decimal

from django.core.exceptions import ValidationError
from django.db import models

from billing.states import LineKind, Status
from core.fields import ExactDecimalField
from core.models import Singleton, Team, User
from core.validators import Between
from fleet.models import Provider


class Tolerances(Singleton):
    rate_percent = ExactDecimalField(
        "rate above the quote, %",
        default=Decimal(2),
        validators=[Between(0, 1000)],
        help_text="A rate may be this much higher.",
    )
    grace_minutes = models.PositiveIntegerField(
        "minutes after release", default=15, validators=[Between(0, 10_080)], help_text="For shutting down."
    )
    least_amount = ExactDecimalField(
        "minimum amount to flag",
        default=Decimal(1),
        validators=[Between(0, 10**9)],
        help_text="For one machine, in the invoice's currency.",
    )

    class Meta:
        verbose_name = verbose_name_plural = "tolerances"


class BillRule(models.Model):
    class Field(models.TextChoices):
        ACCOUNT = "account", "Account"
        SERVICE = "service", "Service"
        TAG = "tag", "Tag"
        KIND = "kind", "Kind"

    class Effect(models.TextChoices):
        TEAM = "team", "Are charged to a team"
        INCLUDE = "include", "Are in scope"
        EXCLUDE = "exclude", "Are outside gpuplan"
        SHARE = "share", "Are shared out in proportion"
        TEAM_IN_SCOPE = "team_in_scope", "Are charged to a team if they are in scope"
        ONLY = "only", "Are in scope, and all unnamed lines are outside"

    TEAM_EFFECTS = (Effect.TEAM, Effect.TEAM_IN_SCOPE)

    provider = models.ForeignKey(
        Provider, models.CASCADE, null=True, blank=True, related_name="+", help_text="Empty: all."
    )
    field = models.CharField("lines whose", max_length=10, choices=Field, default=Field.ACCOUNT)
    value = models.CharField(
        "is",
        max_length=300,
        help_text="An id or a name; a tag as key=value; a kind, such as tax. * stands for any text.",
    )
    effect = models.CharField("then they", max_length=20, choices=Effect, default=Effect.TEAM)
    team = models.ForeignKey(Team, models.CASCADE, null=True, blank=True, related_name="+")

    class Meta:
        ordering = ["pk"]
        verbose_name = "bill rule"

    def __str__(self) -> str:
        return f"{self.get_field_display()} {self.value}"

    def clean(self) -> None:
        if self.effect not in self.TEAM_EFFECTS:
            self.team = None
        elif not self.team_id:
            raise ValidationError({"team": "Choose the team that pays."})
        if self.field == self.Field.TAG and "=" not in self.value:
            raise ValidationError({"value": "Write a tag as key=value, or key=* for any value."})
        kinds = {word.lower() for choice in LineKind.choices for word in choice}
        if (
            self.field == self.Field.KIND
            and "*" not in self.value
            and self.value.strip().lower() not in kinds
        ):
            raise ValidationError({"value": f"The kinds of line are {', '.join(LineKind.values)}."})


class BilledCostMonth(models.Model):
    """A month that was closed with a chargeback of billed cost. Its corrections use that method too."""

    month = models.DateField(unique=True)

    def __str__(self) -> str:
        return f"{self.month:%B %Y}"


class Decision(models.Model):
    """An admin's decision on one machine, for all of a provider's invoices of one month."""

    provider = models.ForeignKey(Provider, models.CASCADE, related_name="+")
    month = models.DateField()
    subject_key = models.CharField(max_length=32)
    label = models.TextField()
    status = models.CharField(max_length=10, choices=Status)
    run_ids = models.JSONField(default=list, blank=True)
    shares = models.JSONField(default=dict, blank=True, help_text="Per cent, by team id.")
    seen = models.JSONField(
        default=dict, blank=True, help_text="The amount of each flag. More than that needs a new look."
    )
    comment = models.TextField(blank=True, max_length=2000)
    user = models.ForeignKey(User, models.PROTECT, null=True, blank=True, related_name="+")
    decided_at = models.DateTimeField()

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["provider", "month", "subject_key"], name="one_decision")
        ]

    def __str__(self) -> str:
        return self.label
