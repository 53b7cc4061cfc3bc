"""RunPod's REST API v2 on loopback, held to its OpenAPI file in both directions.

Use it as a context manager. While it runs, GPUPLAN_RUNPOD_URL and
RUNPOD_API_KEY point at it. Leaving it fails if a request or a response broke the file.
"""

import json
import os
import re
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from unittest import mock
from urllib.parse import parse_qsl, urlsplit

from jsonschema import Draft202012Validator

H100 = "NVIDIA H100 80GB HBM3"
GPUS = {
    H100: ("H100 SXM", 80, 2.99, 2.69),
    "NVIDIA H100 PCIe": ("H100 PCIe", 80, 2.39, 1.99),
    "NVIDIA H200": ("H200 SXM", 141, 3.99, 3.59),
    "NVIDIA A100-SXM4-80GB": ("A100 SXM", 80, 1.79, 1.39),
    "NVIDIA A100-SXM4-40GB": ("A100 SXM 40GB", 40, 0, 1.0),
    "NVIDIA GeForce RTX 4090": ("RTX 4090", 24, 0.69, 0.34),
    "AMD Instinct MI300X OAM": ("MI300X", 192, 2.39, 0),
}
ACTIONS = {
    "PROVISIONING": ["stop", "terminate"],
    "STARTING": ["stop", "terminate"],
    "RUNNING": ["stop", "restart", "terminate"],
    "EXITED": ["start", "terminate"],
    "ERROR": ["start", "terminate"],
    "TERMINATED": [],
}


@dataclass
class Fault:
    method: str
    path: str
    status: int | None
    detail: str
    takes_effect: bool
    skip: int
    times: int
    seconds: float
    headers: dict = field(default_factory=dict)


def problem(status, detail):
    return status, {"title": HTTPStatus(status).phrase, "status": status, "detail": detail}


