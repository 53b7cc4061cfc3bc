"""Every route, with each of its methods and real records, for everyone, against the stated rules."""

import re
from contextlib import contextmanager, nullcontext
from unittest.mock import Mock, patch

import pytest
from django.db import connection
from django.test import Client
from django.urls import URLResolver, get_resolver

from billing.reports import REPORTS
from core.imports.importers import IMPORTERS
from core.models import ChangeRecord
from core.services import audit
from core.services.tokens import token_create
from gpuplan.demo.past_month import SECOND_BILL
from planner.sharing.selectors import configuration_at
from tests.company import fresh
from tests.security.conftest import undone
from tests.security.rules import ADMITS, NOT_AUDITED, expanded, stated_rules
from tests.security.world import PROGRAM, SECRET

RULES = {route: (read, write) for route, read, write in stated_rules()}
UNDRAWN = patch("django.template.backends.django.Template.render", lambda *given, **named: "")
UNAUDITED = set(expanded(NOT_AUDITED.split()))
DEMO_ROUTES = "gpuplan.demo.urls"  # All the usual ones, and two more.
CATCH_ALL = "/api/v1/(?!.*[^/]$)"
BOOKKEEPING = re.compile(r'"(django_session|axes_\w+)"|SET "last_used_at"|"planner_clock"')


def routes(patterns=None, prefix="/"):
    """(route, methods). A page's function takes any method, so it gets the two that a browser sends."""
    for entry in patterns or get_resolver(DEMO_ROUTES).url_patterns:
        route = prefix + str(entry.pattern).strip("^$")
        if isinstance(entry, URLResolver):
            yield from routes(entry.url_patterns, route)
        elif route != CATCH_ALL:
            route = re.sub(
                r"\(\?P<(\w+)>.*?\)|<(?:\w+:)?(\w+)>", lambda found: (found[1] or found[2]).upper(), route
            )
            methods = getattr(entry.callback, "actions", ("get", "post"))
            yield route.replace("PK", "ID"), [method for method in methods if method != "head"]


def test_every_route_has_one_rule_and_every_rule_a_route():
    assert len(list(stated_rules())) == len(RULES)
    assert {route for route, _ in routes()} ^ set(RULES) == set()


def path_for(route, world):
    service = route.endswith("/autoscaling/")
    words = {
        "DAY": "2026-03-03",
        "EXTENSION": "csv",
        "KEY": world.machine.key if route.startswith("/bills/") else world.chore,
        "KIND": "jobs" if route.startswith("/files/") else "slurm",
        "MEMBER": str(world.member.pk),
        "NAME": configuration_at(world.company.north.pk)[0].name if "set-up/NAME" in route else "chargeback",
        "PART": "rate",
        "SOURCE": str(world.source.pk),
        "TABLE": "eur",
        "USERNAME": "admin",
        "WHAT": "export",
    }
    route = re.sub(
        r"([\w-]+)/ID", lambda m: f"{m[1]}/{world.service.pk if service else world.ids[m[1]]}", route
    )
    return re.sub(r"[A-Z]{3,}\d*", lambda found: words.get(found[0], "x"), route)


def body_for(route, world):
    """Enough for the write to go through, where an empty one would stop before the record is looked at."""
    bodies = {
        r"/runs/(confirm|dismiss)/": {"runs": [world.run.pk]},
        r"/runs/review/": {"run": world.run.pk},
        r"/jobs/ID/report/": {"event": "started"},
        r"/do-next/KEY/$": {"done": ""},
        r"/jobs/(add/)?$": {"name": "n", "kind": "training", "gpus": 8, "hours": 1},
        r"/api/v1/top-ups/$": {"amount": "1", "reason": "r"},
    }
    body = next((body for pattern, body in bodies.items() if re.search(pattern, route)), {})
    if body.keys() & {"name", "amount"}:
        body["team"] = "language" if route.startswith("/api/") else world.company.language.pk
    return body


