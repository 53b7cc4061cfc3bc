"""What a kind of back end declares about itself. The defaults suit a provider that rents containers."""

from dataclasses import dataclass
from typing import Any, ClassVar

from fleet.backends.interface import Order
from fleet.backends.launch import PlannedLaunch


@dataclass(frozen=True)
class LaunchFile:
    """A launch request, and the same request as a file to run by hand."""

    request: dict[str, Any]
    suffix: str
    text: str


class BackendType:
    kind: ClassVar[str]  # Stored in the database, and shown in the API.
    label: ClassVar[str]
    client: ClassVar[str]  # The path of its `interface.Backend` class, which is imported when it is used.
    credentials_help: ClassVar[str]
    purchases: ClassVar[tuple[str, ...]]  # of the pools that it can launch on

    spends_money: ClassVar[bool] = True
    needs_image: ClassVar[bool] = True
    # It rents instances of a fixed size, so a pool must name an instance type and a region.
    rents_instance_types: ClassVar[bool] = False
    # It takes an sbatch script's options, has the users' folders, and can run a job as its owner.
    runs_batch_scripts: ClassVar[bool] = False
    has_metadata_service: ClassVar[bool] = False
    has_service_account: ClassVar[bool] = False  # Its page links to the manifest of gpuplan's account.
    default_volume_gb: ClassVar[int] = 0

    # The optional fields of the model Backend that its form shows, and those of them that it needs.
    form_fields: ClassVar[tuple[str, ...]] = ()
    required_fields: ClassVar[tuple[str, ...]] = ()
    # Every job sees all of `volume`, not only its own folders.
    mounts_whole_volume: ClassVar[bool] = False

    # The fields of a team mapping that it uses. The first is the identity, which no two teams may share.
    mapping_fields: ClassVar[tuple[str, ...]] = ()
    identity_name: ClassVar[str] = ""
    identities_are_per_profile: ClassVar[bool] = False
    # An observed cluster's accounts count as team mappings.
    uses_cluster_accounts: ClassVar[bool] = False

    def identity_label(self, volume: str) -> str:
        """Name the kind of identity that each team needs. Empty if teams share nothing."""
        return self.identity_name

    def is_reserved(self, identity: str) -> bool:
        """Whether the identity can read data that belongs to no single team."""
        return False

    def kept_disk_gb(self, order: Order, volume: str) -> int | None:
        """Return the disk that is billed for each stopped machine, or None if it is not known."""
        return order.disk_gb + order.volume_gb or None

    def plain_file(self, launch: PlannedLaunch) -> LaunchFile | None:
        """Return the job without the runner, to be submitted by hand. None if the kind has no such file."""
        return None

    def shown_request(self, request: dict[str, Any]) -> dict[str, Any]:
        """Return the request as the API shows it."""
        return request
