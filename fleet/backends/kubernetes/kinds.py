"""The kinds of object that make one job of several pods, and how each states its size and its end."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from core.slots import Instant
from fleet.backends.cluster_state import Phase
from fleet.backends.kubernetes.lists import Resource
from fleet.backends.kubernetes.objects import Object, condition, dig, moment

PodSets = Iterator[tuple[Object, int]]  # Each pod template, and how many of its pods run at once.
End = tuple[Phase, Instant | None]
CONDITIONS = {
    **dict.fromkeys(("Complete", "Completed", "Succeeded"), Phase.COMPLETED),
    "Failed": Phase.FAILED,
    # A Job has these while its last pods end.
    "SuccessCriteriaMet": Phase.COMPLETED,
    "FailureTarget": Phase.FAILED,
}
RAY_ENDS = {"Complete": Phase.COMPLETED, "Failed": Phase.FAILED, "ValidationFailed": Phase.FAILED}
RAY_OUTCOMES = {"FAILED": Phase.FAILED, "STOPPED": Phase.CANCELLED}
VOLCANO_ENDS = {
    **dict.fromkeys(("Completing", "Completed"), Phase.COMPLETED),
    **dict.fromkeys(("Terminating", "Terminated"), Phase.CANCELLED),
    "Failed": Phase.FAILED,
}


def _count(subject: Object, name: str, default: int = 1) -> int:
    return default if subject.get(name) is None else max(0, int(subject[name]))


def _job(spec: Object) -> PodSets:
    parallelism = _count(spec, "parallelism")
    yield spec["template"], min(parallelism, _count(spec, "completions", parallelism))


def _job_set(spec: Object) -> PodSets:
    for jobs in spec.get("replicatedJobs") or ():
        for template, pods in _job(jobs["template"]["spec"]):
            yield template, pods * _count(jobs, "replicas")


def pods_left(job: Object, seen_succeeding: int) -> int:
    """How many pods a Job wants at once now. Its status counts a pod a moment after that has succeeded."""
    if _end_by_condition(job):
        return 0
    parallelism = _count(job["spec"], "parallelism")
    done = max(seen_succeeding, dig(job, "status", "succeeded") or 0)
    # With backoffLimitPerIndex, the indexes that it has given up, as in "1,3-5".
    for span in filter(None, (dig(job, "status", "failedIndexes") or "").split(",")):
        first, _, last = span.partition("-")
        done += int(last or first) - int(first) + 1
    if job["spec"].get("completions") is None and done:  # A work queue starts no pod after a success.
        return 0
    return max(0, min(parallelism, _count(job["spec"], "completions", parallelism) - done))


def job_set_left(job_set: Object, left_by_job: Mapping[str, int]) -> PodSets:
    """The pods that it wants now. `left_by_job` has those of the Jobs that it has created."""
    for jobs in job_set["spec"].get("replicatedJobs") or ():
        ((template, pods),) = _job(jobs["template"]["spec"])
        prefix = f"{job_set['metadata']['name']}-{jobs['name']}"
        made = [left for name, left in left_by_job.items() if name.rpartition("-")[0] == prefix]
        is_later_stage = any(each.get("status") == "Complete" for each in jobs.get("dependsOn") or ())
        unmade = 0 if is_later_stage and not made else max(0, _count(jobs, "replicas") - len(made))
        yield template, sum(made) + unmade * pods


def _kubeflow(spec: Object) -> PodSets:
    for name, roles in spec.items():
        for role, pods in roles.items() if name.endswith("ReplicaSpecs") else ():
            default = 0 if (name, role) == ("mpiReplicaSpecs", "Worker") else 1
            yield pods["template"], _count(pods, "replicas", default)


def _train_job(spec: Object) -> PodSets:
    """What it leaves to its runtime is in its JobSet."""
    trainer = spec.get("trainer") or {}
    if trainer.get("numNodes") and trainer.get("resourcesPerNode"):
        containers = [{"resources": trainer["resourcesPerNode"]}]
        yield {"spec": {"containers": containers}}, _count(trainer, "numNodes")


def _ray_cluster(spec: Object) -> PodSets:
    if head := spec.get("headGroupSpec"):
        yield head["template"], 1
    for group in spec.get("workerGroupSpecs") or ():
        replicas = max(_count(group, "replicas", 0), _count(group, "minReplicas", 0))
        if not group.get("suspend"):
            hosts = _count(group, "numOfHosts")
            yield group["template"], min(replicas, _count(group, "maxReplicas", replicas)) * hosts


def _ray_job(spec: Object) -> PodSets:
    """One that is sent to an existing cluster has no GPUs of its own."""
    return _ray_cluster({} if spec.get("clusterSelector") else spec.get("rayClusterSpec") or {})


def _leader_worker_set(spec: Object) -> PodSets:
    group, groups = spec["leaderWorkerTemplate"], _count(spec, "replicas")
    yield group.get("leaderTemplate") or group["workerTemplate"], groups
    yield group["workerTemplate"], groups * max(0, _count(group, "size") - 1)


def _volcano(spec: Object) -> PodSets:
    for task in spec.get("tasks") or ():
        yield task["template"], _count(task, "replicas", 0)


def workload_pod_sets(spec: Object) -> PodSets:
    for pods in spec.get("podSets") or ():
        yield pods["template"], _count(pods, "count")


def _end_by_condition(subject: Object) -> End | None:
    for name, phase in CONDITIONS.items():
        if ended := condition(subject, name):
            return phase, moment(ended.get("lastTransitionTime"))
    return None


def _ray_end(subject: Object) -> End | None:
    status = subject.get("status") or {}
    if phase := RAY_ENDS.get(status.get("jobDeploymentStatus", "")):
        return RAY_OUTCOMES.get(status.get("jobStatus", ""), phase), moment(status.get("endTime"))
    return None


def _volcano_end(subject: Object) -> End | None:
    state = dig(subject, "status", "state") or {}
    phase = VOLCANO_ENDS.get(state.get("phase", ""))
    return (phase, moment(state.get("lastTransitionTime"))) if phase else None


@dataclass(frozen=True, eq=False)
class Kind:
    name: str  # as in an owner reference
    resource: Resource
    kubectl_name: str
    pod_sets: Callable[[Object], PodSets]
    end: Callable[[Object], End | None] = _end_by_condition


def _kind(
    name: str,
    group: str,
    pod_sets: Callable[[Object], PodSets],
    end: Callable[[Object], End | None] = _end_by_condition,
) -> Kind:
    return Kind(name, Resource(group, f"{name.lower()}s"), name.lower(), pod_sets, end)


JOB = _kind("Job", "batch", _job)
JOB_SET = _kind("JobSet", "jobset.x-k8s.io", _job_set)
TRAIN_JOB = _kind("TrainJob", "trainer.kubeflow.org", _train_job)
RAY_CLUSTER = _kind("RayCluster", "ray.io", _ray_cluster)
RAY_JOB = _kind("RayJob", "ray.io", _ray_job, _ray_end)
LEADER_WORKER_SET = _kind("LeaderWorkerSet", "leaderworkerset.x-k8s.io", _leader_worker_set)
KUBEFLOW = ("PyTorchJob", "TFJob", "MPIJob", "XGBoostJob", "PaddleJob", "JAXJob")
# In the order in which they are listed: an owner is older than what it owns, so it is never missed.
CUSTOM_KINDS = (
    *(JOB_SET, TRAIN_JOB, RAY_CLUSTER, RAY_JOB, LEADER_WORKER_SET),
    *(_kind(name, "kubeflow.org", _kubeflow) for name in KUBEFLOW),
    Kind("Job", Resource("batch.volcano.sh", "jobs"), "vcjob", _volcano, _volcano_end),
)
KINDS = {(kind.resource.group, kind.name): kind for kind in (JOB, *CUSTOM_KINDS)}


def is_suspended(subject: Object) -> bool:
    is_aborted = dig(subject, "status", "state", "phase") in ("Aborting", "Aborted")  # Volcano's word for it
    return bool(dig(subject, "spec", "suspend") or dig(subject, "spec", "runPolicy", "suspend") or is_aborted)
