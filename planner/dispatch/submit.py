"""Checks the price and the limits, stores the order, and only then sends it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from decimal import Decimal
from functools import cached_property
from typing import Any

from core.errors import Conflict
from core.models import Installation
from core.money import ZERO, format_rate, total
from core.slots import HOUR, instant
from fleet.backends import interface
from fleet.backends.errors import BackendError, NeedsAdmin, NoCapacity, Refusal, Unreachable
from fleet.backends.interface import Order, Product, Worker, WorkerState
from fleet.backends.storage import Store
from fleet.expected_charges import DISK_KINDS, Stay, charges_for
from fleet.models import Backend, Quote
from fleet.tariff import Offer, Tariff
from planner.dispatch import prices
from planner.dispatch.alarms import alarm_raise, alarms_clear
from planner.dispatch.disks import RESERVED_HOURS, kept_disk_rate
from planner.dispatch.journal import Journal, completed_launch, job_id_of
from planner.dispatch.limits import first_limit, spent_on
from planner.dispatch.orders import is_spot, order_for
from planner.dispatch.records import Stale, TrackedWorker, ended, stored, tracked_workers, update
from planner.models import Launch, LaunchRules, PlanningRules
from planner.runs.estimates import own_total
from planner.scheduling.launching import LATEST_SEND_SECONDS
from planner.states import Ending

# A run that could work for less than this is not worth renting for.
SHORTEST_SECONDS = 60
AT_WORK = (WorkerState.PENDING, WorkerState.STARTING, WorkerState.RUNNING)


class _NotSent(Exception):
    def __init__(self, ending: Ending, detail: str) -> None:
        self.ending, self.detail = ending, detail


class _StorageDown(Exception):
    """The next pass tries again."""


@dataclass
class Sender:
    """For one back end and one pass."""

    client: interface.Backend
    store: Store
    unrecorded: Sequence[Worker]  # with our mark, on any back end
    clock: Callable[[], datetime]
    _offers: dict[tuple[Product, int], tuple[Offer, Decimal] | None] = field(default_factory=dict)

    def send(self, launch: Launch) -> None:
        """Also once more, for a request that is known to have made nothing."""
        rules, values = LaunchRules.load(), {}
        try:
            if rules.is_stopped:
                raise _NotSent(Ending.WITHDRAWN, "All launches are stopped.")
            if not (launch.backend.is_scheduler or rules.has_rent_limit):
                raise _NotSent(Ending.WITHDRAWN, "An admin has yet to set a rent limit.")
            if self.clock() > launch.created_at + timedelta(seconds=LATEST_SEND_SECONDS):
                raise _NotSent(Ending.NO_ANSWER, launch.detail or "It could not be sent in time.")
            values = {} if launch.sends else self._prepare(launch, rules)
        except (_NotSent, Refusal, Conflict) as no:
            ending, detail = (no.ending, no.detail) if isinstance(no, _NotSent) else (_ending_of(no), str(no))
            update(launch, **ended(ending, detail, self.clock()))
            return
        except _StorageDown as error:
            update(launch, detail=str(error)[:500])
            return
        except BackendError as error:
            update(launch, detail=f"Its price is not known. {error}"[:500])
            return
        claim = {
            "state": Launch.State.REQUESTED,
            "sends": launch.sends + 1,
            "sent_at": self.clock(),
            "detail": "",
        }
        update(launch, **values, **claim)
        try:
            self._record(launch, self.client.launch(replace(launch.order, token=launch.token)), None)
        except Refusal as refusal:
            self._record(launch, refusal.made, refusal)
        except BackendError as error:
            update(launch, detail=str(error)[:500])

    def _record(self, launch: Launch, made: Sequence[Worker], refusal: Refusal | None) -> None:
        """A cancellation may have come meanwhile, and must not make us forget what now exists."""
        sends = launch.sends
        launch.refresh_from_db()
        if launch.sends != sends or launch.state == Launch.State.RELEASED:
            raise Stale(launch.key)
        workers = {each.id: TrackedWorker.of(each, is_listed=False) for each in made}
        workers |= {each.id: each for each in tracked_workers(launch)}
        end = ended(_ending_of(refusal), str(refusal), self.clock()) if refusal and not launch.ending else {}
        update(launch, is_answered=True, workers=stored(workers.values()), **end)

    def _prepare(self, launch: Launch, rules: LaunchRules) -> dict[str, Any]:
        job, run, now = launch.job, launch.run, self.clock()
        earlier = list(job.launches.exclude(pk=launch.pk).exclude(held_at=None))
        seconds = instant(run.ends_at) - instant(run.starts_at)
        with self._using_storage(launch.backend):
            journal = Journal.read(self.store, launch.backend.root.location, job)
            order = order_for(
                job,
                run.pool,
                launch.backend,
                key=launch.key,
                seconds=seconds,
                now=now,
                folder=journal.job_folder,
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
            whole = job.work / run.num_gpus / run.speed * HOUR
            if (
                limit.ending == Ending.CEILING
                and not job.checkpointable
                and limit.stop_at < instant(now) + whole
            ):
                raise _NotSent(limit.ending, "It would be cut off before its end, and has no checkpoints.")
            order = replace(order, stop_at=limit.stop_at, kill_at=(limit.release_at + limit.crossed_at) // 2)
        with self._using_storage(launch.backend):
            journal.add(order)
        alarms_clear(_storage_subject(launch.backend), now=now)
        return values | {"frozen_order": order.to_json()}

    def _refuse_second_run(self, journal: Journal, order: Order) -> None:
        if done := completed_launch(journal, order, self.roots - {journal.root}):
            raise _NotSent(
                Ending.ALREADY_COMPLETE, f"The marker and output of {done.key} are in {done.output}."
            )
        keys = {each["key"] for each in journal.entries}
        for worker in (each for each in self.unrecorded if each.state in AT_WORK):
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
        job, gpus = launch.job, order.machines * order.product.gpus
        planned = max(offer.price_per_gpu_hour for offer in tariff.offers)
        most = planned * (100 + rules.price_tolerance_percent) / 100
        agreed = job.approved_rent or PlanningRules.load().approval_above
        if agreed is not None and job.planned_cost:
            most = min(most, planned * max(1, agreed / job.planned_cost))
        price, dollar = planned, None
        if fresh := self._refreshed(tariff.offers[0], order.product, launch.backend):
            tariff, price, dollar = Tariff(fresh[:1]), fresh[0].price_per_gpu_hour, fresh[1]
        currency = self.currency
        if price > most:
            was, has_become = (format_rate(round(each, 4), currency) for each in (planned, price))
            raise _NotSent(Ending.PRICE, f"A GPU hour costs {has_become}; it was planned at {was}.")
        disks = _disk_rate(launch, order, tariff, currency)
        values: dict[str, Any] = {
            "tariff": tariff.to_json(),
            "rate": price * gpus + disks,
            "disk_rate": disks,
        }
        if job.cost_ceiling is not None:
            kept = total(_kept_rate(each) for each in earlier if each.has_disks)
            will_keep = order.keep_disks and not is_spot(order)
            own = kept_disk_rate(order, tariff, launch.backend) if will_keep else None
            reserve = (kept + (own or ZERO)) * RESERVED_HOURS
            allowance = max(ZERO, job.cost_ceiling - spent_on(job, self.clock()) - reserve)
            values |= {"allowance": allowance, "earlier_disk_rate": kept}
            hours = Decimal(tariff.billed_until(0, max(1, order.expected_seconds))) / HOUR
            affordable = (allowance / hours - disks - kept) / gpus
            if round(price, 6) > round(affordable, 6):
                disks_meant = "its disks and a day of keeping them" if reserve else "its disks"
                raise _NotSent(
                    Ending.CEILING, f"At the present price, with {disks_meant}, it would cost more."
                )
            most = min(most, affordable)
            if dollar and is_spot(order):
                order = replace(order, max_usd_per_hour=f"{affordable * order.product.gpus / dollar:.6f}")
        if dollar:
            values |= {"usd_rate": dollar, "most_usd": round(most * order.product.gpus / dollar, 6)}
        return order, values

    def _refreshed(self, offer: Offer, product: Product, backend: Backend) -> tuple[Offer, Decimal] | None:
        """With what a dollar is worth. Launches that leave together share one question."""
        if (key := (product, offer.quote_id)) not in self._offers:
            usd, now = None if offer.is_prepaid else self.client.price(product), self.clock()
            self._offers[key] = (
                None
                if usd is None
                else (prices.refreshed(offer, usd / product.gpus, backend, now), prices.dollar_at(now))
            )
        return self._offers[key]

    @cached_property
    def roots(self) -> set[str]:
        return set(Backend.objects.values_list("root__location", flat=True))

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
    tariff = Tariff.from_json(launch.tariff)
    return (kept_disk_rate(launch.order, tariff, launch.backend) or ZERO) if tariff else ZERO


def _disk_rate(launch: Launch, order: Order, tariff: Tariff, currency: str) -> Decimal:
    job, start = launch.job, tariff.offers[0].start
    volume_gb = job.volume_disk_gb if launch.backend.volume else order.volume_gb * order.machines
    sizes = (job.container_disk_gb, volume_gb, job.network_volume_gb)
    if not any(sizes):
        return ZERO
    quotes = Quote.objects.in_bulk(offer.quote_id for offer in tariff.offers)
    return own_total(
        charges_for(Stay(tariff, 1, start, start + HOUR, None, *sizes), quotes, {}, currency), DISK_KINDS
    )
