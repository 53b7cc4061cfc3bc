"""The interface of a back end: orders go in, and workers come out. Times are instants."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from decimal import Decimal
from enum import StrEnum
from typing import Any, Self

from core.slots import Instant
from fleet.backends.errors import BackendError, Rejected
from fleet.backends.launch import Script
from fleet.backends.locations import is_under
from fleet.sharing.names import SliceRequest

KEY = re.compile(r"gp-([a-z0-9]{8})-[0-9]{1,18}-[a-z0-9]{6}")
EXAMPLE_IMAGE = "registry.example.com/team/train:1.2"
UNIX_USER = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]*")
USERS_FOLDER = ".users"  # in a storage root, with a folder for each member who has a Unix user


@dataclass(frozen=True)
class BackendConfig:
    """An admin's settings for one back end. None of it is secret."""

    installation_id: str
    profile: str = ""  # a kubeconfig context, or an AWS profile
    queue: str = ""  # Kueue's LocalQueue, or Slurm's QOS
    node_labels: Mapping[str, str] = field(default_factory=dict)
    folder: str = ""  # where the shared folder is, if the durable location is one
    volume: str = ""  # what holds it: a PersistentVolumeClaim, or a RunPod network volume
    launch_template: str = ""  # EC2's, by name: the image and the network
    locations: Sequence[str] = ()  # of its pools, now and in the past
    identities: Mapping[str, str] = field(default_factory=dict)  # Unix users or the like, by team prefix
    all_identities: Sequence[str] = ()  # on every back end of its kind
    data_folder: str = ""  # gpuplan's, which no job may read
    # Only the connection's test reads these three.
    accounts: Mapping[str, str] = field(default_factory=dict)  # that jobs are launched under, by team prefix
    observed_accounts: Sequence[str] = ()  # the other mapped accounts or namespaces
    partitions: Sequence[str] = ()  # of its pools; an empty one is Slurm's default


@dataclass(frozen=True)
class Product:
    """One machine. `name` is the provider's: an instance type, or RunPod's GPU id. It may be empty."""

    gpu_type: str
    gpus: int
    purchase: str
    name: str = ""
    location: str = ""


@dataclass(frozen=True)
class Order:
    """One run, frozen. The same order always makes the same request.

    `key` matches KEY, is the idempotency key, and contains the installation's id. `secrets` maps a variable
    to a secret's name, which matches [a-z0-9]+(-[a-z0-9]+)* and is looked up among the team's own.
    """

    key: str
    job_id: int
    name: str
    team: str
    product: Product
    machines: int
    command: str | Sequence[str]
    issued: Instant
    state: str  # the durable folder for the runner's receipts
    output: str
    checkpoints: str = ""  # empty for a job that writes none
    input: str = ""
    checkpoint_seconds: int = 1800
    owner: str = ""  # the team's namespace or account
    is_amd: bool = False
    selector: str = ""
    partition: str = ""
    image: str = ""
    cpus: int | None = None  # for each machine, as are the next three
    memory_gb: int | None = None
    disk_gb: int = 0
    volume_gb: int = 0
    environment: Mapping[str, str] = field(default_factory=dict)
    secrets: Mapping[str, str] = field(default_factory=dict)
    expected_seconds: int = 3600
    stop_at: Instant | None = None  # when the runner checkpoints and ends by itself
    kill_at: Instant | None = None  # when the provider's own limit ends it
    deadline: Instant | None = None  # The runner ends then too. The answers to its reports move it.
    grace_seconds: int = 120  # for the last checkpoint
    keep_disks: bool = False
    max_usd_per_hour: str = ""  # for one spot machine
    report_url: str = ""
    token: str = ""
    metadata_url: str = ""  # for EC2 spot
    slice: SliceRequest | None = None  # in place of the product's one GPU
    identity: str = ""  # the team's Unix user, namespace, instance profile or network volume
    prefix: str = ""  # of the team's folder and secrets
    folders: Sequence[str] = ()  # that hold all its locations
    script: Script | None = None
    team_identity: str = ""  # the team's Unix user, if `identity` is a member's own
    avoided_hosts: Sequence[str] = ()  # whose GPUs of other types have the pool's selector too
    least_seconds: int = 0  # Its time limit may be cut to this, so that it can start before a reservation.

    @property
    def runners(self) -> int:
        """A batch script on Slurm has one runner for all its machines."""
        return 1 if self.script and self.script.nodes else self.machines

    @property
    def team_prefix(self) -> str:
        return self.prefix or self.team

    def mounts(self, root: str) -> list[str]:
        """Return the job's folders under `root`, which its container mounts."""
        return [folder for folder in self.folders if is_under(folder, root)]

    @property
    def variables(self) -> list[tuple[str, str]]:
        """The environment as the user entered it, with references to secrets."""
        return [*self.environment.items(), *((name, f"secret:{each}") for name, each in self.secrets.items())]

    def check_image(self, provider: str) -> None:
        if not re.fullmatch(r"\w[\w.:/@+-]*", self.image, re.ASCII):
            raise Rejected(f"{provider} needs the name of an image, such as {EXAMPLE_IMAGE}.")

    def check_secrets(self, reserved_variables: re.Pattern[str]) -> None:
        for variable, name in self.secrets.items():
            if not re.fullmatch(r"[A-Za-z_]\w*", variable, re.ASCII) or reserved_variables.fullmatch(
                variable
            ):
                raise Rejected(f"A secret cannot go into a variable called “{variable}”.")
            if not re.fullmatch(r"[\w-]+/[a-z0-9]+(-[a-z0-9]+)*", f"{self.team_prefix}/{name}", re.ASCII):
                raise Rejected(f"“{name}” of the team “{self.team_prefix}” is not the name of a secret.")

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"token": ""}

    @classmethod
    def from_json(cls, row: dict[str, Any]) -> Self:
        part = SliceRequest(**row["slice"]) if row.get("slice") else None
        script = Script(**row["script"]) if row.get("script") else None
        return replace(cls(**row), product=Product(**row["product"]), slice=part, script=script)


