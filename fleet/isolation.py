"""Which teams a connection may launch for, and under which names."""

from collections.abc import Iterable
from itertools import chain, count

from core.models import Team
from core.prepared import prepared
from fleet.models import Account, Backend, TeamMapping, TeamPrefix, Tenancy


def identities_at(backend: Backend, cluster_id: int | None) -> dict[int, str]:
    """Return each team's Unix user, namespace, instance profile or volume, except for shared ones."""
    stored = list(prepared(Tenancy).filter(backend__kind=backend.kind).select_related("backend"))
    observed = []
    if backend.rules.uses_cluster_accounts and (cluster_id := cluster_id or backend.cluster_id):
        accounts = Account.objects.filter(cluster=cluster_id).order_by("-name")
        observed = [Tenancy(backend=backend, team_id=each.team_id, name=each.name) for each in accounts]
    known = [*observed, *stored]
    usable = [each for each in observed if _is_private(each, known)]
    chosen = {each.team_id: each for each in (*usable, *stored) if each.backend_id == backend.pk}
    return {team: each.identity for team, each in chosen.items() if _is_private(each, known)}


def identities_of(backend: Backend) -> dict[int, str]:
    """The same, with the cluster that observes its pools."""
    observers = backend.pools.exclude(cluster=None).values_list("cluster", flat=True)
    return identities_at(backend, backend.cluster_id or observers.first())


def _is_private(mapping: TeamMapping, known: Iterable[TeamMapping]) -> bool:
    if mapping.backend is None or mapping.backend.rules.is_reserved(mapping.identity):
        return False
    return bool(mapping.identity) and not any(map(mapping.is_shared_with, known))


def team_prefixes() -> dict[int, str]:
    """Return each team's prefix. A team without one gets its short name, numbered if that is taken."""
    stored = list(prepared(TeamPrefix).values_list("team", "name"))
    prefixes = {team: name for team, name in stored if team}
    taken = {name.lower() for _, name in stored}
    for team, slug in prepared(Team).order_by("pk").values_list("pk", "slug"):
        if team not in prefixes:
            names = chain([slug], (f"{slug}-{number}" for number in count(2)))
            prefixes[team] = next(name for name in names if name.lower() not in taken)
            taken.add(prefixes[team].lower())
    return prefixes


def prefixes_of_others(team_id: int) -> set[str]:
    """Return the other teams' prefixes in lower case, including those of deleted teams."""
    former = TeamPrefix.objects.exclude(team=team_id).values_list("name", flat=True)
    present = (name for team, name in team_prefixes().items() if team != team_id)
    return {name.lower() for name in chain(former, present)}
