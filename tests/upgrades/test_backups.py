"""`gpuplan backup` and `gpuplan restore`, on SQLite and on a real PostgreSQL."""

import errno
import fcntl
import json
import os
import random
import stat
import subprocess
import zipfile
from datetime import UTC, datetime, time
from decimal import Decimal

import pytest
from django.contrib.sessions.models import Session
from django.core.management import CommandError
from django.db import connection
from django.db.models import F, JSONField, Value
from django.utils import timezone

from benchmarks.live import GPUPLAN
from core.models import ChangeRecord, Installation, Team, Upload
from fleet.backends.runner.receipts import LogPart
from fleet.models import Backend, ExchangeRate, Pool, SpotHistory
from gpuplan import home
from gpuplan.backups import archive, files, schema, writing
from gpuplan.backups.archive import MANIFEST, member_of
from gpuplan.operations.heartbeat import record_process
from planner.logs.selectors import whole_log
from planner.logs.services import log_receive
from planner.models import Job, Launch, PlanningRules
from tests.upgrades.conftest import Place
from tests.upgrades.invented import CLUSTER_TOKEN
from tests.upgrades.make_dump import OLDEST

HARD_TEXT = "tab\t line\n\r back\\slash \\N \\. %s '\" 冷却 🔥 \u2028"
HARD_JSON = {"text": HARD_TEXT, "big": 2**70, "float": 0.1 + 0.2, "nothing": None, "": [[], {}]}


@pytest.fixture(scope="module")
def source(restored):
    """The invented company with hard values, and without the back ends for which a restore holds launches."""
    place = restored(OLDEST, "sqlite")
    with place.opened():
        Session.objects.all().delete()  # A backup leaves them out.
        Launch.objects.all().delete()
        Pool.objects.update(backend=None)
        Backend.objects.all().delete()
        amounts = ("-1e-40", "123456789012345678901234.123456789012345678901234567890", "1.10")
        for day, amount in enumerate(amounts, 1):
            ExchangeRate.objects.create(day=f"2020-01-0{day}", currency="CHF", per_euro=Decimal(amount))
        SpotHistory.objects.update(packed=bytes(range(256)))
        PlanningRules.objects.update(digest_time=time(7, 0, 0, 1))
        moment = datetime(2026, 10, 25, 0, 59, 59, 999_999, UTC)
        Job.objects.filter(pk=1).update(name=HARD_TEXT, submitted_at=moment, hours=1e-300, work=0.1 + 0.2)
        ChangeRecord.objects.filter(pk=1).update(before=HARD_JSON, after="null", object_id=2**63 - 1)
        Upload.objects.update(report=Value(None, JSONField()))
        Team.objects.create(home_site_id=1, name="Deleted", slug="deleted").delete()
    return place


@pytest.fixture(scope="module")
def backup(source):
    source.run("backup", path := source.folder.parent / "backup.zip")
    return path


@pytest.fixture(scope="module")
def on_postgresql(restored, backup):
    (place := restored(OLDEST, "postgresql")).run("restore", backup, "--replace")
    return place


@pytest.fixture
def embedded(source, tmp_path):
    return source.copy_to(tmp_path / "home")


def assert_restored(place, original):
    rows, last_ids = place.rows(), place.last_ids()
    assert rows["core_changerecord"].pop()["action"] == "restored"
    last_ids["core_changerecord"] -= 1
    for table, expected in original.rows().items():
        assert rows[table] == expected, table
    assert (last_ids, place.files()) == (original.last_ids(), original.files())


def refusal(place, *arguments):
    """Its message, once it is shown to have changed nothing."""
    before = place.rows(), place.files()
    with pytest.raises(CommandError) as raised:
        place.run(*arguments)
    assert (place.rows(), place.files()) == before
    return str(raised.value)


def edited(backup, path, edit):
    """`edit` gets the members by name, with the manifest parsed."""
    with zipfile.ZipFile(backup) as zipped:
        members = {name: zipped.read(name) for name in zipped.namelist()}
    members[MANIFEST] = json.loads(members[MANIFEST])
    edit(members)
    with zipfile.ZipFile(path, "w") as zipped:
        for name, content in members.items():
            zipped.writestr(name, json.dumps(content) if name == MANIFEST else content)
    return path


