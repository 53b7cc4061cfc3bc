"""Writing very many rows without keeping other writers waiting. `bulk_create` is several times slower."""

import time
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

from django.db import connection, transaction
from django.db.models import Model, QuerySet

CHUNK = 5000


def insert_rows(model: type[Model], columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Insert in chunks. The values are as the database takes them: an exact amount is text."""
    quote = connection.ops.quote_name
    names, marks = ", ".join(map(quote, columns)), ", ".join(["%s"] * len(columns))
    statement = f"INSERT INTO {quote(model._meta.db_table)} ({names}) VALUES ({marks})"
    remaining = iter(rows)
    while chunk := list(islice(remaining, CHUNK)):
        with transaction.atomic(), connection.cursor() as cursor:
            cursor.executemany(statement, chunk)
        _let_others_write(len(chunk))


def delete_rows(rows: QuerySet[Any]) -> None:
    """Delete in chunks. Only for rows to which nothing points."""
    while ids := list(rows.order_by().values_list("pk", flat=True)[:CHUNK]):
        rows.filter(pk__range=(min(ids), max(ids))).delete()
        _let_others_write(len(ids))


def _let_others_write(written: int) -> None:
    """Pause, since a writer that waits for SQLite polls, and would rarely find it free."""
    if written == CHUNK and connection.vendor == "sqlite" and not connection.in_atomic_block:
        time.sleep(0.03)
