"""One workload, played by the real services on a fake clock and by a replay, gives the same runs."""

from dataclasses import replace

import pytest
from django.db.models import F
from django.utils import timezone

from core.slots import HOUR, instant, round_up, to_datetime
from fleet.dominated_pools import PoolFilter
from fleet.models import Backend, Site, Tenancy
from fleet.selectors import load_fleet
from fleet.services.backends import backend_save
from planner.models import Job, PlanningRules, ReplanRequest, Run, Solve
from planner.plans.replanning import replan_if_due
from planner.runs.fast_path import start_ready_jobs
from planner.runs.tick import follow_clock
from planner.simulation.replay.assumptions import ReplayConfig
from planner.simulation.replay.live import LIMITS, play_live
from planner.simulation.replay.run import simulated_fleet
from planner.simulation.replay.workload import Arrival
from planner.states import OPEN_RUN_STATES
from tests.planner.dispatch.cloud import install, now
from tests.planner.simulation.instant_cloud import InstantCloud

OWN_GPUS = 32
MINUTE = 60
# Submission, team, kind and GPUs. Then, in minutes: the estimate, the run time and the time to its deadline.
JOBS = [
    ("17:02:11", "Language", "training", 16, 400, 471, None),
    ("17:09:40", "Vision", "batch", 8, 60, 37, 420),
    ("17:21:05", "Vision", "experiment", 8, 90, 128, None),
    ("17:33:52", "Language", "finetune", 16, 60, 71, 150),
    ("17:40:17", "Vision", "training", 8, 180, 122, None),
    ("17:40:19", "Language", "experiment", 8, 30, 19, None),
    ("18:05:33", "Vision", "batch", 16, 45, 29, 600),
    ("18:26:48", "Language", "training", 32, 300, 263, None),
    ("18:51:02", "Language", "experiment", 16, None, 47, None),
    ("19:14:26", "Vision", "finetune", 16, 40, 58, 130),
    ("19:37:09", "Vision", "batch", 8, 60, 41, 360),
    ("20:03:44", "Language", "training", 8, 200, 247, None),
    ("20:03:44", "Vision", "experiment", 24, 60, 83, None),
    ("20:48:31", "Language", "finetune", 24, 90, 64, 300),
    ("21:19:57", "Vision", "training", 16, 150, 101, None),
    ("21:55:13", "Language", "batch", 8, 120, 169, 540),
    ("22:24:38", "Vision", "experiment", 8, 20, 33, None),
    ("22:58:21", "Language", "finetune", 16, 30, 26, 110),
    ("23:17:46", "Vision", "batch", 8, 60, 34, 480),
    ("23:41:08", "Language", "experiment", 32, 45, 52, None),
    ("24:12:29", "Vision", "training", 8, None, 94, None),
    ("24:50:54", "Language", "training", 24, 120, 157, None),
    ("25:22:16", "Vision", "finetune", 16, 50, 43, 200),
    ("26:07:35", "Language", "batch", 16, 40, 55, 400),
    ("26:43:03", "Vision", "experiment", 8, 60, 22, None),
]
URGENT = {"19:14:26", "25:22:16"}


@pytest.fixture
def cloud(company, tmp_path, monkeypatch, settings):
    settings.SOLVER_THREADS = LIMITS.threads
    cloud = InstantCloud(prices={}, own_gpus=OWN_GPUS)
    install(company, cloud, tmp_path, monkeypatch)
    Site.objects.filter(pk=company.cloud.pk).update(copy_minutes=30)
    pool = company.add_pool(company.north, "H100", OWN_GPUS)
    backend = Backend(name="Own", kind="slurm", root=company.backend.root)
    backend_save(backend, by=None, pools=[pool])
    for team in (company.language, company.vision):
        Tenancy.objects.create(backend=backend, team=team, name=team.slug, unix_user=team.slug)
    company.rules(patience_hours=2)
    cloud.resume_seconds = PlanningRules.load().facts.resume_seconds
    return cloud


