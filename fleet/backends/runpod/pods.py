"""The requests that create an order's pods."""

import json
import re
import shlex
from typing import Any
from urllib.parse import urlencode

from fleet.backends.errors import NeedsAdmin
from fleet.backends.interface import BackendConfig, Order
from fleet.backends.runner.embedding import runner_command, runner_variables
from fleet.backends.runpod.catalog import PodLocation, require_on_demand
from fleet.backends.runpod.client import base_url

# A pod has no tags, so this variable remembers the quote's words for what was ordered.
ORDERED = "GPUPLAN_ORDERED"
RESERVED = re.compile(r"(GPUPLAN|RUNPOD)_.*")
WORKSPACE = "/workspace"
DEFAULT_DISK_GB = 50
DEFAULT_VOLUME_GB = 20
SMALLEST_VOLUME_GB = 10


def pod_requests(order: Order, config: BackendConfig, gpu_id: str = "") -> list[dict[str, Any]]:
    """Return a request for each rank. Without `gpu_id`, the product's name is taken for RunPod's id."""
    product, place = order.product, PodLocation.of(order.product.location)
    require_on_demand(product)
    order.check_image("RunPod")
    gpu_id = gpu_id or product.name or product.gpu_type
    program, *arguments = runner_command()
    shared: dict[str, Any] = {
        "image": order.image,
        # A plain string would go to the image's own entry point.
        "args": json.dumps({"entrypoint": [program], "cmd": arguments}),
        "gpu": {"id": gpu_id, "count": product.gpus},
        "cloud": place.cloud,
        "disk": order.disk_gb or DEFAULT_DISK_GB,
    }
    if place.data_centre:
        shared["dataCenterIds"] = [place.data_centre]
    if mounts := _mounts(order, config):
        shared["mounts"] = mounts
    variables = runner_variables(order) | _secrets(order)
    variables["GPUPLAN_RUNPOD_URL"] = base_url()
    variables[ORDERED] = urlencode({"id": gpu_id, "name": product.name, "location": product.location})
    # Stopping erases the container's disk, so the work folder lies on a volume.
    variables["GPUPLAN_WORK"] = f"{config.folder.rstrip('/')}/.work" if config.volume else WORKSPACE
    return [
        {"name": f"{order.key}-{rank}", **shared, "env": variables | {"GPUPLAN_RANK": str(rank)}}
        for rank in range(order.machines)
    ]


def as_script(requests: list[dict[str, Any]]) -> str:
    lines = [
        "#!/bin/sh",
        "# Rents pods each time it is run. Terminate them yourself afterwards.",
        "# gpu.id must be an id from RunPod's catalog.",
        "set -eu",
        ': "${RUNPOD_API_KEY:?Set it to your RunPod API key.}"',
    ]
    for body in requests:
        lines += [
            f"curl --silent --show-error --fail-with-body {shlex.quote(f'{base_url()}/pods')} \\",
            '  --header "Authorization: Bearer $RUNPOD_API_KEY" --header "Content-Type: application/json" \\',
            f"  --data-raw {shlex.quote(json.dumps(body, indent=2))}",
        ]
    return "\n".join(lines) + "\n"


def _mounts(order: Order, config: BackendConfig) -> dict[str, Any]:
    if config.volume:
        if not config.folder.startswith("/"):
            raise NeedsAdmin("A RunPod network volume needs the folder at which to mount it.")
        return {"network": [{"volumeId": config.volume, "path": config.folder}]}
    if order.volume_gb or order.keep_disks:
        size = max(order.volume_gb or DEFAULT_VOLUME_GB, SMALLEST_VOLUME_GB)
        return {"persistent": {"size": size, "path": WORKSPACE}}
    return {}


def _secrets(order: Order) -> dict[str, str]:
    """Refer to the team's secrets. Their names have no underscore, so two teams' cannot collide."""
    order.check_secrets(RESERVED)
    return {
        variable: f"{{{{ RUNPOD_SECRET_{order.team_prefix}__{name} }}}}"
        for variable, name in order.secrets.items()
    }
