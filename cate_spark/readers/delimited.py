"""The reader of delimited text, such as CSV, which may be compressed and in any encoding.

It finds the delimiter and the header in the first lines, and reads cells as strings in blocks of bounded size. Dates
and decimal commas are rewritten on the way. A ragged row is one with more or fewer cells than the header.
"""

from __future__ import annotations

import bz2
import csv
import gzip
import io
import lzma
import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice, pairwise
from typing import IO, Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import webencodings

from cate_spark.config.operations import TextFormat
from cate_spark.data.cells import is_filled
from cate_spark.errors import CateError, ConfigError, DataError
from cate_spark.readers import dates, decimals, layout
from cate_spark.readers.parts import Block, Part, Role, may_hold_dates
from cate_spark.readers.text_format import find_encoding
from cate_spark.storage.locations import TableFile

BLOCK_BYTES = 4 << 20
MAX_ROW_CHARACTERS = 4_000_000

_DELIMITERS = "\t;|,"  # a tie goes to the earlier, since commas also stand in numbers and prose
_OTHER_DELIMITERS = {" ": "spaces", ":": "colons", "^": "carets", "~": "tildes", "\x01": "Ctrl-A"}
_ASCII_LIKE = ("utf-8", "windows-", "iso-8859")  # decoding can start after any line feed
_PROOF_LINES = 20  # this many lines after a cut must be whole records
_GARBLED = r'(?s)\\.*"$'  # "5\" disk", read with no escape, is 5\ disk"
_ESCAPE_HINT = r""" (if \" is a quote inside a cell, set `escape: '\'`)"""
_COMPRESSIONS: dict[bytes, Any] = {b"\x1f\x8b": gzip, b"\xfd7zXZ": lzma}
_COMPRESSIONS |= {b"BZh%d" % level: bz2 for level in range(1, 10)}


def open_text(file: TableFile, expected: Collection[str], text: TextFormat) -> TextPart:
    """Returns a reader for a text file. The delimiter chosen is the one that reveals most `expected` column names."""
    if text.escape and (text.escape.isalnum() or not "!" <= text.escape <= "~" or text.escape in _DELIMITERS):
        raise ConfigError(f"`escape`: must be a sign such as '\\', and no delimiter (it is {text.escape!r}).")
    head = _first_lines(file, text)
    splits = {delimiter: _first_rows(head, delimiter, text) for delimiter in _DELIMITERS}
    matches = {each: layout.count_expected_names(rows, expected) for each, (rows, _) in splits.items()}
    alike = {each: _rows_of_one_width(rows) for each, (rows, _) in splits.items()}
    delimiter = max(splits, key=lambda each: (matches[each], alike[each]))
    if matches[delimiter] == matches[","] and not alike[delimiter]:
        delimiter = ","  # a table of one column
    if not matches[delimiter]:
        _refuse_other_delimiters(head, expected, file.name)
    rows, ends = splits[delimiter]
    try:
        header = layout.find_header(rows, expected, file.name)
    except DataError as error:
        raise DataError(f"{str(error).removesuffix('.')}{_escape_hint(head, text)}.") from None
    starts = [0, *ends]
    header_line = head[starts[header.line] : ends[header.line]]
    padded = header_line.count(f"{delimiter} ") >= len(header.names) - 1 > 0
    return TextPart(file, header.names, text, delimiter, padded, starts[header.start], header.cells)


