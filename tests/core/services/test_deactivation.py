"""What a user held when they were deactivated stays void after they are reactivated."""

import pytest
from django.test import Client
from django.urls import reverse

from core.models import ApiToken, ChangeRecord, Delivery, User
from core.services.tokens import token_create
from tests.company import fresh

PASSWORD = "a long passphrase"


def by_form(company, is_active):
    form = {"username": "planner", "email": "p@example.org", "role": "planner"}
    form |= {"is_active": "on"} if is_active else {}
    company.browser(company.admin).post(f"/settings/users/{company.planner.pk}/", form)


def by_api(company, is_active):
    company.api(company.admin).patch(f"/api/v1/users/{company.planner.pk}/", {"is_active": is_active})


def by_sql_and_api(company, is_active):
    """As for a user whom an earlier release deactivated."""
    if is_active:
        by_api(company, is_active)
    else:
        User.objects.filter(username="planner").update(is_active=False)


@pytest.mark.parametrize("switch", [by_form, by_api, by_sql_and_api])
def test_reactivation_revives_no_session_token_feed_or_reset_link(company, settings, switch):
    settings.SENDS_EMAIL = True
    company.planner.email = "p@example.org"
    company.planner.set_password(PASSWORD)
    company.planner.save()
    browser, api, other = (
        company.browser(company.planner),
        company.api(company.planner),
        company.api(company.lead),
    )
    feed = token_create(company.planner, name="feed", scope=ApiToken.Scope.CALENDAR)
    Client().post("/sign-in/reset/", {"email": "p@example.org"})
    (link,) = (word for word in Delivery.objects.get().body.split() if word.startswith("http"))

    def working():
        return {
            "session": browser.get("/account/").status_code == 200,
            "token": api.get("/api/v1/users/me/").status_code == 200,
            "feed": Client().get(reverse("feed", args=[feed])).status_code == 200,
            "link": Client().get(link.removeprefix(settings.BASE_URL)).status_code == 302,
        }

    assert all(working().values())
    for is_active in (False, True):
        switch(company, is_active)
        assert fresh(company.planner).is_active == is_active
    assert working() == dict.fromkeys(("session", "token", "feed", "link"), False)
    assert ChangeRecord.objects.filter(action="revoked", user=company.admin).count() == 2
    assert other.get("/api/v1/users/me/").status_code == 200
    browser.post("/sign-in/", {"username": "planner", "password": PASSWORD})
    assert working()["session"]


def test_another_edit_ends_nothing(company):
    browser, api = company.browser(company.planner), company.api(company.planner)
    by_form(company, is_active=True)
    assert fresh(company.planner).email == "p@example.org"
    assert [each.get("/api/v1/users/me/").status_code for each in (browser, api)] == [200, 200]
