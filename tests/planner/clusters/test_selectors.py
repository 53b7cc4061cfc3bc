"""A launch must reach every GPU that the plan counts."""

from dataclasses import replace

from django.utils import timezone

from fleet.backends.cluster_state import ObservedNode
from fleet.models import Cluster, Outage
from fleet.services.clusters import follow_nodes
from planner.dispatch.selectors import launch_request_for
from tests.company import fresh
from tests.kubernetes_objects import PRODUCT
from tests.planner.dispatch.launching import give

PRODUCTS = ("NVIDIA-H100-80GB-HBM3", "NVIDIA-H100-SXM5-80GB")


def observe(company, kind, usual, rare):
    cluster = Cluster.objects.create(name="Lab", kind=kind, site=company.north, default_team=company.vision)
    nodes = [ObservedNode(f"n{index}", 8, "H100", usual) for index in range(15)]
    nodes.append(replace(nodes[0], name="odd", selector=rare))
    follow_nodes(cluster, nodes, timezone.now())
    return cluster, nodes


def test_a_manifest_allows_every_product_label_of_its_pool(company):
    observe(company, "kubernetes", *(f"{PRODUCT}={each}" for each in PRODUCTS))
    company.stop_renting()
    job = company.submit(gpus=8, image="x", command=["work"])
    company.plan()
    pod = launch_request_for(fresh(job), "kubernetes", timezone.now()).request["spec"]["template"]["spec"]
    terms = pod["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    assert [term["matchExpressions"][-1]["values"] for term in terms["nodeSelectorTerms"]] == [
        [each] for each in PRODUCTS
    ]
    assert not (pod.get("nodeSelector") or Outage.objects.exists())


def test_a_node_with_another_gres_type_is_an_outage_once_gpuplan_launches(company, tmp_path):
    cluster, nodes = observe(company, "slurm", "h100", "h100_80gb")
    assert not Outage.objects.exists()
    give(company, fresh(company.pool), tmp_path, "slurm", user="language")
    follow_nodes(cluster, nodes, timezone.now())
    assert [(each.node.name, each.num_gpus) for each in Outage.objects.all()] == [("odd", 8)]
