import ssl
from datetime import datetime, timedelta

from django.core.exceptions import ValidationError
from django.core.validators import MaxLengthValidator, RegexValidator, URLValidator
from django.db import models
from django.urls import reverse
from django.utils import timezone

from core.encryption import EncryptedTextField
from core.models import Team
from core.validators import Between
from fleet.models.hardware import GpuType, Site

OTHER_KEY = "The token was stored under another secret key. Bring that key back, or enter the token again."


class Cluster(models.Model):
    """How a connection observes its scheduler: the site's pools for which that lists nodes."""

    API_KEY = "name"

    class Kind(models.TextChoices):
        SLURM = "slurm", "Slurm"
        KUBERNETES = "kubernetes", "Kubernetes"

    name = models.CharField(max_length=100, unique=True)
    kind = models.CharField("scheduler", max_length=20, choices=Kind, default=Kind.SLURM)
    site = models.OneToOneField(
        Site,
        models.PROTECT,
        related_name="cluster",
        help_text="Its nodes join this site's pools. Each scheduler needs a site of its own.",
    )
    default_team = models.ForeignKey(
        Team, models.PROTECT, related_name="+", help_text="For accounts and namespaces that are no team's."
    )
    gpu_type = models.ForeignKey(
        GpuType,
        models.PROTECT,
        null=True,
        blank=True,
        related_name="+",
        verbose_name="GPU type",
        help_text="For nodes that name none.",
    )
    usual_hours = models.FloatField(
        default=4,
        validators=[Between(0.1, 10_000)],
        help_text="What is expected of a job without a time limit.",
    )
    stale_minutes = models.PositiveIntegerField(
        "stale after, minutes",
        default=10,
        validators=[Between(2, 10_080)],
        help_text="Without a sync for this long, pages warn.",
    )
    address = models.CharField(
        "API server",
        max_length=300,
        blank=True,
        validators=[URLValidator(["https"])],
        help_text="Such as https://10.0.0.1:6443.",
    )
    token = EncryptedTextField(
        max_length=8000,
        blank=True,
        validators=[RegexValidator(r"\A[!-~]+\Z", "A token has no spaces."), MaxLengthValidator(8000)],
        help_text="Of an account that can only list. It is never shown again.",
    )
    authority = models.TextField(
        "certificate authority", max_length=20_000, blank=True, help_text="As PEM. Empty: the system's."
    )

    report_digest = models.CharField(
        max_length=64, blank=True, editable=False, help_text="Of the token for Slurm's script."
    )
    first_synced_at = models.DateTimeField(null=True, blank=True, editable=False)
    synced_at = models.DateTimeField(null=True, blank=True, editable=False)
    error = models.CharField(max_length=500, blank=True, editable=False, help_text="Why the last try failed.")
    warnings = models.JSONField(default=list, blank=True, editable=False)

    class Meta:
        ordering = ["name"]
        verbose_name = "connection"

    def __str__(self) -> str:
        return self.name

    def get_absolute_url(self) -> str:
        return reverse("cluster", args=[self.pk])

    def is_stale(self, now: datetime | None = None) -> bool:
        oldest = (now or timezone.now()) - timedelta(minutes=self.stale_minutes)
        return self.synced_at is not None and self.synced_at < oldest

    def clean(self) -> None:
        if self.site_id and self.site.provider_id:
            raise ValidationError({"site": f"{self.site} is a provider's. Choose a site of your own."})
        if self.kind != self.Kind.KUBERNETES:
            self.address = self.token = self.authority = ""
        elif missing := [name for name in ("address", "token") if not getattr(self, name)]:
            raise ValidationError(dict.fromkeys(missing, "Kubernetes needs this."))
        try:
            if self.authority:
                ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=self.authority)
        except (ssl.SSLError, TypeError, ValueError):
            raise ValidationError(
                {"authority": "This is no certificate. It begins with -----BEGIN CERTIFICATE-----."}
            ) from None
