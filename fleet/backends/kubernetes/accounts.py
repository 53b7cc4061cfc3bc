"""Service accounts for gpuplan, as objects for `kubectl apply`."""

from collections.abc import Iterable
from typing import Any

from fleet.backends.kubernetes.kinds import CUSTOM_KINDS
from fleet.backends.kubernetes.lists import DRA, KUEUE, PRIORITY_CLASSES, QUOTAS

RBAC = "rbac.authorization.k8s.io"
DISPATCHER, LAUNCHER, HOME = "gpuplan-dispatcher", "gpuplan-launcher", "gpuplan"
Rule = dict[str, list[str]]


def is_reserved(namespace: str) -> bool:
    """Whether it holds Secrets that are no team's."""
    return namespace in ("default", HOME) or namespace.startswith("kube-")


def rule(groups: list[str], resources: list[str], verbs: list[str]) -> Rule:
    return {"apiGroups": groups, "resources": resources, "verbs": verbs}


def account(name: str, namespace: str, rules: list[Rule]) -> list[dict[str, Any]]:
    """Return a service account with a long-lived token and cluster-wide rules."""
    metadata = {"name": name, "namespace": namespace}
    return [
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata},
        {
            "apiVersion": "v1",
            "kind": "Secret",
            "type": "kubernetes.io/service-account-token",
            "metadata": metadata | {"annotations": {"kubernetes.io/service-account.name": name}},
        },
        _role(name, rules),
        _binding("ClusterRoleBinding", {"name": name}, metadata),
    ]


def _role(name: str, rules: list[Rule]) -> dict[str, Any]:
    return {"apiVersion": f"{RBAC}/v1", "kind": "ClusterRole", "metadata": {"name": name}, "rules": rules}


def _binding(kind: str, metadata: dict[str, str], subject: dict[str, str]) -> dict[str, Any]:
    return {
        "apiVersion": f"{RBAC}/v1",
        "kind": kind,
        "metadata": metadata,
        "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": metadata["name"]},
        "subjects": [{"kind": "ServiceAccount", **subject}],
    }


# The observer does without those that a cluster lacks or forbids.
OPTIONAL_LISTS = (*(kind.resource for kind in CUSTOM_KINDS), *KUEUE, *DRA, PRIORITY_CLASSES, QUOTAS)
OBSERVING = [
    rule([group], [each.plural for each in OPTIONAL_LISTS if each.group == group], ["list"])
    for group in dict.fromkeys(each.group for each in OPTIONAL_LISTS)
]
READING = [
    rule([""], ["nodes", "pods", "events", "namespaces", "resourcequotas"], ["list"]),
    rule(["batch"], ["jobs"], ["list"]),
]
# Whoever may create Jobs in a namespace can read its Secrets, so these hold only where they are bound.
LAUNCHING = [
    rule(["batch"], ["jobs"], ["create", "delete"]),
    rule([""], ["pods"], ["deletecollection"]),
    rule([""], ["services"], ["create"]),
]
# Only nodes that use DRA need it, so a test of the connection does not ask for it.
CLAIMING = [rule(["resource.k8s.io"], ["resourceclaimtemplates"], ["create"])]
# Jobs run without it. It is for the log of a pod whose runner has sent none.
READING_LOGS = [rule([""], ["pods/log"], ["get"])]
DISPATCHER_ACCOUNT = [
    {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": HOME}},
    *account(DISPATCHER, HOME, [*READING, *OBSERVING]),
    _role(LAUNCHER, [*LAUNCHING, *CLAIMING, *READING_LOGS]),
]


def dispatcher_account(namespaces: Iterable[str]) -> list[dict[str, Any]]:
    """DISPATCHER_ACCOUNT, and its right to start and end jobs in these namespaces."""
    subject = {"name": DISPATCHER, "namespace": HOME}
    return [
        *DISPATCHER_ACCOUNT,
        *(_binding("RoleBinding", {"name": LAUNCHER, "namespace": each}, subject) for each in namespaces),
    ]
