import json
import os
import subprocess
from dataclasses import replace
from decimal import Decimal

import httpx
import pytest

from fleet.backends.errors import NeedsAdmin, NoCapacity, Rejected, Unreachable
from fleet.backends.interface import BackendConfig, Order, Product, Worker, WorkerState
from fleet.backends.runner.embedding import runner_command
from fleet.backends.runpod import client
from fleet.backends.runpod.backend import RunPodBackend
from tests.fleet.backends.fake_runpod import H100, FakeRunPod

KEY, FOREIGN = "gp-ourmark1-7-abc123", "gp-another1-7-abc123"
SETUP = BackendConfig(installation_id="ourmark1")
PRODUCT = Product("H100", 2, "on_demand", H100, "secure cloud")
ORDER = Order(
    KEY, 7, "Train", "vision", PRODUCT, 1, "python train.py", 0, "s3://b/state", "s3://b/out", image="train:1"
)
backend = RunPodBackend(SETUP)


def ordering(**terms):
    return replace(ORDER, product=replace(PRODUCT, **terms))


@pytest.fixture
def runpod(shared):
    with FakeRunPod(shared / "samples" / "runpod-openapi.json") as fake:
        yield fake


def test_launch_sends_what_was_shown_and_reports_what_was_granted(runpod):
    order = replace(ORDER, machines=2, disk_gb=80)
    workers = backend.launch(order)
    assert runpod.created == backend.request(order)["pods"]
    assert [(pod["name"], pod["env"]["GPUPLAN_RANK"]) for pod in runpod.created] == [
        (f"{KEY}-0", "0"),
        (f"{KEY}-1", "1"),
    ]
    started = json.loads(runpod.created[0]["args"])
    assert started["entrypoint"] + started["cmd"] == runner_command()
    assert runpod.created[0]["env"]["GPUPLAN_RUNPOD_URL"] == runpod.url
    assert [(each.key, each.rank, each.state) for each in workers] == [
        (KEY, rank, WorkerState.STARTING) for rank in (0, 1)
    ]
    assert workers[0].product == replace(PRODUCT, gpu_type="")
    assert workers[0].usd_per_hour == Decimal("5.98") == backend.price(PRODUCT)
    assert workers[::-1] == backend.workers()


@pytest.mark.parametrize("fault", [{}, {"status": 502}, {"status": 500, "seconds": 5}])
def test_pod_whose_answer_was_lost_is_adopted_and_not_posted_again(runpod, monkeypatch, fault):
    order = replace(ORDER, machines=3)
    runpod.fail("POST", "/pods", takes_effect=True, skip=1, **fault)
    with monkeypatch.context() as patch, pytest.raises(Unreachable):
        patch.setattr(client, "READ_SECONDS", 1)
        backend.launch(order)
    assert len(runpod.pods) == 2
    assert [worker.rank for worker in backend.launch(order)] == [0, 1, 2]
    assert len(backend.launch(order)) == runpod.calls.count(("POST", "/pods")) == 3


def test_nothing_is_posted_if_the_pods_cannot_be_listed(runpod):
    runpod.fail("GET", "/pods", 503)
    with pytest.raises(Unreachable):
        backend.launch(ORDER)
    assert not runpod.pods


def test_refusal_in_mid_gang_names_the_pods_that_exist(runpod):
    runpod.stock = 5
    with pytest.raises(NoCapacity) as refusal:
        backend.launch(replace(ORDER, machines=3))
    assert [worker.id for worker in refusal.value.made] == list(runpod.pods) and len(runpod.pods) == 2


