"""What the controllers' fields and conditions mean for a job's state and demand, on invented objects."""

import json

import pytest

from fleet.backends.cluster_state import Phase
from tests.fleet.backends.test_kubernetes_state import FOUR, gated, summary, view
from tests.kubernetes_objects import (
    CREATED,
    QUEUED,
    a_job,
    a_job_set,
    a_node,
    a_pod,
    a_ray_job,
    a_workload,
    an_object,
    ray_spec,
    template,
)

VOLCANO = "batch.volcano.sh/v1alpha1"


def deleted(subject, grace=30):
    marks = {"deletionTimestamp": CREATED, "deletionGracePeriodSeconds": grace}
    return subject | {"metadata": subject["metadata"] | marks}


def having(name):
    return {"conditions": [{"type": name, "status": "True"}]}


def state_of(*objects):
    ((_, phase, gpus),) = summary(*objects)
    return phase, gpus


@pytest.mark.parametrize(
    ("reason", "phase"),
    [
        *((each, Phase.HELD) for each in ("Misconfigured", "Suspended", "OnHold", "AdmissionGated")),
        *((each, Phase.PENDING) for each in ("WaitingForQuota", "PendingEvaluation")),
    ],
)
def test_kueues_finer_reasons_tell_held_from_waiting(reason, phase):
    job = a_job("a", FOUR, suspend=True, labels=QUEUED)
    assert state_of(job, a_workload(job, FOUR, 1, reason=reason)) == (phase, 4)


def test_a_pod_group_may_be_named_by_an_annotation():
    group = {"kueue.x-k8s.io/pod-group-name": "g", "kueue.x-k8s.io/pod-group-total-count": "3"}
    assert summary(*(gated(name, annotations=group) for name in "ab")) == [("eyes/workload/g", "pending", 12)]


def test_an_mpi_job_has_no_worker_unless_it_says_so():
    roles = {"Launcher": {"template": template(1)}, "Worker": {"template": FOUR}}
    assert state_of(an_object("MPIJob", "m", {"mpiReplicaSpecs": roles})) == (Phase.PENDING, 1)


def test_a_job_sets_stages_ask_for_their_gpus_in_turn():
    stages = a_job_set("s", FOUR, 1, 2)
    (first,) = stages["spec"]["replicatedJobs"]
    later = {"name": "late", "replicas": 3, "dependsOn": [{"name": "w", "status": "Complete"}]}
    stages["spec"]["replicatedJobs"].append(first | later)
    child = a_job("s-w-0", FOUR, 2, owner=stages)
    pods = [a_pod(name, FOUR, "n", owner=child) for name in "ab"]
    assert state_of(stages, child, *pods) == (Phase.RUNNING, 8)
    done = child | {"status": having("Complete")}
    assert state_of(stages, done)[0] == Phase.HELD
    assert state_of(stages, done, a_job("s-late-0", FOUR, 2, owner=stages)) == (Phase.PENDING, 24)


def test_a_job_set_wants_more_pods_while_its_jobs_have_completions_left():
    grid = a_job_set("s", FOUR, 1, 2)
    child = a_job("s-w-0", FOUR, 2, owner=grid, status={"succeeded": 2})
    child["spec"]["completions"] = 3
    pods = [a_pod(name, FOUR, "n", "Succeeded", owner=child) for name in "ab"]
    assert state_of(grid, child, *pods) == (Phase.PENDING, 4)


def test_what_is_scaled_to_zero_is_held_and_has_lost_nothing():
    ray, paused = a_ray_job("r", FOUR, 2), a_job("j", FOUR, 2)
    paused["spec"]["parallelism"] = 0
    idle = an_object("RayCluster", "r-x7k2p", ray_spec(FOUR, 0), owner=ray)
    assert [(job.phase, job.is_resting) for job in view(ray, idle, paused).jobs] == [(Phase.HELD, True)] * 2


def test_a_job_asks_for_no_pod_that_it_will_not_start():
    job = a_job("j", FOUR, 6)
    pod, queue = a_pod("p", FOUR, "n", owner=job), {"parallelism": 6, "template": FOUR}
    assert state_of(job, pod) == (Phase.RUNNING, 24)
    for changes in [
        {"status": {"succeeded": 1, "failedIndexes": "0,2-4"}},
        {"status": having("FailureTarget")},
        {"status": having("SuccessCriteriaMet")},
        {"spec": job["spec"] | {"suspend": True}},
        {"spec": queue, "status": {"succeeded": 1}},
        deleted(job),
    ]:
        assert state_of(job | changes, pod) == (Phase.RUNNING, 4)


@pytest.mark.parametrize(("told", "phase"), [("Completing", "completed"), ("Terminating", "cancelled")])
def test_a_volcano_job_that_cleans_up_is_no_demand(told, phase):
    spec, status = {"tasks": [{"replicas": 2, "template": FOUR}]}, {"state": {"phase": told}}
    assert state_of(an_object("Job", "v", spec, version=VOLCANO, status=status))[0] == phase


def test_what_is_deleted_waits_no_more_and_holds_its_gpus_through_a_long_grace():
    evicted = deleted(a_pod("p", FOUR, "n"))
    evicted["status"] = {"phase": "Failed", **having("DisruptionTarget")}
    for subject, phase in [
        (deleted(a_job("j", FOUR)), Phase.CANCELLED),
        (deleted(gated("p")), Phase.CANCELLED),
        (deleted(a_pod("p", FOUR, "n", "Failed")), Phase.CANCELLED),
        (evicted, Phase.FAILED),
        (deleted(a_pod("p", FOUR, "n")), Phase.CANCELLED),
        (deleted(a_pod("p", FOUR, "n"), grace=3600), Phase.RUNNING),
    ]:
        assert state_of(subject) == (phase, 4)
    assert view(deleted(a_node("a"))).nodes[0].fault == "being removed"


def test_a_smaller_gang_needs_fewer_pods_to_start():
    tasks = [{"replicas": 1, "template": template(0)}, {"replicas": 4, "minAvailable": 4, "template": FOUR}]
    gang = an_object("Job", "v", {"minAvailable": 5, "tasks": tasks}, version=VOLCANO)
    (pods,) = view(json.loads(json.dumps(gang))).jobs[0].request.templates
    task = "/spec/tasks/1"
    assert pods.replicas == {f"{task}/replicas": 4, f"{task}/minAvailable": 4, "/spec/minAvailable": 5}


def test_a_smaller_elastic_job_waits_for_fewer_workers():
    spec = {"pytorchReplicaSpecs": {"Worker": {"replicas": 4, "template": FOUR}}}
    spec["elasticPolicy"] = {"minReplicas": 3, "maxReplicas": 6}
    elastic = an_object("PyTorchJob", "p", spec, version="kubeflow.org/v1")
    (pods,) = view(json.loads(json.dumps(elastic))).jobs[0].request.templates
    assert pods.replicas == {
        "/spec/pytorchReplicaSpecs/Worker/replicas": 4,
        "/spec/elasticPolicy/minReplicas": 3,
        "/spec/elasticPolicy/maxReplicas": 6,
    }


def test_no_command_replaces_a_pod_that_its_controller_would_put_back():
    pod = a_pod("web-1", FOUR, owner=an_object("ReplicaSet", "web", {}, version="apps/v1"))
    pod["metadata"]["ownerReferences"][0]["controller"] = True
    (job,) = view(pod).jobs
    assert (job.phase, job.request.templates) == (Phase.PENDING, ())
