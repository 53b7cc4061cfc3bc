"""The databases and the backup that the release made open whole, and show what they showed then."""

import json
import zipfile
from decimal import Decimal

import pytest
import time_machine
from django.conf import global_settings
from django.db import connection
from django.test import Client

from billing.models import Invoice
from billing.models.invoices import stored_file
from core.models import Channel, Upload
from fleet.models import Account, Cluster, Tenancy
from gpuplan.backups.archive import open_archive
from gpuplan.backups.restoring import JOB_IDS_SKIPPED
from gpuplan.backups.schema import last_id
from gpuplan.database import is_current
from planner.models import Job, Launch, LaunchRules, Plan, Replay
from tests.upgrades.invented import CHANNEL_ADDRESS, CLUSTER_TOKEN, LAST_MOMENT, PASSWORD, amounts_shown
from tests.upgrades.make_dump import DUMPS, OLDEST

VENDORS = ["sqlite", "postgresql"]
# Migrations add to these, and so does the restore, which stops launches and raises an alarm.
MAY_GROW = (
    *("auth_permission", "django_content_type", "planner_alarm", "planner_replanrequest"),
    *("core_changerecord", "core_notification", "core_delivery"),
)
PAGES = (
    "/ /jobs/ /runs/ /do-next/ /teams/ /launches/ /fleet/ /efficiency/ /prices/ /bills/ /what-if/ /files/ "
    "/reports/chargeback/?month=2026-02 /settings/changes/ /api/v1/plans/current/"
)


# Migrations encrypt or correct these. Other tests check their new values.
REWRITTEN = {
    "billing_billrule.effect",
    "core_channel.address",
    "core_delivery.body",
    "planner_plan.rent",
    "billing_reconciliation.spend",
    "django_content_type.model",
}
# They hold nothing of a user's: a mark that a cache is stale, and hashes of lines that are still stored.
DROPPED = {"planner_clock.turn", "billing_batch.sample"}
# The first table's rows have moved into the second.
MERGED = ("fleet_tenancy", "fleet_account")


@pytest.fixture(autouse=True)
def as_released(settings):
    settings.PASSWORD_HASHERS = global_settings.PASSWORD_HASHERS
    with time_machine.travel(LAST_MOMENT, tick=False):
        yield


@pytest.mark.parametrize("vendor", VENDORS)
def test_migrating_the_released_database_keeps_every_value(released, vendor):
    place = released(vendor)
    before = _stored_values(place)
    assert [table for table, cells in before.items() if not cells] == []
    place.run("migrate")
    after, moved = _stored_values(place), before.pop(MERGED[0])
    changed = {
        f"{table}.{column}"
        for table, cells in before.items()
        for (key, column), value in cells.items()
        if after.get(table, {}).get((key, column), "lost") != value
    }
    assert changed - REWRITTEN - DROPPED == set()
    with place.opened():
        columns = ("backend_id", "team_id", "name")
        mappings = {tuple(moved[key, column] for column in columns) for key, _ in moved}
        assert set(Tenancy.objects.values_list(*columns)) == mappings
        _assert_works(DUMPS / f"{vendor}.zip")


@pytest.mark.parametrize("vendor", VENDORS)
def test_the_released_backup_is_restored_whole(restored, vendor):
    place = restored(OLDEST, vendor)
    rows = place.rows()
    with open_archive(OLDEST) as archive:
        tables = dict(archive.manifest.tables)
        mappings = [tables.pop(name).num_rows for name in MERGED]
        for name, table in tables.items():
            added = len(rows[name]) - table.num_rows
            assert added >= 0 if name.startswith(MAY_GROW) else added == 0, name
    with place.opened():
        assert Tenancy.objects.count() == mappings[0] and Account.objects.count() >= mappings[1]
        assert LaunchRules.load().is_stopped
        assert last_id(Job) == Job.objects.latest("pk").pk + JOB_IDS_SKIPPED
        _assert_works(DUMPS / "sqlite.zip")


def _stored_values(place):
    """By table, and then by primary key and column."""
    found = {}
    with place.opened(), connection.cursor() as cursor:
        for table in connection.introspection.table_names():
            key = connection.introspection.get_primary_key_column(cursor, table)
            cursor.execute(f"SELECT * FROM {table}")
            columns = [each[0] for each in cursor.description]
            rows = [dict(zip(columns, row, strict=True)) for row in cursor.fetchall()]
            found[table] = {(row[key], column): row[column] for row in rows for column in columns}
    return found


def _assert_works(data_folder):
    with zipfile.ZipFile(data_folder) as zipped:
        amounts = json.loads(zipped.read("amounts.json"))
        token = zipped.read("token.txt").decode()
    assert is_current()
    assert Cluster.objects.get().token == CLUSTER_TOKEN
    assert Channel.objects.get().address == CHANNEL_ADDRESS
    browser = Client()
    assert browser.get("/api/v1/users/me/", headers={"Authorization": f"Bearer {token}"}).status_code == 200
    assert browser.post("/sign-in/", {"username": "admin", "password": PASSWORD}).status_code == 302
    _look_around(browser)
    shown = amounts_shown(browser)
    assert len(amounts) > 30
    assert {at: Decimal(shown[at]) for at in amounts} == {at: Decimal(amounts[at]) for at in amounts}


def _look_around(browser):
    launch, invoice = Launch.objects.first(), Invoice.objects.get(state="current")
    details = (
        launch,
        launch.job,
        invoice,
        Plan.objects.current(),
        Replay.objects.get(),
        Upload.objects.get(),
    )
    for path in (*PAGES.split(), *(row.get_absolute_url() for row in details)):
        assert browser.get(path, follow=True).status_code == 200, path
    assert "invented-rented" in browser.get("/jobs/").text
    assert b"i-forgotten" in stored_file(invoice.batches.get().source.digest).read_bytes()
