"""Why a job waits, where it stands in its queue, and which nodes it may use."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from fleet.backends.cluster_state import Cap, Request
from fleet.backends.kubernetes import lists as names
from fleet.backends.kubernetes.cards import MEMORY_LABELS
from fleet.backends.kubernetes.constraints import blocking_taints, is_state, required_terms, selects
from fleet.backends.kubernetes.groups import Group
from fleet.backends.kubernetes.kinds import is_suspended
from fleet.backends.kubernetes.lists import DRA_GROUP, KUEUE_GROUP, Lists
from fleet.backends.kubernetes.nodes import GpuNode, Nodes, is_our_slice
from fleet.backends.kubernetes.objects import (
    DRIVERS,
    GPU_RESOURCES,
    PRODUCT_LABELS,
    QUEUE_LABEL,
    Object,
    annotations_of,
    condition,
    describe,
    dig,
    dra_selector,
    labels_of,
    number,
)
from fleet.backends.kubernetes.pointers import templates_of
from fleet.backends.kubernetes.sizes import Pods, sized, unbound_pods

TYPE_LABELS = frozenset({*PRODUCT_LABELS, *MEMORY_LABELS, "nvidia.com/gpu.family", "amd.com/gpu.device-id"})
QUEUE_GATES = (f"{KUEUE_GROUP}/", "scheduling.volcano.sh/")  # A queue lifts these when it has GPUs.
# Why Kueue reserves no quota, whatever is free: the queue is missing or stopped, or the Workload is held.
KUEUE_HOLDS = ("Inadmissible", "Misconfigured", "Suspended", "OnHold", "AdmissionGated")
MULTI_KUEUE = f"{KUEUE_GROUP}/multikueue"


def kueue_queue(group: Group) -> str:
    stated = (dig(each, "spec", "queueName") for each in group.workloads)
    labelled = (
        labels_of(each).get(QUEUE_LABEL) or annotations_of(each).get(QUEUE_LABEL) for each in group.objects
    )
    return str(next(filter(None, [*stated, *labelled]), ""))


def has_suspended_owner(group: Group) -> bool:
    owners = [group.top] if group.top else [each for _, each in group.children]
    return bool(owners) and all(map(is_suspended, owners))


def stated_selector(wanted: Sequence[Pods]) -> str:
    if wanted and wanted[0].product:
        return dra_selector(wanted[0].name, wanted[0].product)
    stated = (dig(wanted[0].template, "spec", "nodeSelector") if wanted else None) or {}
    return next((f"{label}={stated[label]}" for label in PRODUCT_LABELS if label in stated), "")


def hold_reason(group: Group) -> str:
    """What a job waits for, if that is not GPUs."""
    holds = [_workload_hold(each) for each in group.workloads]
    if holds and all(holds):
        return holds[0]
    is_suspended_now = has_suspended_owner(group)
    if is_suspended_now and not (holds or kueue_queue(group)):  # Kueue suspends what waits in it.
        return "Suspended"
    managers = (dig(group.top, "spec", "managedBy"), dig(group.top, "spec", "runPolicy", "managedBy"))
    if MULTI_KUEUE in managers and not is_suspended_now:
        return "MultiKueue has sent it to another cluster."
    gates = [
        [
            each["name"]
            for each in pod["spec"].get("schedulingGates") or ()
            if not each["name"].startswith(QUEUE_GATES)
        ]
        for pod in unbound_pods(group)
    ]
    return f"SchedulingGated: {gates[0][0]}" if gates and all(gates) else ""


def _workload_hold(workload: Object) -> str:
    if dig(workload, "spec", "active") is False:
        return "Its Workload is deactivated."
    unreserved = condition(workload, "QuotaReserved", "False") or {}
    return describe(unreserved) if unreserved.get("reason") in KUEUE_HOLDS else ""


class Requests:
    """Makes the requests of one cluster's jobs. Those that are allowed the same nodes share one set."""

    def __init__(self, nodes: Nodes, lists: Lists) -> None:
        self.nodes, self.devices = nodes.all, nodes.devices
        whole = (each.observed for each in nodes.all if not each.is_sliced)
        self.selectors = {each.name: each.selector for each in whole}
        self.priorities = {each["metadata"]["name"]: each["value"] for each in lists[names.PRIORITY_CLASSES]}
        defaults = (each["value"] for each in lists[names.PRIORITY_CLASSES] if each.get("globalDefault"))
        self.default_priority = min(defaults, default=0)
        self.quotas = defaultdict[str, list[Object]](list)
        for quota in lists[names.QUOTAS]:
            self.quotas[quota["metadata"]["namespace"]].append(quota)
        self.flavors = _flavors_by_queue(lists)
        self._allowed: dict[str, frozenset[str]] = {}
        self._sets: dict[frozenset[str], frozenset[str]] = {}

    def request(self, group: Group, wanted: Sequence[Pods], parts: Counter[int]) -> Request:
        """`parts` are the sizes of those of its pods that have no node yet."""
        quota = self._full_quota(group, wanted, parts)
        return Request(
            priority=self._priority(group, wanted),
            nodes=self._whole(self.allowed(group, wanted)),
            parts=tuple(sorted(parts.elements(), reverse=True)),
            queue=kueue_queue(group) or str(_policy(group, "queue", "queue") or ""),
            reason=(hold_reason(group) or quota or _reason(group))[:500],
            capped_by=Cap.ACCOUNT if quota else None,
            resource=group.resource,
            templates=templates_of(group, self.devices),
        )

    def of_slices(self, group: Group, wanted: Sequence[Pods], parts: Counter[int]) -> Request:
        """Of a job with several profiles, the first stands for all."""
        request = self.request(group, wanted, parts)
        slices = wanted[0].profile or "", sum(request.parts)
        return replace(request, nodes=self.allowed(group, wanted), slices=slices)

    def wants_slices(self, group: Group, wanted: Sequence[Pods]) -> bool:
        """Whether it can only go to nodes that offer slices under the name of whole GPUs."""
        if any(is_our_slice(each.template) for each in wanted):
            return False
        allowed = self.allowed(group, wanted)
        return bool(allowed) and allowed.isdisjoint(self.selectors)

    def selector(self, group: Group, wanted: Sequence[Pods]) -> str:
        """That of the one type which it asks for, by whatever label."""
        allowed = self.allowed(group, wanted)
        selectors = {self.selectors[name] for name in allowed if name in self.selectors}
        if len(selectors) == 1 and allowed != self.allowed(group, wanted, any_type=True):
            return selectors.pop()
        return stated_selector(wanted)

    def allowed(self, group: Group, wanted: Sequence[Pods], *, any_type: bool = False) -> frozenset[str]:
        """The nodes that any of its pods may use."""
        # Kueue adds a flavor's labels and tolerations only when it admits the job.
        flavors = self.flavors.get((group.namespace, kueue_queue(group))) or [{}]
        # Pods that exist have what admission has added to their template.
        pods = sized(group.namespace, ((pod, 1) for pod in unbound_pods(group)), self.devices) or wanted
        found = {self._for_pods(each, flavors, any_type) for each in pods}
        return found.pop() if len(found) == 1 else frozenset[str]().union(*found)

    def _for_pods(self, pods: Pods, flavors: Sequence[Object], any_type: bool) -> frozenset[str]:
        spec = pods.template.get("spec") or {}
        if "status" not in pods.template:
            # Where GPU nodes have that taint, admission commonly adds its toleration to a new pod.
            added = {"key": pods.name, "operator": "Exists"}
            spec = {**spec, "tolerations": [*(spec.get("tolerations") or ()), added]}
        rules = [spec.get("nodeSelector"), required_terms(spec), spec.get("tolerations"), flavors]
        key = json.dumps([rules, pods.name, pods.product, pods.profile, any_type], sort_keys=True)
        if key not in self._allowed:
            product = "" if any_type else pods.product
            self._allowed[key] = frozenset(
                each.observed.name
                for each in self.nodes
                if (pods.name in each.names if pods.profile is None else pods.profile in each.observed.slices)
                and _is_product(each, product)
                and selects(spec, each.node, ignoring=TYPE_LABELS if any_type else ())
                and any(_takes(each.node, spec, flavor) for flavor in flavors)
            )
        return self._allowed[key]

    def _whole(self, allowed: frozenset[str]) -> frozenset[str] | None:
        if allowed not in self._sets:
            whole = frozenset(allowed & self.selectors.keys())
            self._sets[allowed] = self._sets.setdefault(whole, whole)
        return None if len(self._sets[allowed]) == len(self.selectors) else self._sets[allowed]

    def _priority(self, group: Group, wanted: Sequence[Pods]) -> int:
        for subject in (*group.workloads, *unbound_pods(group)):
            if (priority := dig(subject, "spec", "priority")) is not None:
                return int(priority)
        return int(self.priorities.get(_priority_class(group, wanted), self.default_priority))

    def _full_quota(self, group: Group, wanted: Sequence[Pods], parts: Counter[int]) -> str:
        """The quota that keeps it from creating its pods, in the API server's words. Pods that exist fit."""
        missing = sum(parts.elements()) - sum(sorted(parts.elements())[: len(unbound_pods(group))])
        if not (missing and wanted) or has_suspended_owner(group):
            return ""
        name = wanted[0].name
        resource = f"{name}.deviceclass.{DRA_GROUP}/devices" if name in DRIVERS else f"requests.{name}"
        for quota in self.quotas[group.namespace]:
            hard, used = (dig(quota, "status", part, resource) for part in ("hard", "used"))
            applies = hard is not None and _in_scope(quota, wanted[0], _priority_class(group, wanted))
            if applies and number(used) + missing > number(hard):
                return f"exceeded quota: {quota['metadata']['name']}, used: {number(used)}, limited: {hard}"
        return ""


