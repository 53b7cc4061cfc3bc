"""Which steps can be answered, answers for a whole sweep, and undoing a decline."""

import re

import pytest
from django.utils import timezone

from fleet.services.outages import rack_fail
from planner.models import Run
from tests.company import fresh
from tests.planner.dashboard.test_actions import answer, chores


def test_the_start_of_an_interrupted_run_leaves_the_list(company):
    company.submit(gpus=128)
    company.plan()
    company.go_to("09:40")
    rack_fail(company.pool.racks.first(), by=None, now=timezone.now())
    company.go_to("09:41")
    company.plan()
    assert [item.action for item in chores(company)] == ["rent", "start", "release"]


@pytest.mark.parametrize(("action", "gpus"), [("rent", 256), ("start", 64)])
def test_a_decline_can_be_undone(company, action, gpus):
    job = company.submit(gpus=gpus, checkpointable=True)
    planned = company.plan().placements[job.pk]
    answer(company, action, done=False)
    moved = company.plan().placements[job.pk]
    assert (moved.pool_id, moved.start) != (planned.pool_id, planned.start)
    browser, undo = company.browser(company.lead), f"/jobs/{job.pk}/undo-declines/"
    assert undo in browser.get(f"/jobs/{job.pk}/").text
    assert undo not in browser.post(undo, {"next": f"/jobs/{job.pk}/"}, follow=True).text
    company.plan()
    assert (fresh(job).planned_pool_id, fresh(job).held_until) == (planned.pool_id, None)


def answer_forms(browser):
    """The address of each row's form, and the other keys that it sends."""
    return re.findall(
        r'action="(/do-next/[a-z]+-[^"]+)">.*?name="also" value="([^"]*)"',
        browser.get("/do-next/").text,
        re.DOTALL,
    )


def test_a_sweeps_steps_at_one_time_are_one_row_with_one_answer(company):
    company.stop_renting()
    sweep, browser = company.submit("experiment", 16, 1, count=11, name="grid"), company.browser(company.lead)
    company.plan()
    company.go_to("09:16")
    assert "8 jobs of grid, each on 16 GPUs of North H100" in browser.get("/do-next/").text
    (address, also), (_, later) = [form for form in answer_forms(browser) if "start-" in form[0]]
    assert (len(also.split()), len(later.split())) == (7, 2)
    assert len(company.api(company.lead).get("/api/v1/do-next/").json()["results"]) == 11

    confirmed = Run.objects.filter(job__group=sweep, trust="confirmed")
    browser.post(address, {"done": "", "also": f"{also} start-{sweep.pk}-0"})
    assert confirmed.count() == 0
    browser.post(address, {"done": "", "also": also})
    assert confirmed.count() == 8
