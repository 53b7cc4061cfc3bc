"""How a cluster's objects are read, on invented ones."""

import json

import pytest
from django.utils import timezone

from fleet.backends.cluster_state import ClusterState, ObservedJob, Phase, Slices
from fleet.backends.kubernetes import kinds
from fleet.backends.kubernetes import lists as names
from fleet.backends.kubernetes.lists import Lists
from fleet.backends.kubernetes.parse import view_from
from fleet.backends.kubernetes.workers import workers_from
from fleet.models import Cluster
from planner.clusters.sync import cluster_sync
from planner.models import Job, Run
from tests.kubernetes_objects import (
    GPU,
    H100,
    PRODUCT,
    QUEUED,
    a_job,
    a_job_set,
    a_node,
    a_pod,
    a_pytorch_job,
    a_ray_job,
    a_resource_slice,
    a_workload,
    an_object,
    template,
)

FOUR, GKE, AMD = template(4), "cloud.google.com/gke-", "amd.com/gpu"
MI300X = {"amd.com/gpu.product-name": "AMD_Instinct_MI300X_OAM"}
RESOURCES = {kind.name: kind.resource for kind in kinds.CUSTOM_KINDS} | {
    "Workload": names.WORKLOADS,
    "LocalQueue": names.LOCAL_QUEUES,
    "ClusterQueue": names.CLUSTER_QUEUES,
    "ResourceFlavor": names.FLAVORS,
    "ResourceClaim": names.CLAIMS,
    "ResourceClaimTemplate": names.CLAIM_TEMPLATES,
    "ResourceSlice": names.RESOURCE_SLICES,
}


def view(*objects, forbidden=()):
    nodes, jobs, pods, read = [], [], [], {}
    for each in objects:
        kind = each.get("kind", "ResourceSlice")
        usual = jobs if each.get("apiVersion") == "batch/v1" else {"Node": nodes, "Pod": pods}.get(kind)
        (read.setdefault(RESOURCES[kind], []) if usual is None else usual).append(each)
    return view_from(nodes, jobs, pods, Lists(read, frozenset(forbidden)))


def summary(*objects):
    return [(job.key, job.phase, job.gpus) for job in view(*objects).jobs]


def gated(name, gate="kueue.x-k8s.io/admission", **metadata):
    return a_pod(name, template(4, schedulingGates=[{"name": gate}]), **metadata)


@pytest.mark.parametrize(
    ("labels", "resources", "gpus", "is_whole"),
    [
        ({"gpu.nvidia.com/class": "A40", "node.kubernetes.io/instance-type": "x"}, {GPU: "4"}, 4, True),
        ({"karpenter.k8s.aws/instance-gpu-name": "l4", "accelerator": "nvidia"}, {GPU: "4"}, 4, True),
        ({f"{GKE}accelerator": "nvidia-l4", f"{GKE}max-shared-clients-per-gpu": "48"}, {GPU: "48"}, 1, False),
        ({f"{GKE}accelerator": "nvidia-l4", f"{GKE}max-shared-clients-per-gpu": "1"}, {GPU: "2"}, 2, True),
        (
            {f"{GKE}accelerator": "nvidia-tesla-a100", f"{GKE}gpu-partition-size": "1g.10gb"},
            {GPU: 8},
            2,
            False,
        ),
        (
            {
                f"{GKE}accelerator": "nvidia-h100-80gb",
                f"{GKE}gpu-partition-size": "1g.10gb",
                f"{GKE}gpu-sharing-strategy": "mps",
                f"{GKE}max-shared-clients-per-gpu": "3",
            },
            {GPU: "168"},
            8,
            False,
        ),
        ({PRODUCT: f"{H100}-MIG-3g.40gb", "nvidia.com/gpu.count": "16"}, {GPU: "16"}, 8, False),
        ({PRODUCT: f"{H100}-SHARED", "nvidia.com/gpu.replicas": "125"}, {GPU: "1k"}, 8, False),
        ({PRODUCT: H100}, {"nvidia.com/mig-1g.10gb": "14"}, 2, False),
        (MI300X | {"amd.com/compute-memory-partition": "cpx_nps4"}, {AMD: "64"}, 8, False),
        (MI300X | {"amd.com/compute-memory-partition": "spx_nps1"}, {AMD: "8"}, 8, True),
        (MI300X | {"amd.com/gpu.cu-count": "152", "amd.com/gpu.vram": "96G"}, {AMD: "16"}, 8, False),
        (MI300X, {"amd.com/cpx_nps4": "64"}, 8, False),
        (
            {"amd.com/gpu.product-name": "MI300A", "amd.com/compute-memory-partition": "cpx_nps1"},
            {AMD: 24},
            4,
            False,
        ),
    ],
)
def test_the_importer_counts_cards_and_the_observer_takes_no_slice_as_whole(
    take, labels, resources, gpus, is_whole
):
    node = a_node("a", resources, labels)
    (record,) = take("fleet", json.dumps(node), site="Lab")["records"]
    assert record["gpus"] == gpus
    assert record["gpu_type"].split()[0] in ("A40", "L4", "A100", "H100", "MI300X", "MI300A")
    state = view(node)
    assert ([each.gpus for each in state.nodes], len(state.sliced)) == (([gpus], 0) if is_whole else ([], 1))


