"""From a fractional plan to a whole one: fix the largest, most decided jobs, price again, repeat."""

from collections.abc import Callable

import numpy as np

from planner.engine.problem import Ints
from planner.engine.relaxation import Relaxation

STEPS = 100
ROUNDS = 2


def dive(root: Relaxation, seed: int, stopped: Callable[[], bool]) -> Ints:
    """A placement for each job. Those of jobs that were not fixed in time may not fit together."""
    relaxation = root.fork(seed)
    rows, size = root.model.waiting_rows(), root.problem.jobs["size"]
    portion = size.sum() / STEPS
    for _ in range(2 * STEPS):
        if stopped() or not len(left := relaxation.order):
            break
        ranked = left[np.argsort(-size[left] * relaxation.mix.share[left].max(axis=1), kind="stable")]
        relaxation.fix(ranked[: max(1, np.searchsorted(size[ranked].cumsum(), portion))], rows)
        relaxation.improve(ROUNDS)
    rows[relaxation.order] = relaxation.favourites()[relaxation.order]
    return rows
