"""The interface through which the nightly job reads a table, and its implementation for a table of files.

A job asks for columns with a `ColumnRequest`. The table answers with a `ColumnSelection`, which gives each column one
type, even if the files disagree, and reads the rows in `RowBlock`s. A `Part` is the reader of a file or of a piece of
one. A stretch is a piece of a table that one task reads, like a Spark input partition.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Ints
from cate_spark.config.names import match_names
from cate_spark.config.operations import TextFormat
from cate_spark.data.cells import exact_text, has_value
from cate_spark.readers import tables
from cate_spark.readers.parquet import ParquetPart, as_type
from cate_spark.readers.parts import Block, Part, Role
from cate_spark.storage.locations import digest_files, map_in_threads, require_unchanged

# A row's position is (stretch index << POSITION_BITS) + its row in the stretch, as in `monotonically_increasing_id`.
POSITION_BITS = 33
_TEXT_BYTES_A_CELL, _PACKED_BYTES_A_CELL = 3, 1  # on the low side, so that the estimate of the rows is high


@dataclass(frozen=True, eq=False)
class RowBlock:
    """Consecutive rows of a table."""

    cells: dict[str, pa.Array]
    problems: pa.Array  # for each row, null, or why it is unusable, as in "it is a totals line"
    files: Ints  # for each row, the index of its file in the table's `file_names`
    position: int  # of the first row; see POSITION_BITS

    def __len__(self) -> int:
        return len(self.problems)


@dataclass(frozen=True)
class ColumnRequest:
    """The columns that a job wants of a table, by the config's names.

    A pool is a group of columns read as one boolean, under the first one's name: true if any has a value, else null.
    """

    names: Sequence[str]
    roles: Mapping[str, Role]  # "id", "exact" (text) or "category", for the columns that are not quantities
    pools: Sequence[Sequence[str]] = ()

    def among(self, columns: Sequence[str]) -> ColumnRequest:
        """Returns the request without the names that a table of these columns lacks."""
        found = match_names(self.names, columns)
        pools = [kept for pool in self.pools if (kept := [name for name in pool if name in found])]
        roles = {spelling: self.roles[name] for name, spelling in match_names(self.roles, found).items()}
        return ColumnRequest(list(found), roles, pools)

    @property
    def single_names(self) -> list[str]:
        """The names that are in no pool."""
        pooled = {name for pool in self.pools for name in pool}
        return [name for name in self.names if name not in pooled]


@dataclass(frozen=True)
class ColumnSelection:
    """The columns of a request that a table has, with the type in which each is read."""

    request: ColumnRequest
    types: Mapping[str, pa.DataType]  # by column name: the columns in no pool, then one for each pool

    @classmethod
    def of(cls, request: ColumnRequest, single_types: Iterable[pa.DataType]) -> ColumnSelection:
        """Returns the selection in which the request's `single_names` have these types."""
        types = dict(zip(request.single_names, single_types, strict=True))
        return cls(request, types | {pool[0]: pa.bool_() for pool in request.pools})

    def read(self, part: Part, file: int, stretch: int) -> Iterator[RowBlock]:
        """Yields the rows of a part, given the indexes of its file and of its stretch in the table."""
        position = stretch << POSITION_BITS
        for columns, problems in self._blocks(part):
            cells = self.in_selected_types(dict(zip(self.types, columns, strict=True)), len(problems))
            yield RowBlock(cells, problems, np.full(len(problems), file, np.int32), position)
            position += len(problems)

    def in_selected_types(self, cells: Mapping[str, pa.Array], size: int) -> dict[str, pa.Array]:
        """Returns every selected column, cast to its selected type. A column that `cells` lacks is all null."""
        return {name: _cast_or_nulls(cells.get(name), kind, size) for name, kind in self.types.items()}

    def _blocks(self, part: Part) -> Iterator[Block]:
        """Yields a part's rows in blocks: the columns that are in no pool, and then a boolean for each pool."""
        singles, pools, roles = self.request.single_names, self.request.pools, self.request.roles
        if pools and isinstance(part, ParquetPart):
            # The pools may hold thousands of columns, so they are read first, a few columns at a time.
            blocks = [block.columns for block in tables.read_pools(part, pools)]
            flags, start = [pa.concat_arrays(pool) for pool in zip(*blocks, strict=True)], 0
            for columns, problems in tables.read_part(part, singles, roles):
                yield Block([*columns, *(pool.slice(start, len(problems)) for pool in flags)], problems)
                start += len(problems)
            return
        for columns, problems in tables.read_part(part, self.request.names, roles):
            cells = dict(zip(self.request.names, columns, strict=True))
            filled = (np.any([has_value(cells[name]) for name in pool], axis=0) for pool in pools)
            flags = [pa.array(pool, mask=~pool) for pool in filled]
            yield Block([*map(cells.get, singles), *flags], problems)


