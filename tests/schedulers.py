"""A real Slurm and a real Kubernetes control plane, on loopback, with invented GPUs."""

import getpass
import json
import os
import secrets
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from benchmarks.live import wait_for

NODES, GPUS = ("n1", "n2", "n3", "n4"), 8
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


@contextmanager
def tools(folder, programs, **variables):
    if missing := [name for name in programs if not shutil.which(name, path=PROGRAMS)]:
        pytest.skip(f"{missing[0]} is not installed")
    with ExitStack() as stack:
        yield Tools(folder, {"PATH": PROGRAMS, "HOME": str(folder), **variables}, stack)


@contextmanager
def slurm(folder):
    with tools(
        folder, ("munged", "slurmctld", "slurmd", "sbatch"), SLURM_CONF=str(folder / "slurm.conf")
    ) as test:
        # The daemons listen on the address of the host's name, so they get a name that is loopback.
        named = [
            "unshare",
            "--uts",
            *["--map-root-user"] * bool(os.geteuid()),
            "sh",
            "-c",
            'hostname localhost && exec "$@"',
            "-",
        ]
        if "127.0.0.1 " + socket.gethostname() in " ".join(Path("/etc/hosts").read_text().split()):
            named = []
        controller, *ports = free_ports(1 + len(NODES))
        for index in range(GPUS):
            (folder / f"gpu{index}").symlink_to("/dev/null")
        (folder / "state").mkdir()
        (folder / "gres.conf").write_text(f"Name=gpu Type=h100 File={folder}/gpu[0-{GPUS - 1}]\n")
        settings = f"""
            ClusterName=test SlurmctldHost=localhost(127.0.0.1) SlurmctldPort={controller} GresTypes=gpu
            SlurmUser={getpass.getuser()} SlurmdUser={getpass.getuser()} AuthInfo=socket={folder}/munge.sock
            CommunicationParameters=NoCtldInAddrAny,NoInAddrAny StateSaveLocation={folder}/state
            SlurmdSpoolDir={folder}/spool-%n SlurmctldPidFile={folder}/ctld.pid SlurmdPidFile={folder}/%n.pid
            ProctrackType=proctrack/linuxproc TaskPlugin=task/none
            SelectType=select/cons_tres SelectTypeParameters=CR_Core MailProg=/bin/true
            SlurmdParameters=config_overrides SchedulerParameters=batch_sched_delay=0,sched_interval=1
        """.split()
        settings += [
            f"NodeName={name} NodeHostname=localhost NodeAddr=127.0.0.1 Port={port} "
            f"CPUs=16 Gres=gpu:h100:{GPUS}"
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
        test.start(*named, "slurmctld", "-D")
        for name in NODES:
            test.start(*named, "slurmd", "-D", "-N", name)
        wait_for(lambda: test.run("sinfo", "-ho", "%t", check=False) == "idle", "Slurm", 60, every=0.3)
        try:
            yield test
        finally:
            test.run("scancel", "--me", "--full", "--signal=KILL", check=False)
            test.run("scancel", "--me", check=False)
            wait_for(lambda: not test.run("squeue", "-h"), "Slurm's jobs to end", 60, every=0.3)


@contextmanager
def kubernetes(folder):
    """There is no kubelet: a test plays it. `address` and `authority` are set on the answer."""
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
            "--controllers=job,serviceaccount,serviceaccount-token",
            "--service-account-private-key-file=sa.key",
        )
        has = {"cpu": "64", "memory": "512Gi", "pods": "110", "nvidia.com/gpu": str(GPUS)}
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
        wait_for(
            lambda: test.run("kubectl", "get", "sa", "default", check=False),
            "the default account",
            60,
            every=0.3,
        )
        yield test
