"""Checks the price and the limits, stores the order, and only then sends it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime, timedelta
from decimal import Decimal
from functools import cached_property
from typing import Any

from core.errors import Conflict
from core.models import Installation
from core.money import ZERO, format_rate, total
from core.prepared import prepared
from core.slots import HOUR, instant
from fleet.backends import interface
from fleet.backends.errors import BackendError, NeedsAdmin, NoCapacity, Refusal, Unreachable
from fleet.backends.interface import Order, Product, Worker
from fleet.backends.storage import Store
from fleet.expected_charges import DISK_KINDS, RentalUsage, charges_for
from fleet.models import Backend, Quote
from fleet.tariff import Offer, Tariff
from planner.dispatch import prices
from planner.dispatch.alarms import alarm_raise, alarms_clear
from planner.dispatch.disks import RESERVED_HOURS, kept_disk_rate
from planner.dispatch.journal import Journal, completed_launch, job_id_of
from planner.dispatch.limits import first_limit, fixed_limit, hard_deadline, spent_on
from planner.dispatch.models import ACTIVE_WORKER_STATES, Stale, TrackedWorker
from planner.dispatch.orders import is_spot, order_for
from planner.models import Launch, LaunchRules, PlanningRules
from planner.runs.estimates import own_total
from planner.scheduling.advance import LATEST_SEND_SECONDS
from planner.states import Ending

# A run that could work for less than this is not worth renting for.
SHORTEST_SECONDS = 60


@dataclass
class _NotSent(Exception):
    ending: Ending
    detail: str


class _StorageDown(Exception):
    """The next pass tries again."""


@dataclass
class Submitter:
    """Sends the launches of one back end in one pass."""

    client: interface.Backend
    store: Store
    unrecorded: Sequence[Worker]  # with our installation id, on any back end
    clock: Callable[[], datetime]
    _offers: dict[tuple[Product, int], tuple[Offer, Decimal] | None] = field(default_factory=dict)

    def send(self, launch: Launch) -> None:
        """Sends the launch for the first time, or again if its last request is known to have made nothing."""
        rules = LaunchRules.load()
        try:
            if rules.is_stopped:
                raise _NotSent(Ending.WITHDRAWN, "All launches are stopped.")
            if not Backend.objects.filter(pk=launch.backend_id, is_enabled=True).exists():
                raise _NotSent(Ending.WITHDRAWN, f"Launching is switched off for {launch.backend}.")
            if not (launch.backend.is_scheduler or rules.has_rent_limit):
                raise _NotSent(Ending.WITHDRAWN, "An admin has yet to set a rent limit.")
            if self.clock() > launch.created_at + timedelta(seconds=LATEST_SEND_SECONDS):
                raise _NotSent(Ending.NO_ANSWER, launch.detail or "It could not be sent in time.")
            values = {} if launch.sends else self._prepare(launch, rules)
        except _NotSent as reason:
            launch.end(reason.ending, reason.detail, self.clock())
        except (Refusal, Conflict) as refusal:
            launch.end(_ending_of(refusal), str(refusal), self.clock())
        except _StorageDown as error:
            launch.save_changes(detail=str(error)[:500])
        except BackendError as error:
            launch.save_changes(detail=f"Its price is not known. {error}"[:500])
        else:
            # Of two passes that come here at once, one gets Stale, so only the other sends.
            launch.save_changes(
                **values,
                state=Launch.State.REQUESTED,
                sends=launch.sends + 1,
                sent_at=self.clock(),
                detail="",
            )
            self._call_backend(launch)

    def _call_backend(self, launch: Launch) -> None:
        try:
            self._record(launch, self.client.launch(replace(launch.order, token=launch.token)), None)
        except Refusal as refusal:
            self._record(launch, refusal.made, refusal)
        except BackendError as error:
            launch.save_changes(detail=str(error)[:500])

    def _record(self, launch: Launch, made: Sequence[Worker], refusal: Refusal | None) -> None:
        """Stores the workers that the request made, even if the launch was cancelled meanwhile."""
        sends = launch.sends
        launch.refresh_from_db()
        if launch.sends != sends or launch.state == Launch.State.RELEASED:
            raise Stale(launch.key)
        workers = {each.id: TrackedWorker.of(each, is_listed=False) for each in made}
        workers |= {each.id: each for each in launch.tracked_workers}
        answer = {"is_answered": True, "workers": [asdict(each) for each in workers.values()]}
        if refusal and not launch.ending:
            launch.end(_ending_of(refusal), str(refusal), self.clock(), **answer)
        else:
            launch.save_changes(**answer)

    def _prepare(self, launch: Launch, rules: LaunchRules) -> dict[str, Any]:
        """Builds and checks the order. Returns the launch's fields that must be stored before it is sent."""
        job, run, backend = launch.job, launch.run, launch.backend
        now = self.clock()
        earlier = list(prepared(Launch).filter(job=job).exclude(pk=launch.pk).exclude(held_at=None))
        seconds = instant(run.ends_at) - instant(run.starts_at)
        with self._using_storage(backend):
            journal = Journal.read(self.store, backend.root.location, job)
            folder = journal.job_folder
            order = order_for(
                job,
                run.pool,
                backend,
                key=launch.key,
                num_gpus=run.num_gpus,
                seconds=seconds,
                now=now,
                folder=folder,
            )
            self._refuse_second_run(journal, order)
        if job.deadline and job.deadline <= now and any(each.ending != Ending.PAUSED for each in earlier[:1]):
            raise _NotSent(Ending.DEADLINE, "At its deadline retries end.")
        values: dict[str, Any] = {}
        if job.max_active_hours:
            used = sum(instant(each.released_at or now) - instant(each.held_at or now) for each in earlier)
            values["seconds_allowed"] = max(0, round(job.max_active_hours * HOUR) - used)
        if tariff := Tariff.from_json(run.tariff):
            order, terms = self._priced(launch, order, tariff, rules, earlier)
            values |= terms
        trial = copy(launch)
        vars(trial).update(values)
        if limit := first_limit(trial, now, rules.grace_seconds):
            if limit.stop_at < instant(now) + SHORTEST_SECONDS:
                raise _NotSent(limit.ending, "Too little is left to start it again." if earlier else "")
            done_at = instant(now) + job.cautious_work / run.num_gpus / run.speed * HOUR
            if limit.ending == Ending.CEILING and not job.checkpointable and limit.stop_at < done_at:
                raise _NotSent(limit.ending, "It would be cut off before its end, and has no checkpoints.")
        # A provider's own limit cannot be lengthened, so it never stands for the deadline, which can move.
        if limit := fixed_limit(trial, now, rules.grace_seconds):
            order = replace(order, stop_at=limit.stop_at, kill_at=(limit.release_at + limit.crossed_at) // 2)
        order = replace(order, deadline=hard_deadline(job))
        with self._using_storage(backend):
            journal.add(order)
        alarms_clear(_storage_subject(backend), now=now)
        return values | {"frozen_order": order.to_json()}

    def _refuse_second_run(self, journal: Journal, order: Order) -> None:
        if done := completed_launch(journal, order, self.roots - {journal.root}):
            detail = f"The marker and output of {done.key} are in {done.output}."
            raise _NotSent(Ending.ALREADY_COMPLETE, detail)
        keys = {each["key"] for each in journal.entries}
        for worker in (each for each in self.unrecorded if each.state in ACTIVE_WORKER_STATES):
            if worker.key in keys or (journal.owns_id and job_id_of(worker.key) == order.job_id):
                detail = f"It runs on {worker.id}, of which this database has no record."
                raise _NotSent(Ending.ALREADY_RUNNING, detail)

    @contextmanager
    def _using_storage(self, backend: Backend) -> Iterator[None]:
        try:
            yield
        except Unreachable as error:
            text = (
                f"{backend} launches nothing, since it cannot check that a job has not run already. {error}"
            )
            alarm_raise(_storage_subject(backend), text, backend.get_absolute_url(), now=self.clock())
            raise _StorageDown(text) from None

    def _priced(
        self, launch: Launch, order: Order, tariff: Tariff, rules: LaunchRules, earlier: Sequence[Launch]
    ) -> tuple[Order, dict[str, Any]]:
        """Checks the present price against the plan and the cost limit. Returns the order and its terms."""
        job = launch.job
        gpus = order.machines * order.product.gpus
        planned = max(offer.price_per_gpu_hour for offer in tariff.offers)
        max_price = planned * (100 + rules.price_tolerance_percent) / 100
        agreed = job.approved_rent or PlanningRules.load().approval_above
        if agreed is not None and job.planned_cost:
            max_price = min(max_price, planned * max(1, agreed / job.planned_cost))
        price = planned
        offer, usd_rate = self._fresh_offer(tariff.offers[0], order.product, launch.backend) or (None, None)
        if offer:
            tariff = Tariff((offer,))
            price = offer.price_per_gpu_hour
        if price > max_price:
            before, present = (format_rate(round(each, 4), self.currency) for each in (planned, price))
            raise _NotSent(Ending.PRICE, f"A GPU hour costs {present}; it was planned at {before}.")
        disks = _disk_rate(launch, order, tariff, self.currency)
        values = {"tariff": tariff.to_json(), "rate": price * gpus + disks, "disk_rate": disks}
        if job.cost_ceiling is not None:
            earlier_kept = total(_kept_rate(each) for each in earlier if each.has_disks)
            will_keep = order.keep_disks and not is_spot(order)
            own_kept = kept_disk_rate(order, tariff, launch.backend) if will_keep else None
            reserve = (earlier_kept + (own_kept or ZERO)) * RESERVED_HOURS
            allowance = max(ZERO, job.cost_ceiling - spent_on(job, self.clock()) - reserve)
            values |= {"allowance": allowance, "earlier_disk_rate": earlier_kept}
            hours = Decimal(tariff.billed_until(0, max(1, order.expected_seconds))) / HOUR
            affordable = (allowance / hours - disks - earlier_kept) / gpus
            if round(price, 6) > round(affordable, 6):
                extra = "its disks and a day of keeping them" if reserve else "its disks"
                raise _NotSent(Ending.CEILING, f"At the present price, with {extra}, it would cost more.")
            max_price = min(max_price, affordable)
            if usd_rate and is_spot(order):
                order = replace(order, max_usd_per_hour=f"{affordable * order.product.gpus / usd_rate:.6f}")
        if usd_rate:
            values |= {"usd_rate": usd_rate, "most_usd": round(max_price * order.product.gpus / usd_rate, 6)}
        return order, values

    def _fresh_offer(self, offer: Offer, product: Product, backend: Backend) -> tuple[Offer, Decimal] | None:
        """The provider's present offer and the rate of the dollar, asked for once in a pass."""
        if (key := (product, offer.quote_id)) not in self._offers:
            usd = None if offer.is_prepaid else self.client.price(product)
            if usd is None:
                self._offers[key] = None
            else:
                now = self.clock()
                fresh = prices.store_price(offer, usd / product.gpus, backend, now)
                self._offers[key] = fresh, prices.usd_rate_at(now)
        return self._offers[key]

    @cached_property
    def roots(self) -> set[str]:
        return set(prepared(Backend).values_list("root__location", flat=True))

    @cached_property
    def currency(self) -> str:
        return Installation.load().currency


def _ending_of(refusal: Exception) -> Ending:
    if isinstance(refusal, NeedsAdmin) or getattr(refusal, "code", "") in ("no_rate", "not_mapped"):
        return Ending.NEEDS_ADMIN
    return Ending.NO_CAPACITY if isinstance(refusal, NoCapacity) else Ending.REJECTED


def _storage_subject(backend: Backend) -> str:
    return f"backend {backend.pk} storage"


def _kept_rate(launch: Launch) -> Decimal:
    tariff = launch.agreed_tariff
    return (kept_disk_rate(launch.order, tariff, launch.backend) or ZERO) if tariff else ZERO


def _disk_rate(launch: Launch, order: Order, tariff: Tariff, currency: str) -> Decimal:
    """The hourly cost of its disks while it runs."""
    job = launch.job
    volume_gb = job.volume_disk_gb if launch.backend.volume else order.volume_gb * order.machines
    sizes = (job.container_disk_gb, volume_gb, job.network_volume_gb)
    if not any(sizes):
        return ZERO
    quotes = Quote.objects.in_bulk(offer.quote_id for offer in tariff.offers)
    start = tariff.offers[0].start
    one_hour = RentalUsage(tariff, 1, start, start + HOUR, None, *sizes)
    return own_total(charges_for(one_hour, quotes, {}, currency), DISK_KINDS)
