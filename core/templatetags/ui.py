import shlex
from datetime import datetime
from decimal import Decimal
from typing import Any

from django import template
from django.forms import BoundField
from django.template.defaultfilters import floatformat
from django.templatetags.static import static
from django.utils import timezone
from django.utils.html import format_html

from core import text
from core.dates import local_moment
from core.money import exact_text, format_money, format_rate
from core.slots import HOUR, Instant, to_datetime

register = template.Library()


@register.simple_tag
def icon(name: str) -> str:
    sprite = static("vendor/tabler-icons/sprite.svg")
    return format_html('<svg class="icon" aria-hidden="true"><use href="{}#{}"/></svg>', sprite, name)


@register.filter
def heading(field: BoundField) -> str:
    """The heading that a form's `headings` puts above this field."""
    return str(getattr(field.form, "headings", {}).get(field.name, ""))


@register.filter
def kinds(field: BoundField) -> str:
    """The choices of a form's `switch` for which its `kinds_by_field` shows this field. Empty means all."""
    return " ".join(getattr(field.form, "kinds_by_field", {}).get(field.name, ()))


@register.filter
def money(amount: Decimal | float | str | None, currency: str) -> str:
    return "–" if amount is None or amount == "" else format_money(Decimal(str(amount)), currency)


@register.filter
def cents(amount: Decimal | str | None, currency: str) -> str:
    return "–" if amount is None or amount == "" else format_money(Decimal(amount), currency, places=2)


@register.filter
def rate(price: Decimal | str | None, currency: str) -> str:
    return "–" if price is None or price == "" else format_rate(round(Decimal(price), 6), currency)


@register.filter
def number(value: float | None) -> str:
    return "–" if value is None else f"{value:,.0f}"


@register.filter
def gpu_hours(work: float, gpu_type: Any) -> str:
    """Work is counted in A100 hours, and shown in hours on the reader's GPU type."""
    name, speed = (gpu_type.name, gpu_type.speed) if gpu_type and gpu_type.speed else ("A100", 1)
    return f"{floatformat(work / speed, '-1g')} {name} hours"


@register.filter
def percent(share: float | None) -> str:
    return "–" if share is None else f"{share * 100:.1f}\u202f%"


@register.filter
def moment(when: datetime | Instant | None) -> str:
    when = to_datetime(when) if isinstance(when, int) else when
    return local_moment(when, timezone.now()) if when else "–"


@register.filter
def moment_or_now(when: datetime | Instant) -> str:
    when = to_datetime(when) if isinstance(when, int) else when
    return "now" if when <= timezone.now() else moment(when)


@register.filter
def hours(seconds: float) -> str:
    return f"{floatformat(seconds / HOUR, '-1g' if abs(seconds) < 100 * HOUR else '0g')} h"


@register.filter
def command(words: str | list[str]) -> str:
    return words if isinstance(words, str) else shlex.join(words)


register.filter("duration", text.duration)
register.filter("exact", exact_text)
register.filter("count", text.count)
register.filter("gap", text.gap_percent)