class FakeRunPod:
    key = "rpa_fake0key0of0the0tests"

    def __init__(self, openapi_path):
        self.spec = json.loads(openapi_path.read_text())
        # Clusters are newer than the OpenAPI file.
        members = {"name": "includeClusterPods", "in": "query", "schema": {"enum": ["true", "false"]}}
        self.spec["paths"]["/v2/pods"]["get"].setdefault("parameters", []).append(members)
        self.pods = {}  # by id
        self.prices = {name: {"secure": row[2], "community": row[3]} for name, row in GPUS.items()}
        self.stock = None  # GPUs of any type that pods may hold together; None for no limit
        self.centres = {"US-TX-3": set(GPUS), "EU-RO-1": set(GPUS)}  # the cards that each has
        self.credit = 1000.0  # USD
        self.granted = {}  # fields that new pods get whatever was asked for, such as cost or gpu
        self.first_status = "PROVISIONING"
        self.volumes = {}  # the data centre of each network volume, by id
        self.logs = {}  # lines, by pod id
        self.page_size = None  # Paging is newer than the OpenAPI file.
        self.calls, self.created, self.violations, self.faults = [], [], [], []
        self._ids, self._lock, self._closing = count(1), threading.RLock(), threading.Event()

    def __enter__(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.fake = self
        self.url = f"http://127.0.0.1:{self._server.server_port}/v2"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        self._environment = mock.patch.dict(os.environ, GPUPLAN_RUNPOD_URL=self.url, RUNPOD_API_KEY=self.key)
        self._environment.start()
        return self

    def __exit__(self, *error):
        self._environment.stop()
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()
        assert not self.violations, self.violations

    def fail(
        self,
        method,
        path,
        status=None,
        detail="",
        *,
        takes_effect=False,
        skip=0,
        times=1,
        seconds=0,
        wait=None,
    ):
        """Spoils calls whose path after /v2 matches the pattern, once `skip` of them have passed.

        Without a status it hangs up. It answers after `seconds`, and `wait` is its Retry-After.
        """
        headers = {} if wait is None else {"Retry-After": str(wait)}
        self.faults.append(Fault(method, path, status, detail, takes_effect, skip, times, seconds, headers))

    def add_pod(self, name, **fields):
        with self._lock:
            pod = {"id": f"pod{next(self._ids):04}", "name": name, "image": "ubuntu", "args": "", "disk": 20}
            pod |= {"mounts": {}, "ports": [], "env": {}, "registry": None, "template": None, "runtime": None}
            pod |= {"gpu": {"id": H100, "count": 1}, "cloud": "SECURE", "dataCenterId": "US-TX-3"}
            pod |= {"cost": 2.99, "locked": False, "globalNetworking": {"enabled": False}, "startedAt": None}
            pod |= {"createdAt": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}", **fields}
            self.pods[pod["id"]] = pod
            self.set_status(pod["id"], fields.get("status", "RUNNING"))
            return pod

    def set_status(self, pod_id, status):
        with self._lock:
            self.pods[pod_id] |= {"status": status, "actions": ACTIONS[status]}
            if status in ("EXITED", "TERMINATED"):
                self.pods[pod_id]["cost"] = 0.0

    def answer(self, method, target, authorization, body):
        """The status, the body and the headers."""
        url = urlsplit(target)
        path, query = url.path.removeprefix("/v2"), dict(parse_qsl(url.query))
        with self._lock:
            self.calls.append((method, path))
            operation = self._operation(method, url.path)
            fault = self._fault(method, path)
            if broken := self._check_request(operation, query, body):
                self.violations += broken
                return *problem(422, "; ".join(broken)), {}
            if authorization != f"Bearer {self.key}":
                status, content = problem(401, f"invalid token {authorization}")
            elif not fault or fault.takes_effect:
                status, content = self._route(method, path.split("/")[1:], query, body)
            if fault:
                status, content = problem(fault.status, fault.detail) if fault.status else (None, None)
            if status:
                self.violations += self._check_response(operation, status, content)
            content = json.loads(json.dumps(content))
        if fault:
            self._closing.wait(fault.seconds)
        return status, content, fault.headers if fault else {}

    def _fault(self, method, path):
        for fault in self.faults:
            if fault.times and fault.method == method and re.fullmatch(fault.path, path):
                if fault.skip:
                    fault.skip -= 1
                else:
                    fault.times -= 1
                    return fault
        return None

    def _route(self, method, parts, query, body):
        match method, parts:
            case "GET", ["pods"]:
                return 200, self._page(int(query.get("cursor", 0)), query.get("includeClusterPods") == "true")
            case "POST", ["pods"]:
                return self._create(body)
            case "GET", ["catalog", "gpus"]:
                return 200, {"gpus": [self._gpu(name, int(query.get("count", 1))) for name in self.prices]}
            case "GET", ["network-volumes", name] if name in self.volumes:
                volume = {"id": name, "name": name, "size": 100, "type": "STANDARD"}
                return 200, volume | {"dataCenter": self.volumes[name]}
            case "GET", ["pods", pod_id] if pod_id in self.pods:
                return 200, self.pods[pod_id]
            case "GET", ["pods", pod_id, "logs"] if pod_id in self.pods:
                lines = self.logs.get(pod_id, [])[-int(query["tail"]) :]
                events = ({"ts": "2026-06-01T12:02:03Z", "source": "system", "line": line} for line in lines)
                return 200, "".join(f"id: {event['ts']}\ndata: {json.dumps(event)}\n\n" for event in events)
            case (("DELETE" | "POST"), ["pods", pod_id, *_]) if "cluster" in self.pods.get(pod_id, ()):
                return problem(409, "the pod is a member of a cluster")
            case "DELETE", ["pods", pod_id] if pod_id in self.pods:
                del self.pods[pod_id]
                return 204, None
            case "POST", ["pods", pod_id, "action"] if pod_id in self.pods:
                if body["action"] != "stop" or "stop" not in self.pods[pod_id]["actions"]:
                    return problem(409, "action not valid for the pod's status")
                self.set_status(pod_id, "EXITED")
                return 200, self.pods[pod_id]
        return problem(404, "resource not found")

    def _page(self, start, with_members):
        pods = [pod for pod in reversed(self.pods.values()) if with_members or "cluster" not in pod]
        if not self.page_size:
            return {"pods": pods}
        end = start + self.page_size
        paging = {"hasNextPage": end < len(pods), "nextCursor": str(end) if end < len(pods) else None}
        return {"pods": pods[start:end], "pagination": paging}

    def _has(self, gpus):
        held = sum(pod["gpu"]["count"] for pod in self.pods.values() if pod["cost"] and "gpu" in pod)
        return self.stock is None or held + gpus <= self.stock

    def _gpu(self, name, gpus):
        (short, memory, *_), price = GPUS[name], self.prices[name]
        level = "HIGH" if self._has(gpus) else "NONE"
        centres = [{"id": each, "name": each, "availability": level} for each in self._centres_with(name)]
        return {
            "id": name,
            "name": short,
            "memory": memory,
            "pool": None,
            "manufacturer": name.split()[0],
            **{cloud: bool(price[cloud]) for cloud in price},
            "price": {cloud: float(price[cloud]) for cloud in price},
            "maxCount": {"secure": 8, "community": 8},
            "availability": level if centres else "NONE",
            **({"dataCenters": centres} if centres else {}),
        }

    def _centres_with(self, name):
        return [centre for centre, cards in self.centres.items() if name in cards]

    def _create(self, body):
        gpu, cloud = body["gpu"], body.get("cloud", "SECURE")
        if gpu["id"] not in self.prices:
            return problem(400, "invalid GPU type")
        if len(body.get("mounts", ())) > 1:
            return problem(400, "persistent and network mounts are mutually exclusive")
        cost = round(float(self.prices[gpu["id"]][cloud.lower()]) * gpu["count"], 6)
        if cost > self.credit:
            return problem(402, "insufficient balance")
        centres = self._centres_with(gpu["id"])
        if not cost or not centres or not self._has(gpu["count"]):
            return problem(400, "There are no instances currently available")
        self.created.append(body)
        fields = {key: value for key, value in body.items() if key != "dataCenterIds"}
        preferred = [centre for centre in body.get("dataCenterIds", ()) if centre in centres]
        fields["dataCenterId"] = (preferred or centres)[0]
        return 201, self.add_pod(**fields | {"cost": cost, "status": self.first_status} | self.granted)

    def _operation(self, method, path):
        for template, operations in self.spec["paths"].items():
            if re.fullmatch(re.sub(r"{\w+}", "[^/]+", template), path) and method.lower() in operations:
                return operations[method.lower()]
        raise LookupError(f"There is no {method} {path}.")

    def _resolved(self, node):
        if "$ref" not in node:
            return node
        *_, kind, name = node["$ref"].split("/")
        return self.spec["components"][kind][name]

    def _errors(self, schema, value):
        validator = Draft202012Validator(schema | {"components": self.spec["components"]})
        return [f"{error.json_path}: {error.message[:200]}" for error in validator.iter_errors(value)]

    def _check_request(self, operation, query, body):
        schemas = {
            each["name"]: each["schema"] for each in map(self._resolved, operation.get("parameters", ()))
        }
        if self.page_size:
            schemas["cursor"] = {"type": "string"}
        errors = [f"There is no parameter {name}." for name in query.keys() - schemas.keys()]
        for name in query.keys() & schemas.keys():
            read = {"array": lambda text: text.split(","), "integer": int}.get(schemas[name].get("type"), str)
            errors += self._errors(schemas[name], read(query[name]))
        if "requestBody" in operation:
            return errors + self._errors(
                operation["requestBody"]["content"]["application/json"]["schema"], body
            )
        return errors + ["It takes no body."] * (body is not None)

    def _check_response(self, operation, status, body):
        responses = operation["responses"]
        content = self._resolved(responses.get(str(status), responses["default"])).get("content")
        if not content:
            return [f"A {status} has no body."] * (body is not None)
        return self._errors(content[_media_type(status, body)]["schema"], body)


def _media_type(status, content):
    if isinstance(content, str):
        return "text/event-stream"
    return "application/json" if status < 400 else "application/problem+json"


class _Handler(BaseHTTPRequestHandler):
    def respond(self):
        fake, sent = self.server.fake, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            status, content, headers = fake.answer(
                self.command, self.path, self.headers["Authorization"], json.loads(sent) if sent else None
            )
        except Exception as error:
            fake.violations.append(repr(error))
            return
        if isinstance(content, str):  # A stream of events has no end.
            self.send_response(status)
            self.send_header("Content-Type", _media_type(status, content))
            self.end_headers()
            self.wfile.write(content.encode())
            fake._closing.wait(60)
        elif status:
            data = b"" if content is None else json.dumps(content).encode()
            with suppress(ConnectionError):
                self.send_response(status)
                headers = headers | {
                    "Content-Type": _media_type(status, content),
                    "Content-Length": str(len(data)),
                }
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(data)

    do_GET = do_POST = do_DELETE = respond

    def log_message(self, *arguments):
        pass
