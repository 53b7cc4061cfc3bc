"""The current plan as explanations look at it: what it leaves free, and who gets what first."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property, partial

from core.slots import FOREVER, Instant
from planner.engine import Job
from planner.scheduling.dependencies import followers_by_job, in_chains
from planner.scheduling.free_capacity import Candidate, FreeCapacity
from planner.scheduling.outlook import Outlook
from planner.scheduling.placer import likely_starts, node_demand
from planner.scheduling.racks import planned_nodes
from planner.scheduling.scenario_builder import PlanningProblem
from planner.scheduling.scenario_pools import Counts
from planner.scheduling.snapshot import Placement
from planner.scheduling.teams import BudgetUse, Payer, uses_by_payer


class PlanView:
    def __init__(self, problem: PlanningProblem) -> None:
        self.problem = problem
        self.snapshot = snapshot = problem.snapshot
        self.placed = {placed.job: placed for placed in problem.current_plan}
        self.capacity = FreeCapacity(problem.scenario, problem.current_plan)
        self.reasons_of_unplaced: dict[object, str] = {}
        self.nodes_of = cache(partial(planned_nodes, snapshot, snapshot.placements, problem.horizon))

    @cached_property
    def budgets(self) -> dict[Payer, BudgetUse]:
        return uses_by_payer(self.snapshot)

    @cached_property
    def outlook(self) -> Outlook:
        planned = filter(None, map(self.snapshot.placement_of, self.snapshot.jobs.values()))
        return Outlook(self.snapshot, {each.job_id: each for each in planned})

    @cached_property
    def chained(self) -> set[int]:
        return in_chains(self.snapshot.jobs.values())

    @cached_property
    def followers(self) -> dict[int, list[int]]:
        return followers_by_job(self.snapshot.jobs)

    @cached_property
    def fair_share_starts(self) -> dict[tuple[int, float], Instant]:
        """For each team under its fair share and each value of work: the first planned start on own GPUs."""
        starts = defaultdict[tuple[int, float], Instant](lambda: FOREVER)
        for job in self.snapshot.jobs.values():
            team, placement = self.snapshot.teams.get(job.team_id), self.snapshot.placement_of(job)
            if (
                team
                and team.recent_use < team.share
                and placement
                and not placement.cost
                and job.deadline is None
            ):
                starts[team.id, job.value] = min(starts[team.id, job.value], placement.start)
        return starts

    @cached_property
    def placements_by_row(self) -> dict[str, list[Placement]]:
        by_row = defaultdict(list)
        for each in self.snapshot.placements.values():
            if (job := self.snapshot.jobs.get(each.job_id)) and job.is_open:
                by_row[str(each.bundle or each.job_id)].append(each)
        return by_row

    def fits_on_nodes(self, candidate: Candidate, starts: Counts) -> bool:
        """Whether the nodes that the other jobs leave can hold it at one of `starts`."""
        problem = self.problem
        pool = problem.subpools[candidate.pool.id].pool
        nodes = self.nodes_of(pool.id)
        own = (each for each in self.placements_by_row[candidate.job.id] if each.pool_id == pool.id)
        segments = [(each, segment) for each in own for segment in each.segments]
        for placement, segment in segments:
            nodes.take_segment(placement, segment, -1)
        likely = likely_starts(problem, nodes, candidate, starts).tolist()
        demands = (node_demand(problem, candidate, start) for start in likely)
        fits = any(not demand.missing(nodes.choose(demand)) for demand in demands)
        for placement, segment in segments:
            nodes.take_segment(placement, segment)
        return fits

    @contextmanager
    def without(self, row: Job) -> Iterator[None]:
        """Meanwhile, the GPUs that the plan gives this job count as free."""
        if placed := self.placed.get(row.id):
            self.capacity.take(placed, -1)
        try:
            yield
        finally:
            if placed:
                self.capacity.take(placed)
