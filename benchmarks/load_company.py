"""An invented company for the load benchmark: the reference day several times over, after a year of work."""

import json
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any

from django.conf import settings
from django.db import connection, transaction
from django.test import Client
from django.utils import timezone

from benchmarks.load_history import add_history
from core.models import Role, Team, User
from core.services.tokens import token_create
from fleet.models import Site
from gpuplan.demo.reference_day import LEAD_TEAM, SCENARIO, add_company, add_jobs
from gpuplan.demo.teams import GUARANTEED_PERCENT
from planner.models import Job, Plan, Run
from planner.models.jobs import PLANNED
from planner.selectors.snapshots import IS_OPEN
from planner.states import JobState, Kind

MORE_LEADS = 17
MONTHLY_BUDGET = Decimal(10_000_000)


def build(times: int, weeks: int) -> None:
    """Its time zone is one in which the day has just begun, so that all its jobs are still in the plan."""
    now, reference = timezone.now(), json.loads(SCENARIO.read_text())
    zone = f"Etc/GMT{(now.astimezone(UTC).hour + 12) % 24 - 12:+d}"
    scenario = multiplied(reference, times)
    with transaction.atomic():
        add_company(scenario, now=now, zone=zone)
        teams = list(Team.objects.all())
        Team.objects.update(
            guaranteed_percent=GUARANTEED_PERCENT / len(teams), monthly_rent_budget=MONTHLY_BUDGET
        )
        for number in range(MORE_LEADS):
            User.objects.create_user(f"lead-{number + 1}", role=Role.LEAD).teams.add(
                teams[number % len(teams)]
            )
        add_history(reference["jobs"], weeks, now)
        first_of_today = Job.objects.count() + 1
        add_jobs(scenario, now=now)
        _spread_data(scenario, first_of_today)
        _adopt_past_blocks(first_of_today)
    if connection.vendor == "postgresql":  # As its autovacuum would have done long ago.
        with connection.cursor() as cursor:
            cursor.execute("VACUUM ANALYZE")


def multiplied(scenario: dict[str, Any], times: int) -> dict[str, Any]:
    """Each copy has own sites, pools and jobs. The teams and the cloud are shared."""
    rented = [pool for pool in scenario["pools"] if pool["purchase"] != "own"]
    cloud = {pool["site"] for pool in rented}
    sites, pools, jobs = [site for site in scenario["sites"] if site["id"] in cloud], [], []
    for copy in range(1, times + 1):
        sites += [
            site | {"id": f"{site['id']}-{copy}"} for site in scenario["sites"] if site["id"] not in cloud
        ]
        pools += [
            pool | {"id": f"{pool['id']}-{copy}", "site": f"{pool['site']}-{copy}"}
            for pool in scenario["pools"]
            if pool not in rented
        ]
        for job in scenario["jobs"]:
            places = {
                key: [f"{site}-{copy}" for site in job[key]] for key in ("sites", "data_sites") if key in job
            }
            jobs.append(job | places | {"id": job["id"].replace("-", f"-{copy}-", 1)})
    return scenario | {"sites": sites, "pools": [*pools, *rented], "jobs": jobs}


def print_facts() -> None:
    """What the benchmark needs to know, as JSON: its users' credentials, and some jobs of each sort."""
    ours = Job.objects.filter(team__slug=LEAD_TEAM)
    soon = ours.filter(PLANNED, planned_start__lt=timezone.now() + timedelta(days=1))
    sorts = {
        "waiting": soon.filter(state=JobState.WAITING),
        "running": ours.filter(PLANNED, state=JobState.RUNNING),
        "completed": ours.filter(state=JobState.COMPLETED),
        "group": ours.filter(kind=Kind.INFERENCE, group=None),
    }
    plan = Plan.objects.current()
    facts = {
        "users": {user.username: _credentials(user) for user in User.objects.all()},
        "jobs": {sort: _evenly(list(jobs.values_list("pk", flat=True))) for sort, jobs in sorts.items()},
        "plan": plan and plan.pk,
        "in_plan": plan and plan.jobs_placed + plan.jobs_waiting,
        "open": Job.objects.filter(IS_OPEN).count(),
        "past": Job.objects.exclude(IS_OPEN).count(),
        "runs": Run.objects.count(),
        "today": datetime.now(UTC).isoformat(),
    }
    print(json.dumps(facts))


def _credentials(user: User) -> dict[str, str]:
    browser = Client()
    browser.force_login(user, "django.contrib.auth.backends.ModelBackend")
    return {
        "team": user.teams.values_list("slug", flat=True).first() or LEAD_TEAM,
        "cookie": f"{settings.SESSION_COOKIE_NAME}={browser.cookies[settings.SESSION_COOKIE_NAME].value}",
        "token": token_create(user, name="Load benchmark"),
    }


def _evenly(ids: list[int], most: int = 40) -> list[int]:
    return ids[:: len(ids) // most + 1]


def _spread_data(scenario: dict[str, Any], first_of_today: int) -> None:
    """Each job's data is at the sites of its own copy, and not at its team's one home."""
    sites, link = dict(Site.objects.values_list("slug", "pk")), Job.data_sites.through
    ids = dict(Job.objects.filter(pk__gte=first_of_today).values_list("name", "pk"))
    link.objects.bulk_create(
        link(job_id=ids[job["id"]], site_id=sites[job["data_sites"][0]])
        for job in scenario["jobs"]
        if "work" in job
    )


def _adopt_past_blocks(first_of_today: int) -> None:
    """The services of the first copy have been running all year."""
    blocks = Job.objects.filter(pk__lt=first_of_today, kind=Kind.INFERENCE)
    for service in Job.objects.filter(pk__gte=first_of_today, group=None, name__startswith="inference-1-"):
        blocks.filter(name__startswith=service.name.replace("-1-", "-", 1)).update(group=service)
