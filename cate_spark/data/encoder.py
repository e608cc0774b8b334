"""The `Encoder`, which turns Arrow columns into numbers (an `EncodedBatch`) and reasons to refuse rows (`RowErrors`).

A product is a set of columns that are bought together; FREE columns need no purchase. A record holds a product once its
vendor has answered, with data (a hit) or without (a no-hit). A backup is a second source of a product's columns. The
"orderables" are the products and then their backups. The incumbent is the user's own scorecard.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.arrays import Codes, Flags, Floats, Ints
from cate_spark.config.names import name_key
from cate_spark.config.scorecard import Variable
from cate_spark.config.spec import EVERY_COLUMN, Spec
from cate_spark.data.cells import (
    MISSING_WORDS,
    has_value,
    is_filled,
    level_key,
    looks_like_a_date,
    to_levels,
    to_numbers,
)
from cate_spark.data.column import EMPTY, FREE, Column, products_of
from cate_spark.data.points import PointsTable, is_scored_by_level, variables_by_column
from cate_spark.data.privacy import person_numbers, without_row_text
from cate_spark.errors import DataError

Cells = Mapping[str, pa.Array]  # a batch of records, by the config's column names

EMPTY_ID, REPEATED_ID = "the id is empty", "the id is repeated"

UNANSWERED, HIT, NO_HIT, BAD_STATUS = range(4)
_NO_STATUS = set(MISSING_WORDS) - {"none"}  # "none" is left out, as it could mean a no-hit
_STATUSES = {"hit": HIT, "no_hit": NO_HIT} | dict.fromkeys(["error", *_NO_STATUS], UNANSWERED)
_UNREADABLE = {
    "number": "{} is not a number",
    "date": "{} is not a date like 2025-01-31; state its format, as in `date_format: DD/MM/YYYY`",
}
_CELLS_TO_FIND_DATES = 1000
_UNCOVERED = "no bin of the {} covers {{}}"
_NO_MISSING_BIN = "it is empty, and the {} has no missing bin for it"


@dataclass(frozen=True, eq=False)
class Encoder:
    """A model's input columns, with all that is needed to read their cells as numbers."""

    spec: Spec
    columns: tuple[Column, ...]  # free ones first; a very wide table keeps only some of its priced columns
    # Whether values beside a `no_hit` status are read. Models of formats 1 and 2 learnt from them.
    reads_no_hits: bool = False

    @classmethod
    def fit(cls, spec: Spec, cells: Cells) -> Encoder:
        """Returns an encoder that has learnt each column's type, categories and bins from these records."""
        owners = dict.fromkeys(spec.observed, FREE)
        owners |= {name: index for index, product in enumerate(spec.products) for name in product.columns}
        people = person_numbers(cells[spec.id]) if spec.id and spec.id in cells else None
        variables = variables_by_column(spec)
        declared = {spec.declared_columns.get(name_key(name)): each for name, each in variables.items()}
        columns = [
            _fit_column(spec, name, product, cells[name], variables.get(name) or declared.get(name), people)
            for name, product in owners.items()
        ]
        return cls(spec, tuple(columns))

    @cached_property
    def status_columns(self) -> dict[int, str]:
        """The name of each orderable's `<product>_status` column, by the orderable's index."""
        return self.spec.marker_columns("status")

    @cached_property
    def unused(self) -> frozenset[str]:
        """The names of the config's priced columns that the model does not use."""
        return frozenset(self.spec.priced_columns) - {column.name for column in self.columns}

    @cached_property
    def points_table(self) -> PointsTable | None:
        return PointsTable(self.spec, self.columns) if self.spec.scorecard else None

    @property
    def needed(self) -> Flags:
        """Whether the incumbent's full score needs each product. Without its table, it is taken to need them all."""
        return self.points_table.needed if self.points_table else np.ones(len(self.spec.products), bool)

    @cached_property
    def categories(self) -> tuple[str, ...]:
        """The names of the columns that hold levels, and not numbers or dates."""
        return tuple(column.name for column in self.columns if column.is_category)

    def encode(
        self, cells: Cells, history: bool = False, row_errors: RowErrors | None = None
    ) -> tuple[EncodedBatch, RowErrors]:
        """Returns the records as numbers, and the reasons to refuse any of them.

        Without a status column, a record holds a product if any of the product's cells has a value. In training data
        (`history`), a product with only empty cells counts as a no-hit, unless its config says `blank: not_bought`.
        A no-hit has no values, whatever its cells say, so that it is scored alike however it was delivered.
        """
        size = len(cells[self.columns[0].name])
        row_errors = row_errors or RowErrors(size)
        values = np.empty((len(self.columns), size))
        unreadable = {}
        for index, column in enumerate(self.columns):
            if column.name not in cells:
                values[index] = np.nan
                continue
            with naming(column.name):
                values[index], unreadable[column] = column.read(cells[column.name])

        always_held = np.array([history and product.blank != "not_bought" for product in self.spec.products])
        filled = np.repeat(always_held[:, None], size, axis=1)
        if not always_held.all():
            filled |= self._filled(cells, values, unreadable)
        answered, answered_no_hit = self._answers(cells, filled, row_errors)
        held, no_hit = _with_backups(self.spec, answered, answered_no_hit)

        has_values = held if self.reads_no_hits else held & ~no_hit
        for index, column in enumerate(self.columns):
            shown = True if column.product == FREE else has_values[column.product]
            if column in unreadable and not column.is_category:
                cause = _UNREADABLE[column.kind]
                row_errors.add(unreadable[column] & shown, column.name, cause, cells[column.name])
            if column.is_category or self.status_columns.get(column.product) in cells:
                values[index] = np.where(shown, values[index], np.nan)
        exposure = self._read_exposure(cells, row_errors)
        batch = EncodedBatch(
            self.columns, values, held, no_hit, exposure, price_levels=self._price_levels(cells)
        )
        batch = batch.with_answers(self.spec, answered, answered_no_hit)
        if self.points_table:
            by_column = history or bool(self.spec.reasons) or self.spec.has_rating_plan
            batch = self._with_points(cells, batch, row_errors, by_column)
        return replace(batch, supplied_score=self._read_incumbent_scores(cells, row_errors)), row_errors

    def _read_exposure(self, cells: Cells, row_errors: RowErrors) -> Floats:
        """Returns what scales each record's loss: its money at stake, its chance of becoming a policy, or 1."""
        name, is_chance = self.spec.exposure, bool(self.spec.pricing)
        exposure = read_amounts("conversion" if is_chance else "exposure", name, cells, row_errors)
        if name and is_chance:
            row_errors.add(exposure > 1, name, "the conversion {} is not a share from 0 to 1", cells[name])
        return exposure

    def _answers(self, cells: Cells, filled: Flags, row_errors: RowErrors) -> tuple[Flags, Flags]:
        """Returns which orderables have answered, and which of those with a no-hit, as [orderable, record]."""
        answered = np.vstack([filled, np.zeros((len(self.spec.backups), filled.shape[1]), bool)])
        no_hit = np.zeros_like(answered)
        for product, name in self.status_columns.items():
            if name in cells:
                status = read_status(cells[name])
                row_errors.add(status == BAD_STATUS, name, "{} is not hit, no_hit or error", cells[name])
                answered[product], no_hit[product] = status != UNANSWERED, status == NO_HIT
        for product, chain in self.spec.backup_chains.items():
            if self.status_columns.get(product) not in cells:  # then a backup's hit explains the filled cells
                answered[product] &= ~(answered & ~no_hit)[list(chain)].any(axis=0)
        return answered, no_hit

    def _price_levels(self, cells: Cells) -> Ints | None:
        """Returns [orderable, record] indices into the price lists of orderables whose price varies, or else None."""
        rows = []
        for by in filter(None, (product.price_by for product in self.spec.orderable)):
            exact = by.column in self.spec.exact_text
            with naming(by.column):
                found = to_levels(cells[by.column], exact)
            places = {level_key(value, exact): place for place, value in enumerate(by.prices)}
            rows.append(np.array([*(places.get(key, -1) for key in found.keys), -1], np.int32)[found.indices])
        return np.array(rows) if rows else None

    def _filled(self, cells: Cells, values: Floats, unreadable: dict[Column, Flags]) -> Flags:
        """Returns which products have a value in any of their cells, as [product, record]."""
        filled = {
            column.name: column.is_delivered(row) | unreadable[column]
            for column, row in zip(self.columns, values, strict=True)
            if column.product != FREE and column in unreadable
        }
        held = np.zeros((len(self.spec.products), values.shape[1]), bool)
        for index, product in enumerate(self.spec.products):
            for name in product.columns:
                if name in cells:
                    held[index] |= filled[name] if name in filled else has_value(cells[name])
        return held

    def _with_points(
        self, cells: Cells, batch: EncodedBatch, row_errors: RowErrors, by_column: bool
    ) -> EncodedBatch:
        """Returns the batch with the incumbent's points. For a no-hit, ignore them and use `PointsTable.no_hit`."""
        table = self.points_table
        assert table
        points = np.zeros((len(batch.held) + 1, len(batch)))
        column_points = np.full(batch.values.shape, np.nan) if by_column else None
        points[FREE] = table.base_points
        with_data = np.vstack([batch.held & ~batch.without_data, np.ones(len(batch), bool)])
        for index, variable in table.variables.items():
            name, product = variable.column.name, variable.column.product
            if with_data[product].any():
                own = cells[name] if name in cells else pa.nulls(len(batch))
                points[product] += (added := variable.of(own, batch.values[index]))
                if column_points is not None:
                    column_points[index] = added
                if (uncovered := np.isnan(added) & with_data[product]).any():
                    row_errors.add(uncovered & ~is_filled(own), name, _NO_MISSING_BIN.format(table.noun))
                    row_errors.add(uncovered, name, _UNCOVERED.format(table.noun), own)
        defaults = _read_defaults(table, cells, row_errors) if table.defaults else None
        return replace(batch, points=points, column_points=column_points, default_points=defaults)

    def _read_incumbent_scores(self, cells: Cells, row_errors: RowErrors) -> Floats | None:
        if not (name := self.spec.score_column) or name not in cells:
            return None
        with naming(name):
            scores, unreadable = to_numbers(cells[name])
        row_errors.add(unreadable, name, _UNREADABLE["number"], cells[name])
        return scores


