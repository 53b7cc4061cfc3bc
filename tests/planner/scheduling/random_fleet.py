"""A random company without a database, whose clock, fast path and plans take turns as the workers' do."""

from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, time
from decimal import Decimal

from core.slots import DAY, FOREVER, HOUR, SLOT, round_up
from fleet.sharing.setups import Setup
from fleet.sharing.slices import Mode
from fleet.snapshot import (
    Downtime,
    Fleet,
    NodeSnapshot,
    PoolSnapshot,
    RackSnapshot,
    ReservationSnapshot,
    SharingSnapshot,
    SiteSnapshot,
)
from fleet.tariff import Offer
from planner.scheduling import rent, run_events
from planner.scheduling.advance import advance, drop_runs_without_room, hold_followers
from planner.scheduling.construction import new_submission
from planner.scheduling.demand import Demand, PastArrival
from planner.scheduling.fast_path import start_ready_jobs
from planner.scheduling.recheck import recheck
from planner.scheduling.replan_triggers import is_outdated, new_jobs
from planner.scheduling.scenario_builder import build_problem
from planner.scheduling.search import SolveLimits, search
from planner.scheduling.snapshot import JobSnapshot, Month, Rules, Snapshot, TeamSnapshot

MIDNIGHT = 20_000 * DAY
AFTERNOON = MIDNIGHT + 17 * HOUR
HOME, WEST, CLOUD = (
    SiteSnapshot(pk, name, name, name != "cloud", 15, Decimal("0.02"))
    for pk, name in enumerate(["home", "west", "cloud"], start=1)
)
SLICES = SharingSnapshot(1, tuple(Setup(Mode.MIG, {"3g.40gb": 2}, 1, 1.0).kinds("H100", 80)))
WINDOW = "19:00-22:00"


def rack(pk, sizes, outages=()):
    """A node of one GPU is cut into slices."""
    nodes = (NodeSnapshot(10 * pk + at, pk, "", n, 1 if n == 1 else None) for at, n in enumerate(sizes))
    return RackSnapshot(pk, "", sum(sizes), outages=tuple(outages), nodes=tuple(nodes))


def pool(pk, site, purchase="own", speed=2.0, **fields):
    return PoolSnapshot(
        pk, f"pool{pk}", f"pool{pk}", site, f"type{pk}", 80, "cuda", speed, purchase, **fields
    )


def random_fleet(dice):
    def soon():
        return AFTERNOON + dice.randrange(4, 24) * SLOT

    def offers(pk, prices, most_gpus):
        edges = [0, soon(), FOREVER]
        return tuple(
            Offer(10 * pk + at, edges[at], edges[at + 1], Decimal(price), Decimal(0), 1, most_gpus)
            for at, price in enumerate(prices)
        )

    maintenance = [Downtime(start := soon(), start + HOUR, False)] * dice.randrange(2)
    reservations = (ReservationSnapshot(1, 2, 8, start := soon(), start + 3 * HOUR),) * dice.randrange(2)
    home_racks = rack(1, [8, 8, 8, 1]), rack(2, [8, 8], maintenance)
    staffed = [None, (time(8), time(20))]
    pools = [
        pool(1, HOME, racks=home_racks, reservations=reservations, sharing=(SLICES,)),
        pool(2, WEST, speed=dice.choice([1.0, 2.0]), racks=(rack(3, [8, 8]),), staffed=dice.choice(staffed)),
        pool(
            *(3, CLOUD, "on_demand"),
            offers=offers(3, ["3", dice.choice(["2", "4"])], None),
            lead_minutes=dice.choice([0, 30]),
            staffed=dice.choice(staffed),
        ),
        pool(4, CLOUD, "spot", offers=offers(4, ["0.6", "1.2"][: dice.choice([1, 2, 2])], 16)),
    ]
    return Fleet({site.id: site for site in (HOME, WEST, CLOUD)}, {each.id: each for each in pools})


