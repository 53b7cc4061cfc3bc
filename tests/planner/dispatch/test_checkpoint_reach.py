"""A launched job goes on only where its checkpoints can be reached."""

import pytest
from django.utils import timezone

from fleet.models import Backend, StorageRoot, Tenancy
from fleet.services.backends import backend_save
from planner.models import Job, Run
from planner.plans.snapshots import load_snapshot
from planner.scheduling.eligibility import launch_blocker
from tests.planner.dispatch.launching import submit


@pytest.mark.parametrize(("location", "is_bound"), [("", True), ("/data/ours", True), ("s3://all/of", False)])
def test_checkpoints_in_a_folder_keep_a_job_to_that_storage_root(company, cloud, location, is_bound):
    company.start(job := submit(company, checkpointable=True))
    Job.objects.filter(pk=job.pk).update(checkpoint_location=location)
    Run.objects.filter(job=job).update(work_kept=1)
    other = Backend(name="Lab", kind="slurm", root=StorageRoot.objects.create(location="/elsewhere"))
    backend_save(other, by=None, pools=[pool := company.add_pool(company.north, "H100", 64)])
    Tenancy.objects.create(backend=other, team=company.language, unix_user="language")
    snapshot = load_snapshot(timezone.now())
    here, there = (
        launch_blocker(snapshot.jobs[job.pk], snapshot.fleet.pools[pk])
        for pk in (job.runs.get().pool_id, pool.pk)
    )
    assert (here, "out of reach" in there) == ("", is_bound)
