"""Reads a cluster's state from its objects."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from core.slots import Instant
from core.text import listing
from fleet.backends.cluster_state import ClusterState, ObservedJob, Phase, claim_in, without_external_slices
from fleet.backends.kubernetes import lists as names
from fleet.backends.kubernetes.annotations import TypeRecord, with_sound_types
from fleet.backends.kubernetes.cards import slices_by_profile
from fleet.backends.kubernetes.devices import Devices
from fleet.backends.kubernetes.groups import Group, groups_of
from fleet.backends.kubernetes.kinds import CUSTOM_KINDS, JOB, End
from fleet.backends.kubernetes.lists import Lists, Resource
from fleet.backends.kubernetes.nodes import Nodes, is_our_slice
from fleet.backends.kubernetes.objects import (
    JOB_LABEL,
    PRODUCT_LABELS,
    Object,
    annotations_of,
    bound_pods,
    condition,
    dig,
    gpus_in,
    has_ended,
    holds_gpus,
    is_deleted,
    labels_of,
    moment,
    number,
    pod_resources,
)
from fleet.backends.kubernetes.sizes import (
    Pods,
    declared,
    parts,
    sized,
    slices_wanted,
    still_wanted,
    unbound_pods,
)
from fleet.backends.kubernetes.waiting import (
    Requests,
    has_suspended_owner,
    hold_reason,
    kueue_queue,
    stated_selector,
)

# Annotations or labels. The first that a job has counts.
USER_KEYS = (
    *("gpuplan.io/user", "hub.jupyter.org/username", "notebooks.kubeflow.org/creator", "skypilot-user"),
    *("workflows.argoproj.io/creator-preferred-username", "workflows.argoproj.io/creator"),
    *("user", "username", "owner"),
)
PROJECT_KEYS = ("gpuplan.io/project", "project", "app.kubernetes.io/part-of")
SHORT_GRACE_SECONDS = 60  # A deleted pod with no more than this is as good as gone.
TIME_LIMIT_LABEL = "kueue.x-k8s.io/max-exec-time-seconds"


def may_use_gpus(pod: Object) -> bool:
    resources = pod_resources(pod["spec"])
    has_claims = pod["spec"].get("resourceClaims")
    return bool(gpus_in(resources) or slices_by_profile(resources) or has_claims or is_our_slice(pod))


def view_from(
    nodes: Iterable[Object],
    jobs: Iterable[Object],
    pods: Iterable[Object],
    lists: Lists | None = None,
    record: TypeRecord | None = None,
) -> ClusterState:
    lists, pods = lists or Lists(), list(filter(may_use_gpus, pods))
    checked = [with_sound_types(node, record) for node in nodes]
    nodes = [node for node, _ in checked]
    faults = {node["metadata"]["name"]: warning for node, warning in checked if warning}
    devices = Devices(lists)
    reader = _Reader(Nodes(nodes, pods, devices), lists)
    with_gpus = [
        pod
        for pod in pods
        if sized(pod["metadata"]["namespace"], [(pod, 1)], devices)
        or reader.nodes.held_by(pod)
        or reader.nodes.outside_slices(pod)
    ]
    observed, malformed = [], []
    for group in groups_of(jobs, with_gpus, lists):
        try:
            observed.append((group, reader.job(group)))
        except (AttributeError, LookupError, TypeError, ValueError):
            # A custom resource need not have a schema, and one user's object must not stop the sync.
            if group.kind in (None, JOB) and not group.workloads:
                raise
            malformed.append(group.key)
            children = [(kind, each) for kind, each in group.children if kind is JOB]
            top = group.top if group.kind is JOB else None
            group = replace(group, top=top, children=children, workloads=[])
            observed.append((group, reader.job(group)))
    listed = [(group, job) for group, job in observed if job]
    warnings = list((dict(reader.nodes.warnings()) | faults).values())[:10]
    if needed := lists.forbidden.intersection(_needed(nodes, pods, reader.nodes, listed)):
        warnings.append(
            f"The account may not list {listing(sorted(map(str, needed)), 'or')}, so jobs or GPUs may be "
            "missing or misread. Apply its file again."
        )
    if malformed:
        warnings.append(f"Known only by their pods, since they are malformed: {listing(malformed[:10])}.")
    whole = [each.observed for each in reader.nodes.all if not each.is_sliced]
    sliced = [each.observed for each in reader.nodes.all if each.is_sliced]
    return ClusterState(whole, without_external_slices((job for _, job in listed), sliced), warnings, sliced)


def _needed(
    nodes: Sequence[Object],
    pods: Sequence[Object],
    gpu_nodes: Nodes,
    jobs: Iterable[tuple[Group, ObservedJob]],
) -> Iterator[Resource]:
    """The lists that would tell more about this cluster as it is now."""
    yield from (kind.resource for kind in CUSTOM_KINDS)  # Nothing else shows one that has no pods.
    offering = {each.node["metadata"]["name"] for each in gpu_nodes.all if each.observed.gpus}
    idle = (node for node in nodes if node["metadata"]["name"] not in offering)
    has_claims = any(pod["spec"].get("resourceClaims") and not has_ended(pod) for pod in pods)
    if has_claims or any(labels_of(node).keys() & PRODUCT_LABELS[:-1] for node in idle):
        yield from names.DRA
    for group, job in jobs:
        if job.phase == Phase.PENDING and kueue_queue(group):
            yield from names.KUEUE
        elif job.phase == Phase.HELD and has_suspended_owner(group):
            yield names.WORKLOADS  # Kueue can be set to manage jobs that name no queue.
        elif job.phase == Phase.PENDING and len(unbound_pods(group)) < len(job.request.parts):
            yield from (names.QUOTAS, names.PRIORITY_CLASSES)


class _Reader:
    def __init__(self, nodes: Nodes, lists: Lists) -> None:
        self.nodes, self.devices, self.requests = nodes, nodes.devices, Requests(nodes, lists)

    def job(self, group: Group) -> ObservedJob | None:
        """None if it has nothing to do with GPUs."""
        full = declared(group, self.devices)
        slices = [] if full else slices_wanted(group)
        if not (full or slices or group.pods):
            return None
        end = _end(group)
        if holding := list(filter(holds_gpus, group.pods)):  # Also after its owner has ended.
            is_deleted_job = not group.owners and all(map(is_deleted, holding))
            grace = max(number(pod["metadata"].get("deletionGracePeriodSeconds")) for pod in holding)
            is_gone = is_deleted_job and grace <= SHORT_GRACE_SECONDS
            job = self._observed(group, Phase.CANCELLED if is_gone else Phase.RUNNING, holding, full)
            if end or is_deleted_job or hold_reason(group):
                return job
            return self._with_missing_pods(job, group, full, holding)
        if end:
            last_pods = bound_pods(group.pods)[-sum(each.count for each in full) :]
            return replace(self._observed(group, end[0], last_pods, full), end=end[1])
        wanted = still_wanted(group, full, self.devices) or slices
        if not wanted:  # It is scaled to zero, or at a stage without GPUs.
            return replace(self._observed(group, Phase.HELD, [], full), is_resting=True)
        job = self._observed(group, Phase.HELD if hold_reason(group) else Phase.PENDING, [], wanted)
        phases = {pod["status"].get("phase") for pod in group.pods}
        job = replace(job, is_resting=bool(group.owners and phases) and "Failed" not in phases)
        if slices or self.requests.wants_slices(group, wanted):
            return replace(job, gpus=0, request=self.requests.of_slices(group, wanted, parts(wanted)))
        request = self.requests.request(group, wanted, parts(wanted))
        return replace(job, selector=self.requests.selector(group, wanted), request=request)

    def _with_missing_pods(
        self, job: ObservedJob, group: Group, full: list[Pods], holding: Sequence[Object]
    ) -> ObservedJob:
        """A job of which only some pods are bound holds their GPUs, and still asks for the others."""
        wanted = still_wanted(group, full, self.devices)
        missing = parts(wanted) - parts(sized(group.namespace, ((pod, 1) for pod in holding), self.devices))
        if not missing:
            return job
        request = self.requests.request(group, wanted, missing)
        return replace(job, gpus=job.gpus + sum(request.parts), request=request)

    def _observed(self, group: Group, phase: Phase, pods: Sequence[Object], size: list[Pods]) -> ObservedJob:
        held, slices = Counter[str](), defaultdict[str, Counter[str]](Counter)
        starts = []
        for pod in pods:
            held.update(self.nodes.held_by(pod))
            if outside := self.nodes.outside_slices(pod):
                slices[pod["spec"]["nodeName"]] += outside
            scheduled = condition(pod, "PodScheduled") or {}
            starts.append(moment(scheduled.get("lastTransitionTime") or pod["metadata"]["creationTimestamp"]))
        described = [*group.objects, *(each.template for each in size)]
        labels = (labels_of(each).get(JOB_LABEL) for each in described)
        created = (moment(each["metadata"]["creationTimestamp"]) for each in group.objects)
        return ObservedJob(
            key=group.key,
            name=group.name,
            owner=group.namespace,
            phase=phase,
            gpus=held.total() or sum(each.count * each.gpus for each in size),
            gpus_by_node=held,
            slices=dict(slices),
            submitted=min(filter(None, created), default=None),
            start=min(filter(None, starts), default=None),
            limit_seconds=_limit_seconds(group),
            selector=stated_selector(size),
            claim=claim_in(f"gpuplan:{next(filter(None, labels), '')}", group.name),
            user=_first_value(described, USER_KEYS),
            project=_first_value(described, PROJECT_KEYS),
            former_keys=tuple(sorted(group.former_keys)),
        )


def _end(group: Group) -> End | None:
    """How and when it ended, as the highest object that is listed tells."""
    phases = [pod["status"].get("phase") for pod in group.pods]
    if group.kind and group.top:
        if end := group.kind.end(group.top):
            return end
        if is_deleted(group.top):  # A finalizer keeps it listed.
            return Phase.CANCELLED, None
        needed = group.top["spec"].get("completions") or 1 if group.kind is JOB else None
        # A Job says so a moment later. Other owners may go on with pods that have no GPUs.
        is_done = needed and set(phases) == {"Succeeded"} and len(phases) >= needed
        return (Phase.COMPLETED, None) if is_done else None
    if group.children:
        ends = [kind.end(child) for kind, child in group.children]
        if None in ends:
            return None
        outcomes = [each[0] for each in ends if each]
        times = [each[1] for each in ends if each]
    elif all(map(_was_withdrawn, group.pods)):
        return Phase.CANCELLED, None
    elif all(map(has_ended, group.pods)):
        outcomes = [Phase.FAILED if "Failed" in phases else Phase.COMPLETED]
        times = [at for pod in group.pods for at in _finish_times(pod)]
    else:
        return None
    return Phase.FAILED if Phase.FAILED in outcomes else outcomes[0], max(filter(None, times), default=None)


def _was_withdrawn(pod: Object) -> bool:
    """A pod that someone deletes ends as failed, as does one that is evicted."""
    is_stopped = pod["status"].get("phase") == "Failed" and not condition(pod, "DisruptionTarget")
    return is_deleted(pod) and (is_stopped or not pod["spec"].get("nodeName"))


def _finish_times(pod: Object) -> Iterator[Instant | None]:
    for each in pod["status"].get("containerStatuses", ()):
        yield moment(dig(each, "state", "terminated", "finishedAt"))


def _limit_seconds(group: Group) -> int | None:
    subject = group.objects[0]
    limits = [
        dig(subject, "spec", "activeDeadlineSeconds"),
        dig(subject, "spec", "runPolicy", "activeDeadlineSeconds"),
        labels_of(subject).get(TIME_LIMIT_LABEL),
        *(dig(each, "spec", "maximumExecutionTimeSeconds") for each in group.workloads),
    ]
    return min(filter(None, map(number, limits)), default=None)


def _first_value(subjects: Sequence[Object], keys: Sequence[str]) -> str:
    """An annotation comes before a label, whose value cannot hold every name."""
    told = [values for each in subjects for values in (annotations_of(each), labels_of(each)) if values]
    return str(next((values[key] for key in keys for values in told if values.get(key)), "")).strip()[:150]
