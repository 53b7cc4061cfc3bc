"""The past outages of Slurm's nodes, as far as they are not on record."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from core.slots import FOREVER, Instant, instant, to_datetime
from fleet.models import Node, Outage

# A sync notes an outage up to a report late, which leaves a remnant of the same outage in the history.
SHORTEST_REMNANT_SECONDS = 120
Span = tuple[Instant, Instant]


@dataclass(frozen=True, slots=True)
class NodeEvent:
    row: int
    names: str  # as the file has them
    hosts: tuple[str, ...]
    start: Instant
    end: Instant
    fault: str
    is_down: bool


def missing_outages(
    events: Iterable[NodeEvent], hosts: Mapping[str, Sequence[Node]]
) -> Iterator[tuple[NodeEvent, list[Outage]]]:
    """Each event, with unsaved outages for the times at which its nodes have none. Two would count twice."""
    recorded = defaultdict[int | None, list[Span]](list)
    pools = {node.rack.pool_id for nodes in hosts.values() for node in nodes}
    stored = Outage.objects.filter(pool__in=pools).exclude(node=None)
    for node_id, starts_at, ends_at in stored.values_list("node", "starts_at", "ends_at"):
        recorded[node_id].append((instant(starts_at), instant(ends_at) if ends_at else FOREVER))
    for event in events:
        outages = []
        for node in (node for host in event.hosts for node in hosts[host]):
            for start, end in _uncovered((event.start, event.end), recorded[node.pk]):
                if (start, end) == (event.start, event.end) or end - start >= SHORTEST_REMNANT_SECONDS:
                    recorded[node.pk].append((start, end))
                    outages.append(_outage(event, node, start, end))
        yield event, outages


def _uncovered(span: Span, others: Iterable[Span]) -> Iterator[Span]:
    at, end = span
    for other_start, other_end in sorted(each for each in others if each[0] < end and each[1] > at):
        if at < other_start:
            yield at, other_start
        at = max(at, other_end)
    if at < end:
        yield at, end


def _outage(event: NodeEvent, node: Node, start: Instant, end: Instant) -> Outage:
    return Outage(
        kind=Outage.Kind.FAILURE if event.is_down else Outage.Kind.MAINTENANCE,
        pool_id=node.rack.pool_id,
        rack=node.rack,
        node=node,
        num_gpus=node.num_gpus,
        starts_at=to_datetime(start),
        ends_at=to_datetime(end),
        note=event.fault[:200],
    )
