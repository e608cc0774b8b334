"""Tonight's incoming rows: which columns a night reads of them, and how they are sent to their buckets."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.arrays import Flags, Ints, scramble
from cate_spark.features.cell_tables import with_cells
from cate_spark.features.encoder import REPEATED_ID
from cate_spark.features.ids import hash_buckets, id_keys, key_hashes
from cate_spark.io.blobs import Blob, Blobs, scatter_narrow
from cate_spark.io.readers.file_table import InputTable
from cate_spark.io.readers.selection import POSITION_BITS, RowBlock, Selection
from cate_spark.io.runner import Runner

INCOMING = "incoming"  # the label of their blobs

_SAMPLED_HASHES = 256


@dataclass(frozen=True, eq=False)
class IncomingRows:
    """The layout of the incoming table, as the workers need it."""

    selection: Selection
    file_names: Sequence[str]
    id_column: str | None  # without one, a record's id is its row's number
    run_id: str
    first_numbers: Mapping[int, int] | None = None  # of each stretch of the table, if rows are numbered

    @property
    def schema(self) -> pa.Schema:
        """That of the rows in a bucket. `hash` is of the key, and `file` is a place in `file_names`."""
        types = dict(self.selection.types)
        own = {"id": types.pop(self.id_column or "", pa.int64()), "hash": pa.int64(), "file": pa.int32()}
        table = pa.schema(own | {"problem": pa.string()}).empty_table()
        return with_cells(table, {name: pa.nulls(0, kind) for name, kind in types.items()}).schema

    def keys(self, ids: pa.Array) -> pa.Array:
        """Returns the keys of these ids. A row's number is a record only within its run."""
        keys = id_keys(ids)
        return keys if self.id_column else pc.binary_join_element_wise(self.run_id, keys, "\x1f")

    def with_row_numbers(self, runner: Runner, table: InputTable) -> IncomingRows:
        """Counts the rows of each stretch, so that they can be numbered from zero in the order of reading."""
        sizes: Counter[int] = Counter()
        for blob in runner.collect(runner.scan(table, self.selection, _count_rows)):
            sizes[blob.bucket] += int(blob.label)
        starts = accumulate((sizes[stretch] for stretch in sorted(sizes)), initial=0)
        return replace(self, first_numbers=dict(zip(sorted(sizes), starts, strict=False)))

    def to_buckets(self, blocks: Iterator[RowBlock], buckets: int) -> Blobs:
        tables = ((each, hash_buckets(each["hash"].to_numpy(), buckets)) for each in map(self._table, blocks))
        return scatter_narrow(INCOMING, tables, self.schema)

    def _table(self, rows: RowBlock) -> pa.Table:
        cells = dict(rows.cells)
        ids = cells.pop(self.id_column) if self.id_column else pa.array(self._numbers(rows))
        keys = self.keys(ids)
        hashes, problems = key_hashes(keys.fill_null("")), rows.problems
        # Rows that are sure to be rejected go anywhere, or a broken export would put all of its rows in one bucket.
        is_surplus = _surplus_copies(keys, hashes)
        strays = np.flatnonzero(is_surplus | keys.is_null().to_numpy(zero_copy_only=False))
        hashes[strays] = (scramble(rows.position + strays, 0) - 0.5) * 2.0**64
        if is_surplus.any():
            problems = pc.coalesce(problems, pc.if_else(is_surplus, REPEATED_ID, None))
        return with_cells(
            pa.table({"id": ids, "hash": hashes, "file": rows.files, "problem": problems}), cells
        )

    def _numbers(self, rows: RowBlock) -> Ints:
        assert self.first_numbers is not None
        stretch, offset = divmod(rows.position, 1 << POSITION_BITS)
        return self.first_numbers[stretch] + offset + np.arange(len(rows))


def _surplus_copies(keys: pa.Array, hashes: Ints) -> Flags:
    """Returns the rows that have a key's third or later copy, if so many repeat that a sample shows it."""
    is_surplus, sample = np.zeros(len(keys), bool), hashes[:: len(hashes) // _SAMPLED_HASHES + 1]
    if len(np.unique(sample)) < len(sample):
        codes = keys.dictionary_encode().indices.fill_null(-1).to_numpy()
        order = np.argsort(codes, kind="stable")
        is_surplus[order[2:]] = (codes[order[2:]] == codes[order[:-2]]) & (codes[order[2:]] >= 0)
    return is_surplus


def _count_rows(blocks: Iterator[RowBlock]) -> Blobs:
    """Yields an empty blob for each stretch, with the stretch as its bucket and the count as its label."""
    sizes: Counter[int] = Counter()
    for rows in blocks:
        sizes[rows.position >> POSITION_BITS] += len(rows)
    return (Blob(stretch, str(size), b"") for stretch, size in sizes.items())
