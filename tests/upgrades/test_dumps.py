"""The databases of earlier releases are migrated, and show what they showed then."""

import json
from decimal import Decimal

import pytest
import time_machine
from django.conf import global_settings
from django.test import Client

from billing.models import Invoice
from billing.models.invoices import stored_file
from core.models import Upload
from fleet.models import Cluster
from gpuplan.backups.archive import open_archive
from gpuplan.backups.restoring import JOB_IDS_SKIPPED
from gpuplan.backups.schema import last_id
from gpuplan.database import is_current
from planner.models import Job, Launch, LaunchRules, Plan, Replay
from tests.upgrades.invented import CLUSTER_TOKEN, LAST_MOMENT, PASSWORD, amounts_shown
from tests.upgrades.make_dump import DUMPS, OLDEST

# The oldest passes through every later migration, so it stands for all on PostgreSQL.
CASES = [*((dump, "sqlite") for dump in sorted(DUMPS.glob("*.zip"))), (OLDEST, "postgresql")]
# Migrations add to these, and so does the restore, which stops launches and raises an alarm.
MAY_GROW = (
    *("auth_permission", "django_content_type", "planner_alarm", "planner_replanrequest"),
    *("core_changerecord", "core_notification", "core_delivery"),
)
PAGES = (
    "/ /jobs/ /runs/ /do-next/ /teams/ /launches/ /fleet/ /efficiency/ /prices/ /bills/ /what-if/ /files/ "
    "/reports/chargeback/?month=2026-02 /settings/changes/ /api/v1/plans/current/"
)


@pytest.mark.parametrize(("dump", "vendor"), CASES, ids=lambda each: getattr(each, "stem", each))
def test_a_dump_is_migrated_and_opens(restored, settings, dump, vendor):
    settings.PASSWORD_HASHERS = global_settings.PASSWORD_HASHERS
    place = restored(dump, vendor)
    with time_machine.travel(LAST_MOMENT, tick=False):
        rows = place.rows()
        with open_archive(dump) as archive:
            for name, table in archive.manifest.tables.items():
                added = len(rows[name]) - table.num_rows
                assert added >= 0 if name.startswith(MAY_GROW) else added == 0, name
        with place.opened():
            assert is_current()
            assert Cluster.objects.get().token == CLUSTER_TOKEN
            assert LaunchRules.load().is_stopped
            assert last_id(Job) == Job.objects.latest("pk").pk + JOB_IDS_SKIPPED
            browser = Client()
            assert browser.post("/sign-in/", {"username": "admin", "password": PASSWORD}).status_code == 302
            _look_around(browser)
            shown = amounts_shown(browser)
    then = json.loads(dump.with_suffix(".json").read_text())
    assert len(then) > 30
    assert {at: Decimal(shown[at]) for at in then} == {at: Decimal(then[at]) for at in then}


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
