import json
import zlib
from datetime import date, datetime
from decimal import Decimal
from functools import partial
from typing import Any

from django.core.exceptions import ValidationError
from django.db import models

from core.fields import ExactDecimalField
from core.slots import FOREVER, to_datetime
from core.validators import Between, currency_code, plausible_time, valid_week
from fleet.choices import Purchase
from fleet.models.commitments import Commitment
from fleet.models.hardware import MAX_GPUS, GpuType, Site

RENTED = [(purchase.value, purchase.label) for purchase in (Purchase.ON_DEMAND, Purchase.SPOT)]
IMPLAUSIBLE_RATE = "A rate must be above 0, and below a thousand million."
PRICE = Between(0, 10**10)
OptionalPrice = partial(ExactDecimalField, null=True, blank=True, validators=[PRICE])
# Quotes that agree in these are one product's prices over time, and make one rented pool.
POOL_KEY = ("site_id", "gpu_type_id", "purchase", "product", "instance_gpus")
RATES_PER_GB = (
    "storage_per_gb_month",
    "stopped_storage_per_gb_month",
    "network_storage_per_gb_month",
    "large_network_storage_per_gb_month",
    "transfer_per_gb",
)


class Unit(models.TextChoices):
    SECOND = "second", "Second"
    MINUTE = "minute", "Minute"
    HOUR = "hour", "Hour"
    MONTH = "month", "Month (730 hours)"


SECONDS_IN: dict[str, int] = {Unit.SECOND: 1, Unit.MINUTE: 60, Unit.HOUR: 3600, Unit.MONTH: 730 * 3600}


class Quote(models.Model):
    """A provider's price. Of two that overlap, one with weekly hours applies, or else the later one."""

    site = models.ForeignKey(Site, models.PROTECT, related_name="quotes", help_text="A provider's region.")
    gpu_type = models.ForeignKey(GpuType, models.PROTECT, related_name="quotes", verbose_name="GPU type")
    purchase = models.CharField(max_length=10, choices=RENTED, default=Purchase.ON_DEMAND)
    product = models.CharField(max_length=100, blank=True, help_text="Such as the instance type.")
    instance_gpus = models.PositiveIntegerField(
        "GPUs in an instance",
        default=1,
        validators=[Between(1, 4096)],
        help_text="A job pays for whole instances.",
    )
    interconnect = models.BooleanField(
        null=True,
        blank=True,
        help_text="A fast network, such as InfiniBand, lets a job span instances.",
    )
    rate = ExactDecimalField(validators=[PRICE], help_text="As the provider states it.")
    currency = models.CharField(
        max_length=3, blank=True, validators=[currency_code], help_text="Empty: your own."
    )
    unit = models.CharField("per", max_length=10, choices=Unit, default=Unit.HOUR)
    per_instance = models.BooleanField(
        "the rate is for a whole instance", default=False, help_text="Otherwise it is for one GPU."
    )
    price_per_gpu_hour = ExactDecimalField(
        editable=False, blank=True, help_text="From the rate, in its currency."
    )
    surcharge_percent = ExactDecimalField(
        "spot surcharge, %",
        blank=True,
        validators=[Between(0, 1000)],
        help_text="For spot only: an allowance for reruns. Empty takes the fleet default.",
    )
    max_gpus = models.PositiveIntegerField(
        "maximum GPUs",
        null=True,
        blank=True,
        validators=[Between(0, MAX_GPUS)],
        help_text="Empty: no limit.",
    )
    min_billed_seconds = models.PositiveIntegerField(
        "minimum billed time, seconds", default=0, validators=[Between(0, 10**8)]
    )
    billing_step_seconds = models.PositiveIntegerField(
        "billing increment, seconds",
        default=1,
        validators=[Between(1, 10**8)],
        help_text="Time is rounded up to it: 3600 bills each hour begun.",
    )
    storage_per_gb_month = OptionalPrice("storage, per GB and month")
    stopped_storage_per_gb_month = OptionalPrice("volume of a stopped pod, per GB and month")
    network_storage_per_gb_month = OptionalPrice("network volume, per GB and month")
    large_network_storage_per_gb_month = OptionalPrice("network volume past 1 TB, per GB and month")
    transfer_per_gb = OptionalPrice("transfer, per GB")
    valid_from = models.DateTimeField(blank=True, validators=[plausible_time], help_text="Empty: from now.")
    valid_until = models.DateTimeField(
        null=True,
        blank=True,
        validators=[plausible_time],
        db_index=True,
        help_text="Empty: until a newer quote takes over.",
    )
    weekly = models.CharField(
        "weekly hours",
        max_length=300,
        blank=True,
        validators=[valid_week],
        help_text="Every week, in the site's time zone: Mon-Fri 22:00-06:00; Sat-Sun. Empty: always.",
    )
    not_planned = models.CharField(
        "reason for exclusion",
        max_length=200,
        blank=True,
        help_text="A quote with a reason is shown for comparison, and never rented.",
    )
    source = models.CharField(max_length=300, blank=True, help_text="Where the price comes from.")
    observed_at = models.DateTimeField(blank=True, editable=False, help_text="When the price was last seen.")
    forecast = models.JSONField(
        null=True,
        blank=True,
        editable=False,
        help_text="Prices per GPU hour for each hour from Monday 00:00 UTC.",
    )
    commitment = models.OneToOneField(
        Commitment, models.CASCADE, null=True, blank=True, editable=False, related_name="quote"
    )
    is_undated = models.BooleanField(default=False, editable=False, help_text="It came without a start.")
    is_used = models.BooleanField(default=False, editable=False)

    class Meta:
        ordering = ["-valid_from", "-pk"]

    def __str__(self) -> str:
        product = f" ({self.product})" if self.product else ""
        return f"{self.site} {self.gpu_type} {self.get_purchase_display().lower()}{product}"

    @property
    def pool_key(self) -> tuple[object, ...]:
        return tuple(getattr(self, name) for name in POOL_KEY)

    @property
    def pool_lookup(self) -> dict[str, Any]:
        """Filter arguments that select its rented pool, or all quotes of that pool."""
        return dict(zip(POOL_KEY, self.pool_key, strict=True))

    @property
    def valid_until_or_never(self) -> datetime:
        return self.valid_until or to_datetime(FOREVER)

    def is_valid_at(self, when: datetime) -> bool:
        return self.valid_from <= when < self.valid_until_or_never

    def derive_price(self) -> None:
        gpus = self.instance_gpus if self.per_instance else 1
        self.price_per_gpu_hour = Decimal(self.rate) * 3600 / (SECONDS_IN[self.unit] * gpus)

    def clean(self) -> None:
        if self.site_id and not self.site.provider_id:
            raise ValidationError({"site": f"{self.site} is your own site. Choose a provider's site."})
        if self.valid_from and self.valid_until and self.valid_until <= self.valid_from:
            raise ValidationError({"valid_until": "The quote must end after it begins."})
        if self.purchase != Purchase.SPOT and self.surcharge_percent:
            raise ValidationError({"surcharge_percent": "Only spot has a surcharge."})


