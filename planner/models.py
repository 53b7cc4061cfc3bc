"""Django finds the app's models here. Each is defined in its feature's folder."""

from planner.advice.models import Advice, PastAdvice, QueueState
from planner.capacity.models import CapacityPlan
from planner.clusters.models import SchedulerJob
from planner.dashboard.models import FinishedPeriod, StoredResult
from planner.dispatch.models import Alarm, Launch, LaunchRules
from planner.jobs.models import Job
from planner.logs.models import JobLog, LogChunk
from planner.plans.models import Clock, Plan, ReplanRequest, Solve
from planner.plans.rules import PlanningRules
from planner.runs.models import Rental, Run, RunEvent
from planner.simulation.models import Replay, WhatIf
from planner.teams.models import BudgetWarning, FairnessAttempt, FairnessCost, MemberLimit, TopUp
from planner.usage.models import IdleCost, Meter, MetricSource, UseDay

__all__ = [
    "Advice",
    "Alarm",
    "BudgetWarning",
    "CapacityPlan",
    "Clock",
    "FairnessAttempt",
    "FairnessCost",
    "FinishedPeriod",
    "IdleCost",
    "Job",
    "JobLog",
    "Launch",
    "LaunchRules",
    "LogChunk",
    "MemberLimit",
    "Meter",
    "MetricSource",
    "PastAdvice",
    "Plan",
    "PlanningRules",
    "QueueState",
    "Rental",
    "ReplanRequest",
    "Replay",
    "Run",
    "RunEvent",
    "SchedulerJob",
    "Solve",
    "StoredResult",
    "TopUp",
    "UseDay",
    "WhatIf",
]