class WorkerState(StrEnum):
    PENDING = "pending"  # It holds no GPUs yet.
    STARTING = "starting"
    RUNNING = "running"
    EXITED = "exited"  # Its program has ended, and it has yet to be released.
    STOPPING = "stopping"
    STOPPED = "stopped"  # It has given its GPUs back, and keeps disks.
    GONE = "gone"  # It is only still listed.


@dataclass(frozen=True)
class Worker:
    """What one call to `release` ends: an instance, a pod, a Kubernetes Job or a Slurm job.

    `key` is the order's, or empty for what gpuplan did not start. What is not known is left empty.
    """

    id: str
    key: str
    state: WorkerState
    machines: int = 1  # STARTING and RUNNING apply to all of them.
    rank: int = 0
    is_partial: bool = False  # While PENDING, some of its machines hold GPUs.
    product: Product | None = None  # as granted
    usd_per_hour: Decimal | None = None  # as granted
    created: Instant | None = None
    nodes: Sequence[str] = ()
    was_reclaimed: bool = False  # It was taken away: spot, preemption or eviction.
    is_rejected: bool = False  # It was accepted, and can never start as it was asked for.
    needs_admin: bool = False  # It is rejected through a fault of the set-up, not of the job.
    reason: str = ""  # why it waits or has ended, for people
    user: str = ""  # whose Slurm job it is


@dataclass(frozen=True)
class Finding:
    is_fine: bool
    text: str


class Backend(ABC):
    """A client for one scheduler or provider. Its calls raise only BackendError, within 30 s."""

    def __init__(self, config: BackendConfig) -> None:
        self.config = config

    @abstractmethod
    def request(self, order: Order) -> dict[str, Any]:
        """Return what `launch` sends. This needs no credentials and no optional library."""

    @abstractmethod
    def by_hand(self, order: Order) -> tuple[str, str]:
        """Return the request as a file to run by hand: its suffix and its text."""

    @abstractmethod
    def launch(self, order: Order) -> Sequence[Worker]:
        """Send the request once. A call that may have taken effect is never repeated."""

    @abstractmethod
    def workers(self) -> Sequence[Worker]:
        """List all workers that have a key, and at a provider all other GPU machines. Never only some."""

    @abstractmethod
    def release(self, worker: Worker, *, keep_disks: bool) -> None:
        """End the worker. This is safe to repeat, and only a later `workers` confirms it."""

    @abstractmethod
    def run_checks(self) -> Iterator[Finding]:
        """Test the connection without starting anything."""

    def price(self, product: Product) -> Decimal | None:
        """Return USD per machine hour, or None from a scheduler. Raises NoCapacity if it is not sold."""
        return None

    def forgotten_workers(self, key: str, since: Instant) -> Sequence[Worker]:
        """Return the ended workers of an order that `workers` no longer lists, if a history has them."""
        return []

    def log_of(self, worker: Worker, order: Order) -> Mapping[int, bytes]:
        """Return the end of what the back end has kept of the worker's output, by rank."""
        return {}

    def diagnose(self) -> list[Finding]:
        """Collect the findings of `run_checks`. A call that fails is the last of them."""
        findings = []
        try:
            for finding in self.run_checks():
                findings.append(finding)
        except BackendError as error:
            findings.append(Finding(False, str(error)))
        return findings

    def owns(self, key: str) -> bool:
        """Whether the key contains this installation's id. Nothing else is ever released."""
        return bool(self.config.installation_id) and installation_id_of(key) == self.config.installation_id

    def require_releasable(self, order: Order) -> None:
        if not self.owns(order.key):
            raise Rejected("The launch key lacks this installation's id, so gpuplan could never release it.")


def not_ours(worker_name: str) -> Rejected:
    return Rejected(f"{worker_name} was not started by this gpuplan installation, and is left alone.")


def installation_id_of(key: str) -> str:
    return found[1] if (found := KEY.fullmatch(key)) else ""
