"""A connection's test, against a real Slurm and a real Kubernetes API server."""

import pytest

from fleet.models import Account, Backend, Cluster, Pool, Tenancy
from tests import schedulers
from tests.planner.dispatch import test_real_backends
from tests.planner.dispatch.launching import give

slurm_server, kubernetes_server = schedulers.slurm_server, schedulers.kubernetes_server
company, kubernetes = test_real_backends.company, test_real_backends.kubernetes


def faults(company, cluster):
    findings = company.api(company.admin).post(f"/api/v1/clusters/{cluster.pk}/test/").json()["findings"]
    return [each["text"] for each in findings if not each["is_fine"] and "script" not in each["text"]]


def observe(company, **fields):
    return Cluster.objects.create(name="Lab", site=company.north, default_team=company.vision, **fields)


def test_slurm_checks_each_teams_account_and_partition(company, slurm_server):
    cluster, user = observe(company), slurm_server.users["language"].pw_name
    give(company, company.pool, slurm_server.root, "slurm", user)
    Tenancy.objects.update(name="lang")
    Account.objects.create(cluster=cluster, team=company.vision, name="eyes")
    assert faults(company, cluster) == []
    Pool.objects.update(partition="absent")
    Account.objects.filter(name="eyes").update(name="eeys")
    partition, account = faults(company, cluster)
    assert "cannot submit to the partition absent with the account lang" in partition
    assert account == "Slurm has no account eeys."
    Tenancy.objects.update(name="vision")
    assert f"no account vision with the user {user}. It is in " in faults(company, cluster)[0]
    assert slurm_server.run("squeue", "-ho", "%u", f"--user={user}") == ""


@pytest.mark.parametrize("launches", [True, False])
def test_kubernetes_checks_each_namespace(company, kubernetes, tmp_path, launches):
    token = (kubernetes.folder / "tokens.csv").read_text().split(",")[0]
    access = {"address": kubernetes.address, "token": token, "authority": kubernetes.authority.read_text()}
    cluster = observe(company, kind="kubernetes", **access)
    give(company, company.pool, tmp_path, "kubernetes", volume="shared")
    Backend.objects.update(is_enabled=launches)
    Account.objects.create(cluster=cluster, team=company.vision, name="default")
    assert faults(company, cluster) == []
    Account.objects.create(cluster=cluster, team=company.vision, name="absent")
    (fault,) = faults(company, cluster)
    assert fault.endswith("There is no namespace absent.")
    if launches:
        kubernetes.api("POST", "/api/v1/namespaces", {"metadata": {"name": "unbound"}})
        Account.objects.filter(name="absent").update(name="unbound")
        (fault,) = faults(company, cluster)
        assert fault.startswith("Nothing is launched for vision. The account may not create jobs")
