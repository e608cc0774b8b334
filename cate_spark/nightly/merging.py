"""The merging of a record's cells from three sources: an earlier night, tonight's table, and the vendors' files.

Cells are Arrow arrays by column name. Carried cells were kept from an earlier night, incoming cells come from tonight's
table, and supplied cells come from a vendor's file. A product (paid data) has the status hit (the vendor had data) or
no_hit. A backup is a product that provides the same columns as its primary product, and is bought if the primary fails.

A null cell is either empty or unknown. It is unknown if its source came before anything asked for that column.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Flags, Ints
from cate_spark.config.names import name_key
from cate_spark.config.spec import Spec
from cate_spark.data import encoder as statuses
from cate_spark.data.cell_tables import cells_of, has_content, is_not_null, is_true, overlay
from cate_spark.data.cells import has_value, is_filled
from cate_spark.data.column import FREE
from cate_spark.data.encoder import Cells, Encoder, read_status
from cate_spark.ledger.answers import LACKING_FLAGS, Match
from cate_spark.ledger.orders import EVENTS, HIT, NONE, OrderTable
from cate_spark.ledger.products import ProductChanges
from cate_spark.nightly.buckets import Facts

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class MergedCells:
    """A batch's cells from all sources, by column."""

    cells: Cells
    unknown: Mapping[str, Flags]  # by column, for the columns with any unknown cell
    names: Sequence[str] = ()  # the columns that a carried record keeps, whether or not `cells` has them
    is_news: Flags | bool = True  # by [product, record]: whether tonight's table is the source of the data
    without_incoming: Callable[[], MergedCells] | None = (
        None  # gives what a record keeps if its row is rejected
    )
    was_uncorrected: Flags | np.bool_ = np.False_  # whether its row had values that a correction has replaced


@dataclass(frozen=True, eq=False)
class SuppliedCells:
    """The cells that the vendors' files bring to a batch's records, with the status of each such product."""

    cells: Cells
    lacking: Mapping[str, Flags]  # by column: the records whose vendor's file did not have it


