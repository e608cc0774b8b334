"""The history of past records as training sees it: a sample in memory, and an engine that reaches every row.

A row's draw is a hash that stands in for a random number, and does not depend on how the table is partitioned. It
decides whether the row is sampled, and its side of a train/test split. A product is a set of columns that are bought
together. The config's `rules` are SQL conditions on who may or must buy a product. Cells are raw values.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints, scramble
from cate_spark.config.operations import Override, Rule
from cate_spark.config.spec import KEPT_COLUMNS, Spec
from cate_spark.data.claims import ClaimCells, Claims, ClaimTotals, read_claims
from cate_spark.data.counts import Counts
from cate_spark.data.encoder import Cells, EncodedBatch, Encoder, RowErrors, read_amounts
from cate_spark.data.label import Classes
from cate_spark.data.sample import Sample, find_purchases, read_flags
from cate_spark.errors import DataError

RowFilter = Callable[[Cells, Ints], Flags]  # says which rows to keep, given their cells and draws
Rows = Iterator[tuple[Cells, Ints]]  # batches of cells, with their draws, which are zero unless asked for
CountRows = Callable[[Rows], Iterator[tuple[int, Counts]]]  # yields (cluster, partial contingency tables)
Item = TypeVar("Item")
Result = TypeVar("Result")

_PART_ROWS = 100_000


@dataclass(frozen=True, eq=False)
class History:
    """A history table: its classes, what was left out of it, and the raw cells of a sample of its rows."""

    spec: Spec  # the config, with any "*" expanded to column names
    location: str
    engine: Engine
    classes: Classes
    unlabelled: int
    unreadable: dict[str, int]  # rows left out, by cause

    cells: Cells  # of the sample
    labels: Ints
    draws: Ints
    class_weights: Floats  # the rows of the table that one sampled row of each class stands for
    row_filter: RowFilter | None = None
    has_ids: bool = False  # if so, `draws` hash the id, so the rows of one id have the same draw
    copies: int = 0  # rows left out as exact copies of another with the same id
    answers: dict[str, Flags] = field(default_factory=dict)  # which sampled rows meet each SQL rule
    rules: Mapping[int, Rule] = field(default_factory=dict)  # by product; those the table has columns for
    unlabelled_cells: Cells = field(default_factory=dict)  # of a sample of the rows that have no label
    unlabelled_answers: dict[str, Flags] = field(default_factory=dict)  # `answers` for those rows
    overrides: tuple[Override, ...] = ()  # those of the config's whose columns are among `cells`

    @property
    def notes(self) -> tuple[str, ...]:
        """Sentences for the user on how repeated ids were handled. There are none if no id repeats."""
        notes = []
        if self.copies:
            what = "row was an exact copy" if self.copies == 1 else "rows were exact copies"
            notes.append(f"{self.copies:,} {what} of another row with the same id, and so left out.")
        if self.has_ids and (ids := len(np.unique(self.draws))) < len(self.draws):
            notes.append(
                f"The {len(self.draws):,} sampled rows belong to {ids:,} ids. "
                "Rows of one id share a fold and a split."
            )
        return tuple(notes)

    def where(self, row_filter: RowFilter) -> History:
        """Returns a part of this history, such as the training side of a split. Workers apply the same filter."""
        kept = np.flatnonzero(row_filter(self.cells, self.draws))
        cells = {name: column.take(kept) for name, column in self.cells.items()}
        answers = {alias: answer[kept] for alias, answer in self.answers.items()}
        labels, draws = self.labels[kept], self.draws[kept]
        return replace(self, cells=cells, labels=labels, draws=draws, row_filter=row_filter, answers=answers)

    def audited(self, rows: Ints) -> Cells:
        """Returns the history's `audit_only` columns, which serve only fairness reports, for these sampled rows."""
        return {name: self.cells[name].take(rows) for name in self.spec.audit_only if name in self.cells}

    @property
    def ineligible(self) -> Flags:
        """Whether a product's `eligible` rule forbids buying it for a row, as [product, sampled row]."""
        return self._ineligible_by_product(self.answers, len(self.labels))

    def encode(self, encoder: Encoder) -> EncodedRows:
        """Returns all the sampled rows as numbers, with their errors and weights."""
        batch, row_errors = self._encode(encoder, self.cells, self.answers)
        weights = read_amounts("weight", self.spec.weight, self.cells, row_errors)
        flag = self.spec.random_sample
        explored = read_flags(flag, self.cells[flag], row_errors) if flag else None
        claims = read_claims(self.spec, self.cells, row_errors) if self.spec.has_counts else None
        return EncodedRows(batch, row_errors, weights, explored, claims)

    def encode_in_parts(self, encoder: Encoder) -> Iterator[EncodedBatch]:
        """Yields the sampled rows as numbers, in order, and so few at a time that they take little memory."""
        for start in range(0, len(self.labels), _PART_ROWS):
            part = slice(start, start + _PART_ROWS)
            cells = {name: column[part] for name, column in self.cells.items()}
            yield self._encode(encoder, cells, {alias: own[part] for alias, own in self.answers.items()})[0]

    def encode_unlabelled(self, encoder: Encoder) -> tuple[EncodedBatch, RowErrors]:
        """Returns the sample of the rows that have no label as numbers, and their errors."""
        return self._encode(encoder, self.unlabelled_cells, self.unlabelled_answers)

    def sample(self, encoder: Encoder) -> tuple[Sample, Ints]:
        """Returns the usable rows, shuffled regardless of their order in the table, and their positions in `cells`."""
        batch, row_errors, weights, explored, claims = self.encode(encoder)
        hashes = scramble(self.labels, 0)
        for values in (*batch.values, *batch.held, batch.exposure, *(claims[:2] if claims else ())):
            bits = np.nan_to_num(values + 0.0, nan=np.pi).view(np.int64)
            hashes = scramble(hashes.view(np.int64) ^ bits, 0)
        rows = np.flatnonzero(~row_errors.refused & (weights > 0))
        if weightless := set(self.labels[~row_errors.refused]) - set(self.labels[rows]):
            raise DataError(
                f"The weight {self.spec.weight!r} is zero for every row of the class "
                f"{self.classes.names[min(weightless)]!r}. Give those rows a weight above zero."
            )
        rows = rows[np.lexsort((weights[rows], hashes[rows]))]
        rows = np.random.default_rng(self.spec.seed).permutation(rows)

        sample = Sample.of(batch.take(rows), self.labels[rows], self.class_weights)
        ids = self.draws[rows] if self.has_ids else sample.ids
        sample = replace(sample, ids=ids, row_weights=_relative(weights[rows]))
        if claims:
            own = ClaimCells(*(each[rows] for each in claims))
            totals = ClaimTotals.of(own, sample.weights, self.spec.amount_cap)
            sample = replace(sample, claims=Claims(own.counts, own.time, totals))
        if not self.spec.learnt_label:  # who bought what can bias only a model that learns from outcomes
            return sample, rows
        logged = {name: self.cells[name].take(rows) for name in KEPT_COLUMNS if name in self.cells}
        explored = None if explored is None else explored[rows]
        purchases = find_purchases(self.spec, logged, sample.batch, sample.labels, sample.weights, explored)
        return replace(sample, purchases=purchases), rows

    def _encode(
        self, encoder: Encoder, cells: Cells, answers: Mapping[str, Flags]
    ) -> tuple[EncodedBatch, RowErrors]:
        batch, row_errors = encoder.encode(cells, history=True)
        # An empty product that the row was ineligible for was never bought, rather than bought with no data.
        if (ineligible := self._ineligible_by_product(answers, len(batch))).any():
            batch = batch.holding(~(ineligible & batch.without_data))
        return batch, row_errors

    def _ineligible_by_product(self, answers: Mapping[str, Flags], rows: int) -> Flags:
        everyone = np.ones(rows, bool)
        return ~np.array([answers.get(f"eligible{p}", everyone) for p in range(len(self.spec.products))])


