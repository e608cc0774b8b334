"""The one reader of training history, incoming records, vendors' responses and price lists, in any file format.

A table is opened as parts. A part reads one file, and yields blocks of rows. A partition folder such as `state=CA`
counts as a column. Each row comes with a "problem": null for a valid record, or else a reason such as "it is a totals
line". `roles` marks the columns of ids, verbatim text or categories, where "1,5" must not be rewritten as "1.5".
"""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath

import pyarrow as pa

from cate_spark.config.names import match_names, name_key
from cate_spark.config.operations import TextFormat
from cate_spark.data.cells import has_value
from cate_spark.errors import DataError, listing
from cate_spark.readers.delimited import open_text
from cate_spark.readers.layout import FOOTNOTE, TOTALS
from cate_spark.readers.parquet import ParquetPart, open_parquet
from cate_spark.readers.parts import Block, Part, Role
from cate_spark.storage.locations import PARQUET_MAGIC, TableFile, list_files, map_in_threads

_WORKBOOK_MAGICS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_OTHER_FORMATS = {
    **{".sas7bdat": "SAS", ".xpt": "SAS", ".dta": "Stata", ".sav": "SPSS", ".rds": "R", ".rdata": "R"},
    **{".orc": "ORC", ".avro": "Avro", ".feather": "Arrow", ".arrow": "Arrow", ".h5": "HDF5", ".pdf": "PDF"},
    **{".pkl": "pickle", ".pickle": "pickle", ".sqlite": "SQLite", ".accdb": "Access", ".mdb": "Access"},
}

log = logging.getLogger(__name__)


def open_parts(location: str, expected: Collection[str], text: TextFormat) -> list[Part]:
    """Returns a part for each file of a table. The `expected` column names help to find a header."""
    return map_in_threads(lambda file: _open_part(file, expected, text), list_files(location))


def column_names(parts: Iterable[Part]) -> tuple[str, ...]:
    """Returns the column names of all the parts, each spelt as in the first part that has it."""
    names: dict[str, None] = {}
    for own in dict.fromkeys(map(_own_names, parts)):
        known = set(map(name_key, names))
        names.update(dict.fromkeys(name for name in own if name_key(name) not in known))
    return tuple(names)


def locate(part: Part, names: Sequence[str]) -> list[int | str | None]:
    """Returns, for each name, its position in the file, or the key of its partition folder, or None."""
    try:
        spellings = match_names(names, _own_names(part))
    except DataError as error:
        raise DataError(f"{part.file.name}: {error}") from None
    places: dict[str | None, int | str] = {key: key for key in part.file.partitions}
    places.update({name: position for position, name in enumerate(part.names)})
    return [places.get(spellings.get(name)) for name in names]


def refuse_renamed_columns(parts: Sequence[Part], names: Sequence[str]) -> None:
    """Raises DataError if a text file or sheet lacks a column that other files have, and has one that those lack."""
    layouts = {_own_names(part): part for part in parts}
    keys = {own: set(map(name_key, own)) for own in layouts}
    for own, part in layouts.items():
        if isinstance(part, ParquetPart):
            continue
        for name in (name for name in names if name_key(name) not in keys[own]):
            beside = set().union(*(others for others in keys.values() if name_key(name) in others))
            if beside and (strangers := [column for column in own if name_key(column) not in beside]):
                raise DataError(
                    f"{part.file.name} lacks the column {name!r}, which other files have, and has "
                    f"{listing(strangers, 5)} instead. Give it one name in all files, or add it empty."
                )


def read_part(part: Part, names: Sequence[str], roles: Mapping[str, Role] = {}) -> Iterator[Block]:
    """Yields the named columns in blocks of rows. A column that the part lacks comes as null strings."""
    places = locate(part, names)
    positions = [place for place in places if isinstance(place, int)]
    stored_names = {name: at for name, at in zip(names, places, strict=True) if isinstance(at, int)}
    role_at = {at: roles[name] for name, at in stored_names.items() if name in roles}
    for columns, problems in part.blocks(positions, role_at):
        if rows := len(problems):
            stored = dict(zip(positions, columns, strict=True))
            columns = [stored[at] if isinstance(at, int) else _constant(part, at, rows) for at in places]
            yield Block(columns, problems)


