"""What the commands for every scheduler have in common."""

import re
import shlex
from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import groupby

from core.slots import HOUR
from core.text import count
from fleet.models import Cluster, Pool
from planner.scheduling.cluster_queue.moves import Move, MoveKind
from planner.scheduling.cluster_queue.state import QueuedJob

STARTED_BY_HAND = (
    "gpuplan launches nothing on {pool}, so this only plans the job. Someone starts it by hand, as "
    "Actions says. After that, cancel it here: {cancel}."
)


@dataclass(frozen=True)
class Step:
    place: str  # the cluster on which to run it
    command: str


@dataclass(frozen=True)
class Recipe:
    steps: list[Step]
    notes: list[str]


@dataclass(frozen=True)
class Target:
    """`account` is the team's on the pool's cluster, or its namespace."""

    pool: Pool
    team: str
    account: str


def line(*words: object) -> str:
    return shlex.join(str(word) for word in words if word)


class RecipeWriter(ABC):
    suffix: str

    def __init__(self, job: QueuedJob, move: Move, source: Cluster, target: Target) -> None:
        self.job, self.move, self.source, self.target = job, move, source, target
        self.pool = target.pool
        self.file = "job-" + re.sub(r"[^A-Za-z0-9_.-]+", "-", job.key)[-60:] + self.suffix
        self.notes: list[str] = []

    def recipe(self) -> Recipe:
        other = self.pool.cluster
        if self.move.kind == MoveKind.FEWER_GPUS:
            self.notes.append("Its program must be able to run on fewer GPUs.")
        if other != self.source:
            self.notes.append(f"Its code and data must be at {self.pool.site}.")
        if other is None or other.kind != self.source.kind:
            steps = self.hand_over()
            if self.pool.backend and self.pool.backend.is_enabled:
                steps += self.here(self.cancel())
                self.notes += [] if self.cancel() else ["Then delete its pods."]
            else:
                cancel = self.cancel() or "delete its pods"
                self.notes.insert(0, STARTED_BY_HAND.format(pool=self.pool, cancel=cancel))
        elif self.is_scriptable():
            steps = self.change() if other == self.source else self.resubmit(other)
        else:
            size = f"{count(self.move.gpus, 'GPU')} of {self.pool}"
            self.notes.append(f"There is no command for it. Submit it again for {size}, and cancel this one.")
            steps = []
        # A command that fails must keep the job from being cancelled.
        by_place = groupby(steps, key=lambda step: step.place)
        joined = [Step(place, " &&\n".join(step.command for step in each)) for place, each in by_place]
        return Recipe(joined, self.notes)

    def here(self, *commands: str) -> list[Step]:
        return [Step(self.source.name, command) for command in commands if command]

    def submit_to_gpuplan(self, *more: object) -> str:
        """The shell refuses the command until someone has named the image, which only they know."""
        size = f"{self.pool.gpu_type.name}:{self.move.gpus}"
        hours = f"{max(0.01, self.move.seconds / HOUR):.2f}"
        names = (f"--name={self.job.traits.name or self.job.key}", f"--team={self.target.team}")
        sizes = ("--kind=training", f"--gpus={size}", f"--hours={hours}", f"--sites={self.pool.site.slug}")
        head = line("gpuplan", "submit", *names, *sizes, f"--replaces={self.job.job_id}")
        return f'{head} --image="${{IMAGE:?}}" {line(*more)}'

    @abstractmethod
    def is_scriptable(self) -> bool:
        """Whether enough is known of the job to change it, or to copy it."""

    @abstractmethod
    def change(self) -> list[Step]:
        """On its own cluster."""

    @abstractmethod
    def resubmit(self, cluster: Cluster) -> list[Step]:
        """To a cluster of the same kind."""

    @abstractmethod
    def hand_over(self) -> list[Step]:
        """To gpuplan, which plans it on the pool's site."""

    @abstractmethod
    def cancel(self) -> str:
        """Empty if there is no such command."""
