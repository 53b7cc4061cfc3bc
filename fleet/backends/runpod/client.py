"""HTTP calls to RunPod, and what its errors mean."""

import json
import os
import re
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal
from pathlib import Path
from typing import Any

import httpx

from fleet.backends.errors import BackendError, NeedsAdmin, NoCapacity, Rejected, Unreachable

DEFAULT_URL = "https://api.runpod.io/v2"
# No call starts after the budget, so with its time-outs the last one ends within 30 s.
BUDGET_SECONDS = 12.0
CONNECT_SECONDS = 3.0
READ_SECONDS = 14.0
LONGEST_WAIT_SECONDS = 5
LOG_LINES, LOG_SECONDS = 200, 2.0
# A 400 has no code. When in doubt it is taken for a shortage, which passes and fails no job.
SHORTAGE = re.compile(r"availab|capacity|stock|resources|could not find any", re.IGNORECASE)
BROKEN_RULE = re.compile(
    r"invalid|malformed|must |required|mutually exclusive|not allowed|exactly one|at most one", re.IGNORECASE
)


def base_url() -> str:
    return (os.environ.get("GPUPLAN_RUNPOD_URL") or DEFAULT_URL).rstrip("/")


def _api_key() -> str:
    key = os.environ.get("RUNPOD_API_KEY", "").strip()
    if not key and (path := os.environ.get("RUNPOD_API_KEY_FILE")):
        try:
            key = Path(path).read_text(encoding="utf-8-sig").strip()
        except (OSError, ValueError):
            # Not the path either: it may be the key, set in the wrong variable.
            raise NeedsAdmin("The file that RUNPOD_API_KEY_FILE names cannot be read.") from None
    if not key:
        raise NeedsAdmin("There is no RunPod API key. Set RUNPOD_API_KEY or RUNPOD_API_KEY_FILE.")
    if not re.fullmatch(r"[!-~]+", key):
        raise NeedsAdmin("The RunPod API key has a space or another character that no key has.")
    return key


class WrongState(BackendError):
    """The pod cannot do that now."""


class Client:
    """The calls of one operation, which share a budget of time."""

    def __init__(self, http: httpx.Client, key: str) -> None:
        self._http, self._key = http, key
        self._last_start = time.monotonic() + BUDGET_SECONDS

    def pods(self) -> list[dict[str, Any]]:
        pods: dict[str, dict[str, Any]] = {}
        query = {"includeClusterPods": "true"}  # They are billed too, and left out by default.
        while True:
            page = self._call("GET", "/pods", params=query)
            pods |= {pod["id"]: pod for pod in page["pods"]}
            paging = page.get("pagination") or {}
            if not paging.get("hasNextPage"):
                return list(pods.values())
            if paging.get("nextCursor") in (None, "", query.get("cursor")):
                raise Unreachable("RunPod listed only some of the pods.")
            query |= {"cursor": paging["nextCursor"]}

    def pod(self, pod_id: str) -> Any:
        """Return the pod, or None if it does not exist."""
        return self._call("GET", f"/pods/{pod_id}", tolerated=[404])

    def create(self, body: dict[str, Any]) -> Any:
        return self._call("POST", "/pods", json=body)

    def stop(self, pod_id: str) -> None:
        self._call("POST", f"/pods/{pod_id}/action", json={"action": "stop"}, tolerated=[404])

    def terminate(self, pod_id: str) -> None:
        self._call("DELETE", f"/pods/{pod_id}", tolerated=[404])

    def log(self, pod_id: str) -> list[str]:
        """Return the last lines of the container and of the system. The stream stays open after them."""
        lines: list[str] = []
        path, until = f"/pods/{pod_id}/logs", time.monotonic() + CONNECT_SECONDS + LOG_SECONDS
        timeout = httpx.Timeout(LOG_SECONDS, connect=CONNECT_SECONDS)
        try:
            with self._http.stream("GET", path, params={"tail": LOG_LINES}, timeout=timeout) as response:
                if not response.is_success:
                    raise _error(response.status_code, response.reason_phrase, "GET", path)
                with suppress(httpx.ReadTimeout):
                    for event in response.iter_lines():
                        if event.startswith("data:"):
                            lines.append(json.loads(event.removeprefix("data:"))["line"])
                        if len(lines) >= 2 * LOG_LINES or time.monotonic() > until:
                            break
        except httpx.HTTPError as error:
            raise self._no_answer(error) from None
        return lines

    def catalog(self, cloud: str = "SECURE", count: int = 1) -> list[dict[str, Any]]:
        query = {"include": "AVAILABILITY", "product": "POD", "cloud": cloud, "count": count}
        return list(self._call("GET", "/catalog/gpus", params=query)["gpus"])

    def volume(self, volume_id: str) -> Any:
        return self._call("GET", f"/network-volumes/{volume_id}", tolerated=[404])

    def _call(self, method: str, path: str, *, tolerated: Collection[int] = (), **content: Any) -> Any:
        response = self._send(method, path, content)
        # A 429 did nothing, so this is the one answer after which even a POST may be sent again.
        if response.status_code == 429 and (wait := self._retry_delay(response)) is not None:
            time.sleep(wait)
            response = self._send(method, path, content)
        if response.status_code == 204 or response.status_code in tolerated:
            return None
        if not response.is_success:
            raise _error(response.status_code, self._redacted(_error_detail(response)), method, path)
        return json.loads(response.content, parse_float=Decimal)

    def _send(self, method: str, path: str, content: dict[str, Any]) -> httpx.Response:
        if time.monotonic() > self._last_start:
            raise Unreachable("RunPod answers too slowly.")
        try:
            return self._http.request(method, path, **content)
        except httpx.HTTPError as error:
            raise self._no_answer(error) from None

    def _no_answer(self, error: httpx.HTTPError) -> Unreachable:
        return Unreachable(f"RunPod does not answer: {self._redacted(str(error) or type(error).__name__)}")

    def _retry_delay(self, response: httpx.Response) -> int | None:
        asked = response.headers.get("Retry-After", "")
        longest = min(LONGEST_WAIT_SECONDS, self._last_start - time.monotonic())
        return int(asked) if asked.isdecimal() and int(asked) <= longest else None

    def _redacted(self, text: str) -> str:
        return text.replace(self._key, "[key]")[:500]


