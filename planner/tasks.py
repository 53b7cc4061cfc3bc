"""Each task looks in the database for its work, so it is safe to deliver any number of times."""

from celery import shared_task
from django.utils import timezone

from planner.dispatch import loop, prices
from planner.services import clock, observing, replanning, replays, what_ifs
from planner.teams import fairness
from planner.usage import idling, polling, recording


@shared_task
def replan() -> None:
    while replanning.replan_if_due(timezone.now):
        pass


@shared_task
def follow_clock() -> None:
    clock.follow_clock(now=timezone.now())


@shared_task
def answer_what_ifs() -> None:
    while what_ifs.answer_next(timezone.now):
        pass


@shared_task
def play_replays() -> None:
    while replays.play_next(timezone.now):
        pass


@shared_task
def poll_clusters() -> None:
    observing.poll_clusters(timezone.now)


@shared_task
def dispatch() -> None:
    loop.reconcile(timezone.now)


@shared_task
def refresh_prices() -> None:
    prices.refresh_all(timezone.now)


@shared_task
def poll_metrics() -> None:
    polling.poll_sources(timezone.now)
    idling.watch_rented(now=timezone.now())
    recording.forget_old(now=timezone.now())


@shared_task
def measure_fairness() -> None:
    fairness.measure_fairness(timezone.now())
