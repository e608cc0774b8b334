"""Telling a backup's answer from other values in the incoming table, where no status column says which it is.

A backup is a second vendor that fills a product's columns after that product's no-hit or failure. Values in those
columns are the backup's if it was ordered, no source is marked as hit, and they were not there before its order. They
may have been, since vendors send codes such as 9003 with a no-hit, and tables keep the data of earlier years.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Ints
from cate_spark.config.spec import Spec
from cate_spark.data import encoder as statuses
from cate_spark.data.cell_tables import overlay, row_hashes
from cate_spark.data.cells import has_value
from cate_spark.data.encoder import Cells, read_status
from cate_spark.ledger.orders import HIT, NO_HIT, NONE, Answers, OrderTable


def credit_backups(
    spec: Spec, cells: Cells, table_columns: Collection[str], table: OrderTable, answers: Answers, size: int
) -> Cells:
    """Returns the cells, with a status of `hit` for each ordered backup whose answer they hold.

    A backup whose status column is among the incoming table's `table_columns` is held only where that column says so.
    """
    if not (spec.backups and (table.product >= len(spec.products)).any()):
        return cells
    cells, names, nothing = dict(cells), spec.marker_columns("status"), pa.nulls(size, pa.string())
    outcome = np.maximum(table.state, answers.event_by_order(len(table)))
    latest, found = table.latest((len(spec.orderable), size)), prior_hashes(spec, cells, table)
    claims = np.where(np.append(outcome, NO_HIT)[latest] == NO_HIT, NONE, latest)
    has_had_hit = table.latest_of_product(outcome == HIT) != NONE  # then unchanged values may be its own
    may_be_answer = np.append((found != 0) & ((found != table.prior_hash) | has_had_hit), False)
    for product, chain in spec.backup_chains.items():
        members = [product, *chain]
        stated = np.array([read_status(cells.get(names[each], nothing)) for each in members])
        unexplained = ~(stated == statuses.HIT).any(axis=0)
        claimant = table.foremost(claims[members], outcome == HIT)
        for place, backup in enumerate(chain, 1):
            if names[backup] not in table_columns:
                theirs = unexplained & (claimant == place) & (stated[place] == statuses.UNANSWERED)
                theirs &= may_be_answer[latest[backup]]
                cells[names[backup]] = overlay(theirs, pa.repeat("hit", size), cells.get(names[backup]))
    return cells


def prior_hashes(spec: Spec, cells: Cells, orders: OrderTable) -> Ints:
    """Returns, for each backup's order, a hash of its record's values in that backup's columns, and otherwise 0."""
    hashes = np.zeros(len(orders), np.int64)
    for product, chain in spec.backup_chains.items():
        if len(own := np.flatnonzero(np.isin(orders.product, chain))):
            records, nothing = orders.record[own], pa.nulls(len(own), pa.string())
            names = spec.products[product].columns
            values = {name: cells[name].take(records) if name in cells else nothing for name in names}
            has_any = np.any(list(map(has_value, values.values())), axis=0)
            hashes[own] = row_hashes(values, np.ones(len(own), np.int64)) * has_any
    return hashes
