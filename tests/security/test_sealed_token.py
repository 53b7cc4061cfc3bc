from importlib import import_module

import pytest
from django.apps import apps
from django.core import serializers
from django.db import connection

from fleet.models import Cluster
from tests.company import fresh

TOKEN = "k8s-token"


def in_database():
    with connection.cursor() as cursor:
        cursor.execute("SELECT token FROM fleet_cluster")
        return cursor.fetchone()[0]


@pytest.fixture
def cluster(company):
    place = {"site": company.north, "default_team": company.language, "address": "https://127.0.0.1:9"}
    return Cluster.objects.create(name="k", kind="kubernetes", token=TOKEN, **place)


def test_it_is_sealed_in_the_database_and_in_a_dump(cluster):
    dump = serializers.serialize("json", Cluster.objects.all())
    assert TOKEN not in in_database() + dump
    next(serializers.deserialize("json", dump)).save()
    assert fresh(cluster).token == TOKEN


def test_the_migration_seals_a_token_that_was_plain(cluster):
    with connection.cursor() as cursor:
        cursor.execute("UPDATE fleet_cluster SET token = %s", [TOKEN])
    import_module("fleet.migrations.0005_sealed_tokens").seal_tokens(apps, None)
    assert TOKEN not in in_database() and fresh(cluster).token == TOKEN


def test_another_key_gives_a_clear_message_and_loses_nothing(company, cluster, settings):
    first, settings.SECRET_KEY = settings.SECRET_KEY, "another"
    browser, api = company.browser(company.admin), company.api(company.admin)
    browser.post(f"/fleet/clusters/{cluster.pk}/sync/")
    assert "under another secret key" in browser.get(cluster.get_absolute_url()).text
    route = f"/api/v1/clusters/{cluster.pk}/"
    assert "under another secret key" in api.patch(route, {"name": "n"}).json()["errors"]["token"][0]
    fresh(cluster).save()
    settings.SECRET_KEY = first
    assert fresh(cluster).token == TOKEN
    settings.SECRET_KEY = "another"
    assert api.patch(route, {"token": "new"}).status_code == 200 and fresh(cluster).token == "new"
