"""The Slurm back end, against a real controller whose jobs really run."""

import json
import os
import secrets
import time
from dataclasses import replace

import pytest

from benchmarks.live import wait_for
from fleet.backends.errors import NeedsAdmin, NoCapacity, Rejected, Unreachable
from fleet.backends.interface import BackendConfig, Order, Product, WorkerState
from fleet.backends.slurm import commands
from fleet.backends.slurm.backend import SlurmBackend
from fleet.backends.slurm.workers import COLUMNS, worker_from
from fleet.backends.storage import Store
from tests import schedulers

slurm_server = schedulers.slurm_server
INSTALLATION_ID = "abcd1234"
HOSTILE = 'it\'s "%j" $(touch x) `id` \\ é\r\n#SBATCH --nodes=3\n#PBS -l nodes=3\n'
# It takes a while to end, as a program does that writes a checkpoint.
PROGRAM = """
import json, os, pathlib, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: None)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
path = pathlib.Path(sys.argv[1], "seen-" + os.environ["SLURM_NODEID"])
path.with_suffix(".new").write_text(json.dumps([sys.argv[2], dict(os.environ)]))
path.with_suffix(".new").rename(path.with_suffix(".json"))
signal.sigwait([signal.SIGTERM])
time.sleep(0.5 + int(os.environ["SLURM_NODEID"]))
path.with_suffix(".saved").touch()
"""
backend = SlurmBackend(BackendConfig(INSTALLATION_ID))


@pytest.fixture
def an_order(tmp_path, request):
    folder, user = tmp_path, "eyes"
    if "slurm_server" in request.fixturenames:
        server = request.getfixturevalue("slurm_server")
        folder, user = server.root / "vision", server.users["vision"].pw_name

    def an_order(gpus=2, installation_id=INSTALLATION_ID, **fields):
        key = f"gp-{installation_id}-7-{secrets.token_hex(3)}"
        order = Order(
            key=key,
            job_id=7,
            name=HOSTILE,
            team="vision",
            product=Product("H100", gpus, "own"),
            machines=1,
            command=["sleep", "600"],
            issued=1000,
            state=str(folder / "runs" / key),
            output=str(folder / "output"),
            owner="eyes",
            identity=user,
            selector="h100",
            partition="gpu",
        )
        return replace(order, **fields)

    return an_order


