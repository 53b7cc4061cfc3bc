from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from billing.reports.base import PeriodReport, ReportResult
from billing.selectors.savings import JobSavings, outcomes_between
from core.charts import stacked_bars
from core.money import ZERO, format_money, format_rate, to_cents, total
from core.report_sections import Column, Figure, Section
from core.slots import midnight, to_datetime
from core.text import count
from planner.jobs.selectors import visible_jobs

SAVINGS = {"from_timing": "From timing", "from_spot": "From spot"}
SHARED_COLUMNS = [
    Column("paid", "Paid", "money"),
    Column("rate", "Per useful GPU hour", "rate"),
    Column("interruptions", "Interruptions", "number"),
    Column("recomputed_hours", "GPU hours redone", "number"),
    Column("deadline", "Deadline met"),
    *(Column(key, label, "money") for key, label in SAVINGS.items()),
    Column("saving", "Net saving", "money"),
]
TEAM_COLUMNS = [Column("team", "Team"), Column("jobs", "Jobs", "number"), *SHARED_COLUMNS]
JOB_COLUMNS = [
    Column("job", "Job"),
    Column("team", "Team"),
    Column("waited_hours", "Waited, h", "number"),
    *SHARED_COLUMNS,
    Column("baseline", "Compared with"),
]


class DeferralReport(PeriodReport):
    title = "Savings from deferral"
    about = "Each job that waited or used spot is compared with starting at once, on demand."

    def compute(self) -> ReportResult:
        start = to_datetime(midnight(self.cleaned_data["first"], self.zone))
        end = to_datetime(midnight(self.cleaned_data["last"], self.zone, 1))
        outcomes, assumed = outcomes_between(visible_jobs(self.user), start, end, self.now)
        whole = _summed(outcomes)
        doubtful = sum(outcome.saving is None for outcome in outcomes)
        unbilled = sum(not outcome.is_billed for outcome in outcomes)
        notes = {
            "No saving is counted for {} with nothing to compare with. The list says why.": doubtful,
            "Left out until their runs are confirmed or billed: {}.": assumed,
            "For {} without an invoice so far, what was paid is the estimate.": unbilled,
        }
        return ReportResult(
            [self._by_team(outcomes, whole), self._by_job(outcomes)],
            self._figures(whole, len(outcomes) - doubtful) if outcomes else [],
            [note.format(count(jobs, "job")) for note, jobs in notes.items() if jobs],
        )

    def _by_team(self, outcomes: Sequence[JobSavings], whole: dict[str, Any]) -> Section:
        by_team = defaultdict(list)
        for outcome in outcomes:
            by_team[outcome.job.team.name].append(outcome)
        rows = [{"team": team, **_summed(by_team[team])} for team in sorted(by_team)]
        series = {label: [row[key] or ZERO for row in rows] for key, label in SAVINGS.items()}
        chart = stacked_bars(sorted(by_team), series, self.currency)
        about = "After reruns, storage and transfer. A negative saving is a loss."
        totals = [{"team": "Total", **whole}]
        return Section("teams", "Savings by team", about, TEAM_COLUMNS, rows, self.currency, chart, totals)

    def _by_job(self, outcomes: Sequence[JobSavings]) -> Section:
        about = "Finished jobs that used spot, or waited an hour or more for rented GPUs."
        rows = [_job_row(outcome) for outcome in reversed(outcomes)]
        return Section("jobs", "Jobs", about, JOB_COLUMNS, rows, self.currency)

    def _figures(self, whole: dict[str, Any], comparable: int) -> list[Figure]:
        def saved(key: str) -> str:
            return "Not known" if whole[key] is None else format_money(whole[key], self.currency)

        rate = format_rate(round(whole["rate"], 2), self.currency) if whole["rate"] else "–"
        redone = f"{whole['recomputed_hours']:,.0f} GPU hours redone"
        return [
            Figure("Net saving", saved("saving"), f"On {count(comparable, 'comparable job')}"),
            Figure("From timing", saved("from_timing"), "The same GPUs, started on submission"),
            Figure("From spot", saved("from_spot"), "Instead of on demand, less reruns"),
            Figure("Effective rate", rate, "For a useful GPU hour, all in"),
            Figure("Interruptions", f"{whole['interruptions']:,}", redone),
            Figure("Deadlines met", whole["deadline"] or "–"),
        ]


def _job_row(outcome: JobSavings) -> dict[str, Any]:
    return _summed([outcome]) | {
        "job": outcome.job.name,
        "url": outcome.job.get_absolute_url(),
        "team": outcome.job.team.name,
        "waited_hours": outcome.waited_hours,
        "baseline": outcome.baseline or f"Nothing. {outcome.doubt}",
        "deadline": {True: "Yes", False: "No", None: None}[outcome.met_deadline],
    }


def _summed(outcomes: Sequence[JobSavings]) -> dict[str, Any]:
    """A row of their sums. A saving counts only if both its parts are known, so that they add up."""
    comparable = [outcome for outcome in outcomes if outcome.saving is not None]
    parts = {key: total(to_cents(getattr(outcome, key)) for outcome in comparable) for key in SAVINGS}
    paid = total(to_cents(each.paid) for each in outcomes)
    useful = total(each.useful_hours for each in outcomes)
    deadlines = [outcome.met_deadline for outcome in outcomes if outcome.met_deadline is not None]
    return {
        "jobs": len(outcomes),
        "paid": paid,
        "rate": paid / useful if useful else None,
        "interruptions": sum(outcome.interruptions for outcome in outcomes),
        "recomputed_hours": total(outcome.recomputed_hours for outcome in outcomes),
        "deadline": f"{sum(deadlines):,} of {len(deadlines):,}" if deadlines else None,
        **(parts | {"saving": total(parts.values())} if comparable else dict.fromkeys([*SAVINGS, "saving"])),
    }
