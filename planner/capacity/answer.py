"""Answers a question, as JSON. It writes nothing."""

import math
from collections import Counter
from dataclasses import asdict
from datetime import datetime
from typing import Any

import numpy as np
from dateutil.relativedelta import relativedelta

from core.slots import DAY
from planner.capacity import wording
from planner.capacity.advice import Candidate, Progress, advised, checked_candidates, part_of
from planner.capacity.check import Checker
from planner.capacity.company import Company
from planner.capacity.demand import load_of, recent_change, shortness
from planner.capacity.forecast import Costs, Forecast, forecast_of
from planner.capacity.history import logged_demand, own_demand
from planner.capacity.optimizer import best_steps
from planner.capacity.options import MONTH_HOURS, Step, Steps
from planner.capacity.question import Question
from planner.capacity.sensitivity import DIRECTIONS, tipping_point
from planner.capacity.weeks import sampled_weeks
from planner.models import PlanningRules
from planner.simulation.replay.logs import Log

DEMAND_SWING, RENT_FALL = 25, 25  # per cent, and per cent a year


def capacity_plan(
    question: Question, log: Log | None, now: datetime, on_progress: Progress = lambda share: None
) -> dict[str, Any]:
    """Without a log, the demand is the installation's own past."""
    company = Company(question, now)
    market = company.market
    demand = logged_demand(log) if log else own_demand(now, market.speed)
    on_progress(0.1)
    forecast, checker = forecast_of(question, demand, market, company.options), Checker()
    value = float(PlanningRules.load().training_value)
    weeks = sampled_weeks(demand, forecast, value)
    candidates = checked_candidates(forecast, weeks, checker, part_of(on_progress, 0.15, 0.55))
    best, report = advised(candidates), _Report(company, forecast)
    load = load_of(demand.arrivals, demand.seconds)
    answer: dict[str, Any] = {
        "currency": company.currency,
        "first_month": company.first_month.isoformat(),
        "months": question.months,
        "demand": {
            "jobs": demand.jobs,
            "days": demand.seconds // DAY,
            "gpu_type": market.gpu_type,
            "mean_gpus": round(float(load.mean()), 1),
            "peak_gpus": round(float(load.max()), 1),
        },
        "rents": [
            {"pool": pool.name, "purchase": pool.purchase, "max_gpus": pool.offers[0].max_gpus}
            | {"hourly_price": round(float(pool.offers[0].price_with_surcharge), 4)}
            for pool in market.rented
        ],
        "best": report.whole(best),
        "as_now": report.whole(next(each for each in candidates if each.steps == forecast.as_now)),
        "is_models_choice": best is candidates[0],
        "checked_days": [week.seconds // DAY for week in weeks],
        "alternatives": [report.figures(each) for each in _alternatives(forecast, candidates, best)],
        "scenarios": [],
        "tipping_points": [],
    }
    for number, (name, then) in enumerate(_scenarios(forecast).items()):
        show = part_of(on_progress, 0.55 + 0.1 * number, 0.65 + 0.1 * number)
        check = checker.check(then, best.steps, sampled_weeks(demand, then, value), show)
        under, ideal = _Report(company, then), best_steps(best.correction.of(then))
        answer["scenarios"].append(
            under.figures(Candidate(best.steps, then.costs(best.steps), check))
            | {"scenario": name, "best_then": under.figures(Candidate(ideal, then.costs(ideal)))}
        )
    for number, (driver, changes) in enumerate(DIRECTIONS):
        on_progress(0.85 + 0.15 * number / len(DIRECTIONS))
        point = tipping_point(forecast, best, driver, changes)
        other = report.name(point.other_plan) if point.other_plan_at else None
        answer["tipping_points"].append(asdict(point) | {"other_plan": other})
    notes = [*demand.notes, *shortness(demand), *company.notes]
    notes += recent_change(load) if question.demand_percent == 100 else ()
    return answer | {"verdict": wording.verdict(answer), "notes": notes}


def _scenarios(forecast: Forecast) -> dict[str, Forecast]:
    falling = max(-95, min(0, forecast.rent_trend) - RENT_FALL)
    return {
        f"Demand {DEMAND_SWING} % lower": forecast.with_demand(1 - DEMAND_SWING / 100),
        f"Demand {DEMAND_SWING} % higher": forecast.with_demand(1 + DEMAND_SWING / 100),
        f"Rents fall {-falling:g} % a year": forecast.with_trend(falling),
    }


def _alternatives(forecast: Forecast, checked: list[Candidate], best: Candidate) -> list[Candidate]:
    """The other checked plans, and what each option would do alone, even where it does not pay."""
    found = {each.steps: each for each in checked}
    for index in range(len(forecast.options)):
        steps = best_steps(forecast, only=[index])
        found.setdefault(steps, Candidate(steps, forecast.costs(steps)))
    others = (each for steps, each in found.items() if steps not in (best.steps, forecast.as_now))
    return sorted(others, key=lambda each: each.costs.total)


class _Report:
    def __init__(self, company: Company, forecast: Forecast) -> None:
        self.company, self.forecast = company, forecast
        self.as_now = forecast.costs(forecast.as_now)

    def _month(self, month: int) -> str:
        return (self.company.first_month + relativedelta(months=month)).isoformat()

    def name(self, steps: Steps) -> str:
        return wording.plan_name(self._steps(steps), is_as_now=steps == self.forecast.as_now)

    def _steps(self, steps: Steps) -> list[dict[str, Any]]:
        rows = []
        for step in steps:
            option = self.forecast.options[step.option]
            gpus, level = step.units * option.unit_gpus, self.forecast.price_level(step)
            hourly = (
                option.hourly_price
                + max(0, gpus) / gpus * option.upfront_price / option.life_months / MONTH_HOURS
            )
            rows.append(
                {
                    "month": self._month(step.month),
                    "action": option.action,
                    "gpus": abs(gpus),
                    "gpu_type": option.pool.gpu_type,
                    "site": option.pool.site.name if option.pool.is_own else "",
                    "from_month": self._month(step.month + option.delivery_months),
                    "for_months": None if option.action == "retire" else option.life_months,
                    "upfront": round(gpus * option.upfront_price * level, 2) + 0.0,
                    "hourly_price": round(hourly * level, 4),
                }
            )
        return rows

    def _most_at_once(self, steps: Steps, action: str) -> dict[str, int]:
        """By GPU type. A renewal or a replacement adds nothing."""
        gpus: dict[str, Any] = Counter()
        for step in steps:
            if (option := self.forecast.options[step.option]).action == action:
                active = option.active(step.month, self.forecast.question.months)
                gpus[option.pool.gpu_type] += abs(step.units * option.unit_gpus) * active
        return {name: int(each.max()) for name, each in gpus.items()}

    def figures(self, plan: Candidate) -> dict[str, Any]:
        costs, check, capacity = plan.costs, plan.check, plan.costs.capacity.sum()
        missed = check and check.missed_share
        return {
            "name": self.name(plan.steps),
            **{action: self._most_at_once(plan.steps, action) for action in ("buy", "commit", "retire")},
            "total_cost": round(costs.total, 2),
            "own_cost": round(float(costs.own.sum()), 2),
            "committed_cost": round(float(costs.committed.sum()), 2),
            "rent": round(float(costs.rent.sum()), 2),
            "as_now_cost": round(self.as_now.total, 2),
            "saving": round(self.as_now.total - costs.total, 2),
            "upfront": round(float(costs.upfront.clip(0).sum()), 2),
            "payback_month": self._payback(plan.steps, costs),
            "bound_after": round(sum(map(self._bound_after, plan.steps)), 2),
            "utilization": round(float(costs.served.sum() / capacity), 4) if capacity else None,
            "checked_cost": check and round(plan.checked_total - check.waiting_cost, 2),
            "gap": check and round(plan.gap, 4) + 0.0,
            "waiting_cost": check and round(check.waiting_cost, 2),
            "mean_wait_hours": check and round(check.mean_wait_hours, 3),
            "missed_share": missed and round(missed, 4),
        }

    def whole(self, plan: Candidate) -> dict[str, Any]:
        costs, curves = plan.costs, self.forecast.curves[: self.forecast.question.months]
        series: dict[str, Any] = {
            "own_cost": costs.own,
            "committed_cost": costs.committed,
            "rent": costs.rent,
            "total_cost": costs.monthly,
            "payments": costs.payments,
            "own_gpus": costs.own_capacity,
            "committed_gpus": costs.capacity - costs.own_capacity,
            "rented_gpus": [each.mean for each in curves] - costs.served,
            "mean_gpus": [each.mean for each in curves],
            "peak_gpus": [each.total[-1] for each in curves],
        }
        monthly = [
            {"month": self._month(month)}
            | {key: round(float(each[month]), 2) + 0.0 for key, each in series.items()}
            for month in range(len(curves))
        ]
        return self.figures(plan) | {"steps": self._steps(plan.steps), "monthly": monthly}

    def _bound_after(self, step: Step) -> float:
        """What a step still costs after the last month: a contract's rest, or a price not yet written off."""
        option, months = self.forecast.options[step.option], self.forecast.question.months
        if option.action == "retire":
            return 0
        left = max(0, step.month + option.delivery_months + option.life_months - months)
        monthly = option.upfront_price / option.life_months
        if option.action == "commit" or not option.upfront_price:
            monthly += option.hourly_price * MONTH_HOURS
        return left * monthly * step.units * option.unit_gpus * self.forecast.price_level(step)

    def _payback(self, steps: Steps, costs: Costs) -> str | None:
        """The month from which less has been paid in all than as now. The last month's gain is carried on."""
        gains = self.as_now.payments - costs.payments
        behind, options = np.flatnonzero(gains.cumsum() < -0.005), self.forecast.options
        if steps == self.forecast.as_now:
            return None
        if not behind.size:
            return self._month(steps[0].month) if gains.sum() > 0.005 else None
        if behind[-1] < len(gains) - 1:
            return self._month(int(behind[-1]) + 1)
        gain = gains[-1] + costs.upfront[-1] - self.as_now.upfront[-1]
        month = len(gains) - 1 + math.ceil(-gains.sum() / gain) if gain > 0.005 else math.inf
        ends = (s.month + options[s.option].delivery_months + options[s.option].life_months for s in steps)
        return self._month(int(month)) if month < min(120, max(ends)) else None