@pytest.mark.parametrize(
    ("status", "detail", "error"),
    [
        (400, "request could not be processed", NoCapacity),
        (400, "no machine with the required GPUs is available", NoCapacity),
        (400, "exactly one of gpu or cpu must be set", Rejected),
        (401, "expired", NeedsAdmin),
        (403, "access denied", NoCapacity),
        (404, "no such volume", NeedsAdmin),
        (413, "too large", Rejected),
        (422, "bad disk", Rejected),
        (429, "slow down", Unreachable),
        (500, "sorry", Unreachable),
    ],
)
def test_errors_of_a_create_are_told_apart(runpod, status, detail, error):
    runpod.fail("POST", "/pods", status, detail)
    with pytest.raises(error, match=detail):
        backend.launch(ORDER)
    assert runpod.calls.count(("POST", "/pods")) == 1


def test_too_little_credit_is_for_the_admin(runpod):
    runpod.credit = 5
    with pytest.raises(NeedsAdmin, match="an hour's worth"):
        backend.launch(ORDER)


def test_short_rate_limit_is_waited_out_and_a_long_one_is_not(runpod):
    runpod.fail("POST", "/pods", 429, wait=0)
    assert len(backend.launch(ORDER)) == len(runpod.pods) == 1
    runpod.fail("GET", "/pods", 429, wait=600)
    with pytest.raises(Unreachable):
        backend.workers()


def test_no_call_starts_once_the_time_is_used_up(runpod, monkeypatch):
    monkeypatch.setattr(client, "BUDGET_SECONDS", -1)
    with pytest.raises(Unreachable, match="too slowly"):
        backend.launch(ORDER)
    assert not runpod.calls


def test_answer_that_cannot_be_read_is_no_refusal(runpod, monkeypatch):
    monkeypatch.setattr(httpx.Client, "request", lambda *_, **__: httpx.Response(200, text="<html>"))
    with pytest.raises(Unreachable, match="cannot be understood"):
        backend.workers()


def test_key_may_come_from_a_file_and_is_in_no_message(runpod, tmp_path):
    del os.environ["RUNPOD_API_KEY"]
    with pytest.raises(NeedsAdmin, match="no RunPod API key"):
        backend.workers()
    os.environ["RUNPOD_API_KEY_FILE"] = str(file := tmp_path / "key")
    file.write_text(f"{runpod.key}\n")
    assert backend.workers() == []
    assert runpod.key not in json.dumps([backend.request(ORDER), backend.by_hand(ORDER)])
    for wrong in ("rpa_wrong", "rpa_wrong\nline"):
        file.write_text(wrong)
        (finding,) = backend.diagnose()
        assert not finding.is_fine and "rpa_wrong" not in finding.text


def test_listing_is_whole_or_fails(runpod):
    runpod.page_size = 2
    for name in (f"{KEY}-0", f"{FOREIGN}-3", "notebook", f"{KEY}-copy", "no gpu"):
        pod = runpod.add_pod(name)
    del pod["gpu"]
    assert [(each.key, each.rank) for each in backend.workers()] == [("", 0), ("", 0), (FOREIGN, 3), (KEY, 0)]
    runpod.fail("GET", "/pods", 500, skip=1)
    with pytest.raises(Unreachable):
        backend.workers()


def test_only_a_pod_that_costs_nothing_counts_as_stopped(runpod):
    for status in ("TERMINATED", "EXITED", "ERROR", "RUNNING", "STARTING", "PROVISIONING"):
        runpod.add_pod(f"{KEY}-0", status=status)
    states = ["starting", "starting", "running", "exited", "stopped", "gone"]
    assert [worker.state for worker in backend.workers()] == states


@pytest.mark.parametrize(
    ("name", "gpu_type", "gpu_id"),
    [
        ("h100-sxm", "H100", H100),
        ("", "H100", H100),
        ("2x H100 pod", "H100", H100),
        ("big box", "H100", H100),
        ("", "H100 PCIe", "NVIDIA H100 PCIe"),
        ("a100-sxm-80", "A100", "NVIDIA A100-SXM4-80GB"),
        ("rtx-4090", "RTX 4090", "NVIDIA GeForce RTX 4090"),
        ("mi300x", "MI300X", "AMD Instinct MI300X OAM"),
    ],
)
def test_name_from_a_price_list_is_resolved_and_reported_as_ordered(runpod, name, gpu_type, gpu_id):
    backend.launch(ordering(name=name, gpu_type=gpu_type))
    assert runpod.created[0]["gpu"] == {"id": gpu_id, "count": 2}
    assert backend.workers()[0].product.name == (name or gpu_id)


