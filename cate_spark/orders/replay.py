"""Makes a state from an earlier one and the `plans/` and `ledger/` of the runs after it.

It is for repairs, and needs no Spark: the records are spread over local files, and replayed a file at a time.
"""

from __future__ import annotations

import pickle
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from zlib import crc32

import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.features.ids import id_keys
from cate_spark.io.files import Folder
from cate_spark.io.parquet_writer import ParquetPartWriter
from cate_spark.orders.commits import Digests
from cate_spark.orders.products import ProductChanges
from cate_spark.orders.runs import PublishedRun, read_batches
from cate_spark.orders.state import ORDERS, STATE, all_order_ids, with_fields
from cate_spark.orders.stored_state import StoredState
from cate_spark.orders.table import COMPARED, ERROR, EVENTS, EXPIRED, ISSUED, NO_HIT
from cate_spark.spec.money import UNIT, to_micros

_ROWS_PER_BUCKET = 500_000
_STORED = -1  # the step of the earlier state's rows

Row = dict[str, Any]  # an order is one too, with the fields of ORDER and always its `fixed_id`


@dataclass(frozen=True)
class Step:
    run: PublishedRun
    config: Mapping[str, Any]
    changes: ProductChanges


def with_current_keys(state: StoredState, scratch: Folder) -> StoredState:
    """Format 1 kept 7.0 in text apart from 7. A state with such keys is rewritten, its orders keeping their ids."""
    if state.format > 1 or all(id_keys(batch["key"]).equals(batch["key"]) for batch in state.batches()):
        return state
    return replay(state, [], scratch)[0]