@dataclass(frozen=True, eq=False)
class CellMerger:
    """A merger of the three sources' cells, for one model's columns."""

    encoder: Encoder
    names: tuple[str, ...]  # every column that scoring or a rule reads, whether or not tonight's table has it
    changes: ProductChanges
    # A ledger of format 2 does not flag empty cells. These are the columns that its carried records came with.
    unflagged: tuple[str, ...] = ()

    def merge(self, facts: Facts, from_table: MergedCells, supplied: SuppliedCells) -> MergedCells:
        """Returns the merged cells. `from_table` has the incoming ones.

        An incoming row replaces a carried record's own columns, nulls included, but a null never replaces bought data.
        A supplied cell replaces both.
        """
        if not (facts.was_carried.any() or supplied.cells):
            return replace(from_table, names=self.names)
        incoming, carried, size = from_table.cells, self._with_current_names(facts.carried), len(facts)
        answered = np.zeros((len(self.encoder.spec.orderable), size), bool)
        if facts.is_incoming.any():
            answered = self.encoder.encode(incoming)[0].answered
        cells, is_news = dict(incoming), answered.copy()
        for name in carried.keys() - self.encoder.status_columns.values():
            stays = has_content(carried[name]) & ~self._replaces(name, incoming, facts.is_incoming, answered)
            cells[name] = overlay(stays, carried[name], incoming.get(name), name in self._numeric_names)
        for product, name in self.encoder.status_columns.items():
            if name in carried or name in supplied.cells:
                own = incoming[name] if name in incoming else pa.repeat("hit", size)
                cells[name] = overlay(answered[product], own, carried.get(name))
                is_news[product] &= ~is_filled(supplied.cells.get(name, pa.nulls(size)))

        was_known = self._known_when_carried(facts, carried)
        known = {name: was_known.get(name, False) for name in (*self.names, *was_known)}
        has_hit = self._hits_in_table(incoming, answered)
        for name, product in self._owners(known):
            if product != FREE:
                known[name] = known[name] | (has_hit[product] & ~from_table.unknown.get(name, np.False_))
            elif name in self.names:
                known[name] = known[name] | facts.is_incoming
            elif name_key(name) not in self._bought:
                known[name] = known[name] & ~facts.is_incoming

        def without_incoming() -> MergedCells:
            return self._with_supplied(carried, dict.fromkeys(known, False) | was_known, supplied, size)

        merged = self._with_supplied(cells, known, supplied, size)
        return replace(merged, is_news=is_news, without_incoming=without_incoming)

    @cached_property
    def _bought(self) -> frozenset[str]:
        free = map(name_key, self.encoder.spec.free_columns)
        return self.changes.bought_columns().difference(free)

    def _owners(self, names: Iterable[str]) -> list[tuple[str, int]]:
        """Returns each name with the number of the product that has that column, or FREE if none does."""
        products = {name: n for n, each in enumerate(self.encoder.spec.products) for name in each.columns}
        return [(name, products.get(name, FREE)) for name in names]

    def _hits_in_table(self, incoming: Cells, answered: Flags) -> Flags:
        """Returns which products the incoming table has data of, from any source, as [product, record]."""
        spec, is_hit = self.encoder.spec, answered.copy()
        for product, name in self.encoder.status_columns.items():
            if name in incoming and is_hit[product].any():
                is_hit[product] &= read_status(incoming[name]) == statuses.HIT
        for product, chain in spec.backup_chains.items():
            is_hit[product] |= is_hit[list(chain)].any(axis=0)
        return is_hit

    def _known_when_carried(self, facts: Facts, carried: Cells) -> dict[str, Flags]:
        """Returns, by column, which records were carried with a value there or with a cell known to be empty."""
        known = {name: is_not_null(cells) for name, cells in carried.items()}
        flagged = {
            name: is_true(flags) for name, flags in self._with_current_names(facts.carried_empty).items()
        }
        for name, is_empty in (
            flagged | self._with_current_names(dict.fromkeys(self.unflagged, facts.was_carried))
        ).items():
            known[name] = known.get(name, False) | is_empty
        return known

    @cached_property
    def _numeric_names(self) -> set[str]:
        others = {column.name for column in self.encoder.columns if column.kind != "number"}
        return set(self.encoder.spec.priced_columns).union(self.encoder.spec.observed) - others

    def _replaces(self, name: str, incoming: Cells, is_incoming: Flags, answered: Flags) -> Flags:
        """Returns which incoming rows replace the carried cells of this column."""
        if name_key(name) not in self._bought:
            # A column that tonight does not read may have changed too, so its old value must not outlive the row.
            return is_incoming & (name in incoming or name not in self.names)
        if (cells := incoming.get(name)) is None or cells.null_count == len(cells):
            return np.zeros_like(is_incoming)
        column = next((each for each in self.encoder.columns if each.name == name and each.is_category), None)
        if not column:
            return has_content(cells) if pa.types.is_nested(cells.type) else has_value(cells)
        return has_value(cells) | (is_filled(cells) & answered[column.product])  # `None` may be a category

    def _with_current_names(self, by_name: Mapping[str, T]) -> dict[str, T]:
        """Returns the carried columns, renamed to match tonight's spellings and product names."""
        ends = "status", "as_of"
        renamed = {
            f"{old}_{end}": f"{new}_{end}" for old, new in self.changes.renamed.items() for end in ends
        }
        spellings = {name_key(name): name for name in self.names}
        columns = ((renamed.get(name, name), own) for name, own in by_name.items())
        return {spellings.get(name_key(name), name): own for name, own in columns}

    def _with_supplied(
        self, older: Cells, known: Mapping[str, Flags | bool], supplied: SuppliedCells, size: int
    ) -> MergedCells:
        """Returns `older` with the vendors' rows applied. A row replaces all the cells that it has, even with nulls."""
        spec, cells, known, given = self.encoder.spec, dict(older), dict(known), supplied.cells
        status_columns, dates = spec.marker_columns("status"), spec.marker_columns("as_of")

        def put(name: str, where: Flags, values: pa.Array | None) -> None:
            if where.any():
                cells[name] = overlay(where, values, cells.get(name), name in self._numeric_names)

        products = [product for product, name in status_columns.items() if name in given]
        for product in products:
            status = given[status_columns[product]]
            put(status_columns[product], is_filled(status), status)
            if dates.get(product) in cells:
                put(dates[product], is_filled(status), None)  # the ledger has the new date
        for product in {spec.primary_of[each] for each in products}:
            names = [status_columns[each] for each in (product, *spec.backup_chains.get(product, ()))]
            new = np.array([read_status(given[name]) for name in names if name in given])
            standing = np.array([read_status(cells[name]) for name in names if name in cells])
            is_new_hit, has_hit = (new == statuses.HIT).any(axis=0), (standing == statuses.HIT).any(axis=0)
            for name in spec.products[product].columns:
                is_given = is_new_hit & ~supplied.lacking.get(name, np.False_)
                put(name, is_given | (new.any(axis=0) & ~has_hit), given.get(name))
                known[name] = known.get(name, False) | is_given
        unknown = {name: ~np.broadcast_to(flags, size) for name, flags in known.items() if not np.all(flags)}
        return MergedCells(cells, unknown, list(known))


