"""Scripts and arrays as they are, and members' own Unix users, on a real Slurm."""

import os
import pwd
import secrets
from pathlib import Path

import pytest
from django.utils import timezone

from benchmarks.live import wait_for
from planner.dispatch.reconciler import reconcile
from planner.models import Alarm, Job
from tests import schedulers
from tests.company import fresh
from tests.planner.dispatch import test_real_backends
from tests.planner.dispatch.launching import give
from tests.planner.dispatch.test_real_backends import one_second_of_workers

slurm_server, company = schedulers.slurm_server, test_real_backends.company


@pytest.fixture
def folder(company, slurm_server):
    """A working directory of the team's user, on a pool that Slurm serves."""
    company.pool.selector = "h100"
    company.pool.save()
    give(company, company.pool, slurm_server.root, "slurm", slurm_server.users["language"].pw_name)
    schedulers.make_folder(path := slurm_server.root / "my project", slurm_server.users["language"], 0o777)
    return path


@pytest.fixture
def alice(company, slurm_server):
    """The lead's own Unix user."""
    name = f"gpuplan-alice-{secrets.token_hex(3)}"
    home = slurm_server.folder / "home" / name
    slurm_server.run("useradd", "--user-group", "--no-log-init", "--create-home", "--home-dir", home, name)
    schedulers.add_to_accounts(slurm_server, name, *schedulers.ACCOUNTS["language"])
    company.lead.unix_user = name
    company.lead.save()
    (slurm_server.root / ".users").mkdir(mode=0o755)
    yield pwd.getpwnam(name)
    slurm_server.run("userdel", "--force", name)


def submit(company, folder, script=None, **request):
    api = company.api(company.lead)
    read = api.post("/api/v1/jobs/read-script/", {"script": script, "directory": str(folder), **request})
    answer = api.post("/api/v1/jobs/", read.json()["job"])
    assert answer.status_code == 201, answer.json()
    return Job.objects.get(pk=answer.json()["id"])


def run_until(is_so):
    wait_for(lambda: one_second_of_workers() or is_so(), "the workers", 120, every=0.5)


def run(*jobs):
    run_until(lambda: all(fresh(job).closed_at for job in jobs))
    return [fresh(job).state for job in jobs]


def log_of(job):
    return Path(f"{job.launches.first().order.state}.log").read_text()


def test_a_script_runs_once_and_its_srun_reaches_all_nodes(company, folder):
    script = """#!/bin/bash
#SBATCH --job-name=two-nodes --partition=elsewhere --uid=root
#SBATCH --nodes=2 --ntasks-per-node=2 --gpus-per-node=h100:2
#SBATCH --cpus-per-task=2 --mem=3G --time=10 --exclusive
#SBATCH --output=logs/%x-%j.out --error=logs/%x.err
#SBATCH --export=ALL,SEED=7
export MINE=exported
echo "once $SLURM_JOB_NAME $SLURM_NNODES $SLURM_GPUS_PER_NODE $GPUPLAN_GPUS $GPUPLAN_MACHINES $1"
echo "$SLURM_SUBMIT_DIR $SLURM_MEM_PER_NODE $SLURM_CPUS_ON_NODE $(squeue -ho %l -j $SLURM_JOB_ID)"
srun bash -c 'echo "task $SLURM_PROCID $SLURM_NODEID $SLURM_GPUS_ON_NODE $SEED $MINE $PWD"' | sort
echo $SLURM_JOB_ID >id
echo trouble >&2
sleep 600 &
"""
    job = submit(company, folder, script, arguments=["$(id) ; x"])
    assert run(job) == ["completed"], log_of(job)
    output = folder / "logs" / f"two-nodes-{(folder / 'id').read_text().strip()}.out"
    assert output.read_text().splitlines() == [
        "once two-nodes 2 2 4 2 $(id) ; x",
        f"{folder} 3072 4 10:00",
        *(f"task {task} {task // 2} 2 7 exported {folder}" for task in range(4)),
    ]
    assert (folder / "logs/two-nodes.err").read_text().endswith("trouble\n")
    assert "task 3 1" in log_of(job) and "trouble" in log_of(job)


def test_other_spellings_interpreters_and_a_plain_command_run_too(company, folder):
    per_task = "#!/bin/sh\n#SBATCH -N2 -n4 --gpus-per-task=1\nsrun printenv SLURM_GPUS_ON_NODE >per-task"
    in_all = "#!/bin/sh\n#SBATCH -N2 --gpus=16 --exclusive\nsrun printenv SLURM_CPUS_ON_NODE >in-all"
    python = "#!/usr/bin/env python3\n#SBATCH -G1\nopen('python', 'w').write('yes')"
    jobs = [submit(company, folder, script, options=["-t5"]) for script in (per_task, in_all, python)]
    jobs.append(submit(company, folder, job={"gpus": 1, "hours": 1, "command": ["touch", "plain"]}))
    assert run(*jobs) == ["completed"] * 4, [log_of(job) for job in jobs]
    assert len((folder / "per-task").read_text().split()) == 4
    assert (folder / "in-all").read_text().split() == ["16", "16"]
    assert (folder / "python").read_text() == "yes" and (folder / "plain").exists()


