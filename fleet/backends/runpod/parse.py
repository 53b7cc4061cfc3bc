"""Converts RunPod's pods to workers."""

import re
from datetime import datetime
from decimal import Decimal
from typing import Any
from urllib.parse import parse_qsl

from core.slots import Instant, instant
from fleet.backends.interface import KEY, Product, Worker, WorkerState
from fleet.backends.runpod.catalog import PodLocation
from fleet.backends.runpod.pods import ORDERED

NAME = re.compile(rf"(?P<key>{KEY.pattern})-(?P<rank>[0-9]{{1,6}})")
STATES = {
    "PROVISIONING": WorkerState.STARTING,  # It has its machine, and may be billed already.
    "STARTING": WorkerState.STARTING,
    "RUNNING": WorkerState.RUNNING,
    "EXITED": WorkerState.STOPPED,
    "ERROR": WorkerState.EXITED,
    "TERMINATED": WorkerState.GONE,
}


def worker_of(pod: dict[str, Any]) -> Worker:
    # gpuplan makes no clusters, so a member is not its own, whatever it is called.
    named, status = None if pod.get("cluster") else NAME.fullmatch(pod.get("name") or ""), pod["status"]
    # A status that we do not know counts as billed.
    state = STATES.get(status, WorkerState.STARTING)
    if status == "ERROR" and pod.get("cost") == 0:
        state = WorkerState.STOPPED
    return Worker(
        id=pod["id"],
        key=named["key"] if named else "",
        state=state,
        rank=int(named["rank"]) if named else 0,
        product=_product(pod, is_keyed=bool(named)),
        usd_per_hour=Decimal(pod["cost"]) if pod.get("cost") else None,
        created=_time(pod.get("createdAt")),
        reason=f"RunPod reports {status}." if status == "ERROR" or status not in STATES else "",
    )


def _product(pod: dict[str, Any], *, is_keyed: bool) -> Product | None:
    """Describe the pod in the order's terms where it matches the order, and otherwise in RunPod's."""
    if not (gpu := pod.get("gpu")):
        return None
    cloud, centre = pod.get("cloud") or "", pod.get("dataCenterId") or ""
    name, location = gpu["id"], f"{cloud.lower()} cloud {centre}".strip() if cloud else centre
    if ordered := dict(parse_qsl((pod.get("env") or {}).get(ORDERED, ""))):
        place = PodLocation.of(ordered.get("location", ""))
        if name == ordered.get("id"):
            name = ordered.get("name", name)
        if cloud == place.cloud and place.data_centre in ("", centre):
            # A location that RunPod has no word for was not asked for, and cannot be confirmed.
            location = ordered["location"] if place.named_cloud or place.data_centre else ""
        elif not cloud or (cloud == place.cloud and not centre):
            location = ""
        elif cloud == place.cloud:
            location = f"data centre {centre}"
    elif is_keyed:
        name = location = ""
    return Product(gpu_type="", gpus=gpu.get("count", 1), purchase="on_demand", name=name, location=location)


def _time(text: str | None) -> Instant | None:
    try:
        return instant(datetime.fromisoformat(text or ""))
    except ValueError:
        return None
