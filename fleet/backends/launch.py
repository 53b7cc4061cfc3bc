"""What a scheduler needs to know to run a planned job."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from fleet.sharing.names import SliceRequest


@dataclass(frozen=True)
class PlannedLaunch:
    """`start` is in the scheduler's time zone. A command is a line for the shell, or a list of arguments."""

    job_id: int
    name: str
    owner: str
    gpus: int
    gpus_per_node: int
    is_amd: bool
    selector: str
    partition: str
    start: datetime
    seconds: int  # 0: it has no estimate, and gets no time limit.
    image: str
    command: str | Sequence[str] | None
    slice: SliceRequest | None = None  # in place of its one GPU

    @property
    def nodes(self) -> int:
        return fewest_nodes(self.gpus, self.gpus_per_node)


def fewest_nodes(gpus: int, gpus_per_node: int) -> int:
    """Return the smallest number of nodes over which the GPUs divide evenly."""
    return next(nodes for nodes in range(-(-gpus // gpus_per_node), gpus + 1) if not gpus % nodes)
