"""Replaying published runs on a state (the table of all orders for data), to rebuild a lost ledger.

A run's folder has the ledger's rows of the records that it changed, which replace the earlier ones. Runs of formats 1
and 2 have none, so their `plans/` and `ledger/` tables are played through the orders' state machine instead.

The rows are spread over local files in buckets, which are ranges of the hash of a record's key (its id as text), and
each bucket's runs are applied in turn.
"""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.arrays import Flags, Ints
from cate_spark.config.money import UNIT, from_money_array, to_micros
from cate_spark.data.cell_tables import flat, stack
from cate_spark.data.ids import hash_buckets, id_keys, key_hashes
from cate_spark.data.prices import NO_FEE
from cate_spark.ledger.commits import FilesRead, digest_of
from cate_spark.ledger.order_ids import find_ids, from_hex, ids_to_arrow, ids_to_numpy
from cate_spark.ledger.orders import (
    COMPARED,
    EVENTS,
    NONE,
    Answers,
    OrderRequests,
    apply_answers,
    book,
    day_number,
    issue,
    take_or_zero,
)
from cate_spark.ledger.products import ProductChanges
from cate_spark.ledger.runs import CARRIED_FOLDER, STATE_FOLDER, STATE_INDEX, PublishedRun, read_batches
from cate_spark.ledger.state import (
    CLOSED,
    CLOSED_SCHEMA,
    DEFERRED,
    REMOVED,
    STATE,
    STATE_SCHEMA,
    OrderNames,
    in_order_of_issue,
    numbered,
    read_orders,
    state_rows,
)
from cate_spark.ledger.stored_state import StoredState, bucket_file_name
from cate_spark.storage.blobs import Blob, from_stream, scatter, to_stream, unpack
from cate_spark.storage.folder import Folder
from cate_spark.storage.writers import ParquetEncoder

_ROWS_PER_BUCKET = 500_000

Events = Mapping[int, pa.Table]  # rows of `ledger/`, by the index of their run


@dataclass(frozen=True)
class RunChanges:
    """What a run's folder keeps for `rebuild`."""

    rows: (
        StoredState  # of the records that it changed or removed, and of all that wait under the cap on spend
    )
    carried: StoredState  # the undecided records, which are gone once a later run has committed
    vendor_files: FilesRead

    @classmethod
    def read(cls, run: PublishedRun) -> RunChanges | None:
        """Returns the run's changes, or None if it has none or they are damaged."""
        with suppress(OSError, ValueError, KeyError, AttributeError):
            index = (run.folder / STATE_FOLDER).read_json(STATE_INDEX)

            def files_in(folder: str) -> StoredState:
                paths = ((*path.split("/"), digest) for path, digest in index["files"].items())
                return StoredState(
                    run.folder / folder, {name: digest for own, name, digest in paths if own == folder}
                )

            rows = files_in(STATE_FOLDER)
            if index.pop("sha256") == digest_of(index) and not rows.folder.changed(rows.files):
                return cls(rows, files_in(CARRIED_FOLDER), index["vendor_files"])
        return None


@dataclass(frozen=True)
class ReplayedRun:
    """A published run, with the config that it ran under and the changes of products that it brought."""

    run: PublishedRun
    config: Mapping[str, Any]
    changes: ProductChanges
    stored: RunChanges | None

    @property
    def day(self) -> int:  # the run's date, in days since 1970
        return day_number(date.fromisoformat(self.run.run_date))


