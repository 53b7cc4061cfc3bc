"""Small questions about the API server's objects, as plain JSON."""

import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from core.slots import Instant, instant
from fleet.backends.kubernetes.names import GPU_RESOURCES
from fleet.sharing.names import GROUP_LABEL

Object = Mapping[str, Any]
SLICE_RESOURCE = re.compile(r"nvidia\.com/(mig-.+|gpu\.shared)")


def has_ended(pod: Object) -> bool:
    return pod["status"].get("phase") in ("Succeeded", "Failed")


def holds_gpus(pod: Object) -> bool:
    """From the moment it is bound, while its image is pulled, and until it has terminated."""
    return bool(pod["spec"].get("nodeName")) and not has_ended(pod)


def pod_gpus(spec: Object) -> int:
    """Containers run together, and init containers one by one before them."""
    main, first = (
        [gpus_in(each.get("resources", {}).get("limits", {})) for each in spec.get(key, ())]
        for key in ("containers", "initContainers")
    )
    return max([sum(main), *first])


def gpus_in(resources: Object) -> int:
    return sum(int(count) for name in GPU_RESOURCES if (count := str(resources.get(name, ""))).isdecimal())


def slices_in(resources: Object) -> int:
    counts = (str(count) for name, count in resources.items() if SLICE_RESOURCE.fullmatch(name))
    # Kubernetes writes 1000 as 1k.
    return sum(
        int(found[1]) * (1000 if found[2] else 1)
        for each in counts
        if (found := re.fullmatch("([0-9]+)(k?)", each))
    )


def is_for_slices(node: Object) -> bool:
    """With DRA a node lists no slices among its resources, and only its label tells."""
    return bool(slices_in(node["status"].get("allocatable", {}))) or GROUP_LABEL in node["metadata"].get(
        "labels", {}
    )


def condition(subject: Object, name: str) -> Object | None:
    conditions = subject.get("status", {}).get("conditions") or ()
    return next((each for each in conditions if (each["type"], each["status"]) == (name, "True")), None)


def moment(text: str | None) -> Instant | None:
    return instant(datetime.fromisoformat(text)) if text else None
