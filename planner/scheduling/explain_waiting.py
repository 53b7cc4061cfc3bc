"""Why a waiting job has the place that the plan gives it, or none."""

from dataclasses import replace
from decimal import Decimal
from functools import cached_property, partial

import numpy as np

from core import text
from core.money import ZERO, total
from core.slots import FOREVER, SLOT, Instant, slots_for
from fleet.snapshot import PoolSnapshot
from planner.engine import Job, earliest_start
from planner.scheduling import lateness, rent
from planner.scheduling.caps import caps_in_words
from planner.scheduling.deferred_rent import may_defer
from planner.scheduling.dependencies import name_for, reachable
from planner.scheduling.durations import copy_seconds, future_runs, spent
from planner.scheduling.eligibility import launches, no_slice_reason, slices_for
from planner.scheduling.free_capacity import Candidate, Shortfall, candidates_for, last_slot
from planner.scheduling.horizon import Horizon
from planner.scheduling.in_service import gpus_up
from planner.scheduling.owners import queue_places
from planner.scheduling.plan_view import PlanView
from planner.scheduling.scenario_pools import UNLIMITED
from planner.scheduling.snapshot import JobSnapshot, Placement, size_in_words

FAIR_SHARES_FIRST = "teams that are under their fair share get the own GPUs first"
COLLEAGUES_FIRST = "colleagues who have fewer GPUs than its owner get their turn first"
KEPT_FOR_ARRIVALS = "the free own GPUs are kept for the jobs that are expected, which would pay more to rent"
SCATTERED = "the free own GPUs are scattered over nodes that other jobs use"


