"""What no page may have: a serious axe-core finding, a chart without a table, or more width than a phone.

A page is looked at once, on a phone, with the first rows of its tables. With ALL_PAGES=1 it is looked at
whole and twice: in one theme on a phone, and in the other on a laptop.
"""

import os
from itertools import cycle

from axe_playwright_python.sync_playwright import Axe

ALL_PAGES = bool(os.environ.get("ALL_PAGES"))
THEMES = [("light", "dark"), ("dark", "light")]
LAPTOP, PHONE = {"width": 1366, "height": 768}, {"width": 390, "height": 800}
DRAWN = (
    """() => [...document.querySelectorAll('[data-chart]')].every((chart) => chart.querySelector('svg'))"""
)
# Regions are marked as scrollable after the first layout.
NEXT_FRAME = "() => new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"
# A chart is one image to a screen reader, and has thousands of elements.
LEFT_OUT = ["[data-chart] *", *([] if ALL_PAGES else ["tbody tr:nth-child(n+6)", ".sites > :nth-child(n+2)"])]
BARE_CHARTS = ".card:has([data-chart]):not(:has(table, .chart-table))"


def faults_of(page):
    """Of the page as it is shown."""
    page.wait_for_function(DRAWN)
    page.evaluate(NEXT_FRAME)
    found = Axe().run(page, {"exclude": LEFT_OUT}, {"resultTypes": ["violations"], "preload": False})
    faults = [
        f"{rule['id']}: {node['html'][:150]} {node['failureSummary']}"
        for rule in found.response["violations"]
        if rule["impact"] in ("serious", "critical")
        for node in rule["nodes"][:3]
    ]
    if (width := page.evaluate("document.documentElement.scrollWidth")) > page.viewport_size["width"]:
        faults.append(f"It is {width} pixels wide.")
    if page.locator(BARE_CHARTS).count():
        faults.append("A chart has no table.")
    return [f"{page.url}: {fault}" for fault in faults]


def faults_at(page, addresses):
    faults = []
    for address, themes in zip(addresses, cycle(THEMES)):
        for theme, size in zip(themes, (PHONE, LAPTOP) if ALL_PAGES else (PHONE,), strict=False):
            page.emulate_media(color_scheme=theme)
            page.set_viewport_size(size)
            assert page.goto(address).ok, address
            faults += [f"{theme}, {size['width']}: {fault}" for fault in faults_of(page)]
    return faults
