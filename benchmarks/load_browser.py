"""How long Chromium takes to show the daily plan."""

import shutil

from playwright.sync_api import sync_playwright

from benchmarks.load_client import Row, Visitor

LOADS = 4
# From the start of navigation until every chart is drawn and the frame with them has been painted.
DRAWN = """async () => {
  const frame = () => new Promise(requestAnimationFrame);
  const charts = [...document.querySelectorAll("[data-chart]")];
  const schedule = document.querySelector("[data-chart=schedule]");
  schedule.scrollIntoView({ behavior: "instant" });
  while (!charts.every((chart) => chart.querySelector(".trace, .hm"))) await frame();
  await frame();
  await frame();
  return performance.now() / 1000;
}"""


def drawing(name: str, user: Visitor, *, target: float) -> Row:
    """An earlier load has filled the browser's cache of scripts, and the server's of the day."""
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        raise SystemExit("Chromium is not installed. Leave `drawing` out with --only.")
    only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program, args=[only_loopback, "--no-proxy-server"]
        )
        context = browser.new_context(viewport={"width": 1400, "height": 900})
        context.add_cookies([{"name": "sessionid", "value": user.session, "url": user.address}])
        page, seconds = context.new_page(), []
        user.ask("/").expect()
        for _ in range(1 + LOADS):
            page.goto(f"{user.address}/", wait_until="domcontentloaded", timeout=120_000)
            seconds.append(page.evaluate(DRAWN))
        browser.close()
    return Row(f"{name} drawn in Chromium", seconds[1:], target, f"{seconds[0]:.1f} s in a new browser")
