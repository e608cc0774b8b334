"""The encoders of output files: Parquet in memory, and CSV that is safe to open in a spreadsheet."""

from __future__ import annotations

import csv
import io
from collections.abc import Mapping, Sequence
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cate_spark.config.spec import RUN_COLUMNS

_ROW_GROUP_BYTES = 4 << 20
_DICTIONARY_BYTES = 16 << 10  # small, so a high-cardinality column soon drops dictionary encoding
_RANDOM_COLUMNS = ("order_id", "probability")  # which neither a dictionary nor compression makes smaller
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")

Cell = str | float | Decimal | None


class ParquetEncoder:
    """An in-memory writer of one Parquet file: `add` tables, then `finish`. No added table spans two row groups."""

    def __init__(self, schema: pa.Schema, is_published: bool = True) -> None:
        """`is_published` means that users read the file. If not, numbers get no dictionary: faster, but larger."""
        self._sink, self._waiting, self._waiting_bytes = io.BytesIO(), list[pa.Table](), 0
        self.rows = 0
        # The first column is a record's id or key, which never repeats enough for a dictionary.
        repetitive = [field for field in list(schema)[1:] if field.name not in _RANDOM_COLUMNS]
        compressions = {name: "none" if name in _RANDOM_COLUMNS else "snappy" for name in schema.names}
        # Records are spread over files by hash, so other columns' statistics would let readers skip nothing. Within a
        # file they keep their order, which is often that of whole-number ids.
        with_statistics = [name for name in schema.names if name in RUN_COLUMNS]
        with_statistics += schema.names[: is_published and pa.types.is_integer(schema.types[0])]
        self._writer = pq.ParquetWriter(
            self._sink,
            schema,
            use_dictionary=[f.name for f in repetitive if is_published or not pa.types.is_primitive(f.type)],
            compression="snappy" if any(map(pa.types.is_nested, schema.types)) else compressions,
            write_statistics=with_statistics,
            dictionary_pagesize_limit=_DICTIONARY_BYTES,
            store_decimal_as_integer=True,
            store_schema=False,
        )

    def add(self, rows: pa.Table) -> None:
        self.rows += len(rows)
        self._waiting += [rows] if len(rows) else []
        self._waiting_bytes += rows.get_total_buffer_size()
        if self._waiting_bytes > _ROW_GROUP_BYTES:
            self._write_waiting_as_row_group()

    def finish(self) -> pa.Buffer:
        """Returns the file's content."""
        self._write_waiting_as_row_group()
        self._writer.close()
        return pa.py_buffer(self._sink.getbuffer())

    def _write_waiting_as_row_group(self) -> None:
        if self._waiting:
            rows = pa.concat_tables(self._waiting)
            self._writer.write_table(rows, row_group_size=len(rows))
        self._waiting, self._waiting_bytes = [], 0


def csv_text(rows: Sequence[Mapping[str, Cell]], header: Sequence[str] = ()) -> str:
    """Returns the rows as CSV. The first row's keys are the header, unless one is given."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows(map(_cell, row) for row in ([header] if header else rows[:1]))
    writer.writerows(map(_cell, row.values()) for row in rows)
    return text.getvalue()


def _cell(value: Cell) -> str | None:
    """Returns a cell's text, with no exponent. Text that a spreadsheet would run as a formula gets an apostrophe."""
    if isinstance(value, str):
        return f"'{value}" if value.startswith(_FORMULA_STARTS) else value
    if isinstance(value, Decimal):
        return f"{value:f}"
    return None if value is None else np.format_float_positional(value, 6, trim="-")
