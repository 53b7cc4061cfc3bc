"""The log on a job's page, in Chromium."""

import threading

import httpx
import pytest
from django.db import connections
from playwright.sync_api import expect

from tests.planner.logs.server import Server
from tests.planner.logs.test_logs import ROUTE, part, running

AT_END = "log => log.scrollHeight - log.scrollTop - log.clientHeight < 8"


@pytest.fixture
def launch(company, cloud):
    return running(company, cloud)


@pytest.fixture
def server(company, launch):
    """It has the test's connection to the database, which Playwright's thread cannot use."""

    def serve():
        connections["default"] = database
        server.serve_forever(0.01)

    database = connections["default"]
    database.inc_thread_sharing()
    with Server(company.browser(company.lead)) as server:
        threading.Thread(target=serve, daemon=True).start()
        yield server
        server.shutdown()
    database.dec_thread_sharing()


def test_the_page_follows_the_log_and_keeps_the_readers_place(launch, server, page):
    sent = 0

    def show(text):
        nonlocal sent
        headers = {"Authorization": f"Bearer {launch.token}"}
        httpx.post(server.url + ROUTE, json=part(launch, text, sent), headers=headers, timeout=60)
        sent += len(text)
        expect(log).to_contain_text(text.splitlines()[-1], timeout=60_000)

    page.goto(f"{server.url}/jobs/{launch.job_id}/")
    log = page.locator("#log")
    expect(page.locator("#log-status")).to_have_text("No output has arrived yet.")
    lines = "\n  indented\n" + "".join(f"step {step}\n" for step in range(100)) + "<img src=x> &amp;\n"
    show(lines)
    expect(page.locator("#log-status")).to_have_text("New lines appear as they arrive.")
    assert log.text_content() == lines and log.evaluate(AT_END)

    log.evaluate("log => log.scrollTop = 40")
    page.locator("#content").evaluate("content => content.dataset.plan = 'outdated'")
    expect(page.locator("#content")).not_to_have_attribute("data-plan", "outdated", timeout=60_000)
    show("after a new plan\n")
    assert log.text_content() == lines + "after a new plan\n" and log.evaluate("log => log.scrollTop") == 40
    page.reload()
    assert log.text_content() == lines + "after a new plan\n" and log.evaluate(AT_END)
