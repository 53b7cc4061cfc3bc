"""What a capacity plan is asked. Months count from 1, which is the next calendar month."""

from dataclasses import dataclass
from typing import Any, Self

import msgspec

MAX_MONTHS = 36


@dataclass(frozen=True, kw_only=True)
class PurchaseOption:
    """Either `hourly_price` covers everything, or `price` is paid on order and the running costs follow."""

    gpu_type: str
    site: str = ""
    unit_gpus: int = 8
    hourly_price: float | None = None
    price: float | None = None
    life_months: int = 48
    delivery_months: int = 0
    kilowatts: float = 0
    space_price: float = 0  # for a GPU and month
    max_gpus: int | None = None


@dataclass(frozen=True, kw_only=True)
class CommitmentOption:
    gpu_type: str
    hourly_price: float
    term_months: int = 12
    upfront_percent: float = 0
    unit_gpus: int = 8
    max_gpus: int | None = None


@dataclass(frozen=True, kw_only=True)
class RetirementOption:
    pool: str
    hourly_saving: float
    resale_price: float = 0
    by_month: int | None = None


@dataclass(frozen=True, kw_only=True)
class TeamGrowth:
    team: str
    growth: float


@dataclass(frozen=True, kw_only=True)
class Project:
    name: str
    gpus: int
    from_month: int = 1
    months: int | None = None

    def runs_in(self, month: int) -> bool:
        return self.from_month <= month and (self.months is None or month < self.from_month + self.months)


@dataclass(frozen=True, kw_only=True)
class Question:
    """Without `gpus`, the installation's fleet is used. Without a price, its quotes. Rates are % a year."""

    name: str = ""
    months: int = 12
    gpus: int | None = None
    gpu_type: str = ""
    demand_percent: float = 100  # in the first month, of the history's
    growth: float = 0
    rent_trend: float = 0
    interest: float = 0
    on_demand_price: float | None = None
    spot_price: float | None = None
    own_price: float = 1.1
    power_price: float = 0.2  # for a kilowatt hour
    date_order: str = ""  # of the log, where it leaves that open
    decimal_mark: str = ""
    purchases: tuple[PurchaseOption, ...] = ()
    commitments: tuple[CommitmentOption, ...] = ()
    retirements: tuple[RetirementOption, ...] = ()
    teams: tuple[TeamGrowth, ...] = ()
    projects: tuple[Project, ...] = ()

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return msgspec.convert(stored, cls)
