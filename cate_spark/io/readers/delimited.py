"""Delimited text, read as strings in blocks of bounded size."""

from __future__ import annotations

import bz2
import csv
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice, pairwise
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import webencodings

from cate_spark.errors import ConfigError, DataError
from cate_spark.io.locations import TableFile
from cate_spark.io.readers import dates, decimals
from cate_spark.io.readers.headers import HEAD_ROWS, find_header, fit
from cate_spark.io.readers.parts import Block
from cate_spark.io.readers.records import sift
from cate_spark.spec.operations import TextFormat

BLOCK_BYTES = 4 << 20
MAX_ROW_CHARACTERS = 4_000_000

_DELIMITERS = "\t;|,"  # a tie goes to the earlier, since commas also stand in numbers and prose
_COMPRESSIONS: dict[bytes, Any] = {b"\x1f\x8b": gzip, b"BZh9": bz2, b"\xfd7zXZ": lzma}
_ASCII_LIKE = ("utf-8", "windows-", "iso-8859")  # decoding can start after any line feed
_PROOF_LINES = 20


@dataclass(frozen=True)
class TextPart:
    file: TableFile
    names: tuple[str, ...]
    text: TextFormat
    delimiter: str
    padded: bool  # whether spaces follow each delimiter
    skip: int  # characters before the first record
    start: int = 0  # this stretch of the file, in bytes
    stop: int | None = None

    def type_of(self, position: int) -> pa.DataType:
        return pa.string()

    def blocks(self, positions: Sequence[int], verbatim: Collection[int]) -> Iterator[Block]:
        mark, date_order = self.text.decimal, None
        values = [position for position in dict.fromkeys(positions) if position not in verbatim]
        for columns, ragged, is_last in self._parsed():
            columns, problems = sift(columns, self.names, verbatim, is_last, self.file.name)
            mark = mark or self._decimal_mark(columns, values)
            if dated := [position for position in values if dates.has_dates(columns[position])]:
                date_order = date_order or dates.find_order(columns)
            for position in values:
                if date_order and position in dated:
                    columns[position] = dates.year_first(columns[position], date_order)
                elif mark == ",":
                    columns[position] = decimals.with_points(columns[position])
            yield Block([columns[position] for position in positions], problems)
            if ragged:
                yield self._ragged_block(ragged, positions)

    def split(self, size: int) -> list[TextPart]:
        """Cuts only where whole records follow. Should one fall inside quotes, the stretch before refuses."""
        if self.file.size < 2 * size or len(self.names) < 2:
            return [self]
        with self.file.open() as stream:
            # A byte-order mark overrides `encoding`, and only the first stretch would see it.
            encoding = webencodings.decode(stream.read(3), self.text.encoding)[1].name
            if _compression(stream) or not encoding.startswith(_ASCII_LIKE):
                return [self]
            found = {
                self._record_start(stream, near) for near in range(size, self.file.size - size // 2, size)
            }
        cuts = sorted(cut for cut in found if cut and cut > 4 * self.skip)
        text = replace(self.text, encoding=encoding)
        return [
            replace(self, text=text, skip=0 if start else self.skip, start=start, stop=stop)
            for start, stop in zip([0, *cuts], [*cuts, None], strict=True)
        ]

    def _record_start(self, stream: IO[bytes], near: int) -> int | None:
        stream.seek(near)
        rest_of_line, *lines = stream.read(1 << 20).split(b"\n", _PROOF_LINES + 1)
        rows = [_rows(line.decode("latin-1"), self.delimiter)[0] for line in lines[:-1]]
        whole = [len(row) == 1 and len(row[0]) == len(self.names) for row in rows]
        return near + len(rest_of_line) + 1 if len(whole) > 1 and all(whole) else None

    def _parsed(self) -> Iterator[tuple[list[pa.Array], list[str], bool]]:
        """For each block: its columns, its ragged rows, and whether it ends the file."""
        unfinished, skip = "", self.skip
        chunks = _decoded(self.file, self.text, self.start, self.stop)
        for chunk, following in pairwise(chain(chunks, [None])):
            assert chunk is not None
            text, skip = unfinished + chunk[skip:], max(skip - len(chunk), 0)
            columns, ragged, unfinished = self._parse(text if following else text + "\n")
            if len(unfinished) > MAX_ROW_CHARACTERS:
                raise DataError(
                    f"{self.file.name} has a row of over {MAX_ROW_CHARACTERS:,} characters (the limit), "
                    f"or a quote that is never closed. The row starts {unfinished[:60]!r}."
                )
            rows = len(columns[0]) + len(ragged)
            if runaway := self._runaway_quote(text, rows) or (None if following else unfinished):
                raise DataError(
                    f"{self.file.name} has a quote that is never closed, in the row that starts "
                    f"{runaway[:60]!r}. Close it, or write it twice inside a quoted cell."
                )
            yield columns, ragged, not following and self.stop is None

    def _parse(self, text: str) -> tuple[list[pa.Array], list[str], str]:
        """The columns of the whole rows, the ragged rows, and the row that the text breaks off in."""
        # Inside quotes or out, this ending makes the last row too wide, so Arrow hands it back as text.
        ending = 'x"' + self.delimiter * len(self.names)
        if self.padded:
            text = re.sub(f'([{self.delimiter}]) +"', r'\1"', text)
        data = (text.replace("\0", "") + ending).encode()
        labels = [str(position) for position in range(len(self.names))]
        ragged = []

        def set_aside(row: pyarrow.csv.InvalidRow) -> str:
            ragged.append(row.text)
            return "skip"

        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(column_names=labels, block_size=len(data) + 1, use_threads=False),
            pyarrow.csv.ParseOptions(
                delimiter=self.delimiter, newlines_in_values=True, invalid_row_handler=set_aside
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(labels, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                check_utf8=False,
            ),
        )
        unfinished = ragged.pop().removesuffix(ending)
        ragged = [row for row in ragged if row.strip(f' \t"\x1a{self.delimiter}')]
        columns = [column.combine_chunks() for column in table.columns]
        return list(map(_unpadded, columns)) if self.padded else columns, ragged, unfinished

    def _runaway_quote(self, text: str, rows: int) -> str | None:
        """The row whose stray quote would silently swallow the rows up to the next quote."""
        if '"' not in text or text.count("\n") <= rows:
            return None
        lines = io.StringIO(text, newline="").readlines()
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=self.padded, strict=True)
        while (first := reader.line_num) < len(lines):
            try:
                next(reader)
            except csv.Error as error:
                if "expected after" not in str(error):
                    break  # the text breaks off, or a cell is too long for Python's parser
                if reader.line_num > first + 1:
                    return lines[first]
        return None

    def _decimal_mark(self, columns: list[pa.Array], values: Sequence[int]) -> str | None:
        """None for as long as it makes no difference."""
        cell = decimals.doubtful_cell(columns[position] for position in values)
        if cell is None:
            return None
        if mark := decimals.find_mark(columns):
            return mark
        if self.delimiter == ",":
            return "."
        raise DataError(
            f"{self.file.name} does not show whether {cell!r} is written with a decimal point or a decimal "
            'comma. Set `decimal: "."` or `decimal: ","` in the config.'
        )

    def _ragged_block(self, ragged: list[str], positions: Sequence[int]) -> Block:
        rows = [next(iter(_rows(text, self.delimiter)[0]), [""]) for text in ragged]
        problems = [
            f"the header has {len(self.names)} cells, but the row starting {text[:30]!r} has {len(row)}"
            for text, row in zip(ragged, rows, strict=True)
        ]
        # Only the first cell is surely in its own column.
        first, unknown = (
            pa.array([row[0] or None for row in rows], pa.string()),
            pa.nulls(len(rows), pa.string()),
        )
        return Block([unknown if position else first for position in positions], pa.array(problems))


