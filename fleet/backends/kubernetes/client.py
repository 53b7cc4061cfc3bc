"""Lists a cluster's nodes, Jobs and pods, and whatever else of use it has and allows."""

import json
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

from fleet.backends.cluster_state import ClusterState
from fleet.backends.errors import BackendError
from fleet.backends.kubernetes.accounts import OBSERVING, OPTIONAL_LISTS, account, rule
from fleet.backends.kubernetes.annotations import TypeRecord
from fleet.backends.kubernetes.lists import QUOTAS, Lists, Resource
from fleet.backends.kubernetes.parse import may_use_gpus, view_from

T = TypeVar("T")
PAGE = 500
TIMEOUT_SECONDS = (5, 20)  # to connect, and to read
HINTS = {401: " The token is wrong or has expired.", 403: " The account may not list nodes, Jobs and pods."}
# An account that can only list.
ACCOUNT = account(
    "gpuplan-observer",
    "default",
    [rule([""], ["nodes", "pods", "namespaces"], ["list"]), rule(["batch"], ["jobs"], ["list"]), *OBSERVING],
)


def fetch_view(address: str, token: str, authority: str, record: TypeRecord | None = None) -> ClusterState:
    """`authority` is a certificate as PEM; without it the system's are trusted. Raises BackendError."""
    return _fetch(address, token, authority, partial(read_view, record=record))


def fetch_namespaces(address: str, token: str, authority: str) -> set[str] | None:
    """None if the account may not list them. Raises BackendError."""
    return _fetch(address, token, authority, _read_namespaces)


def _read_namespaces(client: Any, api: Any) -> set[str] | None:
    try:
        return {each["metadata"]["name"] for each in items(client.CoreV1Api(api).list_namespace)}
    except client.ApiException as error:
        if error.status != 403:
            raise
        return None


def _fetch(address: str, token: str, authority: str, read: Callable[[Any, Any], T]) -> T:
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
                return read(client, api)
        except client.ApiException as error:
            hint = HINTS.get(error.status, "")
            raise BackendError(f"Kubernetes answered {error.status} {error.reason}.{hint}") from None
        except (HTTPError, OSError) as error:
            raise BackendError(f"Kubernetes cannot be reached: {error}") from None
        except (ValueError, KeyError, TypeError) as error:
            raise BackendError(f"The answer is not that of a Kubernetes API server: {error!r}") from None


def read_view(client: Any, api: Any, record: TypeRecord | None = None) -> ClusterState:
    """`client` is the module, and `api` its ApiClient. Pods come first, so that no owner is missed."""
    core = client.CoreV1Api(api)
    nodes = list(items(core.list_node))
    pods = list(filter(may_use_gpus, items(core.list_pod_for_all_namespaces)))
    jobs = list(items(client.BatchV1Api(api).list_job_for_all_namespaces))
    return view_from(nodes, jobs, pods, _optional_lists(client, api), record)


def _optional_lists(client: Any, api: Any) -> Lists:
    custom, versions = client.CustomObjectsApi(api), _served_versions(client, api)
    listers = {
        each: partial(custom.list_cluster_custom_object, each.group, versions[each], each.plural)
        for each in OPTIONAL_LISTS
        if each in versions
    }
    read, forbidden = {}, set()
    for resource, lister in {
        **listers,
        QUOTAS: client.CoreV1Api(api).list_resource_quota_for_all_namespaces,
    }.items():
        try:
            read[resource] = list(items(lister))
        except client.ApiException as error:
            # Any other failure stops the sync: its jobs would seem to have ended.
            if error.status not in (403, 404):
                raise
            if error.status == 403:
                forbidden.add(resource)
    return Lists(read, frozenset(forbidden))


def _served_versions(client: Any, api: Any) -> dict[Resource, str]:
    """The preferred version of each resource in the groups of interest. Every account may ask for them."""
    options = {"_preload_content": False, "_request_timeout": TIMEOUT_SECONDS}
    wanted, versions = {each.group for each in OPTIONAL_LISTS}, dict[Resource, str]()
    for group in json.loads(client.ApisApi(api).get_api_versions(**options).data)["groups"]:
        for version in (each["version"] for each in group["versions"] if group["name"] in wanted):
            answer = client.CustomObjectsApi(api).get_api_resources(group["name"], version, **options)
            for each in json.loads(answer.data)["resources"]:
                versions.setdefault(Resource(group["name"], each["name"]), version)
    return versions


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
