"""Invented clusters, whose states are given to the sync as they come from a parser."""

from dataclasses import replace

from django.utils import timezone

from core.slots import HOUR, instant
from fleet.backends.cluster_state import ClusterState, ObservedJob, ObservedNode, Phase, Request
from fleet.models import Cluster
from fleet.services.clusters import cluster_save
from planner.clusters.sync import cluster_sync
from planner.models import Advice, Job


class Observed:
    def __init__(self, company, site, **nodes_by_type):
        """Each node has 8 GPUs, and is named for its type: `h100-0`."""
        cluster = Cluster(name=f"{site} Slurm", site=site, default_team=company.vision)
        self.cluster, self.jobs = cluster_save(cluster, by=None), {}
        self.reservations = []
        self.nodes = {
            f"{kind}-{index}": ObservedNode(f"{kind}-{index}", 8, kind, kind, f"part-{kind}")
            for kind, number in nodes_by_type.items()
            for index in range(number)
        }

    def run(self, key, nodes, *, limit=48, gpus=8, since=0, **fields):
        """`limit` and `since` are hours."""
        start, held = instant(timezone.now()) - round(since * HOUR), dict.fromkeys(nodes, gpus)
        job = self.jobs.get(key) or self._job(key, limit, start, fields)
        self.jobs[key] = replace(
            job, phase=Phase.RUNNING, gpus=gpus * len(held), gpus_by_node=held, start=start
        )

    def queue(self, key, parts, *, limit=8, kind="h100", request=(), **fields):
        allowed = frozenset(name for name in self.nodes if name.startswith(kind))
        tres = ("tres-per-node", f"gres/tmp:9,gres/gpu:{kind}:{parts[0]}")
        asked = Request(
            **{"nodes": allowed, "parts": parts, "reason": "Resources", "tres": tres, **dict(request)}
        )
        job = self._job(key, limit, instant(timezone.now()) - 6 * HOUR + len(self.jobs), fields)
        self.jobs[key] = replace(job, gpus=sum(parts), request=asked, selector=kind)

    def end(self, key, phase=Phase.COMPLETED):
        self.jobs[key] = replace(self.jobs[key], phase=phase, end=instant(timezone.now()))

    def sync(self):
        state = ClusterState(
            list(self.nodes.values()), list(self.jobs.values()), reservations=self.reservations
        )
        cluster_sync(self.cluster, lambda: state, timezone.now)

    def job(self, key):
        return Job.objects.get(scheduler_jobs__cluster=self.cluster, scheduler_jobs__key=key)

    def advice(self, key):
        return Advice.objects.get(job=self.job(key))

    def _job(self, key, limit, submitted, fields):
        fields = {"name": f"job {key}", "owner": "vision", "user": "ada", **fields}
        limit = limit and round(limit * HOUR)
        return ObservedJob(
            key, phase=Phase.PENDING, gpus=0, submitted=submitted, limit_seconds=limit, **fields
        )
