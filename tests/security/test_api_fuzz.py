"""Schemathesis against our own OpenAPI description, in process."""

import json
import re
import socket
import subprocess
import traceback
from collections import Counter
from contextlib import suppress
from random import Random
from unittest import SkipTest
from urllib.parse import urlencode

import pytest
import schemathesis
from django.core.cache import cache
from django.test import Client
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis.errors import Unsatisfiable
from schemathesis import GenerationMode

from core.services.tokens import token_create
from tests.security.conftest import undone
from tests.security.mutations import CELLS, DEPTH, SEED, VALUES

ODD_VALUES = [*CELLS, *VALUES, 2**31, 2**63, -(2**63) - 1]


def test_the_guard_stops_connections_look_ups_and_programs(cut_off):
    with socket.socket() as server, socket.socket() as caller:
        server.bind(("127.0.0.1", 0))
        server.listen()
        for attempt in (
            lambda: caller.connect(server.getsockname()),
            lambda: socket.create_connection(server.getsockname()),
            lambda: subprocess.run(["true"]),
        ):
            with pytest.raises(OSError, match="cut off"):
                attempt()
    assert len(cut_off) == 3


class Caller:
    """Each call is undone, so no made-up address or folder is left for a later call to use."""

    def __init__(self, world):
        self.world, self.statuses, self.faults = world, Counter(), {}
        self.client = Client(headers={"Authorization": f"Bearer {token_create(world.admin, name='fuzz')}"})

    def path(self, template):
        real = re.sub(
            r"([\w-]+)/\{(?:id|job)\}", lambda found: f"{found[1]}/{self.world.ids[found[1]]}", template
        )
        return real.format(day="2026-03-03", name="spend", key="start-1-1-1")

    def call(self, label, method, path, query=None, body=None):
        cache.clear()  # The limit on calls.
        try:
            with undone():
                answer = self.client.generic(
                    method,
                    f"{path}?{urlencode(query or {}, doseq=True, errors='replace')}",
                    json.dumps(body, default=str) if body is not None else "",
                    "application/json",
                )
                assert answer.status_code < 500, answer.text
            self.statuses[answer.status_code] += 1
        except Exception as error:
            ours = [
                each for each in traceback.extract_tb(error.__traceback__) if "/lib/" not in each.filename
            ]
            place = f"{ours[-1].filename}:{ours[-1].lineno}"
            self.faults.setdefault(
                (label, place),
                f"{label} {ascii(query or body)[:300]}: {ascii(error)[:150]} at {place}",
            )


def generated(caller, operation, mode, examples):
    @seed(SEED)
    @settings(
        max_examples=examples,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(operation.as_strategy(generation_mode=mode))
    def send(case):
        body = case.body if isinstance(case.body, dict | list | str | int | float) else None
        query = case.query if isinstance(case.query, dict) else None
        caller.call(operation.label, case.method, caller.path(operation.path), query, body)

    with suppress(Unsatisfiable, SkipTest):  # An operation without input has no wrong one.
        send()


def near_misses(caller, operation, random):
    """Generated bodies seldom pass every check, so these spoil one value of a real record or query."""
    path, method = caller.path(operation.path), operation.method.upper()
    if method == "GET":
        names = [parameter.name for parameter in operation.query]
        return [(path, {name: random.choice(CELLS)}, None) for name in names]
    if method == "PATCH":
        reference = operation.definition.raw["requestBody"]["content"]["application/json"]["schema"]["$ref"]
        fields = operation.schema.raw_schema["components"]["schemas"][reference.split("/")[-1]]["properties"]
        return [(path, None, {name: random.choice(ODD_VALUES)}) for name in fields]
    return []


def test_no_request_makes_the_api_fail(world, cut_off):
    caller, random = Caller(world), Random(SEED)
    description = caller.client.get("/api/v1/schema/?format=json").json()
    operations = [each.ok() for each in schemathesis.openapi.from_dict(description).get_all_operations()]
    assert len(operations) > 200
    for operation in operations:
        # Preparing an operation's generators is slow, so the short run takes a few.
        for mode in GenerationMode if DEPTH > 1 or random.random() < 0.05 else ():
            generated(caller, operation, mode, DEPTH + 2)
        for _ in range(DEPTH):
            for request in near_misses(caller, operation, random):
                caller.call(operation.label, operation.method.upper(), *request)
    assert not caller.faults, "\n".join(caller.faults.values())
    assert min(caller.statuses[status] for status in (200, 400)) > 50, caller.statuses


def test_what_the_fuzzer_has_found_is_refused_by_field(company):
    api, job = company.api(company.admin), f"/api/v1/jobs/{company.submit().pk}/"
    for answer, field in (
        (api.patch(job, {"not_before": "0001-01-01"}), "not_before"),
        (api.patch(job, {"environment": {"A": "\0"}}), "environment"),
        (api.get("/api/v1/changes/?at__gte=0001-01-01T00:00"), "at__gte"),
        (api.get("/api/v1/changes/?at__gte=2026-02-06T11:33-19:33"), "at__gte"),
    ):
        assert (answer.status_code, list(answer.json()["errors"])) == (400, [field])
