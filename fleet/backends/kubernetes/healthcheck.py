"""Whether a cluster can take gpuplan's jobs."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import product

from core.text import count, listing, sample
from fleet.backends.errors import NeedsAdmin
from fleet.backends.interface import BackendConfig, Finding
from fleet.backends.kubernetes.accounts import LAUNCHER, LAUNCHING, READING, Rule
from fleet.backends.kubernetes.connection import Connection
from fleet.backends.kubernetes.devices import Devices
from fleet.backends.kubernetes.lists import DRA_GROUP, RESOURCE_SLICES, Lists
from fleet.backends.kubernetes.nodes import Nodes
from fleet.backends.kubernetes.objects import PRODUCT_LABELS, Object, labels_of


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
    yield from _check_gpus(cluster, config)
    names = [each["metadata"]["name"] for each in cluster.listed(cluster.core.list_namespace)]
    yield from _check_permissions(cluster, names)
    for team, name in config.accounts.items():
        yield _check_team(cluster, team, name, names)
    yield from (namespace_finding(name, names) for name in config.observed_accounts)


def namespace_finding(name: str, names: Collection[str]) -> Finding:
    exists = name in names
    return Finding(exists, f"The namespace {name} exists." if exists else f"There is no namespace {name}.")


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


def _check_gpus(cluster: Connection, config: BackendConfig) -> Iterator[Finding]:
    nodes, resource_slices = cluster.listed(cluster.core.list_node), {}
    list_them = cluster.client.CustomObjectsApi(cluster.api).list_cluster_custom_object
    with suppress(NeedsAdmin):  # It has no DRA, or the account may not list that.
        resource_slices[RESOURCE_SLICES] = cluster.listed(list_them, DRA_GROUP, "v1", RESOURCE_SLICES.plural)
    found = Nodes(nodes, [], Devices(Lists(resource_slices)))
    offering = [each for each in found.all if not each.is_sliced]
    if sliced := [each.node for each in found.all if each.is_sliced]:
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
        each.observed.gpus
        for each in offering
        if not each.observed.fault and config.node_labels.items() <= labels_of(each.node).items()
    ]
    wanted = " and have the node labels" if config.node_labels else ""
    yield Finding(bool(usable), f"{count(sum(usable), 'GPU')} on nodes that take jobs{wanted}.")
    empty = (node for node in nodes if not found.by_host[node["metadata"]["name"]])
    # Every cloud node has the last of these labels.
    if idle := [node for node in empty if labels_of(node).keys() & PRODUCT_LABELS[:-1]]:
        yield Finding(False, f"The device plugin is missing or failing on {_names(idle)}.")
    if unnamed := [each.node for each in offering if not each.observed.selector]:
        yield Finding(
            False,
            f"No label names the GPU of {_names(unnamed)}, so a job cannot ask for its type: "
            "the GPU Operator, or its feature discovery, is missing.",
        )


def _names(nodes: Sequence[Object]) -> str:
    names = [node["metadata"]["name"] for node in nodes]
    return sample(names if len(names) < 7 else names[:5], len(names))
