"""What an edit or a new time zone keeps of recurring jobs and inference profiles."""

import random
from datetime import timedelta
from decimal import Decimal
from importlib import import_module
from pkgutil import iter_modules

import pytest
from django.apps import apps
from django.utils import timezone

from core.models import Installation
from core.services import audit
from core.slots import SLOT, instant
from fleet.models import Window
from planner import migrations
from planner.jobs.services import job_cancel, job_save
from planner.models import Job, Run
from planner.plans.overrides import job_pin
from planner.sharing.autoscaling import blocks_of
from tests.company import fresh, local, runs

TOMORROW = "2026-03-04"


def edit(company, job, related=None, **fields):
    job = fresh(job)
    vars(job).update(fields)
    return job_save(job, by=company.planner, related=related)


def move_to(company, zone):
    installation = Installation.load()
    installation.time_zone = zone
    audit.save(installation, by=company.admin)


def cancel(company, job):
    job_cancel(job, by=company.lead, now=timezone.now())


def nightly(company, cron="0 22 * * *"):
    return company.submit("batch", 8, 0.25, deadline=None, cron=cron, due_hours=4)


def coming(series):
    return [job.not_before for job in series.members.filter(state="waiting").order_by("not_before")]


@pytest.mark.parametrize(
    ("change", "left"),
    [
        ({"gpus": 16}, f"{TOMORROW} 22:00"),
        ({"cron": "30 23 * * *"}, f"{TOMORROW} 23:30"),
        ({"time_zone": "Europe/London"}, f"{TOMORROW} 23:00"),
    ],
)
def test_a_cancelled_night_stays_cancelled_after_an_edit(company, change, left):
    series = nightly(company)
    cancel(company, series.members.earliest("not_before"))
    edit(company, series, **change)
    assert coming(series) == [local(left)]
    assert series.members.get(state="waiting").gpus == fresh(series).gpus


def test_a_cancelled_night_that_moves_past_midnight_is_not_added_by_the_new_day(company):
    series = nightly(company)
    cancel(company, series.members.latest("not_before"))
    edit(company, series, cron="0 1 * * *")
    company.go_to(f"{TOMORROW} 00:05")
    assert coming(series) == [local(f"{TOMORROW} 01:00")]
    company.go_to("2026-03-05 00:05")
    assert coming(series)[1:] == [local("2026-03-06 01:00")]


def test_a_cancelled_time_far_ahead_holds_up_no_other(company):
    series = nightly(company, "0 22 * * 0")
    cancel(company, series.members.get())
    edit(company, series, cron="0 22 * * *")
    company.go_to(f"{TOMORROW} 00:05")
    assert coming(series) == [local(f"2026-03-0{day} 22:00") for day in (3, 4, 5)]


def test_a_night_that_has_run_does_not_run_again_but_an_added_time_does(company):
    series = nightly(company)
    company.plan()
    company.go_to("22:40")
    edit(company, series, cron="0 23 * * *")
    assert coming(series) == [local(f"{TOMORROW} 23:00")]
    edit(company, series, cron="0 22,23 * * *")
    assert coming(series) == [local(at) for at in ("23:00", f"{TOMORROW} 22:00", f"{TOMORROW} 23:00")]


def test_a_night_keeps_its_pin_and_its_followers(company):
    series = nightly(company)
    night = series.members.earliest("not_before")
    job_pin(night, pool=company.pool, start=local("23:00"), by=company.planner, now=timezone.now())
    follower = edit(company, company.submit("experiment", 8, 1), {"after": [night]})
    edit(company, series, gpus=16)
    placement = company.plan().placements[night.pk]
    assert (placement.start, placement.num_gpus) == (instant(local("23:00")), 16)
    assert list(follower.after.all()) == [night]


