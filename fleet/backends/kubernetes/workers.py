"""One worker for each Job that carries a key, or for the pods that such a Job has left."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from fleet.backends.interface import KEY, Capacity, Product, Worker
from fleet.backends.kubernetes.names import KEY_LABEL, OWNER_LABEL, PRODUCT_LABELS
from fleet.backends.kubernetes.objects import Object, condition, has_ended, holds_gpus, moment, pod_gpus

# A Job shows the first of each pair while its pods are still ending.
FAILURES, SUCCESSES = ("FailureTarget", "Failed"), ("SuccessCriteriaMet", "Complete")
NEVER_STARTS = re.compile(
    r"InvalidImageName|ErrImageNeverPull|CreateContainerConfigError(?!.*timed out)"
    r"|(ErrImagePull|ImagePullBackOff).*(not found|manifest unknown)"
    r"|(StartError|CreateContainerError|RunContainerError).*(executable file not found|exec format)"
    r"|FailedCreate.*(violates PodSecurity|must specify|usage per|is invalid|denied the request)",
    re.DOTALL,
)


def workers_from(jobs: Iterable[Object], pods: Iterable[Object], events: Iterable[Object]) -> list[Worker]:
    """`events` are those that tell why a Job could not create a pod."""
    by_id = defaultdict[str, list[Object]](list)
    for pod in pods:
        if owner := pod["metadata"]["labels"].get(OWNER_LABEL):
            by_id[f"{pod['metadata']['namespace']}/{owner}"].append(pod)
    refusals = {
        event["involvedObject"].get("uid"): f"{event['reason']}: {event.get('message', '')}"
        for event in sorted(events, key=lambda event: event.get("lastTimestamp") or "")
    }
    listed = {f"{job['metadata']['namespace']}/{job['metadata']['name']}": job for job in jobs}
    found = (_worker(name, listed.get(name), by_id[name], refusals) for name in sorted({*listed, *by_id}))
    return [worker for worker in found if KEY.fullmatch(worker.key)]


def lacks_pods(job: Object) -> bool:
    is_idle = job["spec"].get("suspend") or _first(job, FAILURES + SUCCESSES)
    return not is_idle and job["status"].get("active", 0) < job["spec"].get("parallelism", 1)


def _worker(name: str, job: Object | None, pods: Sequence[Object], refusals: dict[str, str]) -> Worker:
    metadata, bound = (job or pods[0])["metadata"], [pod for pod in pods if pod["spec"].get("nodeName")]
    machines = (job["spec"].get("completions") or 1) if job else len(pods)
    state = _state(job, pods, machines)
    reasons = list(_reasons(job, pods))
    if state == Capacity.PENDING and len(pods) < machines and metadata["uid"] in refusals:
        reasons.insert(0, refusals[metadata["uid"]])
    fatal = next(filter(NEVER_STARTS.match, reasons), "")
    was_reclaimed = _was_reclaimed(job, pods)
    return Worker(
        id=name,
        key=metadata["labels"][KEY_LABEL],
        state=state,
        machines=machines,
        is_partial=state == Capacity.PENDING and any(map(holds_gpus, pods)),
        product=_product(bound[0]["spec"]) if bound else None,
        created=moment(metadata["creationTimestamp"]),
        nodes=sorted({pod["spec"]["nodeName"] for pod in bound}),
        was_reclaimed=was_reclaimed,
        is_rejected=bool(fatal),
        reason=(fatal or next(iter(reasons), "A pod was removed." * was_reclaimed))[:500],
    )


def _state(job: Object | None, pods: Sequence[Object], machines: int) -> Capacity:
    is_live = not all(map(has_ended, pods))  # A pod that is not bound yet may still take GPUs.
    if job is None or _is_deleted(job):
        return Capacity.STOPPING if is_live else Capacity.GONE
    if job["spec"].get("suspend"):
        return Capacity.STOPPING if any(map(holds_gpus, pods)) else Capacity.PENDING
    phases = [pod["status"].get("phase") for pod in pods]
    if (
        _first(job, FAILURES + SUCCESSES)
        or "Failed" in phases
        or phases.count("Succeeded") >= machines
        or any(_is_deleted(pod) and not has_ended(pod) for pod in pods)
    ):
        return Capacity.STOPPING if is_live else Capacity.EXITED
    removed = max(0, job["status"].get("succeeded", 0) - phases.count("Succeeded"))
    if sum(bool(pod["spec"].get("nodeName")) for pod in pods) + removed < machines:
        return Capacity.PENDING
    return Capacity.STARTING if "Pending" in phases else Capacity.RUNNING


def _was_reclaimed(job: Object | None, pods: Sequence[Object]) -> bool:
    unfinished = [pod for pod in pods if pod["status"].get("phase") != "Succeeded"]
    if any(condition(pod, "DisruptionTarget") for pod in unfinished):
        return True
    if job is None or _is_deleted(job):
        return False
    if job["spec"].get("suspend"):
        return bool(unfinished)  # Kueue has taken its admission back.
    # A pod that fails by itself stays listed, and the Job then deletes the others.
    if any(has_ended(pod) and not _is_deleted(pod) for pod in unfinished):
        return False
    if failure := _first(job, FAILURES):
        return bool(failure.get("reason") == "BackoffLimitExceeded")
    return any(map(_is_deleted, unfinished))


def _reasons(job: Object | None, pods: Sequence[Object]) -> Iterator[str]:
    """The most telling come first."""
    failure = _first(job, FAILURES) if job else None
    if failure and failure.get("reason") != "BackoffLimitExceeded":
        yield _told(failure)
    yield from (_told(found) for pod in pods if (found := condition(pod, "DisruptionTarget")))
    if job and job["spec"].get("suspend"):
        yield "Suspended: it waits to be admitted by its queue."
    for status in (pod["status"] for pod in sorted(pods, key=_is_deleted)):
        if status.get("reason"):
            yield _told(status)
        for state in (each.get("state", {}) for each in status.get("containerStatuses", ())):
            if state.get("waiting"):
                yield _told(state["waiting"])
            elif code := state.get("terminated", {}).get("exitCode"):
                yield f"{_told(state['terminated']) or 'Error'} (exit code {code})"
        for each in status.get("conditions", ()):
            if (each["type"], each["status"]) == ("PodScheduled", "False"):
                yield _told(each)


def _product(spec: Object) -> Product:
    """A bound pod is on a node with the labels that it asked for."""
    wishes = spec.get("nodeSelector", {})
    name = next((wishes[label] for label in PRODUCT_LABELS if label in wishes), "")
    return Product(gpu_type="", gpus=pod_gpus(spec), purchase="", name=name)


def _first(job: Object, names: Sequence[str]) -> Object | None:
    return next(filter(None, (condition(job, name) for name in names)), None)


def _is_deleted(subject: Object) -> bool:
    return bool(subject["metadata"].get("deletionTimestamp"))


def _told(subject: Object) -> str:
    return ": ".join(filter(None, [subject.get("reason"), subject.get("message")]))
