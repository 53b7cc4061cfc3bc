"""A real Slurm with accounting, whose jobs run as Unix users."""

import os
import pwd
import re
import secrets
import shutil
import socket
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from benchmarks.live import wait_for
from tests.schedulers.programs import GPUS, NODES, free_ports, tools

TEAMS = ("language", "vision")
# Slurm's accounts, by the team whose Unix user is in them. Root is in all. The first is the default.
ACCOUNTS = {"language": ("language", "lang", "eyes"), "vision": ("vision", "eyes")}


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
            SlurmdParameters=config_overrides
            SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=2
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
    for name in re.findall(r"ReservationName=(\S+)", test.run("scontrol", "show", "reservation")):
        test.run("scontrol", "delete", f"reservation={name}")
    if resting := test.run("sinfo", "-ho", "%N", "--states=drain,down").split():
        test.run("scontrol", "update", f"nodename={','.join(resting)}", "state=resume")
    wait_for(lambda: test.run("sinfo", "-ho", "%t") == "idle", "idle nodes", 60, every=0.1)
    for user in test.users.values():
        shutil.rmtree(Path(user.pw_dir, ".gpuplan"), ignore_errors=True)
    shutil.rmtree(test.root)
