"""What the fast path must check for itself, since no plan has the run that it starts."""

from dataclasses import replace
from decimal import Decimal

import pytest

from core.slots import HOUR
from fleet.snapshot import Downtime
from planner.scheduling import run_events
from planner.scheduling.advance import advance
from planner.scheduling.fast_path import start_ready_jobs
from planner.scheduling.snapshot import Rules
from tests.planner.scheduling.test_construction import (
    HOME,
    MORNING,
    company,
    job,
    own_pool,
    planned,
    rented_pool,
    with_jobs,
)


def started_at_once(snapshot):
    working = advance(snapshot)
    start_ready_jobs(working, considered=())
    return [run.pool_id for run in working.open_runs_of(1)]


def with_maintenance(pool, start):
    return replace(pool, racks=(replace(pool.racks[0], outages=(Downtime(start, start + HOUR, False),)),))


@pytest.mark.parametrize(("hours", "pools"), [(1, [1]), (3, [])])
def test_a_job_starts_before_maintenance_only_if_it_ends_by_then(hours, pools):
    snapshot = company([with_maintenance(own_pool(1, HOME, 1), MORNING + 2 * HOUR)])
    assert started_at_once(with_jobs(snapshot, job(1, "training", 8, hours))) == pools


def test_a_job_is_not_copied_home_into_maintenance_that_begins_after_a_slow_copy():
    home = replace(HOME, copy_minutes=600)
    snapshot = paused_on_spot(home)
    assert started_at_once(snapshot) == [1]
    pools = snapshot.fleet.pools | {1: with_maintenance(snapshot.fleet.pools[1], snapshot.now + 11 * HOUR)}
    assert started_at_once(replace(snapshot, fleet=replace(snapshot.fleet, pools=pools))) == []


def paused_on_spot(home):
    """Job 1 has done one of its three hours there, for 8.00. It may move to the idle own pool."""
    snapshot = company([own_pool(1, home, 1), rented_pool(4, "spot", ["1", "1"])])
    moving = replace(job(1, "training", 8, 3, checkpointable=True, preemptible=True), data_sites=(3,))
    snapshot = planned(snapshot, replace(moving, pinned_pool_id=4))
    working = advance(replace(snapshot, now=snapshot.placements[1].start + HOUR))
    run_events.paused(working, 1, "Reported", working.before.now)
    working.edit_job(1, pinned_pool_id=None, data_gb=10)
    return working.snapshot()


@pytest.mark.parametrize(
    ("ceiling", "budget", "pools"), [(None, None, [1]), (18, None, [1]), (17, None, []), (None, 17, [])]
)
def test_copying_a_checkpoint_home_keeps_to_the_cost_limit_and_the_daily_budget(ceiling, budget, pools):
    snapshot = paused_on_spot(replace(HOME, copy_price_per_gb=Decimal(1)))
    snapshot = with_jobs(snapshot, replace(snapshot.jobs[1], cost_ceiling=ceiling))
    assert started_at_once(replace(snapshot, rules=Rules(daily_rent_budget=budget))) == pools


def test_a_job_whose_work_is_done_completes_instead_of_being_preempted():
    """Its six minutes of work hold the GPUs for a whole slot."""
    short = job(1, "training", 8, 0.1, checkpointable=True, preemptible=True)
    snapshot = planned(company([own_pool(1, HOME, 1)]), short)
    now = snapshot.placements[1].start + 600
    urgent = job(2, "finetune", 8, 1, now, urgent=True, priority=2)
    working = advance(with_jobs(replace(snapshot, now=now), urgent))
    start_ready_jobs(working, considered=())
    assert [each.state for each in working.jobs.values()] == ["completed", "running"]
