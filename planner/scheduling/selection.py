"""When there is more than one plan may hold: which jobs and pools it takes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from core.slots import FOREVER
from planner.scheduling.dependencies import predecessors_first, with_followers
from planner.scheduling.horizon import Horizon
from planner.scheduling.scenario_pools import Subpool
from planner.scheduling.snapshot import JobSnapshot, Snapshot


def without(snapshot: Snapshot, job_ids: frozenset[int]) -> Snapshot:
    if not job_ids:
        return snapshot
    return replace(snapshot, jobs={pk: job for pk, job in snapshot.jobs.items() if pk not in job_ids})


def jobs_set_aside(snapshot: Snapshot) -> frozenset[int]:
    found = [job.id for job in snapshot.jobs.values() if job.is_set_aside and job.is_waiting]
    return frozenset(with_followers(found, snapshot.jobs) if found else ())


def jobs_over_limit(snapshot: Snapshot, horizon: Horizon) -> frozenset[int]:
    """Half of the room is shared equally between the teams, and the rest goes to the most pressing jobs."""
    limit = snapshot.rules.max_jobs
    if limit is None or len(snapshot.jobs) <= limit:
        return frozenset()
    open_jobs = [job for job in snapshot.jobs.values() if job.is_open]
    waiting = {job.id: job for job in open_jobs if job.is_waiting and job.release < horizon.end}
    # However many jobs have started, some can follow them.
    room = max(limit - sum(not job.is_waiting for job in open_jobs), limit // 10, 1)
    if len(waiting) <= room:
        return frozenset()
    ranked = list(predecessors_first(sorted(waiting.values(), key=lambda job: _rank(job, horizon)), waiting))
    share = room // (2 * len({job.team_id for job in ranked}))
    places = _places_among_equals(job.team_id for job in ranked)
    in_turn = sorted(zip(ranked, places, strict=True), key=lambda pair: pair[1] >= share)
    return frozenset(with_followers((job.id for job, _ in in_turn[room:]), snapshot.jobs))


def subpools_over_limit(snapshot: Snapshot, subpools: Sequence[Subpool]) -> set[Subpool]:
    """Own pools and those in use stay. Of the others, the cheapest of each site and of each kind do."""
    limit = snapshot.rules.max_pools
    if limit is None or len(subpools) <= limit:
        return set()
    in_use = {run.pool_id for run in snapshot.runs if run.is_open}
    in_use |= {placement.pool_id for placement in snapshot.placements.values()}
    in_use |= {job.pinned_pool_id for job in snapshot.jobs.values() if job.pinned_pool_id}
    spare = [each for each in subpools if not (each.pool.is_own or each.pool.id in in_use)]
    spare.sort(key=_price)
    by_site = _places_among_equals(each.pool.site.id for each in spare)
    by_kind = _places_among_equals((each.pool.gpu_type, each.pool.purchase) for each in spare)
    places = {each: (min(pair), pair[1]) for each, *pair in zip(spare, by_site, by_kind, strict=True)}
    # However many own pools there are, something can be rented.
    room = max(limit - (len(subpools) - len(spare)), limit // 10, 1)
    return set(sorted(spare, key=places.__getitem__)[room:])


def _rank(job: JobSnapshot, horizon: Horizon) -> tuple[float, ...]:
    if job.throughput is not None:
        return 0, job.release, job.id
    deadline = job.deadline or FOREVER
    if job.urgent or job.pinned_start or (job.pinned_pool_id and not job.is_external):
        return 1, deadline, job.id
    if deadline <= horizon.end:
        return 2, job.priority, deadline, job.id
    return 3, deadline, -job.value, job.release, job.id


def _places_among_equals(keys: Iterable[object]) -> list[int]:
    """For each key, how often it has come before."""
    seen, places = Counter[object](), []
    for key in keys:
        places.append(seen[key])
        seen[key] += 1
    return places


def _price(subpool: Subpool) -> tuple[float, int]:
    prices = (float(offer.price_per_gpu_hour * (1 + offer.surcharge)) for offer in subpool.pool.offers)
    return min(prices, default=FOREVER) / subpool.pool.speed, subpool.pool.id
