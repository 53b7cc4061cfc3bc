"""Where a job's top object describes its pods, for the commands that change it."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from fleet.backends.cluster_state import PodTemplate
from fleet.backends.kubernetes.constraints import required_terms
from fleet.backends.kubernetes.groups import Group
from fleet.backends.kubernetes.objects import GPU_RESOURCES, Object, dig, number, pod_gpus

COUNT_FIELDS = ("parallelism", "completions", "replicas", "minReplicas", "maxReplicas")
Trail = tuple[tuple[str, Object], ...]  # The objects on the way down, each with its JSON pointer.


def templates_of(group: Group) -> tuple[PodTemplate, ...]:
    """Only the most numerous pods have `replicas`: a smaller job keeps its master."""
    if group.kind and group.top:
        subject, pod_sets = group.top, list(group.kind.pod_sets(group.top["spec"]))
    elif group.resource == "pod":
        subject, pod_sets = group.pods[0], [(group.pods[0], 1)]
    else:
        return ()
    counts = Counter[int]()
    for template, count in pod_sets:
        if count and pod_gpus(template.get("spec") or {}):
            counts[id(template)] += count
    most = max(counts, key=counts.__getitem__, default=None)
    return tuple(
        _template(trail, counts[most] if id(trail[-1][1]) == most else 0)
        for trail in _trails(subject, "", ())
        if most is not None and id(trail[-1][1]) in counts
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