def test_a_new_time_zone_revives_no_night_loses_none_and_is_not_blocked_by_a_follower(company):
    skipped, overtaken = nightly(company), nightly(company, "30 9 * * *")
    cancel(company, skipped.members.earliest("not_before"))
    edit(company, company.submit("experiment", 8, 1), {"after": [overtaken.members.latest("not_before")]})
    move_to(company, "Europe/Helsinki")
    assert coming(skipped) == [local(f"{TOMORROW} 21:00")]
    assert coming(overtaken) == [local("09:30"), local(f"{TOMORROW} 08:30")]


def flat(gpus):
    return [{"from": "00:00", "gpus": gpus}]


def serving(company, profile, **fields):
    """It has run since 09:15, and it is 10:05."""
    service = company.submit("inference", None, None, profile=profile, **fields)
    company.plan()
    company.go_to("10:05")
    return service


def held(service, since, until):
    """The GPUs that it had in each slot."""
    stays = Run.objects.filter(job__group=service)
    return [
        sum(run.num_gpus for run in stays if instant(run.starts_at) <= at < instant(run.ends_at))
        for at in range(instant(local(since)), instant(local(until)), SLOT)
    ]


def test_a_raised_profile_keeps_its_gpus_until_there_is_room_for_more(company):
    company.submit("training", 96, 1.5)
    service = serving(company, flat(32))
    edit(company, service, profile=flat(64))
    company.plan()
    company.go_to("11:30")
    assert held(service, "10:00", "11:15") == [32, 32, 32, 64, 64]


def test_a_raised_profile_keeps_its_gpus_in_the_next_block_too(company):
    company.submit("training", 96, 100)
    service = serving(company, [*flat(32), {"from": "11:00", "gpus": 16}])
    edit(company, service, profile=flat(64))
    company.plan()
    company.go_to("11:45")
    assert min(held(service, "10:00", "11:00")) == 32 and min(held(service, "11:00", "11:30")) >= 16


def test_a_raise_that_fits_the_replicas_it_has_takes_no_more(company):
    service = serving(company, flat(30), gpu_step=8)
    edit(company, service, profile=flat(32))
    company.plan()
    company.go_to("11:00")
    assert held(service, "10:00", "10:45") == [32] * 3


def test_a_lowered_profile_stays_on_its_nodes_even_before_a_new_plan(company):
    service = serving(company, flat(64))
    edit(company, service, profile=flat(24))
    company.go_to("10:45")
    assert held(service, "10:00", "10:45") == [64, 24, 24]
    before, after = ({node for node, _ in run.placed} for run in Run.objects.order_by("pk"))
    assert after < before
    assert sorted(each.num_gpus for each in company.plan().placements.values()) == [24, 24]


@pytest.mark.parametrize(
    "change", [{"profile": [*flat(32), {"from": "18:00", "gpus": 8}]}, {"cost_ceiling": Decimal(5)}]
)
def test_an_edit_that_leaves_the_present_block_alone_does_not_restart_it(company, change):
    service = serving(company, flat(32))
    edit(company, service, **change)
    company.plan()
    company.go_to("18:30")
    assert Run.objects.earliest("starts_at").ends_at >= local("18:00")
    assert held(service, "17:45", "18:15") == [32, 8 if "profile" in change else 32]


def test_a_profile_leaves_a_site_that_it_no_longer_names(company):
    service = serving(company, flat(32))
    edit(company, service, {"sites": [company.cloud]})
    company.plan()
    company.go_to("10:45")
    assert held(service, "10:00", "10:45") == [32] * 3
    assert Run.objects.get(state="running").pool.site == company.cloud


def test_the_autoscaler_is_given_a_raised_block_whole(company):
    service = serving(company, flat(32))
    edit(company, service, profile=flat(48))
    company.plan()
    assert [(block.gpus, block.pool) for block in blocks_of(fresh(service), timezone.now())] == [
        (48, company.pool)
    ]


def test_a_cancelled_block_stays_cancelled(company):
    service = serving(company, flat(32))
    for day in (TOMORROW, "2026-03-09"):
        cancel(company, service.members.get(not_before=local(f"{day} 00:00")))
    edit(company, service, profile=flat(48))
    company.go_to(f"{TOMORROW} 00:05")
    assert sorted({at.astimezone(Installation.load().zone).day for at in coming(service)}) == [5, 6, 7, 8, 10]


