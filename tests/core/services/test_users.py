import io

import pytest
from django.core.management import CommandError, call_command
from django.test import Client

from core.models import ApiToken, ChangeRecord, User
from core.services.tokens import token_create
from core.services.users import user_save

PASSWORD = "a long passphrase"


def test_a_token_is_stored_hashed_and_stops_with_its_user(company):
    secret = token_create(company.lead, name="script")
    assert secret not in str(list(ApiToken.objects.values())) + str(list(ChangeRecord.objects.values()))
    client = Client(headers={"Authorization": f"Bearer {secret}"})
    assert client.get("/api/v1/users/me/").json()["username"] == "lead"
    User.objects.filter(username="lead").update(is_active=False)
    assert client.get("/api/v1/users/me/").status_code == 401


def test_a_token_is_shown_once_and_can_be_revoked_by_its_owner_only(company):
    browser = company.browser(company.lead)
    assert "gpt_" in browser.post("/account/", {"name": "laptop"}).text
    assert "gpt_" not in browser.get("/account/").text
    revoke = f"/account/tokens/{ApiToken.objects.get().pk}/revoke/"
    assert company.browser(company.admin).post(revoke).status_code == 404
    browser.post(revoke)
    assert not ApiToken.objects.exists()


def test_the_first_admin_is_made_on_the_command_line_and_can_sign_in(db, monkeypatch, client):
    assert "gpuplan createadmin" in client.get("/sign-in/").text
    monkeypatch.setattr("sys.stdin", io.StringIO("123\n"))
    with pytest.raises(CommandError, match="too short"):
        call_command("createadmin", "root")
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{PASSWORD}\n"))
    call_command("createadmin", "root")
    page = client.post("/sign-in/", {"username": "root", "password": PASSWORD}, follow=True)
    assert "or enter your GPUs in five steps" in page.text


def test_repeated_wrong_passwords_lock_the_name(company, client):
    company.admin.set_password(PASSWORD)
    company.admin.save()
    for _ in range(10):
        client.post("/sign-in/", {"username": "admin", "password": "wrong"})
    assert client.post("/sign-in/", {"username": "admin", "password": PASSWORD}).status_code == 429

    user_save(company.admin, by=None, new_password=(other := f"another {PASSWORD}"))
    assert client.post("/sign-in/", {"username": "admin", "password": other}).status_code == 302


def test_the_last_admin_cannot_be_demoted(company):
    answer = company.api(company.admin).patch(f"/api/v1/users/{company.admin.pk}/", {"role": "lead"})
    assert (answer.status_code, answer.json()["detail"]) == (
        400,
        "This is the only admin. Make another one first.",
    )


def test_changes_are_logged_without_secrets(company):
    company.api(company.admin).patch(
        f"/api/v1/users/{company.lead.pk}/", {"role": "planner", "password": PASSWORD}
    )
    record = ChangeRecord.objects.first()
    assert (record.user, record.before["role"], record.after) == (
        company.admin,
        "lead",
        {"role": "planner", "password": "(hidden)"},
    )


def test_me_gives_the_name_role_and_teams(company):
    answer = company.api(company.person("alice")).get("/api/v1/me/").json()
    assert answer == {"username": "alice", "role": "member", "teams": ["language"]}


def test_a_new_user_is_a_team_lead_unless_told(company):
    api = company.api(company.admin)
    for role in (None, "member", "viewer"):
        values = {"username": f"new-{role}"} | ({"role": role} if role else {})
        assert api.post("/api/v1/users/", values).json()["role"] == (role or "lead")


def test_only_an_admin_sets_a_unix_user_and_never_a_privileged_one(company, monkeypatch):
    monkeypatch.setattr("getpass.getuser", lambda: "gpuplan")
    alice, admin = company.person("alice"), company.api(company.admin)
    path = f"/api/v1/users/{alice.pk}/"
    for wrong in ("root", "gpuplan", "0", "#0", "-u", "a b", "a" * 33):
        assert list(admin.patch(path, {"unix_user": wrong}).json()["errors"]) == ["unix_user"]
    for user in (alice, company.lead, company.planner):
        assert company.api(user).patch(path, {"unix_user": "alice"}).status_code == 403
    assert admin.patch(path, {"unix_user": "alice"}).json()["unix_user"] == "alice"
    form = {"username": "alice", "role": "member", "unix_user": "root"}
    page = company.browser(company.admin).post(f"/settings/users/{alice.pk}/", form)
    assert list(page.context["form"].errors) == ["unix_user"]