def test_gkes_shared_nodes_are_imported_with_their_cards(take, shared):
    report = take("fleet", shared / "cases" / "k8s-gke-time-sharing.json", site="Lab")
    assert [record["gpus"] for record in report["records"]] == [8, 1]


def test_a_node_with_two_makers_gpus_is_one_for_each(take):
    node = a_node("a", {GPU: "2", AMD: "4"}, {PRODUCT: H100} | MI300X)
    both = {f"a/{H100}": 2, "a/AMD_Instinct_MI300X_OAM": 4}
    records = take("fleet", json.dumps(node), site="Lab")["records"]
    state = view(node, a_pod("on", template(3, AMD), "a"), a_pod("next", template(1)))
    assert {each["node"]: each["gpus"] for each in records} == {n.name: n.gpus for n in state.nodes} == both
    assert state.jobs[0].gpus_by_node == {"a/AMD_Instinct_MI300X_OAM": 3}
    assert state.jobs[1].request.nodes == {f"a/{H100}"}


def test_jobs_for_slices_hold_slices_and_are_no_demand_for_whole_gpus():
    mig, sharing = "nvidia.com/mig-1g.10gb", {f"{GKE}gpu-sharing-strategy": "time-sharing"}
    ours = template(1, mig, nodeSelector={"gpuplan.io/shared-nodes": "1"})
    state = view(
        *(a_node("cut", {mig: "56"}), a_node("gke", {GPU: "48"}, sharing), a_node("whole")),
        a_pod("outside", template(3, mig), "cut"),
        a_pod("ended", template(1, mig), "cut", "Succeeded"),
        a_pod("ours", ours, "cut", labels={"gpuplan.io/job": "7"}),
        a_pod("sharing", template(1), "gke"),
        a_pod("waiting", template(1, nodeSelector=sharing)),
    )
    assert state.sliced[0].slices == {"1g.10gb": Slices(56, outside=3)}
    assert {job.name: dict(job.gpus_by_node) or job.gpus for job in state.jobs} == {
        "outside": 0,
        "ended": 0,
        "waiting": 0,
        "ours": {"cut": 1},
        "sharing": {"gke": 0},
    }
    assert {job.name: job.slices for job in state.jobs if job.slices} == {
        "outside": {"cut": {"1g.10gb": 3}},
        "ended": {"cut": {"1g.10gb": 1}},
        "sharing": {"gke": {"": 1}},
    }


@pytest.mark.parametrize(
    ("taint", "fault", "is_restricted"),
    [
        ({"key": GPU, "value": "present", "effect": "NoSchedule"}, "", False),
        ({"key": "spare", "effect": "PreferNoSchedule"}, "", False),
        ({"key": "repair", "effect": "NoExecute"}, "tainted repair:NoExecute", True),
        ({"key": "node.kubernetes.io/disk-pressure", "effect": "NoSchedule"}, "tainted node.kub", False),
    ],
)
def test_only_taints_that_our_jobs_do_not_tolerate_are_faults(taint, fault, is_restricted):
    (node,) = view(a_node("a", taints=[taint])).nodes
    assert (node.fault[: len(fault) or None], node.is_restricted, node.is_down) == (
        fault,
        is_restricted,
        False,
    )