class EncodedRows(NamedTuple):
    """The sampled rows as numbers, including the rows that `row_errors` marks as unreadable."""

    batch: EncodedBatch
    row_errors: RowErrors
    weights: Floats
    explored: Flags | None  # which rows were chosen at random to buy everything, if the config says
    claims: ClaimCells | None  # if the label is a count


class Engine(Protocol):
    """The steps of training that run on Spark. A group is a cluster of similar records, or all records pooled."""

    @property
    def has_executors(self) -> bool:
        """Whether `map` uses a cluster, and not this machine's cores."""

    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Returns the results of `work` on the items, which may be computed side by side and on other machines."""

    def fit_centres(self, points: Floats, count: int, seed: int) -> Floats:
        """Returns the centres that KMeans finds. There may be fewer than were asked for."""

    def count_by_group(
        self, count: CountRows, columns: Collection[str], draws: bool, work: Callable[[int, Counts], Result]
    ) -> dict[int, tuple[Counts, Result]]:
        """Returns each group's total counts over every readable row, with the result of `work` on them."""

    def run_by_group(
        self, counts: Iterable[tuple[int, Counts]], work: Callable[[int, Counts], Result]
    ) -> dict[int, tuple[Counts, Result]]:
        """Returns each group's counts with the result of `work` on them, from counts already made on the driver."""


def _relative(weights: Floats) -> Floats:
    """Returns the weights over their mean. They are rounded, so that their unit cannot change any result."""
    if not len(weights) or not np.ptp(weights):
        return np.ones(len(weights))
    return (weights / weights.mean()).astype(np.float32).astype(float)