def test_name_that_is_unknown_or_ambiguous_rents_nothing(runpod):
    with pytest.raises(NeedsAdmin, match="40GB, NVIDIA A100-SXM4-80GB"):
        backend.launch(ordering(name="", gpu_type="A100"))
    with pytest.raises(NoCapacity):
        backend.launch(ordering(name="NVIDIA H100 NVL"))
    assert not runpod.pods


@pytest.mark.parametrize(
    ("location", "cloud", "centres", "reported"),
    [
        ("community cloud", "COMMUNITY", None, "community cloud"),
        ("eu-ro-1", "SECURE", ["EU-RO-1"], "eu-ro-1"),
        ("Europe", "SECURE", None, ""),
        ("", "SECURE", None, ""),
    ],
)
def test_location_names_a_cloud_or_a_data_centre(runpod, location, cloud, centres, reported):
    (worker,) = backend.launch(ordering(location=location))
    assert (runpod.created[0]["cloud"], runpod.created[0].get("dataCenterIds")) == (cloud, centres)
    assert worker.product.location == reported


def test_another_grant_than_ordered_shows(runpod):
    runpod.granted = {"gpu": {"id": "NVIDIA H200", "count": 1}, "dataCenterId": "US-TX-3", "cost": 9.1}
    (worker,) = backend.launch(ordering(name="h100-sxm", location="EU-RO-1"))
    assert worker.product == Product("", 1, "on_demand", "NVIDIA H200", "data centre US-TX-3")
    assert worker.usd_per_hour == Decimal("9.1")


def test_price_is_for_what_can_be_had(runpod):
    assert backend.price(replace(PRODUCT, location="community cloud")) == Decimal("5.38")
    for terms in ({"purchase": "spot"}, {"gpus": 9}, {"name": "NVIDIA A100-SXM4-40GB"}):
        with pytest.raises(NoCapacity):
            backend.price(replace(PRODUCT, **terms))
    runpod.stock = 1
    with pytest.raises(NoCapacity, match="in stock"):
        backend.price(PRODUCT)


def test_only_the_teams_own_secrets_are_expanded():
    theft = "{{ RUNPOD_SECRET_speech__hub }}"
    order = replace(ORDER, secrets={"HF_TOKEN": "hub"}, command=f"echo {theft}", environment={"A": theft})
    (pod,) = backend.request(order)["pods"]
    assert pod["env"].pop("HF_TOKEN") == "{{ RUNPOD_SECRET_vision__hub }}"
    assert "{{" not in json.dumps(pod)


@pytest.mark.parametrize(
    "change",
    [
        {"secrets": {"A": "x__hub"}},
        {"secrets": {"GPUPLAN_RUN": "hub"}},
        {"image": ""},
        {"key": FOREIGN},
    ],
)
def test_wrong_order_is_rejected_without_a_call(runpod, change):
    with pytest.raises(Rejected):
        backend.launch(replace(ORDER, **change))
    assert not runpod.calls


@pytest.mark.parametrize(
    ("setup", "change", "mounts", "work"),
    [
        ({}, {}, None, "/workspace"),
        ({}, {"volume_gb": 4}, {"persistent": {"size": 10, "path": "/workspace"}}, "/workspace"),
        ({}, {"keep_disks": True}, {"persistent": {"size": 20, "path": "/workspace"}}, "/workspace"),
        (
            {"volume": "v1", "folder": "/data"},
            {"keep_disks": True},
            {"network": [{"volumeId": "v1", "path": "/data"}]},
            "/data/.work",
        ),
    ],
)
def test_what_is_to_be_kept_lies_on_a_volume(runpod, setup, change, mounts, work):
    RunPodBackend(replace(SETUP, **setup)).launch(replace(ORDER, **change))
    assert (runpod.created[0].get("mounts"), runpod.created[0]["env"]["GPUPLAN_WORK"]) == (mounts, work)


