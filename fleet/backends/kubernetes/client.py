"""Lists a cluster's nodes, Jobs and pods."""

import json
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from fleet.backends.cluster_state import ClusterState
from fleet.backends.errors import BackendError
from fleet.backends.kubernetes.accounts import account, rule
from fleet.backends.kubernetes.parse import view_from

PAGE = 500
TIMEOUT_SECONDS = (5, 20)  # to connect, and to read
HINTS = {401: " The token is wrong or has expired.", 403: " The account may not list nodes, Jobs and pods."}
# An account that can list these and nothing else.
ACCOUNT = account("gpuplan-observer", "default", [rule(["", "batch"], ["nodes", "pods", "jobs"], ["list"])])


def fetch_view(address: str, token: str, authority: str) -> ClusterState:
    """`authority` is a certificate as PEM; without it the system's are trusted. Raises BackendError."""
    try:
        from kubernetes import client
        from urllib3.exceptions import HTTPError
    except ImportError:
        raise BackendError("Install gpuplan with the extra `kubernetes`.") from None
    with tempfile.NamedTemporaryFile("w", suffix=".pem") as certificate:
        certificate.write(authority)
        certificate.flush()
        settings = client.Configuration(host=address.rstrip("/"))
        settings.ssl_ca_cert = certificate.name if authority else None
        settings.retries = False
        try:
            with client.ApiClient(settings, "Authorization", f"Bearer {token}") as api:
                core, batch = client.CoreV1Api(api), client.BatchV1Api(api)
                nodes, jobs = items(core.list_node), items(batch.list_job_for_all_namespaces)
                return view_from(nodes, jobs, items(core.list_pod_for_all_namespaces))
        except client.ApiException as error:
            hint = HINTS.get(error.status, "")
            raise BackendError(f"Kubernetes answered {error.status} {error.reason}.{hint}") from None
        except (HTTPError, OSError) as error:
            raise BackendError(f"Kubernetes cannot be reached: {error}") from None
        except (ValueError, KeyError, TypeError) as error:
            raise BackendError(f"The answer is not that of a Kubernetes API server: {error!r}") from None


def items(list_them: Callable[..., Any]) -> Iterator[dict[str, Any]]:
    """Yield the items of all pages as plain JSON. The client's own objects are many times slower."""
    token = None
    while token != "":
        answer = list_them(
            limit=PAGE, _continue=token, _preload_content=False, _request_timeout=TIMEOUT_SECONDS
        )
        page = json.loads(answer.data)
        yield from page["items"] or ()
        token = page["metadata"].get("continue", "")
