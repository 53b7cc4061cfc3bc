"""One worker for each Job that carries a key, or for the pods that such a Job has left."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from fleet.backends.interface import KEY, Product, Worker, WorkerState
from fleet.backends.kubernetes.objects import (
    KEY_LABEL,
    OWNER_LABEL,
    PRODUCT_LABELS,
    Object,
    bound_pods,
    condition,
    describe,
    has_ended,
    holds_gpus,
    is_deleted,
    moment,
    pod_gpus,
)

# A Job shows the first of each pair while its pods are still ending.
FAILURES, SUCCESSES = ("FailureTarget", "Failed"), ("SuccessCriteriaMet", "Complete")
# What registries and runtimes answer when another try would change nothing.
PULL_REFUSALS = (
    r"not found|manifest unknown|name unknown|does not exist|denied|[Uu]nauthorized|[Ff]orbidden"
    r"|authorization failed|authentication required|insufficient_scope|no basic auth credentials"
    r"|no match for platform|no matching manifest|no image found in|invalid reference format"
    r"|unsupported media type|no longer supported|certificate signed by unknown authority"
)
PULL_DELAYS = r"toomanyrequests|Too Many Requests|QPS exceeded|i/o timeout|deadline exceeded|connection re"
NEVER_STARTS = re.compile(
    r"InvalidImageName|ErrImageNeverPull|CreateContainerConfigError(?!.*timed out)"
    r"|SignatureValidationFailed"
    # An image's name is in quotes, and may have any word in it.
    rf'|(ErrImagePull|ImagePullBackOff)(?!.*({PULL_DELAYS}))(?:[^"]|"[^"]*")*?({PULL_REFUSALS})'
    r"|(StartError|CreateContainerError|RunContainerError).*(executable file not found|exec format)"
    r"|FailedCreate.*(violates PodSecurity|must specify|usage per|is invalid|denied the request)",
    re.DOTALL,
)


def workers_from(jobs: Iterable[Object], pods: Iterable[Object], events: Iterable[Object]) -> list[Worker]:
    """`events` are those that tell why a Job could not create a pod, or a pod pull its image."""
    by_id = defaultdict[str, list[Object]](list)
    for pod in pods:
        if owner := pod["metadata"]["labels"].get(OWNER_LABEL):
            by_id[f"{pod['metadata']['namespace']}/{owner}"].append(pod)
    refusals = {
        event["involvedObject"].get("uid"): refusal
        for event in sorted(events, key=lambda event: event.get("lastTimestamp") or "")
        if (refusal := _refusal(event))
    }
    listed = {f"{job['metadata']['namespace']}/{job['metadata']['name']}": job for job in jobs}
    found = (_worker(name, listed.get(name), by_id[name], refusals) for name in sorted({*listed, *by_id}))
    return [worker for worker in found if KEY.fullmatch(worker.key)]


def lacks_pods(job: Object) -> bool:
    wants_no_pods = job["spec"].get("suspend") or _first_condition(job, FAILURES + SUCCESSES)
    return not wants_no_pods and job["status"].get("active", 0) < job["spec"].get("parallelism", 1)


def waits_for_image(pod: Object) -> bool:
    """Between two tries, the kubelet may say only that it backs off. The cause is then in an event."""
    return any(each.get("waiting", {}).get("reason") == "ImagePullBackOff" for each in _states(pod))


def _refusal(event: Object) -> str:
    message = event.get("message", "")
    if event["reason"] != "Failed":
        return f"{event['reason']}: {message}"
    return f"ErrImagePull: {message}" if message.startswith("Failed to pull image") else ""


def _states(pod: Object) -> Iterator[Object]:
    for name in ("initContainerStatuses", "containerStatuses"):
        yield from (each.get("state", {}) for each in pod["status"].get(name, ()))


def _worker(name: str, job: Object | None, pods: Sequence[Object], refusals: dict[str, str]) -> Worker:
    metadata = (job or pods[0])["metadata"]
    bound = bound_pods(pods)
    machines = (job["spec"].get("completions") or 1) if job else len(pods)
    state = _state(job, pods, machines)
    reasons = list(_reasons(job, pods))
    if state == WorkerState.PENDING and len(pods) < machines and metadata["uid"] in refusals:
        reasons.insert(0, refusals[metadata["uid"]])
    pulling = (pod["metadata"]["uid"] for pod in pods if waits_for_image(pod))
    reasons[:0] = [refusals[uid] for uid in pulling if uid in refusals]
    fatal = next(filter(NEVER_STARTS.match, reasons), "")
    was_reclaimed = _was_reclaimed(job, pods)
    return Worker(
        id=name,
        key=metadata["labels"][KEY_LABEL],
        state=state,
        machines=machines,
        is_partial=state == WorkerState.PENDING and any(map(holds_gpus, pods)),
        product=_product(bound[0]["spec"]) if bound else None,
        created=moment(metadata["creationTimestamp"]),
        nodes=sorted({pod["spec"]["nodeName"] for pod in bound}),
        was_reclaimed=was_reclaimed,
        is_rejected=bool(fatal),
        reason=(fatal or next(iter(reasons), "A pod was removed." if was_reclaimed else ""))[:500],
    )


def _state(job: Object | None, pods: Sequence[Object], machines: int) -> WorkerState:
    is_live = not all(map(has_ended, pods))  # A pod that is not bound yet may still take GPUs.
    if job is None or is_deleted(job):
        return WorkerState.STOPPING if is_live else WorkerState.GONE
    if job["spec"].get("suspend"):
        return WorkerState.STOPPING if any(map(holds_gpus, pods)) else WorkerState.PENDING
    phases = [pod["status"].get("phase") for pod in pods]
    if (
        _first_condition(job, FAILURES + SUCCESSES)
        or "Failed" in phases
        or phases.count("Succeeded") >= machines
        or any(is_deleted(pod) and not has_ended(pod) for pod in pods)
    ):
        return WorkerState.STOPPING if is_live else WorkerState.EXITED
    removed = max(0, job["status"].get("succeeded", 0) - phases.count("Succeeded"))
    if len(bound_pods(pods)) + removed < machines:
        return WorkerState.PENDING
    return WorkerState.STARTING if "Pending" in phases else WorkerState.RUNNING


def _was_reclaimed(job: Object | None, pods: Sequence[Object]) -> bool:
    unfinished = [pod for pod in pods if pod["status"].get("phase") != "Succeeded"]
    if any(condition(pod, "DisruptionTarget") for pod in unfinished):
        return True
    if job is None or is_deleted(job):
        return False
    if job["spec"].get("suspend"):
        return bool(unfinished)  # Kueue has taken its admission back.
    # A pod that fails by itself stays listed, and the Job then deletes the others.
    if any(has_ended(pod) and not is_deleted(pod) for pod in unfinished):
        return False
    if failure := _first_condition(job, FAILURES):
        return bool(failure.get("reason") == "BackoffLimitExceeded")
    return any(map(is_deleted, unfinished))


def _reasons(job: Object | None, pods: Sequence[Object]) -> Iterator[str]:
    """Yield why the Job waits or has ended, the most informative reason first."""
    failure = _first_condition(job, FAILURES) if job else None
    if failure and failure.get("reason") != "BackoffLimitExceeded":
        yield describe(failure)
    yield from (describe(found) for pod in pods if (found := condition(pod, "DisruptionTarget")))
    if job and job["spec"].get("suspend"):
        yield "Suspended: it waits to be admitted by its queue."
    for pod in sorted(pods, key=is_deleted):
        status = pod["status"]
        if status.get("reason"):
            yield describe(status)
        for state in _states(pod):
            if state.get("waiting"):
                yield describe(state["waiting"])
            elif code := state.get("terminated", {}).get("exitCode"):
                yield f"{describe(state['terminated']) or 'Error'} (exit code {code})"
        for each in status.get("conditions", ()):
            if (each["type"], each["status"]) == ("PodScheduled", "False"):
                yield describe(each)


def _product(spec: Object) -> Product:
    """Read the product from a bound pod, whose node has the labels that it selected."""
    selectors = spec.get("nodeSelector", {})
    name = next((selectors[label] for label in PRODUCT_LABELS if label in selectors), "")
    return Product(gpu_type="", gpus=pod_gpus(spec), purchase="", name=name)


def _first_condition(job: Object, names: Sequence[str]) -> Object | None:
    return next(filter(None, (condition(job, name) for name in names)), None)
