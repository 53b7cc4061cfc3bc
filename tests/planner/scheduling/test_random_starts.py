"""Seeded random days with the fast path: whatever starts or stops between plans keeps the plans' rules."""

import random
from collections import Counter
from dataclasses import replace
from datetime import UTC

import pytest

from core.money import to_cents, total
from core.slots import DAY, HOUR, SLOT, round_up
from core.weekly_windows import openings
from planner.scheduling import durations
from planner.scheduling.eligibility import suits
from planner.scheduling.explain import Explainer
from planner.scheduling.explain_waiting import KEPT_FOR_ARRIVALS
from planner.scheduling.scenario_builder import build_problem
from tests.planner.scheduling.random_fleet import MIDNIGHT, RandomDay

EVENTS = 40


def overlapping(spans, start, end):
    return [each for each in spans if max(start, each.start) < min(end, each.end)]


def assert_pass_harms_nobody(before, after):
    now, runs = after.now, {run.id: run for run in after.runs}
    for old in (run for run in before.runs if run != runs[run.id]):
        new, job = runs[old.id], before.jobs[old.job_id]
        assert job.preemptible and not job.urgent
        left = job.work - sum(run.work_kept for run in before.runs_of(job.id))
        assert (new.end, new.work_lost) == (now, 0)
        assert new.work_kept == pytest.approx(min(left, old.work_by(now)))
        assert (new.state == "completed") == (old.work_by(now) >= left)
    for job in before.jobs.values():
        if job.throughput or job.pinned_start:
            assert after.placement_of(after.jobs[job.id]) == before.placement_of(job)


def assert_nothing_overbooked(snapshot):
    for pool in snapshot.fleet.pools.values():
        runs = [run for run in snapshot.runs if run.pool_id == pool.id]
        for at in {run.start for run in runs if run.start <= snapshot.now or run.tariff}:
            held, nodes, slices = overlapping(runs, at, at + 1), Counter(), Counter()
            for offer in overlapping(pool.offers, at, at + 1):
                assert offer.max_gpus is None or sum(run.num_gpus for run in held) <= offer.max_gpus
            for run in held if pool.is_own else ():
                assert sum(place[1] for place in run.placed) == run.num_gpus
                for node, gpus, *spot in run.placed:
                    assert pool.nodes[node].shared_nodes_id == run.shared_nodes_id
                    nodes[node] += gpus * (not spot)
                    slices[node, *spot] += bool(spot)
            assert all(gpus <= pool.nodes[node].num_gpus for node, gpus in nodes.items())
            assert max(slices.values(), default=0) <= 1
            for reservation in pool.reservations:
                inside = [run for run in held if run.reservation_id == reservation.id]
                assert sum(run.num_gpus for run in inside) <= reservation.num_gpus


def assert_may_start(run, snapshot):
    job, pool = snapshot.jobs[run.job_id], snapshot.fleet.pools[run.pool_id]
    assert run.start >= job.release and suits(job, pool, run.start)
    if job.throughput is None:
        assert pool.is_staffed(run.start, UTC)
    if job.window:
        spans = openings(job.window, UTC, run.start - DAY, run.end + DAY)
        assert any(opens <= run.start and run.end <= closes for opens, closes in spans)
    if run.copied_gb:
        assert run.start - run.prepare >= 60 * pool.site.copy_minutes
    assert pool.is_own or run.tariff.lasts_until(run.end)


def assert_respects_reservations(run, snapshot, overran):
    pool = snapshot.fleet.pools[run.pool_id]
    for reservation in pool.reservations:
        if run.reservation_id:
            assert run.team_id == reservation.team_id
            assert reservation.start <= run.start and run.end <= reservation.end
        elif overlapping([reservation], run.start, run.end) and not run.slice:
            at = max(run.start, reservation.start)
            others = (each for each in overlapping(snapshot.runs, at, at + 1) if each.job_id not in overran)
            held = [each for each in others if each.pool_id == pool.id and not each.reservation_id]
            gpus = sum(each.num_gpus for each in held if not each.slice)
            assert gpus + reservation.num_gpus <= pool.most_whole_gpus(at)


def assert_is_paid_for(run, snapshot):
    job, rules = snapshot.jobs[run.job_id], snapshot.rules
    spent = to_cents(durations.spent(snapshot.runs_of(job.id)))
    assert job.cost_ceiling is None or spent <= job.cost_ceiling
    if run.tariff and rules.approval_above:
        assert spent <= max(rules.approval_above, to_cents(job.approved_rent))
    for month in snapshot.teams[job.team_id].months:
        assert (
            to_cents(total(each.cost for each in snapshot.runs if each.team_id == job.team_id)) <= month.limit
        )
    for day in range(MIDNIGHT, run.end, DAY) if rules.daily_rent_budget else ():
        spent = total(each.cost_between(day, day + DAY) for each in snapshot.runs)
        assert to_cents(spent) <= rules.daily_rent_budget


