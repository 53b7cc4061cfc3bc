"""Adding, changing and removing pools and racks."""

from collections.abc import Collection, Iterable
from datetime import datetime
from itertools import count

from django.core.exceptions import ValidationError
from django.db import transaction
from django.db.models import Model, QuerySet
from django.utils import timezone

from core.errors import Conflict
from core.models import User
from core.services import audit
from core.text import sample
from fleet.models import FleetDefaults, Node, Outage, Pool, Rack
from fleet.selectors import nodes_of

MAX_RACKS_AT_ONCE = 5_000


@transaction.atomic
def pool_save(pool: Pool, *, by: User | None, gpus: int | None = None, now: datetime | None = None) -> Pool:
    """Save the pool. With `gpus`, add racks of the default size until it has that many."""
    now = now or timezone.now()
    refuse_edits(pool, ["site", "gpu_type", "purchase"], "Add another pool instead.")
    if not pool.pk:
        same = Pool.objects.filter(site=pool.site, gpu_type=pool.gpu_type, purchase=pool.purchase)
        if same.filter(retired_at=None).exists():
            raise ValidationError({"gpu_type": f"{pool} exists already. Add the GPUs to that pool."})
    if not pool.slug:
        purchase = "" if pool.is_own else pool.purchase.replace("_", "-")
        audit.fill_slug(pool, f"{pool.site.slug} {pool.gpu_type} {purchase}")
    audit.save(pool, by=by, now=now)
    if gpus is not None and gpus != pool.gpus:
        _grow(pool, gpus, by=by, now=now)
    return pool


@transaction.atomic
def pool_remove(pool: Pool, *, by: User | None, now: datetime | None = None) -> None:
    """Delete the pool, or retire it if it has runs, so that past days keep their figures."""
    now = now or timezone.now()
    check_pool_can_go(pool)
    try:
        audit.delete(pool, by=by, now=now)
    except Conflict:
        pool.racks.filter(retired_at=None).update(retired_at=now)
        end_node_outages(pool.outages.all(), now)
        _retire(pool, by=by, now=now)


@transaction.atomic
def rack_save(rack: Rack, *, by: User | None, now: datetime | None = None) -> Rack:
    now = now or timezone.now()
    refuse_edits(rack, ["pool", "num_gpus", "gpus_per_node"], "Remove the rack and add another instead.")
    if not rack.pool.is_own:
        raise ValidationError({"pool": "Only own pools have racks."})
    is_new = rack.pk is None
    if is_new:
        defaults = FleetDefaults.load()
        rack.num_gpus = defaults.gpus_per_rack if rack.num_gpus is None else rack.num_gpus
        rack.gpus_per_node = defaults.gpus_per_node if rack.gpus_per_node is None else rack.gpus_per_node
        rack.added_at = now
    rack.name = rack.name or free_rack_names(rack.pool, 1)[0]
    if rack.pool.racks.filter(name=rack.name, retired_at=None).exclude(pk=rack.pk).exists():
        raise ValidationError({"name": "Another rack of this pool has this name."})
    audit.save(rack, by=by, now=now)
    if is_new:
        _add_nodes([rack])
    return rack


@transaction.atomic
def rack_remove(rack: Rack, *, by: User | None, now: datetime | None = None) -> None:
    """Retire the rack. Jobs on it are interrupted, as by a failure."""
    now = now or timezone.now()
    check_rack_can_go(rack)
    end_node_outages(rack.outages.all(), now)
    _retire(rack, by=by, now=now)


def check_pool_can_go(pool: Pool) -> None:
    if not pool.is_own:
        raise Conflict("A rented pool follows its quotes. To stop renting, end them.", code="rented_pool")
    _refuse_if_listed(pool, nodes_of(pool))


def check_rack_can_go(rack: Rack) -> None:
    _refuse_if_listed(rack.pool, rack.nodes.all())


