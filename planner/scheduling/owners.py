"""Fairness inside a team: of the owners whose jobs wait, the one with the fewest GPUs goes first."""

from collections import defaultdict
from typing import NamedTuple

from core.slots import FOREVER, HOUR, Instant
from planner.scheduling.dependencies import awaited
from planner.scheduling.snapshot import JobSnapshot, Snapshot

# A plan that is out of turn by no more than this stays as it is.
TOLERANCE_SECONDS = HOUR


class Place(NamedTuple):
    """A job's place in its team's queue."""

    # The own GPUs that its owner holds and those of their earlier jobs, less the team's least such sum.
    gpus_before: float
    ahead: tuple[JobSnapshot, ...]  # The first job of each colleague whose turn comes sooner.


def queue_places(snapshot: Snapshot) -> dict[int, Place]:
    """By job, in the teams where several owners have jobs without a deadline that are ready to start."""
    jobs = snapshot.jobs
    queues = defaultdict[int, defaultdict[int, list[JobSnapshot]]](lambda: defaultdict(list))
    for job in jobs.values():
        takes_turns = job.owner_id and job.is_waiting and job.deadline is None and not job.urgent
        if takes_turns and job.num_gpus and job.release <= snapshot.now and not awaited(job, jobs):
            queues[job.team_id][job.owner_id].append(job)
    shared = {team_id: by_owner for team_id, by_owner in queues.items() if len(by_owner) > 1}
    held = defaultdict[tuple[int, int], float](float)
    for run in snapshot.runs if shared else ():
        if run.is_open and not run.tariff and (owned := jobs.get(run.job_id)) and owned.throughput is None:
            held[owned.team_id, owned.owner_id] += run.gpus_held
    places = {}
    for team_id, by_owner in shared.items():
        firsts = [(held[team_id, owner_id], queue[0]) for owner_id, queue in by_owner.items()]
        least = min(gpus for gpus, _ in firsts)
        for owner_id, queue in by_owner.items():
            before = held[team_id, owner_id]
            for job in queue:
                ahead = (first for gpus, first in firsts if gpus < before and first.owner_id != owner_id)
                places[job.id] = Place(before - least, tuple(ahead))
                before += job.sizes[0] * (job.gpu_share or 1)
    return places


def out_of_turn(snapshot: Snapshot) -> set[int]:
    """Both jobs of each pair that the plan starts in the wrong order. Moving those has no price."""
    places, found = snapshot.once(queue_places), set()
    by_team = defaultdict(list)
    for job_id in sorted(places, key=lambda pk: places[pk].gpus_before):
        placement = snapshot.placement_of(job := snapshot.jobs[job_id])
        by_team[job.team_id].append((job, placement.start if placement else FOREVER))
    for queue in by_team.values():
        found |= _overtaking(queue) | _overtaking([(job, -start) for job, start in reversed(queue)])
    return found


def _overtaking(queue: list[tuple[JobSnapshot, Instant]]) -> set[int]:
    """The jobs that start well before a colleague's job that is earlier in the queue."""
    latest, found = dict[int, Instant](), set()
    for job, start in queue:
        if any(start + TOLERANCE_SECONDS < at for owner_id, at in latest.items() if owner_id != job.owner_id):
            found.add(job.id)
        latest[job.owner_id] = max(start, latest.get(job.owner_id, start))
    return found


def in_owners_turns(ordered: list[JobSnapshot], snapshot: Snapshot) -> list[JobSnapshot]:
    """Each team keeps its places in the order, and fills them by its owners' turns."""
    places, by_team = snapshot.once(queue_places), defaultdict(list)
    if not places:
        return ordered
    for job in sorted(
        (job for job in ordered if job.id in places), key=lambda job: places[job.id].gpus_before
    ):
        by_team[job.team_id].append(job)
    turns = {team_id: iter(queue) for team_id, queue in by_team.items()}
    return [next(turns[job.team_id]) if job.id in places else job for job in ordered]
