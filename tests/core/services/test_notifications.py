"""Against a real mail server and a real web server, both on loopback."""

import email.policy
import json
import socket
import threading
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

import apprise
import pytest
from django.utils import timezone

from core.models import Channel, Delivery
from core.services.channels import channel_test
from core.services.notifications import Message, deliver_due, notify
from tests.company import fresh


@pytest.fixture
def webhook(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(server.status)
            self.end_headers()
            self.wfile.write(json.dumps({"ok": True, "result": {}, "description": self.path}).encode())

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies, server.status = [], 200
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_news_reaches_only_the_jobs_team_and_as_one_mail(company, mailbox):
    company.lead.email = "lead@example.org"
    company.lead.save()
    ours = [Message(f"job {number}\nfinished", "/jobs/1/", team_id=company.language.pk) for number in (1, 2)]
    notify([*ours, Message("secret", "/jobs/2/", team_id=company.vision.pk)], now=timezone.now())
    deliver_due(now=timezone.now())
    (mail,) = mailbox
    assert (mail.rcpt_tos, len(company.news())) == (["lead@example.org"], 2)
    assert b"Subject: 2 updates from gpuplan" in mail.content
    assert b"secret" not in mail.content


def test_a_webhook_that_fails_shows_its_error_and_is_tried_again(company, webhook):
    channel = Channel.objects.create(
        name="chat", address=f"json://127.0.0.1:{webhook.server_port}/", team=company.language
    )
    notify([Message("job failed", "/jobs/1/", team_id=company.language.pk)], now=timezone.now())
    webhook.status = 500
    deliver_due(now=timezone.now())
    assert fresh(channel).last_error
    webhook.status = 200
    for _ in range(2):
        deliver_due(now=timezone.now() + timedelta(minutes=1))
    assert [body["title"] for body in webhook.bodies] == ["job failed"] * 2
    assert (fresh(channel).last_error, Delivery.objects.count()) == ("", 0)


def test_only_admins_set_addresses_and_nonsense_is_refused(company):
    channel = {"name": "chat", "address": "nonsense"}
    assert company.api(company.planner).post("/api/v1/channels/", channel).status_code == 403
    assert "address" in company.api(company.admin).post("/api/v1/channels/", channel).json()["errors"]


@pytest.mark.parametrize(
    "gap", ["\r\n", "\n", "\x0b", "\x85", "\u2028", "=?utf-8?q?=0D=0A?=", "=?utf-8?q?=0A?=é"]
)
def test_a_name_adds_no_header_to_a_mail(company, mailbox, gap):
    company.lead.email = "lead@example.org"
    company.lead.save()
    name = f"<b>{gap}Bcc: other@example.org"
    notify([Message(f"job {name}", "/jobs/1/", team_id=company.language.pk)], now=timezone.now())
    deliver_due(now=timezone.now())
    (mail,) = mailbox
    message = email.message_from_bytes(mail.content, policy=email.policy.default)
    assert (mail.rcpt_tos, message["Bcc"], message.get_content_type()) == (
        ["lead@example.org"],
        None,
        "text/plain",
    )
    assert message["Subject"].endswith("Bcc: other@example.org")
    assert len(message["Subject"].splitlines()) == 1


@pytest.mark.parametrize(
    ("address", "field", "limit"),
    [
        (f"discord://{'1' * 18}/{'t' * 64}", "content", 2000),
        ("tgram://123456789:abcdefg_hijklmnop/100", "text", 4096),
    ],
)
def test_a_long_batch_arrives_whole_in_parts_that_fit(company, webhook, monkeypatch, address, field, limit):
    (service,) = apprise.Apprise([address])
    monkeypatch.setattr(type(service), "notify_url", f"http://127.0.0.1:{webhook.server_port}/")
    channel = Channel.objects.create(name="chat", address=address)
    titles = [f"job-{number:03}-{'x' * 60}" for number in range(100)]
    notify([Message(title, "/jobs/1/") for title in titles], now=timezone.now())
    deliver_due(now=timezone.now())
    parts = [body[field] for body in webhook.bodies]
    assert (fresh(channel).last_error, max(map(len, parts)) <= limit) == ("", True)
    assert all(title in "".join(parts) for title in titles)


def test_the_test_button_sends_at_once_and_gives_the_cause_without_the_address(company, webhook, capfd):
    channel = Channel.objects.create(
        name="chat", address=f"json://me:hush@127.0.0.1:{webhook.server_port}/hush"
    )
    browser, path = company.browser(company.admin), f"/channels/{channel.pk}/test/"

    def pressed():
        return browser.post(f"/settings{path}", {"next": "/settings/channels/"}, follow=True).text

    assert f'action="/settings{path}"' in browser.get("/settings/channels/").text
    webhook.status = 404
    page, answer = pressed(), company.api(company.admin).post(f"/api/v1{path}").json()
    assert answer == {"sent": False, "error": "The service refused the message with HTTP 404 (Not Found)."}
    assert "did not reach chat" in page and fresh(channel).last_error == answer["error"]
    assert "hush" not in page + capfd.readouterr().err.replace("POST /hush", "")
    webhook.status = 200
    assert "A test message was sent to chat" in pressed() and not fresh(channel).last_error
    assert company.api(company.planner).post(f"/api/v1{path}").status_code == 403
    assert company.browser(company.planner).post(f"/settings{path}").status_code == 403
    assert [body["title"] for body in webhook.bodies] == ["A test from gpuplan"] * 3


def test_a_closed_port_and_a_service_without_tls_are_told_apart(company, webhook):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        causes = {
            f"json://127.0.0.1:{closed.getsockname()[1]}/": "refused the connection",
            f"jsons://127.0.0.1:{webhook.server_port}/": "TLS",
        }
        for address, cause in causes.items():
            assert cause in channel_test(Channel.objects.create(name=cause, address=address))
