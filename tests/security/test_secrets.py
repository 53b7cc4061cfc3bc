"""Channel addresses and links that sign someone in are neither stored nor shown in the clear."""

import logging

import pytest
from django.db import connection
from django.test import Client
from django.urls import reverse
from django.utils import timezone

from core.models import ApiToken, Channel, Delivery
from core.services.notifications import Message, deliver_due, notify
from core.services.tokens import token_create
from tests.company import fresh
from tests.core.services.test_notifications import webhook  # noqa: F401

SECRET = "hunter2hunter2"


def database():
    with connection.cursor() as cursor:
        tables = connection.introspection.table_names()
        return str([cursor.execute(f'SELECT * FROM "{name}"').fetchall() for name in tables])


@pytest.fixture
def channel(company, webhook):  # noqa: F811
    address = f"json://127.0.0.1:{webhook.server_port}/{SECRET}"
    company.api(company.admin).post(
        "/api/v1/channels/", {"name": "chat", "address": address}, headers={"Idempotency-Key": "1"}
    )
    return Channel.objects.get()


def send():
    notify([Message("digest", "/")], now=timezone.now())
    deliver_due(now=timezone.now())


def test_an_address_is_not_in_the_database(channel):
    assert SECRET in channel.address and SECRET not in database()


def test_no_page_or_answer_shows_an_address(company, channel):
    browser, edit = company.browser(company.admin), f"/settings/channels/{channel.pk}/"
    paths = (edit, "/settings/channels/", "/settings/changes.csv", "/api/v1/channels/", "/api/v1/changes/")
    answers = [browser.get(path) for path in paths]
    answers.append(browser.post(edit, {"name": "chat", "address": f"nonsense://{SECRET}"}))
    for answer in answers:
        text = answer.getvalue().decode()
        assert "chat" in text and SECRET not in text


def test_the_form_keeps_the_address_unless_another_is_typed(company, channel):
    browser, edit = company.browser(company.admin), f"/settings/channels/{channel.pk}/"
    browser.post(edit, {"name": "room", "address": ""})
    assert (fresh(channel).name, fresh(channel).address) == ("room", channel.address)
    browser.post(edit, {"name": "room", "address": "json://127.0.0.1:9/"})
    assert fresh(channel).address == "json://127.0.0.1:9/"
    assert "address" in browser.post("/settings/channels/add/", {"name": "new"}).context["form"].errors


def test_no_log_level_shows_an_address(company, channel, webhook, caplog):  # noqa: F811
    caplog.set_level(logging.DEBUG)
    webhook.status = 500
    send()
    mistyped = {"name": "other", "address": f"slack://{SECRET}!/b/c"}
    assert company.api(company.admin).post("/api/v1/channels/", mistyped).status_code == 400
    assert "Could not notify chat" in caplog.text
    assert SECRET not in caplog.text + fresh(channel).last_error


def test_under_another_key_the_channel_says_so_and_loses_nothing(company, channel, webhook, settings):  # noqa: F811
    first, settings.SECRET_KEY = settings.SECRET_KEY, "another"
    send()
    assert "another secret key" in fresh(channel).last_error
    answer = company.api(company.admin).patch(f"/api/v1/channels/{channel.pk}/", {"name": "room"})
    assert "another secret key" in answer.json()["errors"]["address"][0]
    settings.SECRET_KEY = first
    send()
    assert (len(webhook.bodies), fresh(channel).last_error) == (1, "")


def test_a_reset_link_that_waits_to_be_mailed_is_not_in_the_database(company, client, settings):
    settings.SENDS_EMAIL = True
    company.lead.email = "lead@example.org"
    company.lead.set_password("a long passphrase")
    company.lead.save()
    client.post("/sign-in/reset/", {"email": "lead@example.org"})
    assert "/sign-in/reset/" in Delivery.objects.get().body and "/sign-in/reset/" not in database()


def test_a_failing_calendar_feed_does_not_log_its_address(company, monkeypatch, caplog):
    secret = token_create(company.planner, name="feed", scope=ApiToken.Scope.CALENDAR)
    monkeypatch.setattr("core.services.tokens.token_find", None)
    answer = Client(raise_request_exception=False).get(reverse("feed", args=[secret]))
    assert answer.status_code == 500 and "Internal Server Error" in caplog.text and secret not in caplog.text
