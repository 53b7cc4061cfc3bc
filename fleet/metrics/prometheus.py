"""Asks a Prometheus server for DCGM's metrics, a tick at a time."""

import base64
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import httpx

from core.slots import Instant
from fleet.metrics.readings import (
    ENGINE,
    MEMORY,
    TICK,
    UTILIZATION,
    Labels,
    Reading,
    compute_in,
    in_our_unit,
    labels_from,
)

TIMEOUT = httpx.Timeout(30, connect=3)
ROLL_UPS = {ENGINE: "avg_over_time", UTILIZATION: "avg_over_time", MEMORY: "max_over_time"}


class PrometheusError(Exception):
    """In words for an admin, and without the credential."""


@dataclass(frozen=True)
class PrometheusServer:
    """`variable` names the environment variable that holds the credential for `scheme`."""

    url: str
    matchers: str = ""
    scheme: str = ""
    variable: str = ""


def fetch_readings(server: PrometheusServer, start: Instant, end: Instant) -> list[Reading]:
    """Fetch the readings for the ticks from `start` up to `end`."""
    found = defaultdict[tuple[Labels, Instant], dict[str, float]](dict)
    with httpx.Client(headers=_authorization(server), timeout=TIMEOUT) as http:
        for metric, function in ROLL_UPS.items():
            names = (metric, metric.lower())
            query = " or ".join(f"{function}({name}{{{server.matchers}}}[{TICK}s])" for name in names)
            # A point sums up the tick that ends at it.
            asked = {"query": query, "start": start + TICK, "end": end, "step": TICK}
            for labels, at, value in _points(metric, _ask(http, server.url, asked)):
                found[labels, at - TICK][metric] = value
    return [
        Reading(labels, at, compute_in(values), values.get(MEMORY))
        for (labels, at), values in found.items()
        if start <= at < end
    ]


def _authorization(server: PrometheusServer) -> dict[str, str]:
    if not server.scheme:
        return {}
    if not (secret := os.environ.get(server.variable, "").strip()):
        raise PrometheusError(f"Set {server.variable} where gpuplan's workers run.")
    if server.scheme == "basic":
        secret = base64.b64encode(os.fsencode(secret)).decode()
    elif not re.fullmatch(r"[!-~]+", secret):
        raise PrometheusError(f"{server.variable} has a space or another character that no token has.")
    return {"Authorization": f"{server.scheme.capitalize()} {secret}"}


def _ask(http: httpx.Client, url: str, asked: dict[str, Any]) -> Any:
    try:
        answer = http.get(f"{url.rstrip('/')}/api/v1/query_range", params=asked)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise PrometheusError(f"It cannot be reached: {str(error) or type(error).__name__}.") from None
    if answer.status_code in (401, 403):
        raise PrometheusError(f"It refuses the credential, or wants one (HTTP {answer.status_code}).")
    with suppress(ValueError, KeyError, TypeError):
        body = answer.json()
        if body["status"] != "success":
            raise PrometheusError(f"It refuses the query: {body['error']}")
        return body["data"]["result"]
    raise PrometheusError(f"The answer is not from Prometheus (HTTP {answer.status_code}). Check the URL.")


def _points(metric: str, result: Any) -> Iterator[tuple[Labels, Instant, float]]:
    try:
        for series in result:
            try:
                labels = labels_from(series["metric"])
            except ValueError:
                continue
            for at, text in series["values"]:
                with suppress(ValueError):  # One wild value must not hold up all later ones.
                    if (value := in_our_unit(metric, float(text))) is not None:
                        yield labels, int(at), value
    except (ValueError, KeyError, TypeError, AttributeError):
        raise PrometheusError("The answer is not a range of series.") from None