def _refuse_if_listed(pool: Pool, nodes: QuerySet[Node]) -> None:
    if pool.cluster_id is None:
        return
    unlisted = pool.outages.filter(ends_at=None, note=Outage.UNLISTED).exclude(node=None).values("node")
    if names := [node.name for node in nodes.filter(is_placeholder=False).exclude(pk__in=unlisted)]:
        raise Conflict(
            f"{pool.cluster} still lists {sample(names[:3], len(names))}, so the next sync would bring these "
            "GPUs back. Take the nodes out of the scheduler, or remove the cluster, first.",
            code="observed",
        )


def end_node_outages(outages: QuerySet[Outage], now: datetime) -> None:
    """End the open outages of single nodes, when no sync is left to end them."""
    outages.filter(ends_at=None).exclude(node=None).update(ends_at=now)


def refuse_edits(instance: Model, fields: Iterable[str], advice: str) -> None:
    if instance.pk is None:
        return
    stored = type(instance)._default_manager.get(pk=instance.pk)
    if edited := [name for name in fields if getattr(stored, name) != getattr(instance, name)]:
        raise ValidationError(dict.fromkeys(edited, f"This cannot be changed. {advice}"))


def _retire(row: Pool | Rack, *, by: User | None, now: datetime) -> None:
    row.retired_at = now
    row.save(update_fields=["retired_at"])
    audit.log(row, "removed", by=by)
    audit.announce(row, by=by, now=now)


def _grow(pool: Pool, gpus: int, *, by: User | None, now: datetime) -> None:
    if pool.gpus is None:
        raise ValidationError({"gpus": "A rented pool's size comes from its quotes."})
    present, defaults = pool.gpus, FleetDefaults.load()
    if gpus < present:
        raise ValidationError({"gpus": f"The pool has {present:,} GPUs. To shrink it, remove racks."})
    sizes = _split(gpus - present, defaults.gpus_per_rack)
    if len(sizes) > MAX_RACKS_AT_ONCE:
        raise ValidationError(
            {"gpus": f"That is more than the limit of {MAX_RACKS_AT_ONCE:,} racks at once."}
        )
    racks = Rack.objects.bulk_create(
        Rack(pool=pool, name=name, num_gpus=size, gpus_per_node=defaults.gpus_per_node, added_at=now)
        for name, size in zip(free_rack_names(pool, len(sizes)), sizes, strict=True)
    )
    _add_nodes(racks)
    getattr(pool, "_prefetched_objects_cache", {}).pop("racks", None)
    audit.log(pool, "grown", by=by, before={"gpus": present}, after={"gpus": gpus})
    audit.announce(pool, by=by, now=now, fields=["gpus"])


def _split(total: int, size: int) -> list[int]:
    return [min(size, total - taken) for taken in range(0, total, size)]


def free_rack_names(pool: Pool, number: int) -> list[str]:
    taken = set(Rack.objects.filter(pool=pool).values_list("name", flat=True))
    free = (name for index in count(1) if (name := f"{pool.slug}-{index:02}") not in taken)
    return [next(free) for _ in range(number)]


def placeholders_for(rack: Rack, gpus: int, taken: Collection[str] = ()) -> list[Node]:
    prefix = _placeholder_prefix(rack.name, rack.pool.slug)
    names = (name for index in count(1) if (name := f"{prefix}{index}") not in taken)
    return [
        Node(rack=rack, name=next(names), num_gpus=size, is_placeholder=True)
        for size in _split(gpus, rack.gpus_per_node)
    ]


def is_placeholder_name(name: str, rack: str, pool_slug: str) -> bool:
    prefix = _placeholder_prefix(rack, pool_slug)
    return name.startswith(prefix) and name.removeprefix(prefix).isdecimal()


def _placeholder_prefix(rack: str, pool_slug: str) -> str:
    """Return a prefix that is unique at the site, where two pools may both have a rack R1."""
    return f"{rack}-n" if rack.startswith(pool_slug) else f"{pool_slug}-{rack}-n"


def _add_nodes(racks: list[Rack]) -> None:
    Node.objects.bulk_create(node for rack in racks for node in placeholders_for(rack, rack.num_gpus))