def test_stopping_and_terminating_can_be_repeated(runpod):
    (worker,) = backend.launch(replace(ORDER, keep_disks=True))
    for keep_disks, states in [(True, [WorkerState.STOPPED])] * 2 + [(False, [])] * 2:
        backend.release(worker, keep_disks=keep_disks)
        assert [each.state for each in backend.workers()] == states


def test_broken_pod_is_terminated_unless_that_loses_its_volume(runpod):
    runpod.add_pod(f"{KEY}-0", status="ERROR", mounts={"persistent": {"size": 10, "path": "/workspace"}})
    runpod.add_pod(f"{KEY}-1", status="ERROR")
    without, with_volume = backend.workers()
    backend.release(without, keep_disks=True)
    with pytest.raises(NeedsAdmin, match="still bills"):
        backend.release(with_volume, keep_disks=True)
    assert list(runpod.pods) == [with_volume.id]


def test_pod_without_our_mark_is_never_released(runpod):
    runpod.add_pod(f"{FOREIGN}-0")
    mistaken = Worker(runpod.add_pod("notebook")["id"], KEY, WorkerState.RUNNING)
    for worker in (*backend.workers(), mistaken):
        with pytest.raises(Rejected, match="left alone"):
            backend.release(worker, keep_disks=False)
    assert {method for method, _ in runpod.calls} == {"GET"}


def test_diagnosis_only_reads_and_finds_a_missing_volume(runpod):
    runpod.volumes["v1"] = "EU-RO-1"
    for volume, is_fine in (("v1", True), ("v2", False), ("", False)):
        findings = RunPodBackend(replace(SETUP, volume=volume, folder="/data")).diagnose()
        assert [finding.is_fine for finding in findings] == [True, True, is_fine]
    assert {method for method, _ in runpod.calls} == {"GET"}


def test_file_to_run_by_hand_sends_the_same(runpod, tmp_path):
    order = replace(ORDER, machines=2, command="echo '$(touch here)' `touch here` \\")
    subprocess.run(["sh", "-c", backend.by_hand(order)[1]], check=True, capture_output=True, cwd=tmp_path)
    assert runpod.created == backend.request(order)["pods"]
    assert not list(tmp_path.iterdir())


def test_fake_holds_requests_to_the_openapi_file(runpod):
    body = backend.request(ORDER)["pods"][0] | {"interruptible": True}
    assert httpx.post(f"{runpod.url}/pods", json=body).status_code == 422
    assert "interruptible" in runpod.violations.pop()


def test_members_of_a_cluster_are_listed_on_every_page_and_are_never_ours(runpod):
    runpod.page_size = 1
    for rank in (0, 1):
        runpod.add_pod(f"{KEY}-{rank}", cluster={"id": "c1", "rank": rank})
    workers = backend.workers()
    assert [(each.key, each.usd_per_hour) for each in workers] == [("", Decimal("2.99"))] * 2
    with pytest.raises(Rejected, match="left alone"):
        backend.release(replace(workers[0], key=KEY), keep_disks=False)


def test_stock_is_that_of_the_data_centre_in_which_the_pod_must_be(runpod):
    runpod.centres["EU-RO-1"].remove(H100)
    runpod.volumes["vol"] = "EU-RO-1"
    tied, texas = RunPodBackend(replace(SETUP, volume="vol")), replace(PRODUCT, location="US-TX-3")
    assert backend.price(PRODUCT) == backend.price(texas) == Decimal("5.98")
    for asked, product in ((backend, replace(PRODUCT, location="EU-RO-1")), (tied, PRODUCT)):
        with pytest.raises(NoCapacity, match="in stock in EU-RO-1"):
            asked.price(product)
    with pytest.raises(NeedsAdmin, match="no pod in US-TX-3"):
        tied.price(texas)