def random_company(dice):
    rules = Rules(
        move_price=3,
        min_run_seconds=600,
        daily_rent_budget=dice.choice([None, None, Decimal(60), Decimal(200)]),
        approval_above=dice.choice([None, Decimal(30)]),
    )
    months = (Month(0, FOREVER, Decimal(80), Decimal(0)),) * dice.randrange(2)
    teams = {
        1: TeamSnapshot(1, "team1", 0, 0, months, tuple(range(1000))),
        2: TeamSnapshot(2, "team2", dice.choice([0, 0.4]), 0, (), ()),
    }
    arrivals = [PastArrival(AFTERNOON - n * HOUR // 2, 8, 2, n % 2) for n in range(dice.choice([0, 100]))]
    demand = Demand.of(arrivals, AFTERNOON)
    return Snapshot(AFTERNOON, UTC, "EUR", rules, random_fleet(dice), {}, teams=teams, demand=demand)


def random_job(pk, snapshot, dice):
    now, team = snapshot.now, dice.choice([1, 2])
    kind = dice.choice(["experiment", "training", "batch"] * 3 + ["finetune", "inference"])
    job = JobSnapshot(pk, f"job {pk}", team, f"team{team}", kind, now, (HOME.id,))
    start = round_up(now) + dice.randint(1, 8) * SLOT
    if kind == "inference":
        sizes = {"throughput": 2.0 * dice.choice([4, 12]), "priority": 1, "sites": frozenset([HOME.id])}
        return replace(job, release=start, deadline=start + 2 * HOUR, **sizes)
    gpus, hours = dice.choice([1, 1, 2, 5, 8, 8, 16, 24]), dice.choice([0.1, 0.5, 1.3, 2, 5])
    has_checkpoints = dice.random() < 0.6
    job = replace(
        job,
        num_gpus=gpus,
        work=2 * gpus * hours,
        spread=dice.choice([0, 0.4]),
        value=dice.choice([1.0, 2.0, 20.0]),
        own_only=kind == "experiment",
        checkpointable=has_checkpoints,
        preemptible=has_checkpoints and dice.random() < 0.7,
        data_gb=dice.choice([0, 0, 500]),
        cost_ceiling=dice.choice([None, None, None, Decimal(25)]),
        deadline=now + int((hours + dice.choice([1, 4, 12])) * HOUR)
        if kind in ("batch", "finetune")
        else None,
        urgent=kind == "finetune",
        priority=2 if kind == "finetune" else 3,
    )
    earlier = [each.id for each in snapshot.jobs.values() if each.is_open]
    variants = [
        {"release": now + dice.randrange(2 * HOUR)},
        {"after": tuple(dice.sample(earlier, min(1, len(earlier))))},
        {"window": WINDOW} if has_checkpoints or hours < 3 else {},
        {"pinned_pool_id": 1, "pinned_start": start},
        {"num_gpus": 1, "work": 2 * hours, "gpu_share": 0.4, "named_speed": 2.0, "min_memory_gb": 32},
        {},
        {},
        {},
    ]
    return replace(job, **dice.choice(variants))


class RandomDay:
    """`on_pass` is called with the snapshots before and after each pass of the fast path."""

    def __init__(self, dice, on_pass):
        self.dice, self.on_pass = dice, on_pass
        self.snapshot = random_company(dice)
        self.considered, self.requests = frozenset(), []
        self.committed = []  # Each run as it was queued, with the snapshot that followed.
        self.promised = {}  # The planned starts of inference and pins, unless facts have overtaken them.
        self.overran = set()

    @contextmanager
    def changing(self):
        yield (working := advance(self.snapshot))
        hold_followers(working)
        drop_runs_without_room(working)
        self.snapshot = working.snapshot()
        self.committed += [(run, self.snapshot) for run in working.as_queued.values()]
        self.requests += working.reasons_to_replan

    def fast_path(self):
        with self.changing() as working:
            before = working.snapshot()
            start_ready_jobs(working, self.considered)
        self.on_pass(before, self.snapshot)
        return before.runs != self.snapshot.runs

    def plan(self):
        self.snapshot = replace(self.snapshot, now=self.snapshot.now + 1)
        with self.changing() as working:
            for job in self.jobs(state="waiting"):
                if job.pinned_start and job.pinned_start < self.snapshot.now:
                    working.edit_job(job.id, pinned_pool_id=None, pinned_start=None)
        snapshot, limits = self.snapshot, SolveLimits(0, 10, 1, False)
        submitted = new_submission(snapshot, self.considered)
        answer = search(build_problem(snapshot), limits, snapshot.placements.values(), submitted=submitted)
        self.considered = frozenset((job.id, job.revision) for job in self.jobs(state="waiting"))
        checked = recheck(snapshot, answer.decided, self.considered)
        assert not checked.unplaceable and not checked.score.violations
        self.snapshot, self.requests = replace(snapshot, placements=checked.placements), []
        for job in self.jobs(state="waiting"):
            self.promised.pop(job.id, None)
            if (job.throughput or job.pinned_start) and job.id in checked.placements:
                self.promised[job.id] = checked.placements[job.id].start

    def work(self):
        """Until neither the fast path nor a plan has anything left to do."""
        for _ in range(20):
            if self.fast_path():
                continue
            if not (self.requests or new_jobs(self.snapshot.jobs.values(), self.considered)):
                return
            self.plan()
        raise AssertionError("The fast path and the plans never come to rest")

    def wait(self, seconds):
        until = self.snapshot.now + seconds
        while (tick := round_up(self.snapshot.now + 1)) <= until:
            self.snapshot = replace(self.snapshot, now=tick)
            self.fast_path()
            if is_outdated(self.snapshot):
                self.requests.append("Off the plan")
            self.work()
        self.snapshot = replace(self.snapshot, now=max(until, self.snapshot.now))
        self.fast_path()

    def jobs(self, state):
        return [job for job in self.snapshot.jobs.values() if job.state == state]

    def play_event(self):
        events = [self.submit] * 10 + [self.finish_early] * 3 + [self.approve] * 2 + [self.overrun]
        self.dice.choice([*events, self.fail_rack, *[self.submit_long] * 3])()

    def submit_long(self):
        """A job that is worth preempting for others, renting, and bringing home."""
        pk, now = len(self.snapshot.jobs) + 1, self.snapshot.now
        job = JobSnapshot(pk, f"job {pk}", 2, "team2", "training", now, (HOME.id,), num_gpus=8, work=100.0)
        job = replace(
            job, value=10.0, checkpointable=True, preemptible=True, data_gb=self.dice.choice([0, 50])
        )
        self.snapshot = replace(self.snapshot, jobs=self.snapshot.jobs | {pk: job})

    def submit(self):
        """One job, or several at once. Short ones come as a sweep, which a plan may bundle."""
        for _ in range(self.dice.choice([1, 1, 1, 3])):
            job = random_job(len(self.snapshot.jobs) + 1, self.snapshot, self.dice)
            count = 4 if 0 < job.work < job.num_gpus / 2 and not job.pinned_start else 1
            sweep = {pk: replace(job, id=pk) for pk in range(job.id, job.id + count)}
            self.snapshot = replace(self.snapshot, jobs=self.snapshot.jobs | sweep)

    def finish_early(self):
        if jobs := [job for job in self.jobs(state="running") if job.throughput is None]:
            with self.changing() as working:
                run_events.finished(working, self.dice.choice(jobs).id, "Reported", self.snapshot.now)

    def overrun(self):
        """Only on own GPUs, since a rented job that overruns may exceed any limit."""
        running = (run for run in self.snapshot.runs if run.state == "running" and not run.tariff)
        if runs := [run for run in running if self.snapshot.jobs[run.job_id].throughput is None]:
            with self.changing() as working:
                run_events.needs_longer(working, pk := self.dice.choice(runs).job_id, "Reported", 0.7)
            self.overran.add(pk)
            self.promised, self.requests = {}, ["Overrun"]

    def approve(self):
        with self.changing() as working:
            for job in self.jobs(state="waiting"):
                if rent.needs_approval(job, self.snapshot):
                    working.edit_job(job.id, approved_rent=rent.rent_of(job, self.snapshot))

    def fail_rack(self):
        fleet, now = self.snapshot.fleet, self.snapshot.now
        first, second = fleet.pools[1].racks
        second = replace(second, outages=(*second.outages, Downtime(now, now + HOUR // 2, True)))
        pools = fleet.pools | {1: replace(fleet.pools[1], racks=(first, second))}
        self.snapshot = replace(self.snapshot, fleet=replace(fleet, pools=pools))
        self.promised, self.requests = {}, ["Failure"]
