"""A cluster and a back end on the same pools become one connection, and no mapping is lost."""

import pytest
from django.db import connection
from django.db.migrations.executor import MigrationExecutor

from fleet.connections import all_connections
from fleet.models import TeamMapping
from planner.clusters.team_mapping import AccountTeams

BEFORE = ("fleet", "0013_stored_servers_keep_large_jobs")
# The team, and its account for launching.
TENANCIES = {
    "same": "same",
    "rival": "claimed",
    "only": "unobserved",
    "a": "shared",
    "b": "shared",
    "c": "only",
    "d": "",
}


def fill(apps):
    def add(model, **values):
        return apps.get_model(model).objects.create(**values)

    site = add("fleet.Site", name="Old", slug="old", copy_minutes=0)
    teams = {name: add("core.Team", name=name, slug=name, home_site=site) for name in TENANCIES}
    cluster = add("fleet.Cluster", name="Old", site=site, default_team=teams["same"])
    root = add("fleet.StorageRoot", location="/old")
    backend = add("fleet.Backend", name="Old launcher", kind="slurm", root=root)
    add("fleet.Backend", name="Old other", kind="slurm", root=root)
    gpu_type = apps.get_model("fleet.GpuType").objects.first()
    add("fleet.Pool", slug="old", site=site, gpu_type=gpu_type, cluster=cluster, backend=backend)
    for team, name in TENANCIES.items():
        add("fleet.Tenancy", backend=backend, team=teams[team], name=name, unix_user=f"u-{team}")
    return {
        name: add("fleet.Account", cluster=cluster, name=name, team=teams["same"]).pk
        for name in ("same", "claimed")
    }


@pytest.mark.parametrize("vendor", ["sqlite", "postgresql"])
def test_both_become_one_connection_with_all_mappings(released, vendor):
    place = released(vendor)
    with place.opened():
        executor = MigrationExecutor(connection)
        account_ids = fill(executor.migrate([BEFORE]).apps)
    place.run("migrate")
    with place.opened():
        joined, other = (each for each in all_connections() if each.name.startswith("Old"))
        assert (joined.name, joined.backend.name, joined.launches) == ("Old", "Old launcher", True)
        assert (other.name, other.cluster) == ("Old other", None)
        launching = joined.backend.tenancies.values_list("team__slug", "name", "unix_user")
        assert set(launching) == {(team, name, f"u-{team}") for team, name in TENANCIES.items()}
        observed = dict(joined.cluster.accounts.values_list("name", "team__slug"))
        assert observed == {"same": "same", "claimed": "same", "unobserved": "only"}
        assert account_ids.items() <= dict(joined.cluster.accounts.values_list("name", "pk")).items()
        assert joined.mappings.count() == len(TENANCIES) + 1
        team = joined.cluster.default_team
        TeamMapping.objects.create(cluster=joined.cluster, name="new", team=team)
        assert AccountTeams.of(joined.cluster).mapped["new"] == team.pk