def _is_product(gpus: GpuNode, product: str) -> bool:
    """A node's label has dashes where its driver has spaces."""
    return product.replace(" ", "-") in ("", gpus.observed.gpu_type.replace(" ", "-"))


def _takes(node: Object, spec: Object, flavor: Object) -> bool:
    tolerations = [*(spec.get("tolerations") or ()), *(flavor.get("tolerations") or ())]
    has_labels = (flavor.get("nodeLabels") or {}).items() <= labels_of(node).items()
    return has_labels and all(map(is_state, blocking_taints(node, tolerations)))


def _flavors_by_queue(lists: Lists) -> dict[tuple[str, str], list[Object]]:
    """The specs of the flavors of GPU that each of Kueue's local queues can give."""
    flavors, cluster_queues = lists.by_name(names.FLAVORS), lists.by_name(names.CLUSTER_QUEUES)
    found = {}
    for key, queue in lists.by_name(names.LOCAL_QUEUES).items():
        parent = cluster_queues.get(("", dig(queue, "spec", "clusterQueue")))
        found[key] = [
            flavors["", each["name"]].get("spec") or {}
            for resources in dig(parent, "spec", "resourceGroups") or ()
            if set(resources.get("coveredResources") or ()) & set(GPU_RESOURCES)
            for each in resources.get("flavors") or ()
            if ("", each["name"]) in flavors
        ]
    return found


