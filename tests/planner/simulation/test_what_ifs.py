from decimal import Decimal

import pytest
from django.utils import timezone

from fleet.models import Commitment, GpuType, Pool, Site
from fleet.services.quotes import commitment_save
from planner.models import IdleCost, Run, WhatIf
from planner.simulation.what_ifs import answer_next, what_if_ask
from tests.company import ITERATIONS, fresh, local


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


def ask_api(company, **fields):
    """The answer's two sides as numbers, and the what-if. It is asked `HOURS` before the plan's end."""
    company.go_to("09:15")
    made = company.api(company.planner).post("/api/v1/what-ifs/", fields, format="json")
    assert made.status_code == 201, made.text
    answer_next(timezone.now, iterations=ITERATIONS)
    question = WhatIf.objects.get(pk=made.json()["id"])
    assert not question.error
    sides = [question.answer[side] for side in ("baseline", "changed")]
    return *({key: float(value or 0) for key, value in side.items()} for side in sides), question


HOURS = 38.75
PARTS = ("whole_rent", "delay_cost", "owning_cost", "committed_cost")
B200 = {"added_gpus": 256, "added_gpu_type": "b200", "added_price_per_gpu_hour": "2"}


@pytest.mark.parametrize(
    ("where", "words", "pool", "more"),
    [
        ({"added_site": "north"}, "Buy 256 B200 at North", "North", {"owning_cost": 512 * HOURS}),
        (
            {"added_site": "<Oslo>"},
            "Buy 256 B200 at <Oslo> (a new site)",
            "<Oslo>",
            {"owning_cost": 512 * HOURS},
        ),
        ({"added_site": "Cloud"}, "Commit to 256 B200 at Cloud", "Cloud", {"committed_cost": 512 * HOURS}),
        (
            {"added_site": "Acme", "added_purchase": "on_demand"},
            "Rent up to 256 B200 at Acme (a new site)",
            "Acme",
            {"whole_rent": 512},  # They are twice as fast.
        ),
    ],
)
def test_any_type_is_added_at_any_site_at_its_full_cost(company, where, words, pool, more):
    company.submit(gpus=256, not_before="12:00")
    company.plan()
    before, after, question = ask_api(company, **B200, **where)
    assert question.question == f"{words} for €2.00 a GPU hour"
    assert question.answer["jobs"][0]["after"]["pool"] == f"{pool} B200 (added)"
    assert (before["whole_rent"], before["owning_cost"]) == (1536, pytest.approx(128 * 1.1 * HOURS))
    expected = {"whole_rent": 0, "owning_cost": before["owning_cost"], "committed_cost": 0}
    assert {key: after[key] - amount for key, amount in expected.items()} == dict.fromkeys(expected, 0) | more
    for side in (before, after):
        assert side["full_cost"] == pytest.approx(sum(side[key] for key in PARTS))
    page = company.browser(company.planner).get(question.get_absolute_url()).text
    change = after["full_cost"] - before["full_cost"]
    assert f"€{abs(change):,.0f} {'less' if change < 0 else 'more'} than the current plan" in page
    assert f"costs €{after['full_cost']:,.0f} in all" in page and "<Oslo>" not in page
    assert f"€{after['full_cost']:,.0f}" in page.partition("Full cost")[2].partition("</tr>")[0]
    assert (Site.objects.count(), Pool.objects.count()) == (2, 3)


def test_added_gpus_and_racks_join_their_pool_at_its_idle_cost(company):
    IdleCost.objects.create(gpu_type=company.h100, ownership=Decimal("0.75"), power=Decimal("0.25"))
    company.submit(gpus=200, not_before="12:00")
    company.plan()
    added = {"added_gpus": 8, "added_gpu_type": "H100", "added_site": "North"}
    before, after, question = ask_api(company, racks=1, racks_pool=company.pool.slug, **added)
    assert question.answer["jobs"][0]["after"]["pool"] == "North H100"
    assert (before["owning_cost"], after["owning_cost"]) == (128 * HOURS, 200 * HOURS)
    assert question.answer["notes"] == []


