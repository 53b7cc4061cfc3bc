"""Where a job's top object describes its pods, for the commands that change it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from fleet.backends.cluster_state import PodTemplate
from fleet.backends.kubernetes.constraints import required_terms
from fleet.backends.kubernetes.devices import Devices
from fleet.backends.kubernetes.groups import Group
from fleet.backends.kubernetes.objects import GPU_RESOURCES, Object, dig, number
from fleet.backends.kubernetes.sizes import sized

COUNT_FIELDS = ("parallelism", "completions", "replicas", "minReplicas", "maxReplicas", "minAvailable")
# Counts of all its pods, for gang scheduling. Volcano refuses a job with fewer pods than that.
GANG_FIELDS = ("/spec/minAvailable", "/spec/runPolicy/schedulingPolicy/minAvailable")
ELASTIC_FIELDS = ("/spec/elasticPolicy/minReplicas", "/spec/elasticPolicy/maxReplicas")
Trail = tuple[tuple[str, Object], ...]  # The objects on the way down, each with its JSON pointer.


def templates_of(group: Group, devices: Devices) -> tuple[PodTemplate, ...]:
    """Only the most numerous pods have `replicas`: a smaller job keeps its master."""
    if group.kind and group.top:
        subject, pod_sets = group.top, list(group.kind.pod_sets(group.top["spec"]))
    elif group.resource == "pod":
        subject, pod_sets = group.pods[0], [(group.pods[0], 1)]
    else:
        return ()
    counts = Counter[int]()
    for template, count in pod_sets:
        if sized(group.namespace, [(template, count)], devices):
            counts[id(template)] += count
    most = max(counts, key=counts.__getitem__, default=0)
    total = sum(count for _, count in pod_sets)
    gang = {path: total for path in GANG_FIELDS if dig(subject, *path.split("/")[1:]) == total}
    # An elastic PyTorchJob waits for its least number of workers.
    bounds = {path: number(dig(subject, *path.split("/")[1:])) for path in ELASTIC_FIELDS}
    elastic = {path: size for path, size in bounds.items() if size}
    found = []
    for trail in _trails(subject, "", ()):
        pods = trail[-1][1]
        if id(pods) in counts:
            described = _template(trail, counts[most] if id(pods) == most else 0)
            replicas = described.replicas and described.replicas | gang | elastic
            found.append(_with_claims(replace(described, replicas=replicas), pods, group.namespace, devices))
    return tuple(found)


def _with_claims(template: PodTemplate, pods: Object, namespace: str, devices: Devices) -> PodTemplate:
    spec, at = pods["spec"], devices.replaceable_claim(namespace, pods)
    users = {
        f"{template.path}/{part}/{index}/resources": {
            name: str(size) for name, size in (container["resources"].get("limits") or {}).items()
        }
        for part in ("initContainers", "containers")
        for index, container in enumerate(spec.get(part) or ())
        if dig(container, "resources", "claims")
    }
    return replace(
        template,
        gpus=sized(namespace, [(pods, 1)], devices)[0].gpus,
        claim="" if at is None else f"{template.path}/resourceClaims/{at}",
        claim_users=users,
        num_claims=len(spec.get("resourceClaims") or ()),
    )


def _template(trail: Trail, count: int) -> PodTemplate:
    path, spec = f"{trail[-1][0]}/spec", trail[-1][1]["spec"]
    levels = (
        {f"{pointer}/{name}": count for name in COUNT_FIELDS if count and parent.get(name) == count}
        for pointer, parent in reversed(trail)
    )
    gpu_counts = tuple(
        f"{path}/containers/{at}/resources/{part}/{_escaped(name)}"
        for at, container in enumerate(spec.get("containers") or ())
        for part in ("limits", "requests")
        for name in GPU_RESOURCES
        if number(dig(container, "resources", part, name))
    )
    selector = dict(spec.get("nodeSelector") or {})
    return PodTemplate(path, selector, bool(required_terms(spec)), next(filter(None, levels), {}), gpu_counts)


def _trails(value: Any, pointer: str, above: Trail) -> Iterator[Trail]:
    """To each pod template."""
    if isinstance(value, list):
        for at, each in enumerate(value):
            yield from _trails(each, f"{pointer}/{at}", above)
    elif isinstance(value, dict):
        trail = (*above, (pointer, value))
        if dig(value, "spec", "containers"):
            yield trail
            return
        for name in value:
            if name not in ("metadata", "status"):
                yield from _trails(value[name], f"{pointer}/{_escaped(name)}", trail)


def _escaped(name: str) -> str:
    return name.replace("~", "~0").replace("/", "~1")
