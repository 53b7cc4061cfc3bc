"""The runner's status for one machine of a run, as stored in the durable location and as reported."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from core.slots import Instant


class Outcome(StrEnum):
    RUNNING = "running"
    COMPLETED = "completed"  # Only the marker proves it.
    UNSAVED = "unsaved"  # The program succeeded, and its output is only on the machine.
    STOPPED = "stopped"  # as gpuplan asked, or at its time limit
    INTERRUPTED = "interrupted"  # by a signal or a spot notice
    FAILED = "failed"


@dataclass(frozen=True)
class Receipt:
    """Its times are by the machine's clock."""

    rank: int
    outcome: Outcome
    started_at: Instant
    at: Instant
    checkpoint_at: Instant | None = None  # of the last one that this run has made durable
    percent: float | None = None
    exit_code: int | None = None
    message: str = ""
    log_stored: int = 0  # the offset up to which its log is in the durable location
    log_length: int | None = None  # known once the program has ended


@dataclass(frozen=True)
class LogPart:
    """Some of one machine's output, as texts with their offsets. A restarted runner has a later session."""

    rank: int
    session: int
    pieces: Sequence[tuple[int, str]]
