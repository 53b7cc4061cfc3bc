"""One connection observes and launches, with one form, one set of mappings and one page."""

import re

import pytest
from django.utils import timezone

from core.models import Role, Team, User
from fleet.connections import all_connections
from fleet.models import Backend, Cluster, Pool, Site, StorageRoot, TeamMapping
from planner.clusters.team_mapping import AccountTeams
from planner.dispatch.orders import order_for
from planner.models import Job, Launch
from tests.company import fresh
from tests.html_forms import open_form, press
from tests.planner.clusters.test_sync import Slurm
from tests.planner.dispatch.cloud import Cloud, Program, install
from tests.planner.dispatch.launching import submit

ADD, MAP = "/fleet/clusters/add/", "/launches/team-mappings/"
KUBERNETES = {"kind": "kubernetes", "address": "https://127.0.0.1:9", "token": "hush"}


@pytest.fixture
def admin(company):
    return company.browser(company.admin)


def save(browser, path, **values):
    """The form's errors."""
    answer = open_form(browser, path).send(browser, **values)
    return dict(answer.context["form"].errors) if answer.status_code == 200 else {}


def connect(admin, **values):
    assert save(admin, ADD, **{"name": "Lab", "launches": "on", "root": "s3://bucket"} | values) == {}
    return all_connections()[0]


def map_team(admin, team, name, **values):
    return save(admin, f"{MAP}add/", team=team.pk, name=name, **values)


def mappings():
    rows = TeamMapping.objects.order_by("name", "team")
    return [(row.name, row.team.slug, row.unix_user, bool(row.cluster), bool(row.backend)) for row in rows]


def order_of(company, connection):
    job, key = submit(company), "gp-abcd1234-1-abcdef"
    return order_for(job, fresh(company.pool), connection.backend, key=key, seconds=60, now=timezone.now())


def figure(page, label):
    return re.search(rf"<dt>{label}</dt><dd[^>]*>([^<]*)", page.text)[1]


def test_an_empty_installation_needs_only_a_name(db, client):
    client.force_login(User.objects.create_user("admin", role=Role.ADMIN))
    assert ADD in client.get("/").text
    answer = open_form(client, ADD).send(client, name="Lab")
    cluster = Cluster.objects.get()
    assert (cluster.kind, cluster.site.name, cluster.default_team.name) == ("slurm", "Lab", "Unassigned")
    assert not Backend.objects.exists()
    assert "Create token" in client.get(answer["Location"]).text
    assert "Lab has not reported yet" in client.get("/").text
    assert save(client, ADD, name="Second") == {}
    assert (Site.objects.count(), Team.objects.count()) == (2, 1)


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"launches": "on"}, "root"),
        ({"launches": "on", "root": "relative/folder"}, "root"),
        ({"launches": "on", "root": "/shared"} | KUBERNETES, "volume"),
        ({"kind": "kubernetes"}, "address"),
        ({"kind": "ec2", "root": "s3://bucket"}, "launch_template"),
        ({"usual_hours": -1}, "usual_hours"),
        ({"name": "Cloud"}, "site"),
    ],
)
def test_a_refused_form_leaves_nothing_behind(company, admin, values, named):
    before = Site.objects.count(), Team.objects.count()
    assert named in save(admin, ADD, **{"name": "Lab", "site": ""} | values)
    assert (Site.objects.count(), Team.objects.count()) == before
    assert not (all_connections() or StorageRoot.objects.exists())


def test_clusters_and_provider_accounts_are_in_one_list_under_distinct_names(company, admin):
    connect(admin, site=company.north.pk)
    rented = Pool.objects.get(purchase="on_demand")
    runpod = {"kind": "runpod", "launches": "on", "root": "s3://bucket", "pools": [rented.pk]}
    assert "name" in save(admin, ADD, name="lab", **runpod)
    assert save(admin, ADD, name="Pods", **runpod) == {}
    rows = admin.get("/fleet/clusters/").context["table"].data
    assert [(row.name, bool(row.cluster), row.pools.get()) for row in rows] == [
        ("Lab", True, company.pool),
        ("Pods", False, rented),
    ]
    assert all(admin.get(row.get_absolute_url()).status_code == 200 for row in rows)


