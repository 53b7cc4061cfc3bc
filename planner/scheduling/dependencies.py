"""Jobs that start only after others have completed."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from planner.scheduling.snapshot import JobSnapshot
from planner.states import JobState

Key = TypeVar("Key")
ENDINGS: dict[str, str] = {
    JobState.FAILED: "has failed",
    JobState.MISSED: "was not served",
    JobState.UNKNOWN: "is not known to have completed",
    JobState.HELD: "is held in its scheduler",
}


def awaited(job: JobSnapshot, jobs: Mapping[int, JobSnapshot]) -> list[int]:
    """The jobs that it comes after, and that have not completed."""
    return [
        each
        for each in job.after
        if (jobs[each].state != JobState.COMPLETED if each in jobs else each in job.awaits)
    ]


def name_for(name: str, *, is_ours: bool) -> str:
    return name if is_ours else "another team's job"


def fate(name: str, state: str, *, is_ours: bool) -> str:
    return f"{name_for(name, is_ours=is_ours)} {ENDINGS.get(state, 'was cancelled')}"


def holder(job: JobSnapshot, jobs: Mapping[int, JobSnapshot]) -> str:
    """Says which job that it depends on is over without having completed. Empty if none is."""
    ahead, seen, team_id = [job], {job.id}, job.team_id
    while ahead:
        if (job := ahead.pop()).held_by:
            return job.held_by if job.team_id == team_id else "another team's job is held"
        for earlier in (jobs[each] for each in awaited(job, jobs) if each in jobs and each not in seen):
            if not earlier.is_open:
                return fate(earlier.name, earlier.state, is_ours=earlier.team_id == team_id)
            seen.add(earlier.id)
            ahead.append(earlier)
    return ""


def reachable(starts: Iterable[Key], neighbours: Callable[[Key], Iterable[Key]]) -> set[Key]:
    found = set(starts)
    ahead = list(found)
    while ahead:
        new = set(neighbours(ahead.pop())) - found
        found |= new
        ahead += new
    return found


def followers_by_job(jobs: Mapping[int, JobSnapshot]) -> defaultdict[int, list[int]]:
    """The waiting jobs that come directly after each job."""
    followers = defaultdict(list)
    for job in jobs.values():
        if job.after and job.is_waiting:
            for each in awaited(job, jobs):
                followers[each].append(job.id)
    return followers


def with_followers(job_ids: Iterable[int], jobs: Mapping[int, JobSnapshot]) -> set[int]:
    """Those jobs, and all the waiting jobs that depend on them."""
    return reachable(job_ids, followers_by_job(jobs).__getitem__)


def chained(rows: list[dict[str, Any]], jobs: Mapping[int, JobSnapshot]) -> list[dict[str, Any]]:
    """A scenario's jobs with `after`, and without those that wait for a job which it does not have."""
    waits = {job.id: each for job in jobs.values() if job.is_waiting and (each := awaited(job, jobs))}
    if not waits:
        return rows
    present = {int(row["id"]) for row in rows}
    out = with_followers((job_id for job_id, each in waits.items() if not present.issuperset(each)), jobs)
    return [
        row | {"after": list(map(str, waits[job_id]))} if job_id in waits else row
        for row in rows
        if (job_id := int(row["id"])) not in out
    ]


def in_chains(jobs: Collection[JobSnapshot]) -> set[int]:
    """With the jobs under a limit on what runs at once, which a plan chains too."""
    return {each for job in jobs if job.after or job.is_capped for each in (job.id, *job.after)}


def predecessors_first(
    ranked: list[JobSnapshot], waiting: Mapping[int, JobSnapshot]
) -> Iterator[JobSnapshot]:
    """A job is as pressing as the most pressing one that waits for it."""
    opened, done, stack = set[int](), set[int](), ranked[::-1]
    while stack:
        job = stack[-1]
        if job.id not in opened:
            opened.add(job.id)
            stack += (waiting[each] for each in awaited(job, waiting) if each in waiting)
        elif stack.pop().id not in done:
            done.add(job.id)
            yield job
