"""The launching side of connections: their pools, their clients and their tests."""

from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime, timedelta

from django.conf import settings
from django.core.exceptions import ValidationError
from django.db import transaction
from django.utils.module_loading import import_string

from core.errors import Conflict
from core.models import User
from core.prepared import prepared
from core.services import audit
from fleet.backends import interface
from fleet.backends.errors import BackendError
from fleet.backends.storage import Store
from fleet.isolation import identities_of, team_prefixes
from fleet.models import Account, Backend, Pool, StorageRoot, TeamPrefix, Tenancy
from fleet.selectors import owners_at
from fleet.services.hardware import refuse_edits


def connect(backend: Backend, installation_id: str) -> interface.Backend:
    return _client(backend, _config(backend, installation_id))


def _client(backend: Backend, config: interface.BackendConfig) -> interface.Backend:
    client: interface.Backend = import_string(backend.rules.client)(config)
    return client


def _config(backend: Backend, installation_id: str) -> interface.BackendConfig:
    root = backend.root.location
    tenancies = prepared(Tenancy).filter(backend__kind=backend.kind).select_related("backend")
    mapped = [each for each in tenancies if each.identity]
    prefixes = team_prefixes()
    return interface.BackendConfig(
        installation_id=installation_id,
        profile=backend.profile,
        queue=backend.queue,
        node_labels=backend.labels,
        folder=root if root.startswith("/") else "",
        volume=backend.volume,
        launch_template=backend.launch_template,
        locations=backend.locations,
        identities={prefixes[each.team_id]: each.identity for each in mapped if each.backend == backend},
        all_identities=sorted({each.identity for each in mapped}),
        data_folder=str(settings.DATA_FOLDER),
    )


def durable_store() -> Store:
    return Store(list(prepared(StorageRoot).values_list("location", flat=True)))


@transaction.atomic
def backend_save(backend: Backend, *, by: User | None, pools: Iterable[Pool] | None = None) -> Backend:
    """Save the launch settings, and assign them their pools. Without `pools`, it keeps those that it has."""
    before = set(backend.pools.all() if backend.pk else ())
    after = before if pools is None else set(pools)
    if backend.pk:
        refuse_edits(backend, ["kind"], "Add another connection instead.")
    for pool in after:
        if pool.purchase not in backend.rules.purchases:
            raise ValidationError({"pools": f"{backend.get_kind_display()} cannot start jobs on {pool}."})
        if pool.backend_id not in (None, backend.pk):
            raise ValidationError({"pools": f"{pool.backend} launches on {pool} already."})
        if backend.rules.rents_instance_types and not (pool.product and pool.site.location):
            raise ValidationError({"pools": f"{pool} needs an instance type, and its site a location."})
    backend.locations = sorted({*backend.locations, *(pool.site.location for pool in after)} - {""})
    audit.save(backend, by=by)
    for pool in before ^ after:
        pool.backend = backend if pool in after else None
        pool.save(update_fields=["backend"])
        audit.log(pool, "changed", by=by, after={"launched by": str(pool.backend or "none")})
        audit.announce(pool, by=by, now=None, fields=["backend"])
    return backend


def team_prefixes_store() -> None:
    """Store the teams' prefixes once a connection can launch, since files may then lie under them."""
    if Backend.objects.exists():
        stored = set(TeamPrefix.objects.values_list("team", flat=True))
        new = {team: name for team, name in team_prefixes().items() if team not in stored}
        TeamPrefix.objects.bulk_create(TeamPrefix(team_id=team, name=name) for team, name in new.items())


def backend_test(backend: Backend, installation_id: str) -> list[interface.Finding]:
    """Test the credentials, the pools, the storage and each team's mapping. It starts nothing."""
    prefixes = team_prefixes()
    identities = identities_of(backend)
    owners = identities if backend.rules.uses_cluster_accounts else owners_at(backend.pk, backend.cluster_id)
    accounts = {prefixes[team]: owners.get(team, "") for team in identities}
    observed = Account.objects.filter(cluster=backend.cluster_id or 0).exclude(name__in=accounts.values())
    config = replace(
        _config(backend, installation_id),
        accounts=accounts,
        observed_accounts=list(observed.values_list("name", flat=True)),
        partitions=sorted({pool.partition for pool in backend.pools.filter(retired_at=None)}),
    )
    findings = _client(backend, config).diagnose()
    try:
        durable_store().check(backend.root.location)
        findings.append(interface.Finding(True, f"gpuplan can write and read in {backend.root}."))
    except BackendError as error:
        findings.append(interface.Finding(False, str(error)))
    return findings


def pool_suspend(pool_id: int, reason: str, *, minutes: int, now: datetime) -> None:
    """Start nothing on the pool for a while. The caller requests the new plan."""
    Pool.objects.filter(pk=pool_id).update(
        unavailable_until=now + timedelta(minutes=minutes), unavailable_because=reason[:300]
    )


@transaction.atomic
def pool_resume(pool: Pool, *, by: User | None, now: datetime) -> None:
    if not Pool.objects.filter(pk=pool.pk, unavailable_until__gt=now).update(unavailable_until=now):
        raise Conflict(f"{pool} is available already.", code="stale")
    audit.log(pool, "made available", by=by)
    audit.announce(pool, by=by, now=now, fields=["unavailable_until"])
