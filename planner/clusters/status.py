"""What a connection's status page shows."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django.db.models import Count, Min, Q, Sum

from core.models import Team
from fleet.connections import Connection
from fleet.isolation import identities_of, team_prefixes
from fleet.models import Node, Outage
from fleet.quote_schedule import ends_after
from planner.dispatch.holds import holding_jobs
from planner.models import Launch, LaunchRules, SchedulerJob
from planner.states import RunState

MOST_ROWS = 50


@dataclass(frozen=True)
class Holder:
    """A job that has GPUs."""

    pool_id: int | None
    gpus: float
    is_launched: bool = False
    is_external: bool = False


def holders(connection: Connection) -> list[Holder]:
    """A sync skips the jobs that gpuplan has launched, so those come from their launches."""
    rows = SchedulerJob.objects.filter(
        cluster=connection.cluster or 0, ended_at=None, job__runs__state=RunState.RUNNING
    )
    held = ("job__runs__pool", "job__runs__num_gpus", "job__runs__gpu_share")
    seen = rows.exclude(started_at=None).values_list(*held, "job__is_external")
    is_here = Q(backend=connection.backend or 0) | Q(run__pool__cluster=connection.cluster or 0)
    launched = Launch.objects.filter(is_here, closed_at=None, held_at__isnull=False, released_at=None)
    sizes = launched.values_list("run__pool", "run__num_gpus", "run__slice", "run__gpu_share")
    return [
        *(
            Holder(pool_id, gpus * share, is_external=is_external)
            for pool_id, gpus, share, is_external in seen
        ),
        *(
            Holder(pool_id, share if is_slice and share else gpus, is_launched=True)
            for pool_id, gpus, is_slice, share in sizes
        ),
    ]


def status_of(connection: Connection, now: datetime) -> dict[str, Any]:
    cluster, backend = connection.cluster, connection.backend
    running = holders(connection)
    outages = Outage.objects.filter(ends_after("ends_at", now), pool__cluster=cluster or 0).exclude(node=None)
    down = list(outages.filter(Q(ends_at=None) | Q(starts_at__lte=now)).select_related("node"))
    reserved = outages.exclude(reservation="").values("reservation", "is_in_service", "ends_at")
    reserved = reserved.annotate(start=Min("starts_at"), nodes=Count("pk"), gpus=Sum("num_gpus"))
    status = {
        "now": now,
        "is_stale": cluster and cluster.is_stale(now),
        "busy": sum(each.gpus for each in running),
        "running": len(running),
        "launched": sum(each.is_launched for each in running),
        "external": sum(each.is_external for each in running),
        "outages": [outage for outage in down if not outage.reservation],
        "reservations": reserved.order_by("start", "reservation")[:MOST_ROWS],
        "pools": _pools(connection, running, down),
        **_teams(connection),
    }
    if backend:
        launches = backend.launches.select_related("job", "run__pool__site", "run__pool__gpu_type")
        status |= {
            "installation_id": LaunchRules.load().installation_id,
            "open": launches.filter(closed_at=None).count(),
            "launches": launches.filter(closed_at=None)[:MOST_ROWS],
            "held": holding_jobs(now).filter(backend=backend).select_related("job")[:MOST_ROWS],
            "with_disks": launches.filter(has_disks=True),
        }
    return status


def _pools(connection: Connection, running: list[Holder], outages: list[Outage]) -> list[dict[str, Any]]:
    pools = connection.pools.select_related("site", "gpu_type", "backend").prefetch_related("racks")
    nodes = Node.objects.filter(rack__pool__in=pools, rack__retired_at=None, is_placeholder=False)
    num_nodes = dict(nodes.order_by().values_list("rack__pool").annotate(Count("pk")))
    busy, down = defaultdict[int | None, float](float), Counter[int]()
    for each in running:
        busy[each.pool_id] += each.gpus
    by_node = Counter[Node]()
    for outage in outages:
        if node := outage.node:
            gpus = min(outage.num_gpus or 0, node.num_gpus - by_node[node])  # It may be drained and reserved.
            by_node[node] += gpus
            down[outage.pool_id] += gpus
    return [
        {
            "pool": pool,
            "nodes": num_nodes.get(pool.pk),
            "busy": busy[pool.pk],
            "down": down[pool.pk],
            "launches": pool.backend and pool.backend.is_enabled,
        }
        for pool in pools
    ]


def _teams(connection: Connection) -> dict[str, Any]:
    backend = connection.backend
    identities = identities_of(backend) if backend else {}
    mappings = defaultdict(list)
    for mapping in connection.mappings:
        mappings[mapping.team_id].append(mapping)
    prefixes = team_prefixes()
    teams = list(Team.objects.all())
    needs_identity = backend and backend.is_enabled and backend.identity_label
    return {
        "teams": [
            {
                "team": team,
                "accounts": [each for each in mappings[team.pk] if each.name],
                "identity": identities.get(team.pk, ""),
                "prefix": prefixes[team.pk],
            }
            for team in teams
        ],
        "unmapped": [team for team in teams if needs_identity and team.pk not in identities],
    }
