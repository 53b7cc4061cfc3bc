"""Slices that outside jobs hold, and hosts with several types of GPU, whatever the scheduler."""

from decimal import Decimal

import pytest
from django.utils import timezone

from billing.models import InternalRate
from core.slots import instant
from fleet.backends.cluster_state import (
    ClusterState,
    ObservedJob,
    ObservedNode,
    Phase,
    Slices,
    on_typed_nodes,
    typed_name,
)
from fleet.backends.kubernetes.parse import view_from
from fleet.models import Cluster, Node, Outage, SharedNodes
from fleet.services.clusters import cluster_remove
from planner.advice.refresh import advise
from planner.clusters.status import Connection, holders
from planner.models import Job, Run
from planner.plans.snapshots import live_snapshot
from planner.scheduling.idle import NodeUse
from planner.scheduling.kpis import period_of
from tests.company import local
from tests.fleet.backends.test_slurm_reports import job as queued
from tests.fleet.backends.test_slurm_reports import node, running, view
from tests.kubernetes_objects import a_job, a_node, a_pod, template
from tests.planner.clusters.test_history import charges, counts, row, sacct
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


def test_outside_jobs_on_slices_are_charged_and_take_their_slices_once(company, take):
    InternalRate.objects.create(gpu_type=company.h100, rate=Decimal(7))
    company.stop_renting()
    cluster = set_aside(company, "slurm", "cut")
    Node.objects.filter(name="cut").update(is_placeholder=False)
    shards = "gpu:h100:0,shard:(null):4(4/8,0/8)"
    nodes = [
        node("cut", "gpu:1g.10gb:56", GresUsed="gpu:1g.10gb:53"),
        node("s1", "gpu:h100:2,shard:16", GresUsed=shards),
    ]
    asked = {"1": ("cut", "gres/gpu=53,gres/gpu:1g.10gb=53"), "2": ("s1", "gres/shard=4")}
    began = {"StartTime": str(instant(local("09:00"))), "TimeLimit": "8:00:00"}
    jobs = [running(key, *held, UserName=held[0]) | began for key, held in asked.items()]
    for _ in range(2):
        faults_after(cluster, view(jobs, nodes))
    assert holders_of(cluster) == pytest.approx([0.5, 53 / 7])
    small = company.submit("experiment", 1, 2, count=5, gpu_share=0.12, needs_isolation=True)
    whole = company.submit("training", 1, 9)
    plan = company.plan()
    starts = [plan.placements[job.pk].start for job in (*small.members.all(), whole)]
    assert starts.count(instant(local("09:15"))) == 3 + 1
    today = period_of(live_snapshot(timezone.now()), instant(local("09:15")), instant(local("09:30")))
    assert today.own_capacity() == [8 + 2]
    assert Outage.objects.get(node__name="s1").num_gpus == 1
    pool = today.fleet.pools[company.pool.pk]
    assert not NodeUse(pool, [run for run in today.runs if run.id], today.horizon).is_empty.any()
    assert "53 × 1g.10gb" in company.browser(company.admin).get("/runs/").text

    company.go_to("11:00")
    end = {"State": "COMPLETED", "EndTime": str(instant(local("11:00")))}
    faults_after(cluster, view([job | end for job in jobs], nodes))
    past = row(3, NodeList="cut", User="past", AllocTRES="gres/gpu=2,gres/gpu:1g.10gb=2")
    elsewhere = past | {"JobID": "4", "NodeList": "s1"}
    assert counts(take("history", sacct(past, elsewhere))) == [1, 0, 0, 1]
    charged = [each[1:] for month in ("2026-02", "2026-03") for each in charges(company, "owner", month)]
    assert sorted(charged) == [("cut", "106.00"), ("past", "4.00"), ("s1", "7.00")]


def holders_of(cluster):
    return sorted(each.gpus for each in holders(Connection(cluster, None)))


