"""A real Slurm and a real Kubernetes control plane, on loopback, with invented GPUs.

A test module takes a fixture by name, as in `slurm_server = schedulers.slurm_server`. Each server starts
at most once in a process, is cleared after each test, and stops at the end of the session.
"""

import base64
import json
import os
import pwd
import secrets
import shutil
import socket
import ssl
import subprocess
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPSConnection
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from benchmarks.live import wait_for
from fleet.backends.kubernetes.accounts import DISPATCHER, HOME, dispatcher_account

NODES, GPUS = ("n1", "n2", "n3", "n4"), 8
NAMESPACES = ("default", "eyes")  # in which the dispatcher's account may start jobs
TEAMS = ("language", "vision")
# Slurm's accounts, by the team whose Unix user is in them. Root is in all. The first is the default.
ACCOUNTS = {"language": ("language", "lang", "eyes"), "vision": ("vision", "eyes")}
STARTED = pytest.StashKey[dict]()
# .ci/run installs Kubernetes there.
PROGRAMS = os.pathsep.join(
    [os.environ["PATH"], "/usr/sbin", str(Path(__file__).parents[1] / ".venv/servers/bin")]
)


def free_ports(number):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(number)]
        return [each.getsockname()[1] for each in sockets]


@dataclass
class Tools:
    folder: Path
    environment: dict
    stack: ExitStack

    def run(self, *command, typed=None, check=True):
        done = subprocess.run(
            command,
            env=self.environment,
            cwd=self.folder,
            input=typed,
            text=True,
            capture_output=True,
            timeout=120,
        )
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def start(self, *command):
        log = self.stack.enter_context((self.folder / "servers.log").open("a"))
        process = subprocess.Popen(command, env=self.environment, cwd=self.folder, stdout=log, stderr=log)
        self.stack.callback(process.wait)
        self.stack.callback(process.kill)
        return process


@contextmanager
def tools(folder, programs, **variables):
    if missing := [name for name in programs if not shutil.which(name, path=PROGRAMS)]:
        pytest.skip(f"{missing[0]} is not installed")
    with ExitStack() as stack:
        yield Tools(folder, {"PATH": PROGRAMS, "HOME": str(folder), **variables}, stack)


@contextmanager
def unix_users(test):
    """A user for each team, with its home in the server's folder. They are deleted afterwards."""
    (test.folder / "home").mkdir(mode=0o755)
    users = {}
    with ExitStack() as stack:
        for team in TEAMS:
            name = f"gpuplan-{team}-{secrets.token_hex(3)}"
            home = test.folder / "home" / name
            test.run("useradd", "--user-group", "--no-log-init", "--no-create-home", "--home-dir", home, name)
            stack.callback(test.run, "userdel", "--force", name)
            users[team] = pwd.getpwnam(name)
            make_folder(home, users[team], 0o755)
        yield users


def make_folder(path, user, mode, group=None):
    path.mkdir()
    os.chown(path, user.pw_uid, user.pw_gid if group is None else group)
    path.chmod(mode)


def store_secret(test, team, name, value):
    """As the team's user, and carelessly: open to all."""
    script = f"umask 022; mkdir -p ~/.gpuplan/secrets/{team} && cat >~/.gpuplan/secrets/{team}/{name}"
    test.run("sudo", "-n", "-H", "-u", test.users[team].pw_name, "sh", "-c", script, typed=value)
    return Path(test.users[team].pw_dir, ".gpuplan/secrets", team, name)


