"""Rows of a Parquet table by their addresses: a file's name, and a row's number in that file."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Ints
from cate_spark.io.locations import TableFile
from cate_spark.io.readers.parquet import ParquetPart, as_type, open_parquet
from cate_spark.io.readers.parts import Block

Files = Mapping[
    str, tuple[TableFile, str]
]  # by name, with the digest of the footer that each had when listed


class Cursor:
    """It takes addresses in any order, but reads each file just once if they come in that file's own."""

    def __init__(
        self, files: Files, schema: pa.Schema, read: Callable[[ParquetPart], Iterator[Block]]
    ) -> None:
        self._files, self._schema, self._read = files, schema, read
        self._part: ParquetPart | None = None
        self._blocks: Iterator[Block] = iter(())
        self._block, self._start, self._end = self._nothing(0), 0, 0

    def take(self, files: pa.Array, rows: pa.Array) -> list[pa.Array]:
        """The columns at these addresses, of which there must be some. A null address has null cells."""
        numbers = rows.fill_null(0).to_numpy()
        file_of = files.dictionary_encode().indices.fill_null(-1).to_numpy()
        turns = np.flatnonzero((np.diff(file_of) != 0) | (np.diff(numbers) < 0)) + 1
        pieces: list[pa.RecordBatch] = []
        for start, end in pairwise([0, *turns.tolist(), len(numbers)]):
            name = files[start].as_py()
            pieces += self._ascending(name, numbers[start:end]) if name else [self._nothing(end - start)]
        return [column.combine_chunks() for column in pa.Table.from_batches(pieces).columns]

    def _ascending(self, name: str, rows: Ints) -> Iterator[pa.RecordBatch]:
        while len(rows):
            self._reach(name, int(rows[0]))
            here, rows = np.split(rows, [np.searchsorted(rows, self._end)])
            if (np.diff(here) == 1).all():
                yield self._block.slice(here[0] - self._start, len(here))
            else:
                yield self._block.take(here - self._start)

    def _reach(self, name: str, row: int) -> None:
        """A row group can be read only from its start."""
        is_open = self._part is not None and self._part.file.name == name
        part = self._part = self._part if self._part and is_open else open_parquet(*self._files[name])
        group = bisect_right(part.first_rows, row) - 1
        if not is_open or row < self._start or part.first_rows[group] > self._end:
            self._blocks = self._read(replace(part, row_groups=part.row_groups[group:]))
            self._start = self._end = part.first_rows[group]
        while row >= self._end:
            columns = list(map(as_type, next(self._blocks).columns, self._schema.types))
            self._block = pa.RecordBatch.from_arrays(columns, schema=self._schema)
            self._start, self._end = self._end, self._end + len(self._block)

    def _nothing(self, rows: int) -> pa.RecordBatch:
        return pa.RecordBatch.from_arrays(
            [pa.nulls(rows, kind) for kind in self._schema.types], schema=self._schema
        )
