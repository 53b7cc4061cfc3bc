import csv
import io
from datetime import timedelta

from django.core.management import call_command

from core.models import ChangeRecord

OLD, NEW = "a long passphrase", "another long one"


def test_sign_ins_and_passwords_are_logged_without_what_was_typed(company, client, monkeypatch):
    ChangeRecord.objects.all().delete()
    monkeypatch.setattr("getpass.getpass", lambda prompt: OLD)
    call_command("changepassword", "lead", stdout=io.StringIO())
    for username, password in ((OLD, "lead"), ("lead", NEW), ("lead", OLD)):
        client.post("/sign-in/", {"username": username, "password": password})
    client.post("/account/password/", {"old_password": OLD, "new_password1": NEW, "new_password2": NEW})
    client.post("/sign-out/")
    call_command("createsuperuser", "--no-input", username="root", email="", stdout=io.StringIO())
    assert list(
        ChangeRecord.objects.order_by("pk").values_list("action", "label", "user__username", "address")
    ) == [
        ("password changed", "lead", None, ""),
        ("sign-in failed", "(unknown)", None, "127.0.0.1"),
        ("sign-in failed", "lead", None, "127.0.0.1"),
        ("signed in", "lead", "lead", "127.0.0.1"),
        ("password changed", "lead", "lead", "127.0.0.1"),
        ("signed out", "lead", "lead", "127.0.0.1"),
        ("added", "root", None, ""),
    ]
    assert not any(word in str(list(ChangeRecord.objects.values())) for word in (OLD, NEW, "md5$"))


def test_addresses_and_tokens_of_records_are_hidden(company):
    api = company.api(company.admin)
    cluster = {
        "kind": "kubernetes",
        "site": "north",
        "default_team": "vision",
        "address": "https://127.0.0.1:9",
    }
    for route, values in (
        ("channels", {"address": "json://127.0.0.1:9/hush"}),
        ("clusters", cluster | {"token": "hush"}),
    ):
        made = api.post(f"/api/v1/{route}/", {"name": "n", **values}).json()
        assert api.delete(f"/api/v1/{route}/{made['id']}/").status_code == 204
    logged = api.get("/api/v1/changes/?user__username=admin").text
    assert logged.count("(hidden)") == 6 and "hush" not in logged


def test_the_page_and_its_file_follow_the_filters(company):
    job = company.submit(name="=tune")
    company.clock.shift(timedelta(hours=15))  # Five past midnight in Berlin, and still Tuesday in UTC.
    company.api(company.lead).patch(f"/api/v1/jobs/{job.pk}/", {"gpus": 16, "deadline": "2026-03-05T12:00"})
    browser = company.browser(company.admin)

    def found(query):
        rows = list(csv.DictReader(io.StringIO(browser.get(f"/settings/changes.csv?{query}").text)))
        assert len(browser.get(f"/settings/changes/?{query}").context["table"].rows) == len(rows)
        return [(row["who"], row["action"], row["name"]) for row in rows]

    added, changed = ("planner", "added", "'=tune"), ("lead", "changed", "'=tune")
    assert found("object_type=job") == found("q=tune") == [changed, added]
    assert found("object_type=job&last_day=2026-03-03") == found("who=planner") == [added]
    assert found("object_type=job&first_day=2026-03-04") == found("action=changed") == [changed]
    assert found("first_day=soon") == []
    assert "gpus: 64 → 16" in browser.get("/settings/changes/").text
