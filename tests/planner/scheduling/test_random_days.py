"""Plays seeded days of random events against a fake clock, and checks what must always hold.

test_random_starts.py checks the fast path's rules in more detail, without a database.
"""

import random
from collections import defaultdict
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal

import pytest
from django.core.exceptions import ValidationError
from django.utils import timezone

from core.errors import Conflict
from core.services import audit
from core.slots import FOREVER, HOUR, SLOT, instant
from fleet.models import Outage, Rack, Reservation, Site
from fleet.services.outages import outage_save, rack_fail, rack_repair
from fleet.services.reservations import reservation_save
from planner.dashboard.action_items import compute_action_list, open_proposals
from planner.dashboard.selectors import load_days
from planner.engine import check, parse_scenario, placements_from_dict
from planner.jobs.models import PLANNED
from planner.jobs.services import job_cancel, job_save
from planner.models import Job, Plan, ReplanRequest, Run, Solve
from planner.plans.overrides import action_item_resolve, job_pin, proposal_answer
from planner.plans.replanning import replan_if_due
from planner.plans.snapshots import load_snapshot, run_snapshot
from planner.runs.fast_path import start_ready_jobs
from planner.runs.tick import follow_clock
from planner.scheduling.durations import planned_runs
from tests.company import ZONE, Company, fresh, local

EVENINGS = {
    "ordinary": "2026-03-03 17:05",
    "clocks go forward": "2026-03-28 19:05",
    "clocks go back": "2026-10-24 19:05",
}
EVENTS = 45


