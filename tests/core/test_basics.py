from datetime import date, time
from decimal import Decimal

import pytest

from core import text
from core.exports import csv_response
from core.money import format_money, format_rate, to_cents
from core.slots import SLOT, midnight, on_the_clock
from fleet.models import Quote
from tests.company import ZONE, local


def test_an_amount_keeps_every_digit_in_the_database(company):
    exact = Decimal("10.64302433790000000000001")
    assert Quote.objects.get(pk=company.quote(exact).pk).price_per_gpu_hour == exact


def test_money_is_rounded_half_up_and_rates_keep_their_digits():
    assert to_cents(Decimal("2.665")) == Decimal("2.67")
    assert [format_money(Decimal(amount), "EUR") for amount in ("1234.5", "-12.345", "0")] == [
        "€1,235",
        "−€12.35",
        "€0",
    ]
    assert format_rate(Decimal("0.0125"), "CHF") == "CHF 0.0125"


def test_a_gap_is_never_rounded_down():
    assert text.gap_percent(0.0201) == "2.1\u202f%"


@pytest.mark.parametrize(
    ("day", "slots"), [(date(2026, 3, 3), 96), (date(2026, 3, 29), 92), (date(2026, 10, 25), 100)]
)
def test_a_day_has_as_many_slots_as_it_has_real_time(day, slots):
    assert midnight(day, ZONE, 1) - midnight(day, ZONE) == slots * SLOT


def test_a_time_that_the_clocks_skip_counts_as_the_end_of_the_skip():
    assert on_the_clock(date(2026, 3, 29), time(2, 30), ZONE) == local("2026-03-29 03:00").timestamp()


def test_exported_text_cannot_become_a_formula():
    lines = csv_response("x.csv", ["a"], [["=1+1"], [" @x"], [-3]]).text.splitlines()
    assert lines[1:] == ["'=1+1", "' @x", "-3"]
