from decimal import Decimal

from dateutil.relativedelta import relativedelta
from django.core.exceptions import ValidationError
from django.db import models

from core.fields import ExactDecimalField
from core.validators import Between, currency_code, plausible_time
from fleet.models.hardware import MAX_GPUS, GpuType, Site

AMOUNT = Between(0, 10**12)


class Commitment(models.Model):
    """Capacity that is paid for whether it is used or not. Plans treat it as a free rented pool."""

    class Kind(models.TextChoices):
        RESERVATION = "reservation", "GPUs reserved for a term"
        SPEND = "spend", "Spend committed per hour"
        SAVINGS_PLAN = "savings_plan", "AWS Savings Plan"
        RESERVED = "reserved_instances", "AWS Reserved Instances"
        CAPACITY_BLOCK = "capacity_block", "AWS Capacity Block"
        RUNPOD = "runpod_savings_plan", "RunPod savings plan"

    kind = models.CharField(max_length=30, choices=Kind, default=Kind.RESERVATION)
    name = models.CharField(max_length=100, unique=True)
    site = models.ForeignKey(Site, models.PROTECT, related_name="commitments", help_text="Where it is used.")
    gpu_type = models.ForeignKey(GpuType, models.PROTECT, related_name="commitments", verbose_name="GPU type")
    num_gpus = models.PositiveIntegerField("GPUs", blank=True, validators=[Between(1, MAX_GPUS)])
    instance_gpus = models.PositiveIntegerField(
        "GPUs in an instance", default=1, validators=[Between(1, 4096)]
    )
    money_per_hour = ExactDecimalField("committed per hour", null=True, blank=True, validators=[AMOUNT])
    rate_per_gpu_hour = ExactDecimalField(
        "the plan's rate per GPU hour",
        null=True,
        blank=True,
        validators=[AMOUNT],
        help_text="For this GPU type and site.",
    )
    total_price = ExactDecimalField(
        blank=True, validators=[AMOUNT], help_text="For the whole term, up front and recurring."
    )
    currency = models.CharField(max_length=3, default="USD", validators=[currency_code])
    starts_at = models.DateTimeField("from", validators=[plausible_time])
    months = models.PositiveSmallIntegerField(
        "term", null=True, blank=True, choices=[(3, "Three months"), (6, "Six months")]
    )
    ends_at = models.DateTimeField("until", blank=True, validators=[plausible_time])

    class Meta:
        ordering = ["-ends_at", "-pk"]

    def __str__(self) -> str:
        return self.name

    @property
    def gpu_hours(self) -> Decimal:
        """In its whole term."""
        return self.num_gpus * Decimal((self.ends_at - self.starts_at).total_seconds()) / 3600

    def clean(self) -> None:
        """Validate, and derive a term's end and a spend commitment's GPUs and price."""
        needed = [name for name, kinds in KINDS_BY_FIELD.items() if self.kind in kinds]
        if missing := [name for name in needed if getattr(self, name) is None]:
            raise ValidationError(dict.fromkeys(missing, "This field is required."))
        if not (self.site_id and self.starts_at and self.instance_gpus):
            return
        if not self.site.provider_id:
            raise ValidationError({"site": f"{self.site} is your own site. Choose a provider's site."})
        for name in {"money_per_hour", "rate_per_gpu_hour", "months"} - set(needed):
            setattr(self, name, None)
        if self.months:
            self.ends_at = self.starts_at + relativedelta(months=self.months)
        if self.ends_at <= self.starts_at:
            raise ValidationError({"ends_at": "The commitment must end after it begins."})
        if self.kind in _BY_SPEND:
            self._derive_from_spend()
        elif self.num_gpus % self.instance_gpus:
            raise ValidationError({"num_gpus": "It must be a whole number of instances."})

    def _derive_from_spend(self) -> None:
        instance_rate = self.rate_per_gpu_hour * self.instance_gpus
        instances = self.money_per_hour / instance_rate if instance_rate else 0
        if not 1 <= instances <= MAX_GPUS / self.instance_gpus:
            raise ValidationError(
                {"money_per_hour": f"At this rate it must pay for one instance to {MAX_GPUS:,} GPUs."}
            )
        self.num_gpus = int(instances) * self.instance_gpus
        self.total_price = self.money_per_hour * int((self.ends_at - self.starts_at).total_seconds()) / 3600


_BY_SPEND = [Commitment.Kind.SPEND, Commitment.Kind.SAVINGS_PLAN]
_BY_COUNT = [kind for kind in Commitment.Kind if kind not in _BY_SPEND]
KINDS_BY_FIELD: dict[str, list[Commitment.Kind]] = {
    "num_gpus": _BY_COUNT,
    "total_price": _BY_COUNT,
    "money_per_hour": _BY_SPEND,
    "rate_per_gpu_hour": _BY_SPEND,
    "months": [Commitment.Kind.RUNPOD],
    "ends_at": [kind for kind in Commitment.Kind if kind != Commitment.Kind.RUNPOD],
}
