"""The kinds of simulation, each of which is answered in a process of its own."""

from collections.abc import Callable
from datetime import datetime
from typing import NamedTuple

from django.db.models import QuerySet

from planner.capacity import services as capacity
from planner.models import CapacityPlan, Replay
from planner.simulation import replays
from planner.simulation.models import Simulation


class SimulationKind(NamedTuple):
    model: type[Simulation]
    answer_next: Callable[[Callable[[], datetime]], bool]  # takes a clock; False when none waits
    backlog_label: str

    def unfinished(self) -> QuerySet[Simulation]:
        return self.model._default_manager.filter(state__in=Simulation.IN_PROGRESS)


# The key names the kind in the `backlog` metric.
SIMULATION_KINDS = {
    "replays": SimulationKind(Replay, replays.play_next, "Replays to play"),
    "capacity_plans": SimulationKind(CapacityPlan, capacity.answer_next, "Capacity plans to answer"),
}
