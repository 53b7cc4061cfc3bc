"""The scheduler's rules for which nodes a pod may use: selectors, required affinity and tolerations."""

from collections.abc import Collection, Iterable, Mapping

from fleet.backends.kubernetes.objects import Object, dig, labels_of


def blocking_taints(node: Object, tolerations: Iterable[Object]) -> list[Object]:
    tolerations = list(tolerations)
    return [
        taint
        for taint in dig(node, "spec", "taints") or ()
        if taint.get("effect") in ("NoSchedule", "NoExecute")
        and not any(_tolerates(each, taint) for each in tolerations)
    ]


def is_state(taint: Object) -> bool:
    """Whether Kubernetes itself has set it, for a state of the node that will pass."""
    return bool(taint["key"].startswith("node.kubernetes.io/"))


def selects(spec: Object, node: Object, *, ignoring: Collection[str] = ()) -> bool:
    """Whether a pod's selector and required affinity allow the node, with some labels left aside."""
    labels, fields = labels_of(node), {"metadata.name": node["metadata"]["name"]}
    selector = spec.get("nodeSelector") or {}
    if any(labels.get(name) != value for name, value in selector.items() if name not in ignoring):
        return False
    terms = required_terms(spec)
    return not terms or any(
        any(term.values())  # An empty term matches nothing.
        and all(
            _holds(each, labels) for each in term.get("matchExpressions") or () if each["key"] not in ignoring
        )
        and all(_holds(each, fields) for each in term.get("matchFields") or ())
        for term in terms
    )


def required_terms(spec: Object) -> list[Object]:
    required = dig(spec, "affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution")
    return dig(required, "nodeSelectorTerms") or []


def _tolerates(toleration: Object, taint: Object) -> bool:
    if toleration.get("effect") not in (None, "", taint["effect"]):
        return False
    if toleration.get("operator") == "Exists":
        return toleration.get("key") in (None, "", taint["key"])
    return (toleration.get("key"), toleration.get("value") or "") == (taint["key"], taint.get("value") or "")


def _holds(expression: Object, labels: Mapping[str, str]) -> bool:
    value, values = labels.get(expression["key"]), expression.get("values") or []
    match expression["operator"]:
        case "In":
            return value in values
        case "NotIn":
            return value not in values
        case "Exists":
            return value is not None
        case "DoesNotExist":
            return value is None
    try:
        difference = int(value or "") - int(values[0])
    except (ValueError, IndexError):
        return False
    return difference > 0 if expression["operator"] == "Gt" else difference < 0
