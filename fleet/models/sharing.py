from collections.abc import Iterator

from django.core.exceptions import ValidationError
from django.db import models

from core.validators import Between
from fleet.choices import Platform
from fleet.models.hardware import Node, Pool
from fleet.sharing import mig
from fleet.sharing.names import SliceRequest
from fleet.sharing.setups import MAX_REPLICAS, USUAL_SLOWDOWN, Setup
from fleet.sharing.slices import Impossible, Mode, SliceKind


class SharedNodes(models.Model):
    """Nodes that are set aside: each of their GPUs is cut in the same way, and none is handed out whole."""

    pool = models.ForeignKey(Pool, models.CASCADE, related_name="shared_nodes")
    nodes = models.ManyToManyField(Node, blank=True, related_name="shared_nodes")
    mode = models.CharField(
        max_length=20,
        choices=Mode.choices,
        default=Mode.MIG,
        help_text="Only MIG isolates jobs. The others are denser, and work on more types.",
    )
    layout = models.JSONField(default=dict, blank=True, help_text="For MIG: the instances on each GPU.")
    replicas = models.PositiveIntegerField(
        default=1,
        blank=True,
        validators=[Between(1, MAX_REPLICAS)],
        help_text="Without plain MIG: the jobs that divide the compute and memory of a GPU or instance.",
    )
    slowdown = models.FloatField(
        null=True,
        blank=True,
        validators=[Between(1, 100)],
        help_text="A factor on run time. Empty: 1 for MIG, 1.1 for MPS and 1.25 for time-slicing.",
    )
    team = models.ForeignKey(
        "core.Team",
        models.PROTECT,
        null=True,
        blank=True,
        related_name="shared_nodes",
        help_text="The only team whose jobs run here.",
    )
    across_teams = models.BooleanField(
        "teams may share a GPU without isolation",
        default=False,
        help_text="One team's job can then slow or crash another's.",
    )
    uses_dra = models.BooleanField(
        "ask for instances through DRA",
        default=False,
        help_text="For MIG on Kubernetes 1.34 or later, with the DRA driver in place of the device plugin.",
    )
    # By node id and kind of slice: how many outside jobs hold, or the node lacks, as of the last sync.
    unavailable = models.JSONField(default=dict, blank=True, editable=False)

    class Meta:
        ordering = ["pool", "pk"]
        verbose_name, verbose_name_plural = "group of shared nodes", "groups of shared nodes"

    def __str__(self) -> str:
        return f"{self.pool}: {self.setup}"

    @property
    def setup(self) -> Setup:
        mode = Mode(self.mode)
        return Setup(mode, self.layout, self.replicas, self.slowdown or USUAL_SLOWDOWN[mode])

    @property
    def kinds(self) -> list[SliceKind]:
        return self.setup.kinds(self.pool.gpu_type.name, self.pool.gpu_type.memory_gb)

    def serves(self, team_id: int | None) -> bool:
        if self.team_id:
            return self.team_id == team_id
        return self.mode == Mode.MIG or self.across_teams

    def request_for(self, kind: SliceKind) -> SliceRequest:
        return SliceRequest(self.pk, kind.profile, kind.replicas, kind.mode == Mode.MPS, self.uses_dra)

    def clean(self) -> None:
        self.layout, self.replicas = self.layout or {}, self.replicas or 1
        if self.pool_id and self.mode in Mode.values and (faults := dict(self._faults())):
            raise ValidationError(faults)

    def _faults(self) -> Iterator[tuple[str, str]]:
        mode, gpu = Mode(self.mode), self.pool.gpu_type
        is_cuda = gpu.platform == Platform.CUDA
        if not self.pool.is_own or self.pool.retired_at:
            yield "pool", "Only the nodes of an own pool can be set aside."
        elif gpu.memory_gb is None:
            yield "pool", f"{gpu} needs its memory first, under GPU types."
        elif mode.has_layout and not (is_cuda and mig.profiles_for(gpu.name, gpu.memory_gb)):
            yield "mode", mig.no_mig_reason(gpu.name)
        elif not is_cuda:
            yield "mode", f"MPS and time-slicing come with NVIDIA's device plugin, which does not run {gpu}."
        elif fault := self._layout_fault(mode):
            yield "layout", fault
        if mode.has_replicas and self.replicas < 2:
            yield "replicas", "Sharing takes at least 2 replicas."
        if not mode.has_replicas and self.replicas > 1:
            yield "replicas", "A MIG instance holds one job. For more, choose time-slicing inside MIG."
        if self.team_id and self.across_teams:
            yield "across_teams", "These nodes are for one team. Name no team to open them to all."
        if mode.has_replicas and not (self.team_id or self.across_teams):
            yield "team", f"{mode.label} does not isolate jobs. Name a team, or let teams share a GPU."
        if self.uses_dra and mode != Mode.MIG:
            yield "uses_dra", "A DRA claim takes a device for itself, so it works only with plain MIG."

    def _layout_fault(self, mode: Mode) -> str:
        if not mode.has_layout:
            if not self.layout:
                return ""
            if mode == Mode.MPS:
                return "NVIDIA's device plugin does not run MPS on MIG. Leave the layout empty."
            return "Leave the layout empty, or choose time-slicing inside MIG."
        numbers = self.layout.values() if isinstance(self.layout, dict) else [None]
        if any(type(number) is not int or number < 1 for number in numbers):
            return 'Give each profile with its number of instances, such as {"1g.10gb": 7}.'
        try:
            mig.check_layout(self.pool.gpu_type.name, self.pool.gpu_type.memory_gb, self.layout)
        except Impossible as error:
            return str(error)
        return ""
