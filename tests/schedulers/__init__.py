"""A real Slurm and a real Kubernetes control plane, on loopback, with invented GPUs.

A test module takes a fixture by name, as in `slurm_server = schedulers.slurm_server`. Each server starts
at most once in a process, is cleared after each test, and stops at the end of the session.
"""

import os

import pytest

from tests.schedulers.kubernetes_cluster import clear_kubernetes, kubernetes
from tests.schedulers.programs import GPUS, NODES, PROGRAMS, Tools
from tests.schedulers.slurm_cluster import (
    ACCOUNTS,
    add_to_accounts,
    clear_slurm,
    end_slurm_jobs,
    forget_ended_jobs,
    make_folder,
    slurm,
    store_secret,
)

__all__ = [
    "ACCOUNTS",
    "GPUS",
    "NODES",
    "PROGRAMS",
    "Tools",
    "add_to_accounts",
    "end_slurm_jobs",
    "forget_ended_jobs",
    "kubernetes_server",
    "make_folder",
    "slurm",
    "slurm_server",
    "store_secret",
]


@pytest.fixture
def slurm_server(started_once, monkeypatch):
    """The back end reaches it too. `root` is a storage root with a folder for each team."""
    test = started_once(slurm)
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
def kubernetes_server(started_once, monkeypatch):
    """The back end reaches it too, with the dispatcher's account."""
    test = started_once(kubernetes)
    monkeypatch.setenv("KUBECONFIG", str(test.kubeconfig))
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "127.0.0.1")
    yield test
    clear_kubernetes(test)
