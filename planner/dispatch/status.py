"""A launch as its team sees it: the four checks, and what was sent."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from django.db.models import QuerySet

from core.models import User
from core.text import count
from fleet.backends.errors import BackendError
from fleet.services.backends import connect
from planner.models import Launch, LaunchRules, Run
from planner.states import Ending

Verdict = tuple[bool | None, str]  # None: not known, or it does not apply.
# The billing app adds its check of a run's invoice lines.
bill_checks: list[Callable[[Run, datetime], Verdict]] = []


@dataclass(frozen=True)
class Check:
    name: str
    label: str
    is_fine: bool | None
    text: str


def visible_launches(user: User) -> QuerySet[Launch]:
    launches = Launch.objects.select_related("job", "backend", "run__pool__site", "run__pool__gpu_type")
    return launches if user.is_planner else launches.filter(run__team__in=user.team_ids)


def checks_of(launch: Launch, now: datetime) -> list[Check]:
    is_billed = launch.tariff and launch.held_at
    bill = next((check(launch.run, now) for check in bill_checks if is_billed), (None, "Nothing is rented."))
    return [
        Check("quote", "The capacity matches the quote", *_quote(launch)),
        Check("admitted", "The GPU request was admitted", *_admitted(launch)),
        Check("output", "Output and marker exist", *_output(launch)),
        Check("bill", "The invoice has the expected lines and units", *bill),
    ]


def request_of(launch: Launch) -> dict[str, Any] | None:
    if launch.frozen_order is None:
        return None
    try:
        client = connect(launch.backend, LaunchRules.load().installation_id)
        return client.request(replace(launch.order, token="(hidden)"))
    except BackendError:
        return None  # The launch was rejected because no request could be built.


def _quote(launch: Launch) -> Verdict:
    if launch.mismatch or launch.ending == Ending.PRICE:
        return False, launch.mismatch or launch.detail
    if not (launch.held_at and any(worker.is_listed for worker in launch.tracked_workers)):
        return None, "Nothing has been granted."
    product = launch.order.product
    if (tariff := launch.agreed_tariff) is None:
        return True, f"Own {product.gpu_type}, so there is no quote."
    if launch.held_at.timestamp() >= tariff.offers[0].end:
        return False, "It began after its quote had ended."
    what = ", ".join(filter(None, [product.name, f"{product.gpus} {product.gpu_type}", product.location]))
    return True, f"{what}, {product.purchase.replace('_', ' ')}, within the quote's rate and window."


def _admitted(launch: Launch) -> Verdict:
    if launch.running_at:
        return True, f"{count(launch.run.num_gpus, 'GPU')} on {count(launch.order.machines, 'machine')}."
    if launch.ending and launch.sends and launch.ending not in (Ending.CANCELLED, Ending.WITHDRAWN):
        return False, launch.detail or f"{launch.get_ending_display()}."
    if launch.ending:
        return None, "It was never asked for, or withdrawn."
    reason = next((worker.reason for worker in launch.tracked_workers if worker.reason), launch.detail)
    return None, reason or "Not yet."


def _output(launch: Launch) -> Verdict:
    if launch.ending == Ending.ALREADY_COMPLETE:
        return True, launch.detail
    if launch.missing_output == "":
        return True, f"In {launch.order.output}."
    if launch.ending in (Ending.UNSAVED, Ending.FAILED, Ending.LOST):
        return False, launch.missing_output or "Not found."
    return None, "It ended before it was done." if launch.closed_at else "Not yet."
