"""The guard against a vendor's bad values in the incoming table, after a correction has replaced them.

Users who join bought data into the incoming table may correct a vendor's file and not their table. The ledger keeps a
hash of each corrected answer. Other values for that product are set aside, as if the table did not have the product.
"""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Flags, Ints
from cate_spark.data import encoder as statuses
from cate_spark.data.cell_tables import overlay
from cate_spark.data.cells import has_value, to_days
from cate_spark.data.encoder import Cells, Encoder, read_status
from cate_spark.ledger.answers import typed_cells, values_hashes
from cate_spark.ledger.orders import HIT, NO_HIT, NONE, OrderTable
from cate_spark.nightly.backup_credit import prior_hashes
from cate_spark.nightly.merging import may_have_supplied


def without_uncorrected(
    encoder: Encoder, incoming: Cells, orders: OrderTable, size: int
) -> tuple[Cells, Flags]:
    """Returns the incoming cells without the values that a correction has replaced, and which records had any."""
    spec, cells, had_any = encoder.spec, dict(incoming), np.zeros(size, bool)
    if not orders.corrected.any():
        return incoming, had_any
    # The table's data may answer a later order than the corrected one. But a corrected hit comes first in its review
    # period, and values that were there before a backup's order are not its answer.
    is_corrected_hit = (orders.corrected > 0) & (orders.state == HIT)
    predates_order = (orders.prior_hash != 0) & (orders.prior_hash == prior_hashes(spec, incoming, orders))
    predates_order &= orders.state != HIT
    corrected_sources = set(orders.product[orders.corrected > 0].tolist())
    for number, product in enumerate(spec.products):
        if corrected_sources.isdisjoint(sources := [number, *spec.backup_chains.get(number, ())]):
            continue
        is_possible = may_have_supplied(spec, number, incoming, orders, size) & ~predates_order
        candidates = orders.latest((len(spec.orderable), size), is_possible)[sources]
        last = candidates[orders.foremost(candidates, is_corrected_hit), np.arange(size)]
        records = np.flatnonzero(
            (last != NONE) & (orders.corrected[last] > 0) & (orders.values_hash[last] > 0)
        )
        if not len(records):
            continue
        own = {name: column.take(records) for name, column in incoming.items()}
        is_replaced = np.zeros(size, bool)
        is_replaced[records] = _differ(encoder, own, number, orders.take(last[records]))
        for name in cells.keys() & product.columns:
            cells[name] = overlay(is_replaced, None, cells[name])
        for source in sources:
            if (name := encoder.status_columns.get(source, "")) in cells:
                # Another source's hit goes too, since without the values it would pass for an empty answer.
                is_void = (orders.product[last] == source) | (read_status(cells[name]) == statuses.HIT)
                cells[name] = overlay(is_replaced & is_void, None, cells[name])
        had_any |= is_replaced
    return cells, had_any


def _differ(encoder: Encoder, cells: Cells, product: int, corrected: OrderTable) -> Flags:
    """Returns which records' cells have an answer for this product that is neither the corrected one nor newer."""
    batch, nothing = encoder.encode(cells)[0], pa.nulls(len(corrected), pa.string())
    event: Ints = np.where(batch.without_data[product], NO_HIT, HIT)
    given = {name: cells.get(name, nothing) for name in encoder.spec.products[product].columns}
    values = typed_cells(encoder, given, event == HIT)
    differs = batch.answered[corrected.product, np.arange(len(batch))]
    # A table cannot show whether a cell is empty or was never in the vendor's file, so either reading may match.
    for lacking in ({}, {name: ~has_value(column) for name, column in values.items()}):
        differs &= values_hashes(values, lacking, event) != corrected.values_hash
    differs &= (event == HIT) | (corrected.state == HIT)
    for source, name in encoder.spec.marker_columns("as_of").items():
        if name in cells:
            differs &= ~(
                (corrected.product == source) & (to_days(cells[name])[0] >= corrected.corrected_on + 1)
            )
    return differs
