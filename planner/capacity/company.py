"""Reads what the installation has, pays and can rent, and sets a question's options on that."""

from dataclasses import replace
from datetime import datetime
from decimal import Decimal
from itertools import count as numbers
from zoneinfo import ZoneInfo

from dateutil.relativedelta import relativedelta

from core.imports.errors import Unreadable
from core.imports.formats import plain
from core.models import Installation
from core.money import ZERO, format_money
from core.slots import DAY, FOREVER, HOUR, instant, midnight, to_datetime
from fleet.choices import Purchase
from fleet.currencies import Converter
from fleet.dominated_pools import PoolFilter
from fleet.models import Commitment, FleetDefaults, GpuType
from fleet.selectors import load_fleet
from fleet.snapshot import Fleet, PoolSnapshot, RackSnapshot, SiteSnapshot
from fleet.tariff import Offer
from planner.capacity.market import Holding, Market
from planner.capacity.options import MONTH_HOURS, Option
from planner.capacity.question import CommitmentOption, PurchaseOption, Question, RetirementOption
from planner.capacity.rents import rented_pools
from planner.models import LaunchRules, PlanningRules
from planner.scheduling.snapshot import Snapshot
from planner.simulation.fixed_costs import OwnPrices, entered_own_prices, owning_cost
from planner.simulation.replay.assumptions import Assumptions
from planner.simulation.replay.fleets import A_MONDAY, CLOUD_COPY_MINUTES, at_full_capacity, size_of
from planner.simulation.replay.run import unattended

DEFAULT_GPU_TYPE = "H100"
PREPAID = Offer(0, 0, FOREVER, ZERO, ZERO, 1, None, is_prepaid=True)


