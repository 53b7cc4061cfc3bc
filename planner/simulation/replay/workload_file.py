"""Reads a `gpuplan-workload/1` file, and writes its runs. docs/replay.md has the format."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from core.imports.errors import Unreadable
from core.slots import DAY
from fleet.models import GpuType
from fleet.models.hardware import MAX_GPUS
from planner.engine import ScenarioError
from planner.engine import fields as parsers
from planner.engine.fields import Fields, flag, list_of, number, one_of, text, whole
from planner.models import PlanningRules
from planner.scheduling.snapshot import Snapshot
from planner.simulation.replay.assumptions import MAX_DAYS, Assumptions
from planner.simulation.replay.fleets import A_MONDAY, SimulatedFleet, stand_in
from planner.simulation.replay.outcome import SimulatedJob
from planner.simulation.replay.workload import MAX_JOBS, Arrival
from planner.states import Kind

FORMAT = "gpuplan-workload/1"
KINDS = [kind.value for kind in Kind if kind != Kind.INFERENCE]
LONGEST = 366 * DAY
_moment, _length, _gpus = whole(0, 2 * LONGEST), whole(1, LONGEST), whole(1, MAX_GPUS)
_amount, _price = number(0, 10**6), number(0.01, 10**6)


@dataclass(frozen=True)
class Workload:
    """`ids` has the file's id of each arrival."""

    simulated: SimulatedFleet
    arrivals: list[Arrival]
    ids: list[str]
    days: int

    def runs_of(self, played: Sequence[SimulatedJob]) -> list[dict[str, Any]]:
        start, pools = self.simulated.empty.now, self.simulated.empty.fleet.pools
        return [
            {
                "job": self.ids[each.job.id - 1],
                "place": pools[run.pool_id].purchase,
                "start": run.start - start,
                "end": run.end - start,
            }
            for each in played
            for run in each.runs
            if run.start < run.end
        ]


def is_workload(path: Path) -> bool:
    """Whether the file names the format, in any version, and so is no job log."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        # Without its zero bytes, UTF-16 reads as ASCII.
        return b'"gpuplan-workload/' in file.read(parsers.MAX_FILE_BYTES).replace(b"\0", b"")


def read_workload(path: Path, assumed: Assumptions = Assumptions()) -> Workload:  # noqa: B008
    """Read it without the database. Raises Unreadable, which names the field at fault.

    The planning rules are the shipped ones, changed by the file and then by `assumed`.
    """
    try:
        return _workload(Fields(parsers.read_json(path), ""), assumed)
    except ScenarioError as error:
        where = "" if error.field == str(path) else f"{path}: "
        raise Unreadable(f"{where}{error}") from None


def _workload(top: Fields, assumed: Assumptions) -> Workload:
    top.require("format", one_of(FORMAT))
    gpus, prices = top.require("gpus", _gpus), top.require("price", Fields)
    card = GpuType(name=top.get("gpu_type", text, "GPU"), speed=top.require("speed", number(0.01, 1000)))
    if (copy_seconds := top.require("copy_seconds", whole(0, DAY))) % 60:
        raise top.error("copy_seconds", f"must be whole minutes, not {copy_seconds}")
    cloud = Assumptions(
        on_demand_price=prices.require("on_demand", _price),
        spot_price=prices.get("spot", _price, 0.0),
        spot_surcharge=0,
    )
    fleet = stand_in(gpus, card, cloud, copy_seconds // 60)
    shipped = PlanningRules(wait_price=top.require("wait_price", _amount))
    resume_seconds = top.require("resume_seconds", whole(0, DAY))
    rules = replace(assumed.applied_to(shipped).facts, resume_seconds=resume_seconds)
    empty = Snapshot(A_MONDAY, ZoneInfo("UTC"), top.get("currency", text, "EUR"), rules, fleet, {})

    has_limits = top.get("estimates", one_of("noisy", "limit"), "noisy") == "limit"
    if not (jobs := top.require("jobs", list_of(Fields, MAX_JOBS))):
        raise top.error("jobs", "is empty")
    ids = [job.require("id", text) for job in jobs]
    if len(set(ids)) < len(ids):
        raise top.error("jobs", f"has the id {parsers.shown(Counter(ids).most_common(1)[0][0])} twice")
    read = [_arrival(job, gpus, has_limits=has_limits, preemptible=assumed.preemptible) for job in jobs]
    order = sorted(range(len(read)), key=lambda index: read[index].submit)
    arrivals = [read[index] for index in order]
    if (seconds := top.require("week_seconds", whole(1, MAX_DAYS * DAY))) < arrivals[-1].submit:
        raise top.error("week_seconds", f"ends before the last job is submitted, at {arrivals[-1].submit}")
    (own,) = (pool for pool in fleet.pools.values() if pool.is_own)
    simulated = SimulatedFleet(empty, own.speed, {each.team: own.site.id for each in arrivals})
    return Workload(simulated, arrivals, [ids[index] for index in order], math.ceil(seconds / DAY))


def _arrival(job: Fields, own_gpus: int, *, has_limits: bool, preemptible: bool) -> Arrival:
    deadline, has_checkpoints = job.optional("deadline", _moment), job.require("checkpointable", flag)
    estimate = job.optional("estimate", _length)
    arrival = Arrival(
        submit=job.require("submit", _moment),
        seconds=job.require("seconds", _length),
        estimate=estimate,
        gpus=job.require("gpus", _gpus),
        team=job.require("team", text),
        kind=job.require("kind", one_of(*KINDS)),
        value=job.require("value", _amount),
        deadline=deadline,
        checkpointable=has_checkpoints,
        preemptible=preemptible and has_checkpoints,
        own_only=job.require("own_only", flag),
        is_time_limit=has_limits and estimate is not None and deadline is None,
        name=job.get("name", text, ""),
    )
    if arrival.own_only and arrival.gpus > own_gpus:
        raise job.error("gpus", f"is more than the {own_gpus:,} own GPUs, and the job may not be rented")
    if deadline is not None and deadline < arrival.submit:
        raise job.error("deadline", "is before the job is submitted")
    return arrival
