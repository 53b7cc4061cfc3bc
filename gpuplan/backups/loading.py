"""Filling empty tables with a backup's rows, one row in memory at a time."""

from collections.abc import Iterator
from typing import Any

from django.db import DEFAULT_DB_ALIAS, DataError, IntegrityError, connection, connections
from django.db.models import Model

from gpuplan.backups import schema, values
from gpuplan.backups.archive import Archive, BackupError, Damaged


def check_tables(archive: Archive, models: schema.Models) -> None:
    """Compare the tables with the migrations, so that every name that reaches SQL is one of our own."""
    tables = archive.manifest.tables
    if odd := set(tables) ^ {*models, schema.MARKER_TABLE}:
        raise Damaged(f"its tables do not fit its migrations, starting with {min(odd)!r}")
    for name, table in tables.items():
        columns = models[name]._meta.local_concrete_fields if name in models else ()
        if not columns or sorted(table.columns) != sorted(str(each.column) for each in columns):
            raise Damaged(f"the columns of {name} do not fit its migrations")


def load(archive: Archive, models: schema.Models) -> None:
    for name, model in models.items():
        columns = archive.manifest.tables[name].columns
        try:
            _insert(name, columns, _rows(archive, model))
        except (IntegrityError, OverflowError, UnicodeError) as error:
            raise Damaged(f"{name} has a row that cannot be stored ({_one_line(error)})") from None
        except DataError as error:
            raise BackupError(f"This database cannot store a value of {name}: {_one_line(error)}.") from None
    try:
        connection.check_constraints()
    except IntegrityError as error:
        raise Damaged(f"a row points to one that it lacks ({_one_line(error)})") from None


def _rows(archive: Archive, model: type[Model]) -> Iterator[list[Any]]:
    table, database = model._meta.db_table, connections[DEFAULT_DB_ALIAS]
    fields = {each.column: each for each in model._meta.local_concrete_fields}
    columns = archive.manifest.tables[table].columns
    readers = [values.reader(fields[name], database) for name in columns]
    for number, row in enumerate(archive.rows(table), 1):
        if type(row) is not list or len(row) != len(columns):
            raise Damaged(f"row {number:,} of {table} does not have {len(columns)} values")
        for index, value in enumerate(row):
            if value is not None:
                try:
                    row[index] = readers[index](value)
                except values.NOT_A_VALUE as error:
                    where = f"{columns[index]} in row {number:,} of {table}"
                    raise Damaged(f"{where} cannot be read ({_one_line(error)})") from None
        yield row


def _insert(table: str, columns: list[str], rows: Iterator[list[Any]]) -> None:
    quote = connection.ops.quote_name
    target = f"{quote(table)} ({', '.join(map(quote, columns))})"
    with connection.cursor() as cursor, connection.wrap_database_errors:
        if connection.vendor == "sqlite":
            # Past Django's cursor, which would keep every row that it has sent.
            marks = ", ".join("?" * len(columns))
            connection.connection.executemany(f"INSERT INTO {target} VALUES ({marks})", rows)
            return
        with cursor.cursor.copy(f"COPY {target} FROM STDIN") as copy:
            for row in rows:
                try:
                    copy.write_row(row)
                except connection.Database.DataError as error:  # type: ignore[attr-defined]
                    raise DataError(f"{error}, where {columns[0]} is {row[0]!r}") from None


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:400].rstrip(".")
