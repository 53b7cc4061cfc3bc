"""From an empty installation to advice, in a browser: a real server beside a real Slurm or Kubernetes."""

import re
import secrets
import sys

import pytest
from playwright.sync_api import expect

from benchmarks.live import serving, wait_for
from tests import kubernetes_objects, schedulers
from tests.kubernetes_objects import QUEUED, a_job, a_pytorch_job, template

slurm_server, kubernetes_server = schedulers.slurm_server, schedulers.kubernetes_server
controllers = kubernetes_objects.controllers
QUOTES = "provider,site,gpu_type,purchase,price,currency\nCloudco,West,H100,on demand,3.00,EUR\n"


@pytest.fixture
def server(page, tmp_path, migrate_sqlite):
    """Its admin is signed in, has entered a price, and has the form for a connection open."""
    migrate_sqlite(tmp_path / "home")
    with serving(tmp_path, no_proxy="127.0.0.1", NO_PROXY="127.0.0.1") as server:
        server.run("createadmin", "admin", typed=(password := secrets.token_hex(16)))
        page.goto(server.address)
        page.fill("[name=username]", "admin")
        page.fill("[name=password]", password)
        page.get_by_role("button", name="Sign in").click()
        page.get_by_role("link", name="Upload prices").click()
        import_file(page, "quotes.csv", QUOTES)
        page.goto(server.address)
        page.get_by_role("link", name="Connect a cluster").click()
        page.fill("[name=name]", "Lab")
        yield server
        page.goto("about:blank")  # A live page would report the server's end as an error.


def import_file(page, name, text):
    page.set_input_files("[type=file]", {"name": name, "mimeType": "text/csv", "buffer": text.encode()})
    page.get_by_role("button", name="Preview").click()
    page.get_by_role("button", name="Import").click()
    expect(page.locator("h1 .pill-applied")).to_be_visible(timeout=60_000)


def open_advice(page, server, name):
    """Opens the page of the waiting job from the ranking."""

    def is_listed():
        page.goto(f"{server.address}/advice/")
        return page.locator("tr", has_text=name).filter(has_text="Compare 2 moves").count()

    wait_for(is_listed, "advice", every=2)
    page.get_by_role("link", name=name, exact=True).click()
    expect(page.locator(".why")).to_contain_text(
        re.compile(r"It will likely start \w.* \d\d:\d\d on Lab H100")
    )


def command_of(page, move):
    row = page.locator("#moves tr", has_text=move)
    row.get_by_text("Commands").click()
    return "\n".join(row.locator("pre").all_inner_texts())


def test_slurm_is_connected_has_its_history_imported_and_gets_advice(page, server, slurm_server):
    slurm, ada = slurm_server, slurm_server.users["vision"].pw_name

    def sbatch(*options):
        as_user = ("sudo", "-n", "-u", ada, "env", f"SLURM_CONF={slurm.environment['SLURM_CONF']}")
        return slurm.run(*as_user, "sbatch", "--parsable", "--chdir=/tmp", "--output=/dev/null", *options)

    def has_state(key, state):
        return lambda: slurm.run("sacct", "-nXPo", "State", "-j", key) == state

    past = sbatch(
        "--gres=gpu:2", "--time=1", "--job-name=earlier", "--comment=project=atlas", "--wrap=sleep 2"
    )
    wait_for(has_state(past, "COMPLETED"), "the earlier job", every=0.5)
    blocker = sbatch("--nodes=3", "--gres=gpu:8", "--time=3-0", "--job-name=pretrain", "--wrap=sleep 900")
    wait_for(has_state(blocker, "RUNNING"), "the blocking job", every=0.5)
    sbatch("--nodes=2", "--gres=gpu:h100:8", "--time=4:00:00", "--job-name=tune", "--wrap=sleep 900")

    page.get_by_role("button", name="Save").click()
    with page.expect_download() as download:
        page.get_by_role("link", name="gpuplan-slurm.py").click()
    download.value.save_as(slurm.folder / "gpuplan-slurm.py")
    page.get_by_role("button", name="Create token").click()
    (slurm.folder / "token").write_text(page.inner_text("#secret"))
    script = (sys.executable, "gpuplan-slurm.py")
    slurm.run(*script, server.address, "token")
    page.goto(page.url)
    expect(page.locator(".figures .card", has_text="Busy GPUs")).to_contain_text("24")

    page.get_by_role("link", name="Import history").click()
    import_file(page, "history.csv", slurm.run(*script, "--history", "1"))
    page.goto(f"{server.address}/jobs/?project=atlas")
    expect(page.locator("tr", has_text="earlier")).to_contain_text(ada)

    open_advice(page, server, "tune")
    expect(page.locator("#moves tr", has_text="Rent Cloudco")).to_contain_text(re.compile(r"€1\d\d"))
    slurm.run("sh", "-c", command_of(page, "Run on 8 GPUs"))
    states = ("squeue", "--name=tune", "-ho", "%T %D")
    wait_for(lambda: slurm.run(*states) == "RUNNING 1", "the job to start as advised", 30, every=0.5)
    slurm.run(*script, server.address, "token")
    page.goto(f"{server.address}/upcoming/")
    expect(page.locator("tr", has_text="tune")).to_contain_text("Running")


def test_kubernetes_is_connected_and_a_job_of_several_pods_gets_advice(page, server, controllers):
    pods = template(8)
    controllers.make_pods(controllers.create(a_pytorch_job("pretrain", pods, 2)), pods, 3)
    limited = a_job("tune", pods, 2, suspend=True, labels=QUEUED | {"gpuplan.io/user": "ada"})
    limited["spec"]["activeDeadlineSeconds"] = 1800
    controllers.enqueue(limited, pods, 2)

    page.select_option("[name=kind]", "kubernetes")
    for name in ("address", "token", "authority"):
        page.fill(f"[name={name}]", controllers.cluster_fields()[name])
    page.get_by_role("button", name="Save").click()
    page.get_by_role("button", name="Test connection").click()
    expect(page.locator(".figures .card", has_text="Busy GPUs")).to_contain_text("24")
    expect(page.locator(".figures .card", has_text="Running jobs").locator("dd").first).to_have_text("1")

    open_advice(page, server, "tune")
    expect(page.get_by_text("Owner: ada")).to_be_visible()
    expect(page.locator("#moves tr", has_text="Rent Cloudco")).to_contain_text(re.compile(r"€\d\d"))
    controllers.server.run("sh", "-c", command_of(page, "Run on 8 GPUs"))
    assert {job.name: job.gpus for job in controllers.view().jobs} == {"pretrain": 24, "tune": 8}
