"""Invoices. A file is a source, its lines for one invoice are a batch, and similar lines are an item."""

from pathlib import Path
from typing import Self

from django.conf import settings
from django.db import models
from django.urls import reverse

from billing.states import Basis, LineKind
from core.fields import ExactDecimalField
from core.models import User
from fleet.models import Provider


def stored_file(digest: str) -> Path:
    return Path(settings.DATA_FOLDER) / "invoices" / digest


class InvoiceQuerySet(models.QuerySet["Invoice"]):
    def current(self) -> Self:
        return self.filter(state=Invoice.State.CURRENT)


class Invoice(models.Model):
    """One version of the invoice for one provider, account, period and currency."""

    class State(models.TextChoices):
        CURRENT = "current", "Current"
        REPLACED = "replaced", "Replaced"
        WITHDRAWN = "withdrawn", "Withdrawn"

    provider = models.ForeignKey(Provider, models.PROTECT, related_name="invoices")
    account = models.CharField(max_length=200, blank=True)
    number = models.CharField(max_length=200, blank=True)
    series = models.CharField(
        max_length=64, db_index=True, help_text="The same for all versions of one invoice."
    )
    version = models.PositiveIntegerField(default=1)
    state = models.CharField(max_length=20, choices=State, default=State.CURRENT)
    format = models.CharField(max_length=50)
    basis = models.CharField(max_length=20, choices=Basis, default=Basis.BILLED)
    month = models.DateField(help_text="The first day of the month in which it is charged back.")
    starts_at = models.DateTimeField()
    ends_at = models.DateTimeField()
    currency = models.CharField(max_length=3)
    total = ExactDecimalField()
    amortized_total = ExactDecimalField(
        null=True, help_text="Where the file has it. Never added to the total."
    )
    num_lines = models.PositiveIntegerField()
    is_whole_in_scope = models.BooleanField(
        help_text="It is from a GPU cloud, so all of it counts unless a rule says otherwise."
    )
    is_frozen = models.BooleanField(default=False, help_text="It was current when its month was closed.")
    is_invented = models.BooleanField(default=False)
    imported_at = models.DateTimeField()
    stale_marks = models.PositiveIntegerField(default=1, help_text="Above 0, it waits to be matched again.")
    matching_since = models.DateTimeField(null=True, help_text="Set while a process matches it.")
    matching_attempts = models.PositiveSmallIntegerField(default=0, help_text="Begun, and never ended.")
    error = models.CharField(max_length=300, blank=True, help_text="Why matching last failed.")
    pdf_name = models.CharField(max_length=200, blank=True)
    pdf_digest = models.CharField(max_length=64, blank=True)

    objects = InvoiceQuerySet.as_manager()

    class Meta:
        ordering = ["-month", "-pk"]
        constraints = [
            models.UniqueConstraint(
                fields=["series", "basis"], condition=models.Q(state="current"), name="one_current_version"
            )
        ]

    def __str__(self) -> str:
        return f"{self.provider}, {self.month:%B %Y}"

    def get_absolute_url(self) -> str:
        return reverse("invoice", args=[self.pk])

    @property
    def is_current(self) -> bool:
        return self.state == self.State.CURRENT


class Source(models.Model):
    name = models.CharField(max_length=200)
    digest = models.CharField(max_length=64)
    sheets = models.JSONField(default=list, help_text="The name and header of each table in it.")
    user = models.ForeignKey(User, models.PROTECT, null=True, related_name="+")
    imported_at = models.DateTimeField()

    def __str__(self) -> str:
        return self.name


class RawBlock(models.Model):
    """The file's own rows, compressed in blocks. Stored singly, a large invoice would take a gigabyte."""

    ROWS = 250

    source = models.ForeignKey(Source, models.DO_NOTHING, related_name="+", db_index=False)
    number = models.PositiveIntegerField()
    packed = models.BinaryField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["source", "number"], name="one_block")]

    def __str__(self) -> str:
        return f"Block {self.number}"


class Batch(models.Model):
    """One file's lines for one invoice. It is hidden until `invoice` is set."""

    source = models.ForeignKey(Source, models.CASCADE, related_name="batches")
    invoice = models.ForeignKey(Invoice, models.PROTECT, null=True, related_name="batches")
    fingerprint = models.CharField(
        max_length=20, help_text="Of its lines, in any order and however they were saved."
    )
    sample = models.JSONField(
        default=list, help_text="Hashes of some lines, by which a re-issue is recognised."
    )
    first_at = models.BigIntegerField(default=0)
    last_at = models.BigIntegerField(default=0)
    total = ExactDecimalField(default=0)
    amortized_total = ExactDecimalField(default=0)
    num_lines = models.PositiveIntegerField(default=0)

    def __str__(self) -> str:
        return f"Batch {self.pk}"


class Item(models.Model):
    """Lines that differ only in time, quantity and amount. `billing.lines` packs and unpacks them."""

    batch = models.ForeignKey(Batch, models.DO_NOTHING, related_name="items")
    kind = models.CharField(max_length=20, choices=LineKind)
    account = models.TextField()
    account_name = models.TextField()
    service = models.TextField()
    description = models.TextField()
    location = models.TextField()
    purchase = models.CharField(max_length=20)
    gpu = models.TextField(help_text="An instance type or a GPU's name, as the invoice has it.")
    gpus = models.PositiveIntegerField(null=True, help_text="In the machine, if the invoice says.")
    unit = models.TextField()
    unit_seconds = models.FloatField(null=True)
    is_per_gpu = models.BooleanField(help_text="Its quantity is GPU time, not machine time.")
    is_pod = models.BooleanField()
    is_host = models.BooleanField(
        default=False, help_text="A machine's cores or memory, where they are billed apart from its GPUs."
    )
    part = models.TextField(
        default="", help_text="The attached disk that it is for, or who has this share of a split charge."
    )
    resource = models.TextField()
    tags = models.TextField(help_text="JSON.")
    amount = ExactDecimalField()
    num_lines = models.PositiveIntegerField()
    lines = models.TextField()

    def __str__(self) -> str:
        return self.description
