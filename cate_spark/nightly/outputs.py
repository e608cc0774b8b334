"""The rows of a nightly run's tables and of the next state (the table of all orders), made from one scored batch.

An order asks a vendor for one product (paid data) for one record. The nightly cap on spend can be applied only once
every record is scored, so `draft_tables` first makes draft rows that ignore it. `RunTables` then defers the orders that
exceed it. `plans` has a row per product that a record wants, and `ledger` a row per order event, such as "issued".
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.arrays import Flags, Ints
from cate_spark.config.money import to_money_array
from cate_spark.config.spec import EXPLORED, RUN_COLUMNS
from cate_spark.data.cell_tables import flat, is_not_null, stack
from cate_spark.data.cells import to_text
from cate_spark.ledger.cap import Limits, bills_and_priorities
from cate_spark.ledger.order_ids import ids_to_arrow, ids_to_numpy, to_hex
from cate_spark.ledger.orders import CORRECTED, EVENTS, ISSUED, NONE, OrderTable
from cate_spark.ledger.runs import PUBLISHED, RECORDS, RULES
from cate_spark.ledger.state import (
    CHANGED,
    CLOSED,
    DEFERRED,
    DEFERRED_SCHEMA,
    OPEN,
    REMOVED,
    STATE,
    as_dates,
    state_rows,
)
from cate_spark.model.columns import coded, coded_prediction_columns
from cate_spark.model.model import FINAL
from cate_spark.nightly.final_results import MODEL_VERSION, as_predictions, closed_rows
from cate_spark.nightly.kept_records import Columns, kept_records
from cate_spark.nightly.stats import RunStats
from cate_spark.nightly.step import RecordStep, StepResult
from cate_spark.policy.overrides import BY_OVERRIDE, NO_OVERRIDE
from cate_spark.policy.record_state import ACTIONS, RETRY
from cate_spark.policy.record_state import OPEN as ORDER
from cate_spark.policy.routing import BASES, EXPLORE

Tables = dict[str, pa.Table]  # by name

QUEUE = "queue"  # the draft table of each record's bill, and its priority under the cap
CHANGED_STATE, CHANGED_CLOSED = CHANGED + STATE, CHANGED + CLOSED
LEDGER_TABLES = (STATE, CHANGED_STATE, CLOSED, CHANGED_CLOSED, DEFERRED)  # those of the ledger's state folder
# Unpublished tables of keys, in which ids that have been respelled are sought.
ABSENT = "absent"  # the records that have orders, and are not in the incoming table
AWAITED = "awaited"  # the records with an order that is not answered
CAPPED_TABLES = (
    QUEUE,
    "plans",
    "ledger",
    CHANGED_STATE,
    DEFERRED,
)  # the draft tables that the cap reads or changes
_LEDGER_EVENTS = (*EVENTS, CORRECTED)
_DEFERRED_ACTION = RETRY  # a free action code, since `plans` lists a retry as an ordinary order
_PLAN_ACTIONS = (*ACTIONS[:_DEFERRED_ACTION], "deferred")
_BUYER = "buyer"  # a draft column: the index of the record that places this order tonight, or NONE


def draft_tables(step: RecordStep, result: StepResult, run: RunTables) -> Tables:
    """Returns a batch's tables as if there were no cap."""
    facts, decisions, scored, orders = (
        result.facts,
        result.decisions,
        result.scored,
        result.settlement.order_table,
    )
    since = facts.deferred_since.view(pa.int32()).fill_null(step.today).to_numpy()
    bill, priority = bills_and_priorities(decisions, len(facts), scored, step.today - since)
    predictions = coded_prediction_columns(step.model, decisions)
    if step.operations.explore:
        predictions[EXPLORED] = pa.array(result.state.explored)
    predictions[MODEL_VERSION] = coded(np.zeros(len(scored), np.int8), [run.model_version])

    def keys_with(chosen: Flags, among: Flags | bool = True) -> pa.Table:
        return pa.table({"key": facts.keys.filter(orders.of_records(chosen, len(facts)) & among)})

    tables = {
        QUEUE: pa.table({"priority": priority, "bill": bill, "tie_break_hash": facts.hashes}),
        "plans": _draft_plans_table(result),
        "predictions": _predictions_table(result, predictions),
        "rejects": _rejects_table(result),
        "ledger": _earlier_orders_events(result),
        **_ledger_tables(step, result, predictions),
        DEFERRED: _deferred_table(step, result, bill > 0, since),
    }
    others = {
        ABSENT: lambda: keys_with(np.ones(len(orders), bool), ~facts.is_incoming),
        AWAITED: lambda: keys_with(~orders.is_answered),
        RULES: lambda: _rules_table(step, result),
        RECORDS: lambda: kept_records(step, result, predictions),
        OPEN: lambda: _open_table(step, result),
    }
    return tables | {name: make() for name, make in others.items() if name in run.names}


