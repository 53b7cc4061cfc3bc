from django.db import models

from billing.models.invoices import Invoice
from core.fields import EmailListField, ExactDecimalField
from core.models import Singleton, Team, User
from core.validators import Between
from fleet.models import GpuType, Provider


class InternalRate(models.Model):
    gpu_type = models.OneToOneField(GpuType, models.CASCADE, related_name="+", verbose_name="GPU type")
    rate = ExactDecimalField(
        "rate per GPU hour",
        validators=[Between(0, 10**9)],
        help_text="In your own currency. A change holds from now on.",
    )

    class Meta:
        ordering = ["gpu_type__name"]

    def __str__(self) -> str:
        return f"Internal rate for {self.gpu_type}"


class FormerRate(models.Model):
    """An internal rate that was changed or deleted. It still holds for the hours before `ended_at`."""

    gpu_type = models.ForeignKey(GpuType, models.CASCADE, related_name="+")
    rate = ExactDecimalField()
    ended_at = models.DateTimeField()

    def __str__(self) -> str:
        return f"Former internal rate for {self.gpu_type}"


class ClosedMonth(models.Model):
    month = models.DateField(unique=True)
    starts_at = models.DateTimeField(help_text="In the time zone of then.")
    ends_at = models.DateTimeField()
    closed_at = models.DateTimeField()
    user = models.ForeignKey(User, models.PROTECT, null=True, related_name="+")
    internal_rates = models.JSONField(help_text="By GPU type id.")
    is_itemized = models.BooleanField(default=True, help_text="Its entries name owners and projects.")
    exchange_rates = models.JSONField(default=dict, help_text="By currency: the factor, its day and a note.")
    usage = models.JSONField(null=True, help_text="GPU hours by payer and GPU type. Null: not recorded.")
    rules = models.JSONField(null=True, help_text="The invoice rules of then. Null: not recorded.")
    summary = models.JSONField(null=True, help_text="The money on the month's page. Null: not recorded.")

    class Meta:
        ordering = ["-month"]

    def __str__(self) -> str:
        return f"{self.month:%B %Y}"


class MonthMail(Singleton):
    recipients = EmailListField(
        help_text="With commas between them. They need no account, and see all teams' costs."
    )

    class Meta:
        verbose_name = verbose_name_plural = "monthly e-mail"


class ChargebackEntry(models.Model):
    """A row of a closed month, never edited. A correction's `for_month` lies before it."""

    closed = models.ForeignKey(ClosedMonth, models.PROTECT, related_name="entries")
    for_month = models.DateField()
    provider = models.ForeignKey(
        Provider, models.PROTECT, null=True, related_name="+", help_text="Null: own GPUs."
    )
    team = models.ForeignKey(Team, models.PROTECT, null=True, related_name="+")
    remainder = models.CharField(max_length=40, blank=True)
    currency = models.CharField(max_length=3)
    owner = models.ForeignKey(User, models.PROTECT, null=True, related_name="+")
    project = models.CharField(max_length=100, blank=True, default="")
    invoice = models.ForeignKey(Invoice, models.PROTECT, null=True, related_name="+")
    amount = ExactDecimalField()

    class Meta:
        verbose_name_plural = "chargeback entries"

    def __str__(self) -> str:
        return f"{self.amount} {self.currency}"
