"""Whether a cluster can take gpuplan's jobs."""

import json
import ssl
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from http import HTTPStatus
from http.client import HTTPException, HTTPSConnection
from itertools import product
from urllib.parse import urlsplit

from core.text import count, listing, sample
from fleet.backends.errors import BackendError
from fleet.backends.interface import BackendConfig, Finding
from fleet.backends.kubernetes.accounts import LAUNCHER, LAUNCHING, READING, Rule
from fleet.backends.kubernetes.connection import Connection
from fleet.backends.kubernetes.objects import (
    PRODUCT_LABELS,
    Object,
    allocatable,
    condition,
    gpus_in,
    is_for_slices,
    labels_of,
)

SECONDS = 10


def findings(cluster: Connection, config: BackendConfig) -> Iterator[Finding]:
    groups = cluster.call(cluster.client.ApisApi(cluster.api).get_api_versions)["groups"]
    yield Finding(True, "Kubernetes answers, and accepts the credentials.")
    if config.queue:
        has_kueue = any(group["name"] == "kueue.x-k8s.io" for group in groups)
        missing = f"Kueue is missing, so jobs would start without waiting in the queue {config.queue}."
        yield Finding(has_kueue, "Kueue is installed." if has_kueue else missing)
    if config.volume and not config.folder:
        yield Finding(False, f"The volume {config.volume} needs a folder to be mounted at.")
    if denied := list(_denied(cluster, READING, "")):
        yield Finding(False, f"The account may not {listing(denied, 'or')} in the whole cluster.")
        return
    yield from _check_gpus(cluster.listed(cluster.core.list_node), config)
    names = [each["metadata"]["name"] for each in cluster.listed(cluster.core.list_namespace)]
    yield from _check_permissions(cluster, names)
    for team, name in config.accounts.items():
        yield _check_team(cluster, team, name, names)
    yield from (namespace_finding(name, names) for name in config.observed_accounts)


def namespace_finding(name: str, names: Collection[str]) -> Finding:
    exists = name in names
    return Finding(exists, f"The namespace {name} exists." if exists else f"There is no namespace {name}.")


def namespaces_for_observer(address: str, token: str, authority: str) -> set[str] | None:
    """None if the observer's account may not list them. Raises BackendError."""
    url = urlsplit(address)
    context = ssl.create_default_context(cadata=authority or None)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Many clusters' own authorities lack what that asks for.
    try:
        with closing(HTTPSConnection(url.netloc, timeout=SECONDS, context=context)) as server:
            path = f"{url.path.rstrip('/')}/api/v1/namespaces"
            server.request("GET", path, headers={"Authorization": f"Bearer {token}"})
            if (answer := server.getresponse()).status == HTTPStatus.FORBIDDEN:
                return None
            return {each["metadata"]["name"] for each in json.load(answer)["items"]}
    except (HTTPException, OSError, ValueError, KeyError, TypeError) as error:
        raise BackendError(f"The namespaces cannot be listed: {error!r}") from None


def _check_team(cluster: Connection, team: str, name: str, names: Collection[str]) -> Finding:
    fault = ""
    if name not in names:
        fault = f"There is no namespace {name}."
    elif denied := list(_denied(cluster, LAUNCHING, name)):
        fault = f"The account may not {listing(denied, 'or')} in {name}. Bind {LAUNCHER} there."
    if fault:
        return Finding(False, f"Nothing is launched for {team}. {fault}")
    return Finding(True, f"The jobs of {team} can be launched in the namespace {name}.")


def _denied(cluster: Connection, rules: Sequence[Rule], namespace: str) -> Iterator[str]:
    review = cluster.client.AuthorizationV1Api(cluster.api).create_self_subject_access_review
    for rule in rules:
        for group, resource, verb in product(rule["apiGroups"], rule["resources"], rule["verbs"]):
            asked = {"group": group, "resource": resource, "verb": verb, "namespace": namespace}
            if not cluster.call(review, {"spec": {"resourceAttributes": asked}})["status"]["allowed"]:
                yield f"{verb} {resource}"


def _check_permissions(cluster: Connection, names: Sequence[str]) -> Iterator[Finding]:
    if not any(_denied(cluster, LAUNCHING, "")):
        yield Finding(
            True, "The account may start and end jobs in every namespace, which is more than it needs."
        )
        return
    usable = [name for name in names if next(_denied(cluster, LAUNCHING[:1], name), "") != "create jobs"]
    if not usable:
        yield Finding(False, f"The account may start jobs nowhere. Bind {LAUNCHER} in each team's namespace.")
    for name in usable:
        if denied := list(_denied(cluster, LAUNCHING, name)):
            yield Finding(False, f"In {name} the account may not {listing(denied, 'or')}.")
        else:
            yield Finding(True, f"The account may start and end jobs in {name}.")


def _check_gpus(nodes: Sequence[Object], config: BackendConfig) -> Iterator[Finding]:
    offering = [node for node in nodes if _offered_gpus(node)]
    if sliced := [node for node in nodes if is_for_slices(node) and not _offered_gpus(node)]:
        yield Finding(True, f"For slices of GPUs: {_names(sliced)}.")
        if not offering:
            return
    if not offering:
        yield Finding(
            False,
            "No node offers nvidia.com/gpu or amd.com/gpu: the device plugin is missing. "
            "Install it, or the GPU Operator, which includes it.",
        )
        return
    usable = [
        node
        for node in offering
        if condition(node, "Ready")
        and not node.get("spec", {}).get("unschedulable")
        and config.node_labels.items() <= labels_of(node).items()
    ]
    wanted = " and have the node labels" if config.node_labels else ""
    gpus = count(sum(map(_offered_gpus, usable)), "GPU")
    yield Finding(bool(usable), f"{gpus} on nodes that take jobs{wanted}.")
    if idle := [node for node in nodes if _hides_gpus(node)]:
        yield Finding(False, f"The device plugin is missing or failing on {_names(idle)}.")
    if unnamed := [node for node in offering if not labels_of(node).keys() & PRODUCT_LABELS]:
        yield Finding(
            False,
            f"No label names the GPU of {_names(unnamed)}, so a job cannot ask for its type: "
            "the GPU Operator, or its feature discovery, is missing.",
        )


def _hides_gpus(node: Object) -> bool:
    has_gpus = labels_of(node).keys() & PRODUCT_LABELS[:-1]  # Every cloud node has the last.
    return bool(has_gpus) and not is_for_slices(node) and not _offered_gpus(node)


def _offered_gpus(node: Object) -> int:
    return gpus_in(allocatable(node))


def _names(nodes: Sequence[Object]) -> str:
    names = [node["metadata"]["name"] for node in nodes]
    return sample(names if len(names) < 7 else names[:5], len(names))
