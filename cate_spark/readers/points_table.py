"""The reader of a scorecard's points table, made by hand or exported by scorecardpy, OptBinning or toad.

Each row has a variable, one of its bins, and that bin's points. `points_bins` turns a variable's rows into its bins.
An insurer's rating plan is read in the same way: its rows have a factor, a level and a relativity.
"""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from cate_spark.config.names import name_key
from cate_spark.config.operations import TextFormat
from cate_spark.config.scorecard import Scorecard
from cate_spark.config.spec import EVERY_COLUMN
from cate_spark.data.cells import MISSING_WORDS, to_numbers
from cate_spark.errors import CateError, ConfigError, listing
from cate_spark.readers.bin_labels import JOINER
from cate_spark.readers.layout import FOOTNOTE, TOTALS
from cate_spark.readers.parts import Part
from cate_spark.readers.points_bins import PointsRow, read_variable
from cate_spark.readers.tables import open_parts, read_part
from cate_spark.storage.locations import list_files

MAX_ROWS = 10_000
MAX_CHARACTERS = 1_000_000
MAX_POINTS = 1e9


@dataclass(frozen=True)
class TableKind:
    """What tells a points table from a rating plan."""

    noun: str
    headings: tuple[
        tuple[str, ...], ...
    ]  # the names that each of the three columns may have, the usual one first
    base: re.Pattern[str]  # matches the name of the row that holds the base
    base_noun: str
    multiplies: bool


POINTS_TABLE = TableKind(
    "points table",
    (("variable", "characteristic", "feature", "name"), ("bin", "attribute", "value"), ("points", "score")),
    re.compile(r"base[ _]?(?:points|score)?|\(?intercept\)?|const(?:ant)?"),
    "base points",
    multiplies=False,
)
RATING_PLAN = TableKind(
    "rating plan",
    (
        (
            "variable",
            "rating variable",
            "rating_variable",
            "characteristic",
            "rating factor",
            "rating_factor",
            "factor",
        ),
        ("level", "factor level", "factor_level", "bin", "band", "class", "category", "attribute", "value"),
        ("relativity", "relativities", "multiplier", "rating factor", "rating_factor", "factor"),
    ),
    re.compile(r"base[ _]?(?:rate|premium)?|\(?intercept\)?"),
    "base rates",
    multiplies=True,
)
_TOAD_HEADINGS = ["name", "value", "score"]
_COUNT = "count"  # the heading of the records per bin, in OptBinning's detailed table
# Matches a dot that must be a decimal mark, as in 0.5, 1.25 or 1000.0. The dot in 20.000 could separate thousands.
_DECIMAL_POINT = re.compile(r"(?:(?<![0-9.])0|[0-9]{4})\.[0-9]|[0-9]\.(?:[0-9]{1,2}|[0-9]{4,})(?![0-9])")


def read_points_table(
    location: str,
    text: TextFormat,
    special_values: Mapping[str, Sequence[float]],
    kind: TableKind = POINTS_TABLE,
) -> Scorecard:
    """Returns the points table or the rating plan in a file. Raises ConfigError, with the reason, if it cannot be used.

    `special_values` gives the codes, such as -9, in OptBinning's Special bins, by variable ("*" means every variable).
    """
    try:
        base_points, variables = _base_and_variables(_rows_of_all_files(location, text, kind), kind)
        codes = {name_key(name): tuple(own) for name, own in special_values.items()}
        every_row = [row for rows in variables.values() for row in rows]
        neutral, decimal = _neutral_points(every_row), _decimal_mark(every_row, text.decimal)
        read = [read_variable(rows, _codes(codes, key), neutral, decimal) for key, rows in variables.items()]
        checksums = {file.name: hashlib.sha256(file.read()).hexdigest() for file in list_files(location)}
        return Scorecard(base_points or 0.0, tuple(read), base_points is not None, kind.multiplies, checksums)
    except CateError as error:
        raise ConfigError(f"The {kind.noun} {location} cannot be used. {error}") from None


def _codes(codes: Mapping[str, tuple[float, ...]], key: str) -> tuple[float, ...] | None:
    """Returns a variable's special codes, or None if the config does not mention it."""
    if key not in codes and EVERY_COLUMN not in codes:
        return None
    return tuple(dict.fromkeys(codes.get(key, ()) + codes.get(EVERY_COLUMN, ())))


def _decimal_mark(rows: Sequence[PointsRow], configured: str | None) -> str | None:
    """Returns the decimal mark of the bin labels. Scorecard libraries write a dot, even if the config says comma."""
    has_points = any(row.bin.startswith(("[", "(")) and _DECIMAL_POINT.search(row.bin) for row in rows)
    return "." if configured == "," and has_points else configured


def _neutral_points(rows: Sequence[PointsRow]) -> float | None:
    """Returns the commonest points of Special and Missing bins, if repeated: OptBinning's value for an empty bin."""
    counts = Counter(round(row.points, 6) for row in rows if name_key(row.bin) in ("special", "missing"))
    return next((points for points, count in counts.most_common(1) if count > 1), None)


