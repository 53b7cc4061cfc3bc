"""The fleet as plain, frozen values, for planning without the database."""

from collections import Counter
from dataclasses import dataclass, field, replace
from datetime import datetime, time, tzinfo
from decimal import Decimal
from functools import cached_property

from core.slots import FOREVER, Instant
from fleet.sharing.slices import SliceKind
from fleet.tariff import Offer, Tariff


@dataclass(frozen=True)
class SiteSnapshot:
    id: int
    slug: str
    name: str
    is_own: bool
    copy_minutes: int  # The start-up time of a job whose data is elsewhere, on top of copying it.
    copy_price_per_gb: Decimal
    bandwidth_gbit: float | None = None
    region: str = ""


@dataclass(frozen=True)
class Downtime:
    start: Instant
    end: Instant
    interrupts: bool


@dataclass(frozen=True)
class Drain:
    """GPUs of one node that take no new job. With `is_whole`, the jobs on the node hold some of these."""

    node_id: int
    gpus: int
    start: Instant
    end: Instant
    is_whole: bool
    is_in_service: bool = False  # They work, and are kept for or held by outside jobs.


@dataclass(frozen=True)
class NodeSnapshot:
    id: int
    rack_id: int
    name: str
    num_gpus: int
    shared_nodes_id: int | None = None


@dataclass(frozen=True)
class SharingSnapshot:
    """A group of nodes that are set aside. `teams` are those that it serves; None is all."""

    id: int
    kinds: tuple[SliceKind, ...]
    teams: frozenset[int] | None = None
    # The slices that outside jobs hold, or that a node lacks: its id, their kind's name, and how many.
    unavailable: tuple[tuple[int, str, int], ...] = ()

    def serves(self, team_id: int) -> bool:
        return self.teams is None or team_id in self.teams


@dataclass(frozen=True)
class RackSnapshot:
    id: int
    name: str
    num_gpus: int
    added: Instant = -FOREVER
    retired: Instant = FOREVER
    outages: tuple[Downtime, ...] = ()
    drains: tuple[Drain, ...] = ()
    nodes: tuple[NodeSnapshot, ...] = ()

    @cached_property
    def parts(self) -> tuple[NodeSnapshot, ...]:
        """Its nodes. Where those are unknown, as in a replay, the whole rack counts as one."""
        return self.nodes or (NodeSnapshot(-self.id, self.id, self.name, self.num_gpus),)

    @cached_property
    def whole_gpus(self) -> int:
        """The GPUs that are not set aside for sharing."""
        return sum(node.num_gpus for node in self.parts if node.shared_nodes_id is None)

    @cached_property
    def downtimes(self) -> tuple[Downtime, ...]:
        """Its outages, and the times before it was added and after it was removed."""
        return (Downtime(-FOREVER, self.added, False), *self.outages, Downtime(self.retired, FOREVER, True))

    def is_up(self, start: Instant, end: Instant) -> bool:
        exists = self.added <= start and end <= self.retired
        return exists and not any(down.start < end and down.end > start for down in self.outages)


@dataclass(frozen=True)
class ReservationSnapshot:
    id: int
    team_id: int
    num_gpus: int
    start: Instant
    end: Instant


@dataclass(frozen=True)
class Launcher:
    """What a pool's back end asks of a job. `teams` are those that have their own `identity`; None is all."""

    needs_image: bool
    teams: frozenset[int] | None
    identity: str  # such as "Unix user"
    root_id: int = 0  # its storage root
    has_bucket: bool = True  # Its root is on S3, which every connection reaches.


