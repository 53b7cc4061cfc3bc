"""The optimizer: a scenario goes in, a checked plan comes out. docs/optimizer.md explains the method.

Importing this package loads neither Numba nor OR-Tools; the first `solve` or `warm_up` does.
"""

from planner.engine.checker import Score, check
from planner.engine.fair_share.check import TeamShare
from planner.engine.fields import ScenarioError
from planner.engine.parse import parse_scenario, read_scenario
from planner.engine.plan import SlotPlacement, placements_from_dict, plan_to_dict
from planner.engine.quota import quota_plan
from planner.engine.result import Progress, Result
from planner.engine.rules import copy_cost, earliest_start, shape, why_not
from planner.engine.scenario import Job, Limits, Pool, Scenario, Team, without_fairness
from planner.engine.solver import solve, warm_up

__all__ = [
    "Job",
    "Limits",
    "Pool",
    "Progress",
    "Result",
    "Scenario",
    "ScenarioError",
    "Score",
    "SlotPlacement",
    "Team",
    "TeamShare",
    "check",
    "copy_cost",
    "earliest_start",
    "parse_scenario",
    "placements_from_dict",
    "plan_to_dict",
    "quota_plan",
    "read_scenario",
    "shape",
    "solve",
    "warm_up",
    "why_not",
    "without_fairness",
]