def open_text(file: TableFile, expected: Collection[str], text: TextFormat) -> TextPart:
    head = _head(file, text)
    splits = {delimiter: _rows(head, delimiter) for delimiter in _DELIMITERS}
    fits = {delimiter: fit(rows, expected) for delimiter, (rows, _) in splits.items()}
    delimiter = max(fits, key=fits.__getitem__)
    if fits[delimiter] == fits[","] and not fits[","][1]:
        delimiter = ","  # a table of one column
    rows, ends = splits[delimiter]
    header = find_header(rows, expected, file.name)
    header_line = head[[0, *ends][header.line] : ends[header.line]]
    padded = header_line.count(f"{delimiter} ") >= len(header.names) - 1 > 0
    return TextPart(file, header.names, text, delimiter, padded, ends[header.start - 1])


def _unpadded(cells: pa.Array) -> pa.Array:
    cells = pc.utf8_trim(cells, " ")
    return pc.if_else(pc.equal(cells, ""), pa.scalar(None, pa.string()), cells)


def _head(file: TableFile, text: TextFormat) -> str:
    head = ""
    for chunk in _decoded(file, text, block=1 << 18):
        head += chunk
        if 4 * head[:1000].count("\0") > len(head[:1000]):
            raise DataError(
                f"{file.name} is not Parquet, Excel or {text.encoding} text. "
                "If it is UTF-16 with no byte-order mark, set `encoding: utf-16le` in the config."
            )
        whole_lines = head[: max(head.rfind("\n"), head.rfind("\r")) + 1]
        if len(head) > MAX_ROW_CHARACTERS and not whole_lines:
            raise DataError(
                f"{file.name} has a row of over {MAX_ROW_CHARACTERS:,} characters, which is the limit."
            )
        if len(head) > MAX_ROW_CHARACTERS or (len(head) > 1 << 16 and whole_lines.count("\n") > HEAD_ROWS):
            return whole_lines
    if re.match(r'\s*(\[\s*)?\{\s*"|\s*<(\?xml|!doctype|html|table)', head, re.IGNORECASE):
        raise DataError(f"{file.name} is JSON, XML or HTML. Save it as Parquet, delimited text or Excel.")
    return head


