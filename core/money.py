"""Exact amounts: one rounding rule, one way to write them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from decimal import ROUND_FLOOR, ROUND_HALF_UP, Context, Decimal, localcontext
from typing import TypeVar

K = TypeVar("K")
ZERO, CENT, FINE = Decimal(0), Decimal("0.01"), Decimal("1e-12")
WIDE = Context(prec=100)
SYMBOLS = {"EUR": "€", "USD": "$", "GBP": "£"}


@contextmanager
def exactly() -> Iterator[None]:
    """Compute with 100 digits: sums of bills, with 20 decimals and more, overflow Python's 28."""
    with localcontext(WIDE):
        yield


def total(amounts: Iterable[Decimal]) -> Decimal:
    with localcontext(WIDE):
        return sum(amounts, ZERO)


def exact_text(amount: Decimal) -> str:
    """Every digit, and no trailing zeros."""
    return f"{amount.normalize(WIDE) or ZERO:f}"


def to_cents(amount: Decimal) -> Decimal:
    return amount.quantize(CENT, ROUND_HALF_UP, WIDE)


def to_fine(amount: Decimal) -> Decimal:
    """For a quotient that will be summed: far below a cent, and yet finite."""
    return amount.quantize(FINE, ROUND_HALF_UP, WIDE)


def shared_out(amount: Decimal, weights: Mapping[K, Decimal] | Mapping[K, int]) -> dict[K, Decimal]:
    """Split the amount in proportion, so that the parts add up exactly. Evenly if the weights sum to 0."""
    if len(weights) == 1:
        return dict.fromkeys(weights, amount)
    with exactly():
        whole = sum(weights.values())
        shares = {
            key: to_fine(amount * weight / whole if whole else amount / len(weights))
            for key, weight in weights.items()
        }
        shares[max(shares, key=lambda key: abs(shares[key]))] += amount - sum(shares.values())
        return shares


def cents_adding_up(amounts: Sequence[Decimal], whole: Decimal | None = None) -> list[Decimal]:
    """Round to cents that add up to the rounded sum, or to `whole` if that is within a cent of it.

    The largest remainders round up.
    """
    with exactly():
        cents = [amount.quantize(CENT, ROUND_FLOOR) or ZERO for amount in amounts]
        missing = int((to_cents(sum(amounts, ZERO) if whole is None else whole) - sum(cents, ZERO)) / CENT)
        order = sorted(range(len(cents)), key=lambda i: (cents[i] - amounts[i], -abs(amounts[i])))
        if missing < 0:  # Cents are taken from the largest amounts.
            order.sort(key=lambda i: -abs(amounts[i]))
        for index in order[: abs(missing)]:
            cents[index] += CENT if missing > 0 else -CENT
        return cents


def format_money(amount: Decimal | float, currency: str, places: int | None = None) -> str:
    """`€1,234` or `CHF 12.50`. Unless `places` is given, only amounts under 100 show their cents."""
    exact = Decimal(str(amount))
    if places is None:
        places = 2 if 0 < abs(exact) < 100 else 0
    rounded = exact.quantize(Decimal(1).scaleb(-places), ROUND_HALF_UP, WIDE)
    return f"{'−' if rounded < 0 else ''}{SYMBOLS.get(currency, f'{currency} ')}{abs(rounded):,f}"


def format_rate(price: Decimal, currency: str) -> str:
    """A unit price with at least cents, and up to six places."""
    return format_money(price, currency, places=min(6, max(2, -int(price.normalize().as_tuple().exponent))))
