"""Finds EC2 instances, and converts them to workers."""

import re
import time
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from core.slots import instant_or_none
from fleet.backends.ec2.client import Calls
from fleet.backends.ec2.instances import KEY_TAG
from fleet.backends.ec2.prices import spot_price
from fleet.backends.errors import BackendError
from fleet.backends.interface import KEY, Product, Worker, WorkerState
from fleet.choices import Purchase

GPU_FAMILY = re.compile(r"(p|gr?)[0-9]")
STATES = {
    "pending": WorkerState.STARTING,
    "running": WorkerState.RUNNING,
    "stopping": WorkerState.STOPPING,
    "shutting-down": WorkerState.STOPPING,
    "stopped": WorkerState.STOPPED,
    "terminated": WorkerState.GONE,
}
# An instance whose disks cannot be made is accepted, and ends at once. The cause is the template's
# key or snapshot, or the account's quota.
NEVER_STARTS = re.compile(r"Client\.(InternalError|Invalid|VolumeLimitExceeded)")
CACHE_SECONDS = 300
# Cached for the whole process, since a back end may be built anew for each poll.
remembered: dict[tuple[str, ...], tuple[float, Any]] = {}


def find_instances(calls: Calls, region: str, name: str, *values: str) -> list[dict[str, Any]]:
    """Search by a filter, which unlike a list of ids does not fail on an instance that EC2 has dropped."""
    filters = [{"Name": name, "Values": list(values)}]
    found = calls.listed(region, "describe_instances", "Reservations", Filters=filters, MaxResults=1000)
    return [instance for reservation in found for instance in reservation["Instances"]]


def inventory(calls: Calls, region: str) -> list[dict[str, Any]]:
    found = [
        *find_instances(calls, region, "instance-type", "p*", "g*"),
        *find_instances(calls, region, "tag-key", KEY_TAG),
    ]
    wanted = (each for each in found if key_of(each) or GPU_FAMILY.match(each["InstanceType"]))
    return list({each["InstanceId"]: each for each in wanted}.values())


def key_of(instance: dict[str, Any]) -> str:
    key = next((tag["Value"] for tag in instance.get("Tags", ()) if tag["Key"] == KEY_TAG), "")
    return key if KEY.fullmatch(key) else ""


def is_spot(instance: dict[str, Any]) -> bool:
    return instance.get("InstanceLifecycle") == "spot"


def state_of(instance: dict[str, Any]) -> WorkerState:
    """Translate the instance's state. An unknown one counts as billed."""
    return STATES.get(instance["State"]["Name"], WorkerState.STARTING)


def worker_of(calls: Calls, region: str, instance: dict[str, Any]) -> Worker:
    name, state = instance["InstanceType"], state_of(instance)
    zone = instance.get("Placement", {}).get("AvailabilityZone", "")
    is_live = state in (WorkerState.STARTING, WorkerState.RUNNING)
    end_reason = {} if is_live else instance.get("StateReason") or {}
    gpus = _cached((calls.profile, "gpus", region, name), lambda: _gpus(calls, region, name))
    rate: Decimal | None = None
    if is_live and zone and is_spot(instance):
        rate = _cached((calls.profile, "spot", zone, name), lambda: spot_price(calls, name, zone))
    purchase = Purchase.SPOT if is_spot(instance) else Purchase.ON_DEMAND
    never_starts = bool(NEVER_STARTS.match(end_reason.get("Code", "")))
    return Worker(
        id=instance["InstanceId"],
        key=key_of(instance),
        state=state,
        rank=instance.get("AmiLaunchIndex", 0),
        product=Product("", gpus or 0, purchase.value, name, zone),
        usd_per_hour=rate,
        created=instant_or_none(instance.get("LaunchTime")),
        # Whatever EC2 ends by itself is no fault of the job: spot, a shortage, or failed hardware.
        was_reclaimed=end_reason.get("Code", "").startswith("Server."),
        is_rejected=never_starts,
        needs_admin=never_starts,
        reason=end_reason.get("Message", ""),
    )


def _gpus(calls: Calls, region: str, name: str) -> int:
    (found,) = calls.call(region, "describe_instance_types", InstanceTypes=[name])["InstanceTypes"]
    return sum(gpu["Count"] for gpu in found.get("GpuInfo", {}).get("Gpus", ()))


def _cached(key: tuple[str, ...], ask: Callable[[], Any]) -> Any:
    """Cache a lookup. A failure is cached as None, since a missing detail must not hide an instance."""
    if key not in remembered or not 0 <= time.time() - remembered[key][0] < CACHE_SECONDS:
        try:
            answer = ask()
        except (BackendError, LookupError, ValueError, ArithmeticError):
            answer = None
        remembered[key] = time.time(), answer
    return remembered[key][1]
