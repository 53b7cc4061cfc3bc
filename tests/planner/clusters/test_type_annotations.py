"""A node with four GPUs of one type and one of another, while its annotation is written and corrected."""

import json

import pytest
from django.utils import timezone

from fleet.backends.kubernetes.parse import view_from
from fleet.models import GpuType, Node, Pool
from planner.clusters.sync import cluster_poll
from planner.models import Job, Run
from tests.fleet.backends.test_kubernetes_state import view
from tests.kubernetes_objects import GPU, H100, PRODUCT, a_node, a_pod, template
from tests.planner.clusters import test_mixed_nodes
from tests.planner.clusters.test_mixed_nodes import A100, TYPES, UNKNOWN

cluster = test_mixed_nodes.cluster
RIGHT = f"{H100}=4,{A100}=1"


def node(text="", count=4, gpus=5, **labels):
    labels = {PRODUCT: H100, f"{GPU}.count": str(count), **labels}
    return a_node("m", {GPU: str(gpus)}, labels, annotations={TYPES: text})


@pytest.fixture
def poll(company, cluster, monkeypatch):
    """Syncs a node and a pod that holds five GPUs, a minute after the last time. Returns the warnings."""
    minutes = iter(range(10, 60))

    def poll(listed):
        pods = [a_pod("all", template(5), "m")]
        monkeypatch.setattr(
            "planner.clusters.sync.fetch_view", lambda *given: view_from([listed], [], pods, None, given[-1])
        )
        company.go_to(f"09:{next(minutes)}")
        cluster_poll(cluster, timezone.now)
        cluster.refresh_from_db()
        return " ".join(cluster.warnings)

    return poll


def on_record():
    return [
        list(model.objects.order_by("pk").values_list("pk", *fields))
        for model, *fields in [
            (Run, "state", "pool", "num_gpus", "nodes"),
            (Job, "state", "gpus"),
            (Node, "name", "num_gpus", "rack__retired_at"),
            (Pool, "retired_at"),
            (GpuType,),
        ]
    ]


def running():
    """Each running job's GPUs, which must be those of its run."""
    runs = Run.objects.filter(state="running")
    held = sorted(runs.values_list("pool__gpu_type__name", "num_gpus"))
    assert sorted(runs.values_list("job__gpu_type__name", "job__gpus")) == held
    return held


@pytest.mark.parametrize("first", [RIGHT, "", f"{H100}=5"])
def test_a_faulty_annotation_warns_and_changes_nothing(poll, first):
    poll(node(first))
    before = on_record()
    for text, count, cause in [
        (f"{H100}=4,{A100}=3", 4, "names 7 GPUs, and it has 5"),
        (f"{H100}=3,{A100}=1", 4, "names 4 GPUs, and it has 5"),
        (f"{H100}=1", 1, "names 1 GPU, and it has 5"),
        (f"{H100}=4;{A100}=1", 1, "cannot be read"),
        (f"{H100}=4,Telsa-T4=1", 4, "names Telsa-T4, which gpuplan does not know"),
    ]:
        assert cause in poll(node(text, count))
        assert on_record() == before
    assert "annotation" not in poll(node(RIGHT))
    assert running() == [("A100", 1), ("H100", 4)]


def test_a_misspelt_type_of_a_new_node_is_charged_as_unknown(poll):
    assert "Telsa-T4" in poll(node(f"{H100}=4,Telsa-T4=1"))
    assert running() == [("H100", 4), (UNKNOWN, 1)]


def test_a_pod_is_not_interrupted_when_its_gpus_get_other_types(poll):
    for text, held in [
        ("", [(UNKNOWN, 5)]),
        (f"{H100}=3,{A100}=2", [("A100", 2), ("H100", 3)]),
        (RIGHT, [("A100", 1), ("H100", 4)]),
        ("", [(UNKNOWN, 5)]),
        (RIGHT, [("A100", 1), ("H100", 4)]),
        (RIGHT, [("A100", 1), ("H100", 4)]),
    ]:
        poll(node(text))
        assert running() == held
    assert not Run.objects.filter(state__in=["retryable", "failed"]).exists()
    assert Pool.objects.get(gpu_type__name=UNKNOWN).retired_at
    # No minute is charged twice, or left out.
    start, now = min(Run.objects.values_list("starts_at", flat=True)), timezone.now()
    used = (
        (min(run.ends_at, now) - run.starts_at).total_seconds() * run.num_gpus for run in Run.objects.all()
    )
    assert sum(used) == 5 * (now - start).total_seconds()


def test_a_type_without_a_speed_is_named_and_counts_once_it_has_one(poll):
    with_t4 = node(f"{H100}=4,Tesla-T4=1")
    poll(node())
    assert "Lab T4 is not followed until its GPU type has a speed, so no job is charged" in poll(with_t4)
    assert running() == [("H100", 4)]
    GpuType.objects.filter(name="T4").update(speed=0.2)
    poll(with_t4)
    assert running() == [("H100", 4), ("T4", 1)]


def test_the_pool_of_a_wrong_type_without_a_speed_goes_with_its_node(poll):
    for text in (f"{H100}=4,Tesla-T4=1", RIGHT, RIGHT):
        poll(node(text))
    assert not Pool.objects.filter(gpu_type__name="T4").exists()


@pytest.mark.parametrize(
    ("listed", "whole", "cause"),
    [
        (node(), {f"m/{UNKNOWN}": 5}, "5 of its 5 count as"),
        (node(RIGHT, count=1), {f"m/{H100}": 4, f"m/{A100}": 1}, ""),
        (node(gpus=8), {}, "offers 8 GPUs and its labels count 4, so it is taken as time-sliced"),
        (node(f"{H100}=4,{A100}=4", gpus=8), {f"m/{H100}": 4, f"m/{A100}": 4}, ""),
        (node(f"{H100}=4", gpus=8), {}, ""),
        (node(gpus=8, **{f"{GPU}.replicas": "2"}), {}, ""),
        (node(gpus=8, **{PRODUCT: f"{H100}-SHARED"}), {}, ""),
        (node(gpus=32), {}, ""),
    ],
)
def test_without_sharing_labels_only_a_multiple_may_be_time_sliced(take, listed, whole, cause):
    state = view(listed)
    assert {each.name: each.gpus for each in state.nodes} == whole
    assert [cause in each and TYPES in each for each in state.warnings] == [True] * bool(cause)
    records = take("fleet", json.dumps(listed), site="Lab")["records"]
    assert {each["node"]: each["gpus"] for each in records} == (whole or {"m": 4})


def test_a_time_sliced_node_with_unhealthy_replicas_is_not_mixed():
    assert not view(test_mixed_nodes.with_healthy(node(gpus=8), **{GPU: "7"})).nodes


def test_a_mixed_node_stays_when_its_labels_count_the_single_gpu(poll):
    poll(node())
    before = on_record()
    assert "5 of its 5 count as" in poll(node(count=1, **{PRODUCT: A100}))
    assert on_record() == before