def with_cell(table, column, value):
    def edit(members):
        first, *rest = members[member_of(table)].splitlines(keepends=True)
        (row := json.loads(first))[members[MANIFEST]["tables"][table]["columns"].index(column)] = value
        members[member_of(table)] = b"".join([json.dumps(row).encode(), b"\n", *rest])

    return edit


def test_every_row_and_file_moves_to_postgresql_and_back_over_other_data(source, on_postgresql, embedded):
    assert_restored(on_postgresql, source)
    assert on_postgresql.last_ids()["core_team"] == 3  # The third was deleted.
    assert {name.split("/")[0] for name in source.files()} == {"secret-key", *archive.FOLDERS}
    on_postgresql.run("backup", back := embedded.folder.parent / "back.zip")

    with embedded.opened():
        Team.objects.update(name=F("slug"))
    for name in ("uploads/other", "secret-key", home.DEMO_MARKER):
        (embedded.folder / name).write_text("other")
    assert "--replace" in refusal(embedded, "restore", back)
    assert "secret key" not in embedded.run("restore", back, "--replace")

    assert_restored(embedded, on_postgresql)
    assert not (embedded.folder / home.DEMO_MARKER).exists()
    assert stat.S_IMODE((embedded.folder / "secret-key").stat().st_mode) == 0o600
    with embedded.opened():
        assert Team.objects.create(home_site_id=1, name="New", slug="new").pk == 4
        assert ExchangeRate.objects.get(day="2020-01-01").per_euro == Decimal("-1e-40")


@pytest.mark.parametrize("place", ["embedded", "on_postgresql"])
def test_a_backup_shows_one_moment_and_keeps_no_writer_waiting(request, place, tmp_path, monkeypatch):
    place, write_files = request.getfixturevalue(place), writing._write_files

    def meanwhile(statement):
        other = place.connect()
        other.cursor().execute(statement)
        other.close()

    def write_after_a_change(zipped):
        meanwhile(
            "INSERT INTO fleet_exchangerate (day, currency, per_euro, id) VALUES ('2030-01-01', 'CHF', 1, 99)"
        )
        return write_files(zipped)

    rates = len(place.rows()["fleet_exchangerate"])
    monkeypatch.setattr(writing, "_write_files", write_after_a_change)
    place.run("backup", path := tmp_path / "backup.zip")
    assert len(place.rows()["fleet_exchangerate"]) == rates + 1
    meanwhile("DELETE FROM fleet_exchangerate WHERE id = 99")
    with archive.open_archive(path) as made:
        assert len(list(made.rows("fleet_exchangerate"))) == rates
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_backup_holds_no_plain_token_draft_or_heartbeat_and_a_demo_is_one_no_more(embedded, tmp_path):
    with embedded.opened():
        record_process(["clock"], 1, is_ready=True, now=timezone.now())
        Installation.objects.update(is_demo=True)
    for name in ("uploads/half.draft", home.DEMO_MARKER):
        (embedded.folder / name).touch()
    embedded.run("backup", path := tmp_path / "backup.zip")
    with archive.open_archive(path) as made:
        assert CLUSTER_TOKEN not in str(list(made.rows("fleet_cluster")))
        assert (list(made.rows("gpuplan_process")), "uploads/half.draft" in made.file_sizes) == ([], False)
    embedded.run("restore", path, "--replace")
    assert home.DEMO_MARKER not in embedded.files()
    assert not embedded.rows()["core_installation"][0]["is_demo"]


