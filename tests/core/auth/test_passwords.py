"""Against a real mail server on loopback."""

import email.policy
import re
from datetime import timedelta

import pytest
from django.test import Client
from django.utils import timezone

from core.models import ChangeRecord, Delivery, User
from core.services.notifications import deliver_due
from tests.company import fresh

OLD, NEW = "a long passphrase", "another long one"
CHOICE = {"new_password1": NEW, "new_password2": NEW}


@pytest.fixture
def ask(company, mailbox, settings):
    """Asks for a reset, and returns the answer and the links that arrive."""
    settings.BASE_URL = "https://gpuplan.example"
    company.lead.email = "Lead@example.org"
    company.lead.set_password(OLD)
    company.lead.save()

    def ask(address="lead@example.org", **more):
        mailbox.clear()
        answer = Client().post("/sign-in/reset/", {"email": address}, follow=True, **more)
        deliver_due(now=timezone.now())
        letters = [email.message_from_bytes(mail.content, policy=email.policy.default) for mail in mailbox]
        return answer, [re.search(r"http\S+", letter.get_content())[0] for letter in letters]

    return ask


def opened(link, browser):
    return browser.get(link.removeprefix("https://gpuplan.example"), follow=True)


def test_the_link_sets_a_password_once_ends_sessions_and_lifts_a_block(company, ask, client):
    elsewhere = company.browser(company.lead)
    for _ in range(10):
        client.post("/sign-in/", {"username": "lead", "password": "wrong"})
    _, (link,) = ask(HTTP_HOST="localhost")
    assert link.startswith("https://gpuplan.example/sign-in/reset/")
    form = opened(link, client).request["PATH_INFO"]
    assert "too short" in client.post(form, dict.fromkeys(CHOICE, "x")).text
    assert "Your password is set" in client.post(form, CHOICE, follow=True).text
    assert "no longer works" in opened(link, Client()).text
    assert elsewhere.get("/account/").status_code == 302
    assert client.post("/sign-in/", {"username": "lead", "password": NEW}).status_code == 302
    assert ChangeRecord.objects.get(action="password reset").user == company.lead
    kept = str([*ChangeRecord.objects.values(), *Delivery.objects.values()])
    assert NEW not in kept and link.split("/")[-2] not in kept


@pytest.mark.parametrize("change", ["an hour passes", "switched off"])
def test_a_link_stops_working(company, ask, client, change):
    _, (link,) = ask()
    if change == "switched off":
        User.objects.filter(username="lead").update(is_active=False)
    else:
        company.clock.shift(timedelta(minutes=61))
    page = opened(link, client)
    client.post(page.request["PATH_INFO"], CHOICE)
    assert "no longer works" in page.text and fresh(company.lead).check_password(OLD)


def test_the_answer_does_not_tell_who_has_an_account(company, ask):
    User.objects.create_user("gone", "gone@example.org", OLD, is_active=False)
    User.objects.create_user("provided", "provided@example.org")
    asked = [ask(f"{name}@example.org") for name in ("lead", "nobody", "gone", "provided")]
    assert [len(links) for _, links in asked] == [1, 0, 0, 0]
    assert len({(answer.status_code, answer.text) for answer, _ in asked}) == 1


def test_a_mailbox_gets_three_letters_an_hour_and_a_caller_twenty_tries(company, ask):
    asked = [ask() for _ in range(21)]
    assert [len(links) for _, links in asked] == [1] * 3 + [0] * 18
    assert [answer.status_code for answer, _ in asked] == [200] * 20 + [429]
    assert ask("x@example.org", REMOTE_ADDR="127.0.0.2")[0].status_code == 200
    company.clock.shift(timedelta(minutes=61))
    assert len(ask()[1]) == 1


def test_without_a_mail_server_the_page_says_what_to_do(ask, settings):
    settings.SENDS_EMAIL = False
    answer, links = ask()
    assert "gpuplan changepassword NAME" in answer.text and not links


@pytest.mark.parametrize("user", ["MA", "AA", "_w", "OTk5OTk5OTk5OTk5OTk5OTk5OTk5OTk5", "x"])
def test_a_made_up_link_is_refused(company, client, user):
    assert "no longer works" in client.get(f"/sign-in/reset/{user}/a-b/").text


def test_a_stranger_who_keeps_asking_cannot_stop_the_letters(company, ask):
    letters = []
    for _ in range(8):
        letters.append(len(ask()[1]))
        company.clock.shift(timedelta(minutes=11))
    assert letters == [1, 1, 1, 0, 0, 0, 1, 1]
