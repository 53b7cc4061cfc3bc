"""The causes that the dispatcher gives a running run's events, and why such a run pauses."""

from planner.models import Launch
from planner.states import RunState

RUNS_ON = "It runs on"
REPORTS = "Its runner reports"
AS_PLANNED = "As planned."


def cause_of_pause(launch: Launch) -> str:
    """Whoever cut the run short has left an event that says why."""
    events = launch.run.events.filter(state=RunState.RUNNING)
    latest = events.exclude(cause__startswith=RUNS_ON).exclude(cause__startswith=REPORTS).last()
    return latest.cause if latest else AS_PLANNED