class Player:
    def __init__(self, company, seed):
        self.company, self.chance = company, random.Random(seed)
        self.pools = [company.pool, company.add_pool(audit.save(Site(name="West"), by=None), "A100", 192)]
        self.begun, self.stopped_by_report = {}, set()

    def now(self):
        return timezone.now()

    def later(self, low, high):
        return self.now() + timedelta(minutes=self.chance.randint(low, high))

    def some(self, **conditions):
        jobs = list(Job.objects.filter(PLANNED, throughput=None, **conditions).order_by("pk"))
        if not jobs:
            raise Conflict("There is no such job.", code="none")
        return self.chance.choice(jobs)

    def rack(self):
        return self.chance.choice(list(Rack.objects.order_by("pk")))

    def submit(self):
        chance = self.chance
        kind = chance.choice(["training", "finetune", "batch", "experiment"])
        self.company.submit(
            kind,
            chance.choice([8, 24, 64, 100]),
            chance.choice([0.3, 1, 2.6, 5, 9]),
            team=chance.choice([self.company.language, self.company.vision]),
            deadline=self.later(60, 900) if kind in ("finetune", "batch") else None,
            urgent=kind == "finetune" and chance.random() < 0.4,
            checkpointable=(has_checkpoints := kind == "training" or chance.random() < 0.5),
            preemptible=has_checkpoints and chance.random() < 0.5,
            count=chance.choice([1, 1, 1, 3]),
        )

    def fail_rack(self):
        rack_fail(self.rack(), by=None, now=self.now())

    def repair_racks(self):
        for rack in Rack.objects.all():
            rack_repair(rack, by=None, now=self.now())

    def plan_maintenance(self):
        rack, start = self.rack(), self.later(20, 300)
        outage_save(
            Outage(pool=rack.pool, rack=rack, starts_at=start, ends_at=start + timedelta(minutes=80)), by=None
        )

    def reserve(self):
        window = {"starts_at": self.later(0, 120), "ends_at": self.later(180, 400)}
        reservation_save(
            Reservation(pool=self.chance.choice(self.pools), team=self.company.vision, num_gpus=32, **window),
            by=None,
        )

    def change_price(self):
        self.company.quote(
            self.chance.choice(["0.80", "2.10"]),
            purchase="spot",
            valid_from=self.now(),
            valid_until=self.later(60, 400),
        )

    def change_budget(self):
        self.company.rules(daily_rent_budget=self.chance.choice([None, Decimal(500), Decimal(3000)]))

    def overrun(self):
        self.company.report(self.some(state="running"), "needs_longer", hours=self.chance.choice([0.5, 2]))

    def report_progress(self):
        self.company.report(self.some(state="running"), "progress", percent=self.chance.choice([40, 90]))

    def end_early(self):
        self.company.report(job := self.some(state="running"), "finished")
        self.stopped_by_report.add(job.pk)

    def crash(self):
        self.company.report(self.some(state="running"), "failed", retry=self.chance.random() < 0.7)

    def pause(self):
        self.company.report(self.some(state="running", checkpointable=True), "paused")

    def answer_step(self):
        """Those that lie ahead: declining one that has passed says that facts differ, and may overbook."""
        steps = [
            step
            for step in compute_action_list(self.now()).rows
            if step.at > instant(self.now())
            and (step.at < instant(self.now()) + 6 * HOUR or step.needs_approval)
        ]
        if steps:
            step = self.chance.choice(steps)
            action_item_resolve(step.key, done=step.action == "rent", by=self.company.planner, now=self.now())

    def accept_pause(self):
        for row in open_proposals():
            proposal_answer(
                Job.objects.get(pk=row["job"].id),
                accept=True,
                pause=row["proposal"].pause,
                by=None,
                now=self.now(),
            )

    def deny_start(self):
        self.company.report(self.some(state="running"), "never_started")

    def cancel(self):
        job_cancel(self.some(closed_at=None), by=None, now=self.now())

    def edit(self):
        job = self.some(state="waiting", group=None, runs=None)
        job.hours *= 1.5
        job_save(job, by=None)

    def pin(self):
        start = self.later(60, 240).replace(minute=0, second=0)
        job_pin(
            self.some(state="waiting"),
            pool=self.chance.choice(self.pools),
            start=start,
            by=None,
            now=self.now(),
        )

    def play_event(self):
        common = [self.submit] * 9 + [self.fail_rack, self.repair_racks, self.overrun] * 2
        rare = [
            self.plan_maintenance,
            self.reserve,
            self.change_price,
            self.change_budget,
            self.report_progress,
        ]
        rare += [self.end_early, self.crash, self.deny_start, self.cancel, self.edit, self.pin]
        rare += [self.pause, self.answer_step, self.accept_pause] * 2
        with suppress(Conflict, ValidationError):
            self.chance.choice(common + rare)()

    def let_pass(self, minutes):
        self.company.clock.shift(timedelta(minutes=minutes, seconds=self.chance.randrange(60)))
        follow_clock(now=self.now())
        self.start_ready_jobs()

    def start_ready_jobs(self):
        """Now and then its worker is busy, and the next plan comes first."""
        if self.chance.random() < 0.8:
            start_ready_jobs(now=self.now())

    def replan(self):
        """Time passes while it solves, so now and then a job starts before the plan is published."""

        def running_clock():
            self.company.clock.shift(timedelta(seconds=self.chance.choice([1, 1, 1, 40])))
            return self.now()

        self.start_ready_jobs()
        while ReplanRequest.objects.exists():
            if replan_if_due(running_clock, iterations=60):
                assert not Solve.objects.exclude(error="").exists()
                assert_plan_is_sound()
                self.start_ready_jobs()

    def check_started_jobs_stay(self):
        for run in Run.objects.filter(events__state="running"):
            place = (run.pool_id, run.num_gpus, run.racks, run.starts_at)
            assert self.begun.setdefault(run.pk, place) == place


def assert_nothing_overbooked(runs):
    """Rack by rack, and for each job that it is in one place at a time."""
    sizes, changes_by_rack, spans_by_job = (
        dict(Rack.objects.values_list("pk", "num_gpus")),
        defaultdict(list),
        defaultdict(list),
    )
    for run in (run for run in runs if run.end > run.start):
        spans_by_job[run.job_id].append((run.start, run.end))
        assert run.tariff or sum(gpus for _, gpus in run.racks) == run.num_gpus
        for rack, gpus in run.racks:
            changes_by_rack[rack] += [(run.start, gpus), (run.end, -gpus)]
    for rack, steps in changes_by_rack.items():
        held = 0
        for _, gpus in sorted(steps):
            held += gpus
            assert held <= sizes[rack]
    for spans in spans_by_job.values():
        edges = [edge for span in sorted(spans) for edge in span]
        assert edges == sorted(edges)


