"""The recent demand for parts of GPUs, and what to set aside for it in each own pool."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from django.db.models import Q

from core.models import Team
from core.queries import before
from core.slots import instant
from fleet.models import Node, Platform, Pool, Purchase, SharedNodes
from fleet.selectors import active_pools
from fleet.sharing.advice import Advice, Demand, Need, advise
from fleet.sharing.slices import Size, usual_memory_gb
from planner.jobs.models import PLANNED
from planner.models import Job, Run
from planner.states import JobState, Trust

PAST_DAYS, COMING_DAYS = 14, 1
SIZE = ("gpu_share", "min_memory_gb", "needs_isolation", "gpu_type__memory_gb", "gpu_type__speed")
OWNER = ("team", "team__home_site", "gpu_type")


@dataclass(frozen=True)
class SharingOption:
    """`group` is the pool's existing group in that mode, which following the advice would change."""

    advice: Advice
    team: Team | None
    group: SharedNodes | None

    @property
    def is_followed(self) -> bool:
        setup = self.advice.setup
        if not self.group or (self.group.layout, self.group.replicas) != (setup.layout, setup.replicas):
            return False
        return self.group.nodes.filter(rack__retired_at=None).count() == self.advice.num_nodes


@dataclass(frozen=True)
class Recommendation:
    """`options` are alternatives, and none means that no node would free more than its own GPUs."""

    pool: Pool
    runs: int
    mean_at_once: float
    most_at_once: int
    options: list[SharingOption]


def recommendations(now: datetime) -> list[Recommendation]:
    """A recommendation for each pool that has had jobs for part of a GPU."""
    usable = active_pools().filter(purchase=Purchase.OWN, gpu_type__platform=Platform.CUDA)
    pools = list(usable.exclude(gpu_type__speed=None))
    needs = defaultdict[Pool, list[Need]](list)
    since, until = now - timedelta(days=PAST_DAYS), now + timedelta(days=COMING_DAYS)
    for pool_id, start, end, team_id, home_id, gpu_type_id, *size in _small_jobs(since, until):
        if end > start and (pool := _pool_for(pools, pool_id, home_id, gpu_type_id)):
            share, memory_gb, needs_isolation, named_gb, named_speed = size
            memory_gb = usual_memory_gb(named_gb, share) if memory_gb is None else memory_gb
            asked = Size(memory_gb, share, needs_isolation)
            on_pool = asked.on(pool.gpu_type.speed or 1, named_speed=named_speed or 1)
            needs[pool].append(Need(instant(max(start, since)), instant(min(end, until)), on_pool, team_id))
    return [_recommend(pool, Demand(needs[pool], instant(now))) for pool in pools if pool in needs]


def _small_jobs(since: datetime, until: datetime) -> Iterator[tuple[Any, ...]]:
    # Only NVIDIA's GPUs are shared, and planning puts no job for another platform on them.
    is_for_nvidia = Q(platform__in=("any", Platform.CUDA)) | Q(
        Q(gpu_type=None) | Q(gpu_type__platform=Platform.CUDA), platform=""
    )
    jobs = Job.objects.filter(is_for_nvidia, gpu_share__isnull=False, is_external=False)
    runs = Run.objects.filter(before("starts_at", until), job__in=jobs, ends_at__gt=since)
    yield from runs.exclude(trust=Trust.DISMISSED).values_list(
        "pool", "starts_at", "ends_at", *(f"job__{name}" for name in (*OWNER, *SIZE))
    )
    waiting = jobs.filter(PLANNED, state=JobState.WAITING)
    yield from waiting.filter(planned_start__lt=until, planned_finish__gt=since).values_list(
        "planned_pool", "planned_start", "planned_finish", *OWNER, *SIZE
    )


def _pool_for(
    pools: Sequence[Pool], pool_id: int | None, home_id: int, gpu_type_id: int | None
) -> Pool | None:
    """What ran elsewhere, as on rented GPUs, counts at its team's home site."""
    return min(
        (pool for pool in pools if pool.pk == pool_id or pool.site_id == home_id),
        key=lambda pool: (pool.pk != pool_id, pool.gpu_type_id != gpu_type_id),
        default=None,
    )


def _recommend(pool: Pool, demand: Demand) -> Recommendation:
    nodes = Node.objects.filter(rack__pool=pool, rack__retired_at=None).order_by("-pk")
    sizes = list(nodes.values_list("num_gpus", flat=True))
    options = [
        SharingOption(
            advice,
            Team.objects.get(pk=advice.team_id) if advice.team_id else None,
            pool.shared_nodes.filter(mode=advice.setup.mode, team=advice.team_id).first(),
        )
        for advice in advise(demand, pool.gpu_type.name, pool.gpu_type.memory_gb or 0, sizes)
    ]
    at_once = demand.total
    return Recommendation(pool, len(demand.needs), float(at_once.mean()), int(at_once.max()), options)
