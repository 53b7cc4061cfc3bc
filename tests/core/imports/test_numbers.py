from decimal import Decimal

import pytest

from core.imports.errors import Ambiguous, BadValue
from core.imports.numbers import Measure, parse_amount


@pytest.mark.parametrize(
    ("text", "value", "measure"),
    [
        ("€1.234,50", "1234.50", Measure("EUR")),
        ("3,00 EUR/h", "3", Measure("EUR", "hour")),
        ("US$ 1,234.5 per GPU-hour", "1234.5", Measure("USD", "hour", "gpu")),
        ("CHF 1'234'567", "1234567", Measure("CHF")),
        ("1\u202f234,5", "1234.5", Measure()),
        ("1.234.567", "1234567", Measure()),
        ("0,125", "0.125", Measure()),
        ("1234,567", "1234.567", Measure()),
        ("1,81E-8", "0.0000000181", Measure()),
        ("(12.00)", "-12", Measure()),
        ("−$3", "-3", Measure("$")),
        ("3,- €", "3", Measure("EUR")),
        (".5", "0.5", Measure()),
    ],
)
def test_amounts(text, value, measure):
    amount = parse_amount(text)
    assert (amount.value, amount.measure) == (Decimal(value), measure)


@pytest.mark.parametrize(
    "text",
    ["call us", "#REF!", "NaN", "1.2.3", "12,34,5", "3-4", "about 3", "3 EUR USD", "2k", "1e999", "3 4"],
)
def test_an_unreadable_amount_is_never_a_number(text):
    with pytest.raises(BadValue):
        parse_amount(text)


def test_a_number_with_two_readings_needs_the_decimal_mark():
    with pytest.raises(Ambiguous):
        parse_amount("1,234")
    assert [parse_amount("1,234", mark).value for mark in ".,"] == [1234, Decimal("1.234")]