def replay(state: StoredState | None, steps: Sequence[Step], target: Folder) -> tuple[StoredState, int]:
    """Also counts the events of orders that neither the state nor the runs have issued."""
    rows = sum(map(len, state.batches())) if state else 0
    rows += sum(len(batch) for step in steps for batch in read_batches(step.run.folder / "ledger"))
    with TemporaryDirectory() as scratch:
        buckets = [Path(scratch, str(number)) for number in range(rows // _ROWS_PER_BUCKET + 1)]
        _spread(_rows(state, steps), buckets)
        files, strays = _write(buckets, steps, {}, target)
        if strays and len(buckets) > 1:
            # An absent record's id is published in that night's type, which may not hold it.
            files, strays = _write(buckets, steps, strays, target)
    return StoredState(target, files), sum(map(len, strays.values()))


def _rows(state: StoredState | None, steps: Sequence[Step]) -> Iterator[tuple[int, pa.Table]]:
    """Each with its step, and a `key`. As on the night, a run's events come before its orders."""
    for batch in state.batches() if state else ():
        orders = with_fields(batch[ORDERS], fixed_id=all_order_ids(batch["key"], batch[ORDERS]))
        yield _STORED, pa.table({"key": id_keys(batch["key"]), ORDERS: orders})
    for number, step in enumerate(steps):
        for table, wanted, columns in (
            ("ledger", pc.field("event") != "issued", ["order_id", "event", "amount"]),
            ("plans", pc.field("action") == "order", ["order_id", "product", "cost", "basis", "attempt"]),
        ):
            for batch in read_batches(step.run.folder / table):
                rows = pa.Table.from_batches([batch]).filter(wanted)
                yield number, rows.select(columns).append_column("key", id_keys(rows[0].combine_chunks()))


def _spread(tables: Iterator[tuple[int, pa.Table]], buckets: Sequence[Path]) -> None:
    for bucket in buckets:
        bucket.touch()
    for step, table in tables:
        rows = defaultdict(list)
        for row in table.to_pylist():
            rows[crc32((row["key"] or "").encode()) % len(buckets)].append(row)
        for number, own in rows.items():
            with buckets[number].open("ab") as stream:
                pickle.dump((step, own), stream)


def _write(
    buckets: Sequence[Path], steps: Sequence[Step], offered: Mapping[int, list[Row]], target: Folder
) -> tuple[Digests, dict[int, list[Row]]]:
    """`offered` has, by step, events to try in every bucket. Returns those that no bucket had an order for."""
    files: Digests = {}
    strays: dict[tuple[int, str], Row] = {}
    matched = set()
    for number, bucket in enumerate(buckets):
        by_step: dict[int, list[Row]] = defaultdict(list)
        records = _Records()
        with bucket.open("rb") as stream:
            while stream.peek(1):
                step, rows = pickle.load(stream)
                by_step[step] += rows
        for row in by_step[_STORED]:
            records.add_stored(row["key"], row[ORDERS])
        for index, step in enumerate(steps):
            records.rename(step.changes)
            matched |= {
                (index, row["order_id"]) for row in offered.get(index, ()) if records.settle(row, step)
            }
            for row in by_step[index]:
                if "event" not in row:
                    records.issue(row, step)
                elif not records.settle(row, step):
                    strays[index, row["order_id"]] = row
        part = ParquetPartWriter(target)
        part.add(records.to_arrow())
        files |= part.publish(target, number)
    unmatched = defaultdict(list)
    for place in strays.keys() - matched:
        unmatched[place[0]].append(strays[place])
    return files, unmatched


class _Records:
    def __init__(self) -> None:
        self._by_key: dict[str, dict[str, Row]] = defaultdict(dict)  # each record's orders by id, as issued
        self._key_of: dict[str, str] = {}  # by order id

    def add_stored(self, key: str, orders: list[Row]) -> None:
        merged = sorted([*self._by_key[key].values(), *orders], key=lambda order: order["issued"])
        self._by_key[key] = {}
        for order in merged:
            self._append(key, order)

    def rename(self, changes: ProductChanges) -> None:
        for orders in self._by_key.values() if changes.renamed or changes.renamed_fees else ():
            for order in orders.values():
                order["product"] = changes.renamed.get(order["product"], order["product"])
                order["fee"] = changes.renamed_fees.get(order["fee"], order["fee"])

    def issue(self, plan: Row, step: Step) -> None:
        today, orders = date.fromisoformat(step.run.run_date), self._by_key[plan["key"]]
        latest = next(reversed(orders.values()), None)
        if latest and (today - latest["period"]).days >= step.config["orders"]["review_days"]:
            latest = None
        period = latest["period"] if latest else today
        before = orders.get(plan["order_id"])
        is_retry = before is not None and before["period"] == period
        rounds, round_of = (latest["round"], latest.get("round_of")) if latest else (0, None)
        # All of a night's new orders share one round.
        if plan["basis"] == "policy" and not is_retry and round_of is not step:
            rounds, round_of = rounds + 1, step

        cost, product = to_micros(plan["cost"]), step.config["products"].get(plan["product"], {})
        fee = product.get("fee")
        is_fee_paid = any(_is_live(o) and (o["period"], o["fee"]) == (period, fee) for o in orders.values())
        price = cost if is_fee_paid or not fee else max(cost - to_micros(step.config["fees"][fee]), 0)
        serials = [order["serial"] for order in orders.values() if order["product"] == plan["product"]]
        # No run says which records have tested a certificate, and none may do so twice.
        is_explored = plan["basis"] == "explore" or bool(latest and latest["explored"])
        order = {
            "product": plan["product"],
            "serial": before["serial"] if before else max(serials, default=0) + 1,
            "opened": before["opened"] if before else today,
            "fixed_id": plan["order_id"],
            "attempt": plan["attempt"],
            "issued": today,
            "state": ISSUED,
            "as_of": today,
            "period": period,
            "round": rounds,
            "round_of": round_of,
            "price": price,
            "fee": fee,
            "fee_booked": 0,
            "no_hit_discount": max(price - to_micros(product.get("no_hit_price", price / UNIT)), 0),
            "explored": is_explored * (COMPARED if step.config.get("incumbent") else 1),
            "explore_share": latest["explore_share"] if latest else _explore_share(step.config),
        }
        self._append(plan["key"], order)
        order["fee_price"] = self._book_fee(order, cost - price)

    def settle(self, event: Row, step: Step) -> bool:
        """False if the order is unknown."""
        if event["order_id"] not in self._key_of:
            return False
        order = self._by_key[self._key_of[event["order_id"]]][event["order_id"]]
        before = _charge(order)
        if order["state"] < NO_HIT:
            order["state"] = EVENTS.index(event["event"])
            if order["state"] != EXPIRED:
                order["as_of"] = date.fromisoformat(step.run.run_date)
        self._book_fee(order, to_micros(event["amount"]) - (_charge(order) - before))
        return True

    def to_arrow(self) -> pa.Table:
        keys = pa.array(list(self._by_key), pa.string())
        lists = pa.array(
            [list(orders.values()) for orders in self._by_key.values()], STATE.field(ORDERS).type
        )
        ids = lists.flatten().field("fixed_id")
        derived = all_order_ids(keys, with_fields(lists, fixed_id=pa.nulls(len(ids), pa.string())))
        lists = with_fields(lists, fixed_id=pc.if_else(pc.equal(ids, derived), None, ids))
        return pa.Table.from_arrays([keys, lists], schema=STATE)

    def _append(self, key: str, order: Row) -> None:
        """It replaces an earlier attempt."""
        self._by_key[key].pop(order["fixed_id"], None)
        self._by_key[key][order["fixed_id"]], self._key_of[order["fixed_id"]] = order, key

    def _book_fee(self, order: Row, change: int) -> int:
        """One live order carries the fee for all that share it. Returns the amount."""
        if not order["fee"]:
            return 0
        orders = self._by_key[self._key_of[order["fixed_id"]]].values()
        sharing = [o for o in orders if (o["period"], o["fee"]) == (order["period"], order["fee"])]
        total = change + sum(other["fee_booked"] for other in sharing)
        carrier = next(filter(_is_live, sharing), order)
        for other in sharing:
            other["fee_booked"] = total if other is carrier else 0
        return total


def _explore_share(config: Mapping[str, Any]) -> int:
    return round(UNIT * config["explore"]["share"]) if config.get("explore") else 0


def _charge(order: Row) -> int:
    return _is_live(order) * order["price"] - (order["state"] == NO_HIT) * (order["no_hit_discount"] or 0)


def _is_live(order: Row) -> bool:
    return order["state"] not in (EXPIRED, ERROR)