def is_plausible_rate(rate: Decimal) -> bool:
    return Decimal("1e-9") < rate < 10**9


class ExchangeRate(models.Model):
    day = models.DateField()
    currency = models.CharField(max_length=3)
    per_euro = ExactDecimalField()

    class Meta:
        ordering = ["-day", "currency"]
        constraints = [models.UniqueConstraint(fields=["currency", "day"], name="one_rate_a_day")]

    def __str__(self) -> str:
        return f"{self.currency} on {self.day}"

    def clean(self) -> None:
        self.currency = self.currency.upper()
        if self.currency == "EUR":
            raise ValidationError({"currency": "Rates are for one euro. Enter the other currency."})
        if isinstance(self.per_euro, Decimal) and not is_plausible_rate(self.per_euro):
            raise ValidationError({"per_euro": IMPLAUSIBLE_RATE})
        if isinstance(self.day, date) and not 1999 <= self.day.year < 2100:
            raise ValidationError({"day": "It must be between the years 1999 and 2099."})
        others = ExchangeRate.objects.filter(currency=self.currency).exclude(pk=self.pk)
        if isinstance(self.day, date) and others.filter(day=self.day).exists():
            raise ValidationError({"day": f"There is a rate for {self} already. Edit that one."})


class SpotHistory(models.Model):
    """The price changes of one instance type in one zone. They are only ever read together."""

    site = models.ForeignKey(Site, models.CASCADE, related_name="+")
    product = models.CharField(max_length=100)
    packed = models.BinaryField()

    class Meta:
        verbose_name_plural = "spot histories"
        constraints = [models.UniqueConstraint(fields=["site", "product"], name="one_history")]

    def __str__(self) -> str:
        return f"{self.site} {self.product}"

    @property
    def prices(self) -> dict[int, Decimal]:
        """Per instance hour, by the instant from which each held, in order."""
        pairs = json.loads(zlib.decompress(self.packed)) if self.packed else []
        return {at: Decimal(price) for at, price in pairs}

    @prices.setter
    def prices(self, prices: dict[int, Decimal]) -> None:
        pairs = [(at, str(prices[at])) for at in sorted(prices)]
        self.packed = zlib.compress(json.dumps(pairs).encode(), level=3)