def test_a_pod_on_slices_is_followed_to_its_end(company):
    cluster, mig = set_aside(company, "kubernetes", "cut"), "nvidia.com/mig-1g.10gb"
    job, phases = a_job("small", template(2, mig)), ("Running", "Failed", "Running", "Succeeded")
    for phase, state in zip(phases, ("running", "waiting", "running", "completed"), strict=True):
        pod = a_pod("small-0", template(2, mig), "cut", phase, owner=job)
        faults_after(cluster, view_from([a_node("cut", {mig: "56"})], [job], [pod]))
        run = Run.objects.latest("pk")
        assert Job.objects.get() == run.job
        assert (run.job.state, run.slice, run.num_gpus * run.gpu_share) == (
            state,
            "1g.10gb",
            pytest.approx(2 / 7),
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


def test_a_job_with_whole_gpus_and_slices_is_charged_for_both(company, take):
    InternalRate.objects.create(gpu_type=company.h100, rate=Decimal(7))
    cluster = set_aside(company, "slurm", "cut")
    Node.objects.filter(name="cut").update(is_placeholder=False)
    nodes = [node("cut", "gpu:1g.10gb:56"), node("s1", "gpu:h100:2,shard:16")]
    tres = "gres/gpu=5,gres/gpu:h100=2,gres/gpu:1g.10gb=3"
    both = running("1", "cut,s1", tres, UserName="live", NumNodes="2")
    both["StartTime"] = str(instant(local("09:00")))
    faults_after(cluster, view([both], nodes))
    assert holders_of(cluster) == pytest.approx([3 / 7, 2])
    company.go_to("11:00")
    faults_after(
        cluster, view([both | {"State": "COMPLETED", "EndTime": str(instant(local("11:00")))}], nodes)
    )
    assert set(Job.objects.values_list("state", flat=True)) == {"completed"}

    rows = [row(1, "09:00", "11:00", NodeList="cut,s1", AllocTRES=tres, User="live")]
    rows += [row(2, NodeList="cut,s1", AllocTRES=tres, User="past")]
    rows += [row(3, NodeList="s1", AllocTRES="gres/shard=4", User="shards")]
    rows += [row(4, NodeList="cut", AllocTRES="gres/shard=4")]
    assert counts(take("history", sacct(*rows))) == [2, 0, 1, 1]
    charged = [each[1:] for month in ("2026-02", "2026-03") for each in charges(company, "owner", month)]
    assert sorted(charged) == [("live", "34.00"), ("past", "34.00"), ("shards", "7.00")]


def test_a_job_that_waits_for_slices_has_a_likely_start_and_no_gpus_in_the_plan(company):
    cluster = set_aside(company, "slurm", "cut")
    nodes = [node("cut", "gpu:1g.10gb:56"), node("s1", "gpu:h100:2,shard:16")]

    def began(key, nodes, tres, hours):
        return running(key, nodes, tres, TimeLimit=f"{hours}:00:00") | {
            "StartTime": str(instant(local("09:00")))
        }

    jobs = [began("1", "cut", "gres/gpu=55,gres/gpu:1g.10gb=55", 3), began("2", "s1", "gres/gpu=2", 5)]
    jobs += [queued("mig", "gres/gpu=2", tres_per_node="gres:gpu:1g.10gb:2")]
    jobs += [queued("shards", "gres/shard=4", tres_per_node="gres:shard:4")]
    faults_after(cluster, view(jobs, nodes))
    advise(now=timezone.now())
    waiting = Job.objects.filter(state="waiting").order_by("pk")
    assert [(each.gpus * each.gpu_share, each.planned_start, each.advice.moves) for each in waiting] == [
        (pytest.approx(2 / 7), local("12:00"), []),
        (0.5, local("14:00"), []),
    ]
    assert company.plan().placements.keys().isdisjoint(each.pk for each in waiting)
    assert "likely start" in company.browser(company.admin).get(waiting[0].get_absolute_url()).text


def test_pods_that_join_a_job_in_another_pool_count_from_then(company):
    cluster = Cluster.objects.create(
        name="Lab", kind="kubernetes", site=company.north, default_team=company.vision
    )
    nodes = [ObservedNode(name, 8, name, name) for name in ("h100", "a100")]

    def sync(**held):
        seen = ObservedJob(
            "j", "j", "", Phase.RUNNING, sum(held.values()), held, start=instant(local("09:00"))
        )
        faults_after(cluster, ClusterState(nodes, [seen]))

    sync(a100=2)
    company.go_to("10:00")
    for _ in range(2):
        sync(a100=2, h100=4)
    since_nine = instant(local("09:00")), instant(local("10:30"))
    assert sum(run.gpu_hours(*since_nine) for run in live_snapshot(timezone.now()).runs) == 2 + 6 / 2
