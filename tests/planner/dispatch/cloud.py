"""An invented provider with the worst habits of the real ones: no idempotency, a late list, no limits.

It plays the runner too, in a real folder, and keeps its own books.
"""

import json
from dataclasses import dataclass, field
from datetime import timedelta
from decimal import Decimal
from pathlib import Path

from django.utils import timezone

from core.models import Installation, Team
from core.services import audit
from core.slots import instant
from fleet.backends.errors import NoCapacity, Unreachable
from fleet.backends.interface import Order, Worker, WorkerState
from fleet.backends.runner.runner import STOP_NAME, marker_name, receipt_name
from fleet.models import Backend, Pool, Site, StorageRoot, Tenancy
from fleet.services import backends
from planner.dispatch.reconciler import reconcile
from planner.models import Launch, PlanningRules


def now():
    return instant(timezone.now())


@dataclass(frozen=True)
class Program:
    """`end` is what it does after `seconds`: succeed, fail, lie, unsaved, vanish, reclaimed, hang or mute."""

    seconds: int = 300
    end: str = "succeed"
    hears_stop: bool = True


@dataclass
class Machine:
    id: str
    order: Order
    rank: int
    program: Program
    created: int
    listed_from: int
    usd: Decimal
    state: WorkerState = WorkerState.STARTING
    outcome: str = ""
    let_go: int | None = None
    goes_at: int | None = None
    keeps_disks: bool = False
    was_reclaimed: bool = False

    @property
    def cost(self):
        return self.usd * max(60, (self.let_go or now()) - self.created) / 3600


@dataclass
class Cloud:
    prices: dict = field(default_factory=lambda: {"on_demand": Decimal(24), "spot": Decimal("9.6")})
    machines: list = field(default_factory=list)
    strangers: list = field(default_factory=list)
    programs: dict = field(default_factory=dict)  # by job id, one for each attempt
    refusals: list = field(default_factory=list)
    granted: dict = field(default_factory=dict)
    room: int = 10**6  # for one request
    list_lag: int = 0
    boot_seconds: int = 20
    is_down: bool = False
    touched: list = field(default_factory=list)
    finished_jobs: set = field(default_factory=set)
    duplicates: int = 0
    console: bytes = b""

    def hazard(self, where):
        """Called before and after each effect."""
        if self.is_down:
            raise Unreachable("It timed out.")

    def program_for(self, order):
        return (self.programs.get(order.job_id) or [Program()]).pop(0)

    def request(self, order):
        return {"name": order.key, "token": order.token}

    def price(self, product):
        self.hazard("price")
        return self.prices.get(product.purchase)

    def launch(self, order):
        self.hazard("launch")
        if self.refusals:
            raise self.refusals.pop(0)
        program, made = self.program_for(order), []
        for rank in range(order.machines):
            if rank >= self.room:
                raise NoCapacity("It is sold out.", made)
            live = (each for each in self.billed() if (each.order.job_id, each.rank) == (order.job_id, rank))
            self.duplicates += any(live)
            usd = self.granted.get("usd", self.prices.get(order.product.purchase, Decimal(0)))
            name = f"i-{len(self.machines):08x}"
            self.machines.append(Machine(name, order, rank, program, now(), now() + self.list_lag, usd))
            made.append(self._worker(self.machines[-1]))
            self.hazard("launched")
        return made

    def workers(self):
        self.hazard("list")
        listed = (each for each in self.machines if each.listed_from <= now())
        recent = (each for each in listed if each.state != WorkerState.GONE or each.let_go > now() - 60)
        return [*map(self._worker, recent), *self.strangers]

    def release(self, worker, *, keep_disks):
        self.hazard("release")
        self.touched.append((worker.id, keep_disks))
        for machine in (
            each for each in self.machines if each.id == worker.id and each.state != WorkerState.GONE
        ):
            machine.keeps_disks, machine.goes_at = keep_disks, machine.goes_at or now() + 10
            machine.state = WorkerState.STOPPING if machine.let_go is None else machine.state
        self.hazard("released")

    def forgotten_workers(self, key, since):
        return []

    def log_of(self, worker, order):
        return {worker.rank: self.console} if self.console else {}

    def billed(self):
        return [machine for machine in self.machines if machine.let_go is None]

    def _worker(self, machine):
        product = machine.order.product
        product = type(product)(**vars(product) | self.granted.get("product", {}))
        facts = {"rank": machine.rank, "created": machine.created, "was_reclaimed": machine.was_reclaimed}
        return Worker(
            machine.id, machine.order.key, machine.state, product=product, usd_per_hour=machine.usd, **facts
        )

    def live_on(self):
        for machine in (each for each in self.machines if each.state != WorkerState.GONE):
            if machine.program.end == "mute" and machine.state == WorkerState.STARTING:
                machine.state = WorkerState.RUNNING
            elif machine.goes_at and machine.goes_at <= now():
                machine.let_go, machine.goes_at = machine.let_go or machine.goes_at, None
                machine.state = WorkerState.STOPPED if machine.keeps_disks else WorkerState.GONE
            elif machine.state == WorkerState.STARTING and now() >= machine.created + self.boot_seconds:
                machine.state = WorkerState.RUNNING
                self._say(machine, "running")
            elif machine.state == WorkerState.RUNNING and machine.outcome == "running":
                self._work(machine)

    def _work(self, machine):
        """Like a RunPod pod, it stays up and billed after its program has ended."""
        order, program = machine.order, machine.program
        if program.hears_stop and Path(order.state, STOP_NAME).exists():
            self._say(machine, "stopped", checkpoint_at=now())
        elif now() < machine.created + program.seconds + 20 * machine.rank or program.end == "hang":
            return
        elif program.end in ("vanish", "reclaimed"):
            machine.state, machine.let_go, machine.was_reclaimed = (
                WorkerState.GONE,
                now(),
                program.end == "reclaimed",
            )
            self._say(machine, "running", checkpoint_at=now() - 60 if order.checkpoints else None)
        elif program.end in ("fail", "unsaved"):
            self._say(machine, program.end.replace("fail", "failed"), exit_code=3)
        else:
            output = Path(order.output)
            _write(
                output / marker_name(machine.rank),
                {"key": order.key, "rank": machine.rank, "files": {"out": 2}},
            )
            if program.end == "succeed":
                _write(output / "out", {})
                self.finished_jobs |= {order.job_id} if machine.rank == order.machines - 1 else set()
            self._say(machine, "completed")

    def _say(self, machine, outcome, **more):
        machine.outcome, order = outcome, machine.order
        receipt = {
            "key": order.key,
            "rank": machine.rank,
            "outcome": outcome,
            "started_at": machine.created + 20,
        }
        _write(Path(order.state, receipt_name(machine.rank)), receipt | {"at": now()} | more)


