"""From exporter text and Prometheus to runs."""

import json
import threading
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.utils import timezone

from fleet.metrics.readings import ENGINE, MEMORY, POWER, UTILIZATION, Labels
from fleet.models import Backend, Cluster, Node, StorageRoot
from planner.models import Launch, Meter, MetricSource, Rental, SchedulerJob, UseDay
from planner.tasks import poll_metrics
from tests.company import fresh, local
from tests.planner.usage.measuring import node, ran, rented_pool, scrapes, use_for


def figures(report):
    assert not report["errors"]
    return [(row["compute_percent"], row["memory_gb"], row["power_watts"]) for row in report["records"]]


def test_both_samples_import_with_the_right_units_and_only_once(company, take, shared):
    files = [shared / "traces" / "metrics" / f"dcgm_{name}.prom" for name in ("t4", "a100_mig")]
    t4, a100 = (take("metrics", file) for file in files)
    assert (t4["rows"], figures(t4)) == (16, [(0, 0, 8.969)])
    assert (a100["rows"], figures(a100)) == (20, [(99.563, 4.7314, 409.692), (99.5687, None, None)])
    assert a100["records"][1]["profile"] == "1g.5gb"
    company.go_to("11:00")
    export = company.browser(company.planner).get("/files/metrics/export.csv").content
    assert [take("metrics", file)["summary"]["unchanged"] for file in (*files, export)] == [1, 2, 3]
    # The split GPU counts through its instance alone.
    assert UseDay.objects.get().measured_hours == pytest.approx((1 + 1 / 7) / 12)


def test_metrics_come_in_through_the_files_page_and_the_api_from_planners_only(company):
    def form(text, **more):
        return {"kind": "metrics", "file": SimpleUploadedFile("node.prom", text.encode()), **more}

    ran(company, scheduler_id="ml/train")
    early, late = (
        scrapes(*span, [0.5], namespace="ml", pod="train-abcde")
        for span in (("06:00", "07:00"), ("07:00", "08:00"))
    )
    browser, api = company.browser(company.planner), company.api(company.planner)
    page = browser.post("/files/", form(early, site="North")).url
    assert "(by pod)" in browser.get(page).text
    assert not UseDay.objects.exists()
    browser.post(f"{page}apply/")
    made = api.post("/api/v1/uploads/", form(late), format="multipart").json()
    assert api.post(f"/api/v1/uploads/{made['id']}/apply/").json()["state"] == "applied"
    assert use_for(company.lead).total.used_hours == pytest.approx(1)
    assert (
        company.api(company.lead).post("/api/v1/uploads/", form(late), format="multipart").status_code == 403
    )
    for bad in (form(late, site="Nowhere"), form(late[:-40]), form("# HELP x\n"), form("\0\1")):
        assert api.post("/api/v1/uploads/", bad, format="multipart").json()["report"]["errors"]


def test_utilization_is_in_percent_and_a_blank_value_is_no_zero(take):
    lines = [
        f'{UTILIZATION}{{UUID="{gpu}"}} {value}'
        for gpu, value in zip("abc", (40, "NaN", 2**31 - 14), strict=True)
    ]
    assert [row[0] for row in figures(take("metrics", "\r\n".join(lines)))] == [40, None, None]
    assert UseDay.objects.get().measured_hours == pytest.approx(1 / 12)


def test_a_sheet_may_write_its_units(take):
    assert figures(take("metrics", "gpu,compute_percent,memory_gb\na,12.5%,9 GB")) == [(12.5, 9, None)]


def test_damaged_lines_are_named_and_nothing_is_kept(take):
    report = take("metrics", "\n".join(f'{ENGINE}{{UUID="a{end}' for end in ('"} 0.5', '"} 0,5', '",host')))
    assert ([error["row"] for error in report["errors"]], Meter.objects.count()) == ([2, 3], 0)


def test_impossible_lines_are_skipped_and_listed_and_the_rest_is_kept(take):
    lines = [f'{UTILIZATION}{{UUID="a"}} 97', f'{ENGINE}{{UUID="a"}} 50', f'{POWER}{{UUID="a"}} -3']
    endings = ("2619", "-1", "-Inf", "5 12", "5 4000000000000")
    lines += [f'{UTILIZATION}{{UUID="b"}} {ending}' for ending in endings]
    lines += [f'{UTILIZATION}{{device="x"}} 5', f'{UTILIZATION}{{UUID="c",GPU_I_ID="1"}} 5']
    report = take("metrics", "\n".join(lines))
    assert (figures(report), Meter.objects.count()) == ([(97, None, None)], 1)
    assert sorted(each["row"] for each in report["skipped"]) == list(range(2, 11))
    assert "cannot be 50" in take("metrics", lines[1])["errors"][0]["message"]
    assert take("metrics", "gpu,compute_percent\na,97\nb,2619")["errors"]