@dataclass(frozen=True)
class RunTables:
    """The step that turns draft tables into the final tables that a run writes. Only those in `names` are kept."""

    names: tuple[str, ...]
    id_column: str
    run_id: str
    run_date: date
    model_version: str

    def finish_uncapped(self, draft: Tables, stats: RunStats) -> Tables:
        stats.rows.update({name: len(draft[name]) for name in (RECORDS, RULES, OPEN) if name in draft})
        return self._published({name: table for name, table in draft.items() if name not in CAPPED_TABLES})

    def finish_capped(self, draft: Tables, limits: Limits, stats: RunStats) -> Tables:
        """Returns `plans`, `ledger` and the state after deferring the orders beyond `limits`, and corrects `stats`."""
        is_deferred = np.append(limits.defers(draft[QUEUE]), False)  # for index NONE (-1)
        plans, state, waiting = (
            _finished_plans(draft["plans"], is_deferred, stats),
            draft[CHANGED_STATE],
            draft[DEFERRED],
        )
        if is_deferred.any():
            state = state.filter(~is_deferred[state[_BUYER].to_numpy()])
        buyers = waiting[_BUYER].to_numpy()
        waiting = waiting.filter(is_deferred[buyers] | (buyers == NONE))
        tables = {CHANGED_STATE: state.drop_columns(_BUYER), DEFERRED: waiting.drop_columns(_BUYER)}
        return self._published({"plans": plans, "ledger": _ledger(draft["ledger"], plans), **tables})

    def _published(self, tables: Tables) -> Tables:
        """Returns the tables that this run writes, with the RUN_COLUMNS added to those that users read."""
        wanted = {name: table for name, table in tables.items() if name in self.names}
        return wanted | {name: self._stamped(wanted[name]) for name in PUBLISHED if name in wanted}

    def _stamped(self, table: pa.Table) -> pa.Table:
        """Returns the table with its id column under the user's name, and with the RUN_COLUMNS at its end."""
        size, columns = len(table), dict(zip(table.column_names[1:], table.columns[1:], strict=True))
        for name in RUN_COLUMNS:
            value = getattr(self, name)
            stamp = (
                coded(np.zeros(size, np.int8), [value]) if isinstance(value, str) else pa.repeat(value, size)
            )
            columns[name] = columns.pop(name, stamp)  # a result that is kept names the version that gave it
        return pa.table([table[0], *columns.values()], [self.id_column, *columns])


def _predictions_table(result: StepResult, predictions: Columns) -> pa.Table:
    """Returns the scored records' rows, and then those of the records that keep an earlier result."""
    ids, closed = result.facts.ids, result.closed
    table = pa.table(
        {"id": ids if len(result.scored) == len(ids) else ids.take(result.scored), **predictions}
    )
    if not closed.is_kept.any():
        return table
    return pa.concat_tables(
        [table, as_predictions(closed.kept_results, ids.filter(closed.is_kept), table.schema)]
    )


