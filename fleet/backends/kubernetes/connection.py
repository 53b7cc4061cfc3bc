"""Calls to the API server with the dispatcher's credentials, and what their failures mean."""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fleet.backends.errors import BackendError, NeedsAdmin, NoCapacity, Rejected, Unreachable
from fleet.backends.kubernetes.client import items
from fleet.backends.kubernetes.objects import Object

CONNECT_SECONDS, ALL_SECONDS = 5, 22


class Missing(NeedsAdmin):
    pass


class Conflict(Unreachable):
    pass


class Connection:
    """The calls of one operation, which share a budget of ALL_SECONDS."""

    def __init__(self, client: Any, api: Any) -> None:
        self.core, self.batch = client.CoreV1Api(api), client.BatchV1Api(api)
        self.client, self.api = client, api
        self.deadline = time.monotonic() + ALL_SECONDS

    def call(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Object:
        with self._translated_errors():
            answer: Object = json.loads(self._send(method, *arguments, **options).data)
            return answer

    def read(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> bytes:
        with self._translated_errors():
            return bytes(self._send(method, *arguments, **options).data)

    def listed(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> list[Object]:
        with self._translated_errors():
            return list(items(lambda **page: self._send(method, *arguments, **options, **page)))

    def _send(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if (left := self.deadline - time.monotonic()) <= 0:
            raise Unreachable("Kubernetes answers too slowly.")
        options |= {"_preload_content": False, "_request_timeout": (min(CONNECT_SECONDS, left), left)}
        return method(*arguments, **options)

    @contextmanager
    def _translated_errors(self) -> Iterator[None]:
        from urllib3.exceptions import HTTPError

        try:
            yield
        except self.client.ApiException as error:
            raise _classify(error.status or 0, str(error.reason), error.body) from None
        except (HTTPError, OSError) as error:
            raise Unreachable(f"Kubernetes cannot be reached: {error}") from None


@contextmanager
def connect(context: str) -> Iterator[Connection]:
    """Reads the credentials each time, since tokens are rotated. Raises only BackendError."""
    try:
        from kubernetes import client, config
    except ImportError:
        raise NeedsAdmin("Install gpuplan with the extra `kubernetes`.") from None
    settings = client.Configuration()
    loaders: Any = config  # They have no annotations.
    files = os.environ.get("KUBECONFIG") or "~/.kube/config"
    try:
        if context or any(Path(each).expanduser().is_file() for each in files.split(os.pathsep)):
            loaders.load_kube_config(files, context or None, settings, persist_config=False)
        else:
            loaders.load_incluster_config(settings)
    except Exception:  # Of any kind, and its text may quote a line of the credentials.
        wanted = f"the context “{context}”" if context else "a current context"
        raise NeedsAdmin(f"gpuplan has no readable kubeconfig with {wanted}. Set KUBECONFIG.") from None
    settings.retries = False
    try:
        with client.ApiClient(settings) as api:
            yield Connection(client, api)
    except (ValueError, LookupError, TypeError, AttributeError, OSError) as error:
        # Only its kind is told: the complaint about a malformed header quotes the token.
        raise Unreachable(
            f"The kubeconfig does not lead to a Kubernetes API server ({type(error).__name__})."
        ) from None


def _classify(status: int, reason: str, body: str | bytes | None) -> BackendError:
    if not status:
        return Unreachable(f"Kubernetes cannot be reached: {' '.join(reason.split())}")
    if status == 401:
        return NeedsAdmin("Kubernetes answered 401. The credentials are wrong or have expired.")
    try:
        detail = str(json.loads(body or "")["message"])[:600]
    except (ValueError, LookupError, TypeError):
        detail = reason
    message = f"Kubernetes answered {status}: {detail}"
    if status == 403 and "exceeded quota" in detail:
        return NoCapacity(message)
    if status in (400, 413, 422) or (status == 403 and "denied" in detail):  # by an admission policy
        return Rejected(message)
    kinds: dict[int, type[BackendError]] = {403: NeedsAdmin, 404: Missing, 409: Conflict}
    return kinds.get(status, Unreachable)(message)