def read_pools(part: ParquetPart, pools: Sequence[Sequence[str]]) -> Iterator[Block]:
    """Yields blocks with one column per pool (list of columns): true if the row has a value in the pool, else null."""
    names = [name for pool in pools for name in pool]
    place_of = dict(zip(names, locate(part, names), strict=True))
    places = [[place_of[name] for name in pool] for pool in pools]
    folders = {key for key in part.file.partitions if has_value(_constant(part, key, 1)).all()}
    always_filled = [index for index, own in enumerate(places) if folders.intersection(own)]
    for block in part.any_filled([[at for at in own if isinstance(at, int)] for own in places]):
        for index in always_filled:
            block.columns[index] = block.columns[index].fill_null(True)
        yield block


def read_head(
    location: str, text: TextFormat, rows: int, expected: Collection[str] = (), skip_ragged: bool = False
) -> pa.Table:
    """Returns a table's first `rows` records, without totals lines, footnotes, or columns that share a name.

    Raises DataError if a name in `expected` matches several columns, or if a row has the wrong number of cells.
    With `skip_ragged`, such rows are left out with a warning.
    """
    parts = open_parts(location, expected, text)
    repeated = set(map(name_key, repeated_names(parts))) - set(map(name_key, expected))
    names = [name for name in column_names(parts) if name_key(name) not in repeated]
    refuse_renamed_columns(parts, names)
    chunks: list[list[pa.Array]] = [[] for _ in names]
    faults: list[str] = []
    blocks = ((part.file, block) for part in parts for block in read_part(part, names))
    for file, (columns, problems) in blocks:
        for fault in (p for p in problems.drop_null().to_pylist() if p not in (TOTALS, FOOTNOTE)):
            faults.append(f"In {file.name}, {fault}.")
        if faults and not skip_ragged:
            raise DataError(f"{faults[0]} Quote any cell that holds the delimiter.")
        for own, column in zip(chunks, columns, strict=True):
            own.append(column.filter(problems.is_null())[:rows])
        rows -= problems.null_count
        if rows <= 0:
            break
    if faults:
        log.warning("%s Rows that were left out: %s.", faults[0], f"{len(faults):,}")
    return pa.table([_joined(own) for own in chunks], names=names)


def read_whole(
    parts: Sequence[Part], names: Sequence[str], roles: Mapping[str, Role]
) -> tuple[pa.Table, pa.ChunkedArray]:
    """Returns the named columns of a table that fits in memory, and each row's problem."""
    refuse_renamed_columns(parts, names)
    blocks = [block for part in parts for block in read_part(part, names, roles)]
    table = pa.table([_joined([block.columns[at] for block in blocks]) for at in range(len(names))], names)
    return table, pa.chunked_array([block.problems for block in blocks], pa.string())


def repeated_names(parts: Iterable[Part]) -> list[str]:
    """Returns the names that some file gives to several columns."""
    counts = (Counter(own) for own in dict.fromkeys(map(_own_names, parts)))
    return list(dict.fromkeys(name for own in counts for name, count in own.items() if count > 1))


def _open_part(file: TableFile, expected: Collection[str], text: TextFormat) -> Part:
    """Returns the reader for the file's format: Parquet, a workbook or delimited text."""
    magic = PARQUET_MAGIC
    if not file.name.lower().endswith(".parquet"):
        with file.open(read_ahead=False) as stream:
            magic = stream.read(4)
    if magic == PARQUET_MAGIC:
        return replace(open_parquet(file), date_format=text.date_format)
    if magic in _WORKBOOK_MAGICS:
        from cate_spark.readers.workbooks import open_workbook

        return open_workbook(file, expected, text)
    if other := _OTHER_FORMATS.get(PurePath(file.name.lower().removesuffix(".gz")).suffix):
        raise DataError(
            f"{file.name} is in the {other} format, which is not read. Export it as Parquet or CSV."
        )
    return open_text(file, expected, text)


def _constant(part: Part, partition: str | None, rows: int) -> pa.Array:
    """Returns a column that repeats a partition folder's value, or null."""
    return pa.repeat(pa.scalar(part.file.partitions[partition] if partition else None, pa.string()), rows)


def _own_names(part: Part) -> tuple[str, ...]:
    """Returns the names of a part's named columns, and then of its partition folders."""
    folders = [key for key in part.file.partitions if name_key(key) not in map(name_key, part.names)]
    return (*filter(None, part.names), *folders)


def _joined(chunks: list[pa.Array]) -> pa.ChunkedArray:
    """Returns the chunks as one column. It is cast to text if the chunks that are not all null differ in type."""
    kinds = {chunk.type for chunk in chunks if chunk.null_count < len(chunk)} or {c.type for c in chunks}
    kind = kinds.pop() if len(kinds) == 1 else pa.string()
    chunks = [c.cast(kind) if c.null_count < len(c) else pa.nulls(len(c), kind) for c in chunks]
    return pa.chunked_array(chunks, kind)
