"""A connection is one Slurm cluster, Kubernetes cluster or provider account.

How it observes is stored in a Cluster, and how it launches in a Backend. It has either or both.
"""

from dataclasses import dataclass
from typing import Any, Self

from django.db.models import Q, QuerySet
from django.urls import reverse

from fleet.backends.base import BackendType
from fleet.backends.registry import BACKEND_TYPES
from fleet.models import Backend, Cluster, Pool, TeamMapping


@dataclass(frozen=True)
class Connection:
    cluster: Cluster | None
    backend: Backend | None

    @classmethod
    def of(cls, part: Cluster | Backend) -> Self:
        if isinstance(part, Backend):
            return cls(part.cluster, part)
        return cls(part, getattr(part, "backend", None))

    @classmethod
    def of_mapping(cls, mapping: TeamMapping) -> Self:
        part = mapping.cluster or mapping.backend
        assert part
        return cls.of(part)

    @property
    def record(self) -> Cluster | Backend:
        """The part that gives it its name and its addresses."""
        part = self.cluster or self.backend
        assert part
        return part

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def key(self) -> str:
        return f"{self.record._meta.model_name}-{self.record.pk}"

    @property
    def rules(self) -> BackendType:
        return BACKEND_TYPES[self.record.kind]

    @property
    def kind_label(self) -> str:
        return self.rules.label

    @property
    def launches(self) -> bool:
        return bool(self.backend and self.backend.is_enabled)

    @property
    def pools(self) -> QuerySet[Pool]:
        return Pool.objects.filter(self._is_ours, retired_at=None)

    @property
    def mappings(self) -> QuerySet[TeamMapping]:
        return TeamMapping.objects.filter(self._is_ours)

    @property
    def edit_url(self) -> str:
        return self._url("edit")

    @property
    def delete_url(self) -> str:
        return self._url("delete")

    @property
    def test_url(self) -> str:
        return self._url("test")

    def get_absolute_url(self) -> str:
        return self.record.get_absolute_url()

    def __str__(self) -> str:
        return self.name

    @property
    def _is_ours(self) -> Q:
        return Q(cluster=self.cluster or 0) | Q(backend=self.backend or 0)

    def _url(self, page: str) -> str:
        return reverse(f"{self.record._meta.model_name}-{page}", args=[self.record.pk])


def all_connections() -> list[Connection]:
    parts: list[Cluster | Backend] = [
        *Cluster.objects.select_related("site", "backend"),
        *Backend.objects.filter(cluster=None),
    ]
    return sorted(map(Connection.of, parts), key=lambda each: each.name.casefold())


def connection_names() -> QuerySet[Any, Any]:
    unobserved = Backend.objects.filter(cluster=None).order_by().values_list("name", flat=True)
    return Cluster.objects.order_by().values_list("name", flat=True).union(unobserved)
