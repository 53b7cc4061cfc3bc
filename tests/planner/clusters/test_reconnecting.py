"""Removing a connection and connecting again, with outside jobs that wait."""

from django.utils import timezone

from core.slots import instant
from fleet.models import Cluster
from fleet.services.clusters import cluster_remove
from planner.advice.refresh import advise
from planner.models import Job
from tests.company import fresh, local
from tests.fleet.backends.test_kubernetes_state import view
from tests.kubernetes_objects import a_node, a_pod, template
from tests.planner.clusters import test_mixed_nodes, test_sync
from tests.planner.sharing.test_setting_aside import faults_after

slurm, cluster = test_sync.slurm, test_mixed_nodes.cluster


def states():
    return list(Job.objects.order_by("name", "pk").values_list("name", "state"))


def test_slurm_jobs_that_are_listed_again_are_the_same_jobs(company, slurm):
    slurm.show("requeued")
    slurm.sync()
    company.go_to("09:10")
    for key in ("gone", "requeued", "reused", "starts", "waits"):
        slurm.show(key, "PENDING", "", SubmitTime=instant(local("08:00")))
    slurm.sync()
    advise(now=timezone.now())
    assert Job.objects.get(name="waits").planned_start
    cluster_remove(fresh(slurm.cluster), by=None)
    assert {state for _, state in states()} == {"cancelled"}
    assert list(Job.objects.exclude(planned_start=None).values_list("name", flat=True)) == ["requeued"]
    assert Job.objects.get(name="requeued").planned_start < timezone.now()
    company.go_to("09:30")
    again = test_sync.Slurm(company)
    again.jobs = {key: job for key, job in slurm.jobs.items() if key != "gone"}
    again.show("starts", start="09:20")
    again.show("reused", "PENDING", "", SubmitTime=instant(local("09:20")))
    for _ in range(2):
        again.sync()
        assert states() == [
            ("gone", "cancelled"),
            ("requeued", "waiting"),
            ("reused", "cancelled"),
            ("reused", "waiting"),
            ("starts", "running"),
            ("waits", "waiting"),
        ]


def test_pods_that_are_listed_again_are_the_same_jobs(company, cluster):
    objects = [a_node("a"), a_pod("runs", template(8), "a"), a_pod("waits", template(8))]
    faults_after(cluster, view(*objects, a_pod("held", template(1))))
    objects.append(a_pod("held", template(1, schedulingGates=[{"name": "later"}])))
    faults_after(cluster, view(*objects))
    before = states()
    cluster_remove(fresh(cluster), by=None)
    company.go_to("09:30")
    again = Cluster.objects.create(
        name="Lab", kind="kubernetes", site=cluster.site, default_team=company.vision
    )
    faults_after(again, view(*objects))
    assert states() == before == [("held", "held"), ("runs", "running"), ("waits", "waiting")]
