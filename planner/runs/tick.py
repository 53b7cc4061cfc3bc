"""The periodic tick: starts and ends runs, notices expired quotes and new days, and sends the digest."""

from collections import Counter
from datetime import datetime

import msgspec
from django.db import transaction
from django.urls import reverse

from core import text
from core.models import Installation
from core.money import ZERO, format_money
from core.prepared import prepared
from core.services.notifications import Message, notify
from core.slots import HOUR, day_of, instant, on_the_clock, slot_of, to_datetime
from fleet.models import Quote
from planner.dashboard.finished_periods import record_finished_periods
from planner.jobs.inference import extend_profiles
from planner.jobs.recurring import extend_series, open_series
from planner.models import Clock, Plan, PlanningRules, ReplanRequest
from planner.plans.capacity_alarms import check_pool_sizes, check_reservations
from planner.plans.overflow import replan_when_room_is_free
from planner.plans.replan_requests import has_unclaimed_event, request_replan
from planner.plans.snapshots import load_snapshot
from planner.runs import unit_of_work
from planner.runs.arrivals import recent_demand
from planner.scheduling.action_items import Action, due_actions
from planner.scheduling.replan_triggers import is_fairness_due, is_outdated
from planner.scheduling.snapshot import Snapshot

DIGEST_LINES = 30


def follow_clock(*, now: datetime) -> None:
    clock = Clock.load()
    _tick(clock, now)
    record_finished_periods(now=clock.frozen_at or now)


def is_same_slot(earlier: datetime | None, now: datetime) -> bool:
    return earlier is not None and slot_of(instant(earlier)) == slot_of(instant(now))


def _tick(clock: Clock, now: datetime) -> None:
    # Within a slot the fast path follows the clock, but for an event that leaves a request.
    if clock.frozen_at or (is_same_slot(clock.ticked_at, now) and not has_unclaimed_event(now)):
        return
    # This converts new rows, which takes seconds in a new process, before the lock is taken.
    snapshot = load_snapshot(now, clock=clock)
    is_new_slot = not is_same_slot(clock.ticked_at, now)
    demand = msgspec.to_builtins(recent_demand(snapshot)) if is_new_slot else clock.demand
    with transaction.atomic():
        clock = unit_of_work.lock()
        zone = Installation.load().zone
        last = clock.ticked_at or now
        if day_of(instant(last), zone) != day_of(instant(now), zone):
            extend_profiles(now=now)
            for series in open_series():
                extend_series(series, now=now)
            request_replan("A new day began", by=None, now=now, at_once=True)
        if prepared(Quote).filter(valid_until__gt=last, valid_until__lte=now).exists():
            request_replan("A quote expired", by=None, now=now)
        with unit_of_work.working_copy_at(now) as working:
            Clock.objects.update(ticked_at=now, demand=demand)
        if not is_same_slot(last, now):
            _replan_if_outdated(working.snapshot(), now)
        replan_when_room_is_free(now=now)
        _replan_for_fairness(working.snapshot(), now)
        check_reservations(working.snapshot())
        check_pool_sizes(now=now)
        _send_digest_if_due(working.snapshot(), clock)


def _replan_if_outdated(snapshot: Snapshot, now: datetime) -> None:
    if is_outdated(snapshot) and Plan.objects.draft() is None:
        request_replan("Jobs have started or ended off the plan", by=None, now=now, at_once=True)


def _replan_for_fairness(snapshot: Snapshot, now: datetime) -> None:
    plan = Plan.objects.current()
    if plan is None or not is_fairness_due(snapshot, instant(plan.made_at)):
        return
    if not ReplanRequest.objects.exists() and Plan.objects.draft() is None:
        request_replan("Fair shares and waiting times changed", by=None, now=now, changes_facts=False)


def _send_digest_if_due(snapshot: Snapshot, clock: Clock) -> None:
    today = day_of(snapshot.now, snapshot.zone)
    at = PlanningRules.load().digest_time
    if at is None or clock.digest_day == today or snapshot.now < on_the_clock(today, at, snapshot.zone):
        return
    if Plan.objects.current() is None:
        return
    Clock.objects.update(digest_day=today)
    items = due_actions(snapshot, snapshot.now, snapshot.now + 24 * HOUR)
    if not items:
        return
    counts = Counter(item.action for item in items)
    by_job = {item.job.id: item.whole_rent for item in items if item.whole_rent}
    rent = format_money(sum(by_job.values(), ZERO), snapshot.currency)
    totals = [f"{counts[action]} to {action.label.lower()}" for action in Action if counts[action]]
    shown = items
    if len(items) > DIGEST_LINES:  # Then only the steps that move money or stop work are worth reading.
        shown = [item for item in items if item.action != Action.START][:DIGEST_LINES]
    lines = [f"{text.moment(to_datetime(item.at), zone=snapshot.zone)}  {item.sentence}" for item in shown]
    if len(shown) < len(items):
        lines.append(f"And {text.count(len(items) - len(shown), 'more step')}.")
    title = f"The next 24 hours: {text.listing(totals)}; new rent {rent}"
    notify([Message(title, reverse("do-next"), "\n".join(lines))], now=to_datetime(snapshot.now))
