import zlib
from dataclasses import dataclass
from functools import cached_property

import msgspec
from django.db import models

from core.fields import ExactDecimalField
from core.text import count
from fleet.models import Cluster, Pool
from planner.advice.commands import Recipe
from planner.jobs.models import Job
from planner.scheduling.cluster_queue.moves import Move, MoveKind
from planner.scheduling.cluster_queue.state import Queue


@dataclass(frozen=True)
class StoredMove:
    move: Move
    pool: str
    recipe: Recipe

    @property
    def action(self) -> str:
        actions = {
            MoveKind.SITE: f"Move to {self.pool}",
            MoveKind.GPU_TYPE: f"Take {self.pool}",
            MoveKind.FEWER_GPUS: f"Run on {count(self.move.gpus, 'GPU')} of {self.pool}",
            MoveKind.RENT: f"Rent {self.pool}",
        }
        return actions[self.move.kind]


class QueueState(models.Model):
    """A cluster's nodes and jobs at its last sync."""

    cluster = models.OneToOneField(Cluster, models.CASCADE, primary_key=True, related_name="queue_state")
    seen_at = models.DateTimeField()
    packed = models.BinaryField(help_text="Compressed JSON.")
    accounts = models.JSONField(default=list, help_text="Slurm's. Empty: they are not known.")
    advised_at = models.DateTimeField(null=True, help_text="The sync that the advice is for.")
    rests_until = models.DateTimeField(null=True, help_text="No advice is computed before then.")

    def __str__(self) -> str:
        return f"The queue of {self.cluster}"

    @cached_property
    def queue(self) -> Queue:
        return msgspec.json.decode(zlib.decompress(self.packed), type=Queue)


class Advice(models.Model):
    """The likely start of a job that waits in a scheduler, and its moves, as a worker last computed them."""

    job = models.OneToOneField(Job, models.CASCADE, primary_key=True, related_name="advice")
    cluster = models.ForeignKey(Cluster, models.CASCADE, related_name="+")
    key = models.CharField(max_length=400, help_text="The scheduler's id.")
    as_of = models.DateTimeField()
    reason = models.CharField(max_length=200, blank=True, help_text="In the scheduler's words.")
    jobs_ahead = models.PositiveIntegerField(help_text="In the queue, for the same nodes.")
    likely_start = models.DateTimeField(null=True, help_text="Empty: it cannot start as things are.")
    start_p10 = models.DateTimeField(null=True)
    start_p90 = models.DateTimeField(null=True)
    pool = models.ForeignKey(Pool, models.SET_NULL, null=True, related_name="+")
    is_on_kept_gpus = models.BooleanField(default=False, help_text="Those it will get are in no plan.")
    startable_since = models.DateTimeField(null=True, help_text="Since when GPUs have been free for it.")
    moves = models.JSONField(default=list, help_text="The best first.")
    # Of the best move, for the ranking.
    has_moves = models.BooleanField(default=False)
    is_advised = models.BooleanField(default=False, help_text="It is worth its cost.")
    saved_seconds = models.BigIntegerField(null=True)
    net_saving = ExactDecimalField(null=True)
    cost = ExactDecimalField(null=True)

    class Meta:
        verbose_name_plural = "advice"

    def __str__(self) -> str:
        return f"Advice for {self.key}"

    @cached_property
    def stored_moves(self) -> list[StoredMove]:
        return msgspec.convert(self.moves, list[StoredMove])


class PastAdvice(models.Model):
    """What was first said about a waiting job, and how that turned out."""

    job = models.OneToOneField(Job, models.CASCADE, primary_key=True, related_name="+")
    forecast_at = models.DateTimeField(db_index=True)
    likely_start = models.DateTimeField(null=True)
    advised_at = models.DateTimeField(null=True)
    move = models.JSONField(null=True, help_text="The first that was advised.")
    started_at = models.DateTimeField(null=True)
    was_followed = models.BooleanField(default=False, help_text="The job ran as advised.")
    saved_seconds = models.BigIntegerField(null=True, help_text="Had it been followed.")
    net_saving = ExactDecimalField(null=True)
    cost = ExactDecimalField(null=True)

    class Meta:
        verbose_name_plural = "past advice"

    def __str__(self) -> str:
        return f"Advice of {self.forecast_at}"