def test_a_key_from_the_environment_stays_there_and_another_is_warned_of(embedded, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUPLAN_SECRET_KEY", "invented")
    embedded.run("backup", path := tmp_path / "backup.zip")
    (embedded.folder / "secret-key").write_text("other")
    assert "under another secret key" in embedded.run("restore", path, "--replace")
    assert embedded.files()["secret-key"] == b"other"


def test_a_failed_backup_leaves_the_earlier_one_and_no_draft(embedded, tmp_path, monkeypatch):
    def fill_the_disk(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (folder := tmp_path / "backups").mkdir()
    embedded.run("backup", path := folder / "nightly.zip")
    earlier = path.read_bytes()
    monkeypatch.setattr(writing, "_write_table", fill_the_disk)
    assert refusal(embedded, "backup", path) == "No backup was made: No space left on device."
    assert (list(folder.iterdir()), path.read_bytes()) == ([path], earlier)


def test_a_backup_needs_an_installation_and_overwrites_only_backups(embedded, tmp_path):
    assert "is not a backup" in refusal(embedded, "backup", embedded.folder / home.DATABASE_FILE)
    assert "No such file or directory" in refusal(embedded, "backup", tmp_path / "missing" / "backup.zip")
    with pytest.raises(CommandError, match="There is no installation"):
        Place(tmp_path / "mistyped").run("backup", tmp_path / "nothing.zip")


def test_restoring_is_refused_while_gpuplan_runs(embedded, on_postgresql, backup):
    with (embedded.folder / "serve.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        assert "gpuplan is running" in refusal(embedded, "restore", backup, "--replace")
    (elsewhere := on_postgresql.connect()).ensure_connection()
    assert "in use, from 127.0.0.1" in refusal(on_postgresql, "restore", backup, "--replace")
    elsewhere.close()


def add_file(name):
    def edit(members):
        members[name] = b"x"
        members[MANIFEST]["num_files"] += 1

    return edit


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda m: m[MANIFEST]["migrations"].append(["core", "9999_later"]), "later release.*9999_later"),
        (lambda m: m[MANIFEST].update(format=2), "later release"),
        (lambda m: m[MANIFEST]["migrations"].remove(["core", "0001_initial"]), "skip core.0001_initial"),
        (lambda m: m[MANIFEST].update(migrations=[]), "tables do not fit"),
        (lambda m: m[MANIFEST].update(tables=[]), "manifest is not in order"),
        (lambda m: m[MANIFEST]["tables"]["core_team"].update(last_id=2**70), "manifest is not in order"),
        (lambda m: m[MANIFEST]["tables"]["core_team"]["columns"].append('"); --'), "columns of core_team"),
        (lambda m: m.pop(MANIFEST), "not a backup of gpuplan"),
        (lambda m: m.pop("tables/core_user.jsonl"), "lacks 'tables/core_user.jsonl'"),
        (lambda m: m.pop("files/secret-key"), r"has \d of its \d files"),
        (lambda m: m.update({"files/secret-key": b"\xff"}), "secret key is not one"),
        (add_file("files/uploads/../../escaped"), "does not belong"),
        (add_file("files/uploads/.."), "does not belong"),
        (add_file("files/demo-day"), "does not belong"),
        (add_file("files/gpuplan.sqlite3"), "does not belong"),
        (
            lambda m: m[MANIFEST]["tables"]["core_team"].update(num_rows=3),
            "core_team does not have the 3 rows",
        ),
    ],
)
def test_a_bad_archive_is_refused_with_its_cause(embedded, backup, tmp_path, edit, cause):
    before = embedded.files()
    with pytest.raises(CommandError, match=cause):
        embedded.run("restore", edited(backup, tmp_path / "bad.zip", edit), "--replace")
    assert embedded.files() == before


