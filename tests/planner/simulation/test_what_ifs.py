from decimal import Decimal

from django.utils import timezone

from planner.models import WhatIf
from planner.simulation.what_ifs import answer_next, what_if_ask
from tests.company import ITERATIONS, fresh


def ask(company, **changes):
    question = what_if_ask(WhatIf(**changes), by=company.planner)
    assert answer_next(timezone.now, iterations=ITERATIONS)
    assert not fresh(question).error
    return fresh(question)


def test_losing_a_site_makes_its_inference_late_and_names_the_jobs(company):
    company.submit("inference", 32, 6, name="chat", sites=[company.north])
    company.submit(name="tuning", not_before="12:00")
    company.plan()
    company.go_to("10:00")
    question = ask(company, lost_site=company.north)
    answer = question.answer
    assert (answer["baseline"]["late"], answer["changed"]["late"]) == (0, 1)
    service, tuning = answer["jobs"]
    assert service["name"].startswith("chat") and service["changes"][0] == "newly late"
    assert (tuning["name"], tuning["changes"][0]) == ("tuning", "newly rented")
    assert (tuning["before"]["pool"], tuning["after"]["pool"]) == ("North H100", "Cloud H100 on demand")
    page = company.browser(company.planner).get(question.get_absolute_url()).text
    assert "Newly rented" in page and "North H100, today 12:00" in page


def test_the_baseline_is_the_live_plan_even_if_a_cheaper_one_exists(company):
    company.submit(gpus=256)
    company.plan()
    company.quote("2.90", valid_from=timezone.now().replace(hour=15))  # It saves less than a move costs.
    plan = company.plan()
    answer = ask(company, racks=1, racks_pool=company.pool).answer
    assert Decimal(answer["baseline"]["cost"]) == plan.cost and plan.rent == 1536
    assert answer["jobs"] == []