def test_names_in_any_case_and_those_of_the_first_exporter(take):
    labels = 'uuid="a",gpu_i_id="1",gpu_i_profile="1g.6gb",modelname="NVIDIA A30",HOSTNAME="n1"'
    lines = [f"{ENGINE.lower()}{{{labels}}} 0.25", f"{MEMORY.title()}{{{labels}}} 2048"]
    report = take("metrics", "\n".join([*lines, 'dcgm_gpu_utilization{gpu="0",uuid="b"} 40']))
    assert figures(report) == [(25, 2, None), (40, None, None)]
    assert (report["records"][0]["host"], report["records"][0]["profile"]) == ("n1", "1g.6gb")


@pytest.mark.parametrize(
    ("model", "profile", "size"),
    [
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "1g.24gb+gfx", 1 / 4),
        ("NVIDIA H100 NVL", "1g.24gb", 1 / 7),
        ("NVIDIA RTX PRO 5000 Blackwell", "1g.24gb", 1 / 2),
        ("NVIDIA-A30", "2g.12gb", 1 / 2),
        ("", "1g.6gb", 1 / 4),
        ("", "1c.3g.40gb", 1 / 7),
    ],
)
def test_an_instance_is_a_share_of_its_own_cards_slices(model, profile, size):
    assert Labels("a", "1", profile, model).size == size


def test_files_that_overlap_count_each_moment_once(company, take):
    ran(company, scheduler_id="ml/train")
    for start, end in (("07:00", "08:00"), ("06:00", "06:30"), ("06:00", "09:00")):
        take("metrics", scrapes(start, end, [0.5], namespace="ml", pod="train-x7k2p"))
    total = use_for(company.lead).total
    assert (total.measured_hours, total.used_hours) == pytest.approx((3, 1.5))
    assert len(Meter.objects.get().spans) == 2


def test_readings_find_their_runs_and_doubt_finds_none(company, take):
    nodes = [node(company, index) for index in range(5)]
    cluster = Cluster.objects.create(name="c", site=company.north, default_team=company.language)
    seen = {key: ran(company) for key in ("ml/train", "ml/pod/bare", "4711")}
    seen["ml/sliced"] = ran(company, slice="time-4", gpu_share=0.25)
    seen["ml/mig"] = ran(company, slice="1g.10gb", gpu_share=1 / 7)
    SchedulerJob.objects.bulk_create(
        SchedulerJob(cluster=cluster, key=key, job=run.job) for key, run in seen.items()
    )
    launched = ran(company)
    backend = Backend.objects.create(name="b", root=StorageRoot.objects.create(location="/data"))
    Launch.objects.create(
        run=launched, job=launched.job, backend=backend, key="gp-a-1-b", created_at=timezone.now()
    )
    whole, rented = ran(company, gpus=8, nodes=[(nodes[1], 8)]), ran(company, pool=rented_pool())
    ran(company, gpus=4, nodes=[(nodes[2], 4)])
    ran(company, "04:00", "05:00", gpus=8, nodes=[(nodes[3], 8)])
    Rental.objects.create(
        provider=company.cloud.provider, resource_id="i-1", started_at=local("05:00")
    ).runs.add(rented)
    twin = Node.objects.create(
        rack=company.add_pool(company.north, "A100", 8).racks.get(), name=nodes[4].name, num_gpus=8
    )
    ran(company, gpus=8, nodes=[(twin, 8)])
    cases = [
        ({"pod": "gp-a-1-b-0-abcde", "namespace": "any"}, launched),
        ({"pod": "train-abcde", "namespace": "ml"}, seen["ml/train"]),
        ({"pod_name": "bare", "pod_namespace": "ml"}, seen["ml/pod/bare"]),
        (
            {"pod": "x", "namespace": "y", "exported_pod": "train-3-abcde", "exported_namespace": "ml"},
            seen["ml/train"],
        ),
        ({"pod": "mig-abcde", "namespace": "ml", "GPU_I_ID": 7, "GPU_I_PROFILE": "1g.10gb"}, seen["ml/mig"]),
        ({"hpc_job": "4711", "Hostname": nodes[0].name}, seen["4711"]),
        ({"hostname": f"{nodes[1].name}.example.org", "pod": "dcgm-exporter-abcde"}, whole),
        ({"Hostname": "ip-10-0-0-1", "instance_id": "i-1"}, rented),
        ({"pod": "train-abcde", "namespace": "other"}, None),
        ({"pod": "sliced-abcde", "namespace": "ml"}, None),
        ({"hpc_job": "4711", "Hostname": "elsewhere"}, None),
        *(({"Hostname": each.name}, None) for each in nodes[2:]),
    ]
    text = "".join(
        scrapes("07:00", "07:05", [1], prefix=f"{n}-", **labels) for n, (labels, _) in enumerate(cases)
    )
    text += "".join(
        scrapes("07:00", "07:05", [1], pod=pod, namespace="ml") for pod in ("bare", "train-abcde")
    )
    assert [row["run"] for row in take("metrics", text)["records"]] == [
        *(run and run.pk for _, run in cases),
        None,
    ]