def assert_chains_keep_their_order(snapshot):
    for run in (run for run in snapshot.runs if run.start < min(run.end, snapshot.now)):
        for earlier in map(snapshot.jobs.get, snapshot.jobs[run.job_id].after):
            assert earlier.state == "completed" and earlier.closed <= run.start


def finish_on_idle_gpus(job, snapshot):
    """If it started now, on nodes that no job, outage or reservation wants meanwhile. Else None."""
    now, runs, finishes = snapshot.now, snapshot.runs_of(job.id), []
    others = [run for run in (*snapshot.runs, *durations.planned_runs(snapshot)) if run.job_id != job.id]
    for pool in (pool for pool in snapshot.fleet.pools.values() if pool.is_own and suits(job, pool, now)):
        seconds = durations.work_left(job, runs) / job.num_gpus / pool.speed * HOUR
        finish = now + durations.restart_seconds(runs, snapshot.rules) + seconds
        end = round_up(int(finish) + 1)
        held = [run for run in overlapping(others, now, end) if run.pool_id == pool.id]
        in_use = {place[0] for run in held for place in run.placed}
        racks = (rack for rack in pool.racks if rack.is_up(now - SLOT, end))
        nodes = (node for rack in racks for node in rack.nodes if not node.shared_nodes_id)
        sizes = {node.id: node.num_gpus for node in nodes}
        idle = sum(gpus for node, gpus in sizes.items() if node not in in_use)
        idle = min(idle, sum(sizes.values()) - sum(run.num_gpus for run in held if not run.slice))
        idle -= sum(each.num_gpus for each in overlapping(pool.reservations, now - SLOT, end))
        has_data = pool.site.id in durations.data_sites(job, runs, snapshot.fleet)
        if idle >= job.num_gpus and has_data and pool.is_staffed(now, UTC):
            finishes.append(finish)
    return min(finishes, default=None)


def assert_no_job_waits_without_a_reason(day):
    snapshot = day.snapshot
    for job in day.jobs(state="waiting"):
        is_free_to_start = not (
            job.throughput or job.pinned_start or job.window or job.release > snapshot.now
        )
        if not is_free_to_start or any(snapshot.jobs[pk].state != "completed" for pk in job.after):
            continue
        finish, planned = finish_on_idle_gpus(job, snapshot), snapshot.placement_of(job)
        if finish is None or (planned and planned.completes and planned.finish <= finish):
            continue
        problem = build_problem(snapshot)
        why = Explainer(problem, day.considered).explain(job, with_help=False).text
        assert KEPT_FOR_ARRIVALS in why
        assert any(any(pool.opportunity_price or ()) for pool in problem.scenario.pools)


def assert_promises_were_kept(day):
    for pk, start in day.promised.items():
        job, runs = day.snapshot.jobs[pk], day.snapshot.runs_of(pk)
        if start < day.snapshot.now and not job.after:
            assert start in [run.start for run in runs if run.has_begun and run.state != "cancelled"]


def assert_work_is_done_once(snapshot):
    for job in (job for job in snapshot.jobs.values() if job.state == "completed" and not job.throughput):
        *earlier, last = (run for run in snapshot.runs_of(job.id) if run.state != "cancelled")
        done = sum(replace(run, state="running").work_by(run.end) - run.work_lost for run in (*earlier, last))
        assert done >= job.work - last.work_per_second


@pytest.mark.parametrize("seed", range(10, 16))
def test_a_day_of_starts_between_plans(seed):
    dice = random.Random(seed)
    day = RandomDay(dice, on_pass=assert_pass_harms_nobody)
    for _ in range(EVENTS):
        day.wait(dice.choice([1, 60, 600, 2000]) + dice.randrange(60))
        assert_promises_were_kept(day)
        day.play_event()
        day.work()
        assert_no_job_waits_without_a_reason(day)
    for run, snapshot in day.committed:
        assert_may_start(run, snapshot)
        assert_respects_reservations(run, snapshot, day.overran)
        if run.cost:
            assert_is_paid_for(run, snapshot)
    assert_nothing_overbooked(day.snapshot)
    assert_chains_keep_their_order(day.snapshot)
    assert_work_is_done_once(day.snapshot)
    assert sum(run.start % SLOT > 0 for run, _ in day.committed) >= 5
