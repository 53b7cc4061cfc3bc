"""On a real Slurm with real Unix users, a team's job reaches only what is its team's."""

import os
import secrets
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from django.utils import timezone

from fleet.backends.errors import NeedsAdmin, Rejected
from fleet.backends.interface import BackendConfig, Order, Product, WorkerState
from fleet.backends.slurm import commands
from fleet.backends.slurm.backend import SlurmBackend
from fleet.models import Tenancy
from gpuplan import home
from planner.jobs.services import job_cancel
from planner.models import Alarm, Launch
from tests import schedulers
from tests.company import fresh
from tests.planner.dispatch import test_real_backends
from tests.planner.dispatch.launching import give, submit
from tests.planner.dispatch.test_real_backends import start, until

slurm_server, company = schedulers.slurm_server, test_real_backends.company
MARK = "abcd1234"


@pytest.fixture
def names(slurm_server):
    return {team: user.pw_name for team, user in slurm_server.users.items()}


@pytest.fixture
def backend(company, slurm_server, names):
    backend = give(company, company.pool, slurm_server.root, "slurm", names["language"])
    Tenancy.objects.create(backend=backend, team=company.vision, unix_user=names["vision"])
    return backend


def test_a_job_reads_its_own_secret_and_neither_another_teams_nor_the_data_folder(
    company, slurm_server, backend, names, settings
):
    # All of these begin open to everyone, so it is gpuplan that closes them.
    (data := slurm_server.root / "data").mkdir(mode=0o755)
    (data / home.DATABASE_FILE).write_text("rows")
    home.create(data)
    home.secret_key(data)
    settings.DATA_FOLDER = data
    own, foreign = (schedulers.store_secret(slurm_server, team, "hub", f"of-{team}") for team in names)

    command = 'echo weights >"$GPUPLAN_OUTPUT/model"'
    theirs = submit(company, team=company.vision, image="", command=command)
    theirs = until(start(company, theirs), closed_at__isnull=False)
    assert theirs.ending == "completed"
    files = {
        "own secret": own,
        "foreign secret": foreign,
        "foreign output": Path(theirs.order.output, "model"),
        "foreign log": Path(f"{theirs.order.state}.log"),
        "foreign receipt": Path(theirs.order.state, "receipt-0.json"),
        "secret key": data / "secret-key",
        "database": data / home.DATABASE_FILE,
    }
    assert all(path.read_text() for path in files.values())
    lines = [f'cat {path} >"{name}" 2>&1' for name, path in files.items()]
    command = "; ".join(['cd "$GPUPLAN_OUTPUT"', *lines, 'echo "$(id -un) $HUB" >who'])
    job = submit(company, image="", command=command, environment={"HUB": "secret:hub"})
    ours = until(start(company, job), closed_at__isnull=False)

    read = {name: Path(ours.order.output, name).read_text() for name in files}
    assert Path(ours.order.output, "who").read_text().split() == [names["language"], "of-language"]
    assert read.pop("own secret") == "of-language"
    assert [name for name, text in read.items() if "Permission denied" not in text] == []

    # Without root's rights, gpuplan's group is enough to follow and stop a run.
    script = (
        f"cat {ours.order.state}/receipt-0.json {ours.order.output}/_gpuplan-*; : >{ours.order.state}/stop"
    )
    subprocess.run(["sh", "-ec", script], user="nobody", group=os.getegid(), extra_groups=[], check=True)


def test_a_folder_that_is_open_holds_back_only_its_team_and_says_why(company, slurm_server, backend):
    (slurm_server.root / "vision").chmod(0o2775)
    held, other = (
        submit(company, team=company.vision, image=""),
        submit(company, image="", command="sleep 600"),
    )
    launch = until(start(company, held), closed_at__isnull=False)
    assert "install -d -m 2770" in launch.detail and "install -d -m 2770" in Alarm.objects.get().text
    assert "closed to others" in company.browser(company.admin).get(held.get_absolute_url()).text
    until(other.launches.get(), state="running")
    assert slurm_server.run("squeue", "-ho", "%j") == other.launches.get().key
    findings = company.api(company.admin).post(f"/api/v1/backends/{backend.pk}/test/").json()["findings"]
    assert [each["text"][:30] for each in findings if not each["is_fine"]] == [
        "Nothing is launched for vision"
    ]


