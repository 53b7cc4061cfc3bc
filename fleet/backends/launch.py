"""What a scheduler needs to know to run a planned job."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from fleet.sharing.names import SliceRequest


@dataclass(frozen=True)
class Script:
    """How to run a command as sbatch would. All but `is_batch` is for Slurm only."""

    is_batch: bool = False  # The command is a script's text, or a list of that and its arguments.
    nodes: int = 0  # on the first of which it runs. 0: it runs on each machine.
    directory: str = ""
    input: str = ""  # one of sbatch's file name patterns, as are the next two
    output: str = ""
    error: str = ""
    append: bool = False
    minutes: int = 0  # its own time limit
    options: Mapping[str, str] = field(default_factory=dict)  # for sbatch, by their long names
    other_resources: Sequence[str] = ()  # of --gres
    variables: Mapping[str, str] = field(default_factory=dict)


def split_script(command: str | Sequence[str]) -> tuple[str, list[str]]:
    """Return a batch script's text and its arguments."""
    return (command, []) if isinstance(command, str) else (command[0], list(command[1:]))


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
    script: Script | None = None
    variables: Mapping[str, str] = field(default_factory=dict)
    least_seconds: int = 0  # Its time limit may be cut to this, so that it can start before a reservation.

    @property
    def nodes(self) -> int:
        return (self.script and self.script.nodes) or fewest_nodes(self.gpus, self.gpus_per_node)


def fewest_nodes(gpus: int, gpus_per_node: int) -> int:
    """Return the smallest number of nodes over which the GPUs divide evenly."""
    return next(nodes for nodes in range(-(-gpus // gpus_per_node), gpus + 1) if not gpus % nodes)
