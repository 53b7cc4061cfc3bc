"""Two writes at the same instant, through two web processes on PostgreSQL.

The test locks the audit log, which every write adds to, until both requests wait. So neither can end
before the other has begun.
"""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import psycopg
import pytest
import requests
from django.conf import settings
from playwright.sync_api import expect

from benchmarks import servers
from benchmarks.live import Server, serving, wait_for
from core.locks import PLANNING_LOCK_ID
from tests.databases import started
from tests.gpuplan.installations import furnished

JOB = {"name": "job", "team": "language", "kind": "training", "gpus": 8, "hours": 1}
TEAM = {"home_site": "north"}
PASSWORD = "a long passphrase"
WAITING = "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'"


@dataclass
class Site:
    server: Server
    database: str

    def session(self):
        session = requests.Session()
        session.trust_env = False
        return session

    def call(self, method, path, body=None, **headers):
        headers["Authorization"] = f"Bearer {self.server.tokens['admin']}"
        with self.session() as session:
            return session.request(method, f"{self.server.address}/api/v1/{path}", json=body, headers=headers)

    def at_once(self, *calls):
        with (
            ThreadPoolExecutor() as threads,
            psycopg.connect(self.database, autocommit=True) as watcher,
            psycopg.connect(self.database) as holder,
        ):
            holder.execute("LOCK TABLE core_changerecord IN SHARE MODE")
            answers = []
            for call in calls:
                answers.append(threads.submit(call))
                wait_for(lambda: watcher.execute(WAITING).fetchone()[0] >= len(answers), "it to wait", 20)
        return [answer.result() for answer in answers]


@pytest.fixture(scope="module")
def own_postgresql():
    yield from started(servers.running_postgresql())


@pytest.fixture(scope="module")
def site(tmp_path_factory, own_postgresql, migrate_postgresql):
    folder = tmp_path_factory.mktemp("races")
    migrate_postgresql(own_postgresql)
    tokens, variables = furnished(folder, DATABASE_URL=own_postgresql.url())
    with serving(folder, "--only", "web", "--web-processes", "2", **variables) as server:
        server.tokens = tokens
        yield Site(server, own_postgresql.url())


@pytest.mark.parametrize(
    ("path", "record", "first", "second"),
    [
        ("jobs/", JOB, {"name": "renamed"}, {"important": True}),
        ("teams/", TEAM | {"name": "Audio"}, {"may_rent": False}, {"name": "Sound"}),
        ("users/", {"username": "leaver"}, {"is_active": False}, {"email": "leaver@example.org"}),
        ("rules/", None, {"max_pauses": 3}, {"resume_minutes": 30}),
        ("fleet-defaults/", None, {"stale_days": 9}, {"gpus_per_node": 4}),
    ],
)
def test_two_changes_of_different_fields_are_both_kept(site, path, record, first, second):
    if record:
        path += f"{site.server.api(path, record)['id']}/"
    answers = site.at_once(*(partial(site.call, "PATCH", path, change) for change in (first, second)))
    assert [answer.status_code for answer in answers] == [200, 200]
    assert (first | second).items() <= site.server.api(path).items()


def test_a_pool_that_is_resized_twice_has_that_size(site):
    pool = site.server.api("pools/", {"site": "north", "gpu_type": "A100", "gpus": 64})
    resize = partial(site.call, "PATCH", f"pools/{pool['id']}/", {"gpus": 128})
    assert [answer.json()["gpus"] for answer in site.at_once(resize, resize)] == [128, 128]


@pytest.mark.parametrize(
    ("path", "record"),
    [
        ("teams/", TEAM | {"name": "Robots"}),
        ("users/", {"username": "twin"}),
        ("sites/", {"name": "South"}),
        ("pools/", {"site": "north", "gpu_type": "H200", "gpus": 8}),
    ],
)
def test_the_second_of_two_equal_records_is_refused_with_the_cause(site, path, record):
    create = partial(site.call, "POST", path, record)
    made, refused = site.at_once(create, create)
    assert (made.status_code, refused.status_code) == (201, 400)
    assert "already" in refused.json()["detail"]


def test_an_edit_does_not_bring_back_what_is_being_deleted(site):
    path = f"teams/{site.server.api('teams/', TEAM | {'name': 'Brief'})['id']}/"
    answers = site.at_once(
        partial(site.call, "DELETE", path), partial(site.call, "PATCH", path, {"may_rent": False})
    )
    assert ([answer.status_code for answer in answers], site.server.api(path)) == ([204, 404], None)


