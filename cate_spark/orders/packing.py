"""Each record's orders as a few strings of bytes, in which form they pass through Spark's joins.

Spark pays for every field of every order each time that it reads, shuffles or hands over a list of them.
This form is never stored.
"""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.arrays import Ints
from cate_spark.model.results import nest
from cate_spark.orders.state import ORDER, ORDERS

_TEXTS = [field.name for field in ORDER if field.type == pa.string()]
# An order's numbers, and the length of each of its texts, which is -1 for a null.
_ROW = np.dtype([(f.name, "<i4" if f.name in _TEXTS else f"<i{f.type.bit_width // 8}") for f in ORDER])
_PARTS = ["rows", *_TEXTS]
PACKED_STATE = pa.schema(
    [("key", pa.string()), (ORDERS, pa.struct([(name, pa.binary()) for name in _PARTS]))]
)


def pack_orders(order_lists: pa.ListArray) -> pa.StructArray:
    """A null number becomes zero, which is what it means."""
    orders, sizes = order_lists.flatten(), order_lists.value_lengths().fill_null(0).to_numpy()
    rows = np.empty(len(orders), _ROW)
    for field in ORDER:
        name, values = field.name, orders.field(field.name)
        if name in _TEXTS:
            rows[name] = pc.binary_length(values).fill_null(-1)
        else:
            rows[name] = values.view(pa.from_numpy_dtype(_ROW[name])).fill_null(0)
    parts = [
        pa.Array.from_buffers(pa.binary(_ROW.itemsize), len(rows), [None, pa.py_buffer(rows.tobytes())]),
        *(orders.field(name).fill_null("") for name in _TEXTS),
    ]
    return pa.StructArray.from_arrays([_joined(part, sizes) for part in parts], _PARTS)


def unpack_orders(records: pa.RecordBatch) -> pa.ListArray:
    """An empty list where a record has no packed orders, or the batch no such column."""
    if ORDERS not in records.schema.names:
        return nest(pa.array([], ORDER), np.zeros(len(records), int))
    parts = {name: part.fill_null(b"") for name, part in zip(_PARTS, records[ORDERS].flatten(), strict=True)}
    data = {name: _joined(part, np.array([len(part)]))[0].as_buffer() for name, part in parts.items()}
    rows = np.frombuffer(data["rows"], _ROW)
    fields = [
        _texts(data[f.name], rows[f.name]) if f.name in _TEXTS else pa.array(rows[f.name]).view(f.type)
        for f in ORDER
    ]
    sizes = pc.binary_length(parts["rows"]).to_numpy() // _ROW.itemsize
    return nest(pa.StructArray.from_arrays(fields, fields=list(ORDER)), sizes)


def _joined(values: pa.Array, sizes: Ints) -> pa.BinaryArray:
    return pc.binary_join(nest(values.cast(pa.binary()), sizes), b"")


def _texts(data: pa.Buffer, lengths: Ints) -> pa.StringArray:
    offsets = np.append(0, np.cumsum(np.maximum(lengths, 0))).astype(np.int32)
    is_valid = np.packbits(lengths >= 0, bitorder="little")
    return pa.StringArray.from_buffers(len(lengths), pa.py_buffer(offsets), data, pa.py_buffer(is_valid))
