"""Answers a question, as JSON. It writes nothing."""

from dataclasses import asdict
from datetime import datetime
from typing import Any

from core.slots import DAY
from planner.capacity import wording
from planner.capacity.advice import Candidate, Progress, advised, checked_candidates, part_of
from planner.capacity.check import Checker
from planner.capacity.company import Company
from planner.capacity.demand import Demand, load_of, recent_change, shortness
from planner.capacity.forecast import Forecast, forecast_of
from planner.capacity.history import logged_demand, own_demand
from planner.capacity.optimizer import best_steps
from planner.capacity.question import Question
from planner.capacity.report import Report
from planner.capacity.sensitivity import DIRECTIONS, tipping_point
from planner.capacity.weeks import EXACT_JOBS, sampled_weeks
from planner.capacity.workers import workers
from planner.models import PlanningRules
from planner.simulation.replay.logs import Log

DEMAND_SWING, RENT_FALL = 25, 25  # per cent, and per cent a year


def capacity_plan(
    question: Question, log: Log | None, now: datetime, on_progress: Progress = lambda share: None
) -> dict[str, Any]:
    """Without a log, the demand is the installation's own past."""
    company = Company(question, now)
    demand = logged_demand(log) if log else own_demand(now, company.market.speed)
    on_progress(0.1)
    forecast = forecast_of(question, demand, company.market, company.options)
    value = float(PlanningRules.load().training_value)
    weeks = sampled_weeks(demand, forecast, value)
    with workers(is_heavy=any(len(week.arrivals) > EXACT_JOBS for week in weeks)) as executor:
        checker = Checker(executor)
        candidates = checked_candidates(forecast, weeks, checker, part_of(on_progress, 0.15, 0.6))
        best = advised(candidates)
        cases = {
            name: (then, sampled_weeks(demand, then, value)) for name, then in _scenarios(forecast).items()
        }
        for then, its_weeks in cases.values():
            checker.begin(then, best.steps, its_weeks)
        answer = _answer(company, demand, forecast, candidates, part_of(on_progress, 0.6, 0.8))
        answer |= {"checked_days": [week.seconds // DAY for week in weeks], "scenarios": []}
        for number, (name, (then, its_weeks)) in enumerate(cases.items()):
            show = part_of(on_progress, 0.8 + 0.06 * number, 0.86 + 0.06 * number)
            check = checker.check(then, best.steps, its_weeks, show)
            under, ideal = Report(company, then), best_steps(best.correction.of(then))
            answer["scenarios"].append(
                under.figures(Candidate(best.steps, then.costs(best.steps), check))
                | {"scenario": name, "best_then": under.figures(Candidate(ideal, then.costs(ideal)))}
            )
    return answer | {"verdict": wording.verdict(answer)}


def _answer(
    company: Company, demand: Demand, forecast: Forecast, candidates: list[Candidate], on_progress: Progress
) -> dict[str, Any]:
    """All that needs no further play."""
    question, market = company.question, company.market
    best, report = advised(candidates), Report(company, forecast)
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
        "alternatives": [report.figures(each) for each in _alternatives(forecast, candidates, best)],
        "tipping_points": [],
    }
    for number, (driver, changes) in enumerate(DIRECTIONS):
        on_progress(number / len(DIRECTIONS))
        point = tipping_point(forecast, best, driver, changes)
        other = report.name(point.other_plan) if point.other_plan_at else None
        answer["tipping_points"].append(asdict(point) | {"other_plan": other})
    notes = [*demand.notes, *shortness(demand), *company.notes]
    notes += recent_change(load) if question.demand_percent == 100 else ()
    return answer | {"notes": notes}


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
