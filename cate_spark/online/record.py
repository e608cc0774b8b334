"""One record as numbers, and the reader that makes it from a mapping, as `Encoder.encode` does for a batch.

A product is a set of columns that are bought together, and a backup is a second source of them. Both are "sources",
numbered as in `Spec.orderable`. A source has answered if it gave data (a hit) or said that it has none (a no-hit).
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from datetime import date
from typing import Any

import numpy as np
import pyarrow as pa

from cate_spark.config.spec import Spec
from cate_spark.data.cells import level_key
from cate_spark.data.column import EMPTY, FREE, Column
from cate_spark.data.encoder import BAD_STATUS, HIT, NO_HIT, EncodedBatch, Encoder, naming, status_of
from cate_spark.data.single_cells import UNREADABLE, as_column, days_of, is_given, key_of, number_of
from cate_spark.errors import DataError
from cate_spark.policy.rules import read_dates

Fields = Mapping[str, Any]  # a record's values, by the config's names for its columns
Products = frozenset[int]


class UnreadableRecordError(Exception):
    """Raised for a record that `score` would reject. `RecordReader.refusal` then names the field and the cause."""


@dataclass(slots=True)
class Record:
    """One record's values, and the products that it holds."""

    fields: Fields
    values: list[float]  # by column; NaN where empty or not held
    codes: list[int]  # each value's fine bin
    answered: Products  # the sources
    no_hits: Products  # the sources that said that they have no data
    held: Products  # the products for which any source has answered
    without_data: Products  # and those of them that got no data
    exposure: float
    prices: list[int]  # by source
    outputs: dict[object, Any] = field(default_factory=dict)  # a cache for the target's scorer

    def with_answers(self, spec: Spec, answered: Products) -> Record:
        """Returns the record as it was when only these of its sources had answered."""
        held = frozenset(spec.primary_of[source] for source in answered)
        return replace(
            self,
            answered=answered,
            no_hits=self.no_hits & answered,
            held=held,
            without_data=self.without_data & held,
        )

    def as_batch(self, encoder: Encoder) -> EncodedBatch:
        """Returns the record as a batch of one, for a scorer that has no form for a single record."""
        held = np.array([[product in self.held] for product in range(len(encoder.spec.products))])
        return EncodedBatch(
            encoder.columns, np.array(self.values)[:, None], held, np.zeros_like(held), np.ones(1)
        )


