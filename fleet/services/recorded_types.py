"""What the fleet knows of a cluster's GPU types, against which its nodes' annotations are checked."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import cached_property

from core.imports.report import Report
from fleet.backends.cluster_state import host_of
from fleet.importers.cards import card_in
from fleet.importers.names import GpuNames
from fleet.models import Cluster, Node, Platform
from fleet.selectors import active_racks


class RecordedTypes:
    """It reads only when asked, since most clusters have no such node."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster

    def of_host(self, host: str) -> Mapping[str, int]:
        return self._hosts.get(host, {})

    def is_known(self, product: str) -> bool:
        return bool(card_in(product) or self._names.gpu_type(product).pk)

    @cached_property
    def _hosts(self) -> dict[str, Counter[str]]:
        racks = active_racks().filter(pool__site=self.cluster.site_id, pool__gpu_type__platform=Platform.CUDA)
        nodes = Node.objects.filter(rack__in=racks, is_placeholder=False)
        hosts = defaultdict[str, Counter[str]](Counter)
        for name, gpu_type, gpus in nodes.values_list("name", "rack__pool__gpu_type__name", "num_gpus"):
            hosts[host_of(name)][name.partition("/")[2] or gpu_type] += gpus
        return hosts

    @cached_property
    def _names(self) -> GpuNames:
        return GpuNames(Report(""))
