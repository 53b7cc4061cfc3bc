"""Every valid plan of a tiny scenario, judged by the checker alone."""

from dataclasses import replace
from itertools import chain, combinations, product

import numpy as np

from planner.engine import Scenario, Score, SlotPlacement, check, copy_cost, shape
from planner.engine.rules import TOLERANCE, billed_gpus, rent_per_gpu

COST, OBJECTIVE = -2, -1


def all_scores(scenario: Scenario) -> np.ndarray:
    """One line for each valid plan: the figures of `tiers`, the cost, and the cost with steering."""
    limits = [np.inf if gpus is None else gpus for pool in scenario.pools for gpus in pool.gpus]
    limits = np.array(limits + [amount + TOLERANCE for _, _, amount, _ in _budgets(scenario)])
    scores, uses = np.zeros((1, 10)), np.zeros((1, len(limits)))
    for job in scenario.jobs:
        job_scores, job_uses = map(np.array, zip(*_choices(scenario, job), strict=True))
        fitting = [np.flatnonzero((uses + use <= limits).all(axis=1)) for use in job_uses]
        scores = np.concatenate([scores[fit] + score for fit, score in zip(fitting, job_scores, strict=True)])
        if job is not scenario.jobs[-1]:
            uses = np.concatenate([uses[fit] + use for fit, use in zip(fitting, job_uses, strict=True)])
    return scores


def all_valid(scenario: Scenario) -> list[Score]:
    """The score of each valid plan, for rules that tie jobs together. Far slower than `all_scores`."""
    singles = [[plan for plan, _ in _plans(scenario, replace(job, after=()))] for job in scenario.jobs]
    scores = (check(scenario, chain(*plans)) for plans in product(*singles))
    return [score for score in scores if not score.violations]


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
    spans = [] if scenario.rent_budget is None else [(0, scenario.slots, scenario.rent_budget, None)]
    for team, periods in [(None, scenario.period_budgets), *((t.id, t.budgets) for t in scenario.teams)]:
        firsts = [0, *(period.end for period in periods)]
        spans += [(first, p.end, p.amount, team) for first, p in zip(firsts, periods, strict=False)]
    return spans


def _choices(scenario, job):
    for plan, score in _plans(scenario, job):
        yield (
            [*np.ravel(score.tiers), score.cost, score.cost + score.steering_cost],
            _use(scenario, job, plan),
        )


def _plans(scenario, job):
    alone = replace(scenario, jobs=(job,))
    edges = [
        edges
        for num_runs in range(1, min(job.max_pauses + 1, scenario.slots) + 1)
        for edges in combinations(range(scenario.slots + 1), 2 * num_runs)
    ]
    placements = [
        SlotPlacement(job.id, pool.id, tuple(zip(each[::2], each[1::2], strict=True)), size)
        for pool in scenario.pools
        for size in job.gpu_choices or [None]
        for each in edges
    ]
    for plan in [[], *([placement] for placement in placements)]:
        score = check(alone, plan)
        if not score.violations:
            yield plan, score


def _use(scenario, job, plan):
    held, spent = np.zeros((len(scenario.pools), scenario.slots)), np.zeros(scenario.slots)
    for placement in plan:
        pool = scenario.pool_by_id[placement.pool]
        gpus = shape(scenario, job, pool, placement.gpus)[0]
        spent[placement.runs[0][0]] = copy_cost(scenario, job, pool)
        for slot in (slot for start, end in placement.runs for slot in range(start, end)):
            held[scenario.pools.index(pool), slot] = gpus
            spent[slot] += billed_gpus(pool, gpus) * rent_per_gpu(scenario, pool, slot, slot + 1)
    charged = (
        spent[first:end].sum() * (team in (None, job.team)) for first, end, _, team in _budgets(scenario)
    )
    return [*held.ravel(), *charged]
