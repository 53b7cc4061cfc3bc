"""Every valid plan of a tiny scenario, judged by the checker alone."""

from dataclasses import replace
from itertools import combinations

import numpy as np

from planner.engine import Placement, Scenario, check, copy_cost, shape
from planner.engine.rules import TOLERANCE, billed_gpus, rent_per_gpu

COST, OBJECTIVE = -2, -1


def all_scores(scenario: Scenario) -> np.ndarray:
    """One line for each valid plan: the figures of `tiers`, the cost, and the cost with steering."""
    limits = [np.inf if gpus is None else gpus for pool in scenario.pools for gpus in pool.gpus]
    limits = np.array(limits + [amount + TOLERANCE for _, _, amount in _budgets(scenario)])
    scores, uses = np.zeros((1, 10)), np.zeros((1, len(limits)))
    for job in scenario.jobs:
        job_scores, job_uses = map(np.array, zip(*_choices(scenario, job), strict=True))
        fitting = [np.flatnonzero((uses + use <= limits).all(axis=1)) for use in job_uses]
        scores = np.concatenate([scores[fit] + score for fit, score in zip(fitting, job_scores, strict=True)])
        if job is not scenario.jobs[-1]:
            uses = np.concatenate([uses[fit] + use for fit, use in zip(fitting, job_uses, strict=True)])
    return scores


def optimum(scores: np.ndarray) -> tuple[float, ...]:
    """The best plan's rank."""
    ranks = np.delete(scores, COST, axis=1)
    return tuple(ranks[np.lexsort(ranks.T[::-1])[0]])


def least_cost(scores: np.ndarray, tiers) -> float:
    """The cost of the cheapest plan that is at least as punctual as `tiers`."""
    difference = scores[:, :COST] - np.ravel(tiers)
    first = difference[np.arange(len(scores)), (difference != 0).argmax(axis=1)]
    return scores[first <= 0, COST].min()


def _budgets(scenario):
    ends = [period.end for period in scenario.period_budgets]
    spans = [(first, p.end, p.amount) for first, p in zip([0, *ends], scenario.period_budgets, strict=False)]
    return spans + ([] if scenario.rent_budget is None else [(0, scenario.slots, scenario.rent_budget)])


def _choices(scenario, job):
    alone = replace(scenario, jobs=(job,))
    edges = [
        edges
        for num_runs in range(1, min(job.max_pauses + 1, scenario.slots) + 1)
        for edges in combinations(range(scenario.slots + 1), 2 * num_runs)
    ]
    placements = [
        Placement(job.id, pool.id, tuple(zip(each[::2], each[1::2], strict=True)))
        for pool in scenario.pools
        for each in edges
    ]
    for plan in [[], *([placement] for placement in placements)]:
        score = check(alone, plan)
        if not score.violations:
            figures = [*np.ravel(score.tiers), score.cost, score.cost + score.steering_cost]
            yield figures, _use(scenario, job, plan)


def _use(scenario, job, plan):
    held, spent = np.zeros((len(scenario.pools), scenario.slots)), np.zeros(scenario.slots)
    for placement in plan:
        pool = scenario.pool_by_id[placement.pool]
        gpus = shape(scenario, job, pool)[0]
        spent[placement.runs[0][0]] = copy_cost(scenario, job, pool)
        for slot in (slot for start, end in placement.runs for slot in range(start, end)):
            held[scenario.pools.index(pool), slot] = gpus
            spent[slot] += billed_gpus(pool, gpus) * rent_per_gpu(scenario, pool, slot, slot + 1)
    return [*held.ravel(), *(spent[first:end].sum() for first, end, _ in _budgets(scenario))]