def test_what_waits_in_kueue_is_demand_and_what_is_held_is_not():
    job = a_job("a", FOUR, 2, suspend=True, labels=QUEUED)
    unlabelled = a_job("a", FOUR, 2, suspend=True)
    for objects, phase in [
        ([job], Phase.PENDING),
        ([unlabelled], Phase.HELD),
        ([unlabelled, a_workload(job, FOUR, 2)], Phase.PENDING),
        ([job, a_workload(job, FOUR, 2, active=False)], Phase.HELD),
        ([job, a_workload(job, FOUR, 2, reason="Inadmissible")], Phase.HELD),
        (
            [job | {"spec": a_job("", FOUR, 2)["spec"] | {"managedBy": "kueue.x-k8s.io/multikueue"}}],
            Phase.HELD,
        ),
    ]:
        assert summary(*objects) == [("eyes/a", phase, 8)]
    group = {"labels": {"kueue.x-k8s.io/pod-group-name": "g"}}
    group["annotations"] = {"kueue.x-k8s.io/pod-group-total-count": "3"}
    assert summary(gated("a"), gated("b", "example.com/data"), gated("c", **group), gated("d", **group)) == [
        ("eyes/pod/a", Phase.PENDING, 4),
        ("eyes/pod/b", Phase.HELD, 4),
        ("eyes/workload/g", Phase.PENDING, 12),
    ]
    (pod,) = view(
        gated("a"), a_workload(gated("a"), FOUR, 1, priority=7, maximumExecutionTimeSeconds=60)
    ).jobs
    assert (pod.request.priority, pod.limit_seconds) == (7, 60)


def test_each_kind_is_one_job_at_its_full_size():
    train = an_object("TrainJob", "t", {}, version="trainer.kubeflow.org/v1alpha1")
    job_set = a_job_set("t", FOUR, 1, 3, owner=train)
    child = a_job("t-w-0", FOUR, 3, owner=job_set)
    assert summary(train, job_set, child, a_pod("p", FOUR, "n", owner=child)) == [
        ("eyes/trainjob/t", Phase.RUNNING, 12)
    ]
    spec = {"replicas": 2, "leaderWorkerTemplate": {"size": 3, "workerTemplate": FOUR}}
    serving = an_object("LeaderWorkerSet", "s", spec, version="leaderworkerset.x-k8s.io/v1")
    member = a_pod("s-0", FOUR, "n", labels={"leaderworkerset.sigs.k8s.io/name": "s"})
    assert summary(serving, member) == [("eyes/leaderworkerset/s", Phase.RUNNING, 24)]
    spec = {"tasks": [{"replicas": 2, "template": FOUR}, {"replicas": 1, "template": template(1)}]}
    for told, phase in {
        "Pending": Phase.PENDING,
        "Aborted": Phase.HELD,
        "Terminated": Phase.CANCELLED,
    }.items():
        status = {"state": {"phase": told}}
        volcano = an_object("Job", "v", spec, version="batch.volcano.sh/v1alpha1", status=status)
        assert summary(volcano, a_pod("v-0", FOUR, owner=volcano)) == [("eyes/vcjob/v", phase, 9)]
    deleted = an_object("RayCluster", "r-raycluster-x7k2p", {})
    assert summary(a_ray_job("r", FOUR, 1), a_pod("w", FOUR, "n", owner=deleted)) == [
        ("eyes/rayjob/r", Phase.RUNNING, 4)
    ]


def test_a_malformed_custom_resource_does_not_stop_the_sync():
    broken = an_object("PyTorchJob", "b", {"pytorchReplicaSpecs": {"Worker": {"replicas": "many"}}})
    state = view(broken, a_pod("b-0", FOUR, "n", owner=broken), an_object("JobSet", "c", None))
    assert [(job.key, job.gpus) for job in state.jobs] == [("eyes/pytorchjob/b", 4)]
    assert "eyes/pytorchjob/b" in state.warnings[0]


