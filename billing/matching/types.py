"""What matching works on. Times are instants, and use is counted in GPU seconds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

from billing.states import Flag, MatchRule
from core.money import ZERO
from core.slots import Instant

Span = tuple[Instant, Instant]
TimedPrice = tuple[Instant, Instant, Decimal]  # per GPU hour
MORE_FLAGGED = "More is flagged than when it was decided."


class Payer(NamedTuple):
    team_id: int | None
    remainder: str = ""
    job_kind: str = ""
    owner_id: int | None = None
    project: str = ""


@dataclass(frozen=True)
class MatchLimits:
    rate: Decimal  # the share by which a rate may exceed its quote, such as 0.02
    grace_seconds: int
    least_amount: Decimal


@dataclass(eq=False)
class ExpectedRun:
    """`planned` and `actual_gpu` are its share of the invoice's period; the times are the whole run's."""

    id: int
    job_id: int
    group_id: int | None
    name: str
    team_id: int
    kind: str
    gpu_type: str
    location: str  # as `plain` writes it; empty fits any
    purchase: str
    gpus: int  # in whole instances
    start: Instant
    end: Instant  # with the provider's minimum and rounding
    kept_until: Instant  # its volumes, through a pause
    prices: Sequence[TimedPrice]
    planned: Mapping[str, Decimal] = field(default_factory=dict)  # by part: hours, storage, transfer
    own_planned: Decimal = ZERO
    actual_gpu: Decimal = ZERO
    disk_price: Decimal = ZERO  # of its pods' disks, per GPU second
    is_forecast: bool = False
    is_confirmed: bool = False
    is_released: bool = False
    billed_elsewhere: int = 0  # GPU seconds on other invoices
    owner_id: int | None = None
    project: str = ""
    is_priced: bool = True  # False without an exchange rate into the invoice's currency


@dataclass(frozen=True)
class AdminDecision:
    """`shares` are per cent by team id. `seen` has the amount of each flag when it was decided."""

    status: str
    shares: Mapping[int, Decimal]
    seen: Mapping[str, Decimal]


@dataclass(eq=False, slots=True)
class Interval:
    """One line of GPU time, or several equal ones in a row."""

    start: Instant
    end: Instant
    seconds: int
    amount: Decimal
    amortized: Decimal
    purchase: str
    is_repeat: bool = False
    unit_error: str = ""
    is_untimed: bool = False  # its unit is no length of time
    is_inferred: bool = False  # the invoice gives no time, so it follows from the amount
    is_unsized: bool = False  # it has machine hours, and nothing says how many GPUs those are
    left: int = 0  # the seconds that no run accounts for
    amount_left: Decimal = ZERO
    free: list[int] | None = None  # the machine's unallocated GPU seconds in each hour


class Portion(NamedTuple):
    """The part of an interval that a run accounts for."""

    interval: Interval
    run: ExpectedRun
    seconds: int
    expected: Decimal
    amount: Decimal


class FlaggedAmount(NamedTuple):
    flag: Flag
    amount: Decimal
    text: str
    run: ExpectedRun | None = None


@dataclass(eq=False)
class Machine:
    """The lines with one resource id. Those without one are pooled by GPU type, location and tags."""

    invoice_id: int
    key: str
    label: str
    has_id: bool
    item_ids: list[int] = field(default_factory=list)
    gpu_type: str = ""
    product: str = ""
    location: str = ""  # the region, as `plain` writes it
    region: str = ""
    gpus: int | None = None
    is_pod: bool = False
    has_disks_inside: bool = False
    linked: list[ExpectedRun] = field(default_factory=list)
    rule: MatchRule = MatchRule.TIME
    team_id: int | None = None
    rental_id: int | None = None
    rented: Span | None = None
    ordered: str = ""
    decision: AdminDecision | None = None
    currency: str = ""
    is_amortized: bool = False  # its lines under a commitment state their amortized cost
    commitment_credit: Decimal = ZERO  # what a commitment's credits take back of its lines
    stated_cover: Decimal = ZERO  # amortized less billed cost, where other lines than its own say so

    intervals: list[Interval] = field(default_factory=list)
    extras: dict[str, Decimal] = field(default_factory=dict)  # charges other than GPU time, by kind
    duplicate_extras: Decimal = ZERO
    stored_while_off: list[tuple[Instant, Instant, Decimal]] = field(default_factory=list)
    days: dict[date, list[Decimal]] = field(default_factory=dict)  # billed, amortized
    portions: list[Portion] = field(default_factory=list)
    doubt: str = ""  # why its match is uncertain
    findings: list[FlaggedAmount] = field(default_factory=list)
    run_findings: list[FlaggedAmount] = field(default_factory=list)  # their parts that concern one run
    discount: Decimal = ZERO  # in credits that name it
    lacks_quote: bool = False
    cover: Decimal = ZERO  # amortized less billed cost, as far as its intervals and extras hold it
    gpu_cover: Decimal = ZERO  # of that, what its intervals' amounts hold

    @property
    def max_gpus(self) -> int | None:
        """The most GPUs that it can be billed for at once."""
        return self.gpus if self.has_id else None

    @property
    def runs(self) -> list[ExpectedRun]:
        return list(dict.fromkeys(portion.run for portion in self.portions))

    @property
    def flagged(self) -> Decimal:
        return sum((finding.amount for finding in self.findings), ZERO)


# The highest quoted price per GPU hour for a machine, bought one way, during a span.
QuotedPrice = Callable[[Machine, str, Span], Decimal | None]


@lru_cache(maxsize=1000)
def is_same_location(one: str, other: str) -> bool:
    """Compare `plain` names. A zone is in its region, but `eastus2` is not in `eastus`. Empty fits any."""
    short, long = sorted((one, other), key=len)
    return not short or (long.startswith(short) and not long[len(short) :][:1].isdecimal())
