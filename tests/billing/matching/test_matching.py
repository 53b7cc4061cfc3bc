import json
import random
from dataclasses import replace
from datetime import date
from decimal import Decimal

import pytest
from django.core.exceptions import ValidationError
from django.utils import timezone

from billing.models import BillRule, Match
from billing.selectors.disputes import dispute_rows, disputes_on
from billing.selectors.invoices import machines_of, waterfall
from billing.services.decisions import quote_from
from billing.states import Flag
from core.services import audit
from core.slots import HOUR, instant, to_datetime
from fleet.models import ExchangeRate, Quote
from gpuplan.demo.focus import BillLine, cut
from gpuplan.demo.history import record_history
from planner.models import Rental, Run
from planner.runs.rentals import rental_save
from tests.billing.books import at, charge, hours, tag
from tests.company import fresh

SPOT = {"price": "9.6", "pricing": "Dynamic"}


def disk(resource, start, end, **fields):
    return list(
        cut(
            BillLine(
                start, end, "Volume disk", Decimal(1000), Decimal("0.001"), "GB-Hours", resource, **fields
            )
        )
    )


def rent(books, resource, start, end, runs=(), **fields):
    times = {"started_at": to_datetime(start), "released_at": to_datetime(end)}
    rental = Rental(provider=books.company.cloud.provider, resource_id=resource, **times, **fields)
    return rental_save(rental, by=None, related={"runs": runs})


