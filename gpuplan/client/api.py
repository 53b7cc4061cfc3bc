"""Requests to the server, with retries that are safe."""

import json
import ssl
import time
import urllib.request
from collections.abc import Iterator
from http.client import HTTPException
from itertools import count
from typing import Any
from urllib.parse import urlencode

from gpuplan import __version__
from gpuplan.client.credentials import Credentials
from gpuplan.client.errors import Failure, NoAnswer, Refused

TIMEOUT_SECONDS = 60
PAUSES = (0.5, 1.0, 2.0)
# Whoever waits for a job outlasts a restart of the server.
PATIENT_PAUSES = (*PAUSES, *[5.0] * 120)
LONGEST_PAUSE = 60
PASSING_STATUSES = (429, 500, 502, 503, 504)
PAGE_SIZE = 500

Json = dict[str, Any]


class Api:
    def __init__(self, credentials: Credentials) -> None:
        self.url, self._token = credentials
        self.pauses: tuple[float, ...] = PAUSES
        # With no handler for redirects, the token goes nowhere but to its own address.
        self._opener, web = urllib.request.OpenerDirector(), urllib.request
        self._opener.add_handler(web.ProxyHandler())
        self._opener.add_handler(web.HTTPHandler())
        self._opener.add_handler(web.HTTPSHandler())

    def get(self, path: str, **query: object) -> Json:
        given = {name: value for name, value in query.items() if value is not None}
        return self._request(f"{path}?{urlencode(given)}" if given else path, None, "")

    def post(self, path: str, body: Json, *, key: str = "") -> Json:
        """A request that changes anything needs a `key`, so that a retry does not do it again."""
        return self._request(path, json.dumps(body).encode(), key)

    def rows(self, path: str, **query: object) -> Iterator[Json]:
        """Pages go by number: behind a proxy, `next` may name another address."""
        seen = set()
        for number in count(1):
            try:
                page = self.get(path, **query, page=number, page_size=PAGE_SIZE)
            except Refused as error:
                if error.status == 404 and number > 1:  # The list has shrunk meanwhile.
                    return
                raise
            yield from (row for row in page["results"] if row["id"] not in seen)
            seen |= {row["id"] for row in page["results"]}
            if not page["next"]:
                return

    def _request(self, path: str, data: bytes | None, key: str) -> Json:
        headers = {
            "Authorization": f"Bearer {self._token}",
            "Accept": "application/json",
            "Content-Type": "application/json",
            "User-Agent": f"gpuplan/{__version__}",
        } | ({"Idempotency-Key": key} if key else {})
        pauses = iter(self.pauses)
        while True:
            asked_pause = ""
            try:
                request = urllib.request.Request(f"{self.url}/api/v1/{path}", data, headers)
                with self._opener.open(request, timeout=TIMEOUT_SECONDS) as response:
                    status, content = response.status, _object_in(response.read())
            except (OSError, HTTPException) as error:
                reason = getattr(error, "reason", error)
                if isinstance(reason, ssl.SSLCertVerificationError):
                    raise Failure(
                        f"The certificate of {self.url} is refused: {reason.verify_message}."
                    ) from None
                problem = f"{self.url} does not answer: {getattr(reason, 'strerror', None) or reason}."
            else:
                if status < 300 and content is not None:
                    return content
                if 300 <= status < 400:
                    target = response.headers.get("Location", "")[:200]
                    raise Failure(f"{self.url} redirects to {target}. Use the server's own address.")
                code, detail = (str((content or {}).get(name, "")) for name in ("code", "detail"))
                if status not in PASSING_STATUSES and code != "in_progress":
                    raise Refused(detail or f"{self.url} answers {status}, and not as gpuplan.", status, code)
                problem = detail or f"{self.url} answers {status}."
                asked_pause = response.headers.get("Retry-After", "")
            if (pause := next(pauses, None)) is None:
                raise NoAnswer(problem)
            time.sleep(min(LONGEST_PAUSE, int(asked_pause)) if asked_pause.isdecimal() else pause)


def _object_in(data: bytes) -> Json | None:
    try:
        found = json.loads(data)
    except ValueError:
        return None
    return found if isinstance(found, dict) else None