def _base_and_variables(
    rows: Iterator[PointsRow], kind: TableKind
) -> tuple[float | None, dict[str, list[PointsRow]]]:
    """Returns the base points, or None, and each variable's rows. A row with no variable takes the one above."""
    variables: dict[str, list[PointsRow]] = {}
    base: list[float] = []
    name, (variable, level, amount) = "", (names[0] for names in kind.headings)
    for row in rows:
        name = row.variable or name
        is_base = kind.base.fullmatch(name_key(name)) and (
            row.bin.lower() in MISSING_WORDS or kind.base.fullmatch(name_key(row.bin))
        )
        if not name:
            raise ConfigError(f"The {level} {row.bin!r} has no variable. Name it in that row.")
        if not is_base and not row.bin and not row.written_points:  # a name on a line of its own
            variables.setdefault(name_key(name), [])
        elif kind.multiplies and not 0 < row.points <= MAX_POINTS:
            raise ConfigError(
                f"The relativity of {name!r}, level {row.bin!r}, is {row.written_points!r}. Give a number above "
                "zero, such as 1.25 for a surcharge of 25% and 0.9 for a discount of 10%."
            )
        elif not abs(row.points) <= MAX_POINTS:
            raise ConfigError(
                f"The points of {name!r}, bin {row.bin!r}, are {row.written_points!r}. "
                f"Give a number between -{MAX_POINTS:,.0f} and {MAX_POINTS:,.0f}."
            )
        elif is_base:
            base.append(row.points)
            name = ""
        else:
            variables.setdefault(name_key(name), []).append(row._replace(variable=name))
    if len(base) > 1:
        raise ConfigError(f"It has {len(base)} rows of {kind.base_noun}: {listing(base)}. Keep one.")
    if empty := [key for key, own in variables.items() if not own]:
        raise ConfigError(f"It has no {level}s for {listing(empty)}. Add them, or remove the row.")
    if not variables:
        raise ConfigError(
            f"It has no {level}s. Give one row for each, with its {variable}, {level} and {amount}."
        )
    return base[0] if base else None, variables


def _rows_of_all_files(location: str, text: TextFormat, kind: TableKind) -> Iterator[PointsRow]:
    expected = [name for names in kind.headings for name in names]
    count = characters = 0
    for part in open_parts(location, expected, text):
        for row in _rows_of(part, kind):
            count, characters = count + 1, characters + len(row.bin)
            if count > MAX_ROWS or characters > MAX_CHARACTERS:
                raise ConfigError(
                    f"It passes the limit of {MAX_ROWS:,} rows, or of {MAX_CHARACTERS:,} characters in "
                    f"all its bins. Check that it is the {kind.noun}, with one row for each bin."
                )
            yield row


def _rows_of(part: Part, kind: TableKind) -> Iterator[PointsRow]:
    """Yields the rows of one file, without blank rows, totals and footnotes."""
    names = _headings(part, kind)
    for columns, problems in read_part(part, [*names, _COUNT], dict.fromkeys(names[:2], "id")):
        numbers = (to_numbers(column)[0].tolist() for column in columns[2:])
        cells = zip(*map(_trimmed_texts, columns[:3]), *numbers, strict=True)
        for row, problem in zip(map(PointsRow._make, cells), problems.to_pylist(), strict=True):
            if problem not in (None, TOTALS, FOOTNOTE):
                raise ConfigError(f"In it, {problem}. Quote any cell that holds the delimiter.")
            # A variable or a category may be called "total", but a line of totals has no bin.
            if (problem is None or row.bin) and (row.variable or row.bin or row.written_points):
                yield _from_toad(row) if names == _TOAD_HEADINGS else row


def _from_toad(row: PointsRow) -> PointsRow:
    """Returns the row in scorecardpy's notation. toad joins categories with bare commas, and calls nulls `nan`."""
    parts = [row.bin] if row.bin.startswith(("[", "(")) else re.split(r"%,%|,(?! )", row.bin)
    return row._replace(bin=JOINER.join("missing" if part == "nan" else part for part in parts))


def _headings(part: Part, kind: TableKind) -> list[str]:
    """Returns the names that this file gives to the columns of variables, bins and points."""
    keys, found = set(map(name_key, part.names)), list[str]()
    for names in kind.headings:  # actuaries say "factor" for a variable, and for a relativity too
        found.append(next((name for name in names if name in keys and name not in found), ""))
    usual = [names[0] for names in kind.headings]
    if absent := [name for name, own in zip(usual, found, strict=True) if not own]:
        is_plan = not kind.multiplies and "relativity" in keys
        raise ConfigError(
            f"It needs the headings {usual[0]}, {usual[1]} and {usual[2]}, and lacks {listing(absent)}. "
            f"Its headings are {listing(filter(None, part.names), 20)}."
            + " Relativities are multiplied, so name this file in incumbent.rating_plan."
            * is_plan
        )
    return found


def _trimmed_texts(column: pa.Array) -> list[str]:
    return ["" if cell is None else str(cell).strip() for cell in column.to_pylist()]