class Visitor:
    """Pages with a session, and the API with a token."""

    def __init__(self, world, name):
        user = getattr(world, name, None)
        self.browser = world.company.browser(user) if user else Client()
        self.script = Client(
            headers={"Authorization": f"Bearer {token_create(user, name='t')}"} if user else {}
        )
        self.cookies = self.browser.cookies.output(attrs=[], header="", sep=";")

    def call(self, method, path, body=None):
        if path.startswith("/api/v1/"):
            return getattr(self.script, method)(path, body, content_type="application/json")
        self.browser.cookies.clear()  # Signing in or out must not outlast its request.
        self.browser.cookies.load(self.cookies)
        return getattr(self.browser, method)(path, body)


@contextmanager
def writes():
    """The tables that statements change, apart from sessions and the like."""
    tables = set()

    def watch(execute, sql, *rest):
        result = execute(sql, *rest)
        found = re.match(r'(?:INSERT INTO|UPDATE|DELETE FROM) "(\w+)"', sql)
        if (
            found
            and not BOOKKEEPING.search(sql)
            and (sql.startswith("INSERT") or rest[-1]["cursor"].rowcount)
        ):
            tables.add(found[1])
        return result

    with connection.execute_wrapper(watch):
        yield tables


def text_of(answer):
    return answer.getvalue().decode(errors="replace")


def secrets_of(world):
    """The lead's team's job names and money, as patterns. No other team spends anything."""
    rent = fresh(world.rented).planned_cost or world.run.estimate
    amounts = {"rent": rent, "estimate": 31 * 24, "billed": 31 * 37, "budget": 987_654, "top-up": 54_321}
    patterns = {name: f"{int(amount):,}".replace(",", ",?") for name, amount in amounts.items()}
    return {"name": SECRET} | {
        name: rf'(?:€|[",]|: ){digits}(?:\.\d+)?(?![\w.:/-])' for name, digits in patterns.items()
    }


def _offers_a_change(page):
    """Apart from one's own account. A form without an action is sent to its page."""
    actions = re.findall(r'<form[^>]* method="post"[^>]* action="([^"]*)"', page)
    own = ("/sign-", "/account/", "/notifications/")
    return 'href="/jobs/add/' in page or any(not action.startswith(own) for action in actions)


@pytest.mark.parametrize("half", [0, 1])
def test_everyone_gets_what_the_rules_say_and_no_more(world, cut_off, settings, monkeypatch, half):
    # Everything that can be switched on is, so that no route hides behind a 404.
    settings.OIDC_ISSUER, settings.METRICS_TOKEN = "http://127.0.0.1:9", "key"
    settings.ROOT_URLCONF = DEMO_ROUTES
    monkeypatch.setattr("gpuplan.home.is_demo", lambda folder: True)
    (settings.DATA_FOLDER / SECOND_BILL).parent.mkdir(exist_ok=True)
    (settings.DATA_FOLDER / SECOND_BILL).touch()
    visitors = {name: Visitor(world, name) for name in sorted(ADMITS["anyone"])}
    world.company.refresh()
    chores = visitors["lead"].call("get", "/api/v1/do-next/").json()["results"]
    world.chore = next(chore["key"] for chore in chores if chore["job"] == world.job.pk)
    monkeypatch.setattr(audit, "record", compared := Mock(wraps=audit.record))
    secrets, faults = secrets_of(world), []
    for route, methods, path in [(*each, path_for(each[0], world)) for each in routes()][half::2]:
        for method, (name, visitor) in ((m, each) for m in methods for each in visitors.items()):
            rule, body = RULES[route][method != "get"], None if method == "get" else body_for(route, world)
            compared.reset_mock()
            # Drawing pages is most of the cost, and decides no access. These see the most and the least.
            is_drawn = method == "get" and name in ("admin", "outsider", "viewer") and name in ADMITS[rule]
            with undone(), writes() as written, nullcontext() if is_drawn else UNDRAWN:
                text = text_of(answer := visitor.call(method, path, body))
                newest = ChangeRecord.objects.first() if written else None
            status, is_logged = answer.status_code, "core_changerecord" in written
            to_sign_in = answer.get("Location", "").startswith("/sign-in/?next=")
            is_refused = status in (401, 403, 404, 405) or to_sign_in
            seen = {secret for secret, pattern in secrets.items() if re.search(pattern, text)}
            checks = {
                "fails": status >= 500 and not route.startswith(("/readyz", "/sign-in/oidc/")),
                "is refused": is_refused and name in ADMITS[rule],
                "is let in": not is_refused and name not in ADMITS[rule],
                f"writes {written}": written and (is_refused or method == "get"),
                f"sees {seen}": seen and name in ("anonymous", "outsider"),
                "sees a command": PROGRAM in text and name in ("anonymous", "outsider", "viewer"),
                "is offered a refused form": name == "viewer" and is_drawn and _offers_a_change(text),
                f"has {newest}": name in ("outsider", "viewer", "colleague")
                and is_logged
                and newest.object_type not in ("user", "token")
                and (name, newest.action) != ("colleague", "added"),
                "is not audited": written
                and status < 400
                and not (is_logged or compared.called)
                and route not in UNAUDITED,
                "gets markup": "html" in answer.get("Content-Type", "") and "<x-evil" in text,
            }
            faults += [
                f"{name} {fault}: {method} {route} {status}" for fault, found in checks.items() if found
            ]
    assert not faults, "\n".join(faults)


