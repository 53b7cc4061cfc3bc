"""The test of a whole connection: what it observes, and what it launches."""

from collections.abc import Callable, Iterator
from datetime import datetime

from core.dates import local_moment
from core.models import User
from core.text import count
from fleet.backends.errors import BackendError
from fleet.backends.interface import Finding
from fleet.backends.kubernetes.client import fetch_namespaces
from fleet.backends.kubernetes.healthcheck import namespace_finding
from fleet.connections import Connection
from fleet.models import Cluster
from fleet.services.backends import backend_test
from planner.clusters.sync import cluster_poll
from planner.dispatch.holds import holds_lift_after_fix
from planner.models import LaunchRules, QueueState


class Unconfirmed(Finding):
    """gpuplan cannot tell, and a person should check."""

    is_unconfirmed = True


def connection_test(
    connection: Connection, *, by: User | None, clock: Callable[[], datetime]
) -> list[Finding]:
    """It starts nothing. If launching passes, the holds that faults of the set-up have caused are lifted."""
    cluster, backend = connection.cluster, connection.backend
    findings = list(_observing(cluster, clock, with_accounts=not connection.launches)) if cluster else []
    if backend and (backend.is_enabled or cluster is None):
        findings += (launching := backend_test(backend, LaunchRules.load().installation_id))
        has_passed = all(each.is_fine for each in launching)
        if has_passed and (lifted := holds_lift_after_fix(backend, by=by, now=clock(), is_tested=True)):
            findings.append(Finding(True, f"Lifted {count(lifted, 'hold')} after refused launches."))
    return findings


def _observing(cluster: Cluster, clock: Callable[[], datetime], *, with_accounts: bool) -> Iterator[Finding]:
    namespaces = None
    if cluster.kind == Cluster.Kind.SLURM:
        yield _last_report(cluster, clock())
    else:
        try:
            cluster_poll(cluster, clock)
            yield Finding(True, "gpuplan can list the cluster's nodes and jobs.")
            if with_accounts:
                namespaces = fetch_namespaces(cluster.address, cluster.token, cluster.authority)
        except BackendError as error:
            yield Finding(False, str(error))
            return
    if not with_accounts:  # The launching side has the rights to ask the scheduler itself.
        return
    seen = set(cluster.scheduler_jobs.values_list("account", flat=True).distinct())
    accounts = QueueState.objects.filter(cluster=cluster).values_list("accounts", flat=True).first()
    for mapping in cluster.accounts.select_related("team"):
        if namespaces is not None:
            yield namespace_finding(mapping.name, namespaces)
        elif mapping.name in seen:
            yield Finding(True, f"{cluster} has reported jobs in {mapping.name}, which go to {mapping.team}.")
        elif accounts and mapping.name in accounts:
            yield Finding(True, f"{cluster} has the account {mapping.name}, whose jobs go to {mapping.team}.")
        elif accounts:
            text = f"{cluster} shows the script's user no account {mapping.name}, of {mapping.team}."
            yield Finding(False, f"{text} Check its spelling.")
        else:
            text = f"{cluster} has reported no job in {mapping.name}, of {mapping.team}. Check its spelling."
            yield Unconfirmed(False, text)


def _last_report(cluster: Cluster, now: datetime) -> Finding:
    if cluster.error:
        return Finding(False, f"The script's last report was refused. {cluster.error}")
    if cluster.synced_at is None:
        step = "Run it on a login node." if cluster.report_digest else "Create its token first."
        return Finding(False, f"The script has not reported yet. {step}")
    text = f"The script last reported {local_moment(cluster.synced_at, now)}."
    is_stale = cluster.is_stale(now)
    return Finding(not is_stale, f"{text} Check its crontab and its token." if is_stale else text)