class RecordReader:
    """A reader of single records for one model. `max_ages` has the days for which a source's data stays fresh."""

    def __init__(self, encoder: Encoder, max_ages: Mapping[int, int]) -> None:
        self._encoder, self._spec, columns = encoder, encoder.spec, encoder.columns
        spec, dates = encoder.spec, encoder.spec.marker_columns("as_of")
        self._primary_of, self._chains, self._exposure = spec.primary_of, spec.backup_chains, spec.exposure
        self._dated = [(source, dates[source], days) for source, days in max_ages.items() if source in dates]
        self._readers = [(column.name, value_reader(column)) for column in columns]
        self._binnings = list(map(_binning, columns))
        self._columns_of = [
            [index for index, column in enumerate(columns) if column.product == product]
            for product in range(len(spec.products))
        ]
        self._unused_of = [encoder.unused.intersection(product.columns) for product in spec.products]
        self._list_prices = [source.price for source in spec.orderable]
        self._price_lists = [
            (source, by.column, exact, {level_key(level, exact): price for level, price in by.prices.items()})
            for source, each in enumerate(spec.orderable)
            if (by := each.price_by)
            for exact in [by.column in spec.exact_text]
        ]

    def read(self, fields: Fields) -> Record:
        """Returns the record without its stale data. Raises UnreadableRecordError if it must be refused."""
        values = [
            math.nan if (cell := fields.get(name)) is None else read(cell) for name, read in self._readers
        ]
        answered, no_hits = self._answers(fields, values)
        hits = {self._primary_of[source] for source in answered - no_hits}
        self._keep_only(
            values, {self._primary_of[each] for each in answered} if self._encoder.reads_no_hits else hits
        )
        if UNREADABLE in values:
            raise UnreadableRecordError
        stale = {
            source
            for source, name, days in self._dated
            if source in answered and _is_stale(fields.get(name), days)
        }
        answered, no_hits = answered - stale, no_hits - stale
        held = frozenset([self._primary_of[source] for source in answered])
        fresh_hits = {self._primary_of[source] for source in answered - no_hits} if stale else hits
        if stale:
            self._keep_only(values, held - (hits - fresh_hits))
        blank = (
            p
            for p in fresh_hits
            if self._columns_of[p] and all(values[i] != values[i] for i in self._columns_of[p])
        )
        codes = [
            EMPTY if value != value else code_of(value)
            for code_of, value in zip(self._binnings, values, strict=True)
        ]
        without_data = (held - fresh_hits).union(blank)
        exposure = self._read_exposure(fields[self._exposure]) if self._exposure else 1.0
        return Record(
            fields, values, codes, answered, no_hits, held, without_data, exposure, self._prices(fields)
        )

    def refusal(self, fields: Fields, others: Collection[str]) -> DataError:
        """Returns the error for a record that cannot be read, in the words of `rejects/`. Conditions read `others`."""
        spec, cells = self._spec, dict[str, pa.Array]()
        for name in (
            *spec.free_columns,
            *spec.optional_columns,
            *(name for _, name, _ in self._dated),
            *others,
        ):
            if name in fields:
                with naming(name):
                    cells[name] = as_column(fields[name])
        batch, errors = self._encoder.encode(cells)
        read_dates(spec, cells, batch.answered, errors)
        column, cause = errors.reasons.get(0, (None, "The record cannot be read"))
        return DataError(f"{column}: {cause}." if column else f"{cause}.")

    def _answers(self, fields: Fields, values: list[float]) -> tuple[Products, Products]:
        """Returns the sources that have answered, and those of them with a no-hit. A status field has the last word."""
        statuses = {
            source: status_of(key_of(fields[name]))
            for source, name in self._encoder.status_columns.items()
            if name in fields
        }
        if BAD_STATUS in statuses.values():
            raise UnreadableRecordError
        answered = [source for source, status in statuses.items() if status in (HIT, NO_HIT)]
        for product in range(len(self._columns_of)):
            if product not in statuses and self._is_filled(product, fields, values):
                from_backup = any(statuses.get(backup) == HIT for backup in self._chains.get(product, ()))
                answered += [] if from_backup else [product]
        return frozenset(answered), frozenset(
            [source for source, status in statuses.items() if status == NO_HIT]
        )

    def _is_filled(self, product: int, fields: Fields, values: list[float]) -> bool:
        for index in self._columns_of[product]:
            if (value := values[index]) == value and value not in self._encoder.columns[index].null_codes:
                return True
        return any(is_given(fields.get(name)) for name in self._unused_of[product])

    def _keep_only(self, values: list[float], products: Collection[int]) -> None:
        for product, columns in enumerate(self._columns_of):
            if product not in products:
                for index in columns:
                    values[index] = math.nan

    def _read_exposure(self, cell: object) -> float:
        exposure = number_of(cell)
        if not 0 <= exposure < UNREADABLE or (self._spec.pricing and exposure > 1):
            raise UnreadableRecordError
        return exposure

    def _prices(self, fields: Fields) -> list[int]:
        prices = list(self._list_prices)
        for source, name, exact, by_level in self._price_lists:
            prices[source] = by_level.get(key_of(fields[name], exact) or "", prices[source])
        return prices


def is_visible(column: Column, shown: Collection[int]) -> bool:
    """Returns whether the column is free, or belongs to one of the `shown` products."""
    return column.product == FREE or column.product in shown


def _is_stale(as_of: object, max_age: int) -> bool:
    if (days := days_of(as_of)) == UNREADABLE:
        raise UnreadableRecordError
    return days_of(date.today()) - days // 1 > max_age


def value_reader(column: Column) -> Callable[[object], float]:
    """Returns the function that gives a cell's value, as `Column.read` does, or UNREADABLE."""

    def of_level(cell: object) -> float:
        key = key_of(cell, column.exact)
        return math.nan if key is None else column.level_code(key)

    def by_column(cell: object) -> float:
        values, unreadable = column.read(as_column(cell))
        return UNREADABLE if unreadable[0] else float(values[0])

    if column.kind != "number":
        return of_level if column.is_category else days_of
    # A special value that float32 cannot hold is also matched in its rounded form.
    return by_column if any(abs(special) > 2**24 or special % 1 for special in column.specials) else number_of


def _binning(column: Column) -> Callable[[float], int]:
    """Returns the function that gives the fine bin of a value that is not NaN, as `Column.fine_codes` does."""
    if column.is_category:
        return int
    edges, first = column.edges.tolist(), EMPTY + 1 + len(column.specials)
    specials = {special: code for code, special in enumerate(column.specials, EMPTY + 1)}
    return lambda value: specials.get(value) or first + bisect_left(edges, value)
