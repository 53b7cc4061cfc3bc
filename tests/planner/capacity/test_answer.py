import json
from decimal import Decimal

import pytest
from django.core.management import CommandError, call_command
from django.utils import timezone

from core.imports.errors import Unreadable
from core.slots import DAY
from fleet.models import Commitment, GpuType, Provider
from fleet.services.quotes import commitment_save
from planner.capacity.answer import capacity_plan
from planner.models import IdleCost
from planner.simulation.replay.logs import LoggedJob
from tests.company import local
from tests.planner.capacity.cases import buy, daily_peak, flat, forecast, log_of, question, text_of

pytestmark = pytest.mark.usefixtures("company")
YEAR = 12 * 730


def answer(jobs, **fields):
    return capacity_plan(question(**fields), log_of(jobs), timezone.now())


@pytest.fixture
def command(tmp_path, capsys):
    def run(jobs, options):
        (log := tmp_path / "log.csv").write_text(text_of(jobs))
        call_command("capacity", str(log), *options.split())
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("jobs", "options", "expected"),
    [
        (flat(), "--gpus 16 --buy H100=1.5", {"H100": 48}),
        (flat(), "--gpus 16 --buy h100=3.5", {}),
        (daily_peak(), "--gpus 8 --buy H100=1.5", {"H100": 24}),
        (daily_peak(), "--gpus 0 --buy H100=0.3", {"H100": 96}),
        (flat(), "--gpus 64 --buy H100=1.5 --growth 100 --months 13", {"H100": 64}),
    ],
)
def test_the_command_gives_the_answers_worked_out_by_hand(command, jobs, options, expected):
    assert json.loads(command(jobs, f"{options} --spot-price 0 --json"))["best"]["buy"] == expected


def test_the_answer_has_full_costs_payback_cases_and_tipping_points():
    purchase = {"gpu_type": "H100", "price": 3 * 730 * 9.5, "life_months": 19}  # 1.50 an hour
    made = answer(flat(), gpus=16, own_price=1, purchases=[purchase])
    best, as_now = made["best"], made["as_now"]
    assert (best["total_cost"], as_now["total_cost"]) == (YEAR * (16 + 48 * 1.5), YEAR * (16 + 48 * 3))
    assert sum(month["total_cost"] for month in best["monthly"]) == pytest.approx(best["total_cost"])
    assert (best["upfront"], best["bound_after"]) == (48 * purchase["price"], 7 * 730 * 48 * 1.5)
    assert (best["steps"][0]["month"], best["payback_month"]) == ("2026-04-01", "2027-01-01")
    assert (best["utilization"], best["checked_cost"]) == (1, pytest.approx(best["total_cost"], rel=0.02))
    assert made["verdict"][0] == (
        "Buy 48 H100 in April 2026. In 12 months that costs €770,880, "
        "which is €630,720 (45\u202f%) less than going on as now."
    )
    low, high, falling = made["scenarios"]
    assert (low["utilization"], low["saving"]) == (0.75, YEAR * (32 * 3 - 48 * 1.5))
    assert (low["best_then"]["buy"], high["best_then"]["buy"]) == ({"H100": 32}, {"H100": 64})
    assert high["rent"] == YEAR * 16 * 3
    assert falling["as_now_cost"] == pytest.approx(
        YEAR * 16 + sum(730 * 48 * 3 * 0.75 ** (m / 12) for m in range(12))
    )
    # Renting 24 GPUs costs as much as owning 48: at a demand of 40, or at half the rent.
    assert [point["as_now_at"] for point in made["tipping_points"]] == [-40, None, -55, None]
    assert [point["other_plan_at"] for point in made["tipping_points"]] == [-10, 10, -55, None]


def test_payback_is_carried_past_the_last_month():
    made = answer(flat(8), months=3, purchases=[{"gpu_type": "H100", "price": 3 * 730 * 19.5}])
    assert made["best"]["payback_month"] == "2027-11-01"


def test_the_scheduler_overrules_gpus_that_no_job_fits():
    made = answer([LoggedJob(0, DAY, 64, kind="training")], **buy(max_gpus=32))
    assert (made["best"]["buy"], made["is_models_choice"]) == ({}, False)
    assert made["verdict"][0].startswith("Go on as now: none of the options pays.")
    (refused,) = made["alternatives"]
    assert refused["saving"] > 0 and refused["checked_cost"] > made["best"]["checked_cost"]


