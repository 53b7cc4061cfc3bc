"""Seeded random days with owners, their limits, choices of sizes, regions and slow links."""

import os
import random
from dataclasses import replace
from decimal import Decimal

import pytest

from core.money import to_cents, total
from core.slots import FOREVER
from planner.scheduling.caps import caps_of
from planner.scheduling.snapshot import Month, Scaling
from tests.planner.scheduling import test_random_starts as rules
from tests.planner.scheduling.random_fleet import CLOUD, HOME, WEST, RandomDay

MAX_GPUS = {1: 16, 2: 24, 3: None}
RENT_LIMIT = Decimal(40)


class DayOfMembers(RandomDay):
    def __init__(self, dice):
        super().__init__(dice, on_pass=rules.assert_pass_harms_nobody)
        sites = {each.id: replace(each, bandwidth_gbit=2, region="EU") for each in (HOME, WEST)}
        sites[CLOUD.id] = replace(CLOUD, region="US")
        pools = {
            pk: replace(pool, site=sites[pool.site.id]) for pk, pool in self.snapshot.fleet.pools.items()
        }
        pools[4] = replace(pools[4], machine_gpus=8, spans_from=FOREVER)
        self.snapshot = replace(
            self.snapshot,
            fleet=replace(self.snapshot.fleet, sites=sites, pools=pools),
            member_months={(2, 3): (Month(0, FOREVER, RENT_LIMIT, Decimal(0)),)},
        )

    def submit(self):
        earlier, dice = self.snapshot.jobs, self.dice
        super().submit()
        jobs = dict(earlier)
        for job in (job for job in self.snapshot.jobs.values() if job.id not in earlier):
            if job.throughput is None and not job.pinned_start:
                owner = dice.choice(list(MAX_GPUS))
                job = replace(job, owner_id=owner, max_gpus=MAX_GPUS[owner])
                choice = Scaling((job.num_gpus, 2 * job.num_gpus), 0.9, job.num_gpus)
                job = replace(job, **dice.choice([{}, {"regions": frozenset(["EU"])}]))
                job = replace(job, **dice.choice([{}, {"parent_id": 9000, "max_running": 2}]))
                job = replace(job, scaling=choice if dice.random() < 0.4 and not job.gpu_share else None)
            jobs[job.id] = job
        self.snapshot = replace(self.snapshot, jobs=jobs)


def assert_limits_hold(day):
    snapshot = day.snapshot
    runs = [run for run in snapshot.runs if run.start < min(run.end, snapshot.now)]
    for run in runs:
        held = [
            each
            for each in rules.overlapping(runs, run.start, run.start + 1)
            if each.job_id not in day.overran
        ]
        for cap in caps_of(snapshot.jobs[run.job_id]):
            under_it = (each for each in held if cap in caps_of(snapshot.jobs[each.job_id]))
            assert sum(cap.share_of(each.num_gpus) for each in under_it) <= cap.most
    theirs = (run for run in snapshot.runs if (run.team_id, snapshot.jobs[run.job_id].owner_id) == (2, 3))
    assert to_cents(total(run.cost for run in theirs)) <= RENT_LIMIT


@pytest.mark.parametrize("seed", range(int(os.environ.get("MEMBER_DAYS", 4))))
def test_a_day_of_members(seed):
    dice = random.Random(seed)
    day = DayOfMembers(dice)
    for _ in range(30):
        day.wait(dice.choice([1, 60, 600, 2000]) + dice.randrange(60))
        day.play_event()
        day.work()
    snapshot = day.snapshot
    for run, then in day.committed:
        rules.assert_may_start(run, then)
        assert run.num_gpus == then.jobs[run.job_id].num_gpus or then.jobs[run.job_id].throughput
    for job in snapshot.jobs.values():
        assert len({run.num_gpus for run in snapshot.runs_of(job.id) if run.start < run.end}) <= 1
    assert_limits_hold(day)
    rules.assert_nothing_overbooked(snapshot)
    rules.assert_chains_keep_their_order(snapshot)
    rules.assert_work_is_done_once(snapshot)
    assert any(snapshot.jobs[run.job_id].is_capped for run, _ in day.committed)