def _start_accounting(test, port, named):
    """slurmdbd, and a MariaDB that has only a socket in a folder that nobody else can enter."""
    (data := test.folder / "database").mkdir(mode=0o700)
    test.environment["MYSQL_UNIX_PORT"] = str(data / "socket")
    quick = f"""--no-defaults --user=root --datadir={data} --innodb-log-file-size=8M --innodb-doublewrite=0
        --innodb-buffer-pool-size=32M --innodb-flush-method=nosync --innodb-flush-log-at-trx-commit=0
        --innodb-file-per-table=0 --innodb-stats-persistent=0 --debug-no-sync""".split()
    test.run("mariadb-install-db", *quick, "--skip-test-db", "--skip-name-resolve")
    test.start("mariadbd", *quick, f"--socket={data}/socket", "--skip-networking")
    wait_for((data / "socket").exists, "MariaDB", 60)
    settings = f"""
        DbdHost=localhost DbdAddr=127.0.0.1 DbdPort={port} CommunicationParameters=NoInAddrAny SlurmUser=root
        AuthType=auth/munge AuthInfo=socket={test.folder}/munge.sock PidFile={test.folder}/dbd.pid
        StorageType=accounting_storage/mysql StorageHost=localhost StorageUser=root StorageLoc=slurm
        TrackWCKey=yes
    """.split()
    (path := test.folder / "slurmdbd.conf").write_text("\n".join([*settings, ""]))
    path.chmod(0o600)
    test.start(*named, "slurmdbd", "-D")
    wait_for(lambda: _is_listening(port), "slurmdbd", 60, every=0.1)
    test.run("sacctmgr", "-i", "add", "cluster", "test")
    accounts = ",".join(name for names in ACCOUNTS.values() for name in names)
    test.run("sacctmgr", "-i", "add", "account", accounts)
    test.run("sacctmgr", "-i", "add", "user", "root", f"account={accounts}")
    for team, user in test.users.items():
        add_to_accounts(test, user.pw_name, *ACCOUNTS[team])


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def add_to_accounts(test, user, *accounts):
    """Associations are enforced, so a Unix user submits nothing without this."""
    names = (f"account={','.join(accounts)}", f"defaultaccount={accounts[0]}")
    test.run("sacctmgr", "-i", "add", "user", user, *names)


@contextmanager
def slurm(_, gpu_types=("h100", "h100", "h100", "h100")):
    """`users` has each team's Unix user. They cannot enter pytest's folders, so it has its own."""
    if os.geteuid():
        pytest.skip("Only root can add Unix users")
    programs = ("munged", "mariadbd", "slurmdbd", "slurmctld", "slurmd", "sbatch", "sudo", "useradd")
    with (
        TemporaryDirectory(prefix="gpuplan-slurm-") as name,
        tools(folder := Path(name), programs, SLURM_CONF=str(folder / "slurm.conf")) as test,
    ):
        folder.chmod(0o755)
        test.users = test.stack.enter_context(unix_users(test))
        # The daemons listen on the address of the host's name, so they get a name that is loopback.
        named = [
            "unshare",
            "--uts",
            "sh",
            "-c",
            'hostname localhost && exec "$@"',
            "-",
        ]
        if "127.0.0.1 " + socket.gethostname() in " ".join(Path("/etc/hosts").read_text().split()):
            named = []
        controller, accounting, *ports = free_ports(2 + len(NODES))
        for index in range(GPUS):
            (folder / f"gpu{index}").symlink_to("/dev/null")
        (folder / "state").mkdir()
        types, files = dict(zip(NODES, gpu_types, strict=True)), f"{folder}/gpu[0-{GPUS - 1}]"
        gres = (f"NodeName={name} Name=gpu Type={types[name]} File={files}\n" for name in NODES)
        (folder / "gres.conf").write_text("".join(gres))
        settings = f"""
            ClusterName=test SlurmctldHost=localhost(127.0.0.1) SlurmctldPort={controller} GresTypes=gpu
            SlurmUser=root AuthInfo=socket={folder}/munge.sock
            CommunicationParameters=NoCtldInAddrAny,NoInAddrAny StateSaveLocation={folder}/state
            SlurmdSpoolDir={folder}/spool-%n SlurmctldPidFile={folder}/ctld.pid SlurmdPidFile={folder}/%n.pid
            ProctrackType=proctrack/linuxproc TaskPlugin=task/none PrivateData=jobs
            SelectType=select/cons_tres SelectTypeParameters=CR_Core MailProg=/bin/true
            SlurmdParameters=config_overrides SchedulerParameters=batch_sched_delay=0,sched_interval=1
            AccountingStorageType=accounting_storage/slurmdbd AccountingStorageHost=127.0.0.1
            AccountingStoragePort={accounting} AccountingStoragePass={folder}/munge.sock
            AccountingStorageTRES=gres/gpu,gres/gpu:h100 AccountingStoreFlags=job_comment
            AccountingStorageEnforce=associations,limits,qos TrackWCKey=yes
        """.split()
        settings += [
            f"NodeName={name} NodeHostname=localhost NodeAddr=127.0.0.1 Port={port} "
            f"CPUs=16 RealMemory=512000 Gres=gpu:{types[name]}:{GPUS} "
            f"Features={'ib' if name in NODES[:2] else 'eth'}"
            for name, port in zip(NODES, ports, strict=True)
        ]
        (folder / "slurm.conf").write_text(
            "\n".join([*settings, "PartitionName=gpu Nodes=ALL Default=YES\n"])
        )
        test.run("mungekey", "-c", "-k", "munge.key")
        files = {
            "key-file": "munge.key",
            "socket": "munge.sock",
            "pid-file": "munge.pid",
            "seed-file": "munge.seed",
        }
        test.start("munged", "-F", "-f", *(f"--{option}={folder / name}" for option, name in files.items()))
        wait_for((folder / "munge.sock").exists, "munged", 30)
        _start_accounting(test, accounting, named)
        test.controller = test.start(*named, "slurmctld", "-D")
        for name in NODES:
            test.start(*named, "slurmd", "-D", "-N", name)
        wait_for(lambda: test.run("sinfo", "-ho", "%t", check=False) == "idle", "Slurm", 60, every=0.3)
        yield test


