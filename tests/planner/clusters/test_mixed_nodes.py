"""Kubernetes nodes with several types of NVIDIA GPU, and nodes that come and go."""

import json
from collections import Counter

import pytest
from django.core.exceptions import ValidationError
from django.utils import timezone

from fleet.backends.errors import BackendError
from fleet.models import Cluster, Pool, Site
from planner.clusters.status import Connection, status_of
from planner.dispatch.orders import order_for
from planner.models import Job, Run
from tests.company import fresh
from tests.fleet.backends.test_kubernetes_controllers import having
from tests.fleet.backends.test_kubernetes_state import AMD, MI300X, view
from tests.kubernetes_objects import (
    GPU,
    H100,
    PRODUCT,
    a_job,
    a_job_set,
    a_node,
    a_pod,
    a_resource_slice,
    template,
)
from tests.planner.dispatch import launching
from tests.planner.sharing.test_setting_aside import faults_after

A100, UNKNOWN, TYPES = "NVIDIA-A100-SXM4-80GB", "Unknown GPU", "gpuplan.io/gpu-types"
HAMI = "hami.io/node-nvidia-register"
CARDS = ["NVIDIA H100 80GB HBM3"] * 2 + ["NVIDIA A100-SXM4-80GB"]
BOTH = {f"m/{H100}": 2, f"m/{A100}": 1}


def mixed(annotations=None, product=H100, count=2, gpus=3, replicas=1):
    labels = {PRODUCT: product, f"{GPU}.count": str(count), f"{GPU}.replicas": str(replicas)}
    return a_node("m", {GPU: str(gpus)}, labels, annotations=annotations)


def with_healthy(node, **resources):
    return node | {"status": node["status"] | {"allocatable": resources}}


@pytest.fixture
def cluster(company):
    site = Site.objects.create(name="Lab", slug="lab", copy_minutes=0)
    return Cluster.objects.create(name="Lab", kind="kubernetes", site=site, default_team=company.vision)


def pools_after(cluster, *objects):
    """Each pool's GPUs and busy GPUs, if nothing is an outage."""
    assert faults_after(cluster, view(*objects)) == {}
    rows = status_of(Connection(cluster, None), timezone.now())["pools"]
    return {row["pool"].gpu_type.name: (row["pool"].gpus, row["busy"]) for row in rows if row["pool"].gpus}


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        (mixed(), {f"m/{UNKNOWN}": 3}),
        (mixed(product=A100, count=1), {f"m/{UNKNOWN}": 3}),
        (mixed({TYPES: f"{A100}=1, {H100}=2"}), BOTH),
        (mixed({TYPES: f"{H100}=2"}), {f"m/{H100}": 2, f"m/{UNKNOWN}": 1}),
        (mixed({TYPES: f"{H100}=3"}), {"m": 3}),
        (mixed({HAMI: json.dumps([{"type": name} for name in CARDS])}), BOTH),
        (mixed({HAMI: "".join(f"GPU-0a,1,81920,100,NVIDIA-{name},0,true:" for name in CARDS)}), BOTH),
        (mixed(gpus=2), {"m": 2}),
    ],
)
def test_the_importer_and_the_observer_count_every_gpu_alike(take, node, expected):
    records = take("fleet", json.dumps(node), site="Lab")["records"]
    assert {each["node"]: each["gpus"] for each in records} == expected
    assert {each.name: each.gpus for each in view(node).nodes} == expected


def test_replicas_are_not_taken_for_gpus_of_another_type(take):
    shared = mixed({TYPES: f"{H100}=2,{A100}=1"}, gpus=12, replicas=4)
    records = take("fleet", json.dumps(shared), site="Lab")["records"]
    assert {each["node"]: each["gpus"] for each in records} == BOTH
    assert [each.gpus for each in view(shared).sliced] == [8, 4]
    assert not view(mixed(count=8, gpus=32)).nodes


def test_dra_beside_the_plugin_tells_the_types():
    devices = a_resource_slice("m", [{"type": "gpu", "productName": name} for name in CARDS])
    assert {each.gpu_type: each.gpus for each in view(mixed(), devices).nodes} == Counter(CARDS)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "3 of its 3 count as"), ("H100:2", "cannot be read"), ("H100=2,A100=10", "names 12 GPUs")],
)
def test_a_missing_or_faulty_annotation_is_named_and_adds_no_gpu(text, cause):
    state = view(mixed({TYPES: text}))
    assert (sum(each.gpus for each in state.nodes), cause in state.warnings[0]) == (3, True)


