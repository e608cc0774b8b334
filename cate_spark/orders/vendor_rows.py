"""The rows of a vendor's file as answers: what each says, whatever the file's format."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from zlib import crc32

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.arrays import Flags, Ints, scramble
from cate_spark.features.cell_maps import CELL_MAP, to_maps
from cate_spark.features.cells import has_value, is_missing_word, to_days, to_levels, to_numbers, to_text
from cate_spark.features.encoder import Cells, Encoder, RowErrors
from cate_spark.orders.table import ERROR, EVENTS, HIT, NO_HIT, NONE

ORDER_ID, STATUS, AS_OF, ATTEMPT = "order_id", "status", "as_of", "attempt"
COLUMN_BITS = 12  # the lowest of a values hash, which stand for the product's columns
TONIGHT = np.iinfo(np.int32).max  # in place of the day on which a file was first read
_EVENTS = {"hit": HIT, "nohit": NO_HIT, "error": ERROR}
_UNKNOWN = -2

ROW = pa.schema(
    [
        ("product", pa.int32()),
        ("event", pa.int32()),
        ("as_of", pa.float64()),
        ("attempt", pa.int32()),
        ("values_hash", pa.int64()),
        ("name_read", pa.int32()),  # the day on which a file of its name was first read
        ("content_read", pa.int32()),  # and with this content
        ("file", pa.string()),
        ("fault", pa.string()),  # why it cannot be read
        ("cells", CELL_MAP),
    ]
)


@dataclass(frozen=True, eq=False)
class VendorRows:
    encoder: Encoder
    product: int  # among the orderable
    first_read: Mapping[str, tuple[int, int]]  # by file: `name_read` and `content_read`

    @property
    def columns(self) -> tuple[str, ...]:
        spec = self.encoder.spec
        return spec.products[spec.primary_of[self.product]].columns

    def read(
        self, values: Cells, markers: Cells, files: pa.Array, row_errors: RowErrors
    ) -> dict[str, pa.Array]:
        """The columns of ROW. `markers` has those of STATUS, AS_OF and ATTEMPT that the file does."""
        size = len(files)
        event = np.where(self._has_data(values, row_errors), HIT, NO_HIT)
        if STATUS in markers:
            stated = _events(markers[STATUS])
            row_errors.add(stated == _UNKNOWN, STATUS, "{} is not hit, no_hit or error", markers[STATUS])
            event = np.where(stated == NONE, event, stated)
        days, unreadable = to_days(markers.get(AS_OF, pa.nulls(size)))
        row_errors.add(unreadable, AS_OF, "{} is not a date like 2025-01-31", markers.get(AS_OF))
        attempt = np.nan_to_num(to_numbers(markers.get(ATTEMPT, pa.nulls(size)))[0]).clip(0, TONIGHT)

        cells = {name: pc.if_else(event == HIT, to_text(own), None) for name, own in values.items()}
        status = {self.encoder.status_columns[self.product]: pa.array(EVENTS).take(event.clip(0))}
        names = files.dictionary_encode()
        first_read = np.reshape([self.first_read[name] for name in names.dictionary.to_pylist()], (-1, 2))
        name_read, content_read = first_read[names.indices.to_numpy()].T
        faults = np.full(size, None)
        faults[list(row_errors.reasons)] = [
            ": ".join(filter(None, why)) for why in row_errors.reasons.values()
        ]
        fields = (
            np.full(size, self.product),
            event,
            np.floor(days),
            attempt.astype(int),
            _hashes(cells, event),
        )
        arrays = map(pa.array, (*fields, name_read, content_read), ROW.types)
        others = files, pa.array(faults, pa.string()), to_maps(cells | status, size)
        return dict(zip(ROW.names, [*arrays, *others], strict=True))

    def _has_data(self, values: Cells, row_errors: RowErrors) -> Flags:
        has_data = np.any([has_value(own) for own in values.values()], axis=0)
        for column in (column for column in self.encoder.columns if column.name in values):
            read, unreadable = column.read(values[column.name])
            has_data |= column.is_delivered(read)
            if not column.is_category:
                row_errors.add(unreadable, column.name, f"{{}} is not a {column.kind}", values[column.name])
        return has_data


def _events(statuses: pa.Array) -> Ints:
    """`No hit` and `NO-HIT` are no_hit. An empty cell says nothing."""
    found = to_levels(statuses)
    events = (
        NONE if is_missing_word(key) else _EVENTS.get("".join(filter(str.isalpha, key)), _UNKNOWN)
        for key in found.keys
    )
    return np.array([*events, NONE])[found.indices]


def _hashes(cells: Cells, event: Ints) -> Ints:
    """Above zero. 7, 7.0 and "7" hash alike."""
    hashes = event.astype(np.int64)
    for name in sorted(cells):
        numbers, is_text = to_numbers(cells[name])
        bits = np.nan_to_num(numbers + 0.0, nan=np.pi).view(np.int64)
        words = pc.utf8_lower(pc.utf8_trim_whitespace(cells[name].filter(is_text)))
        bits[is_text] = pd.util.hash_array(words.to_numpy(zero_copy_only=False)).view(np.int64)
        hashes = scramble(hashes ^ bits, 0).view(np.int64)
    mixed = (scramble(hashes, 1) * 2**48).astype(np.int64) + 1
    return mixed << COLUMN_BITS | crc32(repr(sorted(cells)).encode()) % (1 << COLUMN_BITS)
