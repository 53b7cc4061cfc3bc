"""An invented company: the reference day's fleet, prices and jobs, laid on today's date."""

import json
from datetime import date, datetime, time
from decimal import Decimal
from itertools import groupby
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from django.db import transaction

from core.models import Installation, Role, Team, User
from core.slots import SLOT, midnight, on_the_clock, to_datetime
from fleet.models import GpuType, Pool, Provider, Quote, Site
from fleet.services.hardware import pool_save
from fleet.services.quotes import quote_save
from gpuplan.demo.off_peak import add_off_peak_example
from planner.jobs.inference import extend_profile
from planner.models import Clock, Job, ReplanRequest
from planner.plans.replan_requests import request_replan

SCENARIO = Path(__file__).with_name("tuesday.json")
USERS = {"lead": Role.LEAD, "planner": Role.PLANNER, "admin": Role.ADMIN}
LEAD_TEAM = "language"
PREEMPTIBLE_TEAMS = ("language", "vision")
# The file counts in A100 hours. The demo's jobs say it as people would, in H100.
NAMED_TYPE = "H100"


@transaction.atomic
def lay_out_reference_day(*, now: datetime, zone: str) -> None:
    """Planning is held at midnight until the first plan exists, and then catches up with the clock."""
    scenario = json.loads(SCENARIO.read_text())
    add_company(scenario, now=now, zone=zone)
    add_jobs(scenario, now=now)


def add_company(scenario: dict[str, Any], *, now: datetime, zone: str) -> None:
    """The scenario's fleet, prices and teams, and a user of each role."""
    Installation.objects.update_or_create(
        pk=1, defaults={"time_zone": zone, "currency": scenario["currency"]}
    )
    sites = _add_fleet(scenario, _day_start(now, ZoneInfo(zone)))
    homes = {job["team"]: job["data_sites"][0] for job in scenario["jobs"]}
    teams = {
        slug: Team.objects.create(
            name=slug.title(),
            slug=slug,
            home_site=sites[home],
            preemptible_by_default=slug in PREEMPTIBLE_TEAMS,
        )
        for slug, home in homes.items()
    }
    for name, role in USERS.items():
        User.objects.create_user(name, role=role).teams.set([teams[LEAD_TEAM]] if role == Role.LEAD else [])


def add_jobs(scenario: dict[str, Any], *, now: datetime) -> None:
    zone = Installation.load().zone
    today, day_start = now.astimezone(zone).date(), _day_start(now, zone)
    teams, sites = Team.objects.in_bulk(field_name="slug"), Site.objects.in_bulk(field_name="slug")
    gpu_type = GpuType.objects.get(name=NAMED_TYPE)

    def new_job(row: dict[str, Any], **fields: Any) -> Job:
        return Job(
            team=teams[row["team"]],
            kind=row["kind"],
            gpu_type=gpu_type,
            min_memory_gb=row.get("min_memory_gb", 0),
            platform="cuda" if row.get("cuda_only") else "any",
            submitted_at=day_start,
            **fields,
        )

    inference = [row for row in scenario["jobs"] if "throughput" in row]
    for name, group in groupby(inference, lambda row: row["id"].rpartition("-")[0]):
        rows = list(group)
        blocks = [
            {"from": f"{_clock(row['release']):%H:%M}", "gpus": row["throughput"] / gpu_type.speed}
            for row in rows
        ]
        profile = new_job(rows[0], name=name, profile=blocks, gpu_step=rows[0]["gpu_step"])
        profile.save()
        profile.sites.set(sites[site] for site in rows[0]["sites"])
        extend_profile(profile, now=day_start)
    with_work = [row for row in scenario["jobs"] if "work" in row]
    Job.objects.bulk_create(new_job(row, **_work_fields(row, gpu_type, today, zone)) for row in with_work)
    add_off_peak_example(teams[LEAD_TEAM], gpu_type, day_start, zone)
    Clock.objects.update_or_create(pk=1, defaults={"frozen_at": day_start})
    ReplanRequest.objects.all().delete()
    request_replan("The demo's day began", by=None, now=day_start)


def _day_start(now: datetime, zone: ZoneInfo) -> datetime:
    return to_datetime(midnight(now.astimezone(zone).date(), zone))


def _clock(slot: int) -> time:
    return time(slot // 4, slot % 4 * 15)


def _add_fleet(scenario: dict[str, Any], since: datetime) -> dict[str, Site]:
    provider = Provider.objects.create(name="Example Cloud", slug="example-cloud")
    rented_sites = {pool["site"] for pool in scenario["pools"] if pool["purchase"] != "own"}
    sites = {
        row["id"]: Site.objects.create(
            name=row["id"].title(),
            slug=row["id"],
            provider=provider if row["id"] in rented_sites else None,
            copy_minutes=row["copy_slots"] * scenario["slot_minutes"],
            bandwidth_gbit=None,  # The reference day gives whole copy times.
        )
        for row in scenario["sites"]
    }
    for row in scenario["pools"]:
        gpu_type = GpuType.objects.get(name=row["gpu_type"])
        where = {"site": sites[row["site"]], "gpu_type": gpu_type, "purchase": row["purchase"]}
        pool_save(Pool(slug=row["id"], **where), gpus=row["gpus"], by=None, now=since)
        if row["purchase"] != "own":
            surcharge = Decimal(str(row.get("surcharge", 0))) * 100
            quote = Quote(rate=Decimal(str(row["price"])), surcharge_percent=surcharge, **where)
            quote_save(quote, by=None, now=since)
    return sites


def _work_fields(row: dict[str, Any], gpu_type: GpuType, today: date, zone: ZoneInfo) -> dict[str, Any]:
    """Releases keep their time of day, and deadlines their distance from them, when clocks change."""
    start, due = on_the_clock(today, _clock(row["release"]), zone), row.get("deadline")
    return {
        "name": row["id"],
        "gpus": row["gpus"],
        "work": row["work"],
        "hours": round(row["work"] / row["gpus"] / gpu_type.speed, 2),
        "not_before": to_datetime(start),
        "deadline": None if due is None else to_datetime(start + (due - row["release"]) * SLOT),
        "important": row.get("priority") == 2,
        "checkpointable": row.get("checkpointable", False),
        "preemptible": row.get("checkpointable", False) and row["team"] in PREEMPTIBLE_TEAMS,
    }