def forget_ended_jobs(test):
    """For a test that counts all jobs. Only a controller that starts afresh forgets them at once.

    sacct goes on listing them, but a sync passes over what ended before the first one.
    """
    if ended := test.run("squeue", "-ho", "%A", "--states=all").split():
        test.controller.kill()
        test.controller.wait()
        settings = test.folder / "slurm.conf"
        kept = settings.read_text().partition("FirstJobId")[0]
        settings.write_text(f"{kept}FirstJobId={max(map(int, ended)) + 1}\n")  # Nodes refuse an old id.
        shutil.rmtree(test.folder / "state")
        (test.folder / "state").mkdir()
        test.controller = test.start(*test.controller.args)
        wait_for(lambda: test.run("sinfo", "-ho", "%t", check=False) == "idle", "Slurm", 60, every=0.3)


def end_slurm_jobs(test):
    for options in (["--state=PENDING"], ["--full", "--signal=KILL"], []):
        test.run("scancel", "--partition=gpu", *options, check=False)
    wait_for(lambda: not test.run("squeue", "-h"), "Slurm's jobs to end", 60, every=0.1)


def clear_slurm(test):
    """Slurm goes on listing ended jobs, so each test needs keys of its own."""
    end_slurm_jobs(test)
    if resting := test.run("sinfo", "-ho", "%N", "--states=drain,down").split():
        test.run("scontrol", "update", f"nodename={','.join(resting)}", "state=resume")
    wait_for(lambda: test.run("sinfo", "-ho", "%t") == "idle", "idle nodes", 60, every=0.1)
    for user in test.users.values():
        shutil.rmtree(Path(user.pw_dir, ".gpuplan"), ignore_errors=True)
    shutil.rmtree(test.root)


