"""What matching found. Amounts are in the invoice's currency."""

from decimal import Decimal

from django.db import models
from django.urls import reverse

from billing.models.invoices import Invoice
from billing.states import Flag, MatchRule, Part, Status
from core.fields import ExactDecimalField
from planner.models import Run


class Reconciliation(models.Model):
    """The result of matching an invoice. It is written hidden, and then replaces the earlier one."""

    invoice = models.ForeignKey(Invoice, models.PROTECT, related_name="reconciliations")
    is_current = models.BooleanField(default=False)
    made_at = models.DateTimeField()
    last_event = models.BigIntegerField(help_text="The latest run event that it knows.")
    estimate = ExactDecimalField()
    assumed = ExactDecimalField(help_text="Of the estimate, what is neither confirmed nor billed.")
    own_estimate = ExactDecimalField(help_text="In the installation's currency, at each run's frozen rate.")
    exchange_rate = ExactDecimalField(null=True)
    conversion = models.CharField(max_length=200, blank=True)
    parts = models.JSONField()
    chargeback = models.JSONField(help_text="Team id or null, the remainder's name, amount.")
    itemized = models.JSONField(
        default=list, help_text="Team id, owner id, project, amount: parts of the teams' chargeback."
    )
    shared = models.JSONField(
        default=list, help_text="What sharing in proportion has moved. It is part of the chargeback."
    )
    spend = models.JSONField(
        help_text="Day, team id, owner id, project, kind of job, GPU type, purchase, billed, amortized."
    )
    flags = models.JSONField(help_text="For each kind, the number of machines and the amount.")
    to_review = models.PositiveIntegerField()
    notes = models.JSONField(default=list)

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["invoice"], condition=models.Q(is_current=True), name="one_reconciliation"
            )
        ]

    def __str__(self) -> str:
        return f"Reconciliation {self.pk}"


class Subject(models.Model):
    """A billed machine, a run, or a group of other lines. Its key outlasts a re-upload."""

    class Kind(models.TextChoices):
        MACHINE = "machine", "Machine"
        RUN = "run", "Run"
        LINES = "lines", "Other lines"

    reconciliation = models.ForeignKey(
        Reconciliation, models.DO_NOTHING, related_name="subjects", db_index=False
    )
    key = models.CharField(max_length=32)
    kind = models.CharField(max_length=10, choices=Kind)
    label = models.TextField()
    about = models.TextField()
    run_id = models.BigIntegerField(null=True)
    amount = ExactDecimalField(help_text="Billed; for a run, its planned estimate.")
    status = models.CharField(max_length=10, choices=Status)
    flags = models.CharField(max_length=100, help_text="Between commas.")
    flagged = ExactDecimalField()
    details = models.JSONField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["reconciliation", "key"], name="one_subject")]

    def __str__(self) -> str:
        return self.label

    def get_absolute_url(self) -> str:
        if self.run_id:
            return reverse("run-bill", args=[self.run_id])
        return reverse("bill-subject", args=[self.reconciliation.invoice_id, self.key])

    @property
    def hours(self) -> Decimal:
        """A machine's own hours, or its GPU hours if its size is not known."""
        return Decimal(str(self.details.get("gpu_hours", 0))) / (self.details.get("gpus") or 1)

    @property
    def findings(self) -> list[dict[str, str]]:
        return [each | {"label": Flag(each["flag"]).label} for each in self.details.get("findings", ())]


class Entry(models.Model):
    """What one subject adds to one part of the waterfall."""

    reconciliation = models.ForeignKey(
        Reconciliation, models.DO_NOTHING, related_name="entries", db_index=False
    )
    subject_key = models.CharField(max_length=32)
    part = models.CharField(max_length=20, choices=Part)
    amount = ExactDecimalField()
    size = models.FloatField(help_text="For sorting.")

    class Meta:
        indexes = [models.Index(fields=["reconciliation", "subject_key"])]

    def __str__(self) -> str:
        return f"{self.part}: {self.amount}"


class Match(models.Model):
    """What one machine was billed for one run."""

    reconciliation = models.ForeignKey(Reconciliation, models.DO_NOTHING, related_name="matches")
    subject_key = models.CharField(max_length=32)
    run = models.ForeignKey(Run, models.CASCADE, related_name="+")
    rule = models.CharField(max_length=10, choices=MatchRule)
    is_doubtful = models.BooleanField()
    gpu_seconds = models.BigIntegerField()
    expected = ExactDecimalField(help_text="For those seconds, at the frozen quote.")
    gpu_amount = ExactDecimalField()
    amortized = ExactDecimalField()
    storage = ExactDecimalField()
    transfer = ExactDecimalField()

    class Meta:
        verbose_name_plural = "matches"

    def __str__(self) -> str:
        return f"Run {self.run_id} by {self.rule}"