def test_a_request_has_the_nodes_that_selectors_affinity_and_its_queues_flavors_allow():
    def affinity(key, operator, *values):
        terms = [{"matchExpressions": [{"key": key, "operator": operator, "values": list(values)}]}]
        return {
            "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
        }

    def cluster_wide(kind, name, spec):
        return {"kind": kind, "metadata": {"name": name}, "spec": spec}

    taint = {"key": "kueue", "effect": "NoSchedule"}
    flavors = [{"coveredResources": [GPU], "flavors": [{"name": "kept"}]}]
    state = view(
        a_node("h1", labels={PRODUCT: H100, "zone": "1"}),
        a_node("a1", labels={PRODUCT: "A100", "zone": "1"}),
        a_node("a2", labels={PRODUCT: "A100", "zone": "2"}),
        a_node("kept", labels={PRODUCT: H100, "pool": "kept"}, taints=[taint]),
        a_job("selected", template(1, nodeSelector={PRODUCT: "A100", "zone": "1"})),
        a_job("affine", template(1, affinity=affinity(PRODUCT, "NotIn", H100))),
        a_job("early", template(1, affinity=affinity("zone", "Lt", "2"))),
        a_job("queued", FOUR, suspend=True, labels=QUEUED),
        an_object("LocalQueue", "research", {"clusterQueue": "all"}),
        cluster_wide("ClusterQueue", "all", {"resourceGroups": flavors}),
        cluster_wide("ResourceFlavor", "kept", {"nodeLabels": {"pool": "kept"}, "tolerations": [taint]}),
    )
    assert [(job.request.nodes, job.selector) for job in state.jobs] == [
        ({"a1"}, f"{PRODUCT}=A100"),
        ({"a1", "a2"}, f"{PRODUCT}=A100"),
        ({"h1", "a1"}, ""),
        ({"kept"}, ""),
    ]


def test_a_request_points_to_the_fields_that_give_its_size():
    torch, grid = a_pytorch_job("t", FOUR, 3), a_job_set("s", FOUR, 3, 1)
    objects = json.loads(json.dumps([torch, grid, a_job("j", FOUR, 2), a_pod("p", FOUR)]))
    found = {job.name: job.request.templates for job in view(*objects).jobs}
    roles, jobs = "/spec/pytorchReplicaSpecs", "/spec/replicatedJobs/0"
    assert {name: [(each.path, each.replicas) for each in alike] for name, alike in found.items()} == {
        "t": [
            (f"{roles}/Master/template/spec", {}),
            (f"{roles}/Worker/template/spec", {f"{roles}/Worker/replicas": 3}),
        ],
        "s": [(f"{jobs}/template/spec/template/spec", {f"{jobs}/replicas": 3})],
        "j": [("/spec/template/spec", {"/spec/parallelism": 2, "/spec/completions": 2})],
        "p": [("/spec", {})],
    }
    assert found["p"][0].gpu_counts == ("/spec/containers/0/resources/limits/nvidia.com~1gpu",)


def test_users_and_projects_come_from_annotations_and_labels():
    labelled = FOUR | {"metadata": {"labels": {"user": "bo", "project": "maps"}}}
    state = view(
        a_job("a", labelled), a_job("b", labelled, annotations={"gpuplan.io/user": "al@example.com"})
    )
    assert [(job.user, job.project) for job in state.jobs] == [("bo", "maps"), ("al@example.com", "maps")]


def test_dras_devices_count_once_and_claims_hold_them():
    def claim(name, *devices):
        results = [{"driver": "gpu.nvidia.com", "pool": "a", "device": f"gpu-{at}"} for at in devices]
        return an_object("ResourceClaim", name, {}, status={"allocation": {"devices": {"results": results}}})

    def claiming(**source):
        return template(0, resourceClaims=[{"name": "gpu", **source}])

    whole = [{"type": "gpu", "productName": "NVIDIA H100", "uuid": f"GPU-{at}"} for at in range(4)]
    instance = {"type": "mig", "profile": "1g.10gb", "parentUUID": "GPU-3"}
    request = {"exactly": {"deviceClassName": "gpu.nvidia.com", "count": 3}}
    state = view(
        *(
            a_node("a", {}, {}),
            a_resource_slice("a", whole * 2),
            a_resource_slice("a", [*whole, instance], 2),
        ),
        *(a_node("b", {GPU: "4"}), a_resource_slice("b", whole)),
        *(claim("two", 0, 1), claim("part", 4)),
        *(a_pod(name, claiming(resourceClaimName="two"), "a") for name in ("first", "second")),
        a_pod("small", claiming(resourceClaimName="part"), "a"),
        an_object("ResourceClaimTemplate", "three", {"spec": {"devices": {"requests": [request]}}}),
        a_job("next", claiming(resourceClaimTemplateName="three"), 2),
    )
    assert [(node.name, node.gpus, node.gpus_in_slices) for node in state.nodes] == [("a", 4, 1), ("b", 4, 0)]
    assert {job.name: dict(job.gpus_by_node) or job.gpus for job in state.jobs} == {
        "first": {"a": 2},
        "next": 6,
        "small": 0,
    }


