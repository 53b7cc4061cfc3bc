"""Claims against a provider. Amounts are in the invoice's currency."""

from decimal import Decimal

from django.db import models
from django.urls import reverse

from billing.models.invoices import Invoice, Item
from billing.states import DisputeState
from core.fields import ExactDecimalField
from core.models import User
from core.money import ZERO, total
from fleet.models import Provider


class Dispute(models.Model):
    """An amount of one machine. It follows the machine through the versions of its invoice."""

    provider = models.ForeignKey(Provider, models.CASCADE, related_name="+")
    month = models.DateField()
    invoice = models.ForeignKey(
        Invoice, models.PROTECT, related_name="+", help_text="The last version that had the machine."
    )
    subject_key = models.CharField(max_length=32)
    label = models.TextField()
    currency = models.CharField(max_length=3)
    state = models.CharField(max_length=10, choices=DisputeState, default=DisputeState.OPEN)
    amount = ExactDecimalField(help_text="What was claimed.")
    hours = ExactDecimalField(null=True, blank=True, help_text="The machine's hours, if they were named.")
    reason = models.TextField(blank=True, help_text="The flags that it is about.")
    explanation = models.TextField(blank=True)
    comment = models.TextField(blank=True, max_length=2000)
    answer = models.TextField(blank=True, max_length=2000, help_text="What the provider said.")
    billed = ExactDecimalField(help_text="For the whole machine, when it was disputed.")
    gpu_billed = ExactDecimalField(null=True, blank=True, help_text="Of that, for GPU time.")
    is_amortized = models.BooleanField(default=False, help_text="Both have covered hours at amortized cost.")
    corrected = ExactDecimalField(default=ZERO, help_text="What later versions of the invoice took off.")
    state_before_correction = models.CharField(
        max_length=10, blank=True, help_text="It returns to this if the amount is billed again."
    )
    credit_line = models.ForeignKey(Item, models.DO_NOTHING, null=True, blank=True, related_name="+")
    credit_month = models.DateField(null=True, blank=True)
    credit_agreed = ExactDecimalField(default=ZERO)
    credited = ExactDecimalField(default=ZERO, help_text="Of the agreed credit, what a current invoice has.")
    user = models.ForeignKey(User, models.PROTECT, null=True, blank=True, related_name="+")
    opened_at = models.DateTimeField()
    sent_at = models.DateTimeField(null=True, blank=True)
    settled_at = models.DateTimeField(null=True, blank=True)

    class Meta:
        ordering = ["-month", "-pk"]

    def __str__(self) -> str:
        return self.label

    def get_absolute_url(self) -> str:
        return reverse("dispute", args=[self.pk])

    @property
    def is_pending(self) -> bool:
        return self.state in (DisputeState.OPEN, DisputeState.SENT)

    @property
    def uncorrected(self) -> Decimal:
        return max(ZERO, self.amount - self.corrected)

    @property
    def recovered(self) -> Decimal:
        return total([self.corrected, self.credited])

    @property
    def outstanding(self) -> Decimal:
        """What is still claimed. That includes an agreed credit whose line has left the books."""
        if self.invoice.state == Invoice.State.WITHDRAWN:
            return ZERO
        if self.is_pending:
            return self.uncorrected
        return max(ZERO, min(self.credit_agreed, self.uncorrected) - self.credited)