def test_a_repeat_that_overtakes_its_first_request_gets_the_same_answer(site):
    submit = partial(site.call, "POST", "jobs/", JOB | {"name": "keyed"}, **{"Idempotency-Key": "k"})
    first, repeat = site.at_once(submit, submit)
    assert (repeat.status_code, repeat.json()) == (201, first.json())
    assert site.server.api("jobs/?search=keyed")["count"] == 1


def test_a_single_job_is_submitted_while_planning_holds_its_lock(site):
    with ThreadPoolExecutor() as threads, psycopg.connect(site.database) as planning:
        planning.execute("SELECT pg_advisory_xact_lock(%s)", [PLANNING_LOCK_ID])
        assert threads.submit(site.call, "POST", "jobs/", JOB).result(20).status_code == 201


def test_two_submissions_at_once_do_not_pass_the_limit_of_their_team(site):
    team = site.server.api("teams/", TEAM | {"name": "Hurried"})["slug"]
    urgent = JOB | {"team": team, "urgent": True}
    site.server.api("jobs/", urgent | {"count": settings.MAX_TEAM_URGENT_JOBS - 1})
    submit = partial(site.call, "POST", "jobs/", urgent)
    assert [answer.status_code for answer in site.at_once(submit, submit)] == [201, 400]


def test_a_job_is_not_submitted_for_a_team_that_is_being_deleted(site):
    team = site.server.api("teams/", TEAM | {"name": "Leaving"})
    answers = site.at_once(
        partial(site.call, "DELETE", f"teams/{team['id']}/"),
        partial(site.call, "POST", "jobs/", JOB | {"team": team["slug"]}),
    )
    assert [answer.status_code for answer in answers] == [204, 409]


def test_a_double_click_adds_one_rack(site):
    site.server.api("users/", {"username": "clicker", "role": "planner", "password": PASSWORD})

    def send(path, token, values):
        return browser.post(site.server.address + path, {"csrfmiddlewaretoken": token, **values})

    def token_at(path):
        return re.search(r'csrfmiddlewaretoken" value="(\w+)', browser.get(site.server.address + path).text)[
            1
        ]

    with site.session() as browser, ThreadPoolExecutor() as clicks:
        send("/sign-in/", token_at("/sign-in/"), {"username": "clicker", "password": PASSWORD})
        rack = "/fleet/racks/add/", token_at("/fleet/racks/add/"), {"pool": 1, "num_gpus": 8}
        pages = list(clicks.map(lambda _: send(*rack), range(4)))
    assert [page.url.endswith("/fleet/racks/") for page in pages] == [True] * 4
    assert site.server.api("pools/1/")["gpus"] == 128 + 8


def test_two_names_that_look_alike_at_once_make_one_user(site):
    calls = (partial(site.call, "POST", "users/", {"username": name}) for name in ("rosa", "Rosa"))
    assert sorted(answer.status_code for answer in site.at_once(*calls)) == [201, 400]


def test_two_teams_do_not_get_one_unix_user(site):
    site.server.api("storage-roots/", {"location": "/shared"})
    site.server.api("backends/", {"name": "Lab", "kind": "slurm", "root": "/shared"})
    teams = [site.server.api("teams/", TEAM | {"name": name})["slug"] for name in ("Left", "Right")]
    mappings = [{"backend": "Lab", "team": team, "unix_user": "jobs"} for team in teams]
    made, refused = site.at_once(*(partial(site.call, "POST", "team-mappings/", each) for each in mappings))
    assert (made.status_code, refused.status_code) == (201, 400)
    assert "Left has this Unix user" in refused.text


def test_back_and_save_again_adds_one_rack(site, page):
    site.server.api("users/", {"username": "returner", "role": "planner", "password": PASSWORD})
    before = site.server.api("pools/1/")["gpus"]
    page.goto(f"{site.server.address}/fleet/racks/add/")
    page.locator("[name=username]").fill("returner")
    page.locator("[name=password]").fill(PASSWORD)
    page.locator("[name=password]").press("Enter")
    page.locator("[name=pool]").select_option("1")
    page.locator("[name=num_gpus]").fill("8")
    for _ in range(2):
        page.get_by_role("button", name="Save").click()
        page.wait_for_url("**/fleet/racks/")
        said = page.locator("main").inner_text()
        page.go_back()
        expect(page.locator("[name=num_gpus]")).to_have_value("8")
    assert "had already been sent" in said
    assert site.server.api("pools/1/")["gpus"] == before + 8