def replay(state: StoredState | None, runs: Sequence[ReplayedRun], target: Folder) -> tuple[StoredState, int]:
    """Writes the state after these runs to `target`. Returns it, and the number of events that match no order."""
    rows = sum(map(len, state.tables())) if state else 0
    rows += sum(len(batch) for each in runs for batch in read_batches(each.run.folder / "ledger"))
    with TemporaryDirectory() as scratch:
        buckets = [Path(scratch, str(number)) for number in range(rows // _ROWS_PER_BUCKET + 1)]
        for bucket in buckets:
            bucket.mkdir()
        for number, blob in enumerate(_blobs(state, runs, len(buckets))):
            (buckets[blob.bucket] / f"{number:09d}-{blob.label}").write_bytes(to_stream(unpack([blob])[0]))
        stored, unmatched = _write_state(buckets, runs, {}, target)
        if unmatched and len(buckets) > 1:
            # An event can be in the wrong bucket: if its record was not in that night's input, its id may not have
            # fitted the type of that night's id column.
            stored, unmatched = _write_state(buckets, runs, unmatched, target)
    # An event with no key may be of a record that was erased, whose orders are no longer in `plans/`.
    return stored, sum(len(events) - events["key"].null_count for events in unmatched.values())


def _blobs(state: StoredState | None, runs: Sequence[ReplayedRun], buckets: int) -> Iterator[Blob]:
    """Yields the rows of the state, and each run's events and orders, cut up by bucket and labelled."""

    def spread(label: str, tables: Iterator[pa.Table]) -> Iterator[Blob]:
        keyed = ((table, key_hashes(flat(table["key"]).fill_null(""))) for table in tables)
        return scatter(label, ((table, hash_buckets(hashes, buckets)) for table, hashes in keyed))

    def published(table: Folder, wanted: pc.Expression, columns: list[str]) -> Iterator[pa.Table]:
        for batch in read_batches(table):
            rows = pa.Table.from_batches([batch]).filter(wanted)
            ids = {"key": id_keys(flat(rows[0])), "order_id": from_hex(flat(rows["order_id"]))}
            yield pa.table(ids | {name: rows[name] for name in columns})

    for table in (STATE, CLOSED):
        yield from spread(table, state.tables(table)) if state else ()
    if latest := (runs[-1].stored and runs[-1].stored.rows) if runs else state:
        yield from spread(DEFERRED, latest.tables(DEFERRED))
    for number, each in enumerate(runs):
        if each.stored:
            for table in (STATE, CLOSED, REMOVED):
                yield from spread(f"{table}{number}", each.stored.rows.tables(table))
            continue
        events = published(each.run.folder / "ledger", pc.field("event").isin(EVENTS[1:]), ["event"])
        yield from spread(f"events{number}", events)
        is_order = (pc.field("action") == "order") & pc.field(0).is_valid()
        orders = published(each.run.folder / "plans", is_order, ["product", "cost", "basis", "attempt"])
        yield from spread(f"orders{number}", orders)


def _write_state(
    buckets: Sequence[Path], runs: Sequence[ReplayedRun], extra: Events, target: Folder
) -> tuple[StoredState, Events]:
    """Replays every bucket, trying the `extra` events in each. Returns the state, and the events with no order."""
    files, unmatched, matched = {}, defaultdict(list), defaultdict[int, list[bytes]](list)
    for number, bucket in enumerate(buckets):
        tables = _read_tables_by_label(bucket)
        orders = _BucketOrders(tables)
        for index, run in enumerate(runs):
            orders.rename(run.changes)
            orders.replace_records(*(tables.get(f"{table}{index}") for table in (STATE, CLOSED, REMOVED)))
            # As in the original run, events are applied before new orders are issued.
            if events := tables.get(f"events{index}"):
                unmatched[index].append(events.filter(~orders.settle(events, run.day)))
            if events := extra.get(index):
                matched[index] += flat(events["order_id"]).filter(orders.settle(events, run.day)).to_pylist()
            if plans := tables.get(f"orders{index}"):
                orders.issue(plans, run)
        for table, rows in (orders.tables() | {DEFERRED: tables.get(DEFERRED)}).items():
            if rows is not None and (len(rows) or table == STATE):
                name, content = bucket_file_name(table, number, len(buckets)), _parquet_bytes(rows)
                target.write(name, content)
                files[name] = hashlib.sha256(content).hexdigest()
    left = {}
    for index, tables_of_run in unmatched.items():
        rows = pa.concat_tables(tables_of_run)
        left[index] = rows.filter(~pc.field("order_id").isin(pa.array(matched[index], rows["order_id"].type)))
    return StoredState(target, files), {index: rows for index, rows in left.items() if rows}


def _read_tables_by_label(folder: Path) -> dict[str, pa.Table]:
    tables = defaultdict(list)
    for file in sorted(folder.iterdir()):
        tables[file.name.partition("-")[2]].append(from_stream(file.read_bytes()))
    return {label: stack(own) for label, own in tables.items()}


def _parquet_bytes(rows: pa.Table) -> bytes:
    encoder = ParquetEncoder(rows.schema, is_published=False)
    encoder.add(rows)
    return encoder.finish().to_pybytes()


class _BucketOrders:
    """The orders and the final results of one bucket's records, as the runs are replayed one after another."""

    def __init__(self, tables: Mapping[str, pa.Table]) -> None:
        state = tables.get(STATE, STATE_SCHEMA.empty_table())
        keys = [flat(table["key"]) for table in (state, *tables.values())]
        self._keys = pa.concat_arrays(keys).drop_null().unique()
        orders, self._names = read_orders(state, self._record_indices(state), OrderNames(), {}, {})
        self._orders = orders.take(in_order_of_issue(orders)).without_retried_attempts()
        self._closed = tables.get(CLOSED, CLOSED_SCHEMA.empty_table())

    def replace_records(
        self, state: pa.Table | None, closed: pa.Table | None, removed: pa.Table | None
    ) -> None:
        """Replaces all that is known of the records in `state` with these rows, and forgets the `removed` records."""
        is_kept = np.ones(len(self._keys), bool)
        for rows in filter(None, (state, removed)):
            is_kept[self._record_indices(rows)] = False
        if is_kept.all():
            return
        self._orders = self._orders.take(is_kept[self._orders.record])
        self._closed = stack(
            [self._closed.filter(is_kept[self._record_indices(self._closed)]), *filter(None, [closed])]
        )
        if state:
            orders, self._names = read_orders(state, self._record_indices(state), self._names, {}, {})
            self._orders += orders.take(in_order_of_issue(orders)).without_retried_attempts()

    def rename(self, changes: ProductChanges) -> None:
        products, fees = changes.renamed, changes.renamed_fees
        if products or fees:
            rows = state_rows(self._orders, self._names, self._keys)
            self._orders, self._names = read_orders(rows, self._orders.record, OrderNames(), products, fees)

    def settle(self, events: pa.Table, today: int) -> Flags:
        """Applies a run's events, and returns which of them are of a known order."""
        orders = find_ids(flat(events["order_id"]), ids_to_arrow(self._orders.order_id))
        codes, is_known = pc.index_in(events["event"], pa.array(EVENTS)).to_numpy(), orders != NONE
        answered = apply_answers(self._orders, Answers.undated(orders[is_known], codes[is_known]), today)
        self._orders, _ = book(self._orders, answered)
        return is_known

    def issue(self, plans: pa.Table, run: ReplayedRun) -> None:
        """Adds a run's orders, with the ids and attempts that it published."""
        plans = plans.take(np.argsort(self._record_indices(plans), kind="stable"))
        record, table, config = self._record_indices(plans), self._orders, run.config
        product, products = numbered(plans["product"], self._names.products, {})
        listings = [config["products"].get(name, {}) for name in products]
        fee_names = pa.chunked_array([[each.get("fee") for each in listings]], pa.string())
        fee_of, fees = numbered(fee_names, self._names.fees, {})
        self._names = OrderNames(products, fees)

        latest = table.latest((len(products), len(self._keys)))[product, record]
        ids = ids_to_numpy(flat(plans["order_id"]))
        is_new = (latest == NONE) | (take_or_zero(table.order_id, latest) != ids)
        in_period = table.in_review_period(run.day, config["orders"]["review_days"])
        cost, fee = from_money_array(flat(plans["cost"])), fee_of[product]
        fee_prices = np.array([*(to_micros(config.get("fees", {}).get(name, 0)) for name in fees), 0])
        price = np.maximum(cost - fee_prices[fee] * self._brings_fee_due(record, fee, in_period), 0)
        no_hit_prices = np.array([to_micros(each.get("no_hit_price", -1)) for each in listings])[product]
        basis = flat(plans["basis"]).to_numpy(zero_copy_only=False)
        explored, share = self._exploration(record, basis == "explore", in_period, config)
        wanted = OrderRequests(
            record,
            product,
            is_order=np.ones(len(record), bool),
            is_new=is_new,
            uses_round=(basis == "policy") & (is_new | ~take_or_zero(in_period, latest)),
            price=price,
            cost=cost,
            fee=fee,
            no_hit_discount=np.where(no_hit_prices < 0, 0, np.maximum(price - no_hit_prices, 0)),
            explored=explored,
            explore_share=share,
        )
        issued = issue(table, wanted, latest, ids[is_new], run.day, config["orders"]["review_days"])
        issued = replace(issued, attempt=plans["attempt"].to_numpy())
        self._orders = (table + issued).without_retried_attempts()

    def tables(self) -> dict[str, pa.Table]:
        return {STATE: state_rows(self._orders, self._names, self._keys), CLOSED: self._closed}

    def _record_indices(self, rows: pa.Table) -> Ints:
        return pc.index_in(flat(rows["key"]), self._keys).to_numpy().astype(np.intp)

    def _brings_fee_due(self, record: Ints, fee: Ints, in_period: Flags) -> Flags:
        """Returns whether each new order is its record's first to incur a shared fee that is not yet paid."""
        live = self._orders.take(in_period & self._orders.is_live)
        cases = record << 20 | (fee + 1)
        is_first = np.zeros(len(record), bool)
        is_first[np.unique(cases, return_index=True)[1]] = True
        return is_first & (fee != NO_FEE) & ~np.isin(cases, live.record << 20 | (live.fee + 1))

    def _exploration(
        self, record: Ints, explores: Flags, in_period: Flags, config: Mapping[str, Any]
    ) -> tuple[Ints, Ints]:
        """Returns each order's flag for a record drawn at random to buy everything, and that chance in millionths."""
        current = self._orders.take(in_period)
        explored = np.zeros(len(self._keys), bool)
        explored[record[explores]] = explored[current.record[current.explored > 0]] = True
        tonights_share = config["explore"]["share"] if config.get("explore") else 0
        share = np.full(len(self._keys), round(UNIT * tonights_share))
        share[current.record] = current.explore_share  # a record's draw lasts for its review period
        # With the user's own scorecard (`incumbent`), these records test the model's bound on disagreeing with it, and
        # each may count only once. Published runs do not say which have counted, so all are marked as used (COMPARED).
        return explored[record] * (COMPARED if config.get("incumbent") else 1), share[record]