def assert_plan_is_sound():
    plan, snapshot = Plan.objects.current(), load_snapshot(timezone.now())
    if plan:
        assert not check(parse_scenario(plan.scenario), placements_from_dict(plan.answer["plan"])).violations
        assert_nothing_overbooked(
            [*(run for run in snapshot.runs if run.state == "running"), *planned_runs(snapshot)]
        )


def assert_nothing_ran_on_a_failed_rack(runs):
    for outage in Outage.objects.filter(kind="failure"):
        start, end = instant(outage.starts_at), instant(outage.ends_at) if outage.ends_at else FOREVER
        assert not [
            run
            for run in runs
            if outage.rack_id in dict(run.racks) and max(start, run.start) < min(end, run.end)
        ]


def assert_done_exactly_once(job, reported):
    runs = [run_snapshot(run) for run in job.runs.all()]
    assert sum(run.state == "completed" for run in runs) == 1
    assert sum(run.work_kept for run in runs) == pytest.approx(job.work)
    # By the clock alone: the time held, less restarts and lost work, is the work, rounded up to a slot.
    by_clock = sum(
        run.work_per_second * max(0, run.end - run.start - run.resume_seconds) - run.work_lost for run in runs
    )
    last_slot = next(run for run in runs if run.state == "completed").work_per_second * SLOT
    assert job.work - 1e-3 <= by_clock <= job.work + last_slot + 1e-3 or reported


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("evening", EVENINGS)
def test_a_day_of_random_events(db, clock, evening, seed):
    clock.move_to(local(EVENINGS[evening]))
    first_day, company = timezone.localdate(timezone=ZONE), Company(clock)
    player = Player(company, f"{evening} {seed}")
    profile = [{"from": "02:30", "gpus": 8}, {"from": "18:00", "gpus": 16}]
    company.submit("inference", None, None, profile=profile, deadline=player.later(1500, 1500))
    for _ in range(EVENTS):
        player.let_pass(player.chance.choice([0, 1, 4, 14, 15, 40, 110]))
        player.play_event()
        player.check_started_jobs_stay()
        if player.chance.random() < 0.8:
            player.replan()

    company.rules(daily_rent_budget=None)
    player.repair_racks()
    for _ in range(60):
        player.replan()
        player.check_started_jobs_stay()
        if not Job.objects.filter(PLANNED, closed_at=None).exists():
            break
        player.let_pass(240)

    runs = [run_snapshot(run) for run in Run.objects.all()]
    assert len(runs) > 10 and sum(run.prepare % SLOT > 0 for run in runs) > 3
    assert_nothing_overbooked(runs)
    assert_nothing_ran_on_a_failed_rack(runs)
    for job in Job.objects.filter(PLANNED, throughput=None).exclude(state__in=["cancelled", "failed"]):
        assert fresh(job).state == "completed"
        assert_done_exactly_once(job, job.pk in player.stopped_by_report)

    days = range((timezone.localdate(timezone=ZONE) - first_day).days + 1)
    periods = [
        load_days(company.planner, first_day + timedelta(days=day), now=timezone.now()).source.period
        for day in days
    ]
    assert (periods[1].end - periods[1].start) / HOUR == {"clocks go forward": 23, "clocks go back": 25}.get(
        evening, 24
    )
    figures = [period.figures() for period in periods]
    assert sum(day.work_done for day in figures) == pytest.approx(
        sum(run.work_kept for run in Run.objects.filter(job__throughput=None))
    )
    assert float(sum(day.spend for day in figures)) == pytest.approx(float(sum(run.cost for run in runs)))