def test_the_own_fleet_has_its_recorded_costs_commitments_and_quotes(company):
    IdleCost.objects.create(gpu_type=company.h100, ownership=Decimal("0.8"), power=Decimal("0.1"))
    start = local("2026-04-01 00:00")
    terms = {"starts_at": start, "ends_at": local("2026-06-16 00:00"), "total_price": 16 * 2 * 76 * 24}
    held = Commitment(
        name="R", site=company.cloud, gpu_type=company.h100, num_gpus=16, currency="EUR", **terms
    )
    commitment_save(held, by=None)
    company.quote("2.00", product="few", max_gpus=8)
    made = forecast(flat(160), **buy(), gpus=None, months=4)
    costs = made.costs(())
    assert (costs.own / 730).tolist() == pytest.approx([128 * 0.9] * 4)
    assert (costs.committed / 730).tolist() == pytest.approx([32, 32, 16, 0])
    assert (costs.rent / 730).tolist() == pytest.approx([16 + 3 * rest for rest in (8, 8, 16, 24)])


def test_without_a_quote_a_price_is_asked_for(company):
    Provider.objects.update(is_allowed=False)
    with pytest.raises(Unreadable, match="No on-demand quote is valid for H100"):
        answer(flat(), **buy(), gpus=None)


def test_the_command_reads_a_question_file_and_reports_in_words(command, tmp_path):
    (path := tmp_path / "question.json").write_text(
        json.dumps({"gpus": 0, "months": 2} | buy(max_gpus=8)), "utf-8-sig"
    )
    text = command(flat(16), f"--question {path} --months 6 --commit H100=2:6 --spot-price 0")
    assert text.startswith(
        "Buy 8 H100 in April 2026; commit to 8 H100 for 6 months in April 2026. In 6 months"
    )
    assert "16 H100" in text and "No on-demand price was given" in text and "only 2 jobs in 1 day" in text
    assert "Go on as now" in text and "The advice holds even if rents are 300 % higher." in text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "at least one purchase"),
        ("--buy 64", "Write --buy as TYPE=PRICE"),
        ("--buy X9=1", "--buy X9=1: There is no GPU type “X9”"),
        ("--buy H100=nan", "--buy H100=nan: Enter a number"),
        ("--commit H100=2:0", "--commit H100=2:0: .* greater than or equal to 1"),
        ("--buy H100=1 --months 37", "--months: .* less than or equal to 36"),
        ("--question nowhere.json", "There is no file nowhere.json"),
    ],
)
def test_the_command_names_what_is_wrong(command, options, message):
    with pytest.raises(CommandError, match=message):
        command(flat(), options)


def test_a_busier_last_week_is_pointed_out_and_can_be_planned_for():
    jobs = [LoggedJob(0, 7 * DAY, 8), LoggedJob(7 * DAY, 7 * DAY, 24)]
    assert answer(jobs, **buy(2), months=1)["notes"][-1].startswith("The last week's demand was 150\u202f%")
    again = answer(jobs, **buy(2), months=1, demand_percent=200, on_demand_price=3)
    assert (again["best"]["monthly"][0]["mean_gpus"], again["notes"]) == (32, [])


def test_a_plan_that_allows_for_gaps_is_checked(company):
    """The model adds 64 GPUs to 128, for two jobs of 96. Only one job fits, so half the capacity is used."""
    GpuType.objects.filter(name="H200").update(speed=company.h100.speed)
    purchase = {"gpu_type": "H200", "hourly_price": 1, "unit_gpus": 32}
    made = answer([LoggedJob(0, DAY, 96, kind="training")] * 2, gpus=128, months=1, purchases=[purchase])
    assert (made["best"]["buy"], made["is_models_choice"]) == ({"H200": 2 * 192 - 128}, False)


def test_the_headline_says_when_the_model_is_far_off():
    """The model lets a job of 64 use the 32 own GPUs. The scheduler rents all 64."""
    made = answer([LoggedJob(0, DAY, 64, kind="training")], **buy(4), gpus=32, months=1, own_price=1)
    assert made["best"]["gap"] == pytest.approx((32 + 64 * 3) / (32 + 32 * 3) - 1, abs=0.05)
    assert "far off here. By the scheduler it costs €16" in made["verdict"][0]


def test_a_resale_above_all_costs_is_told_as_such(company):
    retirement = {"pool": company.pool.slug, "hourly_saving": 2, "resale_price": 5000}
    made = answer(flat(8), gpus=None, months=1, retirements=[retirement])
    assert made["best"]["total_cost"] == 8 * 3 * 730 - 128 * 5000
    assert "costs −€622,480, after the resale, which is €809,360 less" in made["verdict"][0]
    assert any("counts at €2.00 an hour" in note for note in made["notes"])


def test_processes_give_the_same_answer_as_a_thread(monkeypatch):
    in_thread = answer(daily_peak(), **buy(), months=1)
    monkeypatch.setattr("planner.capacity.answer.EXACT_JOBS", 0)
    assert answer(daily_peak(), **buy(), months=1) == in_thread