@pytest.mark.parametrize("is_shared_user", [False, True])
def test_a_launch_from_before_teams_had_users_is_followed_and_cancelled(
    company, slurm_server, backend, names, monkeypatch, is_shared_user
):
    if is_shared_user:
        monkeypatch.setenv(commands.VIA, f"sudo -n -u {names['language']}")

    def submit_as_gpuplan(client, order):
        commands.run("sbatch", stdin=client.request(order)["script"])
        return []

    with monkeypatch.context() as earlier:
        earlier.setattr(SlurmBackend, "launch", submit_as_gpuplan)
        launch = start(company, job := submit(company, image="", command="sleep 600"))
    stored = {
        name: value
        for name, value in launch.frozen_order.items()
        if name not in ("identity", "prefix", "folders")
    }
    Launch.objects.update(frozen_order=stored)
    Tenancy.objects.update(unix_user="")
    monkeypatch.setenv(commands.AS_USER, "false {user}")
    until(launch, state="running", has_begun=True)
    assert company.browser(company.admin).get(launch.get_absolute_url()).status_code == 200
    job_cancel(job, by=company.lead, now=timezone.now())
    until(launch, closed_at__isnull=False)
    assert (fresh(job).state, slurm_server.run("squeue", "-h")) == ("cancelled", "")


@pytest.fixture
def setup(slurm_server, names):
    return BackendConfig(
        MARK, folder=str(slurm_server.root), identities=names, all_identities=list(names.values())
    )


@pytest.fixture
def order(slurm_server, names):
    key, folder = f"gp-{MARK}-7-{secrets.token_hex(3)}", slurm_server.root / "vision"
    places = {"state": f"{folder}/state", "output": f"{folder}/output"}
    product = Product("H100", 1, "own")
    return Order(key, 7, "Go", "vision", product, 1, "sleep 600", 0, **places, identity=names["vision"])


@pytest.fixture
def refused(slurm_server):
    def refused(setup, order, error=NeedsAdmin):
        with pytest.raises(error) as refusal:
            SlurmBackend(setup).launch(order)
        assert slurm_server.run("squeue", "-h", "--states=pending,running") == ""
        return str(refusal.value)

    return refused


def test_nothing_is_submitted_unless_it_runs_as_the_teams_own_user(setup, order, names, refused, monkeypatch):
    assert "no Unix user" in refused(setup, replace(order, identity=""))
    assert "is root" in refused(setup, replace(order, identity="root"))
    assert "unknown user" in refused(setup, replace(order, identity="gpuplan-absent"))
    for variable, prefix, reason in [
        (commands.AS_USER, "env TEAM={user}", "run as root"),
        (commands.AS_USER, "true {user}", "No command could be run"),
        (commands.AS_USER, f"sudo -n -u {names['language']}", "{user}"),
        (commands.VIA, f"sudo -n -u {names['vision']}", "gpuplan's own user"),
    ]:
        with monkeypatch.context() as patch:
            patch.setenv(variable, prefix)
            assert reason in refused(setup, order)


def test_nothing_is_submitted_while_files_are_open_to_the_wrong_user(
    slurm_server, setup, order, names, refused
):
    assert "data folder" in refused(replace(setup, data_folder=str(slurm_server.root)), order)
    assert "setgid" in refused(setup, replace(order, output=f"{slurm_server.root}/results"), Rejected)
    for group, reason in [(order.identity, "primary group"), (str(os.getegid()), "is in the group")]:
        slurm_server.run("usermod", "--groups", group, names["language"])
        try:
            assert reason in refused(setup, order)
        finally:
            slurm_server.run("usermod", "--groups", "", names["language"])
    schedulers.store_secret(slurm_server, "vision", "hub", "x").parent.with_name("speech").mkdir()
    assert "secrets of speech" in refused(setup, order)


def test_a_job_that_gpuplan_cannot_see_is_taken_back(setup, order, refused, monkeypatch):
    monkeypatch.setenv(commands.VIA, "sudo -n -u nobody")
    assert "PrivateData" in refused(setup, order)


def test_a_job_is_cancelled_as_its_owner_after_its_mapping_is_gone(setup, order, monkeypatch, tmp_path):
    (worker,) = SlurmBackend(setup).launch(replace(order, machines=5))
    monkeypatch.setenv(commands.AS_USER, f"""sh -c 'echo $0 >{tmp_path}/as; sudo -n -u $0 "$@"' {{user}}""")
    (unmapped := SlurmBackend(BackendConfig(MARK))).release(worker, keep_disks=False)
    assert [each.state for each in unmapped.workers() if each.key == order.key] == [WorkerState.GONE]
    assert (tmp_path / "as").read_text().strip() == order.identity
