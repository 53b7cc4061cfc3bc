"""Explanations, previews, differences, figures and what-ifs."""

from datetime import date
from decimal import Decimal

import pytest
from django.core.exceptions import ValidationError
from django.utils import timezone

from core.services import audit
from fleet.models import Quote, Site
from fleet.services.hardware import pool_remove
from planner.dashboard.selectors import load_days
from planner.jobs.services import job_cancel, job_preview, job_save
from planner.models import Job, Plan, ReplanRequest, Run, WhatIf
from planner.plans.overrides import job_pin
from planner.plans.replan_requests import GATHER
from planner.plans.selectors import plan_diff
from planner.simulation.what_ifs import answer_next, what_if_ask
from tests.company import ITERATIONS, fresh, local


def helps(explanation):
    return {each.code: each for each in explanation.helps}


def fill_the_pool(company, hours=6):
    company.submit("experiment", 96, hours)
    company.plan()
    company.go_to("09:20")


def test_a_rented_job_says_how_short_the_pool_is_and_what_would_help(company):
    fill_the_pool(company)
    job = company.submit(deadline="13:00")
    assert company.why(job).code == "pending"
    company.plan()
    why = company.why(job)
    assert why.text == (
        "It is rented at Cloud H100 on demand for €384, because the own pools are full until its deadline: "
        "at best, North H100 is 32 GPUs short today 09:30."
    )
    assert helps(why)["checkpoints"].saves == Decimal("207.36")
    # It would end at 17:15, and its margin is 1 h 47 min.
    assert (
        helps(why)["deadline"].text
        == "With a deadline of today 19:15, it could start today 15:15 on North H100 and save €384."
    )
    company.go_to("10:30")
    company.submit()
    company.plan()
    assert "It was rented because the own pools are full" in company.why(job).text


def test_a_late_job_says_why_and_that_another_site_would_help(company):
    fill_the_pool(company)
    job = company.submit(deadline="13:00", sites=[company.north])
    company.plan()
    why = company.why(job)
    assert why.text.startswith("It will end 4 h 15 min late: the pools that suit it are full.")
    assert helps(why)["sites"].text.endswith("on Cloud H100 on demand, for €384.")


def test_a_deadline_that_no_pool_can_meet_is_explained(company):
    company.add_pool(company.north, "B200", 24)  # Faster, and too small for it.
    job = company.submit(deadline="10:00")
    company.plan()
    assert (
        "even started first on the fastest pool, North H100, it would end today 11:15"
        in company.why(job).text
    )


def test_a_waiting_job_says_why_it_does_not_start_sooner(company):
    fill_the_pool(company)
    job = company.submit("experiment")
    company.plan()
    assert company.why(job).text == (
        "It starts today 15:15 on North H100. "
        "An earlier start has no room: North H100 is 32 GPUs short today 09:30."
    )


@pytest.mark.parametrize(
    ("needs", "reason"),
    [
        (
            {"min_memory_gb": 141, "platform": "cuda", "sites": "south"},
            "needs 141 GB and CUDA; its allowed sites have neither",
        ),
        ({"min_memory_gb": 128, "platform": "cuda"}, "never have both on one GPU"),
        ({"min_memory_gb": 500, "platform": "any"}, "have at most 128 GB"),
        (
            {"kind": "experiment", "gpus": 129},
            "largest that suits it, North H100, has 128",
        ),
    ],
)
def test_a_job_that_could_never_run_is_refused_with_the_reason(company, needs, reason):
    south = audit.save(Site(name="South"), by=None)
    company.add_pool(south, "MI250X", 64)
    with pytest.raises(ValidationError, match=reason):
        company.submit(**needs | {"sites": [south] if "sites" in needs else []})
    assert not Job.objects.exists()


def test_a_job_whose_only_pool_is_removed_says_so(company):
    pool = company.add_pool(company.north, "H200", 64)
    job = company.submit(min_memory_gb=141, not_before="12:00")
    company.plan()
    pool_remove(pool, by=None)
    assert company.browser(company.planner).get("/").status_code == 200
    company.plan()
    assert company.why(job).text == "It needs 141 GB and CUDA; the pools have at most 80 GB."


