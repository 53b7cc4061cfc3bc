"""Columns that every list shares."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

import django_tables2 as tables
from django.db.models import FloatField, QuerySet
from django.db.models.functions import Cast
from django.template.loader import render_to_string
from django.utils import timezone

from core.dates import local_moment

RIGHT = {"th": {"class": "text-end"}, "td": {"class": "text-end"}}


class Table(tables.Table):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, default="–", **options)

    def body(self) -> Iterator[Iterator[tuple[str, Any]]]:
        """Each row's cells with their attributes, which are slow to work out and the same in all rows."""
        attributes = [column.attrs["td"].as_html() for column in self.columns]
        return (zip(attributes, row, strict=True) for row in self.paginated_rows)


class Number(tables.Column):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, attrs=RIGHT, **options)

    def render(self, value: float) -> str:
        return f"{value:,}" if isinstance(value, int) else f"{float(value):,g}"


class Amount(Number):
    """An exact decimal, which SQLite stores as text and so must be cast for sorting."""

    def order(self, queryset: QuerySet[Any], is_descending: bool) -> tuple[QuerySet[Any], bool]:
        number = Cast(str(self.accessor), FloatField())
        order = number.desc(nulls_last=True) if is_descending else number.asc(nulls_last=True)
        return queryset.order_by(order, "-pk" if is_descending else "pk"), True


class Moment(tables.Column):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, attrs={"td": {"class": "text-nowrap"}}, **options)

    def render(self, value: datetime) -> str:
        return local_moment(value, timezone.now())


class YesNo(tables.Column):
    def render(self, value: bool) -> str:
        return "Yes" if value else "No"


class Cell(tables.Column):
    """A template that sees only the `record`. `TemplateColumn` runs all context processors for each cell."""

    empty_values = ()

    def __init__(self, template: str, **options: Any) -> None:
        super().__init__(**options)
        self.template = template

    def render(self, record: Any) -> str:
        return render_to_string(self.template, {"record": record})


def buttons(template: str) -> tables.Column:
    attrs = {"td": {"class": "text-end text-nowrap"}}
    return tables.TemplateColumn(template_name=template, verbose_name="", orderable=False, attrs=attrs)