def _rows(text: str, delimiter: str) -> tuple[list[list[str]], list[int]]:
    """The first rows, and the offset at which each ends."""
    lines = io.StringIO(text.replace("\0", " "), newline="")
    rows, ends = [], []
    with suppress(csv.Error):  # a very long cell ends the sample
        for row in islice(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), HEAD_ROWS):
            rows.append(row)
            ends.append(lines.tell())
    return rows, ends


def _decoded(
    file: TableFile, text: TextFormat, start: int = 0, stop: int | None = None, block: int | None = None
) -> Iterator[str]:
    try:
        chunks = _bytes(file, start, stop, block or BLOCK_BYTES)
        yield from webencodings.iter_decode(chunks, text.encoding, errors="strict")[0]
    except UnicodeDecodeError as error:
        nearby = bytes(error.object[max(error.start - 20, 0) : error.end + 10])
        raise DataError(
            f"{file.name} is not {text.encoding} text, near {nearby!r}. "
            "Set `encoding` in the config to the file's own, such as `encoding: windows-1252`."
        ) from None
    except LookupError:
        raise ConfigError(f"`encoding`: {text.encoding!r} is unknown. Try utf-8 or windows-1252.") from None
    except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        raise DataError(f"{file.name} is damaged or cut short ({error}). Copy it again.") from None


def _bytes(file: TableFile, start: int, stop: int | None, block: int) -> Iterator[bytes]:
    with file.open() as raw:
        compression = _compression(raw)
        raw.seek(start)
        stream = compression.open(raw) if compression else raw
        while chunk := stream.read(block if stop is None else min(block, stop - stream.tell())):
            yield chunk


def _compression(stream: IO[bytes]) -> Any:
    stream.seek(0)
    first = stream.read(8)
    return next((module for magic, module in _COMPRESSIONS.items() if first.startswith(magic)), None)
