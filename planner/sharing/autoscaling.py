"""What the plan gives an inference service at each time of day, as a KEDA ScaledObject."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, time
from itertools import pairwise
from typing import Any

import yaml
from django.db.models import QuerySet
from django.utils.text import slugify

from core.errors import Conflict
from core.models import Installation, User
from fleet.backends.kubernetes.keda import Scaling, scaled_object
from fleet.models import Pool
from fleet.selectors import owners_at
from planner.jobs.selectors import visible_jobs
from planner.models import Job, Plan, Run
from planner.sharing.forms import ScalingForm
from planner.states import OPEN_RUN_STATES, Kind


@dataclass(frozen=True)
class Block:
    """Without a `pool` it has no place in the plan, and `replicas` is what its profile asks for."""

    start: time
    end: time
    replicas: int
    gpus: int
    pool: Pool | None


def visible_services(user: User) -> QuerySet[Job]:
    return visible_jobs(user).filter(kind=Kind.INFERENCE, group=None)


def blocks_of(service: Job, now: datetime) -> list[Block]:
    """Each block as it is planned when it next comes round. On faster GPUs it has fewer replicas."""
    if not service.is_open:
        raise Conflict("This service has ended, so there is nothing to scale.", code="job_closed")
    profile = service.profile or []
    asked = {time(0): profile[-1]["gpus"]}
    asked |= {time.fromisoformat(each["from"]): each["gpus"] for each in profile}
    planned = _planned(service, asked, now)
    pools = Pool.objects.select_related("site", "gpu_type").in_bulk([pool for pool, _ in planned.values()])
    blocks = []
    for start, end in pairwise([*asked, time(0)]):
        pool_id, gpus = planned.get(start, (None, asked[start]))
        replicas = math.ceil(round(gpus / service.gpu_step, 9))
        blocks.append(Block(start, end, replicas, replicas * service.gpu_step, pools.get(pool_id)))
    return blocks


def scaling_form(service: Job, blocks: Sequence[Block], given: Mapping[str, Any]) -> ScalingForm:
    pool = next((block.pool for block in blocks if block.pool), None)
    target = slugify(service.name).replace("_", "-")[:54].strip("-") or f"service-{service.pk}"
    defaults = {
        "target": target,
        "target_kind": "Deployment",
        "namespace": owners_at(pool.backend_id, pool.cluster_id).get(service.team_id, "") if pool else "",
        "prometheus": "http://prometheus-operated.monitoring.svc:9090",
        "query": f'sum(vllm:num_requests_waiting{{service="{target}"}})',
        "threshold": 5,
    }
    # A Slurm account's name need not be one that Kubernetes takes.
    if ScalingForm(defaults).has_error("namespace"):
        defaults["namespace"] = ""
    return ScalingForm({name: given.get(name, value) for name, value in defaults.items()})


def manifest_of(service: Job, blocks: Sequence[Block], scaling: Scaling) -> dict[str, Any]:
    replicas = [(block.start, block.replicas) for block in blocks]
    return scaled_object(service.pk, replicas, Installation.load().time_zone, scaling)


def manifest_text(manifest: dict[str, Any]) -> str:
    advice = "# Apply it with `kubectl apply -f FILE`, and again when the plan for these blocks changes.\n"
    return advice + yaml.safe_dump(manifest, sort_keys=False)


def _planned(service: Job, asked: Mapping[time, float], now: datetime) -> dict[time, tuple[int, int]]:
    """The pool and the GPUs, by the block's start."""
    plan = Plan.objects.current()
    zone = Installation.load().zone
    placements = plan.placements if plan else {}
    held = {job_id: (each.pool_id, each.num_gpus) for job_id, each in placements.items()}
    runs = Run.objects.filter(job__group=service, state__in=OPEN_RUN_STATES)
    held |= {run.job_id: (run.pool_id, run.num_gpus) for run in runs}
    speed = (service.gpu_type and service.gpu_type.speed) or 1.0
    found: dict[time, tuple[int, int]] = {}
    members = list(service.members.filter(closed_at=None, deadline__gt=now))
    # An edit may leave a block in parts, and one of the earlier profile runs on to the end of its slot.
    for at in sorted({edge for each in members for edge in (each.not_before, each.deadline) if edge}):
        parts = [each for each in members if (each.not_before or now) <= at < (each.deadline or now)]
        start = max(each for each in asked if each <= at.astimezone(zone).time())
        places = [held[part.pk] for part in parts if part.pk in held]
        is_whole = math.isclose(sum(part.throughput or 0 for part in parts), asked[start] * speed)
        if is_whole and len(places) == len(parts) and len({pool_id for pool_id, _ in places}) == 1:
            found.setdefault(start, (places[0][0], sum(gpus for _, gpus in places)))
    return found