class InputTable(Protocol):
    """A table that the nightly job reads, whether from files or from a catalog."""

    location: str
    columns: tuple[str, ...]
    file_names: Sequence[str]  # what a rejected row names as its source
    file_columns: Sequence[tuple[str, ...]]  # the columns of each of those files

    def select(self, request: ColumnRequest) -> ColumnSelection:
        """Returns the requested columns that the table has, with their types."""

    def estimated_rows(self) -> int: ...

    def head(self, selection: ColumnSelection, rows: int) -> Iterator[RowBlock]:
        """Yields blocks from the table's start until there are about `rows` rows, in this process."""

    def file_digests(self) -> list[str]:
        """Returns a short digest for each of `file_names`."""

    def unchanged(self, names: Sequence[str]) -> AbstractContextManager[None]:
        """Returns a context manager that raises DataError if the table changes. It need only watch these columns."""


class FileTable:
    """An `InputTable` that is a file, a folder or a glob. The `expected` column names identify the header line."""

    def __init__(
        self, location: str, expected: Collection[str], text: TextFormat, parts: Sequence[Part] = ()
    ) -> None:
        self.location = location
        self.parts = parts or tables.open_parts(location, expected, text)
        self.columns = tables.column_names(self.parts)
        self.file_names: Sequence[str] = [part.file.name for part in self.parts]
        self.file_columns: Sequence[tuple[str, ...]] = [
            (*part.names, *part.file.partitions) for part in self.parts
        ]

    def select(self, request: ColumnRequest) -> ColumnSelection:
        """Returns the requested columns that the table has, each with one type that suits all of its files."""
        request = request.among(self.columns)
        tables.refuse_renamed_columns(self.parts, request.names)
        names = request.single_names
        layouts = {_types_in(part, names) for part in self.parts}
        kinds = zip(names, zip(*layouts, strict=True), strict=True)
        return ColumnSelection.of(
            request, (_common_type(own, request.roles.get(name)) for name, own in kinds)
        )

    def estimated_rows(self) -> int:
        """Returns the number of rows: exact for Parquet files, and estimated from the size for others."""
        return sum(map(_estimated_row_count, self.parts))

    def read(self, selection: ColumnSelection) -> Iterator[RowBlock]:
        """Yields all of its rows, in this process."""
        for number, part in enumerate(self.parts):
            yield from selection.read(part, number, number)

    def head(self, selection: ColumnSelection, rows: int) -> Iterator[RowBlock]:
        """Yields whole blocks from the table's start, until they hold at least `rows` rows."""
        for block in self.read(selection):
            yield block
            if (rows := rows - len(block)) <= 0:
                return

    def file_digests(self) -> list[str]:
        """Returns a digest of 16 hexadecimal digits for each of `file_names`."""
        return map_in_threads(lambda file: digest_files([file])[:16], [part.file for part in self.parts])

    @contextmanager
    def unchanged(self, names: Sequence[str]) -> Iterator[None]:
        """Raises DataError on leaving the context if any file has changed since it was listed."""
        try:
            yield
        finally:  # also after a failure, which a file that changed would explain
            require_unchanged(self.location, [part.file for part in self.parts])


def _types_in(part: Part, names: Sequence[str]) -> tuple[pa.DataType, ...]:
    """Returns each column's type in this part: text if it comes from a key=value folder name, null if absent."""
    return tuple(
        part.type_of(place) if isinstance(place, int) else pa.null() if place is None else pa.string()
        for place in tables.locate(part, names)
    )


def _common_type(kinds: Iterable[pa.DataType], role: Role | None) -> pa.DataType:
    """Returns the one type in which a column is read, given the types that it has in the table's files."""
    found = {pa.binary() if "binary" in str(kind) and not kind.num_fields else kind for kind in kinds}
    found.discard(pa.null())
    if len(found) <= 1:
        return found.pop() if found else pa.string()
    if all(map(pa.types.is_integer, found)):
        return pa.int64()
    are_numbers = all(pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in found)
    return pa.float64() if are_numbers and role not in ("id", "exact") else pa.string()


def _cast_or_nulls(cells: pa.Array | None, kind: pa.DataType, size: int) -> pa.Array:
    if cells is not None and cells.type == kind:
        return cells
    if cells is None or cells.null_count == size:
        return pa.nulls(size, kind)
    return exact_text(cells) if kind == pa.string() else as_type(cells, kind)


def _estimated_row_count(part: Part) -> int:
    if isinstance(part, ParquetPart):
        return part.first_rows[-1]
    is_plain = part.file.name.lower().endswith((".csv", ".tsv", ".txt", ".psv", ".dat"))
    return part.file.size // (len(part.names) * (_TEXT_BYTES_A_CELL if is_plain else _PACKED_BYTES_A_CELL))