def _policy(group: Group, volcano: str, kubeflow: str) -> Any:
    return dig(group.top, "spec", volcano) or dig(
        group.top, "spec", "runPolicy", "schedulingPolicy", kubeflow
    )


def _priority_class(group: Group, wanted: Sequence[Pods]) -> str:
    stated = (dig(each.template, "spec", "priorityClassName") for each in wanted)
    return str(_policy(group, "priorityClassName", "priorityClass") or next(filter(None, stated), ""))


def _in_scope(quota: Object, pods: Pods, priority_class: str) -> bool:
    has_deadline = dig(pods.template, "spec", "activeDeadlineSeconds") is not None
    holds = {"Terminating": has_deadline, "NotTerminating": not has_deadline, "NotBestEffort": True}
    holds["PriorityClass"] = bool(priority_class)
    scopes: Iterable[Object] = [
        *({"scopeName": name, "operator": "Exists"} for name in dig(quota, "spec", "scopes") or ()),
        *(dig(quota, "spec", "scopeSelector", "matchExpressions") or ()),
    ]
    return all(
        (priority_class in each["values"] if each.get("values") else holds.get(each["scopeName"], False))
        == (each["operator"] in ("In", "Exists"))
        for each in scopes
    )


def _reason(group: Group) -> str:
    conditions = [
        *(condition(each, "QuotaReserved", "False") for each in group.workloads),
        *(condition(pod, "PodScheduled", "False") for pod in unbound_pods(group)),
    ]
    if told := next(filter(None, conditions), None):
        return describe(told)
    return "Suspended: it waits to be admitted by its queue." if has_suspended_owner(group) else ""
