"""The exchange rates at which a month's chargeback is added up in the installation's currency."""

from collections.abc import Iterable
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Any

from dateutil.relativedelta import relativedelta

from billing.models import ClosedMonth
from core.models import Installation
from fleet.currencies import Conversion, Converter

# By the month that an amount is for, and its currency. None: there is no rate.
Conversions = dict[tuple[date, str], Conversion | None]


def conversions_for(month: date, wanted: Iterable[tuple[date, str]], now: datetime) -> Conversions:
    """A month takes the last rates up to its end, and keeps them once it is closed.

    A correction takes the rate of the month that it is for, so that it undoes what was charged. If that
    month has none, it takes the rate of `month`.
    """
    last_day = month + relativedelta(months=1) - timedelta(days=1)
    converter = Converter(Installation.load().currency, min(last_day, now.date()))
    frozen = dict(ClosedMonth.objects.values_list("month", "exchange_rates"))

    def conversion(for_month: date, currency: str) -> Conversion | None:
        if currency == converter.currency:
            return converter.conversion(currency)
        for rates in (frozen.get(for_month, {}), frozen.get(month, {})):
            if rate := rates.get(currency):
                return Conversion(Decimal(rate["factor"]), rate["note"], date.fromisoformat(rate["day"]))
        return None if month in frozen else converter.conversion(currency)

    return {key: conversion(*key) for key in sorted(set(wanted))}


def factors_for(
    month: date, wanted: Iterable[tuple[date, str]], now: datetime
) -> dict[tuple[date, str], Decimal]:
    """The factors of `conversions_for`, without those that have no rate."""
    return {key: rate.factor for key, rate in conversions_for(month, wanted, now).items() if rate}


def rates_to_freeze(month: date, conversions: Conversions) -> dict[str, Any]:
    """Of the rates in use, those that are the month's own and no earlier month's."""
    frozen = dict(ClosedMonth.objects.values_list("month", "exchange_rates"))
    return {
        currency: {"factor": str(rate.factor), "note": rate.note, "day": rate.day.isoformat()}
        for (for_month, currency), rate in conversions.items()
        if rate and rate.day and (for_month == month or currency not in frozen.get(for_month, {}))
    }
