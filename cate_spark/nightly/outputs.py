"""The published tables and the ledger's next state, each a projection of a staged batch. It has no Spark."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.arrays import Flags
from cate_spark.model.results import nest
from cate_spark.nightly.layout import RECORD, prediction_names
from cate_spark.nightly.stats import RunStats
from cate_spark.orders.runs import OPEN, RECORDS, TABLES
from cate_spark.orders.state import ORDERS, order_ids, parents, places
from cate_spark.spec import RUN_COLUMNS
from cate_spark.spec.money import to_money_array


@dataclass(frozen=True)
class Outputs:
    id_column: str
    run_id: str
    run_date: date
    model_version: str

    def tables(self, staged: pa.RecordBatch, deferred: Flags, stats: RunStats) -> dict[str, pa.Table]:
        """The run's tables, and those that the ledger keeps. `stats` gets the correction for deferred baskets."""
        plans = _plans(staged, deferred, stats)
        tables = plans, _predictions(staged), _flattened(staged, "reject"), _ledger(staged, plans)
        published = dict(zip(TABLES, tables, strict=True))
        if RECORD in staged.schema.names:
            published[RECORDS] = _flattened(staged, RECORD)
            stats.rows[RECORDS] += len(published[RECORDS])
        kept = {"state": _state(staged, deferred)}
        if OPEN in staged.schema.names:
            kept[OPEN] = _flattened(staged, OPEN, "key")
        return {name: self._stamped(table) for name, table in published.items()} | kept

    def _stamped(self, table: pa.Table) -> pa.Table:
        table = table.rename_columns([self.id_column, *table.column_names[1:]])
        for name in RUN_COLUMNS:
            table = table.append_column(name, _constant(getattr(self, name), len(table)))
        return table


def _plans(staged: pa.RecordBatch, deferred: Flags, stats: RunStats) -> pa.Table:
    lines, record = staged["lines"].flatten(), parents(staged["lines"])
    product, cost, action = lines.field("product"), lines.field("cost").to_numpy(), lines.field("action")
    waits = deferred[record] & pc.equal(action, "order").to_numpy(zero_copy_only=False)
    if waits.any():
        action = pc.if_else(waits, "deferred", action)
        stats.defer(pa.table({"product": product, "cost": cost}).filter(waits))
    explores = pc.and_(pc.equal(lines.field("basis"), "explore"), pc.equal(action, "order"))
    if explores.true_count:
        stats.explore.update(
            orders=explores.true_count, spend=sum(cost[explores.to_numpy(zero_copy_only=False)].tolist())
        )
    attempt = lines.field("attempt").to_numpy() - waits
    return pa.table(
        {
            "id": staged["id"].take(record),
            "cluster": staged["cluster"].take(record),
            "product": product,
            "rank": pa.array(places(record) + 1, pa.int32()),
            "cost": to_money_array(cost),
            "action": action,
            "basis": lines.field("basis"),
            "order_id": order_ids(staged["key"].take(pa.array(record, mask=attempt <= 0)), lines),
            "attempt": attempt,
        }
    )


def _predictions(staged: pa.RecordBatch) -> pa.Table:
    names = ["id", *prediction_names(staged.schema)]
    return pa.Table.from_batches([staged]).select(names).filter(staged["cluster"].is_valid())


def _flattened(staged: pa.RecordBatch, name: str, first: str = "id") -> pa.Table:
    """The id and the fields of a struct column, where that is not null."""
    structs = staged[name]
    columns = {field.name: structs.field(field.name) for field in structs.type}
    return pa.Table.from_arrays([staged[first], *columns.values()], [first, *columns]).filter(
        structs.is_valid()
    )


def _ledger(staged: pa.RecordBatch, plans: pa.Table) -> pa.Table:
    events, record = staged["events"].flatten(), parents(staged["events"])
    settled = pa.table(
        {
            "id": staged["id"].take(record),
            "product": events.field("product"),
            "order_id": order_ids(staged["key"].take(record), events),
            "event": events.field("event"),
            "amount": to_money_array(events.field("amount").to_numpy()),
        }
    )
    orders = plans.select(["id", "product", "order_id", "cost"]).filter(pc.equal(plans["action"], "order"))
    issued = orders.add_column(3, "event", pa.repeat("issued", len(orders)))
    return pa.concat_tables([settled, issued.rename_columns(settled.column_names)])


def _state(staged: pa.RecordBatch, deferred: Flags) -> pa.Table:
    order_lists = staged[ORDERS]
    if deferred.any():
        record = parents(order_lists)
        stands = ~deferred[record] | (places(record) < staged["settled"].to_numpy()[record])
        standing = order_lists.flatten().filter(pa.array(stands))
        order_lists = nest(standing, np.bincount(record[stands], minlength=len(staged)))
    return pa.table({"key": staged["key"], ORDERS: order_lists}).filter(
        pc.greater(order_lists.value_lengths(), 0)
    )


def _constant(value: object, rows: int) -> pa.Array:
    """As a dictionary, so that the Parquet writer need not look each row up in its own."""
    return pa.DictionaryArray.from_arrays(np.zeros(rows, np.int8), pa.array([value]))