@contextmanager
def kubernetes(folder):
    """`address`, `authority`, `api`, `kubelet` and the dispatcher's `kubeconfig` are set on the answer."""
    programs = ("etcd", "kube-apiserver", "kube-scheduler", "kube-controller-manager", "kubectl", "openssl")
    with tools(folder, programs, KUBECONFIG=str(folder / "kubeconfig")) as test:
        etcd, peer, port = free_ports(3)
        store, token = f"http://127.0.0.1:{etcd}", secrets.token_hex(16)
        test.address, test.authority = f"https://127.0.0.1:{port}", folder / "certs" / "apiserver.crt"
        test.run("openssl", "genrsa", "-out", "sa.key", "2048")
        (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
        test.start(
            *f"""etcd --data-dir etcd --listen-client-urls {store} --advertise-client-urls {store}
            --listen-peer-urls http://127.0.0.1:{peer}""".split()
        )
        test.start(
            *f"""kube-apiserver --etcd-servers={store} --bind-address=127.0.0.1 --advertise-address=127.0.0.1
            --secure-port={port} --endpoint-reconciler-type=none --cert-dir=certs --token-auth-file=tokens.csv
            --authorization-mode=RBAC --service-cluster-ip-range=10.0.0.0/24 --service-account-key-file=sa.key
            --service-account-issuer=https://localhost --service-account-signing-key-file=sa.key""".split()
        )
        for setting in (
            ("set-cluster", "t", f"--server={test.address}", f"--certificate-authority={test.authority}"),
            ("set-credentials", "t", f"--token={token}"),
            ("set-context", "t", "--cluster=t", "--user=t"),
            ("use-context", "t"),
        ):
            test.run("kubectl", "config", *setting)
        wait_for(
            lambda: test.run("kubectl", "get", "--raw", "/readyz", check=False) == "ok",
            "Kubernetes",
            120,
            every=0.5,
        )
        quiet = ("--kubeconfig=kubeconfig", "--secure-port=0", "--leader-elect=false")
        test.start("kube-scheduler", *quiet)
        test.start(
            "kube-controller-manager",
            *quiet,
            "--controllers=job,serviceaccount,serviceaccount-token,garbagecollector,resourcequota,"
            "resourceclaim-controller",
            "--service-account-private-key-file=sa.key",
        )
        has = {"cpu": "64", "memory": "512Gi", "pods": "110", "nvidia.com/gpu": str(GPUS)}
        has["ephemeral-storage"] = "1T"
        status = {"conditions": [{"type": "Ready", "status": "True"}], "capacity": has, "allocatable": has}
        labels = {"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3"}
        nodes = [
            {
                "apiVersion": "v1",
                "kind": "Node",
                "metadata": {"name": name, "labels": labels},
                "status": status,
            }
            for name in NODES
        ]
        test.run(
            "kubectl",
            "create",
            "-f",
            "-",
            typed=json.dumps({"apiVersion": "v1", "kind": "List", "items": nodes}),
        )
        test.run("kubectl", "taint", "node", "--all", "node.kubernetes.io/not-ready-")
        test.api = Api(port, token, test.authority)
        test.kubelet = Kubelet(test.api)
        test.api("POST", "/api/v1/namespaces", {"metadata": {"name": "eyes"}})
        test.kubeconfig = _dispatcher_kubeconfig(test)
        wait_for(
            lambda: all(test.api.items(f"/api/v1/namespaces/{name}/serviceaccounts") for name in NAMESPACES),
            "the default accounts",
            60,
        )
        yield test


def _dispatcher_kubeconfig(test):
    account = {"apiVersion": "v1", "kind": "List", "items": dispatcher_account(NAMESPACES)}
    test.run("kubectl", "create", "-f", "-", typed=json.dumps(account))
    secret = f"/api/v1/namespaces/{HOME}/secrets/{DISPATCHER}"
    token = wait_for(lambda: test.api("GET", secret).get("data", {}).get("token"), "a token", 60)
    cluster = {"server": test.address, "certificate-authority": str(test.authority)}
    settings = {
        "clusters": [{"name": "lab", "cluster": cluster}],
        "users": [{"name": "lab", "user": {"token": base64.b64decode(token).decode()}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        "current-context": "lab",
    }
    (path := test.folder / "dispatcher.json").write_text(json.dumps(settings))
    return path


@dataclass
class Api:
    """As the admin, and far quicker than kubectl. What is not found is None."""

    port: int
    token: str
    authority: Path

    def __call__(self, method, path, body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": kind}
        trust = ssl.create_default_context(cafile=self.authority)
        with closing(HTTPSConnection("127.0.0.1", self.port, timeout=60, context=trust)) as connection:
            connection.request(method, path, body and json.dumps(body), headers)
            answer = connection.getresponse()
            content = answer.read()
        assert answer.status < 300 or answer.status == 404, content
        return json.loads(content) if answer.status < 300 else None

    def items(self, path):
        return self("GET", path)["items"]


@dataclass
class Kubelet:
    """There is none, so a test plays it. A `job` is a Job's name, and by default any."""

    api: Api

    def pods(self, job=""):
        pods = self.api.items("/api/v1/pods" + f"?labelSelector=job-name%3D{job}" * bool(job))
        return sorted(pods, key=lambda pod: pod["metadata"]["name"])

    def bound(self, job, number=1):
        """Waits until so many of its pods have a node, and returns them by rank."""

        def enough():
            pods = [pod for pod in self.pods(job) if pod["spec"].get("nodeName")]
            return pods if len(pods) >= number else None

        return wait_for(enough, f"{number} bound pods of {job}", 60)

    def set_phase(self, pod, phase, *, exit_code=None, waiting=""):
        """`waiting` is the reason why its container does not start."""
        status = {"phase": phase}
        if waiting or exit_code is not None:
            state = {"waiting": {"reason": waiting}} if waiting else {"terminated": {"exitCode": exit_code}}
            container = {"name": "main", "image": "x", "imageID": "", "ready": False, "restartCount": 0}
            status["containerStatuses"] = [container | {"state": state}]
        self.api("PATCH", f"{_path(pod)}/status", {"status": status})

    def start_bound(self, job=""):
        for pod in self.pods(job):
            if pod["spec"].get("nodeName") and pod["status"]["phase"] == "Pending":
                self.set_phase(pod, "Running")

    def evict(self, pod):
        """As `kubectl drain` does. The pod holds its GPUs until `finish_deleted`."""
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction"}
        self.api("POST", f"{_path(pod)}/eviction", eviction | {"metadata": {"name": pod["metadata"]["name"]}})

    def finish_deleted(self, job=""):
        for pod in self.pods(job):
            if pod["metadata"].get("deletionTimestamp"):
                if pod["status"]["phase"] not in ("Succeeded", "Failed"):
                    self.set_phase(pod, "Failed")
                self.api("DELETE", f"{_path(pod)}?gracePeriodSeconds=0")


def _path(pod):
    return "/api/v1/namespaces/{namespace}/pods/{name}".format(**pod["metadata"])


def clear_kubernetes(test):
    def is_empty():
        for name in NAMESPACES:
            test.api("DELETE", f"/apis/batch/v1/namespaces/{name}/jobs?propagationPolicy=Background")
            test.api("DELETE", f"/api/v1/namespaces/{name}/pods?gracePeriodSeconds=0")
            test.api("DELETE", f"/api/v1/namespaces/{name}/resourcequotas")
        return not test.kubelet.pods()

    wait_for(is_empty, "all pods to go", 60)
    for name in NODES:
        test.api("PATCH", f"/api/v1/nodes/{name}", {"spec": {"unschedulable": None}})


def _once(request, start):
    # A fixture with the scope of a session would start again for each module that names it.
    started = request.config.stash.setdefault(STARTED, {})
    if start not in started:
        request.config.add_cleanup((stack := ExitStack()).close)
        folder = request.getfixturevalue("tmp_path_factory").mktemp(start.__name__[0])
        started[start] = stack.enter_context(start(folder))
    return started[start]


@pytest.fixture
def slurm_server(request, monkeypatch):
    """The back end reaches it too. `root` is a storage root with a folder for each team."""
    test = _once(request, slurm)
    monkeypatch.setenv("SLURM_CONF", test.environment["SLURM_CONF"])
    for name in ("GPUPLAN_SLURM_VIA", "GPUPLAN_SLURM_AS_USER"):
        monkeypatch.delenv(name, raising=False)
    test.root = test.folder / "shared"
    test.root.mkdir(mode=0o755)
    for team, user in test.users.items():
        make_folder(test.root / team, user, 0o2770, group=os.getegid())
    yield test
    clear_slurm(test)


@pytest.fixture
def kubernetes_server(request, monkeypatch):
    """The back end reaches it too, with the dispatcher's account."""
    test = _once(request, kubernetes)
    monkeypatch.setenv("KUBECONFIG", str(test.kubeconfig))
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "127.0.0.1")
    yield test
    clear_kubernetes(test)


@pytest.fixture
def new_kubernetes_server(tmp_path_factory, monkeypatch):
    """For a test that counts on the whole cluster being empty."""
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "127.0.0.1")
    with kubernetes(tmp_path_factory.mktemp("k")) as test:
        yield test
