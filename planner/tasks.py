"""Each task looks in the database for its work, so it is safe to deliver any number of times."""

from celery import shared_task
from django.utils import timezone

from core.leases import unclaimed
from core.side_processes import start_side_process
from planner.advice.refresh import advise_if_due
from planner.clusters import sync
from planner.dashboard import refresh
from planner.dispatch import prices, reconciler
from planner.plans import replanning
from planner.runs import fast_path, tick
from planner.simulation import what_ifs
from planner.simulation_kinds import SIMULATION_KINDS
from planner.teams import fairness
from planner.usage import idle_alerts, polling, rollups


@shared_task
def replan() -> None:
    # An urgent job may preempt others before a plan rents it, and a new plan's first starts need not wait.
    fast_path.start_ready_jobs(now=timezone.now())
    while replanning.replan_if_due(timezone.now):
        fast_path.start_ready_jobs(now=timezone.now())


@shared_task
def follow_clock() -> None:
    tick.follow_clock(now=timezone.now())


@shared_task
def refresh_results() -> None:
    refresh.refresh_if_due(now=timezone.now())


@shared_task
def answer_what_ifs() -> None:
    while what_ifs.answer_next(timezone.now):
        pass


@shared_task
def start_simulations() -> None:
    for name, kind in SIMULATION_KINDS.items():
        if kind.unfinished().filter(unclaimed(timezone.now())).exists():
            start_side_process(name, "run_simulations", name)


@shared_task
def poll_clusters() -> None:
    sync.poll_clusters(timezone.now)


@shared_task
def advise() -> None:
    advise_if_due(now=timezone.now())


@shared_task
def start_jobs() -> None:
    fast_path.start_ready_jobs(now=timezone.now())


@shared_task
def dispatch() -> None:
    reconciler.reconcile(timezone.now, is_paced=True)


@shared_task
def refresh_prices() -> None:
    prices.refresh_all(timezone.now)


@shared_task
def poll_metrics() -> None:
    polling.poll_sources(timezone.now)
    idle_alerts.watch_rented(now=timezone.now())
    rollups.forget_old(now=timezone.now())


@shared_task
def measure_fairness() -> None:
    fairness.measure_fairness(timezone.now())
