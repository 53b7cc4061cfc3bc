"""What a job's explanation says of its team's budget and of fair shares."""

from decimal import Decimal

from tests.company import fresh
from tests.planner.teams.test_teams import give


def test_a_budget_that_delays_a_job_is_named_without_the_jobs_own_rent(company):
    company.go_to("2026-03-31 09:00")
    give(company.language, monthly_rent_budget=Decimal(1600))
    job = company.submit(gpus=256, hours=4, deadline="2026-03-31 16:00", important=True)
    company.plan()
    assert fresh(job).planned_cost == 3072
    assert company.why(job).text.endswith(
        "renting it in time would cost €3,072, and its team's monthly budget leaves €1,600."
    )


def test_another_teams_fair_share_is_given_as_the_one_reason(company):
    give(company.vision, guaranteed_percent=100)
    company.stop_renting()
    waiting = company.submit("training", 128, 4)
    company.submit("experiment", 128, 4, team=company.vision)
    company.plan()
    assert company.why(waiting).text.endswith(
        "An earlier start has no room: teams that are under their fair share get the own GPUs first."
    )
    give(company.vision, guaranteed_percent=0)
    company.plan()
    assert "fair share" not in company.why(waiting).text
