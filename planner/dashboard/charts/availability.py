"""When a pool's GPUs are out of service or reserved, for the schedule and the fleet map."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from datetime import tzinfo
from itertools import pairwise
from typing import Any, NamedTuple

from core.slots import FOREVER, HOUR, Instant, to_datetime
from core.text import count, moment, sample
from fleet.snapshot import PoolSnapshot

# Each kind's label, and the word for what it affects. The style sheet has a colour for each.
KINDS = {
    "failure": ("Failure", "rack"),
    "maintenance": ("Maintenance", "rack"),
    "drained": ("Down or drained", "node"),
    "restricted": ("Restricted", "node"),
    "reserved": ("Reserved", "team"),
}
MOST_NAMES = 4


class Window(NamedTuple):
    """The GPUs of one rack or node that are out of service, or those of one reservation."""

    start: Instant
    end: Instant
    name: str
    gpus: int
    rack_id: int | None = None
    limit: int | None = None  # The size of the rack or node, which overlapping windows cannot exceed.


def unavailable_spans(
    pool: PoolSnapshot, start: Instant, end: Instant, zone: tzinfo, teams: Mapping[int, str]
) -> list[dict[str, Any]]:
    """For each kind, the spans in which the same GPUs are affected. Times are hours since `start`."""
    by_kind = defaultdict(list)
    for kind, window in _windows(pool, teams):
        if max(window.start, start) < min(window.end, end):
            by_kind[kind].append(window)
    spans = []
    for kind in KINDS:
        edges = {edge for window in by_kind[kind] for edge in (window.start, window.end)}
        for begins, ends in pairwise(sorted(edges)):
            active = [window for window in by_kind[kind] if window.start <= begins < window.end]
            if active and begins < end and ends > start:
                span = _describe(kind, active, f"{pool.name}, {_times(begins, ends, zone)}")
                span["start"] = (max(begins, start) - start) / HOUR
                span["end"] = (min(ends, end) - start) / HOUR
                spans.append(span)
    return spans


def _windows(pool: PoolSnapshot, teams: Mapping[int, str]) -> Iterator[tuple[str, Window]]:
    for rack in pool.racks:
        for outage in rack.outages:
            times = max(outage.start, rack.added), min(outage.end, rack.retired)
            kind = "failure" if outage.interrupts else "maintenance"
            yield kind, Window(*times, rack.name, rack.num_gpus, rack.id, rack.num_gpus)
        for drain in rack.drains:
            times = max(drain.start, rack.added), min(drain.end, rack.retired)
            node = pool.nodes.get(drain.node_id, rack)
            kind = "restricted" if drain.is_in_service else "drained"
            yield kind, Window(*times, node.name, drain.gpus, rack.id, node.num_gpus)
    for held in pool.reservations:
        yield "reserved", Window(held.start, held.end, teams.get(held.team_id, ""), held.num_gpus)


def _describe(kind: str, windows: list[Window], where_and_when: str) -> dict[str, Any]:
    affected = Counter[tuple[int | None, str]]()
    for window in windows:
        gpus = affected[window.rack_id, window.name] + window.gpus
        affected[window.rack_id, window.name] = min(gpus, window.limit or gpus)
    racks = Counter[int]()
    for (rack_id, _), gpus in affected.items():
        if rack_id is not None:
            racks[rack_id] += gpus
    label, noun = KINDS[kind]
    names = sample([name for _, name in affected][:MOST_NAMES], len(affected))
    noun = noun if len(affected) == 1 else f"{noun}s"
    return {
        "kind": kind,
        "gpus": affected.total(),
        "racks": list(racks.items()),
        "lines": [f"{label}: {count(affected.total(), 'GPU')}, {noun} {names}", where_and_when],
    }


def _times(start: Instant, end: Instant, zone: tzinfo) -> str:
    since, until = (moment(to_datetime(at), zone=zone) for at in (start, end))
    return f"{since} to {until}" if end < FOREVER else f"from {since}, with no end set"
