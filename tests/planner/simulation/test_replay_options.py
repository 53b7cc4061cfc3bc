"""Buying and committing in a replay, full costs, and replays of a year."""

import io
import json
import random
from decimal import Decimal
from types import SimpleNamespace

import numpy as np
import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.core.management import CommandError, call_command
from django.utils import timezone

from core.slots import DAY, HOUR
from fleet.models import Commitment, GpuType
from fleet.services.quotes import commitment_save
from planner.models import IdleCost, Replay
from planner.simulation.charts import usage_chart
from planner.simulation.forms import ReplayForm
from planner.simulation.replay.assumptions import MAX_DAYS, Assumptions, ReplayConfig
from planner.simulation.replay.logs import Log, LoggedJob
from planner.simulation.replay.outcome import _by_hour
from planner.simulation.replay.run import replay
from planner.simulation.replays import play_next
from tests.company import local

# Too large for the company's 128 H100, so it rents for 256 * 2 * 3.00.
LOG = "submit,gpus,hours,kind\n0,256,2,finetune\n"
OWNING = 128 * 24 * 1.1


@pytest.fixture
def command(company, tmp_path):
    def run(*options):
        (path := tmp_path / "log.csv").write_text(LOG)
        call_command(
            "replay", path, "--days=1", "--estimate-error=0", *options, stdout=(out := io.StringIO())
        )
        return out.getvalue()

    return run


def test_the_commands_table_and_sentences_give_the_same_full_costs(command):
    report = command("--buy=128", "--commit=256")
    rows = {
        line.split()[0]: line.split()[1]
        for line in report.splitlines()
        if line.startswith(" ") and line.strip()
    }
    renting, buying, committing = OWNING + 1536, 2 * OWNING, OWNING + 256 * 24 * 1.8
    assert [rows[name] for name in ("optimize", "buy", "commit")] == [
        f"{cost:,.0f}" for cost in (renting, buying, committing)
    ]
    assert f"gpuplan costs €{renting:,.0f} in all" in report
    assert (
        f"128 H100 for €1.10 a GPU hour costs €{buying:,.0f} in all, €{buying - renting:,.0f} (37.5%) more"
        in report
    )
    assert "No idle cost is entered for H100" in report


def test_the_command_adds_any_type_at_a_new_or_a_known_site(command):
    buy = ("--buy=256", "--buy-type=b200", "--buy-site=Oslo", "--own-price=2")
    commit = ("--commit=256", "--commit-type=A100", "--commit-site=cloud", "--committed-price=1")
    answer = json.loads(command(*buy, *commit, "--json"))
    bought, committed = answer["fleets"].values()
    assert (bought["rent"], bought["full_cost"]) == (0, pytest.approx(OWNING + 256 * 24 * 2))
    assert (committed["rent"], committed["full_cost"]) == (0, pytest.approx(OWNING + 256 * 24))
    # A B200 is twice as fast as the log's H100, and an A100 half as fast.
    assert sum(bought["hourly"]["own"]) == pytest.approx(256, abs=0.2)
    assert sum(committed["hourly"]["rented"]) == pytest.approx(1024, abs=0.2)
    assert answer["verdict"][3].startswith("Buying 256 B200 at Oslo (a new site) for €2.00 a GPU hour")
    assert answer["verdict"][4].startswith("Committing to 256 A100 at Cloud for €1.00 a GPU hour")


def test_options_that_make_no_sense_are_refused_with_the_cause(command):
    for options, cause in [
        ("--buy-type=H100", "--buy: Say how many"),
        ("--buy=8 --buy-type=Z9", "--buy-type: There is no GPU type 'Z9' with a speed. Known: A100"),
        ("--buy=8 --buy-type=B200", "--own-price: Give the price of an hour of one B200"),
        ("--buy=8 --buy-site=cloud", "--buy-site: Cloud is a provider's site"),
        ("--commit=8 --commit-site=NORTH", "--commit-site: North is your own site"),
        ("--gpus=8 --commit=8 --commit-site=own", "Own is your own site"),
        (f"--days={MAX_DAYS + 1}", "--days"),
    ]:
        with pytest.raises(CommandError, match=cause):
            command(*options.split())


