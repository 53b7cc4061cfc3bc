import re

from django.core.exceptions import ValidationError
from django.core.validators import RegexValidator
from django.db import models
from django.urls import reverse

from core.models import Team
from fleet.backends.base import BackendType
from fleet.backends.locations import clean_location
from fleet.backends.registry import BACKEND_TYPES, DEFAULT_KIND, kind_choices
from fleet.models.clusters import Cluster

PLAIN_NAME = RegexValidator(
    r"\A\w[\w.:/@+-]*\Z", "Use letters, digits and . : / @ + - _ only.", flags=re.ASCII
)
LABEL = re.compile(r"([A-Za-z0-9][\w./-]{0,252})=([\w.-]{0,63})", re.ASCII)


class StorageRoot(models.Model):
    """Inputs, checkpoints and outputs lie under one of these, and gpuplan reads nowhere else."""

    API_KEY = "location"

    location = models.CharField(
        max_length=500,
        unique=True,
        help_text="s3://bucket/prefix, or a folder that has the same path here and on the GPU machines.",
    )
    team = models.ForeignKey(
        Team, models.CASCADE, null=True, blank=True, related_name="+", help_text="Empty: for all teams."
    )

    class Meta:
        ordering = ["location"]

    def __str__(self) -> str:
        return self.location

    def clean(self) -> None:
        try:
            self.location = clean_location(self.location) if self.location else ""
        except ValueError as error:
            raise ValidationError({"location": str(error)}) from None
        if self.pk and self.team_id and self.backends.exists():
            raise ValidationError({"team": "A connection keeps every team's files here."})


class Backend(models.Model):
    """How a connection launches jobs on its pools. The credentials are in the environment, never here."""

    API_KEY = "name"

    name = models.CharField(max_length=100, unique=True)
    kind = models.CharField(max_length=20, choices=kind_choices, default=DEFAULT_KIND)
    cluster = models.OneToOneField(
        Cluster,
        models.SET_NULL,
        null=True,
        blank=True,
        related_name="backend",
        editable=False,
        help_text="How the same connection observes.",
    )
    is_enabled = models.BooleanField(
        "launch jobs",
        default=True,
        help_text="Switched off, it keeps its settings, and follows the jobs that it has launched.",
    )
    root = models.ForeignKey(
        StorageRoot,
        models.PROTECT,
        related_name="backends",
        verbose_name="storage root",
        help_text="For the runner's receipts, and for the files of jobs that name no place.",
    )
    profile = models.CharField(
        "context or profile",
        max_length=200,
        blank=True,
        validators=[PLAIN_NAME],
        help_text="A kubeconfig context or an AWS profile. Empty: the default.",
    )
    queue = models.CharField(
        max_length=63, blank=True, validators=[PLAIN_NAME], help_text="Kueue's LocalQueue, or Slurm's QOS."
    )
    node_labels = models.CharField(
        max_length=1000, blank=True, help_text="That nodes must have: zone=a, network=fast."
    )
    volume = models.CharField(
        max_length=253,
        blank=True,
        validators=[PLAIN_NAME],
        help_text="The PersistentVolumeClaim or network volume that holds the root, if that is a folder.",
    )
    launch_template = models.CharField(
        max_length=128, blank=True, validators=[PLAIN_NAME], help_text="It names the AMI and the network."
    )

    locations = models.JSONField(
        default=list, blank=True, editable=False, help_text="Wherever it has had pools."
    )
    looked_at = models.DateTimeField(null=True, blank=True, editable=False)
    priced_at = models.DateTimeField(null=True, blank=True, editable=False)
    failing_since = models.DateTimeField(null=True, blank=True, editable=False)
    error = models.CharField(
        max_length=500, blank=True, editable=False, help_text="Why the last poll failed."
    )

    class Meta:
        ordering = ["name"]
        verbose_name = "connection"

    def __str__(self) -> str:
        return self.name

    def get_absolute_url(self) -> str:
        if self.cluster_id:
            return reverse("cluster", args=[self.cluster_id])
        return reverse("backend", args=[self.pk])

    @property
    def rules(self) -> BackendType:
        return BACKEND_TYPES[self.kind]

    @property
    def is_scheduler(self) -> bool:
        return not self.rules.spends_money

    @property
    def identity_label(self) -> str:
        return self.rules.identity_label(self.volume)

    @property
    def has_network_volume(self) -> bool:
        return self.rules.mounts_whole_volume and bool(self.volume)

    @property
    def labels(self) -> dict[str, str]:
        return dict(LABEL.findall(self.node_labels))

    def clean(self) -> None:
        if self.kind not in BACKEND_TYPES:
            return  # The field's own validation reports it.
        errors = {}
        if not all(map(LABEL.fullmatch, self.node_labels.replace(",", " ").split())):
            errors["node_labels"] = "Write each as name=value, with commas between them."
        if self.root_id and self.root.team_id:
            errors["root"] = "Choose a root that is for all teams."
        for name in self.rules.required_fields:
            if not getattr(self, name):
                errors[name] = f"{self.rules.label} needs this."
        is_folder = self.root_id and self.root.location.startswith("/")
        if "volume" in self.rules.form_fields and is_folder and not self.volume:
            errors["volume"] = "The root is a folder, so name the volume that holds it."
        others = Backend.objects.filter(root=self.root_id).exclude(pk=self.pk) if is_folder else ()
        if any(self.has_network_volume != other.has_network_volume for other in others):
            errors["root"] = "Pods mount all of a RunPod network volume, so it needs a root of its own."
        if errors:
            raise ValidationError(errors)
