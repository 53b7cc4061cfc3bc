"""A placement as one row of integers: its option (or WAITING), its number of runs, then their edges."""

import numpy as np

from planner.engine.jit import inline
from planner.engine.problem import Ints, Problem

OPTION, NUM_RUNS, EDGES = 0, 1, 2
WAITING = -1


def row_width(problem: Problem) -> int:
    return EDGES + 2 * (problem.max_pauses + 1)


def waiting_rows(problem: Problem) -> Ints:
    rows = np.zeros((len(problem.jobs), row_width(problem)), np.int32)
    rows[:, OPTION] = WAITING
    return rows


def runs_of(row: Ints) -> tuple[tuple[int, int], ...]:
    edges = row[EDGES : EDGES + 2 * row[NUM_RUNS]].tolist()
    return tuple(zip(edges[::2], edges[1::2], strict=True))


@inline
def run_of(row: Ints, run: int) -> tuple[int, int]:
    return row[EDGES + 2 * run], row[EDGES + 2 * run + 1]


@inline
def copy_row(source: Ints, target: Ints) -> None:
    for index in range(EDGES + 2 * source[NUM_RUNS]):
        target[index] = source[index]


@inline
def same_row(one: Ints, other: Ints) -> bool:
    same: bool = one[OPTION] == other[OPTION] and one[NUM_RUNS] == other[NUM_RUNS]
    for index in range(EDGES, EDGES + 2 * one[NUM_RUNS]):
        same = same and one[index] == other[index]
    return same


@inline
def set_waiting(row: Ints) -> None:
    row[OPTION], row[NUM_RUNS] = WAITING, 0


@inline
def holds(row: Ints, first: int, end: int) -> bool:
    """Whether a placement holds any slot from `first` up to `end`."""
    for run in range(row[NUM_RUNS]):
        start, stop = run_of(row, run)
        if start < end and first < stop:
            return True
    return False