class WaitingJob:
    """The reasons of one job that the plan has considered. `row` is that job as the scenario has it."""

    def __init__(self, plan: PlanView, job: JobSnapshot, row: Job, *, with_dates: bool = False) -> None:
        self.plan = plan
        self.job = job
        self.snapshot = plan.snapshot
        self.scenario = plan.problem.scenario
        self.horizon = plan.problem.horizon
        self.when = partial(plan.snapshot.when, with_date=with_dates)
        # Reasons look at all starts. One that only this limit rules out has a reason of its own.
        self.start_by = row.start_by
        row = row if row.start_by is None else replace(row, start_by=None)
        self.row = replace(row, release=max(row.release, *map(self._end_of, row.after))) if row.after else row
        self.candidates = candidates_for(self.scenario, self.row)
        self.own = [each for each in self.candidates if each.is_own]
        self.deadline = self.horizon.slot_of(job.deadline) if job.deadline else UNLIMITED

    def explain(self) -> tuple[str, str]:
        """The explanation's code and text."""
        job, snapshot = self.job, self.snapshot
        is_late = lateness.is_late(job, snapshot)
        placement = snapshot.placement_of(job) if self.row.id in self.plan.placed else None
        if placement is None:
            sentence = f"It has no place in the plan: {self._why_unplaced()}."
            return "late" if is_late else "waiting", sentence
        pool = snapshot.fleet.pools[placement.pool_id]
        if is_late:
            code, reason = "late", self._late(placement, pool)
        elif pool.is_own:
            place = (
                f"{size_in_words(placement)} of {pool.name}" if placement.slice or job.scaling else pool.name
            )
            sentence = f"It starts {self.when(placement.start)} on {place}{self._why_then(placement)}"
            sentence += self._about_sharing(placement, pool)
            code, reason = "planned", f"{sentence} {self._copying_time(pool)}".rstrip()
        else:
            code, reason = "rented", self._rented(placement, pool)
        if rent.needs_approval(job, snapshot):
            hold = "The rent waits for approval."
        elif launches(job, pool) and snapshot.rules.launches_stopped:
            hold = "It is not launched while all launches are stopped."
        elif launches(job, pool) and not (pool.is_own or snapshot.rules.has_rent_limit):
            hold = "It is not launched until an admin sets a daily rent budget or an approval threshold."
        else:
            return code, reason
        return code, f"{reason} {hold}"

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
        if self.start_by is not None and all(found[0] > self.start_by for _, found in starts):
            return "faster own GPUs would come so late that it could no longer be rented if they did not"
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
        if offer and offer.is_prepaid and placement.segments[-1].end <= offer.end:
            return f"It starts {start} on {pool.name}, which is paid for already."
        amount = money(rent.rent_of(self.job, self.snapshot))
        sentences = [f"It is rented at {pool.name} for {amount}, because {self.why_rented()}."]
        if self.job.scaling:
            sentences.append(f"It gets {size_in_words(placement)}.")
        if copying := self._copying_time(pool):
            sentences.append(copying)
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

    def _copying_time(self, pool: PoolSnapshot) -> str:
        """Empty unless the data itself takes time, beyond the site's start-up time."""
        job, fleet = self.job, self.snapshot.fleet
        seconds = copy_seconds(job, self.snapshot.runs_of(job.id), pool.site, fleet)
        if seconds <= slots_for(pool.site.copy_minutes) * SLOT:
            return ""
        return f"Copying its {job.data_gb:,.0f} GB to {pool.site.name} takes {text.duration(seconds)}."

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
        if self._yields_to_colleagues(start):
            return f": {COLLEAGUES_FIRST}"
        if shortfall.pool.id != self._as_placed.pool.id:
            return f" on any own pool: at best, {self._in_words(shortfall)}"
        return f": {self._in_words(shortfall)}"

    def _why_unplaced(self) -> str:
        """Jobs that differ only in name, as a sweep's do, have the same reason, which is worked out once."""
        job, known = self.job, self.plan.reasons_of_unplaced
        if (job.deadline or 0) > self.horizon.end and (far := self._without_own_gpus_in_time()):
            return far
        if self.plan.placements_by_row[self.row.id]:  # Its outdated place counts as free for it alone.
            return self._blocker(UNLIMITED)
        key = (replace(self.row, id=""), job.team_id, job.deadline, job.window, job.postponed_seconds)
        if key not in known:
            known[key] = self._blocker(UNLIMITED)
        return known[key]

    def _without_own_gpus_in_time(self) -> str | None:
        """For a job that is due past the horizon."""
        if (shortfall := self.plan.outlook.shortfalls.get(self.job.id)) is None:
            return None
        lack = "own GPUs have no room for it before its deadline"
        if shortfall.rent is None:
            return f"{lack}, and no rented pool could finish it in time"
        rent = self.snapshot.money(shortfall.rent)
        if shortfall.is_late:
            limit = "it may not be rented" if self.job.own_only else "that is more than its limits allow"
            return f"{lack}. Its rent would be about {rent}, but {limit}"
        return f"{lack}, so it will be rented for about {rent} as that draws near"

    def _blocker(self, finish_by: int) -> str:
        """Why it has no run that ends by the slot `finish_by`."""
        if self.row.after and self.row.release >= self.scenario.slots:
            is_its_own = any(int(name) in self.job.after for name in self.row.after)
            return "a job before it does not end inside the plan" if is_its_own else caps_in_words(self.job)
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
        for user_id, budget_name in (
            (self.job.owner_id, "its owner's monthly limit"),
            (None, "its team's monthly budget"),
        ):
            if (left := self._monthly_budget_left(user_id)) is not None and cost > left:
                renting = "renting it in time would cost" if self.job.deadline else "its rent would be"
                return f"{renting} {amount}, and {budget_name} leaves {money(left)}"
        if (budget := self.snapshot.rules.daily_rent_budget) is not None:
            return f"its rent of {amount} does not fit the daily budget of {money(budget)}"
        return None

    def _monthly_budget_left(self, user_id: int | None) -> Decimal | None:
        """Of its team, or that member, before this job's planned rent. None if there is no such budget."""
        if (use := self.plan.budgets.get((self.job.team_id, user_id))) is None:
            return None
        placement, month = self.snapshot.placement_of(self.job), use.month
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

    def _yields_to_colleagues(self, start: Instant) -> bool:
        place = self.snapshot.once(queue_places).get(self.job.id)
        ahead = filter(None, map(self.snapshot.placement_of, place.ahead if place else ()))
        return any(each.start < start and not each.cost for each in ahead)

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
            if int(last) not in self.job.after:
                return f"when its turn comes, as {caps_in_words(self.job)}"
            return f"after {self._name_of(self.snapshot.jobs[int(last)])} has completed"
        return "because its start was put off" if self.job.postponed_seconds else "its requested start"

    def _starts_at_release(self) -> bool:
        """The time to copy its data does not count as waiting."""
        start = self.plan.placed[self.row.id].runs[0][0]
        return start <= earliest_start(self.scenario, self.row, self._as_placed.pool)

    @cached_property
    def _as_placed(self) -> Candidate:
        placed = self.plan.placed[self.row.id]
        return Candidate(self.scenario, self.row, self.scenario.pool_by_id[placed.pool], placed.gpus)

    def _end_of(self, name: str) -> int:
        placed = self.plan.placed.get(name)
        return placed.runs[-1][1] if placed else self.scenario.slots

    def _name_of(self, other: JobSnapshot) -> str:
        return name_for(other.name, is_ours=other.team_id == self.job.team_id)

    def _in_words(self, shortfall: Shortfall) -> str:
        subpool = self.plan.problem.subpools[shortfall.pool.id]
        missing = text.count(shortfall.missing, "slice" if subpool.slice_key else "GPU")
        at, pool = self.horizon.time_of(shortfall.slot), subpool.pool
        out = (
            (pool.largest_size(at) or 0) - int(gpus_up(pool, Horizon(at, (at + SLOT,)))[0])
            if pool.is_own
            else 0
        )
        cause = f", with {text.count(out, 'GPU')} out of service or restricted" if out > 0 else ""
        return f"{subpool.name} is {missing} short {self.when(at)}{cause}"


def _large_enough(candidates: list[Candidate]) -> list[Candidate]:
    """Those whose pool has the job's GPUs in service at some time of the plan."""
    return [each for each in candidates if any(gpus is None or gpus >= each.gpus for gpus in each.pool.gpus)]
