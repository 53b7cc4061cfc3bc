"""An invented company: the reference day's fleet, prices and jobs, laid on today's date."""

import json
from datetime import datetime, time
from decimal import Decimal
from itertools import groupby
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from django.db import transaction

from core.models import Installation, Role, Team, User
from core.slots import day_of, instant, midnight, on_the_clock, to_datetime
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
    sites = _add_fleet(scenario, _Day(now, ZoneInfo(zone)).start)
    homes = {job["team"]: job["data_sites"][0] for job in scenario["jobs"]}
    teams = {
        slug: Team.objects.create(name=slug.title(), slug=slug, home_site=sites[home])
        for slug, home in homes.items()
    }
    for name, role in USERS.items():
        User.objects.create_user(name, role=role).teams.set([teams[LEAD_TEAM]] if role == Role.LEAD else [])


def add_jobs(scenario: dict[str, Any], *, now: datetime) -> None:
    day = _Day(now, Installation.load().zone)
    teams, sites = Team.objects.in_bulk(field_name="slug"), Site.objects.in_bulk(field_name="slug")
    gpu_type = GpuType.objects.get(name=NAMED_TYPE)
    inference = [row for row in scenario["jobs"] if "throughput" in row]
    for name, rows in groupby(inference, lambda row: row["id"].rpartition("-")[0]):
        _add_profile(name, list(rows), teams, sites, gpu_type, day)
    Job.objects.bulk_create(_job(row, teams, gpu_type, day) for row in scenario["jobs"] if "work" in row)
    add_off_peak_example(teams[LEAD_TEAM], gpu_type, day.start, day.zone)
    Clock.objects.update_or_create(pk=1, defaults={"frozen_at": day.start})
    ReplanRequest.objects.all().delete()
    request_replan("The demo's day began", by=None, now=day.start)


class _Day:
    def __init__(self, now: datetime, zone: ZoneInfo) -> None:
        self.zone, self.date = zone, day_of(instant(now), zone)
        self.start = to_datetime(midnight(self.date, zone))

    def clock(self, slot: int) -> time:
        return time(slot // 4, slot % 4 * 15)

    def window(self, release: int, deadline: int | None) -> tuple[datetime, datetime | None]:
        """Releases keep their time of day, and deadlines their distance from them, when clocks change."""
        start = on_the_clock(self.date, self.clock(release), self.zone)
        return to_datetime(start), None if deadline is None else to_datetime(
            start + (deadline - release) * 900
        )


def _add_fleet(scenario: dict[str, Any], since: datetime) -> dict[str, Site]:
    provider = Provider.objects.create(name="Example Cloud", slug="example-cloud")
    rented_sites = {pool["site"] for pool in scenario["pools"] if pool["purchase"] != "own"}
    sites = {
        row["id"]: Site.objects.create(
            name=row["id"].title(),
            slug=row["id"],
            provider=provider if row["id"] in rented_sites else None,
            copy_minutes=row["copy_slots"] * scenario["slot_minutes"],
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


def _common(row: dict[str, Any], teams: dict[str, Team], gpu_type: GpuType, day: _Day) -> dict[str, Any]:
    return {
        "team": teams[row["team"]],
        "kind": row["kind"],
        "gpu_type": gpu_type,
        "min_memory_gb": row.get("min_memory_gb", 0),
        "platform": "cuda" if row.get("cuda_only") else "any",
        "submitted_at": day.start,
    }


def _add_profile(
    name: str,
    rows: list[dict[str, Any]],
    teams: dict[str, Team],
    sites: dict[str, Site],
    gpu_type: GpuType,
    day: _Day,
) -> None:
    blocks = [
        {"from": f"{day.clock(row['release']):%H:%M}", "gpus": row["throughput"] / gpu_type.speed}
        for row in rows
    ]
    profile = Job.objects.create(
        name=name, profile=blocks, gpu_step=rows[0]["gpu_step"], **_common(rows[0], teams, gpu_type, day)
    )
    profile.sites.set(sites[site] for site in rows[0]["sites"])
    extend_profile(profile, now=day.start)


def _job(row: dict[str, Any], teams: dict[str, Team], gpu_type: GpuType, day: _Day) -> Job:
    not_before, deadline = day.window(row["release"], row.get("deadline"))
    return Job(
        name=row["id"],
        gpus=row["gpus"],
        work=row["work"],
        hours=round(row["work"] / row["gpus"] / gpu_type.speed, 2),
        not_before=not_before,
        deadline=deadline,
        important=row.get("priority") == 2,
        checkpointable=row.get("checkpointable", False),
        **_common(row, teams, gpu_type, day),
    )
