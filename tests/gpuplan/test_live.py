"""The product as it is run: real web server, workers, clock and browser."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from django.urls import resolve, reverse
from playwright.sync_api import expect

from benchmarks.live import serving
from gpuplan.navigation import TABS
from tests.gpuplan.audit import ALL_PAGES, PHONE, faults_at, faults_of

expect.set_options(timeout=60_000)
SIMULATION_MS = 600_000  # Simulations have a low priority, so they crawl beside other tests.


def children(server):
    """Command lines by process id."""
    listing = Path(f"/proc/{server.process.pid}/task/{server.process.pid}/children")
    if not listing.exists():
        pytest.skip("This system has no /proc to list child processes")
    return {
        int(pid): Path(f"/proc/{pid}/cmdline").read_text().split("\0") for pid in listing.read_text().split()
    }


def morning():
    """A time zone in which it is now between nine and ten, so that the demo's day lies mostly ahead."""
    return f"Etc/GMT{-((9 - datetime.now(UTC).hour + 11) % 24 - 11):+d}"


@pytest.fixture(scope="module")
def demo(tmp_path_factory, migrate_sqlite):
    folder = tmp_path_factory.mktemp("demo")
    migrate_sqlite(folder / "home")
    with serving(folder, "--demo", TZ=morning()) as server:
        # The longer search after each event takes both cores.
        server.api("rules/", {"solve_seconds": 1}, method="PATCH")
        server.settled_plan()
        yield server
        assert "Traceback" not in server.log


def sign_in(page, server, role):
    page.goto(server.address)
    page.get_by_role("button", name=role).click()
    page.wait_for_url(lambda url: "sign-in" not in url)


def audit(page):
    """Of the page that a test has reached."""
    size = page.viewport_size
    assert (faults_at(page, [page.url]) if ALL_PAGES else faults_of(page)) == []
    page.set_viewport_size(size)


def test_a_team_lead_submits_a_job_and_watches_it_appear_in_the_plan(demo, page):
    sign_in(page, demo, "Team lead")
    expect(page.locator("h1")).to_have_text("Queue")
    watcher = page.context.new_page()
    watcher.goto(demo.address)

    page.get_by_role("link", name="Submit a job").click()
    page.get_by_label("Experiment").check()
    expect(page.get_by_label("Deadline", exact=True)).to_be_hidden()
    page.get_by_label("Fine-tuning").check()
    page.get_by_label("Name", exact=True).fill("<b>my</b> first job")
    page.get_by_label("GPUs", exact=True).fill("64")
    page.get_by_label("GPU type", exact=True).select_option(label="H100")
    page.get_by_label("Estimated run time").fill("2")
    page.get_by_label("Deadline", exact=True).fill(demo.api("plans/current/")["starts_at"][:10] + "T20:00")
    expect(page.locator("#preview")).to_contain_text("Likely")
    page.get_by_role("button", name="Submit").click()

    expect(page.locator(".why")).to_contain_text("It is being planned")
    page.get_by_role("link", name="Show in the plan").click()
    expect(page.locator("#schedule .annotation-text").last).to_have_text("<b>my</b> first job")
    watcher.bring_to_front()
    watcher.wait_for_function(
        "() => document.querySelector('#schedule script').textContent.includes('first job')"
    )


def test_a_planner_goes_from_a_rack_to_its_job_and_asks_what_if(demo, page):
    sign_in(page, demo, "Capacity planner")
    expect(page.locator(".cover")).to_contain_text("Today is")
    page.get_by_role("link", name="Fleet").click()
    page.get_by_label("Time of day").fill("60")
    expect(page.locator("output")).to_have_text("15:00")
    job = page.locator(".rack a").first
    name = job.get_attribute("title").splitlines()[0]
    job.click()
    expect(page.locator("#schedule .annotation-text").last).to_have_text(name)

    page.get_by_role("link", name="What-if").click()
    page.get_by_label("Lose the site").select_option(label="East")
    page.get_by_role("button", name="Run what-if").click()
    expect(page.get_by_role("row", name="Full cost")).to_contain_text("+€")
    audit(page)

    page.get_by_role("link", name="API").click()
    expect(page.get_by_text("/api/v1/accounts/").first).to_be_visible()


