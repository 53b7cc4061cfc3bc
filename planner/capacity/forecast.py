"""Demand, prices and the cost of a plan, month by month."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from core.imports.errors import Unreadable
from core.imports.formats import plain
from core.text import sample
from planner.capacity.demand import Demand, Floats
from planner.capacity.market import LoadCurve, Market, loads_of
from planner.capacity.options import MONTH_HOURS, Option, Step, Steps
from planner.capacity.question import Question

LOOK_AHEAD_MONTHS = 12


@dataclass(frozen=True)
class Costs:
    """By month. `payments` is when the money leaves, and `capacity` counts own and committed GPUs."""

    own: Floats
    committed: Floats
    rent: Floats
    payments: Floats
    upfront: Floats
    own_capacity: Floats
    capacity: Floats
    served: Floats

    @property
    def monthly(self) -> Floats:
        return self.own + self.committed + self.rent

    @property
    def total(self) -> float:
        return float(self.monthly.sum())


@dataclass(frozen=True)
class Forecast:
    """`curves` go a year past the question's months, so that the rest of a late contract counts too."""

    question: Question
    market: Market
    options: Sequence[Option]
    curves: Sequence[LoadCurve]
    rent_trend: float
    demand_factor: float = 1
    rent_factor: float = 1

    def with_demand(self, factor: float) -> Self:
        curves = [each.scaled(factor) for each in self.curves]
        return replace(self, curves=curves, demand_factor=self.demand_factor * factor)

    def with_rent(self, factor: float) -> Self:
        return replace(self, rent_factor=self.rent_factor * factor)

    def with_trend(self, percent: float) -> Self:
        return replace(self, rent_trend=percent)

    @property
    def as_now(self) -> Steps:
        """No step but the retirements that must be made, each as late as it can be."""
        due = ((each.last_month, index) for index, each in enumerate(self.options))
        months = self.question.months
        return tuple(sorted(Step(at, index, 1) for at, index in due if at is not None and at < months))

    def rent_level(self, month: int) -> float:
        return self.rent_factor * grown(self.rent_trend, month)

    def price_level(self, step: Step) -> float:
        """A commitment that is signed later follows the trend of the rents."""
        return grown(self.rent_trend, step.month) if self.options[step.option].action == "commit" else 1

    def rent(self, month: int, capacities: Floats) -> Floats:
        return self.market.hourly_rent(self.curves[month], capacities) * MONTH_HOURS * self.rent_level(month)

    def added_capacity(self, step: Step) -> Floats:
        option = self.options[step.option]
        capacity = self.market.capacity_of(option.pool, step.units * option.unit_gpus)
        return capacity * option.active(step.month, len(self.curves))

    def added_cost(self, step: Step) -> Floats:
        costs = self.options[step.option].costs(step.month, len(self.curves), self.question.interest / 100)
        return costs * step.units * self.price_level(step)

    @cached_property
    def held(self) -> Floats:
        """What the company has already: capacity and cost, each for own and committed GPUs, by month."""
        held = np.zeros((2, 2, len(self.curves)))
        for each in self.market.holdings:
            amounts = [
                self.market.capacity_of(each.pool, each.gpus),
                each.gpus * each.hourly_price * MONTH_HOURS,
            ]
            held[:, 0 if each.pool.is_own else 1] += np.outer(amounts, each.shares(len(self.curves)))
        return held

    def costs(self, steps: Steps) -> Costs:
        months = self.question.months
        capacity, cost = self.held.copy()[:, :, :months]
        payments, upfront = cost.sum(axis=0), np.zeros(months)
        for step in steps:
            option, scale = self.options[step.option], step.units * self.price_level(step)
            row = 1 if option.action == "commit" else 0
            capacity[row] += self.added_capacity(step)[:months]
            cost[row] += self.added_cost(step)[:months]
            payments += option.payments(step.month, months) * scale
            upfront[step.month] += option.upfront_price * option.unit_gpus * scale
        total = np.maximum(0, capacity.sum(axis=0).round(6))
        rent = np.concatenate([self.rent(month, total[month : month + 1]) for month in range(months)])
        served = np.array([curve.served(each) for curve, each in zip(self.curves, total, strict=False)])
        return Costs(cost[0], cost[1], rent, payments + rent, upfront, capacity[0], total, served)


def grown(percent_a_year: float, month: int) -> float:
    return float((1 + percent_a_year / 100) ** (month / 12))


def demand_level(question: Question, growth: float, month: int) -> float:
    return question.demand_percent / 100 * grown(growth, month)


def growth_by_team(question: Question, demand: Demand) -> dict[str, float]:
    rates = {plain(each.team): each.growth for each in question.teams}
    teams = sorted({each.team for each in demand.arrivals})
    for each in question.teams:
        if plain(each.team) not in map(plain, teams):
            known = sample(teams[:20], len(teams))
            raise Unreadable(f"The demand has no jobs of the team “{each.team}”. Its teams are {known}.")
    return {team: rates.get(plain(team), question.growth) for team in teams}


def project_gpus(question: Question, month: int) -> int:
    return sum(each.gpus for each in question.projects if each.runs_in(month + 1))


def forecast_of(question: Question, demand: Demand, market: Market, options: Sequence[Option]) -> Forecast:
    rates = growth_by_team(question, demand)
    loads = {
        rate: loads_of([each for each in demand.arrivals if rates[each.team] == rate], demand.seconds)
        for rate in sorted({question.growth, *rates.values()})
    }
    curves = []
    for month in range(question.months + LOOK_AHEAD_MONTHS):
        load = np.sum([each * demand_level(question, rate, month) for rate, each in loads.items()], axis=0)
        curves.append(LoadCurve.of(*(load + project_gpus(question, month))))
    return Forecast(question, market, options, curves, question.rent_trend)