def _write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def install(company, cloud, folder, monkeypatch):
    """Gives the company's rented pools this cloud, as machines of 8 GPUs at the prices of their quotes."""
    for quote in (company.on_demand, company.spot):
        type(quote).objects.filter(pk=quote.pk).update(instance_gpus=8, product="p5", currency="USD")
    Pool.objects.exclude(purchase="own").update(instance_gpus=8, product="p5")
    Site.objects.filter(pk=company.cloud.pk).update(location="eu-1", copy_minutes=0)
    Installation.objects.update(currency="USD")
    rules = PlanningRules.load()
    rules.approval_above = Decimal(10**9)  # Nothing is rented until an admin has set a limit.
    audit.save(rules, by=company.admin)
    company.pool.delete()
    monkeypatch.setattr(backends, "import_string", lambda _: lambda setup: cloud)
    root = StorageRoot.objects.create(location=str(folder))
    backend = Backend(name="Cloudco", kind="ec2", root=root, launch_template="gpu")
    company.backend = backends.backend_save(backend, by=None, pools=Pool.objects.all())
    for team in Team.objects.all():
        Tenancy.objects.create(backend=backend, team=team, instance_profile=team.slug)

    def run_for(seconds, step=20):
        for _ in range(0, seconds, step):
            company.clock.shift(timedelta(seconds=step))
            cloud.live_on()
            reconcile(timezone.now)

    def start(job):
        """Plans, moves to the job's start, and makes one pass."""
        company.plan()
        job.refresh_from_db()
        company.clock.move_to(job.planned_start)
        reconcile(timezone.now)
        return Launch.objects.filter(job=job).first()

    company.run_for, company.start = run_for, start


def leave_output(order):
    """As the runners of a program that has succeeded do."""
    _write(Path(order.output, "out"), {})
    for rank in range(order.machines):
        own = {"key": order.key, "rank": rank}
        _write(Path(order.output, marker_name(rank)), own | {"files": {"out": 2}})
        _write(
            Path(order.state, receipt_name(rank)),
            own | {"outcome": "completed", "started_at": now(), "at": now()},
        )
