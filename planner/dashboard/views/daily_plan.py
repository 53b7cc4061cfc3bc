"""The daily plan, its CSV export and the fleet map."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any

from django.db.models import Count, Q
from django.http import HttpResponse
from django.shortcuts import render
from django.utils import timezone

from core.exports import csv_response
from core.models import Team
from core.money import ZERO, to_cents
from core.slots import Instant, instant
from core.web.access import SignedIn
from fleet.models import Cluster, Purchase, Quote, Rack, Site
from planner.advice.selectors import visible_advice
from planner.dashboard.charts.fleet_map import rack_use
from planner.dashboard.charts.gantt import schedule_chart
from planner.dashboard.charts.prices import heat_map
from planner.dashboard.charts.schedule import KINDS, day_charts
from planner.dashboard.charts.timeline import timeline_chart
from planner.dashboard.day_results import RunRow
from planner.dashboard.filters import DayFilter
from planner.dashboard.selectors import Days, Selection, load_days
from planner.jobs.models import PLANNED
from planner.jobs.selectors import visible_jobs
from planner.models import Job, Plan, Run
from planner.runs.formatting import node_names, places_in_words
from planner.states import Kind, Trust
from planner.teams.fairness import cost_today
from planner.usage.timeline import measured_load

MOST_ROWS = 50
BREAKDOWNS = ("Team", "Kind", "Site")
PURCHASES = Purchase.values
CSV_HEADER = (
    *("job_id", "job", "team", "kind", "site", "pool", "gpu_type", "purchase", "num_gpus", "start", "end"),
    *("known_as", "gpu_hours_in_period", "cost_in_period", "currency", "size", "nodes", "whole_rent"),
    *("owner", "project"),
)


@dataclass
class Use:
    hours: float = 0.0
    money: Decimal = ZERO


def daily_plan(request: SignedIn) -> HttpResponse:
    form, days = _load(request)
    if days.plan is None:
        return render(
            request, "planner/first_steps.html", {"steps": _first_steps(), "has_jobs": Job.objects.exists()}
        )
    start, end, now = days.source.start, days.source.end, days.source.now
    rented = [run for run in days.own_runs if run.is_rented]
    ours, quota = days.figures() or (None, None)
    charts = day_charts(days, form.valid_values().get("job"))
    charts["use"] = measured_load(days)
    prices = days.schedule.prices if request.user.is_planner else {}
    context = {
        "ours": ours,
        "quota": quota,
        "saving": quota.total_cost - ours.total_cost if ours and quota else None,
        "charts": charts,
        "timeline": timeline_chart(charts),
        "schedule": schedule_chart(charts),
        "prices": heat_map(prices, charts["axis"], days.plan.currency),
        "rented": [_rented_row(run, days) for run in rented[:MOST_ROWS]],
        "rented_count": len(rented),
        "certainty": _money_by_certainty(days),
        "waiting": _waiting_rows(days),
        "waiting_count": len(days.waiting),
        "queued": visible_advice(request.user).aggregate(
            jobs=Count("pk"), moves=Count("pk", filter=Q(is_advised=True))
        ),
        "breakdowns": _breakdowns(days),
        "jobs_outside": days.plan.jobs_outside
        and visible_jobs(request.user).filter(PLANNED, is_outside_plan=True).count(),
        "fairness": cost_today(now) if start <= instant(now) < end else None,
    }
    return render(request, "planner/daily_plan.html", _frame(form, days) | context)


def fleet_map(request: SignedIn) -> HttpResponse:
    form, days = _load(request, single_day=True)
    context = {"sites": days.racks["sites"], "use": rack_use(days)}
    return render(request, "planner/fleet_map.html", _frame(form, days) | context)


def daily_csv(request: SignedIn) -> HttpResponse:
    _, days = _load(request)
    zone, names = days.installation.zone, node_names(run.places for run in days.own_runs)
    people = _owners_and_projects(days.own_runs)

    def row(run: RunRow) -> list[object]:
        pool, whole_rent = days.schedule.pools[run.pool_id], days.whole_rent(run)
        return [
            *(run.job_id, run.name, days.team_slug(run.team_id), run.kind),
            *(pool.site, pool.slug, pool.gpu_type, pool.purchase, run.num_gpus),
            *(datetime.fromtimestamp(at, zone).isoformat() for at in (run.start, run.end)),
            *(run.certainty, round(run.gpu_hours, 3), to_cents(run.cost), days.installation.currency),
            *(run.size, places_in_words(run.places, names)),
            None if whole_rent is None else to_cents(whole_rent),
            *people.get((run.job_id, run.start), people.get((run.job_id, None), ("", ""))),
        ]

    name = f"gpuplan-{'week-' if days.length > 1 else ''}{days.first_day}.csv"
    return csv_response(name, CSV_HEADER, map(row, days.own_runs))


def _owners_and_projects(runs: list[RunRow]) -> dict[tuple[int, Instant | None], list[Any]]:
    """By job and start, what a run has frozen. Without a start, what the job has now, for planned runs."""
    job_ids = {run.job_id for run in runs}
    jobs = Job.objects.filter(pk__in=job_ids).values_list("pk", "submitted_by__username", "project")
    real = Run.objects.filter(job__in=job_ids).values_list("job", "starts_at", "owner__username", "project")
    people: dict[tuple[int, Instant | None], list[Any]] = {(pk, None): list(rest) for pk, *rest in jobs}
    return people | {(pk, instant(start)): [owner, project] for pk, start, owner, project in real}


def _load(request: SignedIn, *, single_day: bool = False) -> tuple[DayFilter, Days]:
    form = DayFilter(request.GET)
    values = form.valid_values()
    team, site = (values[name].slug if name in values else "" for name in ("team", "site"))
    return form, load_days(
        request.user,
        values.get("day"),
        now=timezone.now(),
        week="week" in values and not single_day,
        selection=Selection(team, values.get("kind", ""), site),
        draft=Plan.objects.draft() if "draft" in values and request.user.is_planner else None,
    )


def _frame(form: DayFilter, days: Days) -> dict[str, Any]:
    day, step = form.valid_values().get("day") or timezone.localdate(), timedelta(days=days.length)
    return {
        "filter": form,
        "days": days,
        "plan": days.plan,
        "as_of": days.as_of,
        "day": day.isoformat(),
        "last_day": days.first_day + timedelta(days=days.length - 1),
        "earlier": (day - step).isoformat(),
        "later": (day + step).isoformat(),
        "is_today": day == timezone.localdate(),
        "kinds": Kind.choices,
    }


def _first_steps() -> dict[str, object]:
    return {
        "cluster": Cluster.objects.first(),
        "site": Site.objects.exists(),
        "pool": Rack.objects.exists(),
        "team": Team.objects.exists(),
        "quote": Quote.objects.exists(),
    }


def _money_by_certainty(days: Days) -> dict[str, Decimal]:
    totals = dict.fromkeys([Trust.CONFIRMED.value, Trust.ASSUMED.value, "planned"], ZERO)
    for run in days.own_runs:
        if run.certainty in totals:
            totals[run.certainty] += run.cost
    return totals


def _rented_row(run: RunRow, days: Days) -> dict[str, Any]:
    return {
        "job": {"id": run.job_id, "name": run.name, "kind": run.kind},
        "pool": days.schedule.pools[run.pool_id],
        "gpus": run.num_gpus,
        "start": run.start,
        "end": run.end,
        "cost": run.cost,
        "whole_rent": days.whole_rent(run),
        "certainty": run.certainty,
    }


def _waiting_rows(days: Days) -> list[dict[str, Any]]:
    jobs = days.waiting[:MOST_ROWS]
    reasons = days.reasons([job.id for job in jobs])
    return [{"job": job, "why": reasons[job.id], "is_late": job.is_late} for job in jobs if job.id in reasons]


def _breakdowns(days: Days) -> dict[str, list[dict[str, Any]]]:
    """GPU hours and money by purchase option. Copying counts with the pool that the data went to."""
    sums = defaultdict[tuple[int, str, str, str], Use](Use)
    for run in days.own_runs:
        pool = days.schedule.pools[run.pool_id]
        use = sums[run.team_id, run.kind, pool.site_name, pool.purchase]
        use.hours += run.gpu_hours
        use.money += run.cost
    tables: dict[str, dict[str, list[tuple[str, Use]]]] = {title: defaultdict(list) for title in BREAKDOWNS}
    for (team_id, kind, site, purchase), use in sums.items():
        for title, name in zip(BREAKDOWNS, (days.teams[team_id].name, KINDS[kind], site), strict=True):
            tables[title][name].append((purchase, use))
    everything = _breakdown_row("All", [(key[-1], use) for key, use in sums.items()])
    return {
        title: [*(_breakdown_row(name, rows[name]) for name in sorted(rows)), everything]
        for title, rows in tables.items()
    }


def _breakdown_row(name: str, uses: list[tuple[str, Use]]) -> dict[str, Any]:
    hours, money = dict.fromkeys(PURCHASES, 0.0), dict.fromkeys(PURCHASES, ZERO)
    for purchase, use in uses:
        hours[purchase] += use.hours
        money[purchase] += use.money
    return {"name": name, "hours": list(hours.values()), "money": [*money.values(), sum(money.values())]}
