"""An explainer keeps capacity and reasons from job to job, and none of that may change what it says."""

import random
from dataclasses import replace

import pytest

from planner.scheduling.explain import Explainer
from planner.scheduling.scenario_builder import build_problem
from tests.planner.scheduling.test_construction import busy_company, known, planned, random_job


@pytest.mark.parametrize("seed", range(6))
def test_a_jobs_explanation_does_not_depend_on_those_before_it(seed):
    dice = random.Random(seed)
    snapshot = busy_company(dice)
    kinds = [replace(random_job(0, snapshot, dice), work=900.0, own_only=True) for _ in range(4)]
    snapshot = planned(snapshot, *(replace(dice.choice(kinds), id=pk) for pk in range(20, 50)))
    problem, considered = build_problem(snapshot), frozenset(known(snapshot))
    shared = Explainer(problem, considered)
    for job in snapshot.jobs.values():
        alone = Explainer(problem, considered).explain(job, with_help=False)
        assert shared.explain(job, with_help=False) == alone
    unplaced = [job for job in snapshot.jobs.values() if job.is_waiting and job.id not in snapshot.placements]
    assert len(unplaced) > len(kinds)
