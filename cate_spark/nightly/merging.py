"""A record's cells from all that is known of it: what was carried, tonight's table, and the vendors' files."""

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
    cells: Cells
    is_news: Flags | bool = True  # [orderable, record]: whether tonight's table is what says that it is held
    without_incoming: Cells | None = None  # what a record keeps if its incoming row is rejected


@dataclass(frozen=True, eq=False)
class CellMerger:
    encoder: Encoder
    names: tuple[str, ...]  # every column that scoring or a rule reads, whether or not tonight's table has it
    renamed: Mapping[str, str]  # products

    def merge(self, incoming: Cells, carried: Cells, supplied: Cells) -> MergedCells:
        """An incoming value replaces a carried one, though a null never does, and a vendor's row replaces both."""
        if not (carried or supplied):
            return MergedCells(incoming)
        carried, answered = self._with_current_names(carried), self.encoder.encode(incoming)[0].answered
        cells, is_news, size = dict(incoming), np.ones_like(answered), answered.shape[1]
        for name in carried.keys() - self.encoder.status_columns.values():
            stays = has_content(carried[name])
            if name in incoming and incoming[name].null_count < size:
                stays = stays & ~self._replaces(name, incoming[name], answered)
            cells[name] = overlay(stays, carried[name], incoming.get(name), name in self._quantities)
        for product, name in self.encoder.status_columns.items():
            if name in carried or name in supplied:
                own = incoming[name] if name in incoming else pa.repeat("hit", size)
                cells[name] = overlay(answered[product], own, carried.get(name))
                is_news[product] = answered[product] & ~is_filled(supplied.get(name, pa.nulls(size)))
        return MergedCells(
            self._with_supplied(cells, supplied), is_news, self._with_supplied(carried, supplied)
        )

    @cached_property
    def _quantities(self) -> set[str]:
        others = {column.name for column in self.encoder.columns if column.kind != "number"}
        return set(self.encoder.spec.priced_columns).union(self.encoder.spec.observed) - others

    def _replaces(self, name: str, cells: pa.Array, answered: Flags) -> Flags:
        """A word such as `None` is a level of a category, unless its whole product is empty."""
        column = next((each for each in self.encoder.columns if each.name == name and each.is_category), None)
        if not column:
            return has_content(cells) if pa.types.is_nested(cells.type) else has_value(cells)
        return has_value(cells) | (is_filled(cells) & (column.product < 0 or answered[column.product]))

    def _with_current_names(self, cells: Cells) -> dict[str, pa.Array]:
        ends = "status", "as_of"
        renamed = {f"{old}_{end}": f"{new}_{end}" for old, new in self.renamed.items() for end in ends}
        spellings = {name_key(name): name for name in self.names}
        return {
            spellings.get(name_key(new := renamed.get(name, name)), new): own for name, own in cells.items()
        }

    def _with_supplied(self, older: Cells, supplied: Cells) -> Cells:
        """A vendor's row replaces all of its product's cells, even with nulls. The ledger then has their date."""
        spec, cells = self.encoder.spec, dict(older)
        status_columns, dates = spec.marker_columns("status"), spec.marker_columns("as_of")

        def put(name: str, where: Flags, values: pa.Array | None) -> None:
            if where.any():
                cells[name] = overlay(where, values, cells.get(name), name in self._quantities)

        products = [product for product, name in status_columns.items() if name in supplied]
        for product in products:
            status = supplied[status_columns[product]]
            put(status_columns[product], is_filled(status), status)
            if dates.get(product) in cells:
                put(dates[product], is_filled(status), None)
        for product in {spec.primary_of[each] for each in products}:
            names = [status_columns[each] for each in (product, *spec.backup_chains.get(product, ()))]
            theirs, all_ = (
                np.array([read_status(own[n]) for n in names if n in own]) for own in (supplied, cells)
            )
            replaced = (theirs == statuses.HIT).any(axis=0) | (
                theirs.any(axis=0) & ~(all_ == statuses.HIT).any(axis=0)
            )
            for name in spec.products[product].columns:
                put(name, replaced, supplied.get(name))
        return cells


def supplied_cells(spec: Spec, answers: pa.Table, match: Match, size: int) -> Cells:
    """Returns each record's cells from the vendors' rows that stand, with the status of each product that has one."""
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
    """Filled cells that no status explains are a backup's, if its order is the one that they would answer."""
    if not (spec.backups and (table.product >= len(spec.products)).any()):
        return cells
    cells, names, nothing = dict(cells), spec.marker_columns("status"), pa.nulls(size, pa.string())
    outcome = np.maximum(table.state, answers.event_by_order(len(table)))
    # The latest period first, then a hit, then the latest order.
    precedence = (2 * table.period.astype(np.int64) + (outcome == HIT)) << 32 | np.arange(len(table))
    claims = np.append(np.where(outcome == NO_HIT, NONE, precedence), NONE)
    claims = claims[table.latest((len(spec.orderable), size))]
    for product, chain in spec.backup_chains.items():
        members = [product, *chain]
        stated = np.array([read_status(cells.get(names[each], nothing)) for each in members])
        unexplained = np.any(
            [has_value(cells.get(name, nothing)) for name in spec.products[product].columns], axis=0
        )
        unexplained &= ~(stated == statuses.HIT).any(axis=0)
        for place, backup in enumerate(chain, 1):
            theirs = (
                unexplained
                & (claims[members].argmax(axis=0) == place)
                & (stated[place] == statuses.UNANSWERED)
            )
            cells[names[backup]] = overlay(theirs, pa.repeat("hit", size), cells.get(names[backup]))
    return cells
