"""Reduces missed deadlines in overload, by first planning the most important jobs alone."""

import numpy as np

from planner.engine.decomposition import extract
from planner.engine.kernels.rng import Rng
from planner.engine.kernels.rows import waiting_rows
from planner.engine.kernels.solution import ScoredPlan
from planner.engine.lns import round_relaxation, solve_relaxation
from planner.engine.local_search import LocalSearch, best_of, scored
from planner.engine.relaxation import Relaxation
from planner.engine.time_budget import Timebox


def repair_deadlines(
    root: Relaxation, start: ScoredPlan, tier: int, rng: Rng, timebox: Timebox
) -> ScoredPlan:
    """Search among the jobs of `tier` and above alone. If they gain, plan the others around them."""
    problem, jobs = root.problem, root.problem.jobs
    important = ((jobs["waiting_late"] > 0) & (jobs["tier"] <= tier)) | jobs["must_start"]
    rows = np.where(important[:, None], start.rows, waiting_rows(problem))
    part = extract(problem, rows, important)
    before = scored(part.problem, part.read(rows))
    search = timebox.part(0.6)
    relaxation = solve_relaxation(root, part, rng, search.part(0.15))
    improver = LocalSearch(relaxation, rng)
    dived = improver.ruin_and_recreate(round_relaxation(relaxation, rng, search.part(0.3)), search.part(0.3))
    after = improver.ruin_and_recreate(best_of(dived, before), search)
    levels = 2 * tier + 2
    if tuple(after.score[:levels]) >= tuple(before.score[:levels]):
        return start
    part.write(after.rows, rows)
    if not important.all():
        rest = extract(problem, rows, ~important)
        relaxation = solve_relaxation(root, rest, rng, timebox.part(0.2))
        kept = LocalSearch(relaxation, rng).build(rest.read(start.rows), timebox)
        rest.write(best_of(kept, round_relaxation(relaxation, rng, timebox)).rows, rows)
    return best_of(start, scored(problem, rows))
