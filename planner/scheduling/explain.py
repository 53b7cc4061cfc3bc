"""Why a job is rented, waits or is late. An explanation gives the one reason that binds."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property

import numpy as np

from core import text
from core.slots import FOREVER, SLOT, Instant
from planner.engine import Job, Pool, SlotPlacement, earliest_start, shape
from planner.scheduling import lateness, rent
from planner.scheduling.dependencies import awaited, holder, name_for, with_followers
from planner.scheduling.eligibility import obstacle
from planner.scheduling.formatting import Formatter
from planner.scheduling.free_capacity import Room, Shortfall
from planner.scheduling.launching import launches
from planner.scheduling.nodes import Stay
from planner.scheduling.racks import booked_room
from planner.scheduling.scenario_builder import PlanningProblem
from planner.scheduling.scenario_pools import UNLIMITED
from planner.scheduling.sharing import no_slice_reason, size_in_words, slices_for
from planner.scheduling.snapshot import JobSnapshot, Placement, Snapshot
from planner.scheduling.suggestions import Suggestion, suggestions
from planner.scheduling.teams import BudgetUse, budget_uses
from planner.states import JobState, RunState

PLAN_IS_FULL = (
    "It waits outside the plan, which holds as many jobs as it may. "
    "More pressing ones come first, and it is planned as they end."
)
AFTER_OUTSIDE = "It waits outside the plan, as does a job that it comes after."
SET_ASIDE = (
    "It waits outside the plan. Planning failed with it, or with a job that was set aside with it. "
    "It is tried again within an hour, or when it is edited."
)
SCATTERED = "the free own GPUs are scattered over nodes that other jobs use"


@dataclass(frozen=True)
class Explanation:
    code: str
    text: str
    helps: tuple[Suggestion, ...] = ()


def _pending(snapshot: Snapshot) -> Explanation:
    if snapshot.rules.review_first:
        return Explanation("pending", "No published plan has it yet: a planner has to publish one.")
    return Explanation("pending", "It is being planned. That takes a few seconds.")


def _started(formatter: Formatter, facts: JobSnapshot) -> Explanation:
    snapshot = formatter.snapshot
    runs = snapshot.open_runs_of(facts.id)
    run, pool = runs[0], snapshot.fleet.pools[runs[0].pool_id]
    place, start = f"{size_in_words(run)} of {pool.name}", formatter.when(run.start)
    by_state = {
        RunState.RUNNING: f"It has run on {place} since {start}, and stays there.",
        RunState.PROVISIONING: f"It is being prepared, and starts {start} on {place}.",
        RunState.QUEUED: f"It is paused as planned, and resumes {start} on {place}.",
    }
    sentences = [by_state[RunState(run.state)]]
    if not pool.is_own:
        sentences.append(f"The rent comes to {formatter.money(rent.rent_of(facts, snapshot))}.")
    if (placement := snapshot.placements.get(facts.id)) and placement.reason:
        sentences.append(placement.reason)
    delay = lateness.expected_delay(facts, None, snapshot)
    if delay is None:
        sentences.append("The rest is planned when it stops.")
    elif delay and facts.throughput is None:
        sentences.append(f"It will end {text.duration(delay)} late.")
    elif delay:
        sentences.append(f"It was not served for {text.duration(delay)}.")
    return Explanation("late" if lateness.is_late(facts, snapshot) else "started", " ".join(sentences))


class Explainer(Formatter):
    """Looks at one job at a time, with the rest of the current plan left as it is."""

    def __init__(self, problem: PlanningProblem, considered: frozenset[tuple[int, int]]) -> None:
        """`considered` holds the id and revision of each job that the current plan knew."""
        super().__init__(problem.snapshot)
        self.problem, self.considered = problem, considered
        self.placed = {slot_placement.job: slot_placement for slot_placement in problem.standing}
        self.room = Room(problem.scenario, problem.standing)

    def explain(self, facts: JobSnapshot, *, with_help: bool = True) -> Explanation:
        if not facts.is_open:
            return Explanation(facts.state, f"{JobState(facts.state).label}.")
        if not facts.is_waiting:
            return _started(self, facts)
        job = self.problem.job_for(facts.id)
        reason = obstacle(facts, self.snapshot.fleet, self.snapshot.now)
        if cause := holder(facts, self.snapshot.jobs):
            return Explanation("held", f"It is held: {cause}. Edit what it comes after, or cancel it.")
        if facts.is_set_aside:
            return Explanation("outside", SET_ASIDE)
        if facts.id in self.problem.outside:
            return Explanation("outside", AFTER_OUTSIDE if self._awaits_outside(facts) else PLAN_IS_FULL)
        if job is None:
            return self._beyond_plan(facts, reason)
        if not reason and (facts.id, facts.revision) not in self.considered:
            return _pending(self.snapshot)
        slot_placement = self.placed.get(job.id)
        with self._lifted(slot_placement):
            placement = self.snapshot.placement_of(facts) if slot_placement else None
            job = self._after_predecessors(job)
            found = Explanation("nowhere", reason) if reason else self._waiting(facts, job, placement)
        return replace(found, helps=suggestions(self.problem, facts)) if with_help else found

    @cached_property
    def budgets(self) -> dict[int, BudgetUse]:
        return budget_uses(self.snapshot)

    def _awaits_outside(self, facts: JobSnapshot) -> bool:
        return not self.problem.outside.isdisjoint(awaited(facts, self.snapshot.jobs))

    def _end_of(self, name: str) -> int:
        return self.placed[name].runs[-1][1] if name in self.placed else self.problem.scenario.slots

    def _after_predecessors(self, job: Job) -> Job:
        return replace(job, release=max([job.release, *map(self._end_of, job.after)]))

    def _deadline_slot(self, facts: JobSnapshot) -> int:
        return self.problem.horizon.slot_of(facts.deadline) if facts.deadline else UNLIMITED

    def _own_pools(self, job: Job) -> list[Pool]:
        return [pool for pool in self.room.pools_for(job) if pool.purchase == "own"]

    def _large_enough(self, job: Job, pools: list[Pool]) -> list[Pool]:
        """Those that have the job's GPUs in service at some time of the plan."""

        def has_enough(pool: Pool) -> bool:
            needed = shape(self.problem.scenario, job, pool)[0]
            return any(gpus is None or gpus >= needed for gpus in pool.gpus)

        return list(filter(has_enough, pools))

    def _name(self, other: JobSnapshot, facts: JobSnapshot) -> str:
        return name_for(other.name, is_ours=other.team_id == facts.team_id)

    @contextmanager
    def _lifted(self, slot_placement: SlotPlacement | None) -> Iterator[None]:
        """The room, without the job's own place in it."""
        if slot_placement:
            self.room.take(slot_placement, -1)
        try:
            yield
        finally:
            if slot_placement:
                self.room.take(slot_placement)

    def _beyond_plan(self, facts: JobSnapshot, reason: str | None) -> Explanation:
        code = "late" if lateness.is_late(facts, self.snapshot) else "later"
        if awaited(facts, self.snapshot.jobs):
            return Explanation(code, "It is planned once the jobs before it end inside the plan.")
        if facts.throughput is not None and facts.release >= (facts.deadline or FOREVER):
            return Explanation(code, "It is not served: its start was put off until after its end.")
        start = self.when(max(facts.release, facts.pinned_start or 0))
        return Explanation(code, reason or f"It starts {start} or later, past the plan's end.")

    def _waiting(self, facts: JobSnapshot, job: Job, placement: Placement | None) -> Explanation:
        is_late = lateness.is_late(facts, self.snapshot)
        if placement is None:
            sentence = f"It has no place in the plan: {self._blocker(facts, job, UNLIMITED)}."
            return Explanation("late" if is_late else "waiting", sentence + self._fair_share(facts, FOREVER))
        pool = self.snapshot.fleet.pools[placement.pool_id]
        if is_late:
            found = Explanation("late", self._late(facts, job, placement))
        elif pool.is_own:
            found = Explanation("planned", self._planned(facts, job, placement))
        else:
            found = Explanation("rented", self._rented(facts, job, placement))
        if rent.needs_approval(facts, self.snapshot):
            hold = "The rent waits for approval."
        elif launches(facts, pool) and self.snapshot.rules.launches_stopped:
            hold = "It is not launched while all launches are stopped."
        elif launches(facts, pool) and not (pool.is_own or self.snapshot.rules.has_rent_limit):
            hold = "It is not launched until an admin sets a daily rent budget or an approval threshold."
        else:
            return found
        return replace(found, text=f"{found.text} {hold}")

    def _late(self, facts: JobSnapshot, job: Job, placement: Placement) -> str:
        if facts.throughput is not None:
            pool = self.snapshot.fleet.pools[placement.pool_id]
            if facts.postponed_seconds and placement.start < facts.release + SLOT:
                cause = "its start was put off"
            elif self.snapshot.runs_of(facts.id):
                cause = "it was interrupted"
            else:
                cause = "until then its sites are full"
            return f"It is served only from {self.when(placement.start)}, on {pool.name}: {cause}."
        delay = lateness.expected_delay(facts, placement, self.snapshot)
        outcome = f"end {text.duration(delay)} late" if delay else "be late"
        return f"It will {outcome}: {self._blocker(facts, job, self._deadline_slot(facts))}."

    def _planned(self, facts: JobSnapshot, job: Job, placement: Placement) -> str:
        pool = self.snapshot.fleet.pools[placement.pool_id]
        place = f"{size_in_words(placement)} of {pool.name}" if placement.slice else pool.name
        sentence = f"It starts {self.when(placement.start)} on {place}{self._why_then(facts, job, placement)}"
        return sentence + self._about_sharing(facts, placement)

    def _about_sharing(self, facts: JobSnapshot, placement: Placement) -> str:
        pool = self.snapshot.fleet.pools[placement.pool_id]
        if kind := pool.slice_kind(placement.shared_nodes_id, placement.slice):
            return f" Sharing makes it take {kind.slowdown - 1:.0%} longer." if kind.slowdown > 1 else ""
        if facts.gpu_share is None:
            return ""
        if slices_for(facts, pool):
            why = "that serves the plan better than the slices there, which are taken or slower"
        elif any(group.kinds for group in pool.sharing):
            why = f"no slice there suits it: {no_slice_reason(facts, pool)}"
        else:
            why = "no nodes there are set aside for sharing"
        return f" It gets a whole GPU, because {why}."

    def _lacks_nodes(self, job: Job, finish_by: int, before: int = UNLIMITED) -> bool:
        """Whether own pools have the GPUs for such a run, but at no time on suitable nodes."""
        found = False
        for pool in self.room.pools_for(job):
            share, (gpus, length) = self.problem.shares[pool.id], shape(self.problem.scenario, job, pool)
            starts = self.room.fits(job, pool)[0] if share.pool.is_own else np.zeros(0, dtype=np.int64)
            starts = starts[(starts + length <= finish_by) & (starts < before)]
            if len(starts):
                others = (
                    each
                    for each in self.snapshot.placements.values()
                    if str(each.bundle or each.job_id) != job.id
                )
                room = booked_room(share.pool, self.snapshot, others, self.problem.horizon)
                piece = None if job.throughput is None else job.gpu_step
                for start in map(self.problem.horizon.time_of, starts.tolist()):
                    places = room.choose(Stay(start, start + length * SLOT, gpus, share.cut, piece))
                    if sum(place[1] for place in places) == gpus:
                        return False
                found = True
        return found

    def _rented(self, facts: JobSnapshot, job: Job, placement: Placement) -> str:
        pool = self.snapshot.fleet.pools[placement.pool_id]
        offer = next((offer for offer in pool.offers if offer.end > placement.start), None)
        if offer and offer.is_prepaid:
            return f"It starts {self.when(placement.start)} on {pool.name}, which is paid for already."
        amount = self.money(rent.rent_of(facts, self.snapshot))
        sentences = [f"It is rented at {pool.name} for {amount}, because {self.why_rented(facts, job)}."]
        if (saving := self._saving_by_waiting(job, placement)) >= 0.01:
            start = self.when(placement.start)
            sentences.append(f"It waits until {start} for a lower price, which saves {self.money(saving)}.")
        elif (cause := self._release_cause(facts, job)) and self._starts_at_release(job):
            sentences.append(f"It starts {self.when(placement.start)}, {cause}.")
        if offer and offer.is_forecast:
            sentences.append("The price is a forecast.")
        if offer and offer.conversion:
            sentences.append(f"It is converted with {offer.conversion}.")
        return " ".join(sentences)

    def _saving_by_waiting(self, job: Job, placement: Placement) -> float:
        """Both starts are priced in the same way, so that only a change of price makes a difference."""
        pool = self.problem.scenario.pool_by_id[self.placed[job.id].pool]
        starts, costs = self.room.fits(job, pool)
        booked = costs[starts == self.problem.horizon.slot_of(placement.start)]
        return float(costs[0] - booked[0]) if len(booked) and placement.completes else 0.0

    def why_rented(self, facts: JobSnapshot, job: Job) -> str:
        """Why it does not run on own GPUs."""
        if facts.pinned_pool_id:
            return "a planner has pinned it there"
        job, own, deadline = self._after_predecessors(job), self._own_pools(job), self._deadline_slot(facts)
        if not own:
            return "no own pool suits it"
        if not (own := self._large_enough(job, own)):
            return "no own pool that suits it has enough GPUs in service"
        short = self.room.least_shortfall(job, own, deadline, UNLIMITED)
        if short is None:
            goal = "finish it by its deadline" if facts.deadline else "start it inside the plan"
            return f"no own pool can {goal}"
        if short.free < short.needed:
            until = " until its deadline" if facts.deadline else ""
            return f"the own pools are full{until}: at best, {self._short(short)}"
        if self._lacks_nodes(job, deadline):
            return SCATTERED
        if follower := self._first_follower_due(facts):
            name, due = self._name(follower, facts), self.when(follower.deadline or 0)
            return f"own GPUs would come too late for {name}, which depends on it and is due {due}"
        if facts.urgent:
            return "it is urgent, and own GPUs would come later"
        if facts.deadline:
            return "own GPUs had no room for it when it was planned"
        return f"own GPUs would come later, and delayed work costs {self.money(job.value)} an A100 hour"

    def _first_follower_due(self, facts: JobSnapshot) -> JobSnapshot | None:
        """Of the jobs that depend on this one, the first that is due before it."""
        if facts.id not in self.snapshot.jobs_with_followers:
            return None
        followers = (self.snapshot.jobs[pk] for pk in with_followers([facts.id], self.snapshot.jobs))
        due = [each for each in followers if (each.deadline or FOREVER) < (facts.deadline or FOREVER)]
        return min(due, key=lambda each: each.deadline or 0, default=None)

    def _starts_at_release(self, job: Job) -> bool:
        """The time to copy its data does not count as waiting."""
        scenario, slot_placement = self.problem.scenario, self.placed[job.id]
        return slot_placement.runs[0][0] <= earliest_start(
            scenario, job, scenario.pool_by_id[slot_placement.pool]
        )

    def _release_cause(self, facts: JobSnapshot, job: Job) -> str | None:
        """What keeps it from starting at once, however many GPUs are free."""
        if job.release <= self.problem.scenario.now:
            return None
        last = max(job.after, key=self._end_of, default=None)
        if last and self._end_of(last) >= job.release:
            return f"after {self._name(self.snapshot.jobs[int(last)], facts)} has completed"
        return "because its start was put off" if facts.postponed_seconds else "its requested start"

    def _why_then(self, facts: JobSnapshot, job: Job, placement: Placement) -> str:
        """The end of the sentence that gives its start."""
        if placement.bundle:
            return ", in turn with other short jobs on the same GPUs."
        if job.start_at is not None:
            return ", where a planner has pinned it."
        if self._starts_at_release(job):
            return f", {self._release_cause(facts, job) or 'as soon as it can'}."
        start = self.problem.horizon.slot_of(placement.start)
        short = self.room.least_shortfall(job, self._own_pools(job), UNLIMITED, start)
        if short is None:
            return ", when its window opens." if facts.window else ", when the pool can start it."
        if short.free < short.needed:
            guarantees = self._fair_share(facts, placement.start)
            return f". An earlier start has no room: {self._short(short)}.{guarantees}"
        if self._lacks_nodes(job, UNLIMITED, start):
            return f". An earlier start has no room: {SCATTERED}."
        pool = self.problem.scenario.pool_by_id[self.placed[job.id].pool]
        undone = self.room.behind(job, pool, np.append(self.room.fits(job, pool)[0], start))
        if undone.min() < undone[-1] - 0.005:
            return ". There is room for an earlier start, which the next plan considers."
        return ". An earlier start would save nothing."

    @cached_property
    def _guaranteed_starts(self) -> dict[tuple[int, float], Instant]:
        """For each team with a guarantee and each value: the first planned start on own GPUs."""
        starts = defaultdict[tuple[int, float], Instant](lambda: FOREVER)
        for job in self.snapshot.jobs.values():
            team, placement = self.snapshot.teams.get(job.team_id), self.snapshot.placement_of(job)
            if team and team.share and placement and not placement.cost and job.deadline is None:
                starts[team.id, job.value] = min(starts[team.id, job.value], placement.start)
        return starts

    def _fair_share(self, facts: JobSnapshot, start: Instant) -> str:
        """Guarantees bind where another team's work goes first although it is worth no more."""
        ahead = {
            team_id
            for (team_id, value), first in self._guaranteed_starts.items()
            if team_id != facts.team_id and value <= facts.value and first < start
        }
        if facts.deadline or not ahead:
            return ""
        share = sum(self.snapshot.teams[team_id].share for team_id in ahead)
        return f" Teams that are guaranteed {100 * share:.0f} % of the own GPU hours go first."

    def _blocker(self, facts: JobSnapshot, job: Job, finish_by: int) -> str:
        """Why it has no run that ends by the slot `finish_by`."""
        if job.after and job.release >= self.problem.scenario.slots:
            return "a job before it does not end inside the plan"
        if not (pools := self._large_enough(job, self.room.pools_for(job))):
            return "no pool that suits it has enough GPUs in service"
        short = self.room.least_shortfall(job, pools, finish_by, UNLIMITED)
        if short is None:
            return self._too_slow(facts, job, pools)
        if short.free < short.needed:
            return f"the pools that suit it are full. At best, {self._short(short)}"
        option = self.room.cheapest_option(replace(job, cost_ceiling=None), finish_by)
        if option and option.cost and (limit := self._money_limit(facts, job, option.cost)):
            return limit
        if self._lacks_nodes(job, finish_by):
            return SCATTERED
        if job.due is not None:
            return "there is time until its deadline, and it is planned as that draws near"
        return "GPUs that suit it are free, and the next plan considers it again"

    def _money_limit(self, facts: JobSnapshot, job: Job, cost: float) -> str | None:
        """What keeps it from being rented for `cost`."""
        amount, worth = self.money(cost), job.work * job.value
        if job.cost_ceiling is not None and cost > job.cost_ceiling:
            return f"it would cost {amount}, and its cost limit leaves {self.money(job.cost_ceiling)}"
        if facts.deadline is None and cost > worth:
            return f"own GPUs are full, and renting would cost {amount} for work worth {self.money(worth)}"
        if (use := self.budgets.get(facts.team_id)) and cost > use.limit - use.taken:
            left = self.money(max(Decimal(0), use.limit - use.taken))
            return f"its rent would be {amount}, and its team's monthly budget leaves {left}"
        if (budget := self.snapshot.rules.daily_rent_budget) is not None:
            return f"its rent of {amount} does not fit the daily budget of {self.money(budget)}"
        return None

    def _too_slow(self, facts: JobSnapshot, job: Job, pools: list[Pool]) -> str:
        finishes = [
            (int(starts[0]) + shape(self.problem.scenario, job, pool)[1], pool.id)
            for pool in pools
            if len(starts := self.room.allowed_starts(job, pool))
        ]
        if not finishes and facts.window:
            return "its window leaves too little time for it inside the planning horizon"
        if not finishes:
            return "no pool that suits it can start it inside the planning horizon"
        finish, pool_id = min(finishes)
        name, end = self.problem.shares[pool_id].name, self.when(self.problem.horizon.time_of(finish))
        if cause := self._release_cause(facts, job):
            start = self.when(self.problem.horizon.time_of(job.release))
            return f"it cannot start before {start}, {cause}. Even on {name} it would end {end}"
        return f"even started first on the fastest pool, {name}, it would end {end}"

    def _short(self, short: Shortfall) -> str:
        share, at = self.problem.shares[short.pool.id], self.problem.horizon.time_of(short.slot)
        lack = text.count(short.needed - short.free, "slice" if share.cut else "GPU")
        return f"{share.name} is {lack} short {self.when(at)}"


def with_reasons(problem: PlanningProblem, placements: dict[int, Placement]) -> dict[int, Placement]:
    """The placements, each rented one with the reason that stays on record once it has started."""
    snapshot = problem.snapshot
    explainer = Explainer(replace(problem, snapshot=replace(snapshot, placements=placements)), frozenset())
    explainer.for_the_record = True
    explained = dict(placements)
    for job_id, placement in placements.items():
        job, earlier = problem.job_for(job_id), snapshot.placements.get(job_id)
        if placement.started and earlier and earlier.pool_id == placement.pool_id:
            explained[job_id] = replace(placement, reason=earlier.reason)
        elif job and not placement.started and not snapshot.fleet.pools[placement.pool_id].is_own:
            cause = explainer.why_rented(snapshot.jobs[job_id], job)
            explained[job_id] = replace(placement, reason=f"It was rented because {cause}.")
    return explained
