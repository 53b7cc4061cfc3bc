"""Against an OpenID Connect provider on loopback."""

from datetime import timedelta
from urllib.parse import parse_qsl, urlsplit

import pytest
import requests
from django.test import Client
from oidc_provider_mock import run_server_in_thread

from core.auth.oidc import OidcBackend
from core.models import ChangeRecord, User
from tests.company import fresh

VERIFIED = {"email": "planner@example.org", "email_verified": True}


@pytest.fixture(scope="module")
def provider():
    with run_server_in_thread() as server:
        yield f"http://127.0.0.1:{server.server_port}"


@pytest.fixture
def visit(company, provider, settings, monkeypatch):
    """Signs in at the provider. Returns the browser, and the address that it is sent back to."""
    monkeypatch.setenv("AUTHLIB_INSECURE_TRANSPORT", "1")
    settings.OIDC_ISSUER, settings.OIDC_RP_CLIENT_ID, settings.OIDC_RP_CLIENT_SECRET = (
        provider,
        "gpuplan",
        "s",
    )
    User.objects.filter(username="planner").update(email="Planner@example.org")

    def visit(subject="p-1", wanted="/jobs/", **claims):
        requests.put(f"{provider}/users/{subject}", json=claims, timeout=30).raise_for_status()
        browser = Client()
        there = browser.get("/sign-in/oidc/", {"next": wanted}).url
        assert {"nonce", "state", "code_challenge"} <= dict(parse_qsl(urlsplit(there).query)).keys()
        answer = requests.post(there, {"sub": subject}, allow_redirects=False, timeout=30)
        assert answer.is_redirect, answer.text
        back = answer.headers["Location"]
        assert back.startswith(f"{settings.BASE_URL}/sign-in/oidc/callback/")
        return browser, back.removeprefix(settings.BASE_URL)

    return visit


def outcome(browser, back):
    """The name of who is signed in, or else the page that says why not."""
    answer = browser.get(back)
    return browser.get("/api/v1/users/me/").json().get("username") or answer.text


def test_a_verified_address_links_once_and_then_the_subject_decides(company, visit, client):
    assert "Sign in with your company account" in client.get("/sign-in/").text
    browser, back = visit(**VERIFIED)
    assert browser.get(back).url == "/jobs/"
    assert list(ChangeRecord.objects.values_list("action", "label")[:2]) == [
        ("signed in", "planner"),
        ("linked to provider", "planner"),
    ]
    assert outcome(*visit(email="renamed@example.org")) == "planner"
    assert "linked to another person" in outcome(*visit("successor", **VERIFIED))
    form = {"username": "planner", "email": VERIFIED["email"], "role": "planner", "is_active": "on"}
    company.browser(company.admin).post(f"/settings/users/{company.planner.pk}/", form | {"unlink": "on"})
    assert outcome(*visit("successor", **VERIFIED)) == "planner"


def test_who_is_refused_and_why(company, visit, settings):
    settings.OIDC_NEW_USER_DOMAINS = ["example.com"]
    User.objects.exclude(username="planner").update(email="shared@example.org")
    for claims, reason in (
        (VERIFIED | {"email_verified": False}, "has not verified"),
        ({"email": VERIFIED["email"]}, "has not verified"),
        ({}, "no e-mail address"),
        (VERIFIED | {"email": "new@example.org"}, "Ask an admin to add you"),
        (VERIFIED | {"email": "new@notexample.com"}, "Ask an admin to add you"),
        (VERIFIED | {"email": "<b>@example.com"}, "No user can be named &lt;b&gt;"),
        (VERIFIED | {"email": "shared@example.org"}, "Several users"),
    ):
        assert reason in outcome(*visit(**claims)), claims
    assert (User.objects.count(), User.objects.exclude(oidc_identity="").count()) == (3, 0)


def test_a_provider_that_never_says_verified_can_be_trusted(visit, settings):
    settings.OIDC_TRUST_EMAIL = True
    assert "has not verified" in outcome(*visit(**VERIFIED | {"email_verified": False}))
    assert outcome(*visit(email=VERIFIED["email"])) == "planner"


def test_a_listed_domain_gets_a_lead_with_no_team_and_no_password(visit, settings):
    settings.OIDC_NEW_USER_DOMAINS = ["example.org"]
    browser, back = visit(wanted="https://elsewhere.example/", **VERIFIED | {"email": "New@example.org"})
    assert browser.get(browser.get(back).url, follow=True).status_code == 200
    user = User.objects.get(username="new@example.org")
    assert (user.role, user.teams.count(), user.has_usable_password()) == ("lead", 0, False)


def test_an_admin_adds_a_user_without_a_password(company, visit):
    form = {"username": "new", "email": "new@example.org", "role": "planner", "is_active": "on"}
    company.browser(company.admin).post("/settings/users/add/", form)
    assert not User.objects.get(username="new").has_usable_password()
    assert outcome(*visit(**VERIFIED | {"email": "new@example.org"})) == "new"


def test_switching_a_user_off_ends_the_session_and_bars_the_next(visit):
    browser, back = visit(**VERIFIED)
    assert outcome(browser, back) == "planner"
    User.objects.filter(username="planner").update(is_active=False)
    assert browser.get("/account/").status_code == 302
    assert "deactivated" in outcome(*visit(**VERIFIED))


def test_the_way_back_works_once_and_only_in_its_own_browser(visit):
    browser, back = visit(**VERIFIED)
    assert "not begun in this browser" in outcome(Client(), back)
    assert "did not sign you in" in outcome(browser, back.replace("code=", "error="))
    assert "used up" in outcome(browser, back)


@pytest.mark.parametrize("fault", ["Audience", "Issuer", "Expired", "Signature", "Nonce"])
def test_a_faulty_id_token_is_refused(company, visit, settings, monkeypatch, caplog, fault):
    browser, back = visit(**VERIFIED)
    fetch = OidcBackend.get_token

    def spoiled(arrival, payload):
        answer = fetch(arrival, payload)
        if fault == "Audience":
            settings.OIDC_RP_CLIENT_ID = "another-client"
        elif fault == "Issuer":
            arrival.provider["issuer"] += "/another-tenant"
        elif fault == "Expired":
            company.clock.shift(timedelta(hours=2))
        elif fault == "Signature":
            answer["id_token"] = answer["id_token"].rpartition(".")[0] + "." + "A" * 342
        return answer

    monkeypatch.setattr(OidcBackend, "get_token", spoiled)
    if fault == "Nonce":
        session = browser.session
        next(iter(session["oidc_states"].values()))["nonce"] = "another"
        session.save()
    assert "answer is not valid" in outcome(browser, back)
    assert fault in caplog.text and not fresh(company.planner).oidc_identity


def test_a_broken_provider_is_named_and_leaves_the_password_form(visit, settings, client):
    settings.OIDC_ISSUER += "/nothing-here"
    assert client.get("/sign-in/oidc/").status_code == 502
    assert 'name="password"' in client.get("/sign-in/").text


def test_it_is_off_until_an_issuer_is_set(db, client):
    assert [client.get(f"/sign-in/oidc/{end}").status_code for end in ("", "callback/")] == [404, 404]
    assert "/sign-in/oidc/" not in client.get("/sign-in/").text
