"""Runs with crashes, duplicate tasks, time-outs and cancellations at every step.

Nothing lasting changes except in a database statement or a call to the provider, so faults strike there.
"""

import random
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from decimal import Decimal
from itertools import count

from django.db import connection
from django.utils import timezone

from core.errors import Conflict
from core.slots import SLOT
from fleet.backends.errors import NoCapacity, Rejected, Unreachable
from fleet.backends.interface import WorkerState
from fleet.models import Pool, Quote
from planner.dispatch.disks import NOTICE
from planner.dispatch.reconciler import reconcile
from planner.jobs.services import job_cancel, jobs_add
from planner.jobs.validation import JobRelations
from planner.models import Job, Launch, Run
from tests.planner.dispatch.cloud import Cloud, Program, install, now

RUNS = 1000
BATCH, TICK_SECONDS = 105, 30
ENDS = {"succeed": 12, "fail": 2, "lie": 1, "unsaved": 1, "vanish": 1, "reclaimed": 1, "hang": 2}
# A transaction has thousands of statements, so each of those is struck more seldom.
CRASH_CHANCES = {"price": 0.1, "launch": 0.02, "launched": 0.02, "release": 0.01, "released": 0.01}
CRASH_CHANCES |= {"planner_launch": 0.001}


class Crash(BaseException):
    pass


@dataclass
class Storm(Cloud):
    dice: random.Random = field(default_factory=lambda: random.Random(8))
    struck: Counter = field(default_factory=Counter)
    depth: int = 0  # of transactions, outside a pass
    passes_under_way: int = 0
    is_calm: bool = False

    def program_for(self, order):
        end = self.dice.choices(list(ENDS), list(ENDS.values()))[0]
        return Program(self.dice.randrange(30, 120), end, hears_stop=self.dice.random() < 0.7)

    def launch(self, order):
        self.list_lag, self.room = self.dice.choice([0, 0, 40, 90]), self.dice.choice([1, *[9] * 5])
        self.granted = {
            "usd": self.prices[order.product.purchase] * self.dice.choice([*[1] * 30, Decimal("1.04"), 2])
        }
        self.refusals = self.dice.choices([[], [NoCapacity("Sold out.")], [Rejected("No.")]], [40, 1, 1])[0]
        return super().launch(order)

    def hazard(self, where):
        if where != "list":  # That one runs in a thread of its own.
            self.strike(where)
        if not self.is_calm and self.dice.random() < 0.05:
            self.struck["time-out", where] += 1
            raise Unreachable("It timed out.")

    def at_statement(self, execute, sql, *rest):
        if sql.startswith(("INSERT", "UPDATE")):
            self.strike(sql.split('"')[1])
        return execute(sql, *rest)

    def strike(self, where):
        if self.is_calm:
            return
        if len(connection.atomic_blocks) == self.depth and self.passes_under_way == 1:
            if self.dice.random() < (0.0005 if "_" in where else 0.002):
                self.struck["duplicate", where] += 1
                self.one_pass()
            if self.dice.random() < 0.004:
                self.cancel_one(where)
        if self.dice.random() < CRASH_CHANCES.get(where, 0.0004):
            self.struck["crash", where] += 1
            raise Crash

    def cancel_one(self, where):
        self.is_calm = True
        if launches := list(Launch.objects.filter(closed_at=None).values_list("job", "state")):
            job_id, state = self.dice.choice(launches)
            self.struck["cancel", state] += 1
            with suppress(Conflict):
                job_cancel(Job.objects.get(pk=job_id), by=None, now=timezone.now())
        self.is_calm = False

    def one_pass(self):
        """False if it crashed."""
        self.passes_under_way += 1
        try:
            reconcile(timezone.now)
        except Crash:
            connection.needs_rollback = False  # Of the test's own transaction, which a process has not.
            return False
        finally:
            self.passes_under_way -= 1
        return True


def invented_job(company, dice):
    gpus, is_spot = dice.choice([8, 8, 8, 16]), dice.random() < 0.4
    size = {"kind": "batch", "gpus": gpus, "hours": 0.2, "work": gpus * 0.2 * company.h100.speed}
    record = {"image": "x", "command": "work", "checkpointable": is_spot, "retry_limit": 1}
    record["cleanup"] = dice.choice(["terminate"] * 9 + ["stop"])
    record["cost_ceiling"] = gpus * Decimal("0.36" if is_spot else "0.80")  # for about 17 minutes
    return Job(name="j", team=company.language, submitted_at=timezone.now(), urgent=True, **size, **record)


