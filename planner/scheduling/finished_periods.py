"""A finished period's figures. Jobs, fleet and baseline are on record; runs can still be corrected."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import msgspec

from planner.scheduling.kpis import Period, TeamFigures, by_quota
from planner.scheduling.snapshot import JobSnapshot, Snapshot
from planner.states import RunState

# All that figures read of a job.
JOB_FIELDS = (
    "team_id",
    "kind",
    "state",
    "release",
    "deadline",
    "priority",
    "num_gpus",
    "throughput",
    "work",
    "value",
)


def record_of(period: Period, snapshot: Snapshot) -> dict[str, Any]:
    """As JSON. The baseline is by team and kind, since readers see and select by those."""
    baseline = TeamFigures.of(by_quota(period, snapshot))
    jobs = [job for job in period.jobs.values() if job.release < period.end]
    return {
        "start": period.start,
        "own_gpu_hours": period.own_gpu_hours,
        "top_speed": period.top_speed,
        "job_fields": JOB_FIELDS,
        "jobs": [[job.id, *(getattr(job, name) for name in JOB_FIELDS)] for job in jobs],
        "baseline_busy": baseline.own_busy,
        "baseline": msgspec.to_builtins(baseline.parts),
    }


def as_recorded(period: Period, record: Mapping[str, Any]) -> Period:
    """The period's runs as they are known now, with its jobs and its fleet as they were."""
    recorded = {job_id: dict(zip(record["job_fields"], row, strict=True)) for job_id, *row in record["jobs"]}
    jobs = {run.job_id: period.jobs[run.job_id] for run in period.runs_inside}
    for job in period.jobs.values():
        if job.id in recorded:
            jobs[job.id] = _job_as_recorded(job, recorded[job.id], period)
    # Work that a later failure loses was still done in this period.
    runs = (
        replace(run, state=RunState.RUNNING) if run.start < period.end < run.end else run
        for run in period.runs
        if run.job_id in jobs
    )
    return replace(
        period,
        start=record["start"],
        jobs=jobs,
        runs=tuple(runs),
        recorded_gpu_hours=record["own_gpu_hours"],
        recorded_speed=record["top_speed"],
    )


def recorded_baseline(record: Mapping[str, Any]) -> TeamFigures:
    return msgspec.convert({"own_busy": record["baseline_busy"], "parts": record["baseline"]}, TeamFigures)


def _job_as_recorded(job: JobSnapshot, values: dict[str, Any], period: Period) -> JobSnapshot:
    if period.is_finished(job):
        values["work"] = job.work  # A report of its real end has corrected the estimate.
    return replace(job, **values, team=job.team if values["team_id"] == job.team_id else "")