def _draft_plans_table(result: StepResult) -> pa.Table:
    lines, orders, facts = result.decisions.lines, result.line_orders, result.facts
    return pa.table(
        {
            "id": facts.ids.take(orders.record),
            "cluster": result.decisions.cluster.astype(np.int32).take(lines.record),
            "product": facts.order_names.of_products(lines.product),
            "rank": lines.rank.astype(np.int32),
            "cost": lines.cost,
            "action": np.where(lines.is_order, ORDER, lines.standing).astype(np.int8),
            "basis": lines.basis.astype(np.int8),
            "order_id": ids_to_arrow(orders.order_id),
            "attempt": orders.attempt.astype(np.int32),
            _BUYER: np.where(lines.is_order, orders.record, NONE).astype(np.int32),
        }
    )


def _finished_plans(draft: pa.Table, is_deferred: np.ndarray, stats: RunStats) -> pa.Table:
    """Returns `plans` as it is published, with the deferred orders marked. It updates `stats` for them."""
    cost, action, basis, attempt = (draft[name].to_numpy() for name in ("cost", "action", "basis", "attempt"))
    if (waits := is_deferred[draft[_BUYER].to_numpy()]).any():
        action, attempt = np.where(waits, np.int8(_DEFERRED_ACTION), action), attempt - waits
        stats.defer(flat(draft["product"]).filter(waits), cost[waits])
    if (explores := (basis == EXPLORE) & (action == ORDER)).any():
        stats.explore.update(orders=int(explores.sum()), spend=sum(cost[explores].tolist()))
    columns = dict(zip(draft.column_names, draft.columns, strict=True)) | {
        "cost": to_money_array(cost),
        "action": coded(action, _PLAN_ACTIONS),
        "basis": coded(basis, BASES),
        "order_id": to_hex(ids_to_arrow(ids_to_numpy(flat(draft["order_id"])), attempt > 0)),
        "attempt": attempt,
    }
    return pa.table(columns).drop_columns(_BUYER)


def _earlier_orders_events(result: StepResult) -> pa.Table:
    corrected, facts = result.match.orders.take(result.match.corrected), result.facts
    corrected = replace(corrected, state=np.full(len(corrected), _LEDGER_EVENTS.index(CORRECTED)))
    parts = (
        (result.settlement.events, result.settlement.amounts),
        (corrected, np.zeros(len(corrected), np.int64)),
    )
    return pa.concat_tables(
        pa.table(
            {
                "id": facts.ids.take(events.record),
                "product": facts.order_names.of_products(events.product),
                "order_id": ids_to_arrow(events.order_id),
                "event": events.state.astype(np.int8),
                "amount": amounts,
            }
        )
        for events, amounts in parts
    )


def _ledger(events: pa.Table, plans: pa.Table) -> pa.Table:
    """Returns the `ledger` table: the events of earlier orders, then an "issued" event for each order of tonight."""
    orders = plans.select(["id", "product", "order_id", "cost"])
    if (is_order := pc.equal(flat(plans["action"]).indices, ORDER)).true_count < len(plans):
        orders = orders.filter(is_order)
    issued = orders.add_column(3, "event", coded(np.full(len(orders), ISSUED, np.int8), EVENTS))
    settled = [
        *events.columns[:2],
        to_hex(flat(events["order_id"])),
        coded(events["event"].to_numpy(), _LEDGER_EVENTS),
        to_money_array(events["amount"].to_numpy()),
    ]
    names = events.column_names
    return pa.concat_tables([pa.table(settled, names), issued.rename_columns(names)])


