from decimal import Decimal

from django.utils import timezone

from billing.selectors.runs import bill_of
from fleet.models import Commitment, Quote
from fleet.services.quotes import commitment_save
from planner.models import Run
from tests.billing.books import at, hours, tag
from tests.company import local, runs


def lines(run, side="actual"):
    charges = getattr(bill_of(Run.objects.get(pk=run.pk), timezone.now()).estimate, side)
    return {charge.kind: round(charge.amount, 4) for charge in charges}


def test_a_run_keeps_its_planned_estimate_and_its_frozen_price_without_the_surcharge(company):
    job = company.submit(gpus=256, hours=2, checkpointable=True, deadline="11:30")
    company.plan()
    company.go_to("10:00")
    company.quote("9.00", purchase="spot", valid_from=timezone.now())
    (run,) = runs(job)
    company.clock.move_to(run.starts_at + (run.ends_at - run.starts_at) * 3 / 4)
    company.report(job, "finished")
    company.go_to("13:00")
    price = run.tariff[0]["price_per_gpu_hour"]
    assert (lines(run, "planned"), lines(run)) == (
        {"gpu": 512 * Decimal(price)},
        {"gpu": 384 * Decimal(price)},
    )


def test_the_minimum_and_the_rounding_count(books):
    Quote.objects.update(min_billed_seconds=1800, billing_step_seconds=900)
    assert [lines(books.run(at(3), at(3) + seconds))["gpu"] for seconds in (60, 1801)] == [12, 18]


def test_disks_are_billed_running_and_stopped_and_a_network_volume_in_tiers(books):
    Quote.objects.update(
        storage_per_gb_month="0.10",
        stopped_storage_per_gb_month="0.20",
        network_storage_per_gb_month="0.07",
        large_network_storage_per_gb_month="0.05",
    )
    sizes = {"container_disk_gb": 730, "volume_disk_gb": 1460, "network_volume_gb": 730}
    last = books.run(0, 0, stays=[(at(3), at(3, 2)), (at(3, 5), at(3, 6))], fields=sizes)
    expected = {
        "gpu": "48",
        "container_disk": "0.2",
        "volume_disk": "0.4",
        "stopped_volume": "1.2",
        "network_volume": "0.35",
    }
    assert lines(runs(last.job)[0]) == {kind: Decimal(amount) for kind, amount in expected.items()}
    large = bill_of(books.run(at(5), at(5, 73), fields={"network_volume_gb": 3000}), timezone.now())
    assert [charge.amount for charge in large.estimate.actual[1:]] == [7, 10]


def test_a_commitment_covers_its_runs_and_copying_is_a_line(books):
    company = books.company
    Quote.objects.update(transfer_per_gb="0.02")
    copying = books.run(at(3), at(3, 1))
    Run.objects.update(copied_gb=500)
    assert lines(copying)["transfer"] == 10
    terms = {"starts_at": local("2026-02-10 00:00"), "ends_at": local("2026-02-20 00:00"), "num_gpus": 8}
    commitment_save(
        Commitment(
            name="Block", currency="EUR", site=company.cloud, gpu_type=company.h100, total_price=3840, **terms
        ),
        by=None,
    )
    assert lines(books.run(at(11), at(11, 5))) == {"gpu": 80, "cover": -80}


def test_a_run_says_whether_its_bill_had_the_expected_lines(books):
    Quote.objects.update(storage_per_gb_month="7.30")
    run = books.run(at(3), at(3, 4), fields={"volume_disk_gb": 100})
    books.bill(hours("a", at(3), at(3, 3), tags=tag(run)))
    assert [(check.label, check.verdict) for check in bill_of(run, timezone.now()).checks] == [
        ("GPU time", "24.0 of its 32.0 GPU hours are billed"),
        ("Storage", "No line of its machines has it"),
    ]
