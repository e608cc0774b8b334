"""What a night needs of a table that it reads, and such a table as files."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

import pyarrow as pa

from cate_spark.io.locations import digest, each_file, require_unchanged
from cate_spark.io.readers.parquet import ParquetPart
from cate_spark.io.readers.parts import Part
from cate_spark.io.readers.selection import ColumnRequest, RowBlock, Selection, common_type
from cate_spark.io.readers.tables import column_names, locate, open_parts, refuse_renamed_columns
from cate_spark.spec.operations import TextFormat

_TEXT_BYTES_A_CELL, _PACKED_BYTES_A_CELL = 3, 1  # on the low side, so that the estimate of the rows is high


class InputTable(Protocol):
    location: str
    columns: tuple[str, ...]
    file_names: Sequence[str]  # what a rejected row names as its source

    def select(self, request: ColumnRequest) -> Selection: ...

    def estimated_rows(self) -> int: ...

    def head(self, selection: Selection, rows: int) -> Iterator[RowBlock]:
        """Yields about so many rows from its start, in this process."""

    def file_digests(self) -> list[str]:
        """Returns a short digest for each of `file_names`."""

    def unchanged(self, names: Sequence[str]) -> AbstractContextManager[None]:
        """Refuses the table if it changes in here. It may watch only these columns."""


class FileTable:
    """A file, folder or glob whose layouts have been read. The `expected` names show which line is a header."""

    def __init__(self, location: str, expected: Collection[str], text: TextFormat) -> None:
        self.location = location
        self.parts = open_parts(location, expected, text)
        self.columns = column_names(self.parts)
        self.file_names: Sequence[str] = [part.file.name for part in self.parts]

    def select(self, request: ColumnRequest) -> Selection:
        request = request.among(self.columns)
        refuse_renamed_columns(self.parts, request.names)
        names = request.single_names
        layouts = {tuple(_type_at(part, place) for place in locate(part, names)) for part in self.parts}
        kinds = zip(names, zip(*layouts, strict=True), strict=True)
        return Selection.of(request, (common_type(own, request.roles.get(name)) for name, own in kinds))

    def estimated_rows(self) -> int:
        return sum(map(_estimated_rows, self.parts))

    def read(self, selection: Selection) -> Iterator[RowBlock]:
        """Yields all of its rows, in this process."""
        for number, part in enumerate(self.parts):
            yield from selection.read(part, number, number)

    def head(self, selection: Selection, rows: int) -> Iterator[RowBlock]:
        for block in self.read(selection):
            yield block
            if (rows := rows - len(block)) <= 0:
                return

    def file_digests(self) -> list[str]:
        return each_file(lambda file: digest([file])[:16], [part.file for part in self.parts])

    @contextmanager
    def unchanged(self, names: Sequence[str]) -> Iterator[None]:
        try:
            yield
        finally:  # also after a failure, which a file that changed would explain
            require_unchanged(self.location, [part.file for part in self.parts])


def _type_at(part: Part, place: int | str | None) -> pa.DataType:
    if isinstance(place, int):
        return part.type_of(place)
    return pa.null() if place is None else pa.string()


def _estimated_rows(part: Part) -> int:
    if isinstance(part, ParquetPart):
        return part.first_rows[-1]
    is_plain = part.file.name.lower().endswith((".csv", ".tsv", ".txt", ".psv", ".dat"))
    return part.file.size // (len(part.names) * (_TEXT_BYTES_A_CELL if is_plain else _PACKED_BYTES_A_CELL))
