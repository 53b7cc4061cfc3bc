"""What people do to carry the plan out: rent, start, pause and release."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal

from core.choices import Choices
from core.money import ZERO, to_cents
from core.slots import Instant
from fleet.snapshot import PoolSnapshot
from planner.scheduling import durations, rent
from planner.scheduling.snapshot import Approval, JobSnapshot, RunSnapshot, Snapshot, size_in_words
from planner.states import RunState, Trust

# Declining a start or a release puts it off by this much.
POSTPONE_HOURS = 1


class Action(Choices):
    """In the order in which things that are due together are done."""

    PAUSE = "pause", "Pause"
    RELEASE = "release", "Release"
    RENT = "rent", "Rent"
    START = "start", "Start"


@dataclass(frozen=True)
class ActionItem:
    """`is_next` is false while an earlier run of the job is still to come or going on."""

    action: Action
    at: Instant
    job: JobSnapshot
    pool: PoolSnapshot
    run: RunSnapshot
    is_next: bool
    whole_rent: Decimal | None = None  # of the job, on a step that rents
    approval: Approval | None = None  # that it waits for

    @property
    def needs_approval(self) -> bool:
        return self.approval is not None

    @property
    def event_id(self) -> str:
        """Stays while the step keeps its place and time."""
        return f"{self.action}-{self.job.id}-{self.pool.id}-{self.run.start}"

    @property
    def key(self) -> str:
        """Changes with the step's size and rent too, so that an answer is only for what was shown."""
        return f"{self.event_id}-{self.run.num_gpus}-{to_cents(self.whole_rent or ZERO) * 100:.0f}"

    @property
    def cost(self) -> Decimal | None:
        return self.run.cost if self.action == Action.RENT else None

    @property
    def effect_of_declining(self) -> str:
        if self.action == Action.RENT:
            return f"{self.pool.name} is not rented for it again, unless you undo this on the job's page."
        if self.action != Action.START:
            return f"It gets {POSTPONE_HOURS} h more." if self.run.completes else "It runs on to its end."
        unserved = ", and it is not served until then" if self.job.throughput is not None else ""
        unpinned = " Its pinned start is dropped." if self.job.pinned_start else ""
        return f"Its start is put off by {POSTPONE_HOURS} h{unserved}.{unpinned}"

    @property
    def place(self) -> str:
        return f"{size_in_words(self.run)} of {self.pool.name}"

    @property
    def sentence(self) -> str:
        gpus = self.place
        return {
            Action.RENT: f"Rent {gpus} for {self.job.name}",
            Action.START: f"{'Resume' if self.run.resume_seconds else 'Start'} {self.job.name} on {gpus}",
            Action.PAUSE: f"Checkpoint and pause {self.job.name} on {gpus}",
            Action.RELEASE: f"Release {gpus}, rented for {self.job.name}",
        }[self.action]


def due_actions(snapshot: Snapshot, start: Instant, end: Instant) -> list[ActionItem]:
    """The items due between two times that nobody has confirmed, in order."""
    by_job = defaultdict(list)
    for run in sorted((*snapshot.runs, *durations.planned_runs(snapshot)), key=lambda run: run.start):
        job = snapshot.jobs.get(run.job_id)
        was_rented = run.tariff and run.trust == Trust.CONFIRMED
        if job and not job.is_external and (run.end > run.start or was_rented):
            by_job[job.id].append(run)
    items = [
        item
        for job_id, runs in by_job.items()
        for item in _items_of(snapshot, snapshot.jobs[job_id], runs)
        if start <= item.at < end
    ]
    order = Action.values
    return sorted(items, key=lambda item: (item.at, order.index(item.action), item.job.id))


def _items_of(snapshot: Snapshot, job: JobSnapshot, runs: list[RunSnapshot]) -> Iterator[ActionItem]:
    ahead = [run for run in runs if run.is_open]
    approval = rent.approval_for(job, snapshot) if rent.needs_approval(job, snapshot) else None
    whole_rent = rent.rent_of(job, snapshot) if any(run.tariff for run in runs) else None
    for run in runs:
        pool = snapshot.fleet.pools[run.pool_id]
        is_next = not run.is_open or run is ahead[0]
        if run.is_launched:  # People only approve.
            if approval and is_next:
                yield ActionItem(Action.RENT, run.prepare, job, pool, run, is_next, whole_rent, approval)
            continue
        was_cut_short = not (run.is_open or run.completes)
        is_unconfirmed = run.trust == Trust.ASSUMED and not was_cut_short
        if not pool.is_own and is_unconfirmed:
            awaited = approval if is_next else None
            yield ActionItem(Action.RENT, run.prepare, job, pool, run, is_next, whole_rent, awaited)
        if is_unconfirmed or not run.has_begun:
            yield ActionItem(Action.START, run.start, job, pool, run, is_next and not approval)
        if run.end_confirmed:
            continue
        # Once the job has gone on, a step to pause it would be taken for its present run.
        has_gone_on = any(later.start > run.start and later.has_begun for later in runs)
        was_ended = run.completes or run.work_lost or run.state in (RunState.CANCELLED, RunState.UNKNOWN)
        if job.checkpointable and not (was_ended or has_gone_on):
            yield ActionItem(Action.PAUSE, run.end, job, pool, run, is_next and run.has_begun)
        if not pool.is_own:
            # Rented and then given up before its start: it is due at once.
            at = run.end if run.end > run.start else min(run.end, job.closed or snapshot.now)
            yield ActionItem(Action.RELEASE, at, job, pool, run, is_next and run.has_begun)