@pytest.fixture
def fake(tmp_path, monkeypatch):
    """Puts a shell script in the place of a program."""
    (folder := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    monkeypatch.delenv("GPUPLAN_SLURM_VIA", raising=False)

    def fake(name, script):
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
        return folder / name

    return fake


def when(order, probe):
    def found():
        return next((each for each in backend.workers() if each.key == order.key and probe(each)), None)

    return wait_for(found, "the worker to change", 60, every=0.1)


def is_gone(worker):
    return worker.state == WorkerState.GONE


@pytest.mark.parametrize(
    ("fields", "lines"),
    [
        ({"kill_at": 1000 + 3659}, ["--time=60", "--signal=B:USR1@120"]),
        ({"kill_at": 1010}, ["--time=1", "--signal=B:USR1@30"]),
        ({"machines": 2}, ["--signal=USR1@120"]),
    ],
)
def test_limit_is_rounded_down_and_is_never_an_estimate(an_order, fields, lines):
    script = SlurmBackend(BackendConfig(INSTALLATION_ID, queue="high")).request(an_order(**fields))["script"]
    options = [line.removeprefix("#SBATCH ") for line in script.splitlines() if line.startswith("#SBATCH")]
    assert [option for option in options if option.startswith(("--time", "--signal"))] == lines
    assert {"--qos=high", "--account=eyes", "--gres=gpu:h100:2", "--no-requeue"} < set(options)


@pytest.mark.parametrize(
    "fields",
    [
        {"owner": "eyes --uid=0"},
        {"partition": "gpu\nid"},
        {"secrets": {"A": "../other/hub"}},
        {"secrets": {"A=$(id) B": "hub"}},
        {"secrets": {"A": "hub"}, "team": ".."},
        {"image": "a\0b"},
    ],
)
def test_name_that_would_not_stay_data_is_rejected(an_order, fields):
    with pytest.raises(Rejected):
        backend.request(an_order(**fields))


@pytest.mark.parametrize("machines", [1, 2])
def test_runner_gets_only_its_own_data_and_time_to_save(slurm_server, an_order, monkeypatch, machines):
    for name in ("AWS_SECRET_ACCESS_KEY", "SLURM_LEAK", "SBATCH_ACCOUNT"):
        monkeypatch.setenv(name, "leaked")
    schedulers.store_secret(slurm_server, "vision", "hub", "s3cret $(id)\n")
    folder = slurm_server.root / "vision"
    order = an_order(
        machines=machines,
        command=["python3", "-c", PROGRAM, str(folder), HOSTILE],
        environment={"NOTE": HOSTILE},
        secrets={"HF": "hub"},
        image=HOSTILE,
        state=str(folder / "new %j's" / "run"),
        cpus=2,
        memory_gb=4,
        kill_at=4600,
    )
    assert "s3cret" not in backend.by_hand(order)[1]
    (first,), (again,) = backend.launch(order), backend.launch(order)
    assert (first.id, first.machines) == (again.id, machines)
    wait_for(lambda: len(list(folder.glob("seen-*.json"))) == machines, "the programs to start", 60)
    for path in folder.glob("seen-*.json"):
        argument, variables = json.loads(path.read_text())
        assert argument == variables["NOTE"] == variables["GPUPLAN_IMAGE"] == HOSTILE
        assert (variables["HF"], variables["SLURM_JOB_ACCOUNT"]) == ("s3cret $(id)", "eyes")
        assert "leaked" not in variables.values()
    worker = when(order, lambda worker: worker.state == WorkerState.RUNNING)
    assert (len(worker.nodes), worker.product.name, worker.product.gpus) == (machines, "h100", 2)
    assert abs(worker.created - time.time()) < 600

    backend.release(worker, keep_disks=False)
    assert when(order, bool).state == WorkerState.STOPPING
    assert when(order, is_gone).reason.startswith("CANCELLED")
    backend.release(worker, keep_disks=False)
    log = (folder / "new %j's" / "run.log").read_text()
    assert len(list(folder.glob("seen-*.saved"))) == machines, log
    assert [each.outcome for each in Store([str(folder)]).receipts(order)] == ["interrupted"] * machines


def test_ended_job_tells_why(slurm_server, an_order):
    orders = [an_order(command="exit 3"), an_order(secrets={"HF": "absent"}), an_order(gpus=8)]
    for order in orders:
        backend.launch(order)
    (node,) = when(orders[2], lambda worker: worker.state == WorkerState.RUNNING).nodes
    failed, secretless = (when(order, is_gone) for order in orders[:2])
    assert (failed.reason, failed.is_rejected) == ("FAILED (NonZeroExitCode), exit code 1", False)
    assert (secretless.is_rejected, secretless.was_reclaimed) == (True, False)
    assert [worker.id for worker in backend.launch(orders[0])] == [failed.id]
    (recalled,) = wait_for(lambda: backend.forgotten_workers(failed.key, failed.created), "sacct", 60)
    assert (recalled.id, recalled.state, recalled.reason) == (failed.id, failed.state, "FAILED, exit code 1")
    slurm_server.run("scontrol", "update", f"nodename={node}", "state=down", "reason=fan")
    assert when(orders[2], is_gone).was_reclaimed


def test_job_that_can_never_run_is_rejected(slurm_server, an_order):
    for _ in range(2):
        with pytest.raises(Rejected):
            backend.launch(an_order(9, key=f"gp-{INSTALLATION_ID}-7-nine00"))
    with pytest.raises(NeedsAdmin, match="partition"):
        backend.launch(an_order(partition="moon"))
    with pytest.raises(NeedsAdmin, match="account"):
        backend.launch(an_order(owner="language"))
    backend.launch(order := an_order(machines=5))
    worker = when(order, lambda worker: worker.reason.startswith("Partition"))
    assert (worker.state, worker.machines, worker.is_rejected) == (WorkerState.PENDING, 5, False)


def test_only_what_carries_the_mark_is_released(slurm_server, an_order):
    (other,) = backend.launch(order := an_order(installation_id="zzzz9999", machines=5))
    with pytest.raises(Rejected, match="installation"):
        backend.release(other, keep_disks=False)
    backend.release(replace(other, key=an_order().key), keep_disks=False)
    assert when(order, bool).state == WorkerState.PENDING


@pytest.mark.parametrize(
    ("name", "script"), [("ssh", 'shift; exec sh -c "$*"'), ("wrapper", 'shift; exec "$@"')]
)
def test_commands_go_through_the_prefix(slurm_server, an_order, fake, monkeypatch, tmp_path, name, script):
    program = fake(name, f'echo "$1" >>{tmp_path}/first; {script}')
    monkeypatch.setenv("GPUPLAN_SLURM_VIA", f"{program} 'two words'")
    monkeypatch.setenv("GPUPLAN_SLURM_AS_USER", f"{program} {{user}}@login runuser -u {{user}} --")
    (worker,) = backend.launch(order := an_order(machines=5))
    backend.release(worker, keep_disks=False)
    assert when(order, is_gone).user == order.identity
    assert set((tmp_path / "first").read_text().splitlines()) == {"two words", f"{order.identity}@login"}


def test_diagnosis_names_what_is_missing(slurm_server, fake):
    fake("scontrol", "echo 'Slurmctld(primary) at head is UP'; echo 'AccountingStorageType = (null)'")
    texts = " ".join(
        finding.text for finding in SlurmBackend(BackendConfig(INSTALLATION_ID, queue="high")).diagnose()
    )
    assert "32 GPUs" in texts and "no QOS high" in texts
    fake("sinfo", "")
    assert "GresTypes" in backend.diagnose()[1].text
    fake("scontrol", "echo 'Slurmctld(primary) at head is DOWN'")
    assert [finding.is_fine for finding in backend.diagnose()] == [False]


@pytest.mark.parametrize(
    ("complaint", "error"),
    [
        ("Socket timed out on send/recv operation", Unreachable),
        ("Unable to contact slurm controller (connect failure)", Unreachable),
        ("Something new", Unreachable),
        ("Invalid account or account/partition combination specified", NeedsAdmin),
        ("QOSMaxSubmitJobPerUserLimit: Job violates accounting/QOS policy", NoCapacity),
        ("Requested time limit is invalid (missing or exceeds some limit)", Rejected),
        ("Time limit specification required, but not provided", Rejected),
        ("Job dependency problem", Rejected),
        ("No partition specified or system default partition", NeedsAdmin),
        ("Invalid wckey specification", NeedsAdmin),
        ("Unspecified error", NeedsAdmin),
        ("System submissions disabled", NoCapacity),
        ("Requested partition configuration not available now", NoCapacity),
        ("MaxJobCount limit reached", NoCapacity),
        ("Message receive failure", Unreachable),
    ],
)
def test_only_a_definite_no_is_a_refusal(fake, complaint, error):
    fake("sbatch", f"echo 'sbatch: error: Batch job submission failed: {complaint}' >&2; exit 1")
    with pytest.raises(error):
        commands.run("sbatch")


def test_submission_that_hangs_is_unreachable(fake, monkeypatch):
    monkeypatch.setattr("fleet.backends.slurm.commands.TIMEOUT_SECONDS", 1)
    fake("sbatch", "exec sleep 60")
    with pytest.raises(Unreachable, match="no answer"):
        commands.run("sbatch")


@pytest.mark.parametrize("script", ["exit 1", "echo 12 RUNN"])
def test_failing_squeue_is_never_an_empty_list(fake, script):
    fake("squeue", script)
    with pytest.raises(Unreachable):
        backend.workers()


@pytest.mark.parametrize(
    ("name", "reason", "state", "was_reclaimed", "is_rejected"),
    [
        ("PREEMPTED", "None", WorkerState.GONE, True, False),
        ("TIMEOUT", "TimeLimit", WorkerState.GONE, False, False),
        ("CONFIGURING", "None", WorkerState.STARTING, False, False),
        ("PENDING", "QOSMaxWallDurationPerJobLimit", WorkerState.PENDING, False, True),
        ("PENDING", "InvalidAccount", WorkerState.PENDING, False, False),
        ("PENDING", "PartitionNodeLimit", WorkerState.PENDING, False, False),
        ("EXPEDITING", "None", WorkerState.PENDING, False, False),
        ("PENDING", "QOSMaxGRESPerUser", WorkerState.PENDING, False, False),
    ],
)
def test_states_that_need_more_of_a_cluster(name, reason, state, was_reclaimed, is_rejected):
    row = dict.fromkeys(COLUMNS, "") | {"JobID": "1", "NumNodes": "1", "State": name, "Reason": reason}
    worker = worker_from(row)
    assert (worker.state, worker.was_reclaimed, worker.is_rejected) == (state, was_reclaimed, is_rejected)
