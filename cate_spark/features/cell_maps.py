"""Each record's filled cells as one map from a column's name to text. It fits any columns, of any type."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.arrays import Ints
from cate_spark.features.cells import to_text
from cate_spark.features.encoder import Cells

CELL_MAP = pa.map_(pa.string(), pa.string())
_ENTRIES = pa.list_(pa.struct([pa.field("key", pa.string(), nullable=False), ("value", pa.string())]))


def to_maps(cells: Cells, size: int) -> pa.MapArray:
    texts = pa.concat_arrays([pa.array([], pa.string()), *map(to_text, cells.values())])
    record, column = np.nonzero(texts.is_valid().to_numpy(zero_copy_only=False).reshape(len(cells), size).T)
    return _maps(
        record, size, pa.array(list(cells), pa.string()).take(column), texts.take(column * size + record)
    )


def from_maps(maps: pa.MapArray) -> dict[str, pa.Array]:
    """A column for each name that any of them has."""
    record, names, texts = _entries(maps)
    names = names.dictionary_encode()
    places = np.full((len(names.dictionary), len(maps)), -1, np.int32)
    places[names.indices.to_numpy(), record] = np.arange(len(record))
    columns = (texts.take(pa.array(own, mask=own < 0)) for own in places)
    return dict(zip(names.dictionary.to_pylist(), columns, strict=True))


def joined_maps(maps: pa.MapArray, record: Ints, size: int) -> pa.MapArray:
    """For each of `size` records, its maps as one. `record` says whose each is, and rises."""
    owner, names, texts = _entries(maps)
    return _maps(record[owner], size, names, texts)


def _entries(maps: pa.MapArray) -> tuple[Ints, pa.Array, pa.Array]:
    lists = maps.cast(_ENTRIES)
    return pc.list_parent_indices(lists).to_numpy(), *lists.flatten().flatten()


def _maps(record: Ints, size: int, names: pa.Array, texts: pa.Array) -> pa.MapArray:
    offsets = np.append(0, np.cumsum(np.bincount(record, minlength=size))).astype(np.int32)
    return pa.MapArray.from_arrays(offsets, names, texts)
