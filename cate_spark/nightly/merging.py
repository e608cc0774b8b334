"""A record's cells from all that is known of it: what was carried, tonight's table, and the vendors' files."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.arrays import Flags, Ints
from cate_spark.features import encoder as statuses
from cate_spark.features.cell_maps import from_maps
from cate_spark.features.cells import has_value, is_filled, to_text
from cate_spark.features.encoder import Cells, Encoder, read_status
from cate_spark.orders.table import HIT, NO_HIT, NONE, OrderTable
from cate_spark.spec import Spec
from cate_spark.spec.names import name_key


@dataclass(frozen=True, eq=False)
class Merged:
    cells: Cells
    is_news: Flags | bool = True  # [orderable, record]: whether tonight's table is what says that it is held
    without_incoming: Cells | None = None  # what a record keeps if its incoming row is rejected


@dataclass(frozen=True, eq=False)
class Merging:
    encoder: Encoder
    names: tuple[str, ...]  # every column that scoring or a rule reads, whether or not tonight's table has it
    renamed: Mapping[str, str]  # products

    def merge(self, incoming: Cells, carried: pa.MapArray, supplied: pa.MapArray) -> Merged:
        """A column that nothing is added to keeps its type. The others become text."""
        kept, given = self._with_current_names(from_maps(carried)), from_maps(supplied)
        if not (kept or given):
            return Merged(incoming)
        spec, size = self.encoder.spec, len(carried)
        answered = self.encoder.encode(incoming)[0].answered
        cells, is_news = dict(incoming), np.ones_like(answered)
        for name in kept.keys() - self.encoder.status_columns.values():
            own = to_text(incoming.get(name, pa.nulls(size)))
            cells[name] = pc.if_else(self._replaces(name, own, answered), own, pc.coalesce(kept[name], own))
        for product, name in self.encoder.status_columns.items():
            if name in kept or name in given:
                own = to_text(incoming[name]) if name in incoming else pa.repeat("hit", size)
                cells[name] = pc.if_else(answered[product], own, kept.get(name, pa.nulls(size, pa.string())))
                is_news[product] = answered[product] & ~is_filled(given.get(name, pa.nulls(size)))
        return Merged(_with_supplied(spec, cells, given), is_news, _with_supplied(spec, kept, given))

    def _replaces(self, name: str, cells: pa.Array, answered: Flags) -> Flags:
        """A word such as `None` is a level of a category, unless its whole product is empty."""
        column = next((each for each in self.encoder.columns if each.name == name and each.is_category), None)
        if not column:
            return has_value(cells)
        return has_value(cells) | (is_filled(cells) & (column.product < 0 or answered[column.product]))

    def _with_current_names(self, cells: Cells) -> dict[str, pa.Array]:
        ends = "status", "as_of"
        renamed = {f"{old}_{end}": f"{new}_{end}" for old, new in self.renamed.items() for end in ends}
        spellings = {name_key(name): name for name in self.names}
        return {
            spellings.get(name_key(new := renamed.get(name, name)), new): own for name, own in cells.items()
        }


def _with_supplied(spec: Spec, older: Cells, given: Cells) -> Cells:
    """A vendor's row replaces all of its product's cells, even with nulls. The ledger then has their date."""
    cells, status_columns, dates = dict(older), spec.marker_columns("status"), spec.marker_columns("as_of")

    def put(name: str, where: Flags, values: pa.Array | None) -> None:
        if where.any():
            nothing = pa.nulls(len(where), pa.string())
            cells[name] = pc.if_else(
                where, nothing if values is None else values, to_text(cells.get(name, nothing))
            )

    supplied = [product for product, name in status_columns.items() if name in given]
    for product in supplied:
        status = given[status_columns[product]]
        put(status_columns[product], is_filled(status), status)
        if dates.get(product) in cells:
            put(dates[product], is_filled(status), None)
    chains, primary_of = spec.backup_chains, spec.primary_of
    for product in {primary_of[each] for each in supplied}:
        names = [status_columns[each] for each in (product, *chains.get(product, ()))]
        theirs, all_ = (np.array([read_status(own[n]) for n in names if n in own]) for own in (given, cells))
        replaced = (theirs == statuses.HIT).any(axis=0) | (
            theirs.any(axis=0) & ~(all_ == statuses.HIT).any(axis=0)
        )
        for name in spec.products[product].columns:
            put(name, replaced, given.get(name))
    return cells


def credit_backups(spec: Spec, cells: Cells, table: OrderTable, responses: Ints, size: int) -> Cells:
    """Filled cells that no status explains are a backup's, if its order is the one that they would answer."""
    if not (spec.backups and (table.product >= len(spec.products)).any()):
        return cells
    cells, names, nothing = dict(cells), spec.marker_columns("status"), pa.nulls(size, pa.string())
    outcome = np.maximum(table.state, responses)
    # The latest period first, then a hit, then the latest order.
    claims = np.where(
        outcome == NO_HIT, NONE, (2 * table.period + (outcome == HIT)) << 32 | np.arange(len(table))
    )
    claims = np.append(claims, NONE)[table.latest((len(spec.orderable), size))]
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
            cells[names[backup]] = pc.if_else(theirs, "hit", to_text(cells.get(names[backup], nothing)))
    return cells
