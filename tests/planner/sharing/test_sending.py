"""What is sent for a job that has a slice."""

import yaml
from django.urls import reverse
from django.utils import timezone

from fleet.models import Backend, SharedNodes, StorageRoot
from fleet.services.sharing import shared_nodes_remove, shared_nodes_save
from planner.dispatch.orders import order_for


def test_a_job_asks_for_its_runs_slice_and_for_a_whole_gpu_once_that_is_gone(company):
    def sent(backend):
        return company.api(company.lead).get(f"/api/v1/jobs/{job.pk}/launch/?backend={backend}").json()

    def limits():
        return sent("kubernetes")["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"]

    group = shared_nodes_save(SharedNodes(pool=company.pool, layout={"1g.10gb": 7}), num_nodes=1, by=None)
    job = company.submit("experiment", 1, 4, gpu_share=0.1)
    company.plan()
    company.go_to("10:00")
    assert job.runs.update(shared_nodes_id=group.pk, slice="1g.10gb")
    assert limits() == {"nvidia.com/mig-1g.10gb": 1}
    assert "--gres=gpu:1g.10gb:1\n" in sent("slurm")["script"]
    backend = Backend(kind="kubernetes", root=StorageRoot(location="/shared"))
    order = order_for(job, company.pool, backend, key="k", seconds=60, now=timezone.now())
    assert (order.slice.group_id, order.slice.profile) == (group.pk, "1g.10gb")
    SharedNodes.objects.update(uses_dra=True)
    file = company.browser(company.lead).get(reverse("job-launch", args=[job.pk, "kubernetes"]))
    assert [each["kind"] for each in yaml.safe_load_all(file.text)] == ["Job", "ResourceClaimTemplate"]
    shared_nodes_remove(group, by=None)
    assert limits() == {"nvidia.com/gpu": 1}
