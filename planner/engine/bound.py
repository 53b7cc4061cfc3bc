"""A proven floor on the cost of every plan that is at least as punctual as a given one."""

import numpy as np

from planner.engine.kernels.booking import COST, new_plan
from planner.engine.problem import NUM_TIERS, Floats, Model
from planner.engine.relaxation import Relaxation


def least_lateness(model: Model) -> Floats:
    """The misses and late slots, by tier, that remain if each job has the fleet to itself."""
    jobs = model.problem.jobs.copy()
    # Only for these jobs can one level be traded for another, so nothing is claimed about them.
    torn = jobs["must_start"] & jobs["has_due"]
    jobs["must_start"][torn], jobs["waiting_late"][torn], jobs["deadline"][torn] = False, 0, 2**60
    problem = model.problem._replace(jobs=jobs)
    alone = Relaxation(model, problem, np.full((NUM_TIERS, 2), 4 * model.top_value), 0)
    alone.value()
    return new_plan(problem, alone.favourites()).score[:COST]


def binding_weights(weights: Floats, lateness: Floats, least: Floats) -> Floats:
    """`weights` without the levels at which a plan could be later than `lateness` and still rank better."""
    binding = weights.flatten()
    if len(avoidable := np.flatnonzero(lateness != least)):
        binding[avoidable[0] :] = 0
    return binding.reshape(weights.shape)
