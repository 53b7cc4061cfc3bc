"""Plays a queue to its end as its scheduler would, for given run times. Times are seconds from now."""

import bisect
import heapq
import math
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fleet.backends.cluster_state import Cap
from planner.scheduling.cluster_queue.state import Held, JobTraits, Queue, QueuedJob

Owner = tuple[Cap, str]
# A reservation is made anew after this share of the time until it, or of the time simulated so far.
RENEWED_AFTER_SHARE = 0.02


class Stay(NamedTuple):
    """A job's time on its nodes."""

    start: float
    end: float
    held: Held


@dataclass(frozen=True)
class Outcome:
    running: list[Stay]
    waiting: list[Stay | None]  # None: it never starts.


class _Need(NamedTuple):
    """All that decides whether a job can start. Jobs that agree in it start in their order."""

    gpus: int
    parts: tuple[int, ...]
    node_set: int
    reservations: str  # the advance reservations that it may use
    limit: float
    capped: tuple[Owner, ...]
    is_stalled: bool


@dataclass
class _Reservation:
    """`spare` has, for each reserved node, the GPUs that the blocked job will leave."""

    start: float
    spare: dict[int, int]


def place(gpus: int, parts: Sequence[int], free: Mapping[int, int]) -> Held | None:
    """Each part on the fullest node that has room for it. Without parts, on as few nodes as possible."""
    if sum(free.values()) < gpus:
        return None
    room = sorted((count, node) for node, count in free.items() if count > 0)
    held = Counter[int]()
    sizes = sorted(parts)
    while gpus > 0:
        if not room:
            return None
        size = sizes.pop() if sizes else min(gpus, room[-1][0])
        if (index := bisect.bisect_left(room, (size, -1))) == len(room):
            return None
        count, node = room.pop(index)
        if count > size:
            bisect.insort(room, (count - size, node))
        held[node] += size
        gpus -= size
    return tuple(held.items())


def play(
    queue: Queue, ends: Sequence[float], run_times: Sequence[float], stalled: Collection[str] = ()
) -> Outcome:
    """`ends` are those of the running jobs. The `stalled` jobs do not start before another job has ended."""
    return _Scheduler(queue, ends, run_times, stalled).play()


def startable(queue: Queue) -> set[str]:
    """The keys of the waiting jobs for which GPUs are free now."""
    scheduler = _Scheduler(queue, [math.inf] * len(queue.running), [math.inf] * len(queue.waiting), ())
    scheduler.start_jobs()
    return {job.key for job, stay in zip(queue.waiting, scheduler.stays, strict=True) if stay}


def _owners(job: JobTraits) -> tuple[Owner, ...]:
    owners = (Cap.USER, job.user), (Cap.ACCOUNT, job.account)
    return (*owners, (Cap.ARRAY, job.array)) if job.array else owners