@dataclass(frozen=True, eq=False)
class EncodedBatch:
    """A batch of records as numbers, with the products that each record holds."""

    columns: tuple[Column, ...]
    values: Floats  # [column, record]; NaN where empty or not held
    held: Flags  # [product, record]
    no_hit: Flags  # [product, record]
    exposure: Floats  # [record]: the amount at stake or the chance of converting, or else one
    points: Floats | None = None  # [product and then FREE, record], by the incumbent's table
    supplied_score: Floats | None = None  # [record], from `incumbent.score_column`
    column_points: Floats | None = None  # [column, record]; only for history, reason codes or a rating plan
    price_levels: Ints | None = None  # [orderable with `price_by`, record]: an index into its prices
    answers: Ints | None = None  # [orderable, record]: UNANSWERED, HIT or NO_HIT; only with backups
    default_points: Floats | None = (
        None  # [one of `PointsTable.defaults`, record]: its relativity with no report
    )
    _codes: list[Codes] = field(default_factory=list, repr=False)

    def __len__(self) -> int:
        return self.values.shape[1]

    @property
    def answered(self) -> Flags:
        """Which orderables have answered, as [orderable, record]. Unlike `held`, it has separate rows for backups."""
        return self.held if self.answers is None else self.answers != UNANSWERED

    @property
    def answered_no_hit(self) -> Flags:
        """Which answers were no-hits, as [orderable, record]. Unlike `no_hit`, it stays true if a backup has data."""
        return self.no_hit if self.answers is None else self.answers == NO_HIT

    def with_answers(self, spec: Spec, answered: Flags, no_hit: Flags) -> EncodedBatch:
        """Returns the same records with these answers and no-hits, which are both [orderable, record]."""
        if not spec.backups:
            return replace(self, held=answered, no_hit=no_hit)
        held, any_no_hit = _with_backups(spec, answered, no_hit)
        answers = (answered * np.where(no_hit, NO_HIT, HIT)).astype(np.int8)
        return replace(self, held=held, no_hit=any_no_hit, answers=answers)

    @property
    def codes(self) -> Codes:
        """Each value's bin number in its column's fine binning, as [column, record]. Cached, and kept by `take`."""
        if not self._codes:
            codes = np.full(self.values.shape, EMPTY, np.uint8)
            for index, column in enumerate(self.columns):
                holders = self._holders[column.product]
                codes[index][holders] = column.fine_codes(self.values[index][holders])
            self._codes.append(codes)
        return self._codes[0]

    @cached_property
    def _holders(self) -> list[Ints | slice]:
        """The records that hold each product, and then all records, for FREE. Only holders' values need bins."""
        return [slice(None) if row.all() else np.flatnonzero(row) for row in self.held] + [slice(None)]

    @cached_property
    def without_data(self) -> Flags:
        """The no-hits as [product, record], whether a status says so or all the product's cells are empty."""
        blank = np.zeros_like(self.held)
        products = products_of(self.columns)
        blank[products] = self.held[products]
        for column, values in zip(self.columns, self.values, strict=True):
            if column.product != FREE and (row := blank[column.product]).any():
                row &= values != values
        return blank | self.no_hit

    def coarse_codes(self) -> Codes:
        """Returns each value's bin number in its column's coarse binning, as [column, record]."""
        return np.array([c.coarse_codes(values) for c, values in zip(self.columns, self.values, strict=True)])

    def histogram(self) -> Ints:
        """Returns every column's coarse bin counts, concatenated. Only records that hold the column's product count."""
        holders = [*np.count_nonzero(self.held, axis=1), len(self)]
        columns = zip(self.columns, self.values, strict=True)
        return np.concatenate([each.coarse_counts(values, holders[each.product]) for each, values in columns])

    def histogram_of(self, held: Flags, records: Flags | bool = True) -> Ints:
        """Returns the `histogram` of these records if they held only these products. It copies one column at a time."""
        counted = np.vstack([held & self.held, np.ones(len(self), bool)]) & records
        shown = (
            values[counted[each.product]] for each, values in zip(self.columns, self.values, strict=True)
        )
        return np.concatenate(
            [each.coarse_counts(own, len(own)) for each, own in zip(self.columns, shown, strict=True)]
        )

    def visible(self, held: Flags) -> Flags:
        """Returns which columns are free or belong to a product in `held`, as [column, record]."""
        with_free = np.vstack([held, np.ones(len(self), bool)])
        return with_free[[column.product for column in self.columns]]

    def binned(self) -> EncodedBatch:
        """Returns the batch with its `codes` worked out, so that no part taken from it bins its values again."""
        return replace(self, _codes=[self.codes])

    def without_values(self) -> EncodedBatch:
        """Returns the batch with `codes` but no `values`, for tree models. Copies of it take a ninth of the memory."""
        return replace(self, values=self.values[:0], _codes=[self.codes])

    def take(self, records: Ints | slice) -> EncodedBatch:
        def pick(array: np.ndarray) -> np.ndarray:
            return array[..., records] if isinstance(records, slice) else array.take(records, axis=-1)

        own = {each.name: getattr(self, each.name) for each in fields(self)}
        arrays: dict[str, Any] = {name: pick(own[name]) for name in own if isinstance(own[name], np.ndarray)}
        return replace(self, **arrays, _codes=list(map(pick, self._codes)))

    def with_column_of(self, index: int, donors: Ints) -> EncodedBatch:
        """Returns the same records, with record i's value in column `index` copied from record `donors[i]`."""
        values, codes = self.values.copy(), self.codes.copy()
        values[index], codes[index] = values[index, donors], codes[index, donors]
        return replace(self, values=values, _codes=[codes])

    def holding(self, held: Flags) -> EncodedBatch:
        """Returns the same records with every product outside `held` removed, as if it had not been bought."""
        held = held & self.held
        values = np.where(self.visible(held), self.values, np.nan)
        return replace(self, values=values, held=held, no_hit=self.no_hit & held, _codes=[])

    def filled(self, held: Flags, fill: Floats) -> EncodedBatch:
        """Returns the same records with `fill[column]` for whatever is not in `held`, as if all were held."""
        values = np.where(self.visible(held), self.values, fill[:, None])
        return replace(self, values=values, held=np.ones_like(held), _codes=[])