def test_each_job_of_an_array_has_its_index(company, folder):
    script = """#!/bin/bash
#SBATCH -G1 -t5 --array=2-6:2 -o out-%A-%2a
echo $SLURM_ARRAY_{JOB_ID,TASK_ID,TASK_COUNT,TASK_MIN,TASK_MAX,TASK_STEP}
[ $SLURM_ARRAY_TASK_ID != 4 ] || exit 3
"""
    members = list((job := submit(company, folder, script)).members.order_by("pk"))
    assert run(*members) == ["completed", "failed", "completed"]
    assert "exited with 3" in members[1].launches.get().detail
    for index in (2, 4, 6):
        assert (folder / f"out-{job.pk}-0{index}").read_text() == f"{job.pk} {index} 3 2 6 2\n"


def test_an_array_keeps_to_its_limit(company, folder):
    script = "#!/bin/sh\n#SBATCH -G1 -t5 --array=1-3%1\nmkdir alone && sleep 2 && rmdir alone"
    members = list(submit(company, folder, script).members.all())

    def is_over():
        company.work()
        return all(fresh(job).closed_at for job in members)

    run_until(is_over)
    assert [fresh(job).state for job in members] == ["completed"] * 3


def test_a_script_with_a_choice_of_sizes_gets_the_nodes_for_the_chosen_one(company, folder):
    script = """#!/bin/sh
#SBATCH -N1 --gres=gpu:h100:8 --ntasks-per-node=1 -t 8:00:00 --deadline=now+6hours
srun printenv GPUPLAN_GPUS >told
"""
    job = submit(company, folder, script, job={"gpu_choices": [8, 16]})
    company.work()
    company.clock.move_to(max(timezone.now(), fresh(job).planned_start))
    assert run(job) == ["completed"], log_of(job)
    assert (folder / "told").read_text().split() == ["16", "16"]


def test_a_folder_that_is_not_there_is_named_in_the_log_and_an_unknown_option_fails_the_job(company, folder):
    lost = submit(company, "/no/such/folder", "#!/bin/sh\n#SBATCH -G1 -t5 -o /no/such/file\npwd")
    unknown = submit(company, folder, "#!/bin/sh\n#SBATCH -G1 -t5 --no-such-option=1\ntrue")
    assert run(lost, unknown) == ["completed", "failed"]
    assert "/no/such/folder cannot be entered" in log_of(lost) and "file cannot be written" in log_of(lost)
    assert "no-such-option" in unknown.launches.get().detail


def test_slurm_ends_a_script_at_its_time_limit(company, slurm_server, folder):
    job = submit(company, folder, "#!/bin/sh\n#SBATCH -G1 -t5\nsleep 600")
    run_until(lambda: job.launches.filter(has_begun=True).exists())
    number = slurm_server.run("squeue", "-ho", "%A")
    slurm_server.run("scontrol", "update", f"job={number}", "EndTime=now+2")
    assert run(job) == ["failed"]
    assert job.launches.get().ending == "time_limit"


def test_the_script_to_submit_by_hand_is_taken_by_sbatch(company, slurm_server, folder):
    script = (
        "#!/bin/sh\n#SBATCH -N2 --gres=gpu:1 -p other -a 5 -o out\necho $SLURM_NNODES $SLURM_ARRAY_TASK_ID"
    )
    company.pool.refresh_from_db()
    company.pool.backend = None
    company.pool.save()
    job = submit(company, folder, script, options=["-t5"])
    company.plan()
    text = company.api(company.lead).get(f"/api/v1/jobs/{job.pk}/launch/?backend=slurm").json()["script"]
    slurm_server.run("sbatch", "--begin=now", typed=text)
    assert wait_for(lambda: (folder / "out").exists() and (folder / "out").read_text(), "it", 60) == "2 5\n"


def test_a_job_runs_as_its_owner_and_reads_no_teams_folder(company, slurm_server, folder, alice):
    schedulers.make_folder(slurm_server.root / ".users" / alice.pw_name, alice, 0o2770, group=os.getegid())
    script = f"#!/bin/sh\n#SBATCH -G1 -t5\nid -un >who\n! ls {slurm_server.root}/vision"
    job = submit(company, folder, script)
    assert run(job) == ["completed"], log_of(job)
    assert (folder / "who").read_text().strip() == alice.pw_name
    assert (folder / "who").stat().st_mode & 0o777 == 0o640
    assert "Permission denied" in log_of(job)


@pytest.mark.parametrize(
    ("group", "reason"),
    [("", "install -d -m 2770"), ("gpuplan", "group of the folder"), ("vision", "primary group")],
)
def test_nothing_runs_as_an_owner_who_is_not_kept_apart(company, slurm_server, folder, alice, group, reason):
    backend = fresh(company.pool).backend
    backend.tenancies.create(team=company.vision, unix_user=slurm_server.users["vision"].pw_name)
    groups = {"": "", "gpuplan": str(os.getegid()), "vision": slurm_server.users["vision"].pw_name}
    slurm_server.run("usermod", "--groups", groups[group], alice.pw_name)
    job = submit(company, folder, "#!/bin/sh\n#SBATCH -G1 -t5\ntrue")
    run_until(lambda: job.launches.filter(closed_at__isnull=False).exists())
    reconcile(timezone.now)
    assert reason in Alarm.objects.get().text
    assert (fresh(job).state, slurm_server.run("squeue", "-h")) == ("waiting", "")
