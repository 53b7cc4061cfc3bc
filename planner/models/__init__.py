from planner.models.jobs import Job
from planner.models.plans import Clock, Plan, ReplanRequest, Solve
from planner.models.rentals import Rental
from planner.models.rules import PlanningRules
from planner.models.runs import Run, RunEvent
from planner.models.what_ifs import WhatIf

__all__ = [
    "Clock",
    "Job",
    "Plan",
    "PlanningRules",
    "Rental",
    "ReplanRequest",
    "Run",
    "RunEvent",
    "Solve",
    "WhatIf",
]
