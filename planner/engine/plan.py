"""Placements, and the plan file that carries them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from planner.engine.fields import Fields, list_of, one_of, span, text, whole
from planner.engine.scenario import Runs, Scenario

PLAN_FORMAT = "gpuplan-plan/1"


@dataclass(frozen=True)
class SlotPlacement:
    """A job's pool, both by id, and the [start, end) spans of slots in which it holds GPUs there.

    Only a job with a choice of sizes has `gpus`.
    """

    job: str
    pool: str
    runs: Runs
    gpus: int | None = None

    def __post_init__(self) -> None:
        # Spans often arrive as JSON lists, which would neither hash nor equal tuples.
        object.__setattr__(self, "runs", tuple((start, end) for start, end in self.runs))


Placements = tuple[SlotPlacement, ...]


def with_started(scenario: Scenario, placements: Iterable[SlotPlacement]) -> Placements:
    """The whole plan: these placements and those of the started jobs, in the scenario's order."""
    placed = {placement.job: placement for placement in placements}
    for job in scenario.jobs:
        if job.started:
            placed[job.id] = SlotPlacement(job.id, job.started.pool, job.started.runs, job.started.gpus)
    return tuple(placed[job.id] for job in scenario.jobs if job.id in placed)


def plan_to_dict(
    placements: Iterable[SlotPlacement], lower_bound: float | None = None, *, is_priced: bool = False
) -> dict[str, Any]:
    """The plan file's content.

    With prices on waiting the bound has its own key, since a reader that ignores them finds a lower cost.
    """
    plan: dict[str, Any] = {"format": PLAN_FORMAT}
    if lower_bound is not None:
        plan["priced_lower_bound" if is_priced else "lower_bound"] = lower_bound
    plan["placements"] = [
        {"job": placement.job, "pool": placement.pool, "runs": [list(run) for run in placement.runs]}
        | ({"gpus": placement.gpus} if placement.gpus else {})
        for placement in placements
    ]
    return plan


def placements_from_dict(data: object) -> Placements:
    """The placements of a parsed plan file. Raises ScenarioError, which names the field at fault."""
    top = Fields(data, "")
    top.optional("format", one_of(PLAN_FORMAT))
    return tuple(
        SlotPlacement(
            fields.require("job", text),
            fields.require("pool", text),
            fields.require("runs", list_of(span)),
            fields.optional("gpus", whole(1)),
        )
        for fields in top.require("placements", list_of(Fields))
    )