def _ledger_tables(step: RecordStep, result: StepResult, predictions: Columns) -> Tables:
    """Returns the rows of the ledger's `state` and `closed` tables, with those of the changed records apart."""
    facts, closed, earlier, size = (
        result.facts,
        result.closed,
        result.settlement.order_table,
        len(result.facts),
    )
    tonights = result.line_orders.take(result.decisions.lines.is_order)
    is_scored = result.by_record(~closed.needs_cells[result.scored])
    closes = is_scored & result.by_record(result.decisions.status == FINAL)
    # A vendor's file may yet answer an order that the record has given up on, and that must not reopen it.
    closes &= earlier.of_records(
        (earlier.values_hash != 0) | (~earlier.is_answered & bool(step.merger)), size
    )
    stays = closed.is_closed & ~is_scored & (closed.is_kept | ~result.absences.is_away)
    has_orders = np.bincount(earlier.record, minlength=size) > 0
    is_changed = earlier.differing_records(facts.orders, size) | closes | (closed.is_closed & ~stays)
    is_changed[tonights.record] = True

    def state(orders: OrderTable) -> pa.Table:
        return state_rows(orders, facts.order_names, facts.keys)

    results = {name: column.filter(closes[result.scored]) for name, column in predictions.items()}
    closing = closed_rows(facts.keys, result.merged.cells, step.inputs, np.flatnonzero(closes), results)
    changed, stays = earlier.take(is_changed[earlier.record]), stays & has_orders
    # A record's earlier orders come before tonight's. They are grouped by record when the state is read.
    parts = (changed, np.full(len(changed), NONE, np.int32)), (tonights, tonights.record.astype(np.int32))
    had_orders = np.bincount(facts.orders.record, minlength=size) > 0
    return {
        STATE: state(earlier.take(~is_changed[earlier.record])),
        CHANGED_STATE: pa.concat_tables(
            state(each).append_column(_BUYER, pa.array(buyers)) for each, buyers in parts
        ),
        CLOSED: closed.rows.filter(stays & ~is_changed),
        CHANGED_CLOSED: stack([closing, closed.rows.filter(stays & is_changed)]),
        REMOVED: pa.table({"key": facts.keys.filter(had_orders & ~has_orders)}),
    }


def _deferred_table(step: RecordStep, result: StepResult, orders: Flags, since: Ints) -> pa.Table:
    """Returns the records that may come to wait under the cap, and those that already wait and are not here tonight."""
    is_waiting = is_not_null(result.facts.deferred_since) & (
        step.today - since < step.operations.orders.review_days
    )
    is_waiting[result.scored] = False
    records = np.flatnonzero((orders | is_waiting) & (step.operations.nightly_cap is not None))
    rows = pa.Table.from_arrays(
        [result.facts.keys.take(records), as_dates(since[records])], schema=DEFERRED_SCHEMA
    )
    return rows.append_column(_BUYER, pa.array(np.where(orders[records], records, NONE).astype(np.int32)))


def _open_table(step: RecordStep, result: StepResult) -> pa.Table:
    is_open = result.by_record(result.decisions.status != FINAL) & ~result.closed.needs_cells
    return result.carry.rows(
        step.model.spec, result.facts, result.merged, result.fresh, is_open, result.row_errors.refused
    )


def _rules_table(step: RecordStep, result: StepResult) -> pa.Table:
    """Returns which scored records met each condition. With `keep_records` it also has the cells read, as text."""
    scored, spec = result.scored, step.model.spec
    columns = {
        f"{spec.orderable[product].name}_{kind}": pa.array(result.rule_answers[f"{kind}{product}"][scored])
        for product in sorted(step.rules)
        for kind in ("eligible", "required")
        if f"{kind}{product}" in result.rule_answers
    }
    if result.decisions.overrides:
        override = result.decisions.override.astype(np.int32)
        columns[BY_OVERRIDE] = pa.array(override + 1, mask=override == NO_OVERRIDE)
    for name in step.conditions.names if step.operations.keep_records else ():
        cells = result.merged.cells.get(name, pa.nulls(len(result.facts)))
        if name not in (spec.id, *columns, *RUN_COLUMNS) and not pa.types.is_nested(cells.type):
            columns[name] = to_text(cells.take(scored))
    return pa.table([result.facts.ids.take(scored), *columns.values()], [spec.id_column, *columns])


def _rejects_table(result: StepResult) -> pa.Table:
    reasons, facts = result.row_errors.reasons, result.facts
    records = np.array(sorted(reasons), np.intp)
    columns, causes = (pa.array([reasons[r][part] for r in records.tolist()], pa.string()) for part in (0, 1))
    files = facts.source_files.take(records).cast(pa.string())
    return pa.table({"id": facts.ids.take(records), "source_file": files, "column": columns, "cause": causes})