@pytest.mark.parametrize(("deadline", "finish"), [("13:00", "11:50"), ("20:00", "12:00")])
def test_the_preview_saves_nothing_and_matches_the_plan_that_follows(company, deadline, finish):
    fill_the_pool(company)
    draft = Job(
        name="new",
        team=company.language,
        kind="finetune",
        gpus=64,
        hours=2,
        gpu_type=company.h100,
        deadline=local(deadline),
    )
    preview = job_preview(draft, by=company.lead, now=timezone.now())
    assert (Job.objects.count(), ReplanRequest.objects.count()) == (1, 0)
    assert (preview.earliest.finish, preview.earliest.cost) == (local(finish).timestamp(), 384)
    assert set(helps(preview)) == ({"checkpoints", "deadline"} if deadline == "13:00" else set())
    job = company.submit(deadline=deadline)
    company.work()
    job = fresh(job)
    until_planned = GATHER.total_seconds() if job.planned_cost else 0  # Its rent begins with its plan.
    assert preview.cheapest.start + until_planned == job.planned_start.timestamp()
    assert preview.cheapest.cost == job.planned_cost


def test_slow_gpus_that_a_job_may_not_use_do_not_widen_its_margin(company):
    fill_the_pool(company)
    company.add_pool(audit.save(Site(name="West"), by=None), "A100", 128)
    job = company.submit(deadline="19:15", sites=[company.north, company.cloud])
    company.plan()
    assert (fresh(job).planned_start, fresh(job).planned_cost) == (local("15:15"), 0)


def test_the_cheapest_alternative_counts_rent_alone_although_the_plan_would_not_wait(company):
    fill_the_pool(company, hours=20)
    draft = Job(name="new", team=company.language, kind="training", gpus=64, hours=2, gpu_type=company.h100)
    company.rules(wait_price=100)
    preview = job_preview(draft, by=company.lead, now=timezone.now())
    assert (preview.likely.purchase, preview.likely.cost) == ("on_demand", 384)
    assert (preview.cheapest.start, preview.cheapest.cost) == (local("2026-03-04 05:15").timestamp(), 0)


def test_a_diff_names_what_moved_and_what_is_newly_rented(company):
    company.submit(gpus=128, deadline="12:00", team=company.vision, name="displaced")
    before = company.plan()
    company.submit(gpus=128, urgent=True, deadline="11:30", name="urgent")
    after = company.plan()
    diff = plan_diff(before, after, company.planner)
    assert [(row["name"], row["labels"]) for row in diff["changes"]] == [
        ("displaced", ("newly rented", "moved")),
        ("urgent", ("newly placed",)),
    ]
    assert diff["rent_change"] == 768
    # The displaced job also waits half an hour for its data, which adds to the risk of its deadline.
    assert 768 < diff["cost_change"] < 800
    for_lead = plan_diff(before, after, company.lead)
    assert ([row["name"] for row in for_lead["changes"]], for_lead["cost_change"]) == (["urgent"], None)


def test_a_days_figures_stand_beside_the_quota_rule_and_stay_once_the_day_is_past(company):
    company.add_pool(audit.save(Site(name="West"), by=None), "H100", 128)
    for _ in range(2):
        company.submit(gpus=128, hours=4, important=True, deadline="14:00")
    company.submit("experiment", 128, 2, not_before="23:00")
    company.plan()
    for moment in ("09:10", "2026-03-05 12:00"):
        company.go_to(moment)
        ours, quota = load_days(company.planner, date(2026, 3, 3), now=timezone.now()).figures()
        assert (ours.important_on_time, ours.important_due, ours.spend) == (2, 2, 0)
        assert (quota.rent_on_demand, quota.total_cost - ours.total_cost) == (1536, 1536)
        assert (ours.experiments_done, ours.experiments, ours.undone_value) == (0, 1, 256)
        assert ours.own_busy == pytest.approx(128 * 9 / (256 * 24))