@dataclass(frozen=True)
class TextPart(Part):
    """A reader of a text file whose delimiter and header are known, or of a stretch (a byte range) of that file."""

    text: TextFormat
    delimiter: str
    padded: bool  # whether spaces follow each delimiter
    skip: int  # characters before the first record
    header_cells: int  # fewer than the names if only the records end in a delimiter
    start: int = 0  # this stretch of the file, in bytes
    stop: int | None = None

    def blocks(self, positions: Sequence[int], roles: Mapping[int, Role]) -> Iterator[Block]:
        """Yields the columns at these positions in blocks of rows, with dates and decimal commas rewritten.

        `roles` marks the columns that are ids, exact text or categories. A block also says which rows are not records.
        """
        mark, date_order = self.text.decimal, None  # once detected, these apply to later blocks
        datable = [at for at in dict.fromkeys(positions) if may_hold_dates(roles.get(at))]
        quantities = [at for at in datable if at not in roles]
        for (columns, problems), ragged in self._blocks_as_written(positions, roles):
            if self.text.date_format:
                for at in datable:
                    columns[at] = dates.from_format(columns[at], self.text.date_format)
            elif dated := [at for at in datable if dates.has_dates(columns[at])]:
                date_order = date_order or dates.find_order([columns[at] for at in dated])
                if date_order:
                    for at in dated:
                        columns[at] = dates.from_order(columns[at], date_order)
            if mark != ".":
                numbers = [at for at in quantities if decimals.has_marked_numbers(columns[at])]
                mark = mark or self._decimal_mark([columns[at] for at in numbers])
                if mark == ",":
                    for at in numbers:
                        columns[at] = decimals.with_points(columns[at])
            yield Block([columns[position] for position in positions], problems)
            if ragged:
                yield self._ragged_block(ragged, positions)

    def split(self, size: int) -> list[TextPart]:
        """Returns stretches of about `size` bytes, or just this part if the file is small or cannot be split.

        It cuts only where whole records follow. If a cut still falls inside quotes, reading the earlier stretch raises.
        """
        if self.file.size < 2 * size or len(self.names) < 2:
            return [self]
        with self.file.open() as stream:
            # A byte-order mark overrides `encoding`, and only the first stretch would see it.
            encoding = webencodings.decode(stream.read(3), find_encoding(self.text.encoding))[1].name
            if _compression_of(stream) or not encoding.startswith(_ASCII_LIKE):
                return [self]
            targets = range(size, self.file.size - size // 2, size)
            found = {self._record_start(stream, near) for near in targets}
        cuts = sorted(cut for cut in found if cut and cut > 4 * self.skip)
        text = replace(self.text, encoding=encoding)
        return [
            replace(self, text=text, skip=0 if start else self.skip, start=start, stop=stop)
            for start, stop in zip([0, *cuts], [*cuts, None], strict=True)
        ]

    def _record_start(self, stream: IO[bytes], near: int) -> int | None:
        """Returns the offset of the next line after `near`, or None unless whole records follow from there."""
        stream.seek(near)
        rest_of_line, *lines = stream.read(1 << 20).split(b"\n", _PROOF_LINES + 1)
        rows = [_first_rows(line.decode("latin-1"), self.delimiter, self.text)[0] for line in lines[:-1]]
        whole = [len(row) == 1 and len(row[0]) == len(self.names) for row in rows]
        return near + len(rest_of_line) + 1 if len(whole) > 1 and all(whole) else None

    def _blocks_as_written(
        self, positions: Sequence[int], roles: Mapping[int, Role]
    ) -> Iterator[tuple[Block, list[str]]]:
        """Yields each block with all of its columns and no cell rewritten, and the text of its ragged rows."""
        unfinished, skip = "", self.skip
        chunks = _decoded_chunks(self.file, self.text, BLOCK_BYTES, self.start, self.stop)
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
                    f"{runaway[:60]!r}. Close it, or write it twice inside a quoted cell"
                    f"{_escape_hint(runaway, self.text)}."
                )
            is_last = not following and self.stop is None
            columns, problems = layout.sift_rows(columns, self.names, roles, is_last, self.file.name)
            if any((is_filled(c) & ~is_filled(problems)).any() for c in columns[self.header_cells :]):
                raise layout.short_header_error(self.file.name, self.header_cells, len(self.names))
            if self._needs_escape(text):
                for at in positions:
                    garbled = pc.match_substring_regex(columns[at], _GARBLED).fill_null(False)
                    problem = f"the quotes in {self.names[at]!r} are amiss{_ESCAPE_HINT}"
                    problems = pc.if_else(garbled, problem, problems)
            yield Block(columns, problems), ragged

    def _parse(self, text: str) -> _ParsedText:
        """Returns the text's well-formed rows as columns, its ragged rows, and the unfinished row at its end."""
        # Inside quotes or out, this ending makes the last row too wide, so Arrow hands it back as text.
        ending = 'x"' + self.delimiter * len(self.names)
        if self.padded:
            text = re.sub(f'([{self.delimiter}]) +"', r'\1"', text)
        if escape := _escape(self.text):
            text = _with_lone_escapes_doubled(text, escape, self.delimiter)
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
                delimiter=self.delimiter,
                escape_char=escape or False,
                newlines_in_values=True,
                invalid_row_handler=set_aside,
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
        return _ParsedText(list(map(_trim_spaces, columns)) if self.padded else columns, ragged, unfinished)

    def _runaway_quote(self, text: str, rows: int) -> str | None:
        """Returns the row, if any, whose stray quote would silently swallow the rows up to the next quote."""
        if '"' not in text or text.count("\n") <= rows:
            return None
        lines = io.StringIO(text, newline="").readlines()
        escape = _escape(self.text)
        reader = csv.reader(
            lines, delimiter=self.delimiter, escapechar=escape, skipinitialspace=self.padded, strict=True
        )
        while (first := reader.line_num) < len(lines):
            try:
                next(reader)
            except csv.Error as error:
                if "expected after" not in str(error):
                    break  # the text breaks off, or a cell is too long for Python's parser
                if reader.line_num > first + 1:
                    return lines[first]
        return None

    def _needs_escape(self, text: str) -> bool:
        """Returns whether `escape` is unset but needed: a quoted cell goes on after \\", which standard CSV forbids."""
        if self.text.escape or '\\"' not in text:
            return False
        end = rf"{self.delimiter}\r\n"
        return bool(re.search(rf'(?<![^{end}])"(?![{end}])[^"]*\\"[^"{end}]', text))

    def _decimal_mark(self, columns: list[pa.Array]) -> str | None:
        """Returns the decimal mark of these columns, "." or ",", or None if no cell's value depends on it."""
        cell = decimals.doubtful_cell(columns)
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
        """Returns ragged rows as a block that keeps only each row's first cell, and says why it is not a record."""
        rows = [next(iter(_first_rows(text, self.delimiter, self.text)[0]), [""]) for text in ragged]
        problems = [
            layout.TOTALS
            if (len(row) < len(self.names) and layout.is_totals_word(row[0])) or layout.is_trailer(row)
            else f"the header has {len(self.names)} cells, but the row starting {text[:30]!r} has {len(row)}"
            + _escape_hint(text, self.text)
            for text, row in zip(ragged, rows, strict=True)
        ]
        # Only the first cell is surely in its own column.
        first = pa.array([row[0] or None for row in rows], pa.string())
        unknown = pa.nulls(len(rows), pa.string())
        return Block([unknown if position else first for position in positions], pa.array(problems))