def test_no_duplicate_no_leak_no_ceiling_crossed_no_false_completion(company, tmp_path, monkeypatch, caplog):
    install(company, storm := Storm(), tmp_path, monkeypatch)
    # A heartbeat has its own connection, which this test's transaction locks out.
    monkeypatch.setattr("core.leases.BEAT_SECONDS", 3600)
    Quote.objects.update(min_billed_seconds=60)
    dice, storm.depth = storm.dice, len(connection.atomic_blocks)
    batches = count()
    while Launch.objects.exclude(sends=0).count() < RUNS:
        # A second batch meets the retries of the first. Then a new day keeps the snapshots small.
        if (batch := next(batches)) % 2 == 0:
            Job.objects.filter(state="waiting").update(state="cancelled", closed_at=timezone.now())
            company.go_to(f"2026-03-{4 + batch:02} 09:05")
        Pool.objects.update(unavailable_until=None)
        jobs_add(
            [(invented_job(company, dice), JobRelations((), ())) for _ in range(BATCH)],
            by=None,
            now=timezone.now(),
        )
        company.plan()
        company.clock.shift(timedelta(seconds=SLOT - now() % SLOT))
        for tick in range(SLOT // TICK_SECONDS * 2):
            storm.live_on()
            # Most runners report. The others must be looked up in the durable location.
            heard = [each for each in storm.billed() if each.outcome and int(each.id[2:], 16) % 4]
            for is_over in (False, True):
                keys = [each.order.key for each in heard if (each.outcome != "running") == is_over]
                Launch.objects.filter(key__in=keys).update(
                    heard_at=timezone.now(), reported_end="failed" * is_over
                )
            with connection.execute_wrapper(storm.at_statement):
                # A killed worker is replaced at once, except in one tick of ten.
                is_lost = dice.random() < 0.1
                while not (storm.one_pass() or is_lost):
                    pass
            assert not Launch.objects.filter(closed_at=None).exclude(
                run__state__in=["provisioning", "running"]
            )
            still_billed = {machine.order.key for machine in storm.billed()}
            assert not Launch.objects.filter(key__in=still_billed).exclude(closed_at=None)
            if tick > 3 and not Launch.objects.filter(closed_at=None).exists():
                break
            company.clock.shift(timedelta(seconds=TICK_SECONDS))

    assert not caplog.records
    assert storm.duplicates == 0
    kept = set(Launch.objects.filter(keeps_disks=True).values_list("key", flat=True))
    left = [machine for machine in storm.machines if machine.state != WorkerState.GONE]
    assert [each for each in left if each.state != WorkerState.STOPPED or each.order.key not in kept] == []
    assert not Run.objects.filter(state__in=["provisioning", "running"])

    spent = Counter()
    for machine in storm.machines:
        spent[machine.order.job_id] += machine.cost
    ceilings = dict(Job.objects.values_list("pk", "cost_ceiling"))
    assert [job for job, cost in spent.items() if cost > ceilings[job]] == []
    assert set(Job.objects.filter(state="completed").values_list("pk", flat=True)) <= storm.finished_jobs
    unsaved = [
        each for each in storm.machines if each.outcome == "unsaved" and each.state == WorkerState.GONE
    ]
    # The only copy of an output goes only at the cost limit, and after the full notice.
    for launch in Launch.objects.filter(key__in=[each.order.key for each in unsaved], ending="unsaved"):
        assert launch.disks_warned_at + NOTICE <= launch.disks_expire_at <= timezone.now()

    # The storm must have struck everywhere, and runs must still get done.
    endings = Counter(Launch.objects.values_list("ending", flat=True))
    assert endings["completed"] > RUNS // 3
    assert {"failed", "unsaved", "lost", "reclaimed", "ceiling", "rejected", "no_capacity", "mismatch"} < set(
        endings
    )
    calls = ("price", "launch", "launched", "release", "released")
    assert {(fault, where) for fault in ("crash", "time-out") for where in calls[1:]} < set(storm.struck)
    cancelled_in = {where for fault, where in storm.struck if fault == "cancel"}
    assert len(cancelled_in) >= len(Launch.State)
    assert sum(times for (fault, _), times in storm.struck.items() if fault == "duplicate") >= RUNS // 150
    assert any(fault == "crash" and where not in CRASH_CHANCES for fault, where in storm.struck)
