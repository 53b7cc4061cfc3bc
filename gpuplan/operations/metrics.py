"""Prometheus metrics. The state is read from the database, so every web process gives the same answer."""

import os
import shutil
from collections.abc import Iterator, Mapping

from django.conf import settings
from django.db.models import Count
from django.utils import timezone
from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from gpuplan.models import ProcessRole
from gpuplan.operations.backlog import backlog
from gpuplan.operations.heartbeat import live_processes
from planner.models import Job, Launch
from planner.plans.selectors import planning_status
from planner.states import OPEN_JOB_STATES

OWN_REQUESTS = CollectorRegistry()
REQUESTS = Counter("gpuplan_http_requests", "Requests answered.", ["route", "status"], registry=OWN_REQUESTS)
SECONDS = Histogram("gpuplan_http_request_seconds", "Time to answer.", ["kind"], registry=OWN_REQUESTS)


def exposition() -> bytes:
    requests = OWN_REQUESTS
    if os.environ.get("PROMETHEUS_MULTIPROC_DIR"):
        MultiProcessCollector(requests := CollectorRegistry())  # type: ignore[no-untyped-call]
    state = CollectorRegistry()
    state.register(StateCollector())
    return generate_latest(state) + generate_latest(requests)


class StateCollector(Collector):
    def collect(self) -> Iterator[Metric]:
        now = timezone.now()
        status = planning_status(now)
        ready = [process.part for process in live_processes(now) if process.is_ready]
        by_part = {part: ready.count(part) for part in ProcessRole.values}
        jobs = Job.objects.filter(state__in=OPEN_JOB_STATES).order_by()
        by_state: dict[str, int] = dict.fromkeys(OPEN_JOB_STATES, 0)
        by_state.update(jobs.values_list("state").annotate(Count("pk")))
        open_launches = Launch.objects.filter(closed_at=None).count()
        stale_clusters = sum(cluster.is_stale(now) for cluster in status.clusters)
        yield _gauges("processes", "Processes that are ready.", "part", by_part)
        yield _gauges("backlog", "Work that waits.", "work", {work.name: work.size for work in backlog()})
        yield _gauges("jobs", "Open jobs.", "state", by_state)
        yield _gauge("solver_up", "1 if a worker can solve, and gets messages.", status.solver_is_alive)
        yield _gauge("planning_failed", "1 if the last attempt to plan failed.", bool(status.error))
        yield _gauge("alarms", "Alarms that nobody has acknowledged.", len(status.alarms))
        yield _gauge("launches", "Launches that are not closed.", open_launches)
        yield _gauge("stale_clusters", "Silent observed clusters.", stale_clusters)
        yield _gauge("disk_free_bytes", "In the data folder.", shutil.disk_usage(settings.DATA_FOLDER).free)
        if plan := status.plan:
            yield _gauge("plan_age_seconds", "Of the current plan.", (now - plan.made_at).total_seconds())
            yield _gauge("plan_late_jobs", "Jobs that it finishes late.", plan.jobs_late)
            yield _gauge("plan_solve_seconds", "How long its search took.", plan.seconds)
            yield _gauges("plan_rent", "Its rent and copying.", "currency", {plan.currency: float(plan.rent)})


def _gauge(name: str, about: str, value: float) -> Metric:
    return GaugeMetricFamily(f"gpuplan_{name}", about, value=value)


def _gauges(name: str, about: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"gpuplan_{name}", about, labels=[label])
    for key, value in values.items():
        family.add_metric([str(key)], value)
    return family
