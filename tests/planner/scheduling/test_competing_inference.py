"""Two services that want the same GPUs: which one keeps them, and what becomes of the other."""

import pytest
from django.utils import timezone

from core.services import audit
from core.slots import HOUR, SLOT
from fleet.models import Site
from planner.jobs.inference import profile_from_text
from planner.jobs.services import job_cancel
from planner.plans.replan_requests import request_replan
from tests.company import fresh, local
from tests.planner.scheduling import test_construction as made

EVENING = "00:00 0; 18:00 48"
ONE_HOUR = "00:00 0; 19:00 112; 20:00 0"


def serve(company, profile, **fields):
    return company.submit("inference", None, None, profile=profile_from_text(profile), **fields)


def previewed(company, profile):
    body = {"name": "speech", "team": "language", "kind": "inference", "gpu_type": "H100"}
    body["profile"] = profile_from_text(profile)
    response = company.api(company.planner).post("/api/v1/jobs/preview/", body, format="json")
    assert response.status_code == 200, response.text
    return response.json()


def block(service, day=0):
    return service.members.order_by("not_before")[day]


def places(service):
    blocks = service.members.order_by("not_before")[:2]
    return [(each.planned_pool, each.planned_start, each.planned_finish) for each in blocks]


def replan(company):
    request_replan("Replan", by=company.planner, now=timezone.now(), at_once=True)
    return company.plan()


def test_a_placed_block_keeps_its_gpus_against_a_later_service(company):
    first = serve(company, EVENING, team=company.vision)
    experiment = company.submit("experiment", 128, 5, not_before="17:00")
    company.plan()
    before = places(first), fresh(experiment).planned_start
    assert before[1] == local("2026-03-04 00:00")
    preview = previewed(company, ONE_HOUR)
    second = serve(company, ONE_HOUR)
    for plan in (company.plan, lambda: replan(company)):
        assert plan().late_jobs == {block(second).pk, block(second, 1).pk}
        assert (places(first), fresh(experiment).planned_start) == before
    assert preview["likely"] is None
    assert preview["note"].startswith("It would not be served")


def test_the_earlier_service_also_goes_first_on_a_day_that_is_new_to_the_plan(company):
    first = serve(company, EVENING, team=company.vision)
    company.plan()
    second = serve(company, ONE_HOUR)
    company.plan()
    company.go_to("2026-03-04 00:05")
    company.plan()
    assert block(first, 2).planned_start == local("2026-03-05 18:00")
    assert block(second, 2).planned_start is None


@pytest.mark.parametrize("may_rent", [True, False])
def test_a_placed_block_is_not_rented_for_a_later_service(company, may_rent):
    first = serve(company, "00:00 0; 19:00 48; 20:00 0", sites=[company.north, company.cloud])
    company.plan()
    before = places(first)
    second = serve(company, ONE_HOUR, sites=[company.north, company.cloud] if may_rent else [])
    for plan in (company.plan, lambda: replan(company)):
        plan()
        assert places(first) == before
        assert (bool(block(second).planned_cost), block(second).is_late) == (may_rent, not may_rent)


def test_a_placed_block_moves_to_other_own_gpus_if_that_serves_both(company):
    south = audit.save(Site(name="South"), by=None)
    first = serve(company, EVENING, sites=[company.north, south])
    company.plan()
    pool = company.add_pool(south, "H100", 64)
    company.plan()
    serve(company, ONE_HOUR)
    assert not company.plan().late_jobs
    assert block(first).planned_pool == pool


def test_a_block_without_room_at_first_is_served_from_the_first_slot_with_room(company):
    first = serve(company, ONE_HOUR, team=company.vision)
    experiment = company.submit("experiment", 128, 5, not_before="19:00")
    company.plan()
    assert fresh(experiment).planned_start == local("20:00")
    preview = previewed(company, EVENING)
    second = serve(company, EVENING)
    for plan in (company.plan, lambda: replan(company)):
        plan()
        assert places(second)[0] == (company.pool, local("20:00"), local("2026-03-04 00:00"))
        assert fresh(experiment).planned_start == local("2026-03-04 00:00")
    assert "served only from" in company.why(block(second)).text
    assert preview["likely"]["late_seconds"] == 4 * HOUR
    assert preview["note"].startswith("It would go unserved for 4 h")

    third = serve(company, "00:00 0; 21:00 112; 22:00 0")
    company.plan()
    assert (block(second).planned_start, block(third).planned_start) == (local("20:00"), None)

    job_cancel(first, by=None, now=timezone.now())
    company.plan()
    assert (block(second).planned_start, block(second).is_late) == (local("18:00"), False)


@pytest.mark.parametrize("effort", [made.SHORT, made.NO_SEARCH])
def test_two_later_blocks_do_not_outweigh_one_that_has_its_place(effort):
    start = made.MORNING - 300 + SLOT
    snapshot = made.planned(made.company([made.own_pool(1, made.HOME, 4)]), made.inference(1, 32, start, 6))
    later = [made.inference(pk, 16, start + HOUR, 6) for pk in (2, 3)]
    placements = made.planned(snapshot, *later, effort=effort).placements
    assert [placements[pk].start for pk in (1, 2, 3)] == [start, start + 6 * HOUR, start + 6 * HOUR]
