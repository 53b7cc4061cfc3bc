"""The month's waiting times and deadlines."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from django.urls import reverse

from billing.reports.month.base import MonthFacts, PagePart, Row, percent, percent_text
from billing.selectors.month_jobs import JobOutcome, job_outcomes
from core.report_sections import Column, Figure, Section
from core.slots import HOUR
from core.text import count, duration
from planner.states import Kind


class WaitColumn(Column):
    """Hours to two decimals: with one, a slot of 15 minutes would read as 12."""

    def shown(self, cell: Any, currency: str) -> str:
        return "–" if cell is None else f"{self.value(cell):,.2f}"


JOB_PARTS = {kind: label for kind, label in Kind.choices if kind != Kind.INFERENCE}
COLUMNS = [
    Column("kind", "Kind of job"),
    Column("started", "Started", "number"),
    WaitColumn("median_wait", "Median wait, h", "number"),
    WaitColumn("long_wait", "90\u202f% within, h", "number"),
    Column("due", "Deadlines", "number"),
    Column("met", "Met", "number"),
]
JOB_COLUMNS = [
    Column("job", "Job"),
    Column("team", "Team"),
    Column("kind", "Kind of job"),
    WaitColumn("waited_hours", "Waited, h", "number"),
    Column("deadline", "Deadline met"),
    Column("trust", "Its runs are"),
]
ANSWERS = {True: "Yes", False: "No", None: None}


def jobs_part(facts: MonthFacts) -> PagePart:
    outcomes, link = job_outcomes(facts.user, facts.month, facts.now), facts.link(rows="jobs")
    rows = [
        {"kind": label, "url": facts.link(rows="jobs", part=kind), **_summed(part)}
        for kind, label in JOB_PARTS.items()
        if (part := [each for each in outcomes if each.kind == kind])
    ]
    whole = {"kind": "All", **_summed(outcomes)}
    about = "From being ready to the first start. Online inference does not count."
    if assumed := sum(each.is_assumed for each in outcomes):
        about += f" The times of {count(assumed, 'job')} are assumed."
    section = facts.section(
        "waiting", "Waiting and deadlines", about, COLUMNS, rows, totals=[whole], url=link
    )
    return PagePart(_figures(whole, link), [section])


def job_rows(facts: MonthFacts) -> Section:
    outcomes = job_outcomes(facts.user, facts.month, facts.now)
    outcomes = [each for each in outcomes if facts.part in ("", each.kind)]
    outcomes.sort(key=lambda each: (each.met_deadline is not False, -(each.waited_seconds or 0), each.id))
    kinds = dict(Kind.choices)
    rows = [
        {
            "job": each.name,
            "url": reverse("job", args=[each.id]),
            "team": facts.team(each.team_id),
            "kind": kinds[each.kind],
            "waited_hours": None if each.waited_seconds is None else each.waited_seconds / HOUR,
            "deadline": ANSWERS[each.met_deadline],
            "trust": "Assumed" if each.is_assumed else "Confirmed",
        }
        for each in outcomes
    ]
    whole = _summed(outcomes)
    about = (
        f"{whole['started']:,} first started in the month, and {whole['met']:,} of {whole['due']:,} "
        "deadlines were met. Missed deadlines and long waits come first."
    )
    return facts.section("jobs", facts.titled("Jobs", JOB_PARTS), about, JOB_COLUMNS, rows)


def _summed(outcomes: Sequence[JobOutcome]) -> Row:
    waits = [each.waited_seconds / HOUR for each in outcomes if each.waited_seconds is not None]
    deadlines = [each.met_deadline for each in outcomes if each.met_deadline is not None]
    return {
        "started": len(waits),
        "at_once": waits.count(0),
        "median_wait": float(np.median(waits)) if waits else None,
        "long_wait": float(np.quantile(waits, 0.9, method="inverted_cdf")) if waits else None,
        "due": len(deadlines),
        "met": sum(deadlines),
    }


def _figures(whole: Row, link: str) -> list[Figure]:
    wait = Figure("Median wait", "–", "No job started", link)
    if whole["started"]:
        longest = duration(whole["long_wait"] * HOUR)
        hint = f"90\u202f% of {count(whole['started'], 'job')} started within {longest}"
        if whole["at_once"] and not whole["median_wait"]:
            at_once = f"{whole['at_once']:,} of {count(whole['started'], 'job')} started at once"
            hint = f"{at_once}, 90\u202f% within {longest}" if whole["long_wait"] else at_once
        wait = Figure(wait.label, duration(whole["median_wait"] * HOUR), hint, link)
    hint = f"{whole['met']:,} of {whole['due']:,}" if whole["due"] else "No job was due"
    return [wait, Figure("Deadlines met", percent_text(percent(whole["met"], whole["due"])), hint, link)]