def test_a_cheaper_quote_uploaded_in_the_browser_makes_a_plan_that_uses_it(demo, page, tmp_path):
    # It must not start meanwhile, or it would stay where it is.
    times = {"not_before": 3, "deadline": 9}
    times = {name: (datetime.now(UTC) + timedelta(hours=hours)).isoformat() for name, hours in times.items()}
    job = demo.api(
        "jobs/", {"name": "huge", "team": "vision", "kind": "batch", "gpus": 2048, "hours": 2, **times}
    )
    demo.settled_plan()
    assert demo.api(f"jobs/{job['id']}/")["planned_pool"] == "cloud-on-demand"
    path = tmp_path / "Angebot.csv"
    path.write_text(
        "Angebot für März\n\nAnbieter;Region;GPU;Preis\nBargain;east;H100;0,80 EUR/h\n", encoding="cp1252"
    )
    sign_in(page, demo, "Admin")
    page.get_by_role("link", name="Upload prices").click()
    page.get_by_label("File", exact=True).set_input_files(path)
    page.get_by_role("button", name="Preview").click()
    expect(page.get_by_role("row", name="Bargain")).to_contain_text("0.8")
    audit(page)
    page.get_by_role("button", name="Import").click()
    page.goto(f"{demo.address}/jobs/{job['id']}/")
    expect(page.locator(".figures")).to_contain_text("Bargain east H100 on demand")


def test_an_admin_downloads_the_second_bill_uploads_it_and_disputes_a_machine(demo, page, tmp_path):
    sign_in(page, demo, "Admin")
    page.get_by_role("link", name="Invoices", exact=True).click()
    expect(page.get_by_role("row", name="Example Cloud").first).to_contain_text("Invented")
    with page.expect_download() as bill:
        page.get_by_role("link", name="Download the second invoice").click()
    bill.value.save_as(path := tmp_path / bill.value.suggested_filename)
    page.get_by_role("link", name="Upload an invoice").click()
    page.get_by_label("File", exact=True).set_input_files(path)
    page.get_by_role("button", name="Preview").click()
    page.get_by_role("button", name="Import").click()
    page.get_by_role("link", name="Open Example Nights").click()
    expect(page.locator("#waterfall .annotation-text").first).to_be_visible()

    page.locator("#review").get_by_role("row", name="Charged after release").get_by_role("link").click()
    page.locator("td summary").first.click()
    expect(page.get_by_text("BilledCost").first).to_be_visible()
    page.get_by_label("Comment").fill("We released it")
    page.get_by_role("button", name="Dispute").click()
    expect(page.locator("h1")).to_contain_text("Disputed")
    audit(page)
    page.get_by_role("link", name="Example Nights").click()
    with page.expect_download() as disputes:
        page.get_by_role("link", name="Disputes as CSV").click()
    assert "We released it" in disputes.value.path().read_text()

    page.get_by_role("link", name="Reports").click()
    expect(page.get_by_text("all figures are invented")).to_be_visible()
    expect(page.locator(".js-plotly-plot .bars").first).to_be_attached()
    assert b"/Count 1\n" in page.pdf(format="A4")
    for report in ("Chargeback", "Deferral", "Forecast"):
        page.get_by_role("link", name=report, exact=True).click()
        expect(page.locator(".js-plotly-plot .bars").first).to_be_attached()