class _ParsedText(NamedTuple):
    columns: list[pa.Array]  # of the whole rows
    ragged: list[str]
    unfinished: str  # the row that the text breaks off in


def _refuse_other_delimiters(head: str, expected: Collection[str], where: str) -> None:
    """Raises DataError if the first lines are split by an unsupported delimiter, such as a space."""
    for delimiter, name in _OTHER_DELIMITERS.items():
        rows = [row for row in _first_rows(head, delimiter, TextFormat())[0] if row]
        refusal = (
            f"The columns of {where} are separated by {name}. Save it with commas, semicolons, tabs or pipes."
        )
        if any(
            len(below) >= len(row) > 1 and _is_undivided(row) and layout.count_expected_names([row], expected)
            for row, below in pairwise(rows)
        ):
            raise DataError(refusal)
        # With no known name to go by, only the shape shows it: three cells or more, and as many in every row.
        widths = {len(list(filter(None, row))) for row in rows}
        if len(rows) > 2 and len(widths) == 1 and min(widths) > 2 and _is_undivided(rows[0]):
            try:
                layout.find_header(rows, (), "It also")
            except DataError as error:
                raise DataError(f"{refusal} {error}") from None
            raise DataError(refusal)


def _rows_of_one_width(rows: layout.Rows) -> int:
    """Returns how many rows have the commonest width above one."""
    return max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)


def _is_undivided(row: Sequence[str]) -> bool:
    """Returns whether the row has none of the supported delimiters."""
    return set(_DELIMITERS).isdisjoint("".join(row))


def _escape_hint(rows: str, text: TextFormat) -> str:
    """Returns advice on `escape` to append to a message, or "" unless the rows have a \\" and no escape is set."""
    return _ESCAPE_HINT if '\\"' in rows and not text.escape else ""


def _escape(text: TextFormat) -> str | None:
    """Returns the escape character for a parser. A quote is not given as one, since it always escapes a quote."""
    return None if text.escape == '"' else text.escape


