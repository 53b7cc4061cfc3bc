"""Signing in without a password must never open real data, and the demo must never erase any."""

import runpy
import sqlite3
from contextlib import closing
from importlib import import_module
from types import SimpleNamespace

import pytest
from django.apps import apps
from django.core.management import CommandError
from django.utils import timezone

from core.models import Installation, User
from gpuplan import home
from gpuplan.demo.lifecycle import leave_demo, prepare_demo
from gpuplan.settings import base


@pytest.fixture
def marker(tmp_path, settings):
    settings.DATA_FOLDER = tmp_path
    (path := tmp_path / home.DEMO_MARKER).write_text("2026-03-02")
    return path


@pytest.mark.parametrize(
    ("fault", "is_demo"),
    [(None, True), ("no variable", False), ("no marker", False), ("real data", False), ("server", False)],
)
def test_the_variable_the_marker_and_the_database_must_all_agree(marker, monkeypatch, fault, is_demo):
    with closing(sqlite3.connect(marker.parent / home.DATABASE_FILE)) as database:
        flag = int(fault != "real data")
        database.execute(f"CREATE TABLE {Installation._meta.db_table} AS SELECT {flag} AS is_demo")
    monkeypatch.setenv("GPUPLAN_HOME", str(marker.parent))
    monkeypatch.setenv("GPUPLAN_DEMO", "0" if fault == "no variable" else "1")
    monkeypatch.setenv("DATABASE_URL", "postgresql://127.0.0.1:9/real" if fault == "server" else "")
    if fault == "no marker":
        marker.unlink()
    assert runpy.run_path(base.__file__)["DEMO"] is is_demo


def test_a_marker_beside_real_data_does_not_let_the_demo_erase_it(company, marker):
    with pytest.raises(CommandError, match="holds real data"):
        prepare_demo(now=timezone.now())
    assert (User.objects.count(), marker.exists()) == (3, False)


@pytest.mark.parametrize("use", ["serving", "signing in"])
def test_a_demo_that_is_used_in_earnest_is_real_from_then_on(company, marker, use):
    Installation.objects.update(is_demo=True)
    leave_demo() if use == "serving" else company.browser(company.admin)
    assert not Installation.load().is_demo


def test_no_admin_can_declare_the_data_a_demo(company):
    assert company.api(company.admin).patch("/api/v1/installation/", {"is_demo": True}).status_code == 400
    form = {"time_zone": "UTC", "currency": "EUR", "is_demo": "on"}
    assert company.browser(company.admin).post("/settings/installation/", form).status_code == 302
    assert not Installation.load().is_demo


@pytest.mark.parametrize("password", [None, "a long passphrase"])
def test_an_upgrade_knows_an_earlier_demo_from_real_data_with_a_marker(company, marker, password):
    company.admin.set_password(password)
    company.admin.save()
    editor = SimpleNamespace(connection=SimpleNamespace(vendor="sqlite"))
    import_module("core.migrations.0004_sign_in_and_audit").recognize_demo(apps, editor)
    assert Installation.load().is_demo == (password is None)