def table_cells(spec: Spec, changes: ProductChanges, facts: Facts) -> MergedCells:
    """Returns the incoming cells. A null is unknown in a column that its product gained after the record's order."""
    unknown, orders, size = {}, facts.orders, len(facts)
    for number, product in enumerate(spec.products):
        for name, last_day_without in changes.added_columns(product.name, product.columns).items():
            if name not in facts.incoming:
                unknown[name] = np.ones(size, bool)
                continue
            is_own = may_have_supplied(spec, number, facts.incoming, orders, size)
            is_older = orders.issued <= last_day_without
            has_only_older = orders.of_records(is_own, size) & ~orders.of_records(is_own & ~is_older, size)
            unknown[name] = has_only_older & ~has_content(facts.incoming[name])
    return MergedCells(facts.incoming, unknown)


def may_have_supplied(spec: Spec, product: int, incoming: Cells, orders: OrderTable, size: int) -> Flags:
    """Returns which orders are of this product or its backups. If the table marks any as hit, only those count."""
    names, nothing = spec.marker_columns("status"), pa.nulls(size, pa.string())
    sources = np.array([product, *spec.backup_chains.get(product, ())])
    is_hit = np.array([read_status(incoming.get(names.get(s, ""), nothing)) == statuses.HIT for s in sources])
    is_possible = is_hit | ~is_hit.any(axis=0)
    return ((orders.product == sources[:, None]) & is_possible[:, orders.record]).any(axis=0)


def supplied_cells(spec: Spec, answers: pa.Table, match: Match, size: int) -> SuppliedCells:
    """Returns each record's cells from the vendors' rows that `match` chose, with each such product's status."""
    if not len(rows := match.supplying_rows):
        return SuppliedCells({}, {})
    products, events = (answers[name].to_numpy()[rows] for name in ("product", "event"))
    given, status_columns, cells = cells_of(answers), spec.marker_columns("status"), {}
    flags, lacking = cells_of(answers, LACKING_FLAGS), dict[str, Flags]()

    def by_record(values: Ints, chosen: Flags) -> pa.Array:
        spread = np.full(size, NONE)
        spread[match.supplied_records[chosen]] = values[chosen]
        return pa.array(spread, mask=spread == NONE)

    for product in np.unique(products).tolist():
        cells[status_columns[product]] = pa.array(EVENTS).take(by_record(events, products == product))
    primaries = np.array(spec.primary_of)[products]
    for primary in np.unique(primaries).tolist():
        hits = by_record(rows, (primaries == primary) & (events == HIT))
        cells |= {name: given[name].take(hits) for name in spec.products[primary].columns}
        lacking |= {
            name: is_true(flags[name].take(hits)) for name in spec.products[primary].columns if name in flags
        }
    return SuppliedCells(cells, lacking)


def status_cells(is_answered: Flags, is_no_hit: Flags) -> pa.Array:
    """Returns one product's status column: `hit` or `no_hit` for each record that has an answer, and else null."""
    return pa.array(["hit", "no_hit"]).take(pa.array(is_no_hit.view(np.int8), mask=~is_answered))