def test_no_filter_file_or_feed_shows_a_lead_another_teams_jobs_or_money(world):
    team, job = world.company.language, world.rented.pk
    month = "month=2026-02&first_day=2026-02-01&last_day=2026-03-03"
    queries = [f"team={team.slug}&{month}", f"{month}&job={job}&like={job}&q=hush&search=hush"]
    lists = [
        "/",
        "/plan.csv",
        "/fleet/",
        "/jobs/",
        "/jobs.csv",
        "/jobs/add/",
        "/runs/",
        "/search/",
        "/upcoming/",
    ]
    lists += [f"/api/v1/{name}/" for name in ("jobs", "runs", "launches", "top-ups", "use/summary")]
    lists += [f"{root}/reports/{name}/" for name in REPORTS for root in ("", "/api/v1")]
    paths = [f"{path}?{query}" for path in lists for query in queries]
    grouped = [
        "/jobs/",
        "/jobs.csv",
        "/api/v1/jobs/summary/",
        "/api/v1/team-usage/",
        "/api/v1/reports/spend/",
    ]
    paths += [f"{path}?by=project{more}" for path in grouped for more in ("", f"&team={team.slug}")]
    paths += ["/api/v1/reports/chargeback/?by=project&owner=member", "/api/v1/runs/?owner=member"]
    paths += [f"/api/v1/jobs/?{each}" for each in (f"team={team.slug}", "submitted_by=member", "search=hush")]
    paths += [f"{path}?team={team.slug}" for path in lists if path.startswith("/api/")]
    paths += [f"/files/{kind}/export.csv" for kind in IMPORTERS] + [f"/do-next/feed/{world.feed}.ics"]
    outsider, secrets = Visitor(world, "outsider"), secrets_of(world)
    texts = {path: text_of(outsider.call("get", path)) for path in paths}
    assert "BEGIN:VEVENT" in texts[paths[-1]]
    assert not [(path, name) for path in paths for name in secrets if re.search(secrets[name], texts[path])]
    # A secret that its own team is not shown either would prove nothing.
    lead, bill = Visitor(world, "lead"), f"/runs/{world.ids['runs']}/bill/"
    own = " ".join(text_of(lead.call("get", path)) for path in ("/jobs/", bill, f"/teams/{team.pk}/"))
    assert [name for name in secrets if not re.search(secrets[name], own)] == []
