"""What is sent for a job that has a slice."""

import yaml
from django.urls import reverse
from django.utils import timezone

from fleet.models import Backend, SharedNodes, StorageRoot, Tenancy
from fleet.services import backends
from fleet.services.sharing import shared_nodes_remove, shared_nodes_save
from fleet.sharing.names import SliceRequest
from planner.dispatch.reconciler import reconcile
from planner.jobs.services import job_save
from tests.company import fresh
from tests.planner.dispatch.cloud import Cloud


def set_aside(company):
    return shared_nodes_save(SharedNodes(pool=company.pool, layout={"1g.10gb": 7}), num_nodes=1, by=None)


def sent(company, job, backend="kubernetes"):
    return company.api(company.lead).get(f"/api/v1/jobs/{job.pk}/launch/?backend={backend}").json()


def limits(company, job):
    return sent(company, job)["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"]


def test_a_job_asks_for_the_slice_of_its_placement_and_then_of_its_run(company):
    set_aside(company)
    job = company.submit("experiment", 1, 4, gpu_share=0.1)
    company.plan()
    assert limits(company, job) == {"nvidia.com/mig-1g.10gb": 1}
    company.go_to("10:00")
    assert "--gres=gpu:1g.10gb:1\n" in sent(company, job, "slurm")["script"]
    SharedNodes.objects.update(uses_dra=True)
    file = company.browser(company.lead).get(reverse("job-launch", args=[job.pk, "kubernetes"]))
    assert [each["kind"] for each in yaml.safe_load_all(file.text)] == ["Job", "ResourceClaimTemplate"]


def test_a_slice_that_is_outgrown_or_gone_is_not_asked_for(company):
    group = set_aside(company)
    grown, other = (company.submit("experiment", 1, 4, gpu_share=0.1) for _ in range(2))
    company.plan()
    (grown := fresh(grown)).gpu_share = 0.5
    job_save(grown, by=company.lead)
    assert "mig-" not in str(sent(company, grown))
    shared_nodes_remove(group, by=None)
    assert limits(company, other) == {"nvidia.com/gpu": 1}


def test_the_dispatcher_orders_the_planned_slice(company, tmp_path, monkeypatch):
    cloud, group = Cloud(), set_aside(company)
    monkeypatch.setattr(backends, "import_string", lambda _: lambda setup: cloud)
    backend = Backend(name="Lab", kind="slurm", root=StorageRoot.objects.create(location=str(tmp_path)))
    backends.backend_save(backend, by=None, pools=[company.pool])
    Tenancy.objects.create(backend=backend, team=company.language, unix_user="eyes")
    job = company.submit("experiment", 1, 1, gpu_share=0.1, image="x", command="work")
    company.plan()
    company.clock.move_to(fresh(job).planned_start)
    reconcile(timezone.now)
    (machine,) = cloud.machines
    assert (machine.order.slice, machine.order.product.gpus) == (SliceRequest(group.pk, "1g.10gb"), 1)
    for _ in range(20):
        company.clock.shift(20)
        cloud.live_on()
        reconcile(timezone.now)
    run = job.runs.get()
    assert (fresh(job).state, run.slice, run.shared_nodes_id) == ("completed", "1g.10gb", group.pk)
