"""The simulation of a scheduler's queue, and the run times that it draws."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.likely_starts import queue_of
from benchmarks.observed_cluster import Cluster, ClusterJob
from core.slots import HOUR
from fleet.backends.cluster_state import Request
from planner.scheduling.cluster_queue.forecast import forecast_starts
from planner.scheduling.cluster_queue.run_time_draws import RunTimes
from planner.scheduling.cluster_queue.simulation import place, play
from planner.scheduling.cluster_queue.state import (
    EndedJob,
    JobTraits,
    Queue,
    QueuedJob,
    QueueNode,
    RunningJob,
)

NOW = 10**9


def traits(gpus=8, limit=10, user="ada", name=""):
    return JobTraits(name, user, "lab", gpus, limit and limit * HOUR)


def queue(running, waiting, *, nodes=2, reserves=True, sets=None):
    """A running job is (node, GPUs, limit), and a waiting one (parts, limit, node set)."""
    return Queue(
        NOW,
        tuple(QueueNode(f"n{index}", 1, 8) for index in range(nodes)),
        tuple(map(frozenset, sets or [range(nodes)])),
        tuple(RunningJob(traits(gpus, limit), NOW, ((node, gpus),)) for node, gpus, limit in running),
        tuple(
            QueuedJob(str(rank), traits(sum(parts), limit), NOW, Request(parts=parts), node_set)
            for rank, (parts, limit, node_set) in enumerate(waiting)
        ),
        reserves,
    )


def starts(state):
    return [each and (each.start - NOW) / HOUR for each in forecast_starts(state, [], HOUR).starts]


def test_slurm_lets_a_job_pass_only_if_it_ends_before_the_blocked_one_starts():
    running, large = [(0, 8, 4)], ((8, 8), 2, 0)
    assert starts(queue(running, [large, ((8,), 5, 0), ((8,), 3, 0)])) == [4, 6, 0]


@pytest.mark.parametrize(("limit", "window", "small_start"), [(30, 48, 32), (30, 24, 0), (None, 720, 0)])
def test_a_job_that_cannot_start_within_the_backfill_window_reserves_no_nodes(limit, window, small_start):
    state = queue([(0, 8, limit)], [((8, 8), 2, 0), ((8,), None, 0)])
    assert starts(replace(state, backfill_window=window * HOUR))[1] == small_start


def test_kubernetes_starts_whatever_fits():
    assert starts(queue([(0, 8, 4)], [((8, 8), 2, 0), ((8,), 5, 0)], reserves=False)) == [5, 0]


def test_free_gpus_on_different_nodes_do_not_make_a_whole_one():
    assert starts(queue([(0, 4, 3), (1, 4, 5)], [((8,), 9, 0), ((4,), 9, 0)])) == [3, 0]
    assert place(8, (), {0: 4, 1: 4}) == ((0, 4), (1, 4))


def test_each_partition_has_its_own_blocked_job_and_one_that_never_fits_blocks_nobody():
    waiting = [((8, 8, 8), 1, 0), ((8, 8), 1, 0), ((8, 8), 1, 1), ((8,), 9, 1)]
    state = queue([(0, 8, 2), (2, 8, 4)], waiting, nodes=4, sets=[(0, 1), (2, 3)])
    assert starts(state) == [None, 2, 4, 5]


def draw(history, job, elapsed=0, running=()):
    state = Queue(NOW, (), (), tuple(RunningJob(job, NOW - hours * HOUR, ()) for hours in running), (), True)
    ended = [EndedJob(each, hours * HOUR) for each, hours in history]
    return (
        RunTimes(state, ended, 4 * HOUR).draw(job, elapsed * HOUR, np.array([0.25, 0.5, 0.75])) / HOUR
    ).tolist()


def test_a_job_that_outlasts_the_quick_failures_is_expected_to_run_as_long_as_the_rest():
    history = [(traits(), hours) for hours in (1, 1, 6) * 10]
    assert (draw(history, traits()), draw(history, traits(), elapsed=2)) == ([1, 1, 6], [6, 6, 6])
    assert draw(history, traits(), elapsed=7) == [10, 10, 10]


def test_the_users_own_jobs_count_most_and_scale_with_the_limit():
    history = [(traits(user="grace", name="eval"), 9)] * 40 + [(traits(name="train-1"), 2)] * 10
    assert draw(history, traits(limit=20, name="train-2")) == [4, 4, 4]


def test_jobs_that_still_run_count_against_the_few_that_ended_early():
    history = [(traits(), 1)] * 3
    assert (draw(history, traits())[1], draw(history, traits(), running=[5] * 20)[1]) == (1, 10)


def test_a_few_smoke_tests_do_not_shorten_the_usual_hours():
    smoke_tests = [(traits(gpus=1, limit=None, user="root", name="hello"), 0.01)] * 3
    assert draw(smoke_tests, traits(limit=None), elapsed=0.1) == [4, 4, 4]


def test_without_a_history_a_job_takes_its_limit_or_else_the_usual_hours():
    assert (draw([], traits())[1], draw([], traits(limit=None))[1]) == (10, 4)
    assert draw([], traits(limit=None), elapsed=30)[1] == 60


@pytest.mark.parametrize("seed", range(20))
def test_no_node_is_overbooked_and_every_job_that_fits_starts(seed):
    chance = random.Random(seed)
    running = [(node, chance.randint(1, 8), chance.choice([None, 2, 9])) for node in range(5)]
    waiting = [
        (
            (chance.choice([1, 2, 4, 8]),) * chance.randint(1, 3),
            chance.choice([None, 1, 5]),
            chance.randrange(3),
        )
        for _ in range(40)
    ]
    state = queue(running, waiting, nodes=6, reserves=bool(seed % 2), sets=[range(6), range(3), range(2, 6)])
    ends, run_times = ([chance.uniform(1, HOUR) for _ in jobs] for jobs in (running, waiting))
    outcome = play(state, ends, run_times)
    for job, stay in zip(state.waiting, outcome.waiting, strict=True):
        assert sum(dict(stay.held).values()) == job.traits.gpus
        assert dict(stay.held).keys() <= state.node_sets[job.node_set]
        used = Counter()
        for other in (*outcome.running, *outcome.waiting):
            used.update(dict(other.held) if other.start <= stay.start < other.end else {})
        assert max(used.values()) <= 8


@pytest.mark.parametrize("seed", range(5))
def test_with_exact_limits_it_agrees_with_an_independent_scheduler(seed):
    """For jobs of one size, where reserving for the first blocked job is the same as for all."""
    chance = random.Random(seed)
    hours = [chance.randint(2, 9) for _ in range(30)]
    jobs = [ClusterJob(NOW, each * HOUR, 16, each * HOUR, "ada") for each in hours]
    cluster = Cluster(jobs, 7, has_fair_share=False)
    pauses = cluster.play(HOUR)
    waiting = list(next(pauses))
    likely = forecast_starts(queue_of(cluster), [], HOUR).starts
    list(pauses)
    assert [each.start for each in likely] == [job.start for job in waiting]
