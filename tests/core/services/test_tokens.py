import io
import re
from datetime import timedelta

import pytest
from django.core.management import CommandError, call_command
from django.test import Client

from core.models import ApiToken, ChangeRecord
from core.services.tokens import token_create


def called_with(secret):
    return Client(headers={"Authorization": f"Bearer {secret}"}).get("/api/v1/users/me/")


def command(*arguments):
    call_command("token", *arguments, stdout=(printed := io.StringIO()))
    return printed.getvalue().strip()


def test_a_token_expires_when_its_owner_chose(company):
    browser = company.browser(company.lead)
    week, lasting = (
        re.search(r"gpt_[\w-]+", browser.post("/account/", {"name": "n", "days": days}).text)[0]
        for days in (7, "")
    )
    company.clock.shift(timedelta(days=7, seconds=-1))
    assert called_with(week).status_code == 200
    company.clock.shift(timedelta(seconds=1))
    assert (called_with(week).status_code, called_with(week).json()["code"]) == (401, "token_expired")
    assert "Expired" in browser.get("/account/").text
    company.clock.shift(timedelta(days=4000))
    assert called_with(lasting).status_code == 200


def test_an_admin_revokes_anyones_token_and_the_log_says_whose(company):
    secret, browser = token_create(company.lead, name="laptop"), company.browser(company.admin)
    browser.post(re.search(r"/settings/tokens/\d+/revoke/", browser.get("/settings/tokens/").text)[0])
    record = ChangeRecord.objects.first()
    assert (record.user, record.action, record.summary) == (company.admin, "revoked", "of: lead")
    assert called_with(secret).status_code == 401


def test_the_api_lists_and_revokes_ones_own_tokens(company):
    api, _ = company.api(company.lead), company.api(company.planner)
    (own,) = api.get("/api/v1/tokens/").json()["results"]
    assert own["user"] == "lead" and "digest" not in own
    assert api.delete(f"/api/v1/tokens/{own['id']}/").status_code == 204
    assert api.get("/api/v1/tokens/").status_code == 401


def test_the_command_makes_lists_and_revokes(company):
    lasting, brief = command("lead"), command("lead", "--days", "1", "--name", "ci")
    company.clock.shift(timedelta(days=1))
    assert [called_with(secret).status_code for secret in (lasting, brief)] == [200, 401]
    listed = [line.split("\t") for line in command("lead", "--list").splitlines()]
    assert [line[1:] for line in listed] == [
        ["ci", "expired 2026-03-04 08:05 UTC"],
        ["Command line", "expires never"],
    ]
    for arguments, cause in (
        (["admin", "--revoke", listed[1][0]], "has no token"),
        (["lead", "--days", "0"], "from 1 to"),
    ):
        with pytest.raises(CommandError, match=cause):
            command(*arguments)
    command("lead", "--revoke", listed[1][0])
    assert (called_with(lasting).status_code, ApiToken.objects.count()) == (401, 1)