@dataclass(frozen=True)
class PoolSnapshot:
    id: int
    slug: str
    name: str
    site: SiteSnapshot
    gpu_type: str
    memory_gb: int
    platform: str
    speed: float
    purchase: str
    racks: tuple[RackSnapshot, ...] = ()
    offers: tuple[Offer, ...] = ()  # in order of time, never overlapping
    overrun_offers: tuple[Offer, ...] = ()  # What a run pays that outlasts this pool's commitment.
    reservations: tuple[ReservationSnapshot, ...] = ()
    lead_minutes: int = 0
    staffed: tuple[time, time] | None = None
    staffed_at_weekends: bool = True
    is_observed: bool = False
    launcher: Launcher | None = None
    unavailable_until: Instant = 0  # It had no capacity, so nothing starts there before then.
    sharing: tuple[SharingSnapshot, ...] = ()
    # Of a rented pool: the most GPUs in one machine, and the least of a job that may span several.
    machine_gpus: int = 1
    spans_from: int = 2

    @property
    def takes_any_size(self) -> bool:
        return self.spans_from <= self.machine_gpus + 1

    def tariff(self, start: Instant, end: Instant) -> Tariff | None:
        """The prices of a run, also past a commitment's end. None if nothing is on offer at `start`."""
        tariff = Tariff.covering(self.offers, start, end)
        return tariff.extended(self.overrun_offers, end) if tariff and self.overrun_offers else tariff

    def extend(self, tariff: Tariff, end: Instant) -> Tariff:
        """Add the present prices to those of a run that now goes on until `end`."""
        return tariff.extended(self.offers, end).extended(self.overrun_offers, end)

    def keeps_together(self, num_gpus: int) -> bool:
        """Whether that many GPUs come in one machine, or in the largest ones with an interconnect."""
        return not self.machine_gpus < num_gpus < self.spans_from

    @cached_property
    def nodes(self) -> dict[int, NodeSnapshot]:
        return {node.id: node for rack in self.racks for node in rack.parts}

    @cached_property
    def _gpus_by_retirement(self) -> Counter[Instant]:
        gpus = Counter[Instant]()
        for rack in self.racks:
            gpus[rack.retired] += rack.num_gpus
        return gpus

    def without_outages_before(self, now: Instant) -> "PoolSnapshot":
        def from_now(rack: RackSnapshot) -> RackSnapshot:
            outages = tuple(each for each in rack.outages if each.end > now)
            return replace(
                rack, outages=outages, drains=tuple(each for each in rack.drains if each.end > now)
            )

        if not any(rack.outages or rack.drains for rack in self.racks):
            return self
        return replace(self, racks=tuple(from_now(r) if r.outages or r.drains else r for r in self.racks))

    def slice_kind(self, shared_nodes_id: int | None, name: str) -> SliceKind | None:
        kinds = (kind for group in self.sharing if group.id == shared_nodes_id for kind in group.kinds)
        return next((kind for kind in kinds if kind.name == name), None)

    def unavailable_slices(self, shared_nodes_id: int | None, name: str) -> dict[int, int]:
        """How many of one kind, by node."""
        rows = (row for group in self.sharing if group.id == shared_nodes_id for row in group.unavailable)
        return {node_id: number for node_id, kind, number in rows if kind == name}

    def most_whole_gpus(self, since: Instant) -> int | None:
        """`largest_size` without the nodes that are set aside."""
        if self.sharing:
            return sum(rack.whole_gpus for rack in self.racks if rack.retired > since)
        return self.largest_size(since)

    @property
    def is_own(self) -> bool:
        return self.purchase == "own"

    def largest_size(self, since: Instant) -> int | None:
        """The most GPUs that it can ever give from `since` on, outages aside. None is unlimited."""
        if self.is_own:
            return sum(gpus for retired, gpus in self._gpus_by_retirement.items() if retired > since)
        limits = [offer.max_gpus for offer in self.offers if offer.end > since]
        return None if None in limits else max(filter(None, limits), default=0)

    def is_staffed(self, at: Instant, zone: tzinfo) -> bool:
        local = datetime.fromtimestamp(at, zone)
        if local.weekday() >= 5 and not self.staffed_at_weekends:
            return False
        if self.staffed is None:
            return True
        opens, closes = self.staffed
        return opens <= local.time() < closes if opens < closes else not closes <= local.time() < opens


@dataclass(frozen=True)
class Fleet:
    sites: dict[int, SiteSnapshot]
    pools: dict[int, PoolSnapshot]
    # By currency, the rented pools that cannot be planned on for lack of its exchange rate.
    lacking_rate: dict[str, list[PoolSnapshot]] = field(default_factory=dict)
    # For each rented pool that is left out, the name of one that is at least as good in every respect.
    dominated_by: dict[int, str] = field(default_factory=dict)