class Company:
    """`notes` collects what the reader of the answer should know."""

    def __init__(self, question: Question, now: datetime) -> None:
        self.question, self.now, self.notes = question, now, list[str]()
        installation = Installation.load()
        self.currency, today = installation.currency, now.astimezone(installation.zone).date()
        self.first_month = today + relativedelta(months=1, day=1)
        self._zone = installation.zone
        is_real = question.gpus is None
        self._fleet = load_fleet(now, now, PoolFilter()) if is_real else Fleet({}, {})
        self._sites = dict(self._fleet.sites)
        self._ids = numbers(max([0, *self._sites, *self._fleet.pools]) + 1)
        own = (pool for pool in at_full_capacity(self._fleet).pools.values() if pool.is_own)
        self._own = sorted(own, key=size_of, reverse=True)
        self._card = _gpu_type(
            question.gpu_type or (self._own[0].gpu_type if self._own else DEFAULT_GPU_TYPE)
        )
        self._cloud = SiteSnapshot(next(self._ids), "(cloud)", "Provider", False, CLOUD_COPY_MINUTES, ZERO)
        holdings = [*self._owned(), *(self._committed() if is_real else ())]
        self._holdings = {each.pool.id: each for each in holdings}
        self.options = [
            *map(self._purchase, question.purchases),
            *map(self._commitment, question.commitments),
            *map(self._retirement, question.retirements),
        ]
        # All demand is served, whatever a day's rent may be today.
        rules = replace(unattended(PlanningRules.load()), daily_rent_budget=None)
        self.market = Market(
            Snapshot(A_MONDAY, ZoneInfo("UTC"), self.currency, rules, Fleet(self._sites, {}), {}),
            LaunchRules.objects.first() or LaunchRules(),
            self._card.name,
            self._card.speed or 1,
            tuple(self._holdings.values()),
            self._rented(),
        )

    def _pool(self, card: GpuType, site: SiteSnapshot, purchase: str, *offers: Offer) -> PoolSnapshot:
        pk, hardware = next(self._ids), (card.name, card.memory_gb or 0, card.platform, card.speed or 1)
        name = f"{card.name}, {Purchase(purchase).label.lower()}"
        return PoolSnapshot(pk, f"({pk})", name, site, *hardware, str(purchase), offers=offers)

    def _own_pool(self, card: GpuType, site_name: str) -> PoolSnapshot:
        """New GPUs join the pool of their type at their site, so that one job can use both."""
        own_sites = [site for site in self._sites.values() if site.is_own]
        if site_name:
            own_sites = [
                each for each in own_sites if plain(site_name) in (plain(each.name), plain(each.slug))
            ]
        site = self._own[0].site if self._own and not site_name else next(iter(own_sites), None)
        if site is None:
            pk = next(self._ids)
            site = self._sites[pk] = SiteSnapshot(pk, f"({pk})", site_name, True, 0, ZERO)
        pool = next((each for each in self._own if (each.site, each.gpu_type) == (site, card.name)), None)
        if pool is None:
            self._own.append(pool := self._pool(card, site, Purchase.OWN))
        return pool

    def _owned(self) -> list[Holding]:
        pools = list(self._own)
        if gpus := self.question.gpus:
            pools = [replace(self._own_pool(self._card, ""), racks=(RackSnapshot(0, "", gpus),))]
        prices = OwnPrices(entered_own_prices(), Decimal(str(self.question.own_price)))
        self.notes += owning_cost(pools, prices, 0, HOUR, self.currency).notes
        return [Holding(pool, size_of(pool), float(prices.of(pool.gpu_type))) for pool in pools]

    def _committed(self) -> list[Holding]:
        holdings = []
        current = Commitment.objects.filter(ends_at__gt=to_datetime(midnight(self.first_month, self._zone)))
        for each in current.exclude(gpu_type__speed=None).select_related("gpu_type"):
            price = 0.0
            if conversion := Converter(self.currency, each.starts_at.date()).conversion(each.currency):
                price = float(conversion.of(each.total_price) / each.gpu_hours)
            else:
                self.notes.append(
                    f"The costs leave out the commitment {each}: {each.currency} has no exchange rate."
                )
            offer = replace(PREPAID, instance_gpus=each.instance_gpus)
            pool = self._pool(each.gpu_type, self._sites[each.site_id], Purchase.ON_DEMAND, offer)
            term = (self._months_until(at) for at in (each.starts_at, each.ends_at))
            holdings.append(Holding(pool, each.num_gpus, price, *term))
        return holdings

    def _months_until(self, moment: datetime) -> float:
        """By the calendar, so that a commitment which ends with a month leaves nothing in the next."""
        local = moment.astimezone(self._zone)
        whole = 12 * (local.year - self.first_month.year) + local.month - self.first_month.month
        start, end = (
            midnight(self.first_month + relativedelta(months=whole + n), self._zone) for n in (0, 1)
        )
        return whole + (instant(moment) - start) / (end - start)

    def _rented(self) -> tuple[PoolSnapshot, ...]:
        """The quotes, in whose place a price in the question stands. A stand-in fleet has default prices."""
        question, defaults, now = self.question, Assumptions(), instant(self.now)
        quoted = rented_pools(self._fleet, self._card, now, now + 7 * DAY, self.notes)
        on_demand, spot = question.on_demand_price, question.spot_price
        if question.gpus is not None:
            on_demand = on_demand or defaults.on_demand_price
            spot = defaults.spot_price if spot is None else spot
            if question.on_demand_price is None:
                shown = format_money(on_demand, self.currency)
                self.notes.append(f"No on-demand price was given, so {shown} is assumed.")
            if question.spot_price is None:
                shown = format_money(spot, self.currency)
                self.notes.append(
                    f"No spot price was given, so {shown} is assumed. Give 0 if you rent no spot."
                )
        surcharge, pools = FleetDefaults.load().spot_surcharge_percent / 100, []
        for purchase, price, extra in (
            (Purchase.ON_DEMAND, on_demand, ZERO),
            (Purchase.SPOT, spot, surcharge),
        ):
            if price is None:
                pools += [pool for pool in quoted if pool.purchase == purchase]
            elif price:
                offer = Offer(0, 0, FOREVER, Decimal(str(price)), extra, 1, None)
                pools.append(self._pool(self._card, self._cloud, purchase, offer))
        if not any(pool.purchase == Purchase.ON_DEMAND for pool in pools):
            raise Unreadable(
                f"No on-demand quote is valid for {self._card} or a GPU with as much memory. "
                "Enter an on-demand price, or add a quote."
            )
        return tuple(pools)

    def _suitable(self, name: str) -> GpuType:
        card = _gpu_type(name)
        if card.platform != self._card.platform or (card.memory_gb or 0) < (self._card.memory_gb or 0):
            lack = "another platform" if card.platform != self._card.platform else "less memory"
            note = f"{card} has {lack} than {self._card}. All jobs are taken to run on it even so."
            self.notes += [note] if note not in self.notes else []
        return card

    def _purchase(self, asked: PurchaseOption) -> Option:
        running = asked.kilowatts * self.question.power_price + asked.space_price / MONTH_HOURS
        return Option(
            action="buy",
            pool=self._own_pool(self._suitable(asked.gpu_type), asked.site),
            unit_gpus=asked.unit_gpus,
            hourly_price=running if asked.hourly_price is None else asked.hourly_price,
            upfront_price=asked.price or 0,
            life_months=asked.life_months,
            delivery_months=asked.delivery_months,
            max_units=asked.max_gpus and asked.max_gpus // asked.unit_gpus,
        )

    def _commitment(self, asked: CommitmentOption) -> Option:
        upfront = asked.upfront_percent / 100
        return Option(
            action="commit",
            pool=self._pool(self._suitable(asked.gpu_type), self._cloud, Purchase.ON_DEMAND, PREPAID),
            unit_gpus=asked.unit_gpus,
            hourly_price=asked.hourly_price * (1 - upfront),
            upfront_price=asked.hourly_price * upfront * asked.term_months * MONTH_HOURS,
            life_months=asked.term_months,
            max_units=asked.max_gpus and asked.max_gpus // asked.unit_gpus,
        )

    def _retirement(self, asked: RetirementOption) -> Option:
        held = next((each for each in self._holdings.values() if each.pool.slug == asked.pool), None)
        if held is None:
            raise Unreadable(f"The fleet has no own pool “{asked.pool}” with GPUs to retire.")
        if asked.hourly_saving > held.hourly_price:
            self._holdings[held.pool.id] = replace(held, hourly_price=asked.hourly_saving)
            price = format_money(asked.hourly_saving, self.currency)
            self.notes.append(
                f"{held.pool.name} counts at {price} an hour, since retiring it would save that much."
            )
        return Option(
            action="retire",
            pool=held.pool,
            unit_gpus=-held.gpus,
            hourly_price=asked.hourly_saving,
            upfront_price=asked.resale_price,
            max_units=1,
            last_month=asked.by_month and asked.by_month - 1,
        )


def _gpu_type(name: str) -> GpuType:
    if card := GpuType.objects.filter(name=name).exclude(speed=None).first():
        return card
    raise Unreadable(f"There is no GPU type “{name}” with a speed.")
