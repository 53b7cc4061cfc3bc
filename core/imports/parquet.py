"""Parquet files, read a few thousand rows at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from typing import Any

from django.conf import settings

from core.imports.errors import Unreadable
from core.imports.unpacking import UnpackedFile, too_large, too_many_rows

BATCH_ROWS = 2000


def count_rows(part: UnpackedFile) -> int:
    """Raises Unreadable if the file is past a limit."""
    with _opened(part) as file:
        num_rows = int(file.metadata.num_rows)
        size = sum(file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups))
    if num_rows > settings.MAX_FILE_ROWS:
        raise too_many_rows(part.name)
    if size > settings.MAX_UNPACKED_BYTES:
        raise too_large(part.name, settings.MAX_UNPACKED_BYTES, "when unpacked")
    return num_rows


def read_rows(part: UnpackedFile) -> Iterator[tuple[int, Sequence[Any]]]:
    with _opened(part) as file:
        yield 0, file.schema_arrow.names
        batches = file.iter_batches(BATCH_ROWS, use_threads=False)
        rows = (cells for batch in batches for cells in zip(*map(_values, batch.columns), strict=True))
        yield from enumerate(rows, start=1)


@contextmanager
def _opened(part: UnpackedFile) -> Iterator[Any]:
    try:
        from pyarrow.parquet import ParquetFile
    except ImportError:
        raise Unreadable(
            f"{part.name} is a Parquet file, which needs pyarrow. Install it, or use CSV."
        ) from None
    try:
        with ParquetFile(part.path) as file:
            yield file
    except Exception as error:  # pyarrow raises whatever its decoders do.
        raise Unreadable(f"{part.name} cannot be read as Parquet: {str(error)[:100]}") from None


def _values(column: Any) -> list[Any]:
    import pyarrow

    if pyarrow.types.is_floating(column.type):  # The shortest decimal that gives the same binary number.
        texts = column.cast("string").to_pylist()
        return [Decimal(text) if text and text[-1].isdigit() else text for text in texts]  # NaN stays text.
    if pyarrow.types.is_timestamp(column.type):  # Python's times have no nanoseconds.
        column = column.cast(pyarrow.timestamp("us", column.type.tz), safe=False)
    return list(column.to_pylist())
