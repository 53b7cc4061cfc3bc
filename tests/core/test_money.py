from decimal import Decimal

from core.money import format_money, format_rate, to_cents


def test_money_is_rounded_half_up_and_rates_keep_their_digits():
    assert to_cents(Decimal("2.665")) == Decimal("2.67")
    assert [format_money(Decimal(amount), "EUR") for amount in ("1234.5", "-12.345", "0")] == [
        "€1,235",
        "−€12.35",
        "€0",
    ]
    assert format_rate(Decimal("0.0125"), "CHF") == "CHF 0.0125"
