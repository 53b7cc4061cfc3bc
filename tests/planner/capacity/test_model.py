import random
from dataclasses import replace
from itertools import product

import pytest

from core.imports.errors import Unreadable
from core.slots import DAY, HOUR
from fleet.models import GpuType
from planner.capacity.optimizer import best_steps
from planner.capacity.options import Step
from planner.simulation.replay.logs import LoggedJob
from tests.planner.capacity.cases import buy, commit, daily_peak, flat, forecast, steps

pytestmark = pytest.mark.usefixtures("company")


@pytest.mark.parametrize(
    ("jobs", "asked", "expected"),
    [
        (flat(days=28), buy(), [(0, "buy", 64)]),
        (flat(), buy() | {"gpus": 16}, [(0, "buy", 48)]),
        (flat(), buy() | {"gpus": 64}, []),
        (flat(), buy(3.01), []),
        (flat(), buy(3), []),
        # The peak is there for 25 % of the time, so owning it pays below 0.75.
        (daily_peak(28), buy(0.76), [(0, "buy", 32)]),
        (daily_peak(28), buy(0.74), [(0, "buy", 96)]),
        # A second rack would be a third used, and needs half.
        (flat(), buy(unit_gpus=48), [(0, "buy", 48)]),
        (flat(), buy(1.4, unit_gpus=40), [(0, "buy", 80)]),
        (flat(), buy(max_gpus=30), [(0, "buy", 24)]),
        (flat(), buy(max_gpus=32) | commit(), [(0, "buy", 32), (0, "commit", 32)]),
        (flat(), buy(life_months=6), [(0, "buy", 64), (6, "buy", 64)]),
        (flat(), buy(delivery_months=6) | commit(term_months=6), [(0, "buy", 64), (0, "commit", 64)]),
        (flat(), commit() | {"months": 24}, [(0, "commit", 64), (12, "commit", 64)]),
    ],
)
def test_the_plan_is_the_one_worked_out_by_hand(jobs, asked, expected):
    assert steps(jobs, **asked) == expected


@pytest.mark.parametrize("delivery", [0, 3])
def test_under_growth_each_node_arrives_in_the_month_in_which_it_is_half_used(delivery):
    wanted = [int((64 * 2 ** (month / 12) + 4) // 8) * 8 for month in range(delivery, 24)]
    added = [
        (month, "buy", now - before)
        for month, (now, before) in enumerate(zip(wanted, [0, *wanted], strict=False))
    ]
    found = steps(flat(), **buy(delivery_months=delivery), growth=100, months=24)
    assert found == [step for step in added if step[2]]


def test_only_the_named_team_grows():
    jobs = flat(32, team="Vision") + flat(32, team="Speech")
    made = forecast(jobs, **buy(), months=13, teams=[{"team": "vision", "growth": 100}])
    assert [made.curves[month].mean for month in (0, 12)] == pytest.approx([64, 96])
    with pytest.raises(Unreadable, match=r"no jobs of the team “Visoin”\. Its teams are Speech and Vision"):
        forecast(jobs, **buy(), teams=[{"team": "Visoin", "growth": 100}])


@pytest.mark.parametrize(
    ("start", "months", "expected"),
    [(4, 9, [(3, "commit", 32)]), (4, 7, []), (11, 12, [(10, "commit", 32)]), (11, 3, [])],
)
def test_a_year_is_signed_for_a_project_that_fills_two_thirds_of_it(start, months, expected):
    project = {"name": "New", "gpus": 32, "from_month": start, "months": months}
    found = steps(flat(), **commit(), gpus=64, projects=[project])
    assert [step[1:] for step in found] == [step[1:] for step in expected]
    assert all(start - 1 - (12 - months) <= month <= start - 1 for month, *_ in found)


def test_a_faster_gpu_counts_by_its_speed(company):
    GpuType.objects.filter(name="B200").update(speed=2 * company.h100.speed)
    options = [{"gpu_type": "H100", "hourly_price": 1.5}, {"gpu_type": "B200", "hourly_price": 2.9}]
    assert steps(flat(), purchases=options) == [(0, "buy", 32)]


def test_falling_rents_make_a_purchase_a_loss():
    assert steps(flat(), **buy(2), months=24, rent_trend=-10) == [(0, "buy", 64)]
    assert steps(flat(), **buy(2), months=12, rent_trend=-40) == []


def test_a_price_is_written_off_with_power_space_and_interest():
    purchase = {"gpu_type": "H100", "price": 24_000, "kilowatts": 1.5, "space_price": 100}
    made = forecast(flat(8), purchases=[purchase], power_price=0.2, interest=10)
    costs, running = made.costs((Step(0, 0, 1),)), 1.5 * 0.2 * 730 + 100
    assert costs.own.tolist() == pytest.approx([8 * (24_000 / 48 + 24_000 / 2 * 0.1 / 12 + running)] * 12)
    assert costs.payments.tolist() == pytest.approx([8 * (24_000 + running)] + [8 * running] * 11)


def test_jobs_without_checkpoints_pay_for_on_demand_gpus():
    def hourly_rent(kind):
        made = forecast([LoggedJob(0, DAY, 8, kind=kind)], **buy(), spot_price=1)
        return made.costs(()).total / 12 / 730 / 8

    assert (hourly_rent("training"), hourly_rent("finetune")) == pytest.approx((1.15, 3))


@pytest.mark.parametrize(
    ("gpus", "retirement", "expected"),
    [
        (128, {"hourly_saving": 0.5}, []),
        (16, {"hourly_saving": 0.5}, [(0, "retire", 128)]),  # 64 an hour, against a rent of 48
        (128, {"hourly_saving": 0.5, "by_month": 5}, [(4, "retire", 128)]),
    ],
)
def test_a_pool_is_retired_when_it_pays_or_must_be(company, gpus, retirement, expected):
    asked = {"gpus": None, "retirements": [{"pool": company.pool.slug} | retirement]}
    assert steps(flat(gpus), **asked) == expected


@pytest.mark.parametrize("seed", range(8))
def test_no_plan_is_cheaper_than_the_models(seed):
    rng = random.Random(seed)
    jobs = [
        LoggedJob(rng.randrange(2 * DAY), rng.randrange(HOUR, DAY), rng.choice([1, 2, 4])) for _ in range(20)
    ]
    options = buy(rng.uniform(0.5, 2), delivery_months=seed % 2) | commit(rng.uniform(1, 2), term_months=1)
    made = forecast(jobs, **options, months=2, growth=300, rent_trend=-50, spot_price=1.5)
    places = [(0, 0), (0, 1), (1, 1)] + [(1, 0)] * (1 - seed % 2)
    plans = (
        tuple(Step(*place, number) for place, number in zip(places, units, strict=True))
        for units in product(range(4), repeat=len(places))
    )
    assert (
        made.costs(best_steps(replace(made, curves=made.curves[:2]))).total
        <= min(made.costs(each).total for each in plans) * 1.001
    )
