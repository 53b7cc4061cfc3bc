from django.db import models

from core.fields import ExactDecimalField
from core.models import Singleton, Team, User
from core.validators import Between
from planner.plans.models import Plan


class TopUp(models.Model):
    """More rent budget for one team and one month."""

    class State(models.TextChoices):
        ASKED = "asked", "Requested"
        APPROVED = "approved", "Approved"
        DECLINED = "declined", "Declined"

    team = models.ForeignKey(Team, models.CASCADE, related_name="top_ups")
    amount = ExactDecimalField(validators=[Between(1, 10**12)])
    reason = models.CharField(max_length=300)
    month = models.DateField(editable=False, help_text="Its first day.")
    state = models.CharField(max_length=10, choices=State, default=State.ASKED, editable=False)
    asked_by = models.ForeignKey(
        User, models.PROTECT, null=True, blank=True, related_name="+", editable=False
    )
    decided_by = models.ForeignKey(
        User, models.PROTECT, null=True, blank=True, related_name="+", editable=False
    )

    class Meta:
        ordering = ["-pk"]
        verbose_name = "top-up"

    def __str__(self) -> str:
        return f"Top-up for {self.team}, {self.month:%B %Y}"


class MemberLimit(models.Model):
    """What one person may use of their team's GPUs and money."""

    team = models.ForeignKey(Team, models.CASCADE, related_name="member_limits")
    user = models.ForeignKey(User, models.CASCADE, related_name="limits")
    max_gpus = models.PositiveIntegerField(
        "maximum GPUs in use",
        null=True,
        blank=True,
        validators=[Between(1, 10**6)],
        help_text="Own and rented, at any one time. Empty: no limit.",
    )
    monthly_rent = ExactDecimalField(
        "maximum rent a month",
        null=True,
        blank=True,
        validators=[Between(0, 10**12)],
        help_text="With copying. Empty: no limit.",
    )

    class Meta:
        ordering = ["pk"]
        constraints = [models.UniqueConstraint(fields=["team", "user"], name="one_limit_per_member")]

    def __str__(self) -> str:
        return f"Limits of {self.user} in {self.team}"


class BudgetWarning(models.Model):
    """A team is warned once for each month and size of its budget."""

    team = models.ForeignKey(Team, models.CASCADE, related_name="+")
    month = models.DateField()
    limit = ExactDecimalField()

    def __str__(self) -> str:
        return f"{self.team}, {self.month:%B %Y}"


class FairnessCost(models.Model):
    """How much more a plan's scenario costs with fair shares and the starvation limit than without."""

    plan = models.OneToOneField(Plan, models.CASCADE, related_name="fairness_cost")
    measured_at = models.DateTimeField()
    amount = ExactDecimalField()
    more_late = models.IntegerField(help_text="Jobs that are late for it.")

    class Meta:
        ordering = ["-pk"]

    def __str__(self) -> str:
        return f"Fairness in {self.plan}"


class FairnessAttempt(Singleton):
    """The latest measurement that was begun. One that kills its worker is not begun again."""

    plan = models.ForeignKey(Plan, models.SET_NULL, null=True, related_name="+")
    begun_at = models.DateTimeField(null=True)