def _with_lone_escapes_doubled(text: str, escape: str, delimiter: str) -> str:
    """Returns the text with each lone escape character doubled, or Arrow would drop the one in Spark's C:\\temp."""
    sign = re.escape(escape)
    return re.sub(f'({sign}["{sign}{delimiter}])|({sign})(?=.)', r"\1\2\2", text, flags=re.DOTALL)


def _trim_spaces(cells: pa.Array) -> pa.Array:
    cells = pc.utf8_trim(cells, " ")
    return pc.if_else(pc.equal(cells, ""), pa.scalar(None, pa.string()), cells)


def _first_lines(file: TableFile, text: TextFormat) -> str:
    """Returns enough whole lines to find the header in. Raises DataError if they are not delimited text."""
    head = ""
    for chunk in _decoded_chunks(file, text, block=1 << 18):
        head += chunk
        if 4 * head[:1000].count("\0") > len(head[:1000]):
            raise _not_text_error(file, text)
        if re.match(r'\s*(\[\s*)?\{\s*"|\s*<(\?xml|!doctype|html|table)', head, re.IGNORECASE):
            raise DataError(f"{file.name} is JSON, XML or HTML. Save it as Parquet, delimited text or Excel.")
        whole_lines = head[: max(head.rfind("\n"), head.rfind("\r")) + 1]
        if len(head) > MAX_ROW_CHARACTERS and not whole_lines:
            raise DataError(
                f"{file.name} has a row of over {MAX_ROW_CHARACTERS:,} characters, which is the limit."
            )
        has_enough_rows = len(head) > 1 << 16 and whole_lines.count("\n") > layout.HEAD_ROWS
        if has_enough_rows or len(head) > MAX_ROW_CHARACTERS:
            return whole_lines
    return head


def _first_rows(text: str, delimiter: str, text_format: TextFormat) -> tuple[list[list[str]], list[int]]:
    """Returns the first rows as lists of cells, and the offset at which each ends."""
    lines = io.StringIO(text.replace("\0", " "), newline="")
    escape = _escape(text_format)
    rows, ends = [], []
    with suppress(csv.Error):  # a very long cell ends the sample
        reader = csv.reader(lines, delimiter=delimiter, escapechar=escape, skipinitialspace=True)
        for row in islice(reader, layout.HEAD_ROWS):
            rows.append(row)
            ends.append(lines.tell())
    return rows, ends


def _decoded_chunks(
    file: TableFile, text: TextFormat, block: int, start: int = 0, stop: int | None = None
) -> Iterator[str]:
    """Yields the text from byte `start` to `stop`, `block` bytes at a time. Raises DataError if it is unreadable."""
    try:
        chunks = _decompressed_chunks(file, start, stop, block)
        yield from webencodings.iter_decode(chunks, find_encoding(text.encoding), errors="strict")[0]
    except UnicodeDecodeError as error:
        if b"\0" in error.object[:1000]:
            raise _not_text_error(file, text) from None
        nearby = bytes(error.object[max(error.start - 20, 0) : error.end + 10])
        raise DataError(
            f"{file.name} is not {text.encoding} text, near {nearby!r}. "
            "Set `encoding` in the config to the file's own, such as `encoding: windows-1252`."
        ) from None
    except LookupError:
        raise ConfigError(f"`encoding`: {text.encoding!r} is unknown. Try utf-8 or windows-1252.") from None
    except CateError:
        raise
    except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        raise DataError(f"{file.name} is damaged or cut short ({error}). Copy it again.") from None


def _decompressed_chunks(file: TableFile, start: int, stop: int | None, block: int) -> Iterator[bytes]:
    with file.open() as raw:
        compression = _compression_of(raw)
        raw.seek(start)
        stream = compression.open(raw) if compression else raw
        while chunk := stream.read(block if stop is None else min(block, stop - stream.tell())):
            yield chunk


def _compression_of(stream: IO[bytes]) -> Any:
    """Returns the module that decompresses the stream, such as `gzip`, or None."""
    stream.seek(0)
    first = stream.read(8)
    return next((module for magic, module in _COMPRESSIONS.items() if first.startswith(magic)), None)


def _not_text_error(file: TableFile, text: TextFormat) -> DataError:
    return DataError(
        f"{file.name} is not Parquet, Excel or {text.encoding} text. If it is an archive, unpack it; if it is "
        "another program's own format, export it as Parquet or CSV. "
        "If it is UTF-16 with no byte-order mark, set `encoding: utf-16le` in the config."
    )
