"""Hostile names in charts, spreadsheets and manifests. The walk of all routes looks for them in pages."""

import csv
import io
import re
import shlex

import openpyxl
import yaml

from core.imports.importers import IMPORTERS
from planner.models import Job
from tests.offline_pages import serve_pages
from tests.security.world import HOSTILE, PROGRAM, SECRET_NAME

MONTH = "?month=2026-02&first_day=2026-02-01&last_day=2026-03-03&by=team"
# Hovers over the first points of each trace, and returns what the charts then show and link to.
LOOK = """() => {
  const charts = [...document.querySelectorAll(".js-plotly-plot")], hovers = [];
  for (const chart of charts) {
    chart.data.forEach((trace, curveNumber) => {
      Plotly.Fx.unhover(chart);
      Plotly.Fx.hover(chart, [{ curveNumber, pointNumber: trace.type === "heatmap" ? [0, 0] : 0 }]);
      hovers.push(chart.querySelector(".hoverlayer").textContent);
    });
  }
  return {
    given: JSON.stringify(charts.map((chart) => [chart.data, chart.layout])),
    hovers: hovers.join(" "),
    labels: [...document.querySelectorAll(".main-svg text")].map((text) => text.textContent).join(" "),
    made: document.querySelectorAll("x-evil, a[*|href*='//x.t']").length,
  };
}"""


def files_of(world, browser):
    """Every spreadsheet that a page links to, and every export."""
    pages = [f"/reports/{name}/{MONTH}" for name in ("month", "spend", "chargeback", "deferral", "forecast")]
    pages += ["/", f"/bills/{world.ids['bills']}/", "/settings/changes/"]
    links = {f"/files/{kind}/export.{end}" for kind in IMPORTERS for end in ("csv", "xlsx")}
    for page in pages:
        links |= set(re.findall(r'href="(/[^"]*\.(?:csv|xlsx)[^"]*)"', browser.get(page).text))
    return {link: browser.get(link.replace("&amp;", "&")).content for link in links}


def test_no_spreadsheet_holds_a_formula(world):
    with_names = set()
    for link, content in files_of(world, world.company.browser(world.admin)).items():
        if ".xlsx" in link:
            cells = [cell for row in openpyxl.load_workbook(io.BytesIO(content)).active for cell in row]
            assert not [cell.value for cell in cells if cell.data_type == "f"], link
            texts = [str(cell.value) for cell in cells]
        else:
            texts = [cell for row in csv.reader(io.StringIO(content.decode("utf-8-sig"))) for cell in row]
            assert not [text for text in texts if re.match(r"\s*[=+@]|-[^\d.]", text)], link
        if any(HOSTILE in text for text in texts):
            with_names.add(link)
    assert len(with_names) >= 12


def test_a_manifest_keeps_its_shape_whatever_the_job_is_called(world):
    api, name = world.company.api(world.lead), f"{HOSTILE}\n#SBATCH --uid=0\n---\nkind: Secret\n"

    def sent(backend):
        return api.get(f"/api/v1/jobs/{world.job.pk}/launch/?backend={backend}").json()

    Job.objects.filter(pk=world.job.pk).update(name=name, image="i\n#SBATCH --uid=0")
    script = sent("slurm")["script"]
    options, _, program = script.partition("\nset -e\n")
    assert all(re.fullmatch(r"#SBATCH --[\w-]+=[\w.:+-]+", line) for line in options.splitlines()[1:-1])
    assert shlex.split(program) == [
        "export",
        "GPUPLAN_IMAGE=i\n#SBATCH --uid=0",
        "export",
        "GPUPLAN_GPUS=8",
        "echo",
        SECRET_NAME,
        PROGRAM,
    ]
    file = world.company.browser(world.lead).get(f"/jobs/{world.job.pk}/launch/kubernetes/")
    (manifest,) = yaml.safe_load_all(file.text)
    assert manifest == sent("kubernetes")
    assert re.fullmatch(r"[a-z0-9-]{1,63}", manifest["metadata"]["name"])
    assert re.fullmatch(r'attachment; filename="[\w.-]+"', file["Content-Disposition"])
    (container,) = manifest["spec"]["template"]["spec"]["containers"]
    assert container["command"] == ["echo", SECRET_NAME.replace("$", "$$"), PROGRAM]


def test_charts_show_names_as_they_are_in_labels_and_hovers(world, request):
    paths = ["/", "/prices/", f"/plans/{world.ids['plans']}/", f"/bills/{world.ids['bills']}/"]
    paths += [f"/reports/{name}/" for name in ("spend", "chargeback", "forecast")]
    browser = world.company.browser(world.admin)
    pages = {path: browser.get(path + MONTH * path.startswith("/reports")).text for path in paths}

    # Only now, since the database cannot be used while Playwright's loop runs.
    page, shown = request.getfixturevalue("page"), {}
    serve_pages(page, pages)
    for path in paths:
        page.goto(f"http://127.0.0.1:8000{path}")
        page.wait_for_selector(".js-plotly-plot .main-svg", state="attached")
        shown[path] = page.evaluate(LOOK)
        assert not shown[path]["made"] and "<x-evil" not in shown[path]["given"], path
    assert SECRET_NAME in shown["/"]["hovers"]
    for path in ("/prices/", "/reports/spend/", "/reports/chargeback/", "/reports/forecast/"):
        assert HOSTILE in shown[path]["labels"], path