def test_old_measurements_are_forgotten_and_not_taken_again(company, take, clock):
    take("metrics", text := scrapes("07:00", "07:10", [1]))
    clock.shift(timedelta(days=92))
    poll_metrics()
    assert take("metrics", text)["summary"]["skipped"] == 2
    assert (UseDay.objects.count(), Meter.objects.count()) == (0, 0)


class FakePrometheus(BaseHTTPRequestHandler):
    def do_GET(self):
        asked = dict(parse_qsl(urlsplit(self.path).query))
        times = range(int(asked["start"]), int(asked["end"]) + 1, int(asked["step"]))
        labels = {"UUID": "GPU-0", "exported_pod": "train-abcde", "exported_namespace": "ml"}
        result = [
            {"metric": labels, "values": [[at, value] for at in times]}
            for metric, value in ((UTILIZATION, "25"), (MEMORY, "2048"))
            if metric in asked["query"]
        ]
        body = self.server.body or json.dumps({"status": "success", "data": {"result": result}})
        self.send_response(200 if self.headers["Authorization"] == "Bearer s3cret" else 401)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def prometheus(company, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "*")
    monkeypatch.setenv("GPUPLAN_PROMETHEUS_MAIN", "s3cret")
    with HTTPServer(("127.0.0.1", 0), FakePrometheus) as server:
        server.body = ""
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        source = {"name": "Main", "url": f"http://127.0.0.1:{server.server_port}", "credential": "bearer"}
        company.api(company.admin).post("/api/v1/metric-sources/", source)
        MetricSource.objects.update(read_until=local("06:00"))
        yield server
        server.shutdown()


def test_prometheus_is_read_on_after_a_gap_and_its_error_shows_meanwhile(company, prometheus):
    ran(company, "06:00", "12:00", scheduler_id="ml/train")
    poll_metrics()
    source = MetricSource.objects.get()
    assert source.read_until == local("09:00")
    prometheus.body = "<html>Bad gateway</html>"
    company.go_to("12:03")
    poll_metrics()
    assert "not from Prometheus" in company.browser(company.planner).get("/efficiency/sources/").text
    prometheus.body = ""
    poll_metrics()
    total = use_for(company.lead).total
    assert (total.coverage, total.used_share, total.peak_memory_gb) == pytest.approx((1, 0.25, 2))
    assert fresh(source).error == ""


@pytest.mark.parametrize(("token", "words"), [("", "Set GPUPLAN_PROMETHEUS_MAIN"), ("wrong", "HTTP 401")])
def test_a_bad_credential_is_explained(prometheus, monkeypatch, token, words):
    monkeypatch.setenv("GPUPLAN_PROMETHEUS_MAIN", token)
    poll_metrics()
    assert words in MetricSource.objects.get().error


def test_a_source_takes_no_password_and_no_query(company):
    api = company.api(company.admin)
    for fields in ({"url": "http://me:pw@127.0.0.1"}, {"url": "127.0.0.1:9090"}, {"matchers": "a} or up{"}):
        source = {"name": "x", "url": "http://127.0.0.1", **fields}
        assert api.post("/api/v1/metric-sources/", source).status_code == 400
