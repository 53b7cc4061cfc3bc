"""Keeping plans stable is no reason to pay for GPUs while free ones would serve the job as well."""

from dataclasses import replace

import numpy as np

from fleet.snapshot import PoolSnapshot
from planner.engine import Pool, SlotPlacement
from planner.engine.rules import choices_for
from planner.scheduling.free_capacity import Candidate, FreeCapacity, last_slot
from planner.scheduling.scenario_builder import PlanningProblem
from planner.scheduling.scenario_pools import UNLIMITED
from planner.scheduling.snapshot import Placements

# Not 0, so that a job which stays rented after all keeps its place among equal ones.
TOKEN_PRICE = 0.001


def is_free(pool: PoolSnapshot) -> bool:
    return pool.is_own or any(offer.is_prepaid for offer in pool.offers)


def with_needless_rent_released(problem: PlanningProblem) -> PlanningProblem:
    """Waive the price of moving for the rented jobs that fit on idle free GPUs. The search still decides."""
    snapshot = problem.snapshot
    rents = {
        str(each.job_id): each.cost
        for each in snapshot.placements.values()
        if each.cost and not each.started
        if (pool := snapshot.fleet.pools.get(each.pool_id)) and not is_free(pool)
    }
    if not rents:
        return problem
    front = problem.foreground
    scenario, plan = front.scenario, front.current_plan
    capacity = FreeCapacity(scenario, plan)
    free = [pool for pool in scenario.pools if is_free(front.subpools[pool.id].pool)]
    free = [pool for pool in free if capacity.free[pool.id].max() > 0]
    changes = {}
    for placed in sorted((each for each in plan if each.job in rents), key=lambda each: -rents[each.job]):
        promised = scenario.job_by_id[placed.job].promised
        if promised and (place := _free_place(capacity, placed, free)):
            capacity.take(place)
            changes[placed.job] = {"promised": vars(promised) | {"move_cost": TOKEN_PRICE}}
    return problem.with_rows("jobs", changes) if changes else problem


def ends_needless_rent(problem: PlanningProblem, placements: Placements) -> bool:
    """Whether they put a job that was released on free GPUs."""
    released = (
        placements.get(int(row["id"]))
        for row in problem.content["jobs"]
        if row.get("promised", {}).get("move_cost") == TOKEN_PRICE
    )
    return any(each and is_free(problem.snapshot.fleet.pools[each.pool_id]) for each in released)


def _free_place(capacity: FreeCapacity, placed: SlotPlacement, pools: list[Pool]) -> SlotPlacement | None:
    """One that costs less, and where it ends by its deadline or no later than it does now."""
    scenario = capacity.scenario
    job = replace(scenario.job_by_id[placed.job], promised=None)
    rented = Candidate(scenario, job, scenario.pool_by_id[placed.pool], placed.gpus)
    start = placed.runs[0][0]
    end = max(placed.runs[-1][1], start + rented.length)
    finish_by = end if last_slot(job) == UNLIMITED else max(end, last_slot(job))
    for pool, size in choices_for(job, pools):
        candidate = Candidate(scenario, job, pool, size)
        if np.count_nonzero(capacity.free[pool.id][:finish_by] >= candidate.gpus) == 0:
            continue
        if len(starts := capacity.starts(candidate, finish_by)):
            costs = candidate.objectives(starts)[1]
            if costs.min() < rented.objectives(np.array([start]))[1][0]:
                return candidate.at(int(starts[costs.argmin()]))
    return None
