"""The schedule and the fleet map, with their outages and reservations."""

import pytest
from playwright.sync_api import expect

from core.models import Team
from fleet.models import Node, Outage, Reservation
from tests.company import local
from tests.offline_pages import serve_pages

# The attributes and values that the vendored plotly.js does not know.
PROBLEMS = """() => [...document.querySelectorAll("[data-chart]")]
  .flatMap((chart) => Plotly.validate(chart.data, chart.layout) ?? [])
  .filter(({ code }) => ["schema", "value"].includes(code))
  .map(({ msg }) => msg)"""


def outage(company, start, end=None, **fields):
    Outage.objects.create(pool=company.pool, starts_at=local(start), ends_at=end and local(end), **fields)


def unavailable_rows(company):
    company.submit(gpus=8)
    company.plan()
    table = company.browser(company.planner).get("/").context["schedule"].table
    return [(title, start, end) for title, _, _, start, end in table[1:] if isinstance(title, str)]


def test_overlapping_outages_count_each_rack_once(company):
    outage(company, "14:00", "16:00", rack=company.pool.racks.get(name="north-h100-01"))
    outage(company, "15:00", "17:00")
    both = "Maintenance: 128 GPUs, racks north-h100-01 and north-h100-02"
    assert unavailable_rows(company) == [
        ("Maintenance: 64 GPUs, rack north-h100-01", "14:00", "15:00"),
        (both, "15:00", "16:00"),
        (both, "16:00", "17:00"),
    ]


def test_a_pool_that_is_down_all_day_keeps_its_lane(company):
    outage(company, "2026-03-02 12:00", kind="failure")
    company.pool.racks.update(added_at=local("2026-03-01 00:00"))
    assert unavailable_rows(company) == [
        ("Failure: 128 GPUs, racks north-h100-01 and north-h100-02", "00:00", "00:00")
    ]


@pytest.fixture
def pages(company):
    first, second = company.pool.racks.order_by("name")
    node = Node.objects.filter(rack=second).first()
    Node.objects.filter(pk=node.pk).update(name="<b>gpu7")
    outage(company, "14:00", "16:00", rack=first)
    outage(company, "12:00", rack=second, node=node, num_gpus=2)
    window = {"starts_at": local("13:00"), "ends_at": local("18:00")}
    Reservation.objects.create(
        pool=company.pool, team=Team.objects.get(slug="language"), num_gpus=16, **window
    )
    company.submit(gpus=8)
    company.plan()
    return {path: company.browser(company.lead).get(path).text for path in ("/", "/fleet/")}


def test_the_schedule_and_the_map_show_what_is_unavailable(pages, page):
    lines = [
        "Maintenance: 64 GPUs, rack north-h100-01",
        "Down or drained: 2 GPUs, node <b>gpu7",
        "Reserved: 16 GPUs, team Language",
    ]
    address = serve_pages(page, pages)
    page.goto(address)
    expect(page.locator("#schedule .bartext")).to_have_text([line.split(": ")[1] for line in lines])
    page.locator("#schedule summary").click()
    expect(page.locator("#schedule tr", has_text="Reserved")).to_contain_text("13:0018:00")

    page.goto(f"{address}fleet/")
    pool = page.locator("[data-pool]").first
    expect(pool.locator(".rack")).to_have_text(["01", "02"])
    expect(pool.locator("li")).to_have_count(0)
    page.get_by_label("Time of day").fill("60")
    expect(pool.locator("li")).to_have_text(lines)
    expect(pool.locator("[data-busy]")).to_have_text("0 of 62 busy")
    expect(pool.locator(".rack:has(.unavailable-drained)")).to_have_attribute(
        "title", "north-h100-02, 2 GPUs down or drained"
    )


def test_a_figure_is_valid_follows_the_theme_and_a_block_leads_to_its_job(pages, page):
    page.goto(serve_pages(page, pages))
    block = page.locator("#schedule .point path").first
    now = page.locator("#schedule .annotation-text")
    expect(now).to_have_css("fill", "rgb(27, 36, 50)")
    assert page.evaluate(PROBLEMS) == []
    page.locator("[data-toggle-theme]").click()
    expect(now).to_have_css("fill", "rgb(238, 241, 246)")
    block.hover(force=True)
    expect(page.locator("#schedule .hovertext")).to_contain_text("8 GPUs of North H100")
    with page.expect_request("**/jobs/*/"):
        block.click(force=True)
