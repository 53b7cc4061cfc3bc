"""Keeps the outages of observed nodes in step with their states and their scheduler's reservations."""

from collections.abc import Iterable, Mapping
from datetime import datetime

from core.bulk import CHUNK
from core.services import audit
from core.slots import instant, to_datetime
from fleet.backends.cluster_state import BEING_REMOVED, ObservedNode, ObservedReservation
from fleet.models import Cluster, Node, Outage


def follow_states(nodes: Mapping[str, Node], seen: Mapping[str, ObservedNode], now: datetime) -> None:
    pools = {node.rack.pool_id for node in nodes.values()}
    outages = Outage.objects.filter(pool__in=pools, ends_at=None).exclude(node=None)
    ongoing = {outage.node_id: outage for outage in outages}
    for name, node in nodes.items():
        outage = ongoing.get(node.pk)
        if outage and name not in seen and outage.note.startswith(BEING_REMOVED):
            continue
        state = seen.get(name) or ObservedNode(name, 0, "", fault=Outage.UNLISTED, is_down=True)
        gpus, facts = _unavailable(node, state)
        # Changing what it takes out of service would change the days that it has covered.
        lost = 0 if facts["is_in_service"] else gpus
        if outage and (not gpus or lost != (0 if outage.is_in_service else outage.num_gpus)):
            outage.ends_at = max(now, outage.starts_at)
            audit.save(outage, by=None, now=now)
            outage = None
        if gpus:
            outage = outage or Outage(pool=node.rack.pool, rack=node.rack, node=node, starts_at=now)
            facts["num_gpus"] = gpus
            if any(getattr(outage, field) != value for field, value in facts.items()):
                for field, value in facts.items():
                    setattr(outage, field, value)
                audit.save(outage, by=None, now=now)


def _unavailable(node: Node, state: ObservedNode) -> tuple[int, dict[str, object]]:
    """How many of its GPUs take no new job, and their outage's other fields."""
    in_slices = min(state.gpus_in_slices, state.gpus)
    gpus = node.num_gpus - (0 if state.fault else state.gpus - in_slices)
    if state.fault:
        is_failure, is_in_service, note = state.is_down, state.is_restricted, state.fault[:200]
    elif gpus == in_slices:
        is_failure, is_in_service, note = False, True, f"outside jobs hold slices of {gpus} of its GPUs"
    else:
        is_failure, is_in_service, note = True, False, f"it offers only {state.gpus} of its GPUs"
    kind = Outage.Kind.FAILURE if is_failure else Outage.Kind.MAINTENANCE
    return gpus, {"kind": kind, "is_in_service": is_in_service, "note": note}


def follow_reservations(
    cluster: Cluster, nodes: Mapping[str, Node], listed: Iterable[ObservedReservation], now: datetime
) -> None:
    """Each is an outage of its nodes, with an end. What has passed of one stays as it was."""

    def identity(outage: Outage) -> tuple[object, ...]:
        span = instant(max(outage.starts_at, now)), outage.ends_at
        return outage.node_id, outage.reservation, outage.num_gpus, outage.is_in_service, span

    wanted = {
        identity(outage := _reserved(each, nodes[name], gpus, now)): outage
        for each in listed
        for name, gpus in each.gpus.items()
        if name in nodes and not each.is_floating
    }
    stored = Outage.objects.filter(pool__cluster=cluster, ends_at__gt=now).exclude(reservation="")
    void = [outage for outage in stored if not wanted.pop(identity(outage), None)]
    for first in range(0, len(void), CHUNK):
        rows = Outage.objects.filter(pk__in=[outage.pk for outage in void[first : first + CHUNK]])
        rows.filter(starts_at__gte=now).delete()
        rows.update(ends_at=now)
    Outage.objects.bulk_create(wanted.values(), batch_size=CHUNK)
    if void or wanted:
        audit.log(cluster, "listed other reservations", by=None)
        for outage in void[:1]:
            outage.ends_at = now
        audit.announce([*wanted.values(), *void][0], by=None, now=now)


def _reserved(reservation: ObservedReservation, node: Node, gpus: int | None, now: datetime) -> Outage:
    name = "".join(filter(str.isprintable, reservation.name))[:100] or "unnamed"
    return Outage(
        pool_id=node.rack.pool_id,
        rack=node.rack,
        node=node,
        num_gpus=min(gpus or node.num_gpus, node.num_gpus),
        starts_at=max(now, to_datetime(reservation.start)),
        ends_at=to_datetime(reservation.end),
        reservation=name,
        is_in_service=not reservation.is_maintenance,
        note=f"{'maintenance' if reservation.is_maintenance else 'reserved'} in Slurm: {name}",
    )
