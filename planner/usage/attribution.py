"""Attributes a reading to a run. If that is in doubt, it goes to the rental or the pool."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from django.db.models import Q

from core.slots import FOREVER, Instant, instant, to_datetime
from fleet.backends.cluster_state import host_of
from fleet.metrics.readings import TICK, Labels
from fleet.models import Node
from planner.clusters.models import PART
from planner.models import Launch, Rental, SchedulerJob
from planner.runs.estimates import runs_between

# Kubernetes names a Job's pod after it, with its index if it has one, and five random characters.
POD_ENDINGS = (re.compile(r"-[a-z0-9]{5}$"), re.compile(r"-\d+-[a-z0-9]{5}$"))


class Owner(NamedTuple):
    """At most one is set."""

    run_id: int | None = None
    rental_id: int | None = None
    pool_id: int | None = None


class Attribution(NamedTuple):
    owner: Owner
    basis: str
    part: float = 1  # Of the tick.
    gpus: float | None = None  # What the run's slice counts as, if it has one.


@dataclass(frozen=True, eq=False)
class _Holder:
    """A run, or a rental."""

    id: int
    start: Instant
    end: Instant
    pool_id: int = 0
    site_id: int = 0
    share: float = 1
    slice: str = ""

    def part_of(self, tick: int) -> float:
        return max(0, min(self.end, (tick + 1) * TICK) - max(self.start, tick * TICK)) / TICK


class _Host(NamedTuple):
    id: int
    gpus: int
    pool_id: int
    site_id: int


class Attributor:
    """Attributes readings from `start` to `end`, all from one site if that is given."""

    def __init__(self, start: Instant, end: Instant, site_id: int | None = None) -> None:
        self.site_id = site_id
        self.by_key = defaultdict[str, set[_Holder]](set)
        self.by_launch: dict[str, _Holder] = {}
        self.on_node = defaultdict[int, dict[_Holder, int]](dict)
        self.on_rental = defaultdict[int, set[_Holder]](set)
        self.hosts = defaultdict[str, set[_Host]](set)
        self.rentals = defaultdict[str, set[_Holder]](set)
        self._load_hosts(start)
        self._load_rentals(start, end, self._load_runs(start, end))
        self.candidates: dict[Labels, tuple[_Host | None, set[_Holder], set[_Holder]]] = {}

    def attribute(self, users: Sequence[Labels], tick: int) -> Attribution:
        """Whose use it is. `users` are the labels that one GPU had during the tick."""
        named = [labels for labels in users if labels.pod or labels.hpc_job] or users
        attributions = [self._attribute(labels, tick) for labels in named]
        if all(attribution.owner == attributions[0].owner for attribution in attributions):
            return attributions[0]
        return self._outside_runs(named[0], tick)

    def _attribute(self, labels: Labels, tick: int) -> Attribution:
        host, named, rentals = self._candidates(labels)
        holders = self.on_node[host.id] if host else {}
        rented = (run for rental in rentals if rental.part_of(tick) for run in self.on_rental[rental.id])
        by_basis = {"pod" if labels.pod else "Slurm job": named, "machine": rented, "node": holders}
        for basis, candidates in by_basis.items():
            if not (runs := [run for run in candidates if run.part_of(tick)]):
                continue
            # Which of a node's GPUs a run has is known only if it has them all.
            is_in_doubt = len(runs) > 1 or (basis == "node" and host and holders[runs[0]] < host.gpus)
            # On a time-sliced GPU, DCGM reports the use of all its tenants together.
            run = runs[0]
            if is_in_doubt or (run.slice and (run.slice != labels.profile or basis == "node")):
                break
            slice_gpus = run.share if run.slice else None
            return Attribution(Owner(run_id=run.id), basis, run.part_of(tick), slice_gpus)
        return self._outside_runs(labels, tick)

    def _outside_runs(self, labels: Labels, tick: int) -> Attribution:
        host, _, rentals = self._candidates(labels)
        if len(held := [rental for rental in rentals if rental.part_of(tick)]) == 1:
            return Attribution(Owner(rental_id=held[0].id), "machine", held[0].part_of(tick))
        return Attribution(Owner(pool_id=host.pool_id), "node") if host else Attribution(Owner(), "")

    def _candidates(self, labels: Labels) -> tuple[_Host | None, set[_Holder], set[_Holder]]:
        """Its node, the runs that its job's name points to, and the rentals of its machine's name."""
        if labels not in self.candidates:
            names = [name.lower() for name in (labels.machine, labels.host) if name]
            names += [name.partition(".")[0] for name in names]
            hosts = next(filter(None, map(self.hosts.get, names)), set())
            host = next(iter(hosts)) if len(hosts) == 1 else None
            rentals = next(filter(None, map(self.rentals.get, names)), set())
            self.candidates[labels] = host, set(self._named(labels, hosts)), rentals
        return self.candidates[labels]

    def _named(self, labels: Labels, hosts: set[_Host]) -> Iterable[_Holder]:
        jobs = [ending.sub("", labels.pod) for ending in POD_ENDINGS if ending.search(labels.pod)]
        if launched := [self.by_launch[name] for name in jobs if name in self.by_launch]:
            return launched
        keys = [f"{labels.namespace}/{name}" for name in (*jobs, f"pod/{labels.pod}") if labels.pod]
        # Several nodes of one site are a host with several types of GPU.
        pools = {host.pool_id for host in hosts} if len({host.site_id for host in hosts}) == 1 else set()
        # Every Slurm cluster counts from 1, so an id alone says nothing.
        keys += [labels.hpc_job] if labels.hpc_job and (pools or self.site_id) else []
        runs = (run for key in keys for run in self.by_key.get(key, ()))
        if pools:
            return (run for run in runs if run.pool_id in pools)
        return (run for run in runs if self.site_id in (None, run.site_id))

    def _load_hosts(self, start: Instant) -> None:
        nodes = Node.objects.exclude(rack__retired_at__lt=to_datetime(start))
        nodes = nodes.filter(rack__pool__site=self.site_id) if self.site_id else nodes
        columns = ("pk", "name", "num_gpus", "rack__pool", "rack__pool__site")
        for pk, node_name, *place in nodes.values_list(*columns):
            name = host_of(node_name)
            for known_as in (name, name.partition(".")[0]) if name[:1].isalpha() else (name,):
                self.hosts[known_as.lower()].add(_Host(pk, *place))

    def _load_runs(self, start: Instant, end: Instant) -> dict[int, _Holder]:
        runs = runs_between(to_datetime(start), to_datetime(end)).order_by()
        holders: dict[int, _Holder] = {}
        by_job = defaultdict[int, set[_Holder]](set)
        columns = ("starts_at", "ends_at", "pool", "pool__site", "gpu_share", "slice", "nodes")
        rows = runs.values_list("pk", "job", "job__scheduler_id", *columns)
        for pk, job, key, since, until, pool, site, share, kind, nodes in rows:
            holder = holders[pk] = _Holder(pk, instant(since), instant(until), pool, site, share, kind)
            by_job[job].add(holder)
            self.by_key[key].add(holder)
            for node_id, gpus in nodes:
                self.on_node[node_id][holder] = gpus
        seen = SchedulerJob.objects.filter(job__in=runs.values("job"))
        for job, key, raw_id in seen.values_list("job", "key", "raw_id"):
            # The metrics of an array's task 17_3 carry its raw id, such as 21.
            for known_as in filter(None, {key.partition(PART)[0], raw_id}):
                self.by_key[known_as] |= by_job[job]
        for pk, key, workers in Launch.objects.filter(run__in=runs).values_list("run", "key", "workers"):
            if pk in holders:
                self.by_launch[key] = holders[pk]
                for worker in workers:
                    self.by_key[worker["id"]].add(holders[pk])
        return holders

    def _load_rentals(self, start: Instant, end: Instant, runs: dict[int, _Holder]) -> None:
        is_held = Q(released_at=None) | Q(released_at__gt=to_datetime(start))
        rentals = Rental.objects.filter(is_held, started_at__lt=to_datetime(end))
        for pk, name, since, until in rentals.values_list("pk", "resource_id", "started_at", "released_at"):
            holder = _Holder(pk, instant(since), instant(until) if until else FOREVER)
            for known_as in (name, name.rpartition("/")[2]):  # An invoice may give a path ending in it.
                self.rentals[known_as.lower()].add(holder)
        for rental_id, run_id in rentals.values_list("pk", "runs"):
            if run_id in runs:
                self.on_rental[rental_id].add(runs[run_id])
