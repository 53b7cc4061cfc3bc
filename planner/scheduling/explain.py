"""Why a job is rented, waits or is late. An explanation gives the one reason that binds."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cache, cached_property, partial

import numpy as np

from core import text
from core.money import ZERO, total
from core.slots import FOREVER, SLOT, Instant
from fleet.snapshot import PoolSnapshot
from planner.engine import Job, earliest_start
from planner.scheduling import lateness, rent
from planner.scheduling.deferred_rent import may_defer
from planner.scheduling.dependencies import awaited, followers_by_job, holder, in_chains, name_for, reachable
from planner.scheduling.durations import future_runs, spent
from planner.scheduling.eligibility import blocker, launches, no_slice_reason, slices_for, suits
from planner.scheduling.free_capacity import Candidate, FreeCapacity, Shortfall, candidates_for, last_slot
from planner.scheduling.placer import likely_starts, node_demand
from planner.scheduling.preemption import may_stop_at
from planner.scheduling.racks import planned_nodes
from planner.scheduling.scenario_builder import PlanningProblem
from planner.scheduling.scenario_pools import UNLIMITED, Counts
from planner.scheduling.snapshot import JobSnapshot, Placement, RunSnapshot, Snapshot, size_in_words
from planner.scheduling.suggestions import Suggestion, suggestions
from planner.scheduling.teams import BudgetUse, budget_uses
from planner.states import JobState, RunState

PLAN_IS_FULL = (
    "It waits outside the plan, which holds as many jobs as it may. "
    "More pressing ones come first, and it is planned as they end."
)
AFTER_OUTSIDE = "It waits outside the plan, as does a job that it depends on."
SET_ASIDE = (
    "It waits outside the plan. Planning failed with it, or with a job that was set aside with it. "
    "It is tried again within an hour, or when it is edited."
)
UNPUBLISHED = "No published plan has it yet: a planner has to publish one."
BEING_PLANNED = "It is being planned. That takes a few seconds."
FAIR_SHARES_FIRST = "teams that are under their fair share get the own GPUs first"
KEPT_FOR_ARRIVALS = "the free own GPUs are kept for the jobs that are expected, which would pay more to rent"
SCATTERED = "the free own GPUs are scattered over nodes that other jobs use"


@dataclass(frozen=True)
class Explanation:
    code: str
    text: str
    helps: tuple[Suggestion, ...] = ()


class Explainer:
    """Looks at one job at a time, with the rest of the current plan left as it is."""

    def __init__(self, problem: PlanningProblem, considered: frozenset[tuple[int, int]]) -> None:
        """`considered` holds the id and revision of each job that the current plan knew."""
        self.problem = problem
        self.snapshot = snapshot = problem.snapshot
        self.considered = considered
        self.placed = {placed.job: placed for placed in problem.current_plan}
        self.capacity = FreeCapacity(problem.scenario, problem.current_plan)
        self.reasons_of_unplaced: dict[object, str] = {}
        self.nodes_of = cache(partial(planned_nodes, snapshot, snapshot.placements, problem.horizon))

    def explain(self, job: JobSnapshot, *, with_help: bool = True) -> Explanation:
        snapshot, outside = self.snapshot, self.problem.outside
        if not job.is_open:
            return Explanation(job.state, f"{JobState(job.state).label}.")
        if not job.is_waiting:
            return _started(job, snapshot)
        if cause := holder(job, snapshot.jobs):
            return Explanation("held", f"It is held: {cause}. Edit its dependencies, or cancel it.")
        if job.is_set_aside:
            return Explanation("outside", SET_ASIDE)
        if job.id in outside:
            is_follower = not outside.isdisjoint(awaited(job, snapshot.jobs))
            return Explanation("outside", AFTER_OUTSIDE if is_follower else PLAN_IS_FULL)
        reason = blocker(job, snapshot.fleet, snapshot.now)
        if (row := self.problem.job_for(job.id)) is None:
            return _beyond_plan(job, snapshot, reason)
        if reason:
            found = Explanation("nowhere", reason)
        elif (job.id, job.revision) not in self.considered:
            return Explanation("pending", UNPUBLISHED if snapshot.rules.review_first else BEING_PLANNED)
        else:
            with self._without(row):
                found = _WaitingJob(self, job, row).explain()
            if (runs := snapshot.runs_of(job.id)) and runs[-1].work_kept and job.throughput is None:
                stopped = f"It was stopped {snapshot.when(runs[-1].end)}, and goes on from its checkpoint."
                found = replace(found, text=f"{stopped} {found.text}")
        return replace(found, helps=suggestions(snapshot, job)) if with_help else found

    @cached_property
    def budgets(self) -> dict[int, BudgetUse]:
        return budget_uses(self.snapshot)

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
    def _without(self, row: Job) -> Iterator[None]:
        """Meanwhile, the GPUs that the plan gives this job count as free."""
        if placed := self.placed.get(row.id):
            self.capacity.take(placed, -1)
        try:
            yield
        finally:
            if placed:
                self.capacity.take(placed)


def with_reasons(problem: PlanningProblem, placements: dict[int, Placement]) -> dict[int, Placement]:
    """The placements, each rented one with the reason that stays on record once it has started."""
    snapshot = problem.snapshot
    explainer = Explainer(replace(problem, snapshot=replace(snapshot, placements=placements)), frozenset())
    explained = dict(placements)
    for job_id, placement in placements.items():
        row, earlier = problem.job_for(job_id), snapshot.placements.get(job_id)
        if placement.started and earlier and earlier.pool_id == placement.pool_id:
            explained[job_id] = replace(placement, reason=earlier.reason, is_pinned=earlier.is_pinned)
        elif row and not placement.started and not snapshot.fleet.pools[placement.pool_id].is_own:
            cause = _WaitingJob(explainer, snapshot.jobs[job_id], row, with_dates=True).why_rented()
            reason, is_pinned = f"It was rented because {cause}.", row.start_at is not None
            explained[job_id] = replace(placement, reason=reason, is_pinned=is_pinned)
    return explained


def _started(job: JobSnapshot, snapshot: Snapshot) -> Explanation:
    run = snapshot.open_runs_of(job.id)[0]
    pool = snapshot.fleet.pools[run.pool_id]
    place, start = f"{size_in_words(run)} of {pool.name}", snapshot.when(run.start)
    by_state = {
        RunState.RUNNING: f"It has run on {place} since {start}, and {_outlook(job, run, snapshot)}.",
        RunState.PROVISIONING: f"It is being prepared, and starts {start} on {place}.",
        RunState.QUEUED: f"It is paused as planned, and resumes {start} on {place}.",
    }
    sentences = [by_state[RunState(run.state)]]
    if not pool.is_own:
        sentences.append(f"The rent comes to {snapshot.money(rent.rent_of(job, snapshot))}.")
    if (placement := snapshot.placements.get(job.id)) and placement.reason and not pool.is_own:
        sentences.append(placement.reason)
    delay = lateness.expected_delay(job, None, snapshot)
    if delay is None:
        sentences.append("The rest is planned when it stops.")
    elif delay and job.throughput is None:
        sentences.append(f"It will end {text.duration(delay)} late.")
    elif delay:
        sentences.append(f"It was not served for {text.duration(delay)}.")
    return Explanation("late" if lateness.is_late(job, snapshot) else "started", " ".join(sentences))


def _outlook(job: JobSnapshot, run: RunSnapshot, snapshot: Snapshot) -> str:
    if not job.preemptible:
        return "stays there"
    if run.tariff is None:
        return "may be preempted"
    own = (pool for pool in snapshot.fleet.pools.values() if pool.is_own and pool.speed >= run.speed)
    if not (run.completes and any(suits(job, pool, snapshot.now) for pool in own)):
        return "stays there"
    at = may_stop_at(run, snapshot.rules)
    wait = f" from {snapshot.when(at)}, after its minimum run time," if at > snapshot.now else ""
    return f"may move to own GPUs{wait} if they have room and that saves money"


def _beyond_plan(job: JobSnapshot, snapshot: Snapshot, reason: str | None) -> Explanation:
    code = "late" if lateness.is_late(job, snapshot) else "later"
    if awaited(job, snapshot.jobs):
        return Explanation(code, "It is planned once the jobs before it end inside the plan.")
    if job.throughput is not None and job.release >= (job.deadline or FOREVER):
        return Explanation(code, "It is not served: its start was put off until after its end.")
    start = snapshot.when(max(job.release, job.pinned_start or 0))
    return Explanation(code, reason or f"It starts {start} or later, past the plan's end.")


class _WaitingJob:
    """The reasons of one job that the plan has considered. `row` is that job as the scenario has it."""

    def __init__(self, plan: Explainer, job: JobSnapshot, row: Job, *, with_dates: bool = False) -> None:
        self.plan = plan
        self.job = job
        self.snapshot = plan.snapshot
        self.scenario = plan.problem.scenario
        self.horizon = plan.problem.horizon
        self.when = partial(plan.snapshot.when, with_date=with_dates)
        self.row = replace(row, release=max(row.release, *map(self._end_of, row.after))) if row.after else row
        self.candidates = candidates_for(self.scenario, self.row)
        self.own = [each for each in self.candidates if each.is_own]
        self.deadline = self.horizon.slot_of(job.deadline) if job.deadline else UNLIMITED

    def explain(self) -> Explanation:
        job, snapshot = self.job, self.snapshot
        is_late = lateness.is_late(job, snapshot)
        placement = snapshot.placement_of(job) if self.row.id in self.plan.placed else None
        if placement is None:
            sentence = f"It has no place in the plan: {self._why_unplaced()}."
            return Explanation("late" if is_late else "waiting", sentence)
        pool = snapshot.fleet.pools[placement.pool_id]
        if is_late:
            found = Explanation("late", self._late(placement, pool))
        elif pool.is_own:
            place = f"{size_in_words(placement)} of {pool.name}" if placement.slice else pool.name
            sentence = f"It starts {self.when(placement.start)} on {place}{self._why_then(placement)}"
            found = Explanation("planned", sentence + self._about_sharing(placement, pool))
        else:
            found = Explanation("rented", self._rented(placement, pool))
        if rent.needs_approval(job, snapshot):
            hold = "The rent waits for approval."
        elif launches(job, pool) and snapshot.rules.launches_stopped:
            hold = "It is not launched while all launches are stopped."
        elif launches(job, pool) and not (pool.is_own or snapshot.rules.has_rent_limit):
            hold = "It is not launched until an admin sets a daily rent budget or an approval threshold."
        else:
            return found
        return replace(found, text=f"{found.text} {hold}")

    def why_rented(self) -> str:
        """Why it does not run on own GPUs."""
        job = self.job
        if job.pinned_pool_id:
            return "a planner has pinned it there"
        if not self.own:
            return "no own pool suits it"
        if not (own := _large_enough(self.own)):
            return "no own pool that suits it has enough GPUs in service"
        shortfall = self.plan.capacity.least_shortfall(own, self.deadline)
        if shortfall is None:
            goal = "finish it by its deadline" if job.deadline else "start it inside the plan"
            return f"no own pool can {goal}"
        if shortfall.missing > 0:
            until = " until its deadline" if job.deadline else ""
            return f"the own pools are full{until}: at best, {self._in_words(shortfall)}"
        if self._lacks_nodes(self.deadline):
            return SCATTERED
        if follower := self._first_follower_due():
            name, due = self._name_of(follower), self.when(follower.deadline or 0)
            return f"own GPUs would come too late for {name}, which depends on it and is due {due}"
        if job.urgent:
            return "it is urgent, and own GPUs would come later"
        starts = [(each, self.plan.capacity.starts(each, last_slot(self.row))) for each in own]
        if not (starts := [(each, found) for each, found in starts if len(found)]):
            return "own GPUs would come too late to leave a margin before its deadline, in case it runs long"
        is_priced = any(each.opportunity_costs(found).any() for each, found in starts)
        first = min(found[0] for _, found in starts)
        if is_priced and (job.deadline or first <= self.plan.placed[self.row.id].runs[0][0]):
            return KEPT_FOR_ARRIVALS
        if job.deadline:
            return "own GPUs had no room for it when it was planned"
        return f"own GPUs would come later, and an hour's wait costs {self._wait_price}"

    @property
    def _wait_price(self) -> str:
        return self.snapshot.money(self.row.wait_price or 0)

    def _late(self, placement: Placement, pool: PoolSnapshot) -> str:
        job = self.job
        if job.throughput is None:
            delay = lateness.expected_delay(job, placement, self.snapshot)
            outcome = f"end {text.duration(delay)} late" if delay else "be late"
            return f"It will {outcome}: {self._blocker(self.deadline)}."
        if job.postponed_seconds and placement.start < job.release + SLOT:
            cause = "its start was put off"
        elif self.snapshot.runs_of(job.id):
            cause = "it was interrupted"
        else:
            cause = "until then its sites are full"
        return f"It is served only from {self.when(placement.start)}, on {pool.name}: {cause}."

    def _about_sharing(self, placement: Placement, pool: PoolSnapshot) -> str:
        if kind := pool.slice_kind(placement.shared_nodes_id, placement.slice):
            return f" Sharing makes it take {kind.slowdown - 1:.0%} longer." if kind.slowdown > 1 else ""
        if self.job.gpu_share is None:
            return ""
        if slices_for(self.job, pool):
            why = "that serves the plan better than the slices there, which are taken or slower"
        elif any(group.kinds for group in pool.sharing):
            why = f"no slice there suits it: {no_slice_reason(self.job, pool)}"
        else:
            why = "no nodes there are set aside for sharing"
        return f" It gets a whole GPU, because {why}."

    def _rented(self, placement: Placement, pool: PoolSnapshot) -> str:
        money, start = self.snapshot.money, self.when(placement.start)
        offer = next((offer for offer in pool.offers if offer.end > placement.start), None)
        if offer and offer.is_prepaid:
            return f"It starts {start} on {pool.name}, which is paid for already."
        amount = money(rent.rent_of(self.job, self.snapshot))
        sentences = [f"It is rented at {pool.name} for {amount}, because {self.why_rented()}."]
        if (saving := self._saving_by_waiting(placement)) >= 0.01:
            sentences.append(f"It waits until {start} for a lower price, which saves {money(saving)}.")
        elif (cause := self._release_cause()) and self._starts_at_release():
            sentences.append(f"It starts {start}, {cause}.")
        elif (
            self.own
            and not self._starts_at_release()
            and may_defer(self.job, self.snapshot, self.plan.chained)
        ):
            sentences.append(f"It starts {start}, as late as is safe, unless own GPUs come free before then.")
            if self.job.deadline and placement.finish:
                margin = text.duration(self.job.deadline - placement.finish)
                sentences.append(f"That leaves {margin} before its deadline, in case it runs long.")
        if offer and offer.is_forecast:
            sentences.append("The price is a forecast.")
        if offer and offer.conversion:
            sentences.append(f"It is converted with {offer.conversion}.")
        return " ".join(sentences)

    def _saving_by_waiting(self, placement: Placement) -> float:
        """Both starts are priced in the same way, so that only a change of price makes a difference."""
        starts = self.plan.capacity.starts(self._as_placed)
        costs = self._as_placed.costs(starts)
        planned = costs[starts == self.horizon.slot_of(placement.start)]
        return float(costs[0] - planned[0]) if len(planned) and placement.completes else 0.0

    def _why_then(self, placement: Placement) -> str:
        """The end of the sentence that gives its start."""
        if placement.bundle:
            return ", in turn with other short jobs on the same GPUs."
        if self.row.start_at is not None:
            return ", where a planner has pinned it."
        if self._starts_at_release():
            return f", {self._release_cause() or 'as soon as it can'}."
        start = self.horizon.slot_of(placement.start)
        shortfall = self.plan.capacity.least_shortfall(self.own, before=start)
        if shortfall is None:
            return ", when its window opens." if self.job.window else ", when the pool can start it."
        if shortfall.missing > 0:
            return f". An earlier start has no room{self._why_full(placement.start, shortfall)}."
        if self._lacks_nodes(before=start):
            return f". An earlier start has no room: {SCATTERED}."
        earlier = self.plan.capacity.starts(self._as_placed, before=start)
        costs = self._as_placed.opportunity_costs(np.append(earlier, start))
        if len(earlier) and costs[:-1].min() > costs[-1]:
            return f". Until then {KEPT_FOR_ARRIVALS}."
        if len(earlier):
            return ". There is room for an earlier start, which the next plan considers."
        return ". An earlier start on another pool would cost more."

    def _why_full(self, start: Instant, shortfall: Shortfall) -> str:
        if self._yields_to_fair_shares(start):
            return f": {FAIR_SHARES_FIRST}"
        if shortfall.pool.id != self._as_placed.pool.id:
            return f" on any own pool: at best, {self._in_words(shortfall)}"
        return f": {self._in_words(shortfall)}"

    def _why_unplaced(self) -> str:
        """Jobs that differ only in name, as a sweep's do, have the same reason, which is worked out once."""
        job, known = self.job, self.plan.reasons_of_unplaced
        if self.plan.placements_by_row[self.row.id]:  # Its outdated place counts as free for it alone.
            return self._blocker(UNLIMITED)
        key = (replace(self.row, id=""), job.team_id, job.deadline, job.window, job.postponed_seconds)
        if key not in known:
            known[key] = self._blocker(UNLIMITED)
        return known[key]

    def _blocker(self, finish_by: int) -> str:
        """Why it has no run that ends by the slot `finish_by`."""
        if self.row.after and self.row.release >= self.scenario.slots:
            return "a job before it does not end inside the plan"
        if not (candidates := _large_enough(self.candidates)):
            return "no pool that suits it has enough GPUs in service"
        shortfall = self.plan.capacity.least_shortfall(candidates, finish_by)
        if shortfall is None:
            return self._too_slow(candidates)
        if shortfall.missing > 0 and self._yields_to_fair_shares(FOREVER):
            return FAIR_SHARES_FIRST
        if shortfall.missing > 0:
            return f"the pools that suit it are full. At best, {self._in_words(shortfall)}"
        if (cost := self._least_cost(finish_by)) and (limit := self._money_limit(cost)):
            return limit
        if self._lacks_nodes(finish_by):
            return SCATTERED
        if self.row.due is not None:
            return "there is time until its deadline, and it is planned as that draws near"
        return "GPUs that suit it are free, and the next plan considers it again"

    def _least_cost(self, finish_by: int) -> float:
        """Of the runs on free GPUs, whatever its cost limit."""
        unlimited = candidates_for(self.scenario, replace(self.row, cost_ceiling=None))
        costs = (each.costs(self.plan.capacity.starts(each, finish_by)) for each in unlimited)
        return min((float(each.min()) for each in costs if len(each)), default=0.0)

    def _money_limit(self, cost: float) -> str | None:
        """What keeps it from being rented for `cost`."""
        row, money = self.row, self.snapshot.money
        amount = money(cost)
        if (limit := self.job.cost_ceiling) is not None:
            limit = max(ZERO, limit - spent(self.snapshot.runs_of(self.job.id)))
            if cost > limit:
                return f"it would cost {amount}, and its cost limit leaves {money(limit)}"
        if self.job.deadline is None and cost > row.unplaced_cost:
            waiting = f"waiting at {self._wait_price} an hour"
            return f"own GPUs are full, and renting for {amount} costs more than {waiting}"
        if (left := self._monthly_budget_left()) is not None and cost > left:
            renting = "renting it in time would cost" if self.job.deadline else "its rent would be"
            return f"{renting} {amount}, and its team's monthly budget leaves {money(left)}"
        if (budget := self.snapshot.rules.daily_rent_budget) is not None:
            return f"its rent of {amount} does not fit the daily budget of {money(budget)}"
        return None

    def _monthly_budget_left(self) -> Decimal | None:
        """For this job, so before its own planned rent. None if its team has no budget."""
        if (use := self.plan.budgets.get(self.job.team_id)) is None:
            return None
        month, placement = (
            self.snapshot.teams[self.job.team_id].months[0],
            self.snapshot.placement_of(self.job),
        )
        runs = future_runs(placement, self.snapshot) if placement else ()
        return max(
            ZERO, use.limit - use.taken + total(run.cost_between(month.start, month.end) for run in runs)
        )

    def _too_slow(self, candidates: list[Candidate]) -> str:
        possible = ((each, each.starts()) for each in candidates)
        finishes = [(int(starts[0]) + each.length, each.pool.id) for each, starts in possible if len(starts)]
        if not finishes and self.job.window:
            return "its window leaves too little time for it inside the planning horizon"
        if not finishes:
            return "no pool that suits it can start it inside the planning horizon"
        finish, pool_id = min(finishes)
        name, end = self.plan.problem.subpools[pool_id].name, self.when(self.horizon.time_of(finish))
        if cause := self._release_cause():
            start = self.when(self.horizon.time_of(self.row.release))
            return f"it cannot start before {start}, {cause}. Even on {name} it would end {end}"
        return f"even started first on the fastest pool, {name}, it would end {end}"

    def _lacks_nodes(self, finish_by: int = UNLIMITED, before: int = UNLIMITED) -> bool:
        """Whether own pools have the GPUs for such a run, but at no time on suitable nodes."""
        has_gpus = False
        for candidate in self.own:
            if len(starts := self.plan.capacity.starts(candidate, finish_by, before)):
                if self.plan.fits_on_nodes(candidate, starts):
                    return False
                has_gpus = True
        return has_gpus

    def _yields_to_fair_shares(self, start: Instant) -> bool:
        """Whether work of a team under its fair share goes first, although it is worth no more."""
        return self.job.deadline is None and any(
            team_id != self.job.team_id and value <= self.job.value and first < start
            for (team_id, value), first in self.plan.fair_share_starts.items()
        )

    def _first_follower_due(self) -> JobSnapshot | None:
        """Of the jobs that depend on this one, the first that is due before it."""
        found = reachable([self.job.id], self.plan.followers.__getitem__)
        followers = (self.snapshot.jobs[pk] for pk in found)
        due = [each for each in followers if (each.deadline or FOREVER) < (self.job.deadline or FOREVER)]
        return min(due, key=lambda each: each.deadline or 0, default=None)

    def _release_cause(self) -> str | None:
        """What keeps it from starting at once, however many GPUs are free."""
        if self.row.release <= self.scenario.now:
            return None
        last = max(self.row.after, key=self._end_of, default=None)
        if last and self._end_of(last) >= self.row.release:
            return f"after {self._name_of(self.snapshot.jobs[int(last)])} has completed"
        return "because its start was put off" if self.job.postponed_seconds else "its requested start"

    def _starts_at_release(self) -> bool:
        """The time to copy its data does not count as waiting."""
        start = self.plan.placed[self.row.id].runs[0][0]
        return start <= earliest_start(self.scenario, self.row, self._as_placed.pool)

    @cached_property
    def _as_placed(self) -> Candidate:
        pool = self.scenario.pool_by_id[self.plan.placed[self.row.id].pool]
        return Candidate(self.scenario, self.row, pool)

    def _end_of(self, name: str) -> int:
        placed = self.plan.placed.get(name)
        return placed.runs[-1][1] if placed else self.scenario.slots

    def _name_of(self, other: JobSnapshot) -> str:
        return name_for(other.name, is_ours=other.team_id == self.job.team_id)

    def _in_words(self, shortfall: Shortfall) -> str:
        subpool = self.plan.problem.subpools[shortfall.pool.id]
        missing = text.count(shortfall.missing, "slice" if subpool.slice_key else "GPU")
        return f"{subpool.name} is {missing} short {self.when(self.horizon.time_of(shortfall.slot))}"


def _large_enough(candidates: list[Candidate]) -> list[Candidate]:
    """Those whose pool has the job's GPUs in service at some time of the plan."""
    return [each for each in candidates if any(gpus is None or gpus >= each.gpus for gpus in each.pool.gpus)]
