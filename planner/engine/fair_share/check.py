"""The checker's measures of fairness: what teams are entitled to, and which jobs have waited too long."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate

from planner.engine.plan import SlotPlacement
from planner.engine.rules import TOLERANCE, earliest_start, shape, why_not
from planner.engine.scenario import GUARANTEE_HOURS, Job, Pool, Scenario


@dataclass(frozen=True)
class TeamShare:
    """A team's guarantee in one plan: `fraction` of the own GPUs, and three sums in own GPU hours.

    `short` adds up slot by slot, so GPUs that come later do not make up for waiting.
    """

    fraction: float
    entitled: float
    given: float
    short: float


def team_shares(
    scenario: Scenario, placed: Mapping[str, SlotPlacement], finishes: Mapping[str, int]
) -> dict[str, TeamShare]:
    """The figures of each team with a share. `finishes` has the end of each job that completes."""
    fractions = _fractions(scenario)
    if not fractions:
        return {}
    slots, own = scenario.slots, _own_pools(scenario)
    # Difference arrays of GPUs, by team: own ones held, those of them held by started jobs, and those wanted.
    held, started, waiting = (defaultdict[str, list[int]](lambda: [0] * (slots + 1)) for _ in range(3))
    for job in scenario.jobs:
        placement, runs, least = placed.get(job.id), [], job.sizes[0]
        if placement and (pool := scenario.pool_by_id[placement.pool]).purchase == "own":
            runs, gpus = list(placement.runs), shape(scenario, job, pool, placement.gpus)[0]
            for start, end in runs:
                _add(held[job.team], start, end, gpus)
                if job.started:
                    _add(started[job.team], start, end, gpus)
        if job.team not in fractions:
            continue
        if job.deadline is not None or job.due is not None:
            # Its deadline says when it is needed, so it lacks own GPUs only while it rents.
            if placement and not runs and _usable(job, own):
                for start, end in placement.runs:
                    _add(waiting[job.team], start, end, least)
        else:
            for first, last in _ready_spans(scenario, job, own, finishes):
                _add(waiting[job.team], first, last, least)
                for start, end in runs:
                    _add(waiting[job.team], max(start, first), min(end, last), -least)

    window = range(scenario.now, min(slots, scenario.now + math.ceil(GUARANTEE_HOURS / scenario.slot_hours)))
    owned = {slot: sum(pool.gpus[slot] or 0 for pool, _ in own) for slot in window}
    taken = list(accumulate(sum(steps[slot] for steps in started.values()) for slot in range(slots)))
    hours, shares = scenario.slot_hours, {}
    for team, fraction in fractions.items():
        has, keeps, wants = (list(accumulate(steps[team])) for steps in (held, started, waiting))
        guaranteed = {t: math.floor(fraction * owned[t] + TOLERANCE) for t in window}
        due = {t: min(guaranteed[t], owned[t] - taken[t] + keeps[t], has[t] + wants[t]) for t in window}
        shares[team] = TeamShare(
            fraction=fraction,
            entitled=hours * sum(due.values()),
            given=hours * sum(has[t] for t in window),
            short=hours * sum(max(0, due[t] - has[t]) for t in window),
        )
    return shares


def overdue_starts(
    scenario: Scenario, placed: Mapping[str, SlotPlacement]
) -> tuple[dict[str, int], dict[str, int]]:
    """The start of each overdue job, longest wait first; `slots` if it does not start.

    The first mapping holds those that go before the shares, and the second the others.
    """
    first: dict[str, int] = {}
    others: dict[str, int] = {}
    if (patience := scenario.patience_hours) is None:
        return first, others
    own = _own_pools(scenario)
    served = {team.id for team in scenario.teams if team.share and (team.recent_use or 0) >= 2 * team.share}
    largest: dict[str, int] = {}
    for job in scenario.jobs:
        if job.started:
            largest[job.team] = max(largest.get(job.team, 0), job.sizes[0])
    for job in sorted(scenario.jobs, key=lambda job: (-(job.waited_hours or 0), -job.sizes[0])):
        is_overdue = job.waited_hours is not None and job.waited_hours >= patience
        if is_overdue and job.deadline is None and job.due is None and _usable(job, own):
            start = placed[job.id].runs[0][0] if job.id in placed else scenario.slots
            if job.team in served or job.sizes[0] <= largest.get(job.team, 0):
                others[job.id] = start
            else:
                first[job.id] = start
                served.add(job.team)
    return first, others


def _fractions(scenario: Scenario) -> dict[str, float]:
    """Each team's share, less its recent use above that, or plus its recent shortfall."""
    active = {job.team for job in scenario.jobs}
    kept, missed = {}, {}
    for team in scenario.teams:
        if team.share:
            excess = 0.0 if team.recent_use is None else team.recent_use - team.share
            kept[team.id] = max(0.0, team.share - max(0.0, excess))
            missed[team.id] = max(0.0, -excess) if team.id in active else 0.0
    spare = max(0.0, 1 - sum(share for team, share in kept.items() if team in active))
    made_up = min(1.0, spare / total) if (total := sum(missed.values())) else 0.0
    return {team: kept[team] + made_up * missed[team] for team in kept}


def _own_pools(scenario: Scenario) -> list[tuple[Pool, int]]:
    """The own pools, each with the most GPUs that it ever has."""
    return [(pool, max(gpus or 0 for gpus in pool.gpus)) for pool in scenario.pools if pool.purchase == "own"]


def _usable(job: Job, own: list[tuple[Pool, int]]) -> list[Pool]:
    """The own pools for which a job can be said to wait."""
    if job.started or job.throughput is not None:
        return []
    return [pool for pool, size in own if job.sizes[0] <= size and not why_not(job, pool)]


def _ready_spans(
    scenario: Scenario, job: Job, own: list[tuple[Pool, int]], finishes: Mapping[str, int]
) -> list[tuple[int, int]]:
    """When the job could hold own GPUs, and is not yet complete."""
    slots = scenario.slots
    first = min((earliest_start(scenario, job, pool) for pool in _usable(job, own)), default=slots)
    first = max(first, job.start_at or 0, *(finishes.get(other, slots) for other in job.after))
    last = finishes.get(job.id, slots)
    spans = ((0, slots),) if job.only_in is None else job.only_in
    return [(max(start, first), min(end, last)) for start, end in spans]


def _add(steps: list[int], start: int, end: int, gpus: int) -> None:
    """Add a span to a difference array."""
    if start < end:
        steps[start] += gpus
        steps[end] -= gpus