def test_one_mapping_serves_observing_sbatch_scripts_and_launching(company, admin):
    connection = connect(admin, site=company.north.pk)
    assert map_team(admin, company.language, "nlp", unix_user="words") == {}
    assert mappings() == [("nlp", "language", "words", True, True)]
    assert AccountTeams.of(connection.cluster).team_of("nlp") == company.language.pk
    script = {"script": "#!/bin/sh\n#SBATCH --account=nlp\n#SBATCH --gpus=8\ntrue\n"}
    read = company.api(company.admin).post("/api/v1/jobs/read-script/", script, format="json")
    assert read.json()["job"]["team"] == "language"
    order = order_of(company, connection)
    assert (order.owner, order.identity) == ("nlp", "words")


def test_a_second_account_is_only_observed_until_it_is_chosen_for_launching(company, admin):
    connection = connect(admin, site=company.north.pk)
    map_team(admin, company.language, "nlp", unix_user="words")
    assert "unix_user" in map_team(admin, company.language, "asr", unix_user="other")
    assert map_team(admin, company.language, "asr") == {}
    assert order_of(company, connection).owner == "nlp"
    assert save(admin, f"{MAP}{TeamMapping.objects.get(name='asr').pk}/", launches="on") == {}
    assert mappings() == [("asr", "language", "words", True, True), ("nlp", "language", "", True, False)]


def test_an_observed_account_gets_its_unix_user_once_launching_is_on(company, admin):
    connection = connect(admin, site=company.north.pk, launches=[])
    map_team(admin, company.language, "nlp")
    assert save(admin, connection.edit_url, launches="on", root="s3://bucket") == {}
    assert save(admin, f"{MAP}{TeamMapping.objects.get().pk}/", unix_user="words") == {}
    order = order_of(company, all_connections()[0])
    assert (order.owner, order.identity) == ("nlp", "words")


def test_a_shared_slurm_account_has_one_payer_and_a_namespace_is_not_shared(company, admin):
    connect(admin, site=company.north.pk)
    map_team(admin, company.language, "gpu", unix_user="words")
    assert map_team(admin, company.vision, "gpu", unix_user="eyes") == {}
    assert mappings() == [("gpu", "language", "words", True, True), ("gpu", "vision", "eyes", False, True)]
    key = connect(admin, name="K8s", **KUBERNETES).key
    assert map_team(admin, company.language, "words", connection=key) == {}
    assert "name" in map_team(admin, company.vision, "words", connection=key)


@pytest.mark.parametrize("launches", ["on", []])
def test_further_namespaces_do_not_change_where_a_team_is_launched(company, admin, launches):
    connection = connect(admin, site=company.north.pk, launches=launches, **KUBERNETES)
    for name in ("default", "words"):
        assert map_team(admin, company.language, name) == {}
    assert save(admin, connection.edit_url, launches="on", root="s3://bucket") == {}
    assert map_team(admin, company.language, "archive") == {}
    assert order_of(company, all_connections()[0]).owner == "words"
    assert save(admin, connection.edit_url, queue="research") == {}
    assert (Cluster.objects.get().token, Backend.objects.get().queue) == ("hush", "research")


@pytest.mark.parametrize("order", ["cabm", "cbma", "bmca"])
def test_the_parts_that_the_api_makes_singly_become_one(company, order):
    api = company.api(company.admin)
    api.post("/api/v1/storage-roots/", {"location": "/shared"})
    steps = {
        "c": ("clusters", {"name": "Lab", "site": "north", "default_team": "vision"}),
        "a": ("accounts", {"cluster": "Lab", "name": "nlp", "team": "language"}),
        "b": (
            "backends",
            {"name": "sbatch", "kind": "slurm", "root": "/shared", "pools": [company.pool.slug]},
        ),
        "m": (
            "team-mappings",
            {"backend": "sbatch", "name": "nlp", "team": "language", "unix_user": "words"},
        ),
    }
    made = {step: api.post(f"/api/v1/{steps[step][0]}/", steps[step][1]).json()["id"] for step in order}
    (connection,) = all_connections()
    assert connection.launches and mappings() == [("nlp", "language", "words", True, True)]
    for step, (route, values) in steps.items():
        assert values.items() <= api.get(f"/api/v1/{route}/{made[step]}/").json().items()
    old_page = company.browser(company.admin).get(f"/launches/back-ends/{made['b']}/state/")
    assert old_page["Location"] == connection.get_absolute_url()


