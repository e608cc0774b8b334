"""The one table of answers, and the reading of responses and vendor files into it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from zlib import crc32

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.arrays import Flags, Ints, scramble
from cate_spark.features.cell_tables import with_cells
from cate_spark.features.cells import (
    has_value,
    is_filled,
    is_missing_word,
    to_days,
    to_levels,
    to_numbers,
    to_text,
)
from cate_spark.features.encoder import Cells, Encoder, RowErrors
from cate_spark.features.ids import id_keys
from cate_spark.io.readers.records import FOOTNOTE, TOTALS
from cate_spark.io.readers.selection import RowBlock
from cate_spark.orders.order_ids import ORDER_ID_TYPE, from_hex
from cate_spark.orders.table import ERROR, HIT, NO_HIT, NONE

ORDER_ID, STATUS, AS_OF, ATTEMPT = "order_id", "status", "as_of", "attempt"
COLUMN_BITS = 12  # the lowest of a values hash, which stand for the product's columns
TONIGHT = np.iinfo(np.int32).max  # in place of the day on which a file was first read
_EVENTS = {"hit": HIT, "nohit": NO_HIT, "error": ERROR}
_UNKNOWN = -2

# A vendor's row also has its product's cells. A response has none, and no product.
ANSWER_SCHEMA = pa.schema(
    [
        (ORDER_ID, ORDER_ID_TYPE),
        ("key", pa.string()),  # only if the row gives no order id
        ("product", pa.int32()),  # among the orderable, or NONE
        ("event", pa.int8()),
        (AS_OF, pa.float64()),
        (ATTEMPT, pa.int32()),  # or 0
        ("values_hash", pa.int64()),
        ("name_read", pa.int32()),  # the day on which a file of its name was first read
        ("content_read", pa.int32()),  # and the day on which it was first read with this content
        ("file", pa.int32()),  # among tonight's files of answers, in the order of their names
        ("position", pa.int64()),  # rises through its file
        ("fault", pa.string()),  # why it cannot be read
    ]
)


@dataclass(frozen=True, eq=False)
class AnswerReader:
    """Reads one table of responses, or of one product's vendor."""

    encoder: Encoder
    product: int  # NONE for responses
    markers: Mapping[str, str]  # the table's column for each of STATUS, AS_OF and ATTEMPT that it has
    files: Ints  # [3, file of the table]: its `name_read`, `content_read` and `file`

    def read(self, rows: RowBlock) -> pa.Table:
        """Returns the rows as answers, without any line of totals or footnotes."""
        size, spec, row_errors = len(rows), self.encoder.spec, RowErrors.of_problems(rows.problems)
        nothing = pa.nulls(size, pa.string())
        order_ids, keys = rows.cells.get(ORDER_ID, nothing), id_keys(rows.cells.get(spec.id_column, nothing))
        names_order = is_filled(order_ids)
        markers = {marker: rows.cells[name] for marker, name in self.markers.items()}
        values: Cells = {}
        if self.product != NONE:
            row_errors.add(~names_order & ~is_filled(keys), None, "it names no order or record")
            values = {name: rows.cells[name] for name in spec.products[spec.primary_of[self.product]].columns}

        event = self._events(values, markers.get(STATUS), row_errors)
        days, unreadable = to_days(markers.get(AS_OF, pa.nulls(size, pa.date32())))
        row_errors.add(unreadable, AS_OF, "{} is not a date like 2025-01-31", markers.get(AS_OF))
        attempt = np.nan_to_num(to_numbers(markers.get(ATTEMPT, pa.nulls(size, pa.int32())))[0])
        cells = {name: self._typed(name, own, event == HIT) for name, own in values.items()}
        columns = [
            from_hex(order_ids),
            pc.if_else(names_order, None, keys),
            np.full(size, self.product),
            event,
            np.floor(days),
            attempt.clip(0, TONIGHT).astype(np.int32),
            _hashes(cells, event) if cells else np.zeros(size, np.int64),
            *self.files[:, rows.files],
            rows.position + np.arange(size),
            _faults(row_errors),
        ]
        table = with_cells(pa.Table.from_arrays(columns, schema=ANSWER_SCHEMA), cells)
        is_remark = pc.is_in(rows.problems, pa.array([TOTALS, FOOTNOTE]))
        return table.filter(pc.invert(is_remark)) if is_remark.true_count else table

    def _events(self, values: Cells, statuses: pa.Array | None, row_errors: RowErrors) -> Ints:
        """Returns each row's event. Where a vendor's row has no status, it is a hit if it has any value."""
        event = np.where(self._has_data(values, row_errors), HIT, NO_HIT) if values else _UNKNOWN
        if statuses is None:
            return np.asarray(event)
        stated = _stated_events(statuses)
        event = np.where(stated == NONE, event, stated)
        row_errors.add(event == _UNKNOWN, STATUS, "{} is not hit, no_hit or error", statuses)
        return event

    def _has_data(self, values: Cells, row_errors: RowErrors) -> Flags:
        has_data = np.any([has_value(own) for own in values.values()], axis=0)
        for column in (column for column in self.encoder.columns if column.name in values):
            read, unreadable = column.read(values[column.name])
            has_data |= column.is_delivered(read)
            if not column.is_category:
                row_errors.add(unreadable, column.name, f"{{}} is not a {column.kind}", values[column.name])
        return has_data

    def _typed(self, name: str, cells: pa.Array, is_hit: Flags) -> pa.Array:
        """Returns the cells of the hits: as doubles in a column that the model reads as numbers, and else as text."""
        if not any(column.name == name and column.kind == "number" for column in self.encoder.columns):
            return pc.if_else(is_hit, to_text(cells), None)
        numbers, _ = to_numbers(to_text(cells) if cells.type == pa.float32() else cells)
        return pa.array(numbers, mask=~is_hit | np.isnan(numbers))


def _stated_events(statuses: pa.Array) -> Ints:
    """`No hit` and `NO-HIT` are no_hit. An empty cell says nothing."""
    found = to_levels(statuses)
    events = (
        NONE if is_missing_word(key) else _EVENTS.get("".join(filter(str.isalpha, key)), _UNKNOWN)
        for key in found.keys
    )
    return np.array([*events, NONE])[found.indices]


def _faults(row_errors: RowErrors) -> pa.Array:
    causes = [": ".join(filter(None, why)) for _, why in sorted(row_errors.reasons.items())]
    places = pa.array(np.cumsum(row_errors.refused) - 1, mask=~row_errors.refused)
    return pa.array(causes, pa.string()).take(places)


def _hashes(cells: Cells, event: Ints) -> Ints:
    """Returns a hash of each row's event and cells, which is above zero. 7, 7.0 and "7" hash alike."""
    hashes = event.astype(np.int64)
    for name in sorted(cells):
        numbers, is_text = to_numbers(cells[name])
        bits = np.nan_to_num(numbers + 0.0, nan=np.pi).view(np.int64)
        if is_text.any():
            words = pc.utf8_lower(pc.utf8_trim_whitespace(cells[name].filter(is_text)))
            bits[is_text] = pd.util.hash_array(words.to_numpy(zero_copy_only=False)).view(np.int64)
        hashes = scramble(hashes ^ bits, 0).view(np.int64)
    mixed = (scramble(hashes, 1) * 2**48).astype(np.int64) + 1
    return mixed << COLUMN_BITS | crc32(repr(sorted(cells)).encode()) % (1 << COLUMN_BITS)
