"""Slices that outside jobs hold, and hosts with several types of GPU, whatever the scheduler."""

import pytest
from django.utils import timezone

from fleet.backends.cluster_state import (
    ClusterState,
    ObservedJob,
    ObservedNode,
    Phase,
    Slices,
    on_typed_nodes,
    typed_name,
)
from fleet.models import Node, Outage, SharedNodes
from fleet.services.clusters import cluster_remove
from planner.models import Run
from tests.planner.sharing.test_setting_aside import faults_after, set_aside


def with_slices(slices):
    return ClusterState([], [], sliced=[ObservedNode("cut", 56, "h100", slices=slices)])


def test_the_plan_gets_only_the_slices_that_outside_jobs_leave(company):
    cluster = set_aside(company, "slurm", "cut")
    company.vision.may_rent = company.language.may_rent = False
    company.vision.save()
    company.language.save()
    assert faults_after(cluster, with_slices({"1g.10gb": Slices(56, outside=53)})) == {}
    company.submit("experiment", 1, 2, count=5, gpu_share=0.12, needs_isolation=True)
    on_slices = [each for each in company.plan().placements.values() if each.slice]
    first = [each for each in on_slices if each.start == min(each.start for each in on_slices)]
    assert len({each.segments[0].placed for each in first}) == len(first) == 3

    cluster_remove(cluster, by=None)
    assert SharedNodes.objects.get().unavailable == {}


@pytest.mark.parametrize(
    ("slices", "unavailable"),
    [
        ({"1g.10gb": Slices(56)}, 0),
        ({"1g.10gb": Slices(49, outside=2)}, 9),
        ({"1g.10gb": Slices(112, outside=3)}, 2),
        ({"3g.40gb": Slices(16)}, 56),
        ({}, 0),
    ],
)
def test_slices_that_a_node_lacks_are_unavailable_too(company, slices, unavailable):
    cluster = set_aside(company, "slurm", "cut")
    faults_after(cluster, with_slices({"1g.10gb": Slices(56, outside=1)}))
    faults_after(cluster, with_slices(slices))
    expected = {str(Node.objects.get(name="cut").pk): {"1g.10gb": unavailable}} if unavailable else {}
    assert SharedNodes.objects.get().unavailable == expected


def test_a_gpu_of_which_an_outside_job_holds_a_slice_is_not_free_whole(company):
    cluster = set_aside(company, "slurm", "cut")
    nodes = [ObservedNode(name, 8, "h100", gpus_in_slices=2) for name in ("cut", "whole")]
    assert faults_after(cluster, ClusterState(nodes, [])) == {
        "whole": "outside jobs hold slices of 2 of its GPUs"
    }
    outage = Outage.objects.get(node__name="whole")
    assert (outage.kind, outage.num_gpus) == ("maintenance", 2)
    assert (
        faults_after(cluster, ClusterState([ObservedNode(each.name, 8, "h100") for each in nodes], [])) == {}
    )


def test_a_host_with_two_types_serves_both_pools(company):
    cluster = set_aside(company, "slurm", "cut")
    nodes = [ObservedNode(typed_name("both", name), 2, name, name) for name in ("a100", "h100")]
    start = int(timezone.now().timestamp())
    jobs = [
        ObservedJob(name, name, "", Phase.RUNNING, 2, {"both": 2}, start=start, selector=selector)
        for name, selector in {"any": "", "typed": "a100"}.items()
    ]
    faults_after(cluster, ClusterState(nodes, on_typed_nodes(jobs, nodes)))
    assert set(Run.objects.values_list("job__name", "pool__gpu_type__name", "num_gpus")) == {
        ("typed", "A100", 2),
        ("any", "H100", 2),
    }


def test_a_pools_selector_is_the_one_that_reaches_most_of_its_gpus(company):
    cluster = set_aside(company, "slurm", "cut")
    selectors = {"a": "rare", "b": "usual", "c": "usual"}
    faults_after(
        cluster, ClusterState([ObservedNode(name, 8, "h100", selectors[name]) for name in "abc"], [])
    )
    assert cluster.pools.get().selector == "usual"
