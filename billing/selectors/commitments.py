"""How much of each commitment is used, according to runs and invoices, and how much is wasted."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from decimal import Decimal

from billing.selectors.billed_hours import Hourly, billed_hours, by_hour
from core.slots import HOUR, Instant, instant, to_datetime
from fleet.models import Commitment, Pool, Purchase
from fleet.models.quotes import POOL_KEY
from planner.plans.snapshots import live_snapshot
from planner.runs.estimates import runs_between
from planner.scheduling.durations import planned_runs

WARNING_DAYS = 30


@dataclass(frozen=True)
class CommitmentUse:
    """In GPU hours. Of those that have `passed`, runs or invoices say something about the `known` ones."""

    commitment: Commitment
    passed: float
    known: float
    used: float
    planned: float
    days_left: float

    @property
    def unknown(self) -> float:
        return self.passed - self.known

    @property
    def share_used(self) -> float | None:
        return self.used / self.known if self.known else None

    @property
    def waste(self) -> Decimal | None:
        """The price of the known hours that went unused, in the commitment's currency."""
        unused = Decimal(f"{max(0, self.known - self.used):.6f}")
        return self.commitment.total_price * unused / self.commitment.gpu_hours if self.known else None

    @property
    def ends_soon(self) -> bool:
        return 0 < self.days_left <= WARNING_DAYS


def price_between(commitment: Commitment, start: Instant, end: Instant) -> Decimal:
    """Its price, spread evenly over its term, in its own currency."""
    since, until = instant(commitment.starts_at), instant(commitment.ends_at)
    seconds = max(0, min(end, until) - max(start, since))
    return Decimal(commitment.total_price) * seconds / max(1, until - since)


def commitment_uses(now: datetime) -> list[CommitmentUse]:
    """Each commitment's use so far, and what is planned for it."""
    commitments = list(Commitment.objects.select_related("site", "gpu_type", "quote"))
    if not commitments:
        return []
    snapshot, owners = live_snapshot(now), _owners(commitments)
    ahead = [*(run for run in snapshot.runs if run.is_open), *planned_runs(snapshot)]
    uses = []
    for use in _uses(commitments, owners, 0, snapshot.now):
        each = use.commitment
        end = instant(each.ends_at)
        until = min(max(instant(each.starts_at), snapshot.now), end)
        planned = sum(run.gpu_hours(until, end) for run in ahead if owners.get(run.pool_id) == each.pk)
        uses.append(replace(use, planned=planned))
    return uses


def commitment_uses_between(start: Instant, end: Instant) -> list[CommitmentUse]:
    """The use in a time that has passed, of the commitments that ran in it."""
    running = Commitment.objects.filter(starts_at__lt=to_datetime(end), ends_at__gt=to_datetime(start))
    commitments = list(running.select_related("site", "gpu_type", "quote"))
    return _uses(commitments, _owners(commitments), start, end) if commitments else []


def _owners(commitments: Sequence[Commitment]) -> dict[int, int | None]:
    """For each pool at their sites, the id of the commitment whose pool it is."""
    by_key = {each.quote.pool_key: each.pk for each in commitments}
    rented = Pool.objects.filter(site__in={each.site_id for each in commitments})
    return {pk: by_key.get(tuple(key)) for pk, *key in rented.values_list("pk", *POOL_KEY)}


def _uses(
    commitments: Sequence[Commitment], owners: dict[int, int | None], start: Instant, end: Instant
) -> list[CommitmentUse]:
    terms = {
        each.pk: (max(start, instant(each.starts_at)), min(end, instant(each.ends_at)))
        for each in commitments
    }
    alike = defaultdict(list)
    for each in sorted(commitments, key=lambda each: (each.starts_at, each.pk)):
        alike[each.site_id, each.gpu_type_id].append(each)
    known, used = Counter[int](), Counter[int]()
    for group in alike.values():
        for pk, size, taken in _known_hours(group, owners, {each.pk: terms[each.pk] for each in group}):
            known[pk] += size
            used[pk] += taken
    uses = []
    for each in commitments:
        since, until = terms[each.pk]
        hours = (each.num_gpus * max(0, until - since) / HOUR, known[each.pk] / HOUR, used[each.pk] / HOUR)
        uses.append(CommitmentUse(each, *hours, 0, (instant(each.ends_at) - end) / HOUR / 24))
    return uses


def _known_hours(
    group: Sequence[Commitment], owners: dict[int, int | None], terms: dict[int, tuple[Instant, Instant]]
) -> list[tuple[int, int, int]]:
    """A commitment's id, and the GPU seconds that it had and that were used, for each known hour of `terms`.

    They are for one site and GPU type. Each takes its own runs first, and then the oldest is filled first.
    """
    start, end = min(since for since, _ in terms.values()), max(until for _, until in terms.values())
    if start >= end:
        return []
    site, gpu_type = group[0].site, group[0].gpu_type
    billed = billed_hours(site, gpu_type.name, start, end)
    own = defaultdict[int | None, Hourly](Counter)
    unbilled, unbilled_prepaid = Hourly(), Hourly()
    runs = runs_between(to_datetime(start), to_datetime(end)).order_by()
    runs = runs.filter(pool__site=site, pool__gpu_type=gpu_type, pool__purchase=Purchase.ON_DEMAND)
    columns = ("pk", "pool", "num_gpus", "pool__instance_gpus", "starts_at", "ends_at")
    for pk, pool_id, gpus, instance_gpus, starts_at, ends_at in runs.values_list(*columns).iterator():
        gpus += -gpus % (instance_gpus or 1)
        for hour, seconds in by_hour(max(start, instant(starts_at)), min(end, instant(ends_at))):
            own[owners[pool_id]][hour] += gpus * seconds
            if not billed.has_run(pk, hour):
                unbilled[hour] += gpus * seconds
                unbilled_prepaid[hour] += gpus * seconds if owners[pool_id] else 0
    found = []
    for hour in billed.known | billed.all.keys() | unbilled.keys():
        # A run that is matched with no line may still be one of them, so the two are not added. But a run
        # on a commitment is additional where the invoice has no covered hours to show for it.
        unlisted = max(0, unbilled_prepaid[hour] - billed.covered[hour])
        left = max(billed.all[hour] + unlisted, unbilled[hour])
        sizes, taken = {}, {}
        for each in group:
            since, until = terms[each.pk]
            sizes[each.pk] = each.num_gpus * max(0, min(until, hour + HOUR) - max(since, hour))
            taken[each.pk] = min(sizes[each.pk], own[each.pk][hour], left)
            left -= taken[each.pk]
        for pk, size in sizes.items():
            more = min(size - taken[pk], left)
            left -= more
            found.append((pk, size, taken[pk] + more))
    return found
