from decimal import Decimal
from zoneinfo import ZoneInfo

from django.core.exceptions import ValidationError
from django.db import models

from core.fields import ExactDecimalField, short_code
from core.models import Installation, Singleton
from core.validators import Between, known_time_zone
from fleet.choices import Platform, Purchase

MAX_GPUS = 1_000_000
MAX_RACK_GPUS = 4096
DAY_MINUTES = 24 * 60


class FleetDefaults(Singleton):
    """What a new site, rack or quote gets when its form leaves the field empty."""

    own_copy_minutes = models.PositiveIntegerField(
        "start-up time at an own site, minutes", default=0, validators=[Between(0, DAY_MINUTES)]
    )
    cloud_copy_minutes = models.PositiveIntegerField(
        "start-up time at a provider, minutes", default=15, validators=[Between(0, DAY_MINUTES)]
    )
    gpus_per_rack = models.PositiveIntegerField("GPUs in a rack", default=64, validators=[Between(1, 4096)])
    gpus_per_node = models.PositiveIntegerField("GPUs in a node", default=8, validators=[Between(1, 4096)])
    spot_surcharge_percent = ExactDecimalField(
        "spot surcharge, %",
        default=Decimal(15),
        validators=[Between(0, 1000)],
        help_text="An allowance for work that is redone after a spot machine is taken away.",
    )

    max_spot_gpus = models.PositiveIntegerField(
        "maximum GPUs per spot pool",
        null=True,
        blank=True,
        validators=[Between(1, MAX_GPUS)],
        help_text="For each GPU type at each site, which spreads the risk of losing them. Empty: no cap.",
    )
    stale_days = models.PositiveIntegerField(
        "days until a quote is stale",
        default=30,
        validators=[Between(1, 3650)],
        help_text="It is then flagged, and still used.",
    )

    class Meta:
        verbose_name = verbose_name_plural = "fleet defaults"


class GpuType(models.Model):
    API_KEY = "name"

    name = models.CharField(max_length=50, unique=True)
    memory_gb = models.PositiveIntegerField(
        "memory, GB", null=True, blank=True, validators=[Between(1, 100_000)]
    )
    platform = models.CharField(max_length=10, choices=Platform.choices, default=Platform.CUDA)
    speed = models.FloatField(
        null=True,
        blank=True,
        validators=[Between(0.01, 1000)],
        help_text="Relative to an A100, which is 1. Without it, the type is not planned on.",
    )

    class Meta:
        ordering = ["name"]
        verbose_name = "GPU type"

    def __str__(self) -> str:
        return self.name

    def clean(self) -> None:
        if self.speed is not None and self.memory_gb is None:
            raise ValidationError({"memory_gb": "A type that is planned on needs its memory."})
        if self.speed is None and GpuType.objects.filter(pk=self.pk, speed__isnull=False).exists():
            raise ValidationError({"speed": "A type that has a speed keeps one."})


class GpuAlias(models.Model):
    """Maps a name in files to a GPU type's name. The type may not exist until a file brings it."""

    alias = models.CharField(
        "name in files", max_length=100, unique=True, help_text="Case and punctuation do not matter."
    )
    gpu_name = models.CharField("GPU type", max_length=50, help_text="Such as H100, or A100 40GB.")
    instance_gpus = models.PositiveIntegerField(
        "GPUs in an instance",
        null=True,
        blank=True,
        validators=[Between(1, 4096)],
        help_text="For an instance type.",
    )

    class Meta:
        ordering = ["gpu_name", "alias"]
        verbose_name, verbose_name_plural = "GPU alias", "GPU aliases"

    def __str__(self) -> str:
        return self.alias


class Provider(models.Model):
    name = models.CharField(max_length=100, unique=True)
    slug = models.SlugField("short name", unique=True, blank=True, help_text="Used in the API and in files.")
    is_allowed = models.BooleanField(
        "allowed", default=True, help_text="Otherwise its prices are only for comparison."
    )

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name