def test_a_planner_changes_the_demos_capacity_plan_and_watches_it_finish(demo, page, tmp_path):
    (path := tmp_path / "log.csv").write_text("submit,duration,gpus\n0,86400,8\n0,86400,8\n")
    sign_in(page, demo, "Capacity planner")
    page.goto(f"{demo.address}/capacity/")
    page.get_by_role("link", name="Invented").click()
    page.get_by_role("link", name="Change and ask again").click()
    for noun in ("purchase", "commitment", "team", "project"):
        page.get_by_role("button", name=f"Remove this {noun}").click()
    page.get_by_role("button", name="Add a purchase").click()
    page.get_by_label("GPU type").select_option("H100")
    page.get_by_label("Price per GPU", exact=True).fill("20000")
    page.get_by_label("Job log").set_input_files(path)
    for label, value in {"Own GPUs": "0", "Growth of demand": "0"}.items():
        page.get_by_label(label).fill(value)
    audit(page)
    page.get_by_role("button", name="Find the best plan").click()
    expect(page.locator(".why")).to_contain_text("Buy 16 H100", timeout=SIMULATION_MS)
    expect(page.locator(".js-plotly-plot")).to_have_count(3)
    audit(page)


def test_a_planner_replays_a_log_and_watches_it_finish(demo, page, tmp_path):
    (path := tmp_path / "log.csv").write_text(
        "submit,duration,gpus\n" + "".join(f"{index * 900},7000,8\n" for index in range(20))
    )
    sign_in(page, demo, "Capacity planner")
    page.goto(f"{demo.address}/replays/")
    page.get_by_label("Job log").set_input_files(path)
    page.get_by_label("Own GPUs").fill("32")
    page.get_by_label("Days", exact=True).fill("1")
    page.get_by_role("button", name="Replay").click()
    expect(page.locator(".why")).to_contain_text("backfill", timeout=SIMULATION_MS)
    expect(page.locator(".js-plotly-plot")).to_have_count(2)
    audit(page)


def test_the_keyboard_reaches_search_tables_and_filters_and_keeps_its_place(demo, page):
    sign_in(page, demo, "Capacity planner")
    page.keyboard.press("Tab")
    expect(page.get_by_role("link", name="Skip to the content")).to_be_in_viewport()
    page.locator("#schedule summary").press("Enter")
    job = page.locator("#schedule table a").nth(3)
    job.focus()
    name, shown = job.inner_text(), page.locator("#content").element_handle()
    shown.evaluate("(content) => (content.dataset.plan = 'an older one')")
    shown.wait_for_element_state("hidden")
    expect(page.locator("#schedule a:focus")).to_have_text(name)

    page.keyboard.press("/")
    page.keyboard.type("racks\n")
    page.get_by_role("link", name="Fleet → Racks").press("Enter")
    page.wait_for_url("**/racks/")
    page.keyboard.press("/")
    expect(page.get_by_label("Search this list")).to_be_focused()

    page.set_viewport_size(PHONE)
    expect(page.get_by_role("link", name="Actions")).to_be_hidden()
    page.get_by_role("button", name="Menu").press("Enter")
    page.get_by_role("link", name="Actions").press("Enter")
    page.wait_for_url("**/do-next/")
    page.get_by_label("Hours").focus()
    for _ in range(2):
        page.keyboard.press("ArrowDown")
    page.wait_for_url("**hours=24")
    expect(page.get_by_label("Hours")).to_be_focused()


def test_every_page_is_accessible_and_fits_a_phone(demo, page):
    """The pages that follow from a form are audited in the tests above."""
    paths = [reverse(name) for tabs in TABS.values() for _, name, _ in tabs]
    details = ["/jobs/add/", "/jobs/1/", "/plans/1/", "/teams/1/", "/bills/1/", "/bills/add/", "/account/"]
    if ALL_PAGES:
        paths += [
            f"{path}add/" for path in paths if resolve(path).func.__qualname__ == "RecordPages.show_list"
        ]
        details += [
            "/jobs/1/autoscaling/",
            "/bills/1/machines/",
            "/bills/1/parts/estimate/",
            "/notifications/",
        ]
        details += ["/search/?q=north", "/?week=1", "/efficiency/sharing/add/", "/account/password/"]
    else:  # Pages of one view share a template.
        views = {(view := resolve(path).func).__module__ + view.__qualname__: path for path in paths[::-1]}
        paths = [*views.values(), "/reports/spend/"]
    sign_in(page, demo, "Admin")
    assert faults_at(page, [demo.address + path for path in (*paths, *details)]) == []
