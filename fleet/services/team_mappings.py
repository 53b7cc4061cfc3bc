"""Saving team mappings, so that one entry serves both observing and launching."""

from django.core.exceptions import ValidationError
from django.db import transaction

from core.models import Team, User
from core.services import audit
from fleet.connections import Connection
from fleet.isolation import identities_at
from fleet.models import Backend, TeamMapping
from fleet.models.tenancies import LAUNCHABLE_NAME


@transaction.atomic
def mapping_save(
    mapping: TeamMapping, *, by: User | None, connection: Connection, launches: bool = False
) -> TeamMapping:
    """With `launches`, it replaces the team's mapping for launching. The first usable one needs no flag."""
    backend = connection.backend
    if backend is None:
        if launches:
            raise ValidationError({"launches": f"Switch launching on for {connection} first."})
        mapping.cluster, mapping.backend = connection.cluster, None
        return audit.save(mapping, by=by)
    if mapping.pk is None:
        namespaces_adopt(backend)
    former = backend.tenancies.filter(team=mapping.team_id).exclude(pk=mapping.pk).first()
    if former and launches and connection.cluster:
        mapping.unix_user = mapping.unix_user or former.unix_user
        _stop_launching(former, by=by)
    elif former and mapping.unix_user and connection.cluster:
        fault = f"{mapping.team} is launched as {former.unix_user}. To replace that, use this for launching."
        raise ValidationError({"unix_user": fault})
    is_first = not (former or mapping.backend_id) and _can_launch(mapping, backend)
    if launches or is_first or connection.cluster is None:
        mapping.backend = backend
        return tenancy_save(mapping, by=by)
    if mapping.backend_id:
        mapping.unix_user = ""
    mapping.cluster, mapping.backend = connection.cluster, None
    return audit.save(mapping, by=by)


@transaction.atomic
def tenancy_save(mapping: TeamMapping, *, by: User | None) -> TeamMapping:
    """Save a mapping for launching. It serves observing too, unless its account is another team's there."""
    backend = mapping.backend
    assert backend
    mapping.cluster = backend.cluster if mapping.name else None
    twins = TeamMapping.objects.filter(cluster=mapping.cluster or 0, name=mapping.name)
    if (twin := twins.exclude(pk=mapping.pk).first()) and twin.team_id != mapping.team_id:
        if backend.rules.uses_cluster_accounts:
            fault = f"{twin.team} has this namespace. Teams that share one can read each other's data."
            raise ValidationError({"name": fault})
        mapping.cluster = None  # Teams may share a Slurm account, but its outside jobs have one payer.
    elif twin and not twin.backend_id:
        if mapping.pk:
            twin.delete()
        else:
            mapping.pk, mapping._state.adding = twin.pk, False
    return audit.save(mapping, by=by)


@transaction.atomic
def account_save(mapping: TeamMapping, *, by: User | None) -> TeamMapping:
    """Save a mapping for observing. If the team launches under that name, it is that mapping."""
    if mapping.backend and mapping.backend.cluster_id != mapping.cluster_id:
        raise ValidationError({"cluster": f"{mapping.team} launches under this mapping, so it cannot move."})
    same = TeamMapping.objects.filter(backend__cluster=mapping.cluster, team=mapping.team, name=mapping.name)
    if mapping.pk is None and (launching := same.first()):
        mapping.pk, mapping._state.adding = launching.pk, False
        mapping.backend, mapping.unix_user = launching.backend, launching.unix_user
    return audit.save(mapping, by=by)


@transaction.atomic
def account_remove(mapping: TeamMapping, *, by: User | None) -> None:
    """Stop giving the account's outside jobs to the team. Launches under it go on."""
    if mapping.backend_id is None:
        return audit.delete(mapping, by=by)
    before = audit.values_of(mapping)
    mapping.cluster = None
    mapping.save()
    return audit.announce(
        mapping, by=by, now=None, fields=audit.record(mapping, "changed", by=by, before=before)
    )


def mappings_merge(backend: Backend) -> None:
    """Let the launching mappings of a connection that has begun to observe serve that too.

    An account that several teams have, or that is another team's short name, keeps its payer.
    """
    launching = list(backend.tenancies.exclude(name=""))
    slugs = dict(Team.objects.values_list("slug", "pk"))
    for mapping in launching:
        twin = TeamMapping.objects.filter(cluster=backend.cluster, name=mapping.name).first()
        claims = {each.team_id for each in launching if each.name == mapping.name}
        claims.add(slugs.get(mapping.name, mapping.team_id))
        if twin != mapping and ({twin.team_id} if twin else claims) == {mapping.team_id}:
            if twin:
                twin.delete()
            TeamMapping.objects.filter(pk=mapping.pk).update(cluster=backend.cluster)


def namespaces_adopt(backend: Backend) -> None:
    """Record the observed namespaces that teams are launched in, so that a further one does not move them."""
    if backend.rules.uses_cluster_accounts and backend.cluster:
        chosen = set(backend.tenancies.values_list("team", flat=True))
        for team_id, name in identities_at(backend, backend.cluster_id).items():
            if team_id not in chosen and LAUNCHABLE_NAME.fullmatch(name):
                backend.cluster.accounts.filter(team=team_id, name=name).update(backend=backend)


def _can_launch(mapping: TeamMapping, backend: Backend) -> bool:
    if not backend.rules.uses_cluster_accounts:
        return bool(mapping.unix_user)
    is_usable = LAUNCHABLE_NAME.fullmatch(mapping.name) and not backend.rules.is_reserved(mapping.name)
    return bool(is_usable) and mapping.team_id not in identities_at(backend, backend.cluster_id)


def _stop_launching(mapping: TeamMapping, *, by: User | None) -> None:
    if mapping.cluster_id is None:
        audit.delete(mapping, by=by)
    else:
        mapping.backend, mapping.unix_user = None, ""
        audit.save(mapping, by=by)