@contextmanager
def connect() -> Iterator[Client]:
    key, timeout = _api_key(), httpx.Timeout(READ_SECONDS, connect=CONNECT_SECONDS)
    try:
        http = httpx.Client(base_url=base_url(), headers={"Authorization": f"Bearer {key}"}, timeout=timeout)
    except (httpx.InvalidURL, ImportError, OSError, ValueError):
        raise NeedsAdmin("GPUPLAN_RUNPOD_URL, or a setting for proxies or certificates, is wrong.") from None
    with http:
        try:
            yield Client(http, key)
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            # Not a refusal: the pod may have been created although the answer cannot be read.
            raise Unreachable(f"RunPod's answer cannot be understood ({type(error).__name__}).") from error


def _error_detail(response: httpx.Response) -> str:
    try:
        problem = response.json()
        return "; ".join(map(str, [problem["detail"], *(problem.get("errors") or ())]))
    except (ValueError, LookupError, TypeError):
        return response.reason_phrase


def _error(status: int, detail: str, method: str, path: str) -> BackendError:
    answer = f"({status}: {detail})"
    is_create = (method, path) == ("POST", "/pods")
    if status in (408, 429) or not 400 <= status < 500:
        return Unreachable(f"RunPod cannot answer now {answer}.")
    if status == 401:
        return NeedsAdmin(f"RunPod does not accept the API key {answer}.")
    if status == 402:
        return NeedsAdmin(f"Too little credit: RunPod wants an hour's worth before it starts a pod {answer}.")
    if path.endswith("/action") and status in (400, 409):
        return WrongState(answer)
    if is_create and status == 403:
        # It can be about one GPU type or data centre, so another pool may well work.
        return NoCapacity(f"RunPod does not let this API key rent that pod {answer}.")
    if is_create and status == 400 and (SHORTAGE.search(detail) or not BROKEN_RULE.search(detail)):
        return NoCapacity(f"RunPod has no such pod to give {answer}.")
    if is_create and status in (400, 413, 422):
        return Rejected(f"RunPod rejects the request {answer}.")
    return NeedsAdmin(f"RunPod refuses {method} {path} {answer}.")
