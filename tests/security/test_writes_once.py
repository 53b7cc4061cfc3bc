"""Every form and every API write, sent twice: the first takes effect, and the second changes nothing."""

from itertools import count

import pytest
from django.apps import apps
from django.db.models import Model
from django.urls import resolve

from planner.models import Job
from tests.html_forms import Form, form_in, forms_in, open_form
from tests.security.conftest import undone
from tests.security.rules import expanded
from tests.security.test_access import RULES, path_for, routes, writes
from tests.security.writes import ACTIONS, DELETED, EXEMPT, PASSWORD, SETTINGS, records

MODELS = {model._meta.db_table: model for model in apps.get_models(include_auto_created=True)}


def content_of(tables):
    return {table: list(MODELS[table]._base_manager.order_by("pk").values()) for table in tables}


def for_api(value):
    return (getattr(value, "slug", None) or str(value)) if isinstance(value, Model) else value


def for_page(value):
    return value.pk if isinstance(value, Model) else value


class Repeater:
    def __init__(self, world):
        world.admin.set_password(PASSWORD)
        world.admin.save()
        self.world, self.api = world, world.company.api(world.admin)
        self.keys, self.covered, self.faults = count(), set(), []

    def twice(self, method, path, send):
        with writes() as first:
            answer = send()
        effect = content_of(first := first - {"core_idempotencyrecord"})
        with writes() as second:
            repeat = send()
        faults = {
            f"has no effect: {answer.status_code} {said(answer)}": not first,
            f"acts twice on {second}": second - first or content_of(first) != effect,
            f"answers its repeat with {repeat.status_code}": method != "delete"
            and (repeat.status_code, repeat.get("Location")) != (answer.status_code, answer.get("Location")),
            "gives another answer": method != "delete" and repeat.content != answer.content,
        }
        self.faults += [f"{method} {path} {fault}" for fault, is_found in faults.items() if is_found]
        self.covered.add((method, resolve(path.partition("?")[0]).route))
        return answer

    def call(self, method, path, values=None):
        path, values = f"/api/v1/{path}", {name: for_api(value) for name, value in (values or {}).items()}
        options = {"format": "multipart" if any(map(callable, values.values())) else "json"}
        if method == "post":
            options["headers"] = {"Idempotency-Key": str(next(self.keys))}
        return self.twice(method, path, lambda: getattr(self.api, method)(path, opened(values), **options))

    def post(self, path, values=None, *, is_form=True):
        browser = self.world.company.browser(self.world.admin)
        values = {name: for_page(value) for name, value in (values or {}).items()}
        if is_form:
            form = open_form(browser, path)
        else:
            token = open_form(browser, "/account/").values["csrfmiddlewaretoken"]
            form = Form(path, {"csrfmiddlewaretoken": token})
            with undone():
                question = form.send(browser, **values)
            if question.status_code == 200 and 'name="confirmed"' in question.text:
                form = form_in(question)
        return self.twice("post", path, lambda: form.send(browser, **opened(values)))


def opened(values):
    return {name: value() if callable(value) else value for name, value in values.items()}


def said(answer):
    if answer.status_code == 302:
        return [str(message) for message in answer.wsgi_request._messages]
    return getattr(answer, "data", None) or getattr((answer.context or {}).get("form"), "errors", "")


def repeat_records(repeater):
    for page, name, new, change in records(repeater.world):
        with undone():
            fields = {
                key: value for key, value in new.items() if key != "new_password"
            }  # Only forms need it.
            made = repeater.call("post", f"{name}/", fields).json()
            repeater.call("patch", record := f"{name}/{made.get('id', 0)}/", change)
            repeater.call("put", record, fields)
            if name != "users":
                repeater.call("delete", f"{record}?cascade=true")
        if page is None:
            continue
        with undone():
            repeater.post(f"{page}add/", new)
            pk = resolve(f"/api/v1/{name}/").func.cls.queryset.model.objects.latest("pk").pk
            repeater.post(f"{page}{pk}/", change)
            if name != "users":
                repeater.post(f"{page}{pk}/delete/", is_form=False)
    for page, name, change in SETTINGS:
        with undone():
            repeater.call("patch", f"{name}/", change)
        with undone():
            repeater.post(page, change)
    with undone():
        job = {"name": "renamed", "team": "language", "kind": "finetune", "gpus": 8, "hours": 2}
        repeater.call("put", path := f"jobs/{repeater.world.job.pk}/", job)
        repeater.call("patch", path, {"hours": 3})
        limit = {"team": "language", "user": "member", "max_gpus": 8}
        repeater.call("put", path := f"member-limits/{repeater.world.ids['member-limits']}/", limit)
        repeater.call("patch", path, {"monthly_rent": "100"})
        for name in DELETED:
            repeater.call("delete", f"{name}/{repeater.world.ids[name]}/")


def repeat_actions(repeater):
    for group in ACTIONS:
        with undone():
            for action in group(repeater.world):
                if action.api:
                    with undone():
                        repeater.call("post", action.api, action.values)
                if action.page:
                    values = action.values if action.page_values is None else action.page_values
                    with undone():
                        repeater.post(action.page, values, is_form=action.is_form)
        repeater.world.company.go_to("10:00")


def write_routes(world):
    """Every API write, every button, and every page that shows a form which is sent to itself."""
    browser, world.chore = world.company.browser(world.admin), "key"
    exempt = {route for words in EXEMPT for route in expanded(words.split())}
    for route, methods in routes():
        if route in exempt or RULES[route][1] in ("-", "key"):
            continue
        path = path_for(route, world)
        if route.startswith("/api/v1/"):
            yield from ((method, resolve(path).route) for method in methods if method != "get")
        elif (page := browser.get(path)).status_code == 405 or (
            "html" in page["Content-Type"] and path in (form.action for form in forms_in(page))
        ):
            yield "post", resolve(path).route


def test_every_write_that_is_sent_twice_has_one_effect(world, cut_off):
    repeater = Repeater(world)
    expected = set(write_routes(world))
    repeat_records(repeater)
    repeat_actions(repeater)
    assert not repeater.faults, "\n".join(repeater.faults)
    assert expected - repeater.covered == set()
    assert len(expected) > 250


@pytest.mark.parametrize("is_page", [True, False])
def test_the_same_values_from_a_new_form_or_with_a_new_key_act_again(company, is_page):
    browser, api = company.browser(company.lead), company.api(company.lead)
    job = {"name": "again", "kind": "training", "gpus": 8, "hours": 1}
    for key in "ab":
        if is_page:
            open_form(browser, "/jobs/add/").send(browser, **job, team=company.language.pk)
        else:
            api.post("/api/v1/jobs/", job | {"team": "language"}, headers={"Idempotency-Key": key})
    assert Job.objects.count() == 2
