"""A plan that was published in a hurry gets its bound and its shadow prices from the longer search."""

from dataclasses import replace
from decimal import Decimal
from typing import Any

from planner.engine import check, placements_from_dict, plan_to_dict
from planner.models import Plan
from planner.plans.models import pack
from planner.scheduling.search import SolveResult


def slot_prices(answer: SolveResult) -> dict[str, Any]:
    """As a plan stores them."""
    prices = {pool: [round(each, 4) for each in row] for pool, row in answer.result.slot_prices.items()}
    return {"start": answer.problem.horizon.start, "by_pool": prices}


def plan_add_bound(plan: Plan, answer: SolveResult) -> None:
    """`answer` is that of a later search which found nothing worth publishing. No job moves."""
    stored = plan.answer | {"slot_prices": slot_prices(answer)}
    columns: dict[str, object] = {}
    if (proven := bound_for(plan.scenario, answer)) is not None:
        scenario, placements = answer.problem.scenario, placements_from_dict(stored["plan"])
        score = check(scenario, placements)
        bound = min(proven, score.cost)
        gap = replace(answer.result, score=score, lower_bound=bound).gap
        columns = {"lower_bound": Decimal(f"{max(0.0, bound):.2f}"), "gap": gap}
        stored["plan"] = plan_to_dict(placements, bound, is_priced=scenario.is_priced)
    Plan.objects.filter(pk=plan.pk).update(packed_answer=pack(stored), **columns)


def bound_for(scenario: dict[str, Any], answer: SolveResult) -> float | None:
    """The answer's lower bound, if it holds for this scenario too."""
    return answer.lower_bound if _bounded(scenario) == _bounded(answer.problem.data) else None


def _bounded(scenario: dict[str, Any]) -> dict[str, Any]:
    """What a bound depends on: all but the previous placements and the teams' recent use."""
    jobs = [job | {"promised": None} for job in scenario["jobs"]]
    teams = [team | {"recent_use": None} for team in scenario.get("teams", ())]
    return scenario | {"jobs": jobs, "teams": teams}