class _Scheduler:
    def __init__(
        self, queue: Queue, ends: Sequence[float], run_times: Sequence[float], stalled: Collection[str]
    ) -> None:
        self.queue, self.run_times, self.now = queue, run_times, 0.0
        self.used = [0] * len(queue.nodes)
        self.free = {index: node.gpus for index, node in enumerate(queue.nodes) if node.gpus}
        self.sizes = [node.gpus for node in queue.nodes]
        self._free_by_set: dict[tuple[int, ...], dict[int, int]] = {}
        fixed = (each for each in queue.reservations if not each.is_floating)
        self.reopenings = sorted({each.end - queue.now for each in fixed}, reverse=True)
        self._reservations: dict[_Need, tuple[float, _Reservation]] = {}
        self.owned = Counter[Owner]()
        self.by_end: list[tuple[float, int, float, Held, tuple[Owner, ...]]] = []
        self.by_limit: list[tuple[float, int, Held]] = []
        self.running = [Stay(0, end, job.held) for job, end in zip(queue.running, ends, strict=True)]
        for number, (job, stay) in enumerate(zip(queue.running, self.running, strict=True)):
            limit = job.start - queue.now + (job.traits.limit_seconds or math.inf)
            self._occupy(-1 - number, stay, limit, job.traits)
        self.caps = self._caps()
        self.stays: list[Stay | None] = [None] * len(queue.waiting)
        self.lines = defaultdict[_Need, deque[int]](deque)
        for rank, waiting in enumerate(queue.waiting):
            self.lines[self._need(waiting, waiting.key in stalled)].append(rank)
        whole = [{node: queue.nodes[node].gpus for node in nodes} for nodes in queue.node_sets]
        shapes = {need[:3] for need in self.lines}
        too_large = {shape for shape in shapes if not place(*shape[:2], whole[shape[2]])}
        for need in [need for need in self.lines if need[:3] in too_large]:
            del self.lines[need]

    def play(self) -> Outcome:
        self.start_jobs()
        while self.lines and (self.by_end or self.reopenings):
            next_end = self.by_end[0][0] if self.by_end else math.inf
            is_reopening = self.reopenings and self.reopenings[-1] <= next_end
            self.now = self.reopenings.pop() if is_reopening else next_end
            while self.by_end and self.by_end[0][0] <= self.now:
                self._release()
            self.start_jobs()
        return Outcome(self.running, self.stays)

    def start_jobs(self) -> None:
        """One pass over the queue."""
        idle = sum(self.free.values())
        if not idle:
            return
        heads = [(line[0], need) for need, line in self.lines.items()]
        heapq.heapify(heads)
        # For sets of nodes that do not overlap, the first blocked job. Its nodes are chosen only if needed.
        blocked: list[_Need] = []
        claimed, passed_sets = set[int](), set[int]()
        reservations: list[_Reservation] = []
        # By shape, a time limit that has found no room. No longer one will.
        too_long: dict[tuple[object, ...], float] = {}
        while heads and idle:
            rank, need = heapq.heappop(heads)
            if (need.capped or need.is_stalled) and self._is_held_back(need):
                continue
            held = None
            if need.gpus <= idle and need.limit <= too_long.get(shape := need[:4], math.inf):
                held = place(need.gpus, need.parts, self._free_for(need))
                if held is None:
                    too_long[shape] = need.limit if self.queue.reservations else 0
                elif blocked:
                    reservations += map(self._reserve, blocked[len(reservations) :])
                    if (held := self._backfill(need, reservations)) is None:
                        too_long[shape] = need.limit
            if held:
                idle -= need.gpus
                self._start(rank, need, held)
                if need in self.lines:
                    heapq.heappush(heads, (self.lines[need][0], need))
            elif self.queue.reserves_nodes and need.node_set not in passed_sets:
                passed_sets.add(need.node_set)
                if not claimed.issuperset(nodes := self.queue.node_sets[need.node_set]):
                    claimed |= nodes
                    blocked.append(need)

    def _caps(self) -> dict[Owner, int]:
        """In GPUs. Only an array's limit is reported. Another is taken to be what its owner holds now."""
        caps: dict[Owner, int] = {}
        for job in self.queue.waiting:
            for owner in _owners(job.traits):
                if owner[0] == Cap.ARRAY and job.request.max_running:
                    caps[owner] = job.request.max_running * job.traits.gpus
                elif owner[0] == job.request.capped_by and self.owned[owner]:
                    caps[owner] = self.owned[owner]
        return caps

    def _need(self, job: QueuedJob, is_stalled: bool) -> _Need:
        limit = job.traits.limit_seconds if self.queue.reserves_nodes else None
        capped = tuple(owner for owner in _owners(job.traits) if owner in self.caps)
        shape = job.traits.gpus, job.request.parts, job.node_set, job.request.reservations
        return _Need(*shape, limit or math.inf, capped, is_stalled)

    def _is_held_back(self, need: _Need) -> bool:
        for owner in need.capped:
            if self.owned[owner] + need.gpus > max(self.caps[owner], need.gpus):
                return True
        return need.is_stalled and not self.now

    def _free_for(self, need: _Need) -> Mapping[int, int]:
        """The GPUs on which it could start now."""
        closed = self._in_the_way(need, self.now) if self.queue.reservations else ()
        if (key := (need.node_set, *closed)) not in self._free_by_set:
            self._free_by_set[key] = self._less_reserved(self._idle_in(need.node_set), closed)
        return self._free_by_set[key]

    def _idle_in(self, node_set: int) -> dict[int, int]:
        return {node: self.free[node] for node in self.queue.node_sets[node_set] & self.free.keys()}

    def _in_the_way(self, need: _Need, start: float) -> tuple[int, ...]:
        """The indexes of the advance reservations that its time limit would reach into."""
        own, found = need.reservations.split(","), []
        for index, each in enumerate(self.queue.reservations):
            at = self.queue.now + (0 if each.is_floating else start)
            if at < each.end and each.start < at + need.limit and each.name not in own:
                found.append(index)
        return tuple(found)

    def _less_reserved(self, free: dict[int, int], closed: Sequence[int]) -> dict[int, int]:
        left = free.copy() if closed else free
        for index in closed:
            for node, gpus in self.queue.reservations[index].held:
                if node in left:
                    left[node] = max(0, min(left[node], free[node] - gpus))
        return left

    def _reserve(self, need: _Need) -> _Reservation:
        """When and where it can start if every running job takes all of its time limit.

        It is kept for a while, as Slurm's is between two of its backfill cycles.
        """
        made, kept = self._reservations.get(need, (-math.inf, None))
        if kept and self.now - made < RENEWED_AFTER_SHARE * min(kept.start - made, made):
            return kept
        nodes, free = self.queue.node_sets[need.node_set], self._idle_in(need.node_set)
        size, still_used = min(need.parts, default=1), self.used.copy()
        usable = sum(count - count % size for count in free.values())
        reservation = _Reservation(math.inf, {})
        reopenings = ((end, 0, ()) for end in reversed(self.reopenings))
        for limit, _, held in heapq.merge(self.by_limit, reopenings) if self.reopenings else self.by_limit:
            for node, gpus in held:
                if node in nodes:
                    still_used[node] -= gpus
                    before, after = free.get(node, 0), max(0, self.sizes[node] - still_used[node])
                    usable += after - after % size - before + before % size
                    free[node] = after
            if usable >= need.gpus:
                left = self._less_reserved(free, self._in_the_way(need, limit))
                if found := place(need.gpus, need.parts, left):
                    reservation = _Reservation(limit, {node: left[node] - gpus for node, gpus in found})
                    break
        self._reservations[need] = self.now, reservation
        return reservation

    def _backfill(self, need: _Need, reservations: Sequence[_Reservation]) -> Held | None:
        free = dict(self._free_for(need))
        in_window = self.now + self.queue.backfill_window
        crossed = [
            each for each in reservations if each.start <= in_window and each.start < self.now + need.limit
        ]
        for each in crossed:
            for node in each.spare.keys() & free.keys():
                free[node] = min(free[node], each.spare[node])
        held = place(need.gpus, need.parts, free)
        for each in crossed:
            for node, gpus in held or ():
                if node in each.spare:
                    each.spare[node] -= gpus
        return held

    def _start(self, rank: int, need: _Need, held: Held) -> None:
        stay = self.stays[rank] = Stay(self.now, self.now + self.run_times[rank], held)
        self._occupy(rank, stay, self.now + need.limit, self.queue.waiting[rank].traits)
        self._reservations.pop(need, None)
        self.lines[need].popleft()
        if not self.lines[need]:
            del self.lines[need]

    def _occupy(self, number: int, stay: Stay, limit: float, job: JobTraits) -> None:
        heapq.heappush(self.by_end, (stay.end, number, limit, stay.held, _owners(job)))
        bisect.insort(self.by_limit, (limit, number, stay.held))
        self._count(stay.held, _owners(job), 1)

    def _release(self) -> None:
        _, number, limit, held, owners = heapq.heappop(self.by_end)
        del self.by_limit[bisect.bisect_left(self.by_limit, (limit, number))]
        self._count(held, owners, -1)

    def _count(self, held: Held, owners: tuple[Owner, ...], sign: int) -> None:
        self._free_by_set.clear()
        for node, gpus in held:
            self.used[node] += sign * gpus
            if (left := self.sizes[node] - self.used[node]) > 0:
                self.free[node] = left
            else:
                self.free.pop(node, None)
            for owner in owners:
                self.owned[owner] += sign * gpus