def ask(company, **changes):
    question = what_if_ask(WhatIf(**changes), by=company.planner)
    assert answer_next(timezone.now, iterations=ITERATIONS)
    assert not fresh(question).error
    return fresh(question).answer


def test_what_ifs_answer_without_touching_the_live_plan(company):
    company.submit(gpus=64, count=4, deadline="12:00")
    plan = company.plan()
    on_demand = company.cloud.pools.get(purchase="on_demand")
    rents = {
        "0.00": {"racks": 2, "racks_pool": company.pool},
        "1152.00": {"racks": -1, "racks_pool": company.pool},
        "1536.00": {"lost_site": company.north},
        "256.00": {"priced_pool": on_demand, "price_per_gpu_hour": Decimal(1)},
        "2304.00": {"demand_percent": 200},
        "384.00": {"daily_rent_budget": Decimal(400)},
    }
    for rent, change in rents.items():
        answer = ask(company, **change)
        assert (answer["baseline"]["rent"], answer["changed"]["rent"]) == ("768.00", rent)
    assert (Plan.objects.get(), ReplanRequest.objects.count(), Run.objects.count()) == (plan, 0, 0)


def test_more_budget_buys_more_work(company):
    company.submit("training", 256, 10, checkpointable=True)
    company.plan()
    rows = ask(company, compare_budgets=True)["budgets"]
    work = [row["work_today"] for row in rows]
    assert (work[0], work[-1], len(set(work)), work) == (0, 5120, 6, sorted(work))
    assert all(Decimal(row["rent_today"]) <= Decimal(row["budget"]) for row in rows[:-1])


def test_a_what_if_must_change_something(company):
    with pytest.raises(ValidationError, match="Change at least one thing"):
        what_if_ask(WhatIf(), by=company.planner)


def test_a_start_is_explained_by_what_holds_the_job_back(company):
    first, asked = company.submit(gpus=8, name="first"), company.submit(gpus=8, not_before="12:00")
    second = job_save(
        company.submit(gpus=8, deadline="13:15"), by=company.planner, related={"after": [first]}
    )
    put_off = company.submit(gpus=8)
    Job.objects.filter(pk=put_off.pk).update(held_until=local("10:15"))
    company.plan()
    assert [company.why(job).text for job in (first, second, asked, put_off)] == [
        "It starts today 09:15 on North H100, as soon as it can.",
        "It starts today 11:15 on North H100, after first has completed.",
        "It starts today 12:00 on North H100, its requested start.",
        "It starts today 10:15 on North H100, because its start was put off.",
    ]


def test_a_job_that_the_plan_does_not_move_to_freed_gpus_says_so_and_then_starts_on_them(company):
    blocker = company.submit(gpus=128, deadline="11:15")
    job = company.submit(gpus=128)
    company.plan()
    job_cancel(blocker, by=None, now=timezone.now())
    company.plan()
    assert company.why(job).text.startswith("It starts today 11:15 on North H100. There is room")
    company.work()
    assert fresh(job).state == "running"


def test_no_job_waits_for_a_lower_price_under_one_flat_price(company):
    company.pool.delete()
    jobs = [company.submit(gpus=8, hours=0.05, count=3).members.first(), company.submit(hours=1.1)]
    company.plan()
    for job in jobs:
        assert company.why(job).text.endswith("because no own pool suits it.")


def test_a_job_that_is_pinned_to_a_rented_pool_says_so(company):
    job, pool = company.submit(), company.cloud.pools.get(purchase="on_demand")
    job_pin(job, pool=pool, start=None, by=company.planner, now=timezone.now())
    company.plan()
    assert company.why(job).text.endswith("because a planner has pinned it there.")


def test_a_missing_exchange_rate_is_named_only_where_it_binds(company):
    Quote.objects.update(currency="USD")
    with pytest.raises(ValidationError, match="quoted in USD, for which there is no exchange rate"):
        company.submit(gpus=256)
    with pytest.raises(ValidationError, match="have at most 80 GB"):
        company.submit(min_memory_gb=141)