@pytest.mark.parametrize(
    ("route", "left"),
    [
        ("clusters", ("words", False, True)),
        ("accounts", ("words", False, True)),
        ("backends", ("", True, False)),
    ],
)
def test_deleting_one_part_through_the_api_leaves_the_other(company, admin, route, left):
    connect(admin, site=company.north.pk)
    map_team(admin, company.language, "nlp", unix_user="words")
    api = company.api(company.admin)
    pk = api.get(f"/api/v1/{route}/").json()["results"][0]["id"]
    assert api.delete(f"/api/v1/{route}/{pk}/?cascade=true").status_code == 204
    assert mappings() == [("nlp", "language", *left)]


def test_removing_a_connection_removes_both_parts(company, admin):
    connection = connect(admin, site=company.north.pk)
    map_team(admin, company.language, "nlp", unix_user="words")
    press(admin, connection.delete_url)
    assert (all_connections(), mappings(), fresh(company.pool).backend) == ([], [], None)


def test_the_test_of_a_slurm_that_is_only_observed(company, admin):
    slurm = Slurm(company)
    path = f"/api/v1/clusters/{slurm.cluster.pk}/test/"

    def faults():
        findings = company.api(company.admin).post(path).json()["findings"]
        return " ".join(each["text"] for each in findings if not each["is_fine"])

    assert "has not reported yet" in faults()
    slurm.show("1", Account="nlp")
    slurm.sync()
    map_team(admin, company.language, "nlp")
    assert faults() == ""
    map_team(admin, company.language, "npl")
    assert "no job in npl" in faults()
    assert "Unconfirmed" in admin.post(f"/fleet/clusters/{slurm.cluster.pk}/test/").text
    assert admin.get(f"/fleet/clusters/{slurm.cluster.pk}/test/")["Location"].endswith("/state/")
    slurm.post(accounts="nlp\nroot\n")
    assert "no account npl" in faults()
    slurm.post(accounts="nlp\nnpl\n")
    assert faults() == ""
    company.go_to("10:30")
    assert "Check its crontab" in faults()


@pytest.fixture
def launching(company, admin, tmp_path, monkeypatch):
    """An observed Slurm with 20 busy GPUs, on which gpuplan has launched a job of 6."""
    install(company, cloud := Cloud(), tmp_path, monkeypatch)
    company.stop_renting()
    company.pool = company.add_pool(company.north, "H100", 128)
    slurm = Slurm(company)
    for number, gpus in enumerate((8, 8, 4)):
        slurm.show(str(number + 1), nodes=f"n1{number}", gpus=gpus)
    slurm.sync()
    assert save(admin, f"/fleet/clusters/{slurm.cluster.pk}/", launches="on") == {}
    map_team(admin, company.language, "nlp", unix_user="words", connection=f"cluster-{slurm.cluster.pk}")
    job = submit(company, gpus=6)
    cloud.programs[job.pk] = [Program(seconds=3600)]
    slurm.launch = company.start(job)
    company.run_for(40)
    slurm.show("9", nodes="n00", gpus=6, Name=slurm.launch.key)
    slurm.sync()
    return slurm


def test_the_page_counts_the_launched_jobs_once(launching, admin):
    page = admin.get(launching.cluster.get_absolute_url())
    assert (figure(page, "Busy GPUs"), figure(page, "Running jobs")) == ("26", "4")
    assert [row["busy"] for row in page.context["pools"]] == [26]


@pytest.mark.parametrize("is_removed", [False, True])
def test_switched_off_it_keeps_its_settings_and_follows_its_launches(company, launching, admin, is_removed):
    path = f"/fleet/clusters/{launching.cluster.pk}/"
    press(admin, f"{path}delete/") if is_removed else save(admin, path, launches=[])
    backend = fresh(launching.launch.backend)
    assert (backend.is_enabled, backend.pools.get(), backend.tenancies.get().name) == (
        False,
        company.pool,
        "nlp",
    )
    assert company.start(submit(company)) is None
    company.run_for(40)
    assert (fresh(launching.launch).state, fresh(launching.launch).ending) == ("running", "")
    company.api(company.admin).post(f"/api/v1/jobs/{launching.launch.job_id}/cancel/")
    company.run_for(200)
    assert not Launch.objects.filter(closed_at=None).exists()
    assert Job.objects.get(pk=launching.launch.job_id).state == "cancelled"
    assert save(admin, backend.get_absolute_url().removesuffix("state/"), launches="on") == {}
    assert company.start(submit(company)).backend == backend
