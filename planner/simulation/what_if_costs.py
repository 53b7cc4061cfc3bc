"""The full costs of a what-if's two plans, for the same hours."""

from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal

from core.money import ZERO, to_cents
from core.slots import HOUR, Instant
from fleet.models import Quote
from planner.engine import Score
from planner.scheduling.snapshot import Placements, Snapshot
from planner.scheduling.what_if import Changes
from planner.simulation.fixed_costs import OwnPrices, committed_cost, entered_own_prices, owning_cost


@dataclass(frozen=True)
class FixedCosts:
    owning: Decimal
    committed: Decimal

    @property
    def total(self) -> Decimal:
        return self.owning + self.committed

    def with_plan(self, score: Score) -> dict[str, str]:
        """The full cost, and the four parts that add up to it."""
        cost = Decimal(f"{score.cost:.2f}")
        rent = Decimal(f"{score.spend + score.rent_adjustment:.2f}")
        amounts = {
            "full_cost": cost + self.total,
            "whole_rent": rent,
            "delay_cost": cost - rent,
            "owning_cost": self.owning,
            "committed_cost": self.committed,
        }
        return {name: str(to_cents(amount)) for name, amount in amounts.items()}


class WhatIfCosts:
    """The fixed costs from `start` to `end`. Racks and sites that are lost are still paid for."""

    def __init__(self, live: Snapshot, changes: Changes, start: Instant, end: Instant) -> None:
        self.live, self.changes = live, changes
        self.start, self.end = start, end
        self.prices = OwnPrices(entered_own_prices())
        owning = owning_cost(live.fleet.pools.values(), self.prices, start, end, live.currency)
        committed = committed_cost(start, end, live.currency)
        self.baseline = FixedCosts(owning.amount, committed.amount)
        self.notes = [*owning.notes, *committed.notes]

    def changed(self, before: Placements | None = None, after: Placements | None = None) -> FixedCosts:
        """Given the two plans, added GPUs are also paid for while jobs hold them past the end.

        A plan's cost has its jobs' whole rent, so a long job would otherwise save hours that nobody pays.
        """
        changes, fleet, seconds = self.changes, self.live.fleet, self.end - self.start
        owning = self.baseline.owning
        committed = committed_cost(self.start, self.end, self.live.currency, self._new_rates()).amount

        def more_hours_later(pool_id: int) -> Decimal:
            held_before, held_after = (self._hours_later(plan or {}, pool_id) for plan in (before, after))
            return max(ZERO, held_after - held_before)

        racks_pool = fleet.pools.get(changes.racks_pool_id or 0) if changes.racks > 0 else None
        if racks_pool:
            hours = Decimal(changes.racks * changes.gpus_per_rack * seconds) / HOUR
            owning += self.prices.of(racks_pool.gpu_type) * (hours + more_hours_later(racks_pool.id))
        if (added := changes.added) and not added.is_on_demand:
            pool = added.pool_in(fleet)
            cost = added.fixed_cost(seconds)
            if pool is not racks_pool:
                cost += added.price_per_gpu_hour * more_hours_later(pool.id)
            if added.site.is_own:
                owning += cost
            else:
                committed += cost
        return FixedCosts(to_cents(owning), to_cents(committed))

    def _hours_later(self, placements: Placements, pool_id: int) -> Decimal:
        gpu_seconds = sum(
            each.num_gpus * max(0, segment.end - max(self.end, segment.start))
            for each in placements.values()
            if each.pool_id == pool_id
            for segment in each.segments
        )
        return Decimal(gpu_seconds) / HOUR

    def _new_rates(self) -> Mapping[int, Decimal]:
        """A new price for a committed pool is one for all its hours."""
        pool = self.live.fleet.pools.get(self.changes.priced_pool_id or 0)
        if pool is None or (price := self.changes.price_per_gpu_hour) is None:
            return {}
        quotes = Quote.objects.filter(pk__in={offer.quote_id for offer in pool.offers if offer.is_prepaid})
        return dict.fromkeys(quotes.values_list("commitment", flat=True), price)
