"""The cheapest steps for a forecast, by a mixed-integer model.

Rent falls with capacity, ever more slowly. So each month's rent is a chain of linear pieces, which the
solver fills from the steepest on. The integers are the units of each option that are ordered by each month.
"""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from planner.capacity.demand import Floats
from planner.capacity.forecast import Forecast
from planner.capacity.options import Step, Steps

MOST_PIECES = 96
# Nodes and not seconds, so that a question always gets the same answer.
MOST_NODES = 300
RELATIVE_GAP = 1e-6
# Of two plans that cost the same, the one that binds less is chosen.
RELUCTANCE = 1e-5


def best_steps(forecast: Forecast, *, only: Collection[int] | None = None, nodes: int = MOST_NODES) -> Steps:
    """`only` names the options that are allowed, each of which must then be taken."""
    from ortools.linear_solver import pywraplp  # It is slow to import, and web processes never need it.

    solver = pywraplp.Solver.CreateSolver("SCIP")
    solver.SetSolverSpecificParametersAsString(
        f"limits/totalnodes = {nodes}\npresolving/maxrestarts = 0\nseparating/maxroundsroot = 5\n"
        "separating/maxrounds = 0\nbranching/pscost/priority = 100000"
    )
    held, objective = forecast.held[0].sum(axis=0), solver.Objective()
    rows = [solver.Constraint(-solver.infinity(), 0) for _ in held]
    retiring = [index for index, each in enumerate(forecast.options) if each.action == "retire"]
    least = np.maximum(0, held + sum(forecast.added_capacity(Step(0, index, 1)) for index in retiring))
    for month, row in enumerate(rows):
        row.SetUb(float(held[month] - least[month]))
        for length, slope in zip(*_pieces(forecast, month, float(least[month])), strict=True):
            piece = solver.NumVar(0, float(length), "")
            row.SetCoefficient(piece, 1)
            objective.SetCoefficient(piece, float(slope))
    objective.SetOffset(forecast.costs(()).total)  # The relative gap is then about one of the whole cost.
    due = {step.option for step in forecast.as_now}
    ordered = {
        index: _add_option(solver, rows, forecast, index, is_forced=index in (only or ()))
        for index in range(len(forecast.options))
        if only is None or index in only or index in due
    }
    settings = pywraplp.MPSolverParameters()
    settings.SetDoubleParam(settings.RELATIVE_MIP_GAP, RELATIVE_GAP)
    if (status := solver.Solve(settings)) not in (solver.OPTIMAL, solver.FEASIBLE):
        raise RuntimeError(f"The capacity model was not solved: status {status}.")
    steps = (
        Step(month, index, int(units))
        for index, totals in ordered.items()
        for month, units in enumerate(np.diff([0, *(round(each.solution_value()) for each in totals)]))
    )
    months, options = forecast.question.months, forecast.options
    in_time = (step for step in steps if step.month + options[step.option].delivery_months < months)
    return tuple(sorted(step for step in in_time if step.units))


def _pieces(forecast: Forecast, month: int, least: float) -> tuple[Floats, Floats]:
    """The lengths and slopes of the rent, from the least capacity to the peak."""
    curve = forecast.curves[month]
    levels = curve.total[curve.total > least]
    if not levels.size:
        return np.zeros(0), np.zeros(0)
    # The corners are where the load rests for long. The even points catch those of the price list.
    time = curve.weights[-len(levels) :].cumsum()
    corners = levels[np.searchsorted(time, np.linspace(0, time[-1], MOST_PIECES * 2 // 3))]
    points = np.unique(np.append(corners, np.linspace(least, levels[-1], MOST_PIECES // 3)).round(6))
    return np.diff(points), np.diff(forecast.rent(month, points)) / np.diff(points)


def _add_option(
    solver: Any, rows: list[Any], forecast: Forecast, index: int, *, is_forced: bool
) -> list[Any]:
    """Returns the variables for the units that have been ordered by each month."""
    option = forecast.options[index]
    months = len(forecast.curves) - option.delivery_months
    peak = max(float(each.total[-1]) for each in forecast.curves)
    enough = math.ceil(peak / abs(forecast.market.capacity_of(option.pool, option.unit_gpus))) + 1
    at_once = min(enough, option.max_units or enough)
    totals = [solver.IntVar(0, at_once * (month // option.life_months + 1), "") for month in range(months)]
    steps = [Step(month, index, 1) for month in range(months)]
    costs = np.array([forecast.added_cost(step).sum() for step in steps])
    costs += RELUCTANCE * np.abs(costs)
    capacities = np.array([forecast.added_capacity(step) for step in steps])
    # An order is this month's total less the last one's, so a total's coefficients are differences.
    costs, capacities = (-np.diff(each, axis=0, append=0) for each in (costs, capacities))
    for month, total in enumerate(totals):
        solver.Objective().SetCoefficient(total, float(costs[month]))
        for affected in np.flatnonzero(capacities[month]):
            rows[affected].SetCoefficient(total, -float(capacities[month, affected]))
        if month:
            solver.Add(total >= totals[month - 1])
        if month >= option.life_months:
            solver.Add(total - totals[month - option.life_months] <= at_once)
    if option.last_month is not None and option.last_month < months:
        totals[option.last_month].SetLb(1)
    if is_forced:
        totals[0].SetLb(1)
    return totals
