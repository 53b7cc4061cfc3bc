"""Machines of 8 GPUs that an earlier release stored go on taking jobs of any size."""

from django.db import connections
from django.db.migrations.executor import MigrationExecutor
from django.db.models import F

from fleet.models import Quote


def test_only_stored_servers_get_an_interconnect(released):
    place = released("sqlite")
    with place.opened():
        loader = MigrationExecutor(connections["default"]).loader
        old = loader.project_state(list(loader.applied_migrations)).apps
        quotes = old.get_model("fleet", "Quote").objects
        quotes.update(instance_gpus=4 + 4 * (F("pk") % 2), product="p3.16xlarge")
    place.run("migrate")
    with place.opened():
        assert set(Quote.objects.values_list("instance_gpus", "interconnect")) == {(4, None), (8, True)}