def test_a_forbidden_list_is_named_only_where_it_would_tell_more():
    forbidden = [*names.DRA, *names.KUEUE, names.QUOTAS]
    assert not view(a_node("a"), a_pod("p", FOUR, "a"), a_pod("q", FOUR), forbidden=forbidden).warnings
    for subject, needed in [
        (a_node("idle", {}), "resourceslices"),
        (a_job("j", FOUR, suspend=True, labels=QUEUED), "workloads"),
        (a_job("j", FOUR), "resourcequotas"),
    ]:
        assert needed in view(subject, forbidden=forbidden).warnings[0]


def test_pods_that_were_followed_one_by_one_become_one_job_without_counting_twice(company):
    cluster = Cluster.objects.create(
        name="Lab", kind="kubernetes", site=company.north, default_team=company.vision
    )
    torch = a_pytorch_job("t", FOUR, 1)
    objects = [a_node("a"), torch, *(a_pod(f"t-{index}", FOUR, "a", owner=torch) for index in range(2))]
    state = view(*objects)
    start = state.jobs[0].start
    apart = [
        ObservedJob(f"eyes/pod/t-{index}", "t", "eyes", Phase.RUNNING, 4, {"a": 4}, start=start)
        for index in range(2)
    ]
    cluster_sync(cluster, lambda: ClusterState(state.nodes, apart), timezone.now)
    company.go_to("10:00")
    for _ in range(2):
        cluster_sync(cluster, lambda: state, timezone.now)
    (running,) = Run.objects.filter(state="running")
    assert (Job.objects.count(), running.num_gpus) == (2, 8)
    assert {run.ends_at for run in Run.objects.exclude(state="running")} == {running.starts_at}


@pytest.mark.parametrize(
    ("message", "is_rejected"),
    [
        ("pull access denied, repository does not exist or may require authorization", True),
        ("failed to authorize: failed to fetch anonymous token: unexpected status: 401 Unauthorized", True),
        ("unexpected status from HEAD request: 403 Forbidden", True),
        ("no match for platform in manifest", True),
        ("no basic auth credentials", True),
        ("429 Too Many Requests: toomanyrequests: denied until later", False),
        ("dial tcp 192.0.2.1:443: i/o timeout", False),
        ("503 Service Unavailable", False),
    ],
)
def test_a_refused_pull_is_rejected_also_while_the_kubelet_only_backs_off(message, is_rejected):
    key = "gp-k3x9a0bc-42-7fq2mz"
    labels, message = {"gpuplan.io/key": key, "job-name": key}, f'Failed to pull image "denied:1": {message}'
    job, pod = a_job(key, FOUR, labels=labels), a_pod("p", FOUR, "n", "Pending", labels=labels)
    job["metadata"]["uid"], pod["metadata"]["uid"] = "job", "pod"
    told = [(message, "1"), ("Error: ImagePullBackOff", "2")]
    events = [
        {"involvedObject": {"uid": "pod"}, "reason": "Failed", "message": text, "lastTimestamp": at}
        for text, at in told
    ]
    for statuses, waiting, listed in [
        ("containerStatuses", {"reason": "ErrImagePull", "message": message}, []),
        ("initContainerStatuses", {"reason": "ErrImagePull", "message": message}, []),
        ("containerStatuses", {"reason": "ImagePullBackOff", "message": "Back-off pulling image"}, events),
    ]:
        pod["status"] = {"phase": "Pending", statuses: [{"state": {"waiting": waiting}}]}
        assert workers_from([job], [pod], listed)[0].is_rejected == is_rejected


@pytest.mark.parametrize("between", ["", "no new claims to deallocate, "])
def test_the_reason_for_waiting_leaves_out_the_schedulers_attempt_to_preempt(between):
    cause = "0/3 nodes are available: 3 Insufficient nvidia.com/gpu."
    message = f"{cause} {between}preemption: 0/3 nodes are available: 3 No preemption victims found."
    told = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message}
    pod = a_pod("p", template(8)) | {"status": {"phase": "Pending", "conditions": [told]}}
    assert view(a_node("a"), pod).jobs[0].request.reason == f"Unschedulable: {cause}"