def a_month(books, chance, size):
    """Runs, and the right lines for each of their machines. A third carries no tag, and some are recorded."""
    teams, past = [books.company.language, books.company.vision], []
    for _ in range(size):
        start = at(1) + chance.randrange(24 * 24 * 60) * 60
        end = start + chance.randrange(200, 900) * 60
        size, purchase = chance.choice([8, 8, 16, 32]), chance.choice(["spot", "on_demand"])
        past.append(
            books.past(
                start, end, size, purchase, chance.choice(teams), overrun_seconds=chance.choice([0, 600])
            )
        )
    machines = {}
    for run in record_history(past):
        way, span = chance.choice(["tag", "rental", "time"]), (instant(run.starts_at), instant(run.ends_at))
        for index in range(run.num_gpus // 8):
            name, fields = f"vm-{run.pk}-{index}", SPOT if run.pool.purchase == "spot" else {}
            machines[name] = (run, way, hours(name, *span, tags=tag(run) * (way == "tag"), **fields))
            if way == "rental":
                rent(books, name, *span, [run])
    return machines


def planted(flag, name, run, lines):
    end = instant(run.ends_at)
    return {
        Flag.RATE: lambda: [replace(line, price=line.price * Decimal("1.2")) for line in lines],
        Flag.SPOT: lambda: [replace(line, price=Decimal(24), pricing="Standard") for line in lines],
        Flag.UNIT: lambda: [replace(line, quantity=line.quantity * 60) for line in lines],
        Flag.AFTER_RELEASE: lambda: list(
            cut(replace(lines[1], start=instant(run.starts_at), end=end + 2 * HOUR))
        ),
        Flag.STOPPED_STORAGE: lambda: [*lines, *disk(name, end + 2 * HOUR, end + 30 * HOUR)],
        Flag.DUPLICATE: lambda: [*lines, lines[1]],
    }[flag]()


@pytest.mark.parametrize("seed", range(3))
def test_every_planted_fault_is_found_and_named_and_nothing_else(books, seed):
    chance = random.Random(seed)
    machines, faults = a_month(books, chance, 120), set()
    for flag in [*Flag] * 3:
        fitting = [
            name
            for name, (run, _, _) in machines.items()
            if name not in dict(faults) and (flag != Flag.SPOT or run.pool.purchase == "spot")
        ]
        run, way, lines = machines[name := chance.choice(fitting)]
        machines[name] = (run, way, planted(flag, name, run, lines))
        faults.add((name, flag))
    lines = [line for _, _, lines in machines.values() for line in lines]
    lines += [
        charge("VAT", 900, category="Tax"),
        charge("Goodwill", -50, category="Credit"),
        charge("DNS", 7),
    ]
    chance.shuffle(lines)
    invoice = books.bill(lines)
    assert set(books.flags(invoice)) == faults
    assert set(
        machines_of(books.result(invoice)).filter(status="review").values_list("label", flat=True)
    ) == set(dict(faults))
    assert books.parts(invoice)["outside"] == 7
    labels = dict(books.result(invoice).subjects.values_list("key", "label"))
    assert {(labels[key], run_id) for key, run_id in Match.objects.values_list("subject_key", "run")} == {
        (name, run.pk) for name, (run, _, _) in machines.items()
    }


@pytest.mark.parametrize("seed", range(20))
def test_the_waterfall_and_the_chargeback_add_up_whatever_is_billed(books, seed):
    chance = random.Random(seed)
    ExchangeRate.objects.create(day=date(2026, 2, 2), currency="USD", per_euro=Decimal("1.0837"))
    books.run(at(1, -3), at(1, 2)), books.run(at(28, 20), at(28, 30), is_confirmed=False)
    lines = [line for _, _, each in a_month(books, chance, 8).values() for line in each]
    spoilers = [
        lambda line: [],
        lambda line: [line, line],
        lambda line: [replace(line, price=Decimal(chance.randrange(-(10**9), 10**11)) / 7**11)],
        lambda line: [replace(line, quantity=line.quantity * chance.choice([0, 3, 3600]))],
        lambda line: [replace(line, resource=chance.choice(["", "stray"]), tags="")],
        lambda line: [
            replace(
                line, start=line.start - (shift := chance.randrange(99) * HOUR), end=line.end - shift // 2
            )
        ],
        lambda line: [replace(line, unit=chance.choice(["GB", "Minutes", ""]), pricing="Committed")],
        lambda line: [
            line,
            replace(line, description=chance.choice(["Disk", "Data transfer", "Licence"]), unit="GB"),
        ],
        lambda line: [replace(line, category=chance.choice(["Tax", "Credit", "Purchase"]))],
        *[lambda line: [line]] * chance.choice([1, 10, 50]),
    ]
    invoice = books.bill(
        [each for line in lines for each in chance.choice(spoilers)(line)],
        currency=chance.choice(["EUR", "USD"]),
    )
    assert books.parts(invoice)["estimate"] > 0
    *steps, last = waterfall(books.result(invoice))
    assert sum(step.own for step in steps) == last.own
    assert sum(books.chargeback(invoice.month).values()) == round(invoice.total + Decimal("1e-20"), 2)


def test_each_difference_lands_in_its_own_part(books):
    longer, dearer = books.run(at(2), at(2, 3), overrun_seconds=HOUR), books.run(at(3), at(3, 2))
    idle = books.run(at(4, 1), at(4, 2))
    books.run(at(27), at(27, 4))
    rent(books, "c", at(4), at(4, 4), [idle])
    invoice = books.bill(
        [
            *hours("a", at(2), at(2, 3), tags=tag(longer)),
            *disk("a", at(2), at(2, 3)),
            charge("Data transfer out", 5, resource="a", unit="GB"),
            *hours("b", at(3), at(3, 2), "25", tags=tag(dearer)),
            *hours("c", at(4), at(4, 4)),
            *hours("d", at(9), at(9, 5)),
            charge("Savings Plan", 300, category="Purchase"),
            charge("VAT", 40, category="Tax"),
            charge("Queue", 11),
        ]
    )
    assert books.parts(invoice) == {
        "estimate": (2 + 2 + 1 + 4) * 24,
        "hours": 24,
        "idle": 72,
        "rate": 2,
        "storage": 3,
        "transfer": 5,
        "commitments": 300,
        "tax_and_credits": 40,
        "never_run": 120,
        "unbilled": -96,
        "outside": 11,
    }
    assert sorted(Match.objects.values_list("rule", flat=True)) == ["resource", "tag", "tag"]


def test_a_moved_exchange_rate_is_the_currency_part_and_no_flag(books):
    for day, rate in ((2, "1.2"), (27, "1.0")):
        ExchangeRate.objects.create(day=date(2026, 2, day), currency="USD", per_euro=Decimal(rate))
    Quote.objects.update(currency="USD")
    books.run(at(3), at(3, 10))
    invoice = books.bill(hours("a", at(3), at(3, 10)), currency="USD")
    own = {step.key: step.own for step in waterfall(books.result(invoice)) if step.own}
    assert (own, books.flags(invoice)) == ({"estimate": 200, "currency": 40, "invoice": 240}, {})
    assert "27 Feb" in books.result(invoice).conversion or "2026-02-27" in books.result(invoice).conversion


def test_a_run_spans_two_invoices(books):
    run = books.run(at(28, 22), at(28, 27), is_confirmed=False)
    february = books.bill(hours("a", at(28, 22), at(28, 24)))
    assert (books.parts(february), fresh(run).is_billed) == ({"estimate": 48}, False)
    march = books.bill(hours("a", at(28, 24), at(28, 27)), month=3)
    assert (books.parts(march), fresh(run).is_billed) == ({"estimate": 72}, True)


def test_one_line_covers_the_runs_of_two_teams(books):
    books.run(at(3, 1), at(3, 4)), books.run(at(3, 9), at(3, 10), team=books.company.vision)
    invoice = books.bill([BillLine(at(3), at(4), "H100", Decimal(32), Decimal(3), "GPU hours")])
    assert books.payers(invoice) == {"Language": 72, "Vision": 24}


def test_a_machine_that_fits_two_teams_alike_waits_for_an_admin(books):
    books.run(at(3), at(3, 4))
    second = books.run(at(3), at(3, 4), team=books.company.vision)
    invoice = books.bill(hours("a", at(3), at(3, 4)))
    assert books.payers(invoice) == {"In review": 96}
    books.decide(invoice, "a", run_ids=[second.pk])
    assert (books.payers(invoice), Match.objects.get().rule) == ({"Vision": 96}, "admin")


def test_decisions_survive_a_reissue_unless_more_is_flagged(books):
    company, lines = books.company, hours("split", at(9), at(9, 10))
    for day in (3, 4, 5):
        lines += hours(f"vm-{day}", at(day), at(day, 4), "30", tags=tag(books.run(at(day), at(day, 4))))
    invoice = books.bill(lines)
    with pytest.raises(ValidationError, match="add up to 90"):
        books.decide(invoice, "split", shares={company.language: Decimal(90)})
    books.decide(invoice, "split", shares={company.language: Decimal(25), company.vision: Decimal(75)})
    books.decide(invoice, "vm-3", status="accepted")
    books.decide(invoice, "vm-4", status="disputed", comment="Not the quoted price")
    books.decide(invoice, "vm-5", status="accepted")
    again = books.bill(
        [replace(line, price=Decimal(34)) if line.resource == "vm-5" else line for line in lines]
    )
    assert books.payers(again) == {
        "Language": 60 + 120 + 96 + 96,
        "Vision": 180,
        "Disputed": 24,
        "In review": 40,
    }
    (row,) = dispute_rows(disputes_on(again))
    assert (row[3], row[7], *row[10:13]) == (
        "vm-4",
        "Rate above the quote",
        24,
        "EUR",
        "Not the quoted price",
    )


@pytest.mark.parametrize(("price", "cause"), [("192", "for each GPU"), ("1440", "by the minute")])
def test_a_price_for_the_wrong_unit_is_named(books, price, cause):
    books.run(at(3), at(3, 1))
    (finding,) = books.machine(books.bill(hours("a", at(3), at(3, 1), price)), "a").findings
    assert (finding["flag"], Decimal(finding["amount"])) == ("unit", int(price) - 24)
    assert cause in finding["text"]


def test_the_tolerance_decides_what_is_flagged(books):
    books.run(at(3), at(3, 10))
    invoice = books.bill(hours("a", at(3), at(3, 10), "25"))
    assert books.flags(invoice) == {("a", "rate"): 10}
    books.company.api(books.company.admin).patch("/api/v1/tolerances/", {"rate_percent": 5}, format="json")
    assert books.flags(invoice) == {}


def test_without_runs_rules_give_chargeback_and_quotes_check_rates(books):
    invoice = books.bill(
        [
            *hours("a", at(3), at(3, 10), "32", tags='{"Project": "eyes"}'),
            *hours("b", at(3), at(3, 1), tags='{"env": "games"}'),
            charge("Bucket", 9, service="Object store"),
        ]
    )
    for rule in (
        BillRule(field="tag", value="project=ey*", team=books.company.vision),
        BillRule(field="tag", value="env=games", effect="exclude"),
    ):
        audit.save(rule, by=None)
    assert books.flags(invoice) == {("a", "rate"): 80}
    assert books.payers(invoice) == {"Vision": 240, "In review": 80, "Outside gpuplan": 33}


def test_a_quote_made_from_one_bill_checks_the_next(books):
    invoice = books.bill(hours("a", at(3), at(3, 10), "16", region="far-1"), provider="Newco")
    quote = quote_from(books.machine(invoice, "a"), by=None, now=timezone.now())
    assert (quote.price_per_gpu_hour, quote.gpu_type.name, quote.site.is_allowed) == (2, "H100", False)
    march = books.bill(hours("b", at(1, 0, 3), at(1, 2, 3), "20", region="far-1"), provider="Newco", month=3)
    assert books.flags(march) == {("b", "rate"): 8}


def test_assumed_money_stands_apart_until_a_bill_bears_it_out(books):
    billed, unbilled = (books.run(at(day), at(day, 2), is_confirmed=False) for day in (3, 5))
    invoice = books.bill(hours("a", at(3), at(3, 2)))
    assert (books.result(invoice).assumed, books.payers(invoice)) == (48, {"Language": 48})
    assert list(Run.objects.filter(is_billed=True)) == [billed]
    books.bill(hours("b", at(5), at(5, 2)), earlier="replace")
    assert list(Run.objects.filter(is_billed=True)) == [unbilled]


def runpod(books, *rows):
    records = [
        {"podId": "pod", "time": time, "amount": amount, "timeBilledMs": hours * 3_600_000}
        for time, amount, hours in rows
    ]
    return books.upload(json.dumps(records), provider="Cloudco", currency="EUR")


@pytest.mark.parametrize(
    "columns", ["Hours,Amount\n2026-02-02,H100,vm,10,300", "Amount\n2026-02-02,H100,vm,300"]
)
def test_an_overcharge_is_found_though_the_bill_gives_no_size_or_no_hours(books, columns):
    books.run(at(2), at(2, 10))
    invoice = books.upload(f"Date,Description,Instance,{columns}\n", provider="Cloudco", currency="EUR")
    assert books.flags(invoice) == {("vm", "rate"): 60}


def test_a_pods_weekly_amount_with_its_disks_inside_is_right(books):
    Quote.objects.update(storage_per_gb_month="0.10")
    books.run(at(2), at(6), gpus=1, fields={"volume_disk_gb": 730})
    invoice = runpod(books, ("2026-02-02 00:00:00", 297.6, 96))
    assert (books.flags(invoice), books.parts(invoice)) == ({}, {"estimate": Decimal("297.60")})


def test_idle_hours_are_checked_and_a_flag_is_held_back_from_the_team_that_it_is_about(books):
    books.run(at(3, 2), at(3, 6)), books.run(at(3, 6), at(3, 10), team=books.company.vision)
    invoice = books.bill([*hours("vm", at(3, 2), at(3, 6)), *hours("vm", at(3, 6), at(3, 10), "77")])
    assert books.payers(invoice) == {"Language": 96, "Vision": 96, "In review": 212}
    marked = tag(books.run(at(2, 10, 3), at(2, 12, 3)))
    lines = [
        *hours("m", at(2, 0, 3), at(2, 10, 3), "30", tags=marked),
        *hours("m", at(2, 10, 3), at(2, 12, 3), tags=marked),
    ]
    assert books.flags(books.bill(lines, month=3)) == {("m", "rate"): 60}


def test_lines_that_last_months_bill_had_are_duplicates(books):
    books.bill(lines := hours("vm", at(28, 20), at(28, 24)))
    assert books.flags(books.bill(lines, month=3, earlier="add")) == {("vm", "duplicate"): 96}


def test_a_resized_instance_is_two_machines_and_a_discount_counts_in_its_rate(books):
    books.run(at(3), at(3, 4))
    lines = [
        *hours("i", at(2), at(2, 2), "1", "g5.xlarge"),
        *hours("i", at(3), at(3, 4), "30", "p5.48xlarge"),
    ]
    invoice = books.bill(lines)
    assert books.payers(invoice) == {"Language": 96, "In review": 24, "Without a team": 2}
    discounted = [*lines[2:], charge("Discount", -24, category="Credit", resource="i")]
    assert books.flags(books.bill(discounted, earlier="replace")) == {}
