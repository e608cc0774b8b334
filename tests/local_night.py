"""A night through the real ledger and the real workers' code. Python stands in only for Spark's joins."""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import date, timedelta
from functools import cache
from pathlib import Path
from zlib import crc32

import pyarrow as pa

from cate_spark.features.encoder import RowErrors
from cate_spark.features.ids import id_keys
from cate_spark.io.files import to_json
from cate_spark.io.formats import FORMAT
from cate_spark.nightly import gates
from cate_spark.nightly.carrying import CARRIED
from cate_spark.nightly.layout import RESPONSE, SUPPLIED, VENDOR_ANSWERS
from cate_spark.nightly.manifest import results
from cate_spark.nightly.merging import Merging
from cate_spark.nightly.outputs import Outputs
from cate_spark.nightly.scoring import Scoring
from cate_spark.nightly.stats import RunStats
from cate_spark.nightly.writing import Destination, Writing
from cate_spark.orders.cap import Limits, fill
from cate_spark.orders.ledger import Ledger, folder_name
from cate_spark.orders.packing import pack_orders, unpack_orders
from cate_spark.orders.replay import with_current_keys
from cate_spark.orders.runs import MANIFEST, REPORT, TABLES
from cate_spark.orders.similar_ids import SimilarIds
from cate_spark.orders.state import ORDERS, STATE, all_order_ids, order_places, parents, places, read_orders
from cate_spark.orders.table import EVENTS
from cate_spark.orders.vendor_answers import VendorAnswers
from cate_spark.orders.vendor_rows import ROW, TONIGHT, VendorRows
from cate_spark.policy.rules import max_ages
from cate_spark.spec.mapping import to_mapping
from cate_spark.spec.money import to_micros
from cate_spark.spec.operations import Operations
from tests.simulation import FIRST_DAY, TERMS, Offer, model_with, rows_of
from tests.support import bundle_of, planted, spec_of, state_of


