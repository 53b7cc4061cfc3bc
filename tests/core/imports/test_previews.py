"""Import uses what is on the preview's screen, and does nothing that the preview has not shown."""

import re
import secrets
from datetime import UTC, datetime, timedelta
from decimal import Decimal

from playwright.sync_api import expect

from benchmarks.live import serving
from core.imports.importers import IMPORTERS
from core.models import Upload
from fleet.models import Quote
from tests.core.imports.test_importers import upload

SET_UP = """
from core.models import Team
from fleet.models import Cluster, Site
north, south = (Site.objects.create(name=name, slug=name, copy_minutes=0) for name in ("North", "South"))
team = Team.objects.create(name="Vision", slug="vision", home_site=north)
for site in (north, south):
    Cluster.objects.create(name=f"Slurm {site}", site=site, default_team=team)
"""
START, END = (f"{datetime.now(UTC) - timedelta(days=2, hours=ago):%Y-%m-%dT%H:%M:%S}" for ago in (2, 1))
# By kind: a file, the field to fill in, its value, and what the imported rows then show.
CASES = {
    "fleet": ("gpu_type,gpus\nH100,16", "site", "South", "South"),
    "quotes": ("gpu_type,price\nH100,2 €", "provider", "Cloudco", "Cloudco"),
    "rates": ("Date,USD,JPY\n03/04/2025,1.1,160", "date_order", "month", "2025-03-04"),
    "jobs": ("name,team,kind,gpus,hours,Titel\nx,vision,training,8,2,tune", "column-name", "Titel", "tune"),
    "metrics": ("gpu,compute_percent,host,Kiste\nGPU-1,12,a,node-7", "column-host", "Kiste", "node-7"),
    "history": (
        "JobID|JobName|User|Account|State|Start|End|AllocTRES\n"
        f"1|past|ann|vision|COMPLETED|{START}|{END}|gres/gpu=8\n",
        "cluster",
        "Slurm South",
        "South",
    ),
    "invoice": (
        "start,description,amount,currency\n2025-02-03,H100,1500,EUR",
        "provider",
        "Cloudco",
        "Cloudco",
    ),
}


def test_every_kind_of_file_has_a_case():
    assert set(CASES) == set(IMPORTERS)


def test_import_uses_what_was_last_typed_for_every_kind_of_file(page, tmp_path):
    def preview(kind, text):
        page.goto(f"{server.address}/files/?kind={kind}")
        page.set_input_files(
            "[type=file]", {"name": "f.csv", "mimeType": "text/csv", "buffer": text.encode()}
        )
        page.get_by_role("button", name="Preview").click()
        page.wait_for_url(re.compile(r"/files/\d+/"))

    def press_import():
        with page.expect_navigation():
            page.get_by_role("button", name="Import").click()
        assert page.locator("h1 .pill").text_content() == "Imported", page.inner_text("main")

    with serving(tmp_path) as server:
        server.run("createadmin", "admin", typed=(password := secrets.token_hex(16)))
        server.run("shell", "-c", SET_UP)
        page.goto(server.address)
        page.fill("[name=username]", "admin")
        page.fill("[name=password]", password)
        page.get_by_role("button", name="Sign in").click()
        page.wait_for_url(lambda url: "sign-in" not in url)
        for kind, (text, name, value, shown) in CASES.items():
            preview(kind, text)
            field = page.locator(f"#options [name={name}]")
            if not field.is_visible():
                page.get_by_text("Column mapping").click()
            (field.select_option if field.evaluate("f => f.tagName") == "SELECT" else field.fill)(value)
            press_import()
            expect(page.locator("main .stack")).to_contain_text(shown)
        preview("invoice", CASES["invoice"][0].replace("1500", "1380"))
        expect(page.locator("#differences")).to_contain_text("120.00")
        page.fill("#options [name=provider]", "Cloudco")
        with page.expect_navigation():
            page.keyboard.press("Enter")
        expect(page.locator("h1 .pill")).to_have_text("Ready to import")
        press_import()
        (invoice,) = server.api("invoices/?state=current")["results"]
        assert Decimal(invoice["total"]) == 1380
        page.goto("about:blank")  # A live page would report the server's end as an error.
        page.goto("about:blank")  # A live page would report the server's end as an error.


def test_what_was_typed_and_has_an_unseen_effect_gives_a_new_preview(company, take):
    def press_import(shown=None, **fields):
        shown = shown or re.search(r'name="shown_report" value="(\w+)"', browser.get(page).text)[1]
        mapping = {f"column-{key}": name for key, name in Upload.objects.get().report["mapping"].items()}
        answer = browser.post(f"{page}apply/", {"shown_report": shown} | mapping | fields, follow=True)
        return answer.text, Upload.objects.get().state, Quote.objects.latest("pk").rate

    take("quotes", "gpu_type,price\nH100,2 €", provider="Kartenhaus")
    browser = company.browser(company.admin)
    fields = {"kind": "quotes", "provider": "Other", "file": upload("gpu_type,price\nH100,3 €")}
    page = browser.post("/files/", fields).url
    text, *outcome = press_import(provider="Other", currency="euros")
    assert ('value="euros"' in text, outcome) == (True, ["ready", 2])
    assert press_import(provider="")[1:] == ("refused", 2)
    assert press_import(provider="Kartenhaus")[1:] == ("ready", 2)
    assert press_import("another tab's", provider="Kartenhaus")[1:] == ("ready", 2)
    assert press_import(provider="Kartenhaus")[1:] == ("applied", 3)
