"""Why a job is rented, waits or is late. An explanation gives the one reason that binds."""

from dataclasses import dataclass, replace

from core import text
from core.slots import FOREVER
from planner.scheduling import lateness, rent
from planner.scheduling.caps import caps_in_words
from planner.scheduling.dependencies import awaited, holder
from planner.scheduling.eligibility import blocker, suits
from planner.scheduling.explain_waiting import WaitingJob
from planner.scheduling.horizon import Horizon
from planner.scheduling.plan_view import PlanView
from planner.scheduling.preemption import may_stop_at
from planner.scheduling.scenario_builder import PlanningProblem
from planner.scheduling.snapshot import JobSnapshot, Placement, RunSnapshot, Snapshot, size_in_words
from planner.scheduling.suggestions import Suggestion, suggestions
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


@dataclass(frozen=True)
class Explanation:
    code: str
    text: str
    helps: tuple[Suggestion, ...] = ()


class Explainer:
    """Looks at one job at a time, with the rest of the current plan left as it is."""

    def __init__(self, problem: PlanningProblem, considered: frozenset[tuple[int, int]]) -> None:
        """`considered` holds the id and revision of each job that the current plan knew."""
        self.problem, self.snapshot, self.considered = problem, problem.snapshot, considered
        self.plan = PlanView(problem)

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
            return _beyond_plan(job, snapshot, self.problem.horizon, reason)
        if reason:
            found = Explanation("nowhere", reason)
        elif (job.id, job.revision) not in self.considered:
            return Explanation("pending", UNPUBLISHED if snapshot.rules.review_first else BEING_PLANNED)
        else:
            with self.plan.without(row):
                found = Explanation(*WaitingJob(self.plan, job, row).explain())
            if (runs := snapshot.runs_of(job.id)) and runs[-1].work_kept and job.throughput is None:
                stopped = f"It was stopped {snapshot.when(runs[-1].end)}, and goes on from its checkpoint."
                found = replace(found, text=f"{stopped} {found.text}")
        return replace(found, helps=suggestions(snapshot, job)) if with_help else found


def with_reasons(problem: PlanningProblem, placements: dict[int, Placement]) -> dict[int, Placement]:
    """The placements, each rented one with the reason that stays on record once it has started."""
    snapshot = problem.snapshot
    plan = PlanView(replace(problem, snapshot=replace(snapshot, placements=placements)))
    explained = dict(placements)
    for job_id, placement in placements.items():
        row, earlier = problem.job_for(job_id), snapshot.placements.get(job_id)
        if placement.started and earlier and earlier.pool_id == placement.pool_id:
            explained[job_id] = replace(placement, reason=earlier.reason, is_pinned=earlier.is_pinned)
        elif row and not placement.started and not snapshot.fleet.pools[placement.pool_id].is_own:
            cause = WaitingJob(plan, snapshot.jobs[job_id], row, with_dates=True).why_rented()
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
    if run.state == RunState.PROVISIONING and run.copied_gb:
        sentences.append(f"Its {run.copied_gb:,.0f} GB are being copied to {pool.site.name}.")
    if not pool.is_own:
        copying = f", with {snapshot.money(run.copy_cost)} for copying" if run.copy_cost else ""
        sentences.append(f"The rent comes to {snapshot.money(rent.rent_of(job, snapshot))}{copying}.")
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


def _beyond_plan(job: JobSnapshot, snapshot: Snapshot, horizon: Horizon, reason: str | None) -> Explanation:
    code = "late" if lateness.is_late(job, snapshot) else "later"
    if awaited(job, snapshot.jobs):
        return Explanation(code, "It is planned once the jobs before it end inside the plan.")
    if job.throughput is not None and job.release >= (job.deadline or FOREVER):
        return Explanation(code, "It is not served: its start was put off until after its end.")
    if job.is_capped and not reason and max(job.release, job.pinned_start or 0) < horizon.end:
        return Explanation(code, f"Its turn comes after the plan's end, because {caps_in_words(job)}.")
    start = snapshot.when(max(job.release, job.pinned_start or 0))
    return Explanation(code, reason or f"It starts {start} or later, past the plan's end.")
