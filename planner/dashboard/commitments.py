"""How much of each commitment is used, and how much is wasted."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal

from core.slots import HOUR, instant
from fleet.models import Commitment, Pool
from fleet.models.quotes import POOL_KEY
from planner.models import Run
from planner.plans.snapshots import live_snapshot, run_snapshot
from planner.scheduling.durations import planned_runs

WARNING_DAYS = 30


@dataclass(frozen=True)
class CommitmentUse:
    """In GPU hours, and in the commitment's currency. `waste` is the price of what has passed unused."""

    commitment: Commitment
    passed: float
    used: float
    planned: float
    waste: Decimal
    days_left: float

    @property
    def share_used(self) -> float | None:
        return self.used / self.passed if self.passed else None

    @property
    def ends_soon(self) -> bool:
        return 0 < self.days_left <= WARNING_DAYS


def commitment_uses(now: datetime) -> list[CommitmentUse]:
    commitments = list(Commitment.objects.select_related("site", "gpu_type", "quote"))
    if not commitments:
        return []
    lines, pools_by_line = {each.quote.pool_key for each in commitments}, defaultdict[object, set[int]](set)
    for pk, *line in Pool.objects.values_list("pk", *POOL_KEY):
        if tuple(line) in lines:
            pools_by_line[tuple(line)].add(pk)
    rows = Run.objects.filter(
        pool__in=set().union(*pools_by_line.values()), ends_at__gt=min(each.starts_at for each in commitments)
    )
    past = [run_snapshot(run) for run in rows.order_by()]
    snapshot, uses = live_snapshot(now), []
    ahead = [*(run for run in snapshot.runs if run.is_open), *planned_runs(snapshot)]
    for commitment in commitments:
        start, end = instant(commitment.starts_at), instant(commitment.ends_at)
        until = min(max(start, snapshot.now), end)
        pools = pools_by_line[commitment.quote.pool_key]
        passed, whole = (commitment.num_gpus * (at - start) / HOUR for at in (until, end))
        used = min(passed, sum(run.gpu_hours(start, until) for run in past if run.pool_id in pools))
        planned = sum(run.gpu_hours(until, end) for run in ahead if run.pool_id in pools)
        waste = commitment.total_price * Decimal(str(passed - used)) / Decimal(str(whole))
        uses.append(CommitmentUse(commitment, passed, used, planned, waste, (end - snapshot.now) / HOUR / 24))
    return uses