class Site(models.Model):
    name = models.CharField(max_length=100, unique=True)
    slug = models.SlugField("short name", unique=True, blank=True, help_text="Used in the API and in files.")
    provider = models.ForeignKey(
        Provider,
        models.PROTECT,
        null=True,
        blank=True,
        related_name="sites",
        help_text="Leave it empty for a data centre of your own.",
    )
    location = models.CharField(
        max_length=100, blank=True, help_text="The provider's name for it, such as us-east-1a."
    )
    region = models.CharField(
        "residency region",
        max_length=20,
        blank=True,
        default="",
        validators=[short_code],
        help_text="Such as EU. Jobs and teams can be held to regions.",
    )
    time_zone = models.CharField(
        max_length=60,
        blank=True,
        validators=[known_time_zone],
        help_text="Of its quotes' weekly hours. Empty: the installation's.",
    )
    is_allowed = models.BooleanField("allowed", default=True)
    copy_minutes = models.PositiveIntegerField(
        "start-up time, minutes",
        blank=True,
        validators=[Between(0, DAY_MINUTES)],
        help_text="For a job whose data is elsewhere, on top of copying it. Empty takes the fleet default.",
    )
    bandwidth_gbit = models.FloatField(
        "bandwidth, Gbit/s",
        default=10,
        null=True,
        blank=True,
        validators=[Between(0.001, 10**6)],
        help_text="For copying data to and from here. Empty: no limit.",
    )
    copy_price_per_gb = ExactDecimalField(
        "price to copy a GB here", default=Decimal(0), validators=[Between(0, 1000)]
    )

    class Meta:
        ordering = ["pk"]

    def __str__(self) -> str:
        return self.name

    @property
    def zone(self) -> ZoneInfo:
        return ZoneInfo(self.time_zone or Installation.load().time_zone)

    @property
    def may_rent(self) -> bool:
        return bool(self.is_allowed and self.provider and self.provider.is_allowed)

    def clean(self) -> None:
        self.region = self.region.upper()
        if self.copy_minutes is None:
            defaults = FleetDefaults.load()
            self.copy_minutes = defaults.cloud_copy_minutes if self.provider_id else defaults.own_copy_minutes
        if self.pk and self.provider_id and self.pools.filter(purchase=Purchase.OWN).exists():
            raise ValidationError({"provider": "This site has own pools, so it is not a provider's."})
        if self.pk and not self.provider_id and self.quotes.exists():
            raise ValidationError({"provider": "This site has quotes, so it needs its provider."})
        if self.pk and self.quotes.filter(is_used=True).exclude(site__provider=self.provider_id).exists():
            raise ValidationError({"provider": "Runs have rented here from its provider. Add another site."})


def pool_name(site: str, gpu_type: str, purchase: str, product: str, instance_gpus: int) -> str:
    size = f"{instance_gpus}×" if instance_gpus > 1 else ""
    bought = "" if purchase == Purchase.OWN else purchase.replace("_", " ")
    return " ".join(filter(None, [site, size + gpu_type, bought, product and f"({product})"]))


