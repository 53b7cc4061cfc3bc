"""Valid plans: built from the relaxation or from another plan, and improved by ruin and recreate."""

import numpy as np

from planner.engine.kernels import repacking
from planner.engine.kernels.booking import new_plan
from planner.engine.kernels.chance import new_dice
from planner.engine.kernels.placing import new_pad
from planner.engine.kernels.repacking import Guide, new_bench
from planner.engine.problem import Floats, Ints, Model


class Polisher:
    """One valid plan under search, and the best that it has been."""

    def __init__(self, model: Model, guide: Guide, weights: Floats, seed: int) -> None:
        self.model, self.problem, self.guide = model, model.problem, guide
        rows = model.waiting_rows()
        self.pad, self.bench = new_pad(self.problem, weights, rows.shape[1]), new_bench(rows.shape[1])
        self.dice = new_dice(seed)
        jobs = self.problem.jobs
        self.movable = np.flatnonzero(jobs["first_option"] < jobs["end_option"]).astype(np.int32)
        self.adopt(rows)

    def adopt(self, rows: Ints) -> None:
        self.plan = new_plan(self.problem, rows)
        self.best_rows, self.best_score = rows.copy(), self.plan.score.copy()

    def build(self, wishes: Ints) -> None:
        """Make a plan that grants what it can of `wishes`: urgent and large jobs first."""
        jobs = self.problem.jobs
        self.adopt(self.model.waiting_rows())
        giant = jobs["size"] >= 4 * np.mean(jobs["size"])
        order = np.lexsort((-jobs["size"], jobs["waiting_late"] == 0, ~giant)).astype(np.int32)
        repacking.fill(self.problem, self.plan, self.guide, self.pad, self.bench, order, wishes, 0.9)
        self.adopt(self.plan.rows)

    def run(self, moves: int, temperature: float) -> None:
        repacking.repack(
            self.problem,
            self.plan,
            self.guide,
            self.pad,
            self.bench,
            self.dice,
            self.movable,
            self.best_rows,
            self.best_score,
            moves,
            temperature,
            self.model.slot_value,
        )
