"""A plan's figures as JSON, against going on as now."""

import math
from collections import Counter
from typing import Any

import numpy as np
from dateutil.relativedelta import relativedelta

from planner.capacity import wording
from planner.capacity.advice import Candidate
from planner.capacity.company import Company
from planner.capacity.forecast import Costs, Forecast
from planner.capacity.options import MONTH_HOURS, Step, Steps


class Report:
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
