from django.core.exceptions import ValidationError
from django.db import models

from core.money import ExactDecimalField
from core.validators import Between, currency_code, plausible_time
from fleet.models.hardware import MAX_GPUS, GpuType, Purchase, Site

RENTED = [(purchase.value, purchase.label) for purchase in (Purchase.ON_DEMAND, Purchase.SPOT)]


class Quote(models.Model):
    """Where quotes for the same site, type and purchase overlap, the one that began last holds."""

    site = models.ForeignKey(Site, models.PROTECT, related_name="quotes", help_text="A provider's region.")
    gpu_type = models.ForeignKey(GpuType, models.PROTECT, related_name="quotes", verbose_name="GPU type")
    purchase = models.CharField(max_length=10, choices=RENTED, default=Purchase.ON_DEMAND)
    price_per_gpu_hour = ExactDecimalField("price per GPU hour", validators=[Between(0, 10_000_000)])
    currency = models.CharField(max_length=3, blank=True, validators=[currency_code])
    surcharge_percent = ExactDecimalField(
        "spot surcharge, %",
        blank=True,
        validators=[Between(0, 1000)],
        help_text="For spot only: an allowance for reruns. Empty takes the fleet default.",
    )
    instance_gpus = models.PositiveIntegerField(
        "GPUs in an instance",
        default=1,
        validators=[Between(1, 4096)],
        help_text="A job pays for whole instances.",
    )
    max_gpus = models.PositiveIntegerField(
        "most GPUs at once",
        null=True,
        blank=True,
        validators=[Between(0, MAX_GPUS)],
        help_text="Empty: no limit.",
    )
    valid_from = models.DateTimeField(blank=True, validators=[plausible_time], help_text="Empty: from now.")
    valid_until = models.DateTimeField(
        null=True, blank=True, validators=[plausible_time], help_text="Empty: until a newer quote takes over."
    )
    is_used = models.BooleanField(default=False, editable=False)

    class Meta:
        ordering = ["-valid_from", "-pk"]

    def __str__(self) -> str:
        return f"{self.site} {self.gpu_type} {self.get_purchase_display().lower()}"

    def clean(self) -> None:
        if self.site_id and not self.site.provider_id:
            raise ValidationError({"site": f"{self.site} is your own site. Choose a provider's site."})
        if self.valid_from and self.valid_until and self.valid_until <= self.valid_from:
            raise ValidationError({"valid_until": "The quote must end after it begins."})
        if self.purchase != Purchase.SPOT and self.surcharge_percent:
            raise ValidationError({"surcharge_percent": "Only spot has a surcharge."})
