"""The merging of a record's cells from three sources: an earlier night, tonight's table, and the vendors' files.

Cells are Arrow arrays by column name. Carried cells were kept from an earlier night, incoming cells come from tonight's
table, and supplied cells come from a vendor's file. A product (paid data) has the status hit (the vendor had data) or
no_hit. A backup is a product that provides the same columns as its primary product, and is bought if the primary fails.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Flags, Ints
from cate_spark.config.names import name_key
from cate_spark.config.spec import Spec
from cate_spark.data import encoder as statuses
from cate_spark.data.cell_tables import cells_of, has_content, overlay
from cate_spark.data.cells import has_value, is_filled
from cate_spark.data.encoder import Cells, Encoder, read_status
from cate_spark.ledger.answers import Match
from cate_spark.ledger.orders import EVENTS, HIT, NO_HIT, NONE, Answers, OrderTable


@dataclass(frozen=True, eq=False)
class MergedCells:
    """A batch's cells from all sources, by column."""

    cells: Cells
    is_news: Flags | bool = True  # by [product, record]: whether tonight's table is the source of the data
    without_incoming: Cells | None = None  # what a record keeps if its incoming row is rejected


@dataclass(frozen=True, eq=False)
class CellMerger:
    """A merger of the three sources' cells, for one model's columns."""

    encoder: Encoder
    names: tuple[str, ...]  # every column that scoring or a rule reads, whether or not tonight's table has it
    renamed: Mapping[str, str]  # each renamed product's new name, by its old one

    def merge(self, incoming: Cells, carried: Cells, supplied: Cells) -> MergedCells:
        """Returns the merged cells. An incoming non-null replaces a carried cell, and a supplied cell replaces both."""
        if not (carried or supplied):
            return MergedCells(incoming)
        carried, answered = self._with_current_names(carried), self.encoder.encode(incoming)[0].answered
        cells, is_news, size = dict(incoming), np.ones_like(answered), answered.shape[1]
        for name in carried.keys() - self.encoder.status_columns.values():
            stays = has_content(carried[name])
            if name in incoming and incoming[name].null_count < size:
                stays = stays & ~self._replaces(name, incoming[name], answered)
            cells[name] = overlay(stays, carried[name], incoming.get(name), name in self._numeric_names)
        for product, name in self.encoder.status_columns.items():
            if name in carried or name in supplied:
                own = incoming[name] if name in incoming else pa.repeat("hit", size)
                cells[name] = overlay(answered[product], own, carried.get(name))
                is_news[product] = answered[product] & ~is_filled(supplied.get(name, pa.nulls(size)))
        without_incoming = self._with_supplied(carried, supplied)
        return MergedCells(self._with_supplied(cells, supplied), is_news, without_incoming)

    @cached_property
    def _numeric_names(self) -> set[str]:
        others = {column.name for column in self.encoder.columns if column.kind != "number"}
        return set(self.encoder.spec.priced_columns).union(self.encoder.spec.observed) - others

    def _replaces(self, name: str, cells: pa.Array, answered: Flags) -> Flags:
        """Returns which incoming cells replace carried ones. The category `None` does if its product has an answer."""
        column = next((each for each in self.encoder.columns if each.name == name and each.is_category), None)
        if not column:
            return has_content(cells) if pa.types.is_nested(cells.type) else has_value(cells)
        return has_value(cells) | (is_filled(cells) & (column.product < 0 or answered[column.product]))

    def _with_current_names(self, cells: Cells) -> dict[str, pa.Array]:
        """Returns the carried cells, with their columns renamed to match tonight's spellings and product names."""
        ends = "status", "as_of"
        renamed = {f"{old}_{end}": f"{new}_{end}" for old, new in self.renamed.items() for end in ends}
        spellings = {name_key(name): name for name in self.names}
        columns = ((renamed.get(name, name), own) for name, own in cells.items())
        return {spellings.get(name_key(name), name): own for name, own in columns}

    def _with_supplied(self, older: Cells, supplied: Cells) -> Cells:
        """Returns `older` with the vendors' rows applied. A row replaces all its product's cells, even with nulls."""
        spec, cells = self.encoder.spec, dict(older)
        status_columns, dates = spec.marker_columns("status"), spec.marker_columns("as_of")

        def put(name: str, where: Flags, values: pa.Array | None) -> None:
            if where.any():
                cells[name] = overlay(where, values, cells.get(name), name in self._numeric_names)

        products = [product for product, name in status_columns.items() if name in supplied]
        for product in products:
            status = supplied[status_columns[product]]
            put(status_columns[product], is_filled(status), status)
            if dates.get(product) in cells:
                put(dates[product], is_filled(status), None)  # the ledger has the new date
        for product in {spec.primary_of[each] for each in products}:
            names = [status_columns[each] for each in (product, *spec.backup_chains.get(product, ()))]
            new = np.array([read_status(supplied[name]) for name in names if name in supplied])
            known = np.array([read_status(cells[name]) for name in names if name in cells])
            is_new_hit, has_hit = (new == statuses.HIT).any(axis=0), (known == statuses.HIT).any(axis=0)
            replaced = is_new_hit | (new.any(axis=0) & ~has_hit)
            for name in spec.products[product].columns:
                put(name, replaced, supplied.get(name))
        return cells


def supplied_cells(spec: Spec, answers: pa.Table, match: Match, size: int) -> Cells:
    """Returns each record's cells from the vendors' rows that `match` chose, with each such product's status."""
    if not len(rows := match.supplying_rows):
        return {}
    products, events = (answers[name].to_numpy()[rows] for name in ("product", "event"))
    given, status_columns, cells = cells_of(answers), spec.marker_columns("status"), {}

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
    return cells


def credit_backups(spec: Spec, cells: Cells, table: OrderTable, answers: Answers, size: int) -> Cells:
    """Returns the cells, marking an ordered backup as hit where its columns have data but no source is marked hit."""
    if not (spec.backups and (table.product >= len(spec.products)).any()):
        return cells
    cells, names, nothing = dict(cells), spec.marker_columns("status"), pa.nulls(size, pa.string())
    outcome = np.maximum(table.state, answers.event_by_order(len(table)))
    # If several sources were ordered, credit the one in the latest review period, then a hit, then the latest order.
    precedence = (2 * table.period.astype(np.int64) + (outcome == HIT)) << 32 | np.arange(len(table))
    claims = np.append(np.where(outcome == NO_HIT, NONE, precedence), NONE)
    claims = claims[table.latest((len(spec.orderable), size))]
    for product, chain in spec.backup_chains.items():
        members = [product, *chain]
        stated = np.array([read_status(cells.get(names[each], nothing)) for each in members])
        values = (cells.get(name, nothing) for name in spec.products[product].columns)
        unexplained = np.any(list(map(has_value, values)), axis=0) & ~(stated == statuses.HIT).any(axis=0)
        claimant = claims[members].argmax(axis=0)
        for place, backup in enumerate(chain, 1):
            theirs = unexplained & (claimant == place) & (stated[place] == statuses.UNANSWERED)
            cells[names[backup]] = overlay(theirs, pa.repeat("hit", size), cells.get(names[backup]))
    return cells


def status_cells(is_answered: Flags, is_no_hit: Flags) -> pa.Array:
    """Returns one product's status column: `hit` or `no_hit` for each record that has an answer, and else null."""
    return pa.array(["hit", "no_hit"]).take(pa.array(is_no_hit.view(np.int8), mask=~is_answered))