def test_a_profile_follows_a_new_time_zone_at_once_and_without_a_gap(company):
    service = serving(company, [{"from": "06:00", "gpus": 32}, {"from": "12:00", "gpus": 0}])
    move_to(company, "Europe/London")
    company.plan()
    company.go_to("14:00")
    assert held(service, "10:00", "13:15") == [32] * 12 + [0]
    assert coming(service) == [local(f"2026-03-0{day} 07:00") for day in range(4, 10)]


@pytest.mark.parametrize("zone", ["Asia/Tokyo", "America/Los_Angeles", "Pacific/Kiritimati"])
def test_planning_goes_on_when_the_new_midnight_falls_inside_a_block(company, zone):
    service = serving(company, flat(32))
    move_to(company, zone)
    company.plan()
    company.go_to(f"{TOMORROW} 10:00")
    assert set(held(service, "10:00", f"{TOMORROW} 10:00")) == {32}


def test_windows_and_the_budgets_days_follow_a_new_time_zone(company):
    company.rules(daily_rent_budget=Decimal(0), max_pauses=0)
    window = audit.save(Window(name="Mornings", weekly="Mon-Sun 09:00-11:00"), by=None)
    paused = company.submit("training", 8, 2.5, window=window, checkpointable=True)
    company.plan()
    company.go_to("11:30")
    waiting = company.submit("training", 8, 1, window=window)
    company.plan()
    assert fresh(paused).state == "paused"
    move_to(company, "Europe/London")
    plan = company.plan()
    ends = [
        plan.starts_at + timedelta(seconds=each["end"] * SLOT) for each in plan.scenario["period_budgets"]
    ]
    assert ends[0] == local(f"{TOMORROW} 01:00")
    company.go_to(f"{TOMORROW} 13:00")
    later = [run for job in (paused, waiting) for run in runs(job) if run.ends_at > run.starts_at][1:]
    assert later and all(10 <= (run.starts_at + timedelta(hours=1)).hour < 12 for run in later)
    assert {fresh(paused).state, fresh(waiting).state} == {"completed"}


def test_the_upgrade_keeps_the_times_that_somebody_cancelled(company):
    series, service = nightly(company), company.submit("inference", 8, None)
    cancel(company, night := series.members.first())
    edit(company, service, deadline=local("20:00"))
    assert service.members.filter(state="cancelled").exists()
    Job.objects.update(is_skipped=False)
    (name,) = (each.name for each in iter_modules(migrations.__path__) if each.name.endswith("skipped_times"))
    import_module(f"planner.migrations.{name}").mark_skipped(apps, None)
    assert list(Job.objects.filter(is_skipped=True)) == [night]


@pytest.mark.parametrize("seed", range(4))
def test_after_any_edits_a_service_has_exactly_what_its_profile_asks(company, seed):
    chance, hours = random.Random(seed), ("00:00", "10:30", "11:00", "11:45")
    sites = [company.cloud] if seed % 2 else []
    service, asked = serving(company, flat(32), sites=sites), {}
    now = local("10:05")
    for _ in range(8):
        profile = [{"from": at, "gpus": chance.choice([0, 8, 24, 40, 64])} for at in hours[1:]]
        edit(company, service, profile=[*flat(chance.choice([8, 64])), *profile])
        company.plan()
        for slot in range(instant(now) // SLOT + 1, instant(local("13:00")) // SLOT):
            begun = [each for each in fresh(service).profile if instant(local(each["from"])) <= slot * SLOT]
            asked[slot] = begun[-1]["gpus"]
        now = timezone.now() + timedelta(minutes=chance.choice([1, 15, 30]))
        company.clock.move_to(now)
    company.go_to("15:00")
    assert held(service, "10:15", "13:00") == list(asked.values())