def arrivals_of(jobs, *, preemptible):
    rules = PlanningRules.load()
    for at, team, kind, gpus, estimate, minutes, due in jobs:
        hour, minute, second = map(int, at.split(":"))
        submit, has_checkpoints = hour * HOUR + minute * MINUTE + second, kind in ("training", "batch")
        yield Arrival(
            name=kind,
            submit=submit,
            seconds=minutes * MINUTE + 7,
            estimate=estimate and estimate * MINUTE,
            gpus=gpus,
            team=team,
            kind=kind,
            value=float(rules.value_of(kind)),
            deadline=due and submit + due * MINUTE,
            checkpointable=has_checkpoints,
            preemptible=has_checkpoints and preemptible,
            own_only=kind == "experiment",
            needs={"urgent": True, "priority": 2} if at in URGENT else {},
        )


def submit(company, cloud, arrival, start):
    job = company.submit(
        arrival.kind,
        arrival.gpus,
        arrival.estimate and arrival.estimate / HOUR,
        team=getattr(company, arrival.team.lower()),
        deadline=arrival.deadline and to_datetime(start + arrival.deadline),
        checkpointable=arrival.checkpointable,
        preemptible=arrival.preemptible,
        urgent="urgent" in arrival.needs,
        command="work",
        image="work",
    )
    cloud.seconds_left[job.pk] = arrival.seconds


def start_jobs(cloud):
    """The dispatcher and the fast path follow each other until neither has more to do."""
    while True:
        before = list(Run.objects.values_list("pk", "state", "completes"))
        start_ready_jobs(now=timezone.now())
        if before == list(Run.objects.values_list("pk", "state", "completes")):
            return
        cloud.settle()


def work(cloud):
    """What the workers do in one second, which has room for one plan."""
    follow_clock(now=timezone.now())
    cloud.settle()
    start_jobs(cloud)
    if replan_if_due(timezone.now, iterations=LIMITS.iterations):
        assert not Solve.objects.first().error
        cloud.settle()
        start_jobs(cloud)


def play_services(company, cloud, arrivals, start):
    future = list(arrivals)
    company.clock.move_to(to_datetime(round_up(start + future[0].submit) - HOUR))
    while future or Job.objects.filter(closed_at=None).exists():
        assert now() < start + 48 * HOUR
        while future and start + future[0].submit == now():
            submit(company, cloud, future.pop(0), start)
        work(cloud)
        planned = Run.objects.filter(state__in=OPEN_RUN_STATES, starts_at__gt=timezone.now())
        due = [*ReplanRequest.objects.values_list("due_at"), *planned.values_list("starts_at")]
        times = [round_up(now() + 1), *cloud.ends.values(), *(start + each.submit for each in future[:1])]
        company.clock.move_to(to_datetime(max(now() + 1, min(times + [instant(at) for (at,) in due]))))
    held = Run.objects.filter(ends_at__gt=F("starts_at")).order_by("starts_at")
    return [
        [(run.pool.purchase, instant(run.starts_at), instant(run.ends_at)) for run in held.filter(job=job)]
        for job in Job.objects.order_by("pk")
    ]


@pytest.mark.parametrize("preemptible", [False, True], ids=["fixed", "preemptible"])
def test_the_real_services_start_each_run_where_and_when_a_replay_does(company, cloud, preemptible):
    arrivals = list(arrivals_of(JOBS, preemptible=preemptible))
    simulated = simulated_fleet(arrivals, ReplayConfig(), PlanningRules.load(), timezone.now(), [])
    fleet = load_fleet(timezone.now(), timezone.now(), PoolFilter())  # with its nodes
    simulated, pools = replace(simulated, empty=replace(simulated.empty, fleet=fleet)), fleet.pools
    replayed = [
        [(pools[run.pool_id].purchase, run.start, run.end) for run in job.runs]
        for job in play_live(simulated, arrivals)
    ]
    assert {purchase for runs in replayed for purchase, *_ in runs} == {"own", "spot", "on_demand"}
    assert any(len(runs) > 1 for runs in replayed) == preemptible

    assert play_services(company, cloud, arrivals, simulated.empty.now) == replayed
