from django.utils import timezone

from core.models import Team
from planner.plans.replan_requests import replan_now, request_replan


def test_the_button_moves_no_job_for_fairness_alone_but_the_regular_plan_does(company):
    company.stop_renting()
    company.submit("experiment", 128, 3, count=3, value=3)
    company.submit("experiment", 128, 3, team=company.vision)
    before = company.plan()
    Team.objects.filter(pk=company.vision.pk).update(guaranteed_percent=100)  # As if its share had grown.
    replan_now(by=company.planner, now=timezone.now())
    assert company.plan().placements == before.placements
    request_replan("Shares have moved on", by=None, now=timezone.now(), changes_facts=False)
    assert company.plan().jobs_moved > 0
