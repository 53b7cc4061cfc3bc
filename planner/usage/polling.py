"""Reads each Prometheus server from where the last poll ended, so that gaps are filled."""

from collections.abc import Callable
from datetime import datetime, timedelta

from core.slots import DAY, HOUR, instant, to_datetime
from fleet.metrics.prometheus import PrometheusError, PrometheusServer, fetch_readings
from fleet.metrics.readings import TICK
from planner.models import MetricSource
from planner.usage.rollups import kept_since, points_of, record

# Time for the last scrape to arrive, and for the scheduler's sync to bring the runs.
LAG_SECONDS = 90
# For each source in one pass: uploads and what-ifs wait for the same worker.
BUDGET = timedelta(seconds=15)
NO_METRICS = "It answers, but has no DCGM metrics for the last minutes. Does it scrape dcgm-exporter?"


def poll_sources(clock: Callable[[], datetime]) -> None:
    for source in MetricSource.objects.all():
        try:
            _catch_up(source, clock)
        except PrometheusError as error:
            MetricSource.objects.filter(pk=source.pk).update(error=str(error)[:500])


def _catch_up(source: MetricSource, clock: Callable[[], datetime]) -> None:
    server = PrometheusServer(source.url, source.matchers, source.credential, source.variable)
    began = clock()
    latest = (instant(began) - LAG_SECONDS) // TICK * TICK
    start = max(instant(source.read_until) if source.read_until else latest - DAY, kept_since(began))
    while start < latest and clock() - began < BUDGET:
        end = min(latest, start + HOUR)
        readings = fetch_readings(server, start, end)
        record(points_of(readings, source.site_id), now=began)
        error = NO_METRICS if end == latest and not readings else ""
        MetricSource.objects.filter(pk=source.pk).update(read_until=to_datetime(end), error=error)
        start = end
