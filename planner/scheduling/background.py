"""Started jobs that matter to a search only for the GPUs that they hold.

They are most of a busy fleet's jobs, and no search can move them. So a search gets pools with that many
GPUs fewer, and only the scenario of a whole plan lists them.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from planner.scheduling.scenario_jobs import JobWriter, subpool_id
from planner.scheduling.scenario_pools import load_of
from planner.scheduling.snapshot import RunSnapshot, Snapshot
from planner.states import RunState

Row = dict[str, Any]


class Background:
    """The jobs with one open run that needs no nodes chosen, counts against no budget, and is not awaited."""

    def __init__(self, writer: JobWriter, open_runs: Iterable[RunSnapshot]) -> None:
        self.writer = writer
        snapshot, open_runs = writer.snapshot, list(open_runs)
        jobs, counts = snapshot.jobs, Counter(run.job_id for run in open_runs)
        awaited = {job_id for job in jobs.values() for job_id in job.after}
        rented = {pool.id for pool in snapshot.fleet.pools.values() if not pool.is_own}
        counts_rent = _has_budgets(snapshot)
        self.runs = {
            job.id: run
            for run in open_runs
            if (not counts_rent if run.pool_id in rented else run.state == RunState.RUNNING)
            if counts[run.job_id] == 1 and run.job_id not in awaited
            if (job := jobs.get(run.job_id)) and job.throughput is None and job.is_open and not job.is_waiting
            if not job.is_capped
        }

    def among(self, rows: Iterable[Row]) -> list[Row]:
        """Those rows and the background's, in the snapshot's order."""
        by_job = {int(row["id"]): row for row in rows} | self._rows
        return [row for job_id in self.writer.snapshot.jobs if (row := by_job.get(job_id))]

    def subtracted_from(self, pools: Iterable[Row]) -> list[Row]:
        """A scenario's pools, without the GPUs that the background holds."""
        snapshot, horizon, held = self.writer.snapshot, self.writer.horizon, defaultdict(list)
        for run in self.runs.values():
            held[subpool_id(run, snapshot)].append(run)
        return [
            pool | {"gpus": (pool["gpus"] - load_of(held[pool["id"]], horizon)).tolist()}
            if pool["id"] in held and pool["gpus"] is not None
            else pool
            for pool in pools
        ]

    @cached_property
    def _rows(self) -> dict[int, Row]:
        jobs = self.writer.snapshot.jobs
        return {job_id: row for job_id in self.runs if (row := self.writer.row(jobs[job_id]))}


def _has_budgets(snapshot: Snapshot) -> bool:
    return snapshot.rules.daily_rent_budget is not None or any(
        team.months for team in snapshot.teams.values()
    )