def test_the_fleets_idle_costs_and_commitments_count_in_every_row(company, command):
    IdleCost.objects.create(gpu_type=company.h100, ownership=Decimal("1.5"), power=Decimal("0.5"))
    # The replay is of 4 March. The commitments have 12 of their 36 hours in it.
    term = {"starts_at": local("00:00"), "ends_at": local("2026-03-04 12:00"), "total_price": Decimal(300)}
    for name in ("EUR", "USD"):
        what = {
            "name": name,
            "currency": name,
            "site": company.cloud,
            "gpu_type": company.h100,
            "num_gpus": 8,
        }
        commitment_save(Commitment(**what, **term), by=None)
    answer = json.loads(command("--json"))
    for row in answer["policies"].values():
        assert (row["owning_cost"], row["committed_cost"], row["full_cost"]) == (6144, 100, 6244 + 1536)
    notes = " ".join(answer["notes"])
    assert "leaves out the commitment USD" in notes and "end during the replay" in notes
    assert json.loads(command("--gpus=8", "--json"))["policies"]["tuned"]["committed_cost"] == 0


def test_the_api_adds_gpus_and_the_page_shows_their_full_cost(company):
    def ask():
        log = SimpleUploadedFile("log.csv", LOG.encode())
        fields = {"log": log, "days": 1, "buy": 256, "buy_type": "B200", "buy_site": "<Oslo>", "own_price": 2}
        made = company.api(company.planner).post("/api/v1/replays/", fields, format="multipart")
        return f"/replays/{made.json()['id']}/"

    address, browser = ask(), company.browser(company.planner)
    play_next(timezone.now)
    page, cost = browser.get(address).text, Replay.objects.get().answer["fleets"]["buy"]["full_cost"]
    assert f"€{cost:,.2f}" in page and f"costs €{cost:,.0f} in all" in page
    assert "Buy 256 B200 at &lt;Oslo&gt; (a new site)" in page and "<Oslo>" not in page
    assert "gpuplan costs €" in browser.get("/replays/").text
    address = ask()
    GpuType.objects.filter(name="B200").update(name="Other")
    play_next(timezone.now)
    assert "B200 has been renamed or deleted" in browser.get(address).text


def test_the_form_fills_in_only_a_price_that_was_given(db):
    assert ReplayForm()["own_price"].value() is None
    again = ReplayForm(like=ReplayConfig(buy_type="B200", assumptions=Assumptions(committed_price=2)))
    assert (again["own_price"].value(), again["committed_price"].value()) == (1.1, 2)


def test_a_job_that_fits_no_pool_is_named_as_a_cause_of_cost(db):
    log = Log([LoggedJob(0, HOUR, 16, kind="experiment")], [])
    answer = replay(log, ReplayConfig(gpus=8, days=1, buy=8), timezone.now())
    assert "No pool suits 1 job." in " ".join(answer["notes"])
    assert (answer["policies"]["optimize"]["finished"], answer["fleets"]["buy"]["finished"]) == (0, 1)


def test_a_replay_covers_a_year(db):
    jobs = [LoggedJob(day * DAY, 2 * HOUR, 16, kind="finetune") for day in (0, 200, MAX_DAYS - 1)]
    config = ReplayConfig(gpus=8, days=MAX_DAYS, assumptions=Assumptions(estimate_error=0))
    answer = replay(Log(jobs, []), config, timezone.now())
    for row in answer["policies"].values():
        assert (row["finished"], row["rent"]) == (3, 3 * 16 * 2 * 3)
        assert row["owning_cost"] == pytest.approx(8 * 1.1 * 24 * 366)
    hourly = {name: row["hourly"] for name, row in answer["policies"].items()}
    assert len(hourly["optimize"]["rented"]) == 24 * 366
    heading, *days = usage_chart(hourly, 8, 0).table
    assert (len(days), heading[2], days[200][0], days[200][2]) == (366, "optimize: rented", "Day 200", "1")


def test_hourly_use_is_the_mean_of_each_hours_seconds():
    rng, start, end = random.Random(1), 7 * DAY, 7 * DAY + 5 * HOUR
    runs, by_second = [], np.zeros(end - start)
    for begins in [start, start + HOUR, end - 1, *(rng.randrange(start, end) for _ in range(30))]:
        run = SimpleNamespace(
            start=begins, end=begins + rng.choice([0, 1, HOUR, 9999]), num_gpus=rng.randint(1, 99)
        )
        by_second[run.start - start : run.end - start] += run.num_gpus
        runs.append(run)
    assert _by_hour(runs, start, end) == by_second.reshape(-1, HOUR).mean(axis=1).round(1).tolist()
    assert _by_hour([], start, end) == [0] * 5