def test_no_changed_byte_or_lost_end_goes_unnoticed(backup, tmp_path):
    def read(path):
        with archive.open_archive(path) as opened:
            rows = [list(opened.rows(name)) for name in opened.manifest.tables]
            return opened.manifest, rows, {name: list(opened.blocks(name)) for name in opened.file_sizes}

    whole, right, chance, refused = backup.read_bytes(), read(backup), random.Random(1), 0
    for _ in range(trials := int(os.environ.get("DAMAGE_TRIALS", 60))):
        at = chance.randrange(len(whole))
        rest = (
            bytes([whole[at] ^ 1 << chance.randrange(8)]) + whole[at + 1 :] if chance.random() < 0.9 else b""
        )
        (path := tmp_path / "damaged.zip").write_bytes(whole[:at] + rest)
        try:
            assert read(path) == right  # Such as a changed date of a member.
        except archive.BackupError:
            refused += 1
    assert refused > trials / 2


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        (("fleet_exchangerate", "per_euro", "NaN"), "per_euro in row 1 of fleet_exchangerate"),
        (("planner_job", "gpus", "many"), "gpus in row 1 of planner_job"),
        (("planner_job", "submitted_at", "2026-03-03 09:00"), "it has no time zone"),
        (("planner_job", "environment", "{"), "environment in row 1"),
        (("planner_job", "name", None), "planner_job.name"),
        (("planner_job", "team_id", 99), "points to one that it lacks"),
    ],
)
def test_a_bad_value_is_named(embedded, backup, tmp_path, cell, cause):
    bad = edited(backup, tmp_path / "bad.zip", with_cell(*cell))
    assert cause in refusal(embedded, "restore", bad, "--replace")


@pytest.mark.parametrize(
    ("text", "cause"),
    [("x" * 5000, "planner_job, line 1, column name"), ("a\0b", "bytes, where id is 1")],
    ids=["long", "NUL"],
)
def test_what_only_sqlite_stores_is_named_and_postgresql_keeps_its_data(
    on_postgresql, backup, tmp_path, text, cause
):
    bad = edited(backup, tmp_path / "bad.zip", with_cell("planner_job", "name", text))
    assert cause in refusal(on_postgresql, "restore", bad, "--replace")


@pytest.mark.parametrize("vendor", ["sqlite", "postgresql"])
def test_a_later_releases_tables_are_dropped_and_come_back_if_migrating_fails(
    restored, backup, monkeypatch, vendor
):
    def fail(_):
        raise archive.BackupError(f"Left: {connection.introspection.table_names()}.")

    with (place := restored(OLDEST, vendor)).opened():
        connection.cursor().execute("CREATE TABLE planner_later (job_id bigint REFERENCES planner_job)")
        connection.cursor().execute("CREATE TABLE reports_of_our_own (id integer)")
    monkeypatch.setattr(schema, "migrate_to", fail)
    assert "Left: ['reports_of_our_own']" in refusal(place, "restore", backup, "--replace")


def test_a_failure_at_the_last_step_takes_back_rows_and_files(embedded, backup, monkeypatch):
    def fail(_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    with embedded.opened():
        Team.objects.create(home_site_id=1, name="Other", slug="other")
        Upload.objects.get().path.unlink()
    for name in ("uploads/other", "secret-key", home.DEMO_MARKER):
        (embedded.folder / name).write_text("other")
    monkeypatch.setattr(files, "sync_folder", fail)
    assert "Input/output error" in refusal(embedded, "restore", backup, "--replace")


def test_the_command_says_what_to_do_with_a_broken_database(backup, tmp_path):
    (tmp_path / home.DATABASE_FILE).write_text("Not a database. " * 100)
    variables = {"GPUPLAN_HOME": str(tmp_path), "DJANGO_SETTINGS_MODULE": "gpuplan.settings"}
    done = subprocess.run(
        [*GPUPLAN, "restore", "-"], env=os.environ | variables, input=backup.read_bytes(), capture_output=True
    )
    assert (done.returncode, done.stderr.count(b"\n")) == (1, 1)
    assert f"Move {tmp_path / home.DATABASE_FILE}* away" in done.stderr.decode()


def test_a_jobs_log_moves_to_postgresql_and_goes_on_there(restored, tmp_path):
    def receive(offset, text):
        launch = Launch.objects.exclude(frozen_order=None)[0]
        log_receive(launch, LogPart(0, 1, [(offset, text)]), now=timezone.now())
        return whole_log(launch.job)

    with (source := restored(OLDEST, "sqlite")).opened():
        receive(0, "冷却\n")
    source.run("backup", tmp_path / "backup.zip")
    (target := restored(OLDEST, "postgresql")).run("restore", tmp_path / "backup.zip", "--replace")
    with target.opened():
        assert receive(2, "\n🔥\0\n") == "冷却\n🔥\n"
