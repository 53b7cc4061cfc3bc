"""Saving and removing a connection as a whole, and joining the parts that the API has made singly."""

from collections.abc import Collection
from datetime import datetime

from django.core.exceptions import ValidationError
from django.db import transaction

from core.models import Team, User
from core.names import appearance
from core.services import audit
from core.services.deletion import consequences, dependents
from core.signals import removal_asked
from core.text import count
from fleet.backends.locations import clean_location
from fleet.connections import Connection, all_connections
from fleet.models import Backend, Cluster, Pool, Site, StorageRoot
from fleet.selectors import own_pools, own_sites
from fleet.services.backends import backend_save
from fleet.services.clusters import cluster_remove, cluster_save
from fleet.services.team_mappings import mappings_merge, namespaces_adopt

DEFAULT_TEAM = "Unassigned"


@transaction.atomic
def connection_save(
    connection: Connection, *, by: User | None, root: str = "", pools: Collection[Pool] = ()
) -> Connection:
    """Save both parts, or neither. A site, a default team and a storage root are made if they are missing."""
    cluster, backend = connection.cluster, connection.backend
    _refuse_taken_name(connection)
    if cluster:
        if cluster.site_id is None:
            cluster.site = next((pool.site for pool in pools), None) or _site_named(cluster.name, by)
        if cluster.default_team_id is None:
            cluster.default_team = _default_team(cluster.site, by)
        cluster_save(cluster, by=by)
    if backend:
        if cluster:
            pools = _pools_at(cluster, backend, pools)
            if Backend.objects.filter(cluster=cluster).exclude(pk=backend.pk).exists():
                fault = f"Another connection launches at {cluster.site} already. Edit that one instead."
                raise ValidationError({"site": fault})
        is_joined = cluster and backend.cluster_id != cluster.pk
        backend.cluster, backend.root = cluster, _root_at(root, by)
        backend_save(backend, by=by, pools=pools)
        if is_joined:
            _merge(backend, by=by, now=None)
            namespaces_adopt(backend)
    return connection


def connections_join(*, by: User | None, now: datetime) -> None:
    """Join launch settings to their cluster: the one at their pools' site, or else of their name."""
    for backend in Backend.objects.filter(cluster=None, kind__in=Cluster.Kind.values):
        free = Cluster.objects.filter(kind=backend.kind, backend=None)
        sites = set(backend.pools.filter(retired_at=None).values_list("site", flat=True))
        if cluster := (free.filter(site__in=sites) if sites else free.filter(name=backend.name)).first():
            backend.cluster = cluster
            backend.save(update_fields=["cluster"])
            _merge(backend, by=by, now=now)


def removal_consequences(connection: Connection) -> list[str]:
    cluster, backend = connection.cluster, connection.backend
    if cluster is None:
        return consequences(connection.record)
    answers = removal_asked.send(Cluster, instance=cluster)
    lines = [sentence for _, answer in answers for sentence in answer or ()]
    if backend is None:
        return [*dependents(cluster, ignore=[Backend]), *lines]
    if backend.launches.exists():
        kept = "Its launches stay on record, so it stays in the list, with launching switched off."
        lost = cluster.accounts.filter(backend=None).count()
        return [kept, f"It no longer observes, and loses {count(lost, 'team mapping')}.", *lines]
    mappings = count(connection.mappings.count(), "team mapping")
    return [f"Its pools stay. Its launch settings and {mappings} are deleted.", *lines]


@transaction.atomic
def connection_remove(connection: Connection, *, by: User | None) -> None:
    """Remove it. Launches need their settings, so those stay, switched off, if there have been any."""
    cluster, backend = connection.cluster, connection.backend
    if cluster and backend and backend.launches.exists():
        backend.is_enabled = False
        audit.save(backend, by=by)
    elif backend:
        backend_remove(backend, by=by)
    if cluster:
        observing_remove(cluster, by=by)


@transaction.atomic
def observing_remove(cluster: Cluster, *, by: User | None) -> None:
    """Stop observing. The mappings that launches use stay."""
    cluster.accounts.exclude(backend=None).update(cluster=None)
    cluster_remove(cluster, by=by)


@transaction.atomic
def backend_remove(backend: Backend, *, by: User | None) -> None:
    """Delete the launch settings. The mappings that observing uses stay."""
    backend.tenancies.exclude(cluster=None).update(backend=None, unix_user="")
    audit.delete(backend, by=by)


def _merge(backend: Backend, *, by: User | None, now: datetime | None) -> None:
    assert backend.cluster
    mappings_merge(backend)
    audit.announce(backend.cluster, by=by, now=now, fields=["accounts"])


def _refuse_taken_name(connection: Connection) -> None:
    ours = [part for part in (connection.cluster, connection.backend) if part and part.pk]
    stored = {each.name: each.record in ours for each in all_connections()}
    if not stored.get(connection.name):
        for name, is_ours in stored.items():
            if not is_ours and appearance(name) == appearance(connection.name):
                raise ValidationError({"name": f"Another connection is called “{name}”."})


def _pools_at(cluster: Cluster, backend: Backend, pools: Collection[Pool]) -> Collection[Pool]:
    if not (pools or backend.pk):
        return list(own_pools().filter(site=cluster.site, backend=None))
    for pool in pools:
        if pool.site_id != cluster.site_id and not (backend.pk and pool.backend_id == backend.pk):
            raise ValidationError({"pools": f"{pool} is not at {cluster.site}."})
    return pools


def _site_named(name: str, by: User | None) -> Site:
    if site := own_sites().filter(name__iexact=name, cluster=None).first():
        return site
    try:
        return audit.save(Site(name=name), by=by)
    except ValidationError:
        raise ValidationError({"site": f"A site called “{name}” is in use. Choose another name."}) from None


def _default_team(site: Site, by: User | None) -> Team:
    team = Team.objects.filter(name__iexact=DEFAULT_TEAM).first()
    return team or audit.save(Team(name=DEFAULT_TEAM, home_site=site), by=by)


def _root_at(location: str, by: User | None) -> StorageRoot:
    if not location:
        raise ValidationError({"root": "Launched jobs need a place for their files."})
    try:
        root = StorageRoot.objects.filter(location=clean_location(location)).first()
        return root or audit.save(StorageRoot(location=location), by=by)
    except ValueError as error:
        raise ValidationError({"root": str(error)}) from None
    except ValidationError as error:
        raise ValidationError({"root": error.messages}) from None