def local_night(
    output, model, run_id, run_date, incoming, responses=(), operations=None, tasks=1, vendor_rows=()
):
    """Returns the manifest. `responses` and `vendor_rows` are tuples of order id, status and attempt."""
    operations, ledger = operations or Operations(), Ledger(str(output))
    ledger.finish_interrupted(run_id)
    if earlier := ledger.manifest(run_id):
        return earlier
    ledger.require_date(run_date, allow_future=False)
    try:
        state, config = ledger.verify(), to_mapping(model.spec, operations)
        changes = ledger.product_changes(config)
        state = state and with_current_keys(state, ledger.work / "state")
        records, merging = _joined(incoming, state, responses, ledger.open_records), None
        today, stats = (run_date - date(1970, 1, 1)).days, RunStats()
        if carries := operations.orders.carry_open:
            records = _with_vendor_rows(records, vendor_rows, model, changes, today)
            merging = Merging(
                model.encoder, (*model.spec.free_columns, *model.spec.optional_columns), changes.renamed
            )
        scoring = Scoring(
            model, tuple(incoming.column_names[1:]), today, operations, {}, changes, merging, carries, True
        )
        [staged] = scoring.stage(iter([records]), stats)

        earlier = ledger.spent_on(run_date.isoformat())
        cap = operations.nightly_cap
        destination = Destination(
            ledger.work / "staged",
            {name: ledger.work / "run" / name for name in (*TABLES, *["records"] * operations.keep_records)}
            | {"state": ledger.next_state}
            | ({"open": ledger.next_open} if carries else {}),
        )
        writing = Writing(
            Outputs("id", run_id, run_date, "local"),
            Limits({}) if cap is None else _limits(staged, stats, max(0, cap - earlier)),
            SimilarIds(list(stats.new_keys)),
            staged.schema,
            tuple(destination.folders),
        )
        size = -(-len(staged) // tasks)
        shares = [writing.tables([staged.slice(task * size, size)], stats) for task in range(tasks)]
        files = destination.complete(map(destination.write, range(tasks), shares), writing.empty_tables())
        manifest = {
            "format": FORMAT,
            "run_id": run_id,
            "run_date": run_date.isoformat(),
            "run_number": ledger.run_number,
            "dry_run": False,
            "warnings": [
                *ledger.warnings(run_id),
                *changes.warnings(),
                *gates.check_respelled_ids(stats, False),
            ],
            **results(stats, model, operations, earlier),
            "inputs": {},
            "config": config,
        }
        (ledger.work / "run").write(REPORT, "")
        (ledger.work / "run").write(MANIFEST, to_json(manifest))
        ledger.commit(manifest, files, changes.catalog)
    except BaseException:
        ledger.abandon()
        raise
    return manifest


@dataclass
class Run:
    manifest: dict
    plans: list

    @property
    def actions(self):
        return Counter(row["action"] for row in self.plans)

    @property
    def orders(self):
        return [row for row in self.plans if row["action"] == "order"]

    @property
    def warnings(self):
        return " ".join(self.manifest["warnings"])


@dataclass
class Output:
    """An output folder whose records hold nothing, and all want one basket."""

    folder: Path

    @property
    def ledger(self):
        return self.folder / "_ledger"

    def night(self, run_id, ids, on=0, cap=None, config=None, basket=(0, 1, 2), responses=(), tasks=1):
        config = Offer().config | (config or {})
        columns = tuple(product.columns for product in spec_of(config).products)
        model = model_with(_trained(columns), config, [basket])
        ids = pa.array(ids, None if ids else pa.int64())
        incoming = pa.table({"id": ids, "income": pa.repeat(3e4, len(ids)), "age": pa.repeat(40, len(ids))})
        operations = Operations(nightly_cap=cap and to_micros(cap), orders=TERMS)
        local_night(
            self.folder, model, run_id, FIRST_DAY + timedelta(on), incoming, responses, operations, tasks
        )
        return self.run(run_id)

    def run(self, run_id):
        folder = self.folder / folder_name(run_id)
        return Run(json.loads((folder / MANIFEST).read_text()), rows_of(folder / "plans"))

    def keys(self):
        return {row["key"] for row in rows_of(max(self.ledger.glob("*.state")))}


@cache
def _trained(columns):
    products = {f"p{number}": {"price": 1, "columns": list(own)} for number, own in enumerate(columns)}
    return bundle_of(state_of(planted(300), Offer().config | {"products": products, "fees": {}})).model


def _joined(incoming, state, responses, carried):
    stored = pa.Table.from_batches(state.batches() if state else [], STATE)
    stored_keys, orders = (column.combine_chunks() for column in stored.columns)
    record, answers, heard = parents(orders), defaultdict(list), defaultdict(list)
    for order_id, status, attempt in responses:
        answers[order_id].append((EVENTS.index(status), attempt, TONIGHT))
    for row, place, order_id in zip(
        record, places(record), all_order_ids(stored_keys, orders).to_pylist(), strict=True
    ):
        heard[row] += [(int(place), *answer) for answer in answers[order_id]]

    ids = incoming["id"].combine_chunks()
    row_of = {key: row for row, key in enumerate(id_keys(ids).to_pylist())}
    stored_row_of = {key: row for row, key in enumerate(stored_keys.to_pylist())}
    assert len(stored_row_of) == len(stored), "the state has a record twice"
    open_records = {
        row["key"]: row for batch in (carried.batches() if carried else ()) for row in batch.to_pylist()
    }
    keys = list(row_of | stored_row_of | open_records)
    rows, stored_rows = (
        pa.array([of.get(key) for key in keys], pa.int64()) for of in (row_of, stored_row_of)
    )
    absent = pa.array(keys[len(ids) :], pa.string()).cast(ids.type)
    return pa.RecordBatch.from_pydict(
        {
            **{f"c{n}": column.combine_chunks().take(rows) for n, column in enumerate(incoming.columns[1:])},
            "source": pa.repeat("tonight", len(ids)).take(rows),
            "problem": pa.nulls(len(keys), pa.string()),
            "id": pa.concat_arrays([ids, absent]),
            "key": pa.array(keys),
            ORDERS: pack_orders(orders).take(stored_rows),
            "responses": pa.array([heard[row] for row in stored_rows.to_pylist()], pa.list_(RESPONSE)),
            **{
                f.name: pa.array([open_records.get(key, {}).get(f.name) for key in keys], f.type)
                for f in CARRIED
            },
            "tie_break_hash": pa.array([crc32(key.encode()) for key in keys], pa.int64()),
        }
    )


def _with_vendor_rows(records, answers, model, changes, today):
    """Each row is in a file of its order's product, and every value of a hit is 0.5."""
    keys, spec = records["key"], model.spec
    order_lists = changes.renaming(keys, unpack_orders(records))
    table, _ = read_orders(spec, order_lists)
    place_of = {row["order_id"]: row for row in order_places(keys, order_lists).to_pylist()}
    rows = defaultdict(list)
    for number, (order_id, status, attempt) in enumerate(answers):
        if found := place_of.get(order_id):
            product = table.product[table.record == keys.index(found["key"]).as_py()][found["place"]]
            reader = VendorRows(model.encoder, int(product), {"file": (TONIGHT, TONIGHT)})
            values, markers = (
                dict.fromkeys(reader.columns, pa.array([0.5])),
                {"status": [status], "attempt": [attempt]},
            )
            read = reader.read(
                values, {n: pa.array(v) for n, v in markers.items()}, pa.array(["file"]), RowErrors(1)
            )
            rows[found["key"]].append(
                pa.table(read).to_pylist()[0] | {"number": number, "place": found["place"]}
            )
    kind = pa.list_(pa.struct([*ROW, ("number", pa.int64()), ("place", pa.int32())]))
    lists = pa.array([rows[key] for key in keys.to_pylist()], kind)
    matched = VendorAnswers(spec, today, max_ages(spec, {})).match(table, lists)
    return pa.record_batch([*records.columns, *matched], [*records.schema.names, VENDOR_ANSWERS, SUPPLIED])


def _limits(staged, stats, money):
    queues = defaultdict(list)
    for row in staged.select(["priority", "bill", "tie_break_hash"]).to_pylist():
        queues[row["priority"], row["bill"]].append(row["tie_break_hash"])
    funded = fill(stats.baskets, money)
    return Limits({cell: sorted(queues[cell])[n] for cell, n in funded.items() if n < len(queues[cell])})