def test_capacity_and_busy_gpus_stay_right_while_the_types_are_named_and_corrected(company, cluster):
    others = [a_node("plain"), a_pod("two", template(2), "m"), a_pod("one", template(1), "m")]
    assert pools_after(cluster, mixed(gpus=2), *others[:2]) == {"H100": (10, 2)}
    unknown = {"H100": (8, 0), UNKNOWN: (3, 3)}
    for time, node, pools in [
        ("09:10", mixed(), unknown),
        ("09:20", mixed(product=A100, count=1), unknown),
        ("09:30", mixed({TYPES: f"{H100}=1,{A100}=2"}), {"H100": (9, 1), "A100": (2, 2)}),
        ("09:40", mixed({TYPES: f"{H100}=2,{A100}=1"}), {"H100": (10, 2), "A100": (1, 1)}),
    ]:
        company.go_to(time)
        assert pools_after(cluster, node, *others) == pools
        company.plan()
    assert (cluster.warnings[:-1], cluster.pools.filter(gpu_type__name=UNKNOWN).exists()) == ([], False)
    assert {job.state for job in Job.objects.all()} == {"running"}
    assert not Run.objects.filter(state="failed").exists()


def test_no_job_is_planned_on_gpus_of_unknown_type(company, cluster):
    pools_after(cluster, mixed())
    company.stop_renting()
    company.pool.delete()
    with pytest.raises(ValidationError, match="No pool can run"):
        company.submit(gpus=1)


def test_unhealthy_gpus_are_an_outage_and_rename_no_node(cluster):
    node, pod = mixed({TYPES: f"{H100}=2,{A100}=1"}), a_pod("all", template(3), "m")
    makers = a_node("b", {GPU: "2", AMD: "4"}, {PRODUCT: H100} | MI300X)
    before = pools_after(cluster, node, makers, pod)
    failing = view(with_healthy(node, **{GPU: "2"}), with_healthy(makers, **{GPU: "2", AMD: "0"}), pod)
    assert faults_after(cluster, failing).keys() == {f"m/{A100}", "b/AMD_Instinct_MI300X_OAM"}
    assert failing.jobs[0].gpus_by_node == BOTH
    assert pools_after(cluster, node, makers, pod) == before


def test_an_import_refuses_a_host_that_counts_already_under_other_types(take):
    take("fleet", json.dumps(mixed()), site="Lab")
    report = take("fleet", json.dumps(mixed({TYPES: f"{H100}=2,{A100}=1"})), site="Lab")
    assert f"count already as m/{UNKNOWN}" in str(report["errors"])
    assert [pool.gpus for pool in Pool.objects.filter(site__name="Lab")] == [3]


def test_a_launch_keeps_off_a_node_whose_label_may_name_its_type(company, cluster, tmp_path):
    state = view(a_node("plain"), mixed())
    faults_after(cluster, state)
    pool = cluster.pools.get(gpu_type__name="H100")
    backend = launching.give(company, pool, tmp_path, "kubernetes", volume="shared")
    assert faults_after(cluster, state) == {f"m/{UNKNOWN}": "a launch could get its GPUs of another type"}
    job = launching.submit(company, team=company.language)
    order = order_for(
        fresh(job), fresh(pool), backend, key="gp-k3x9a0bc-1-7fq2mz", seconds=60, now=timezone.now()
    )
    assert (order.selector, order.avoided_hosts) == (f"{PRODUCT}={H100}", ["m"])


def test_a_cluster_that_is_scaled_to_no_gpus_has_none_and_runs_nothing(cluster):
    with pytest.raises(BackendError, match="not trusted"):
        faults_after(cluster, view(a_node("cpu", {}, {})))
    pools_after(cluster, a_node("a"), a_pod("p", template(8), "a"))
    assert faults_after(cluster, view(a_node("cpu", {}, {}))) == {"a": "not listed with GPUs"}
    assert not Run.objects.filter(state="running").exists()


def test_a_node_that_an_autoscaler_removes_leaves_the_fleet_and_one_that_vanishes_is_an_outage(cluster):
    leaving = a_node("a", taints=[{"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"}])
    assert faults_after(cluster, view(leaving, a_node("b"))) == {"a": "being removed"}
    assert faults_after(cluster, view()).keys() == {"a", "b"}
    assert faults_after(cluster, view(a_node("c"))) == {"b": "not listed with GPUs"}
    assert cluster.pools.get().gpus == 16
    assert pools_after(cluster, *map(a_node, "abc")) == {"H100": (24, 0)}


def test_a_job_whose_last_stage_needs_no_gpus_is_held_and_then_completes(company, cluster):
    stages = a_job_set("s", template(4), 1, 1)
    child, done = a_job("s-w-0", template(4), owner=stages), {"status": having("Complete")}
    for time, objects, state in [
        ("09:10", [stages, child, a_pod("p", template(4), "a", owner=child)], "running"),
        ("09:20", [stages, child | done], "held"),
        ("09:30", [stages | done, child | done], "completed"),
    ]:
        company.go_to(time)
        pools_after(cluster, a_node("a"), *objects)
        assert Job.objects.get().state == state
