"""Purchases, commitments and retirements in one form, and the plans that are made of them."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from fleet.snapshot import PoolSnapshot
from planner.capacity.demand import Floats

MONTH_HOURS = 730  # Every month counts as a twelfth of a year.
Action = Literal["buy", "commit", "retire"]


@dataclass(frozen=True, kw_only=True)
class Option:
    """Prices are for one GPU. Months count from 0. A retirement has one unit, of negative size."""

    action: Action
    pool: PoolSnapshot
    unit_gpus: int
    hourly_price: float
    upfront_price: float = 0
    life_months: int = 10**4
    delivery_months: int = 0
    max_units: int | None = None
    last_month: int | None = None  # It must be taken by then.

    def active(self, month: int, months: int) -> Floats:
        """1 in the months in which a step taken in `month` has its effect, else 0."""
        since = np.arange(months) - month - self.delivery_months
        return ((since >= 0) & (since < self.life_months)).astype(float)

    def costs(self, month: int, months: int, interest: float) -> Floats:
        """A unit's full cost by month. What is paid up front is written off evenly over its life."""
        if self.action == "retire":
            return self.payments(month, months)
        capital = self.upfront_price * (1 / self.life_months + interest / 12 / 2)  # Half is owed on average.
        return self.unit_gpus * (self.hourly_price * MONTH_HOURS + capital) * self.active(month, months)

    def payments(self, month: int, months: int) -> Floats:
        paid = self.hourly_price * MONTH_HOURS * self.active(month, months)
        paid[month] += self.upfront_price
        return self.unit_gpus * paid


class Step(NamedTuple):
    month: int
    option: int  # its place among the options
    units: int


Steps = tuple[Step, ...]