class Pool(models.Model):
    """Own pools are entered. A rented pool appears with the first quote for its product."""

    slug = models.SlugField("short name", unique=True, blank=True, help_text="Used in the API and in files.")
    site = models.ForeignKey(Site, models.PROTECT, related_name="pools")
    gpu_type = models.ForeignKey(GpuType, models.PROTECT, related_name="pools", verbose_name="GPU type")
    purchase = models.CharField(max_length=10, choices=Purchase.choices, default=Purchase.OWN)
    product = models.CharField(max_length=100, blank=True, editable=False)
    instance_gpus = models.PositiveIntegerField(default=1, editable=False)
    lead_minutes = models.PositiveIntegerField(
        "lead time, minutes",
        default=0,
        validators=[Between(0, DAY_MINUTES)],
        help_text="The notice that people need before something starts here.",
    )
    staffed_from = models.TimeField(
        null=True,
        blank=True,
        help_text="Nothing is started outside staffed hours. Empty means always staffed.",
    )
    staffed_until = models.TimeField(null=True, blank=True)
    staffed_at_weekends = models.BooleanField(default=True)
    cluster = models.ForeignKey(
        "fleet.Cluster",
        models.SET_NULL,
        null=True,
        blank=True,
        related_name="pools",
        editable=False,
        help_text="That observes it.",
    )
    backend = models.ForeignKey(
        "fleet.Backend",
        models.SET_NULL,
        null=True,
        blank=True,
        related_name="pools",
        editable=False,
        help_text="That starts its jobs.",
    )
    unavailable_until = models.DateTimeField(null=True, blank=True, editable=False)
    unavailable_because = models.CharField(max_length=300, blank=True, editable=False)
    partition = models.CharField(
        max_length=100, blank=True, help_text="In Slurm, for scripts. Empty: the first sync sets it."
    )
    selector = models.CharField(
        max_length=300, blank=True, editable=False, help_text="The scheduler's word for its GPUs."
    )
    retired_at = models.DateTimeField(null=True, blank=True, editable=False)

    class Meta:
        ordering = ["site", "pk"]
        constraints = [
            models.UniqueConstraint(
                fields=["site", "gpu_type", "purchase", "product", "instance_gpus"],
                condition=models.Q(retired_at=None),
                name="one_pool",
            )
        ]

    def __str__(self) -> str:
        return pool_name(self.site.name, self.gpu_type.name, self.purchase, self.product, self.instance_gpus)

    @property
    def is_own(self) -> bool:
        return self.purchase == Purchase.OWN

    @property
    def gpus(self) -> int | None:
        """The GPUs in its racks. None for a rented pool, whose quotes say how many there are."""
        if not (self.pk and self.is_own):
            return None
        return sum(rack.num_gpus for rack in self.racks.all() if rack.retired_at is None)

    def clean(self) -> None:
        if (self.staffed_from is None) != (self.staffed_until is None):
            raise ValidationError({"staffed_until": "Give both ends of the staffed hours, or neither."})
        if self.staffed_from is not None and self.staffed_from == self.staffed_until:
            raise ValidationError({"staffed_until": "Staffed hours cannot end when they begin."})
        if self.site_id and self.is_own and self.site.provider_id:
            raise ValidationError({"site": "GPUs at a provider's site are rented: add a quote instead."})


class Rack(models.Model):
    IS_ONLY_RETIRED = True  # Removing it deletes nothing.

    pool = models.ForeignKey(Pool, models.CASCADE, related_name="racks")
    name = models.CharField(max_length=80, blank=True, help_text="Empty numbers it after the pool.")
    num_gpus = models.PositiveIntegerField(
        "GPUs", blank=True, validators=[Between(1, 4096)], help_text="Empty takes the fleet default."
    )
    gpus_per_node = models.PositiveIntegerField(
        "GPUs in a node",
        blank=True,
        validators=[Between(1, 4096)],
        help_text="Empty takes the fleet default.",
    )
    added_at = models.DateTimeField(editable=False)
    retired_at = models.DateTimeField(null=True, blank=True, editable=False)

    class Meta:
        ordering = ["pool", "pk"]
        constraints = [
            models.UniqueConstraint(
                fields=["pool", "name"], condition=models.Q(retired_at=None), name="one_rack"
            )
        ]

    def __str__(self) -> str:
        return self.name


class Node(models.Model):
    rack = models.ForeignKey(Rack, models.CASCADE, related_name="nodes")
    name = models.CharField(max_length=150)
    num_gpus = models.PositiveIntegerField()
    is_placeholder = models.BooleanField(
        default=False, help_text="It stands for GPUs that were entered as a number, until a real node comes."
    )
    duplicate_gpus = models.PositiveIntegerField(
        default=0, help_text="Of a placeholder: GPUs that real nodes may count too. A planner decides."
    )

    class Meta:
        ordering = ["pk"]

    def __str__(self) -> str:
        return self.name