class RowErrors:
    """The refused records of a batch, each with the first reason that was found to refuse it."""

    def __init__(self, size: int) -> None:
        self.refused = np.zeros(size, bool)
        self.reasons: dict[int, tuple[str | None, str]] = {}  # record -> column, cause with the cell's value
        self._counts: Counter[tuple[str | None, str]] = Counter()

    @classmethod
    def of_problems(cls, problems: pa.Array, id_column: str | None = None) -> RowErrors:
        """Returns the errors that a reader found. `problems` is null for a sound row."""
        row_errors = cls(len(problems))
        for problem in problems.drop_null().unique().to_pylist():
            rows = pc.equal(problems, problem).fill_null(False).to_numpy(zero_copy_only=False)
            row_errors.add(rows, id_column if problem in (EMPTY_ID, REPEATED_ID) else None, problem)
        return row_errors

    def counted(self) -> Counter[tuple[str | None, str]]:
        """Returns how many records were refused for each column and cause, with no cell's value in any cause."""
        # The counts are thus safe to store and report, unlike `reasons`, which quote people's data.
        return +self._counts

    def add(self, bad: Flags, column: str | None, cause: str, cells: pa.Array | None = None) -> None:
        """Refuses the `bad` records that are not yet refused. Each one's value in `cells` replaces `{}` in `cause`."""
        if not bad.any():
            return
        records = np.flatnonzero(bad & ~self.refused)
        self.refused[records] = True
        general_cause = without_row_text(cause) if cells is None else _without_value(cause)
        self._counts[column, general_cause] += len(records)
        values = [None] * len(records) if cells is None else cells.take(records).to_pylist()
        for record, value in zip(records.tolist(), values, strict=True):
            self.reasons[record] = column, cause if cells is None else cause.format(repr(value)[:80])


