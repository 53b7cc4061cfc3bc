from django.db.models import Prefetch, QuerySet

from fleet.models import Node, SharedNodes
from fleet.sharing.configuration import File, Group, files_for


def shared_groups() -> QuerySet[SharedNodes]:
    """Each with only its nodes that are in service."""
    groups = SharedNodes.objects.filter(pool__retired_at=None)
    nodes = Prefetch("nodes", Node.objects.filter(rack__retired_at=None))
    return groups.select_related("pool__site", "pool__gpu_type", "team").prefetch_related(nodes)


def configuration_at(site_id: int) -> list[File]:
    """The configuration files for all shared nodes at the site, which is one cluster."""
    groups = []
    for group in shared_groups().filter(pool__site=site_id):
        gpus = {node.name: node.num_gpus for node in group.nodes.all()}
        groups.append(Group(group.pk, group.setup, gpus, group.uses_dra))
    return files_for(groups)