def test_added_gpus_are_paid_for_as_long_as_a_job_saves_rent_on_them(company):
    company.submit("training", 256, 200, not_before="12:00", checkpointable=True)
    company.plan()
    before, after, question = ask_api(company, **B200, added_site="North")
    assert question.affected_jobs[0]["after"]["start"] == local("12:00")
    assert after["owning_cost"] - before["owning_cost"] == pytest.approx(512 * (2.75 + 100), rel=0.01)


@pytest.mark.parametrize(("region", "rent"), [("", 1536), ("eu", 0)])
def test_a_job_that_is_held_to_a_region_uses_a_new_site_only_there(company, region, rent):
    Site.objects.update(region="EU")
    company.submit(gpus=256, not_before="12:00", regions=["EU"])
    company.plan()
    assert ask_api(company, **B200, added_site="Oslo", added_region=region)[1]["whole_rent"] == rent


def test_commitments_and_lost_racks_are_paid_for_and_a_new_rate_counts_once(company):
    term = {"starts_at": local("00:00"), "ends_at": local("2026-03-04 00:00")}
    what = {"site": company.cloud, "gpu_type": company.h100, "num_gpus": 256, "currency": "EUR"}
    commitment_save(Commitment(name="Block", total_price=Decimal(256 * 24 * 2), **what, **term), by=None)
    company.submit(gpus=256, not_before="12:00")
    company.plan()
    repriced = {"priced_pool": Pool.objects.get(product="Block").slug, "price_per_gpu_hour": "1"}
    before, after, _ = ask_api(company, lost_site="north", **repriced)
    assert (before["committed_cost"], after["committed_cost"]) == (512 * 14.75, 256 * 14.75)
    assert (after["whole_rent"], after["owning_cost"]) == (0, before["owning_cost"])


def test_the_rent_of_a_running_job_counts_from_now_on(company):
    company.submit(gpus=256, hours=6)
    company.plan()
    company.go_to("12:00")
    company.plan()
    (run,) = Run.objects.filter(state="running")
    hours_left = (run.ends_at - timezone.now()).total_seconds() / 3600
    assert Decimal(ask(company, demand_percent=50).answer["baseline"]["whole_rent"]) == 256 * 3 * hours_left


def test_each_budget_has_the_days_full_cost(company):
    (row,) = ask(company, compare_budgets=True).answer["budgets"]
    assert (row["cost"], row["full_cost"]) == ("0.00", "3379.20")


def test_added_gpus_that_make_no_sense_are_refused_with_the_cause(company):
    GpuType.objects.create(name="Unrated")
    api = company.api(company.planner)
    for change, field, cause in [
        ({"added_site": ""}, "added_site", "need a number, a type and a site"),
        ({"added_gpus": 0}, "added_gpus", "1"),
        ({"added_gpu_type": "Z9"}, "added_gpu_type", "There is no GPU type"),
        ({"added_gpu_type": "Unrated"}, "added_gpu_type", "has no speed"),
        ({"added_price_per_gpu_hour": None}, "added_price_per_gpu_hour", "price of an hour of one B200"),
        ({"added_site": "Cloud", "added_purchase": "own"}, "added_site", "is a provider's site"),
        ({"added_purchase": "committed"}, "added_site", "is your own site"),
        ({"lost_site": "north"}, "added_site", "loses North"),
        ({"added_region": "US"}, "added_region", "North exists"),
    ]:
        refusal = api.post("/api/v1/what-ifs/", B200 | {"added_site": "North"} | change, format="json")
        assert cause in refusal.json()["errors"][field][0]
    assert not WhatIf.objects.exists()


def test_an_answer_without_full_costs_still_opens(company):
    question = ask(company, demand_percent=50)
    for side in ("baseline", "changed"):
        for key in ("full_cost", *PARTS):
            del question.answer[side][key]
    del question.answer["until"], question.answer["notes"]
    question.save()
    browser = company.browser(company.planner)
    assert "Rent over the horizon" in browser.get(question.get_absolute_url()).text
    assert "Demand at 50 %" in browser.get("/what-if/").text