def special_values(spec: Spec, name: str) -> tuple[float, ...]:
    """Returns the column's configured special values (such as 999 for "no record"), in rising order."""
    return tuple(sorted({*spec.special_values.get(EVERY_COLUMN, ()), *spec.special_values.get(name, ())}))


def read_status(cells: pa.Array) -> Ints:
    """Returns the cells of a `<product>_status` column as UNANSWERED, HIT or NO_HIT, or else as BAD_STATUS."""
    return to_levels(cells).map(status_of, UNANSWERED, np.int8)


def status_of(key: str | None) -> int:
    """Returns the status that a level's key spells, as `read_status` does."""
    return _STATUSES.get(key or "", BAD_STATUS)


def read_amounts(noun: str, name: str | None, cells: Cells, row_errors: RowErrors) -> Floats:
    """Returns a column of weights or exposures, or ones if there is none. A negative or empty one is refused."""
    if name is None:
        return np.ones(len(row_errors.refused))
    with naming(name):
        amounts, _ = to_numbers(cells[name])
    row_errors.add(~(amounts >= 0), name, f"the {noun} {{}} is not a number of zero or more", cells[name])
    return amounts


def _read_defaults(table: PointsTable, cells: Cells, row_errors: RowErrors) -> Floats:
    """Returns `EncodedBatch.default_points`. A declared value that has no level is refused, unless it is empty."""
    defaults = np.empty((len(table.defaults), len(row_errors.refused)))
    for row, (index, default) in zip(defaults, table.defaults.items(), strict=True):
        row[:] = default.level.points
        if name := default.declared:
            with naming(name):
                declared = table.variables[index].of_cells(cells[name])
            if (uncovered := np.isnan(declared)).any():
                row_errors.add(
                    uncovered & has_value(cells[name]), name, _UNCOVERED.format(table.noun), cells[name]
                )
            np.copyto(row, declared, where=~uncovered)
    return defaults


def _fit_column(
    spec: Spec, name: str, product: int, cells: pa.Array, variable: Variable | None, people: Ints | None
) -> Column:
    """Returns one fitted column. If the incumbent scores it, that `variable` overrides the config's settings."""
    specials, categorical = special_values(spec, name), name in spec.categorical
    price_tables = filter(None, (each.price_by for each in spec.orderable))
    named_levels = [level for by in price_tables if by.column == name for level in by.prices]
    if variable:
        named_levels += [value for each in variable.bins for value in each.values]
        categorical = is_scored_by_level(variable, cells)
        specials = () if categorical else tuple(sorted(variable.special_codes))
        if (
            specials and spec.has_rating_plan
        ):  # among the levels 0, 1 and 2+, the first two are counts and not codes
            start = min(each.range[0] for each in variable.number_bins if each.range)
            specials = tuple(code for code in specials if not 0 <= code < start)
    exact, numeric = name in spec.exact_text, variable is not None and not categorical
    finer = bool(spec.learnt_label)
    with naming(name):
        column = Column.fit(
            name, product, cells, categorical, specials, exact, numeric, people, named_levels, finer
        )
    if column.is_category and not (categorical or exact):
        _raise_if_levels_look_like_dates(name, cells)
    return column


def _with_backups(spec: Spec, answered: Flags, no_hit: Flags) -> tuple[Flags, Flags]:
    """Returns `held` and `no_hit` as [product, record], from the answers of the products and their backups."""
    held, has_hit = (each[: len(spec.products)].copy() for each in (answered, answered & ~no_hit))
    for product, chain in spec.backup_chains.items():
        for backup in chain:
            held[product] |= answered[backup]
            has_hit[product] |= answered[backup] & ~no_hit[backup]
    return held, held & ~has_hit


def _without_value(cause: str) -> str:
    """Returns the cause with no placeholder: `{} is` -> `the value is`, and `the weight {} is` -> `the weight is`."""
    return re.sub(r"(?<=\w) \{\}(?= is )", "", cause).format("the value")


def _raise_if_levels_look_like_dates(name: str, cells: pa.Array) -> None:
    levels = to_levels(cells.drop_null()[:_CELLS_TO_FIND_DATES]).spellings
    dates = list(filter(looks_like_a_date, levels))
    if len(dates) > 0.8 * len(levels):
        raise DataError(
            f"{name!r} holds what look like dates, such as {dates[0]!r}, in a format that is not known. "
            "Set `date_format` to read them as dates, or list the column under `categorical`."
        )


@contextmanager
def naming(column: str) -> Iterator[None]:
    """Puts the column's name before the message of any DataError."""
    try:
        yield
    except DataError as error:
        raise DataError(f"Column {column!r}: {error}") from None
