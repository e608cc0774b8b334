"""The rows of a nightly run's tables and of the next state (the table of all orders), made from one scored batch.

An order asks a vendor for one product (paid data) for one record. The nightly cap on spend can be applied only once
every record is scored, so `draft_tables` first makes draft rows that ignore it. `RunTables` then defers the orders that
exceed it. `plans` has a row per product that a record wants, and `ledger` a row per order event, such as "issued".
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.arrays import Flags, Ints
from cate_spark.config.money import UNIT, to_money_array
from cate_spark.config.spec import (
    EXPLORE_SHARE,
    EXPLORED,
    PLANNED_DECISION,
    PLANNED_PRODUCTS,
    RUN_COLUMNS,
    Spec,
)
from cate_spark.data.cell_tables import flat
from cate_spark.data.cells import to_numbers, to_text
from cate_spark.data.encoder import Cells, EncodedBatch, Encoder
from cate_spark.ledger.cap import Limits, bills_and_priorities
from cate_spark.ledger.order_ids import ids_to_arrow, ids_to_numpy, to_hex
from cate_spark.ledger.orders import EVENTS, ISSUED, NONE
from cate_spark.ledger.runs import RECORDS, TABLES
from cate_spark.ledger.state import OPEN, STATE, state_rows
from cate_spark.model.columns import coded, coded_prediction_columns, decoded, prediction_columns
from cate_spark.model.decide import simulate, starting_state
from cate_spark.model.model import PROVISIONAL
from cate_spark.nightly.merging import status_cells
from cate_spark.nightly.stats import RunStats
from cate_spark.nightly.step import RecordStep, StepResult, rows_to_carry
from cate_spark.policy.record_state import ACTIONS, HELD, RETRY
from cate_spark.policy.record_state import OPEN as ORDER
from cate_spark.policy.routing import BASES, EXPLORE
from cate_spark.policy.rules import apply_rules

Columns = dict[str, pa.Array]
Tables = dict[str, pa.Table]  # by name

QUEUE = "queue"  # the draft table of each record's bill, and its priority under the cap
ABSENT = "absent"  # an unpublished table of the records that have orders but are not scored tonight
CAPPED_TABLES = (QUEUE, "plans", "ledger", STATE)  # the draft tables that the cap reads or changes
_DEFERRED = RETRY  # a free action code, since `plans` lists a retry as an ordinary order
_PLAN_ACTIONS = (*ACTIONS[:_DEFERRED], "deferred")
_BUYER = "buyer"  # a draft column: the index of the record that places this order tonight, or NONE


def draft_tables(step: RecordStep, result: StepResult, carries: bool) -> Tables:
    """Returns a batch's tables as if there were no cap. `carries` adds one of undecided records, for the next run."""
    facts, decisions, scored = result.facts, result.decisions, result.scored
    bill, priority = bills_and_priorities(decisions, len(facts), scored)
    ids = facts.ids if len(scored) == len(facts) else facts.ids.take(scored)
    predictions = coded_prediction_columns(step.model, decisions)
    explored = {EXPLORED: pa.array(result.state.explored)} if step.operations.explore else {}
    has_orders = np.bincount(result.settlement.order_table.record, minlength=len(facts)) > 0
    tables = {
        QUEUE: pa.table({"priority": priority, "bill": bill, "tie_break_hash": facts.hashes}),
        "plans": _draft_plans_table(result),
        "predictions": pa.table({"id": ids, **predictions, **explored}),
        "rejects": _rejects_table(result),
        "ledger": _earlier_orders_events(result),
        STATE: _state(result),
        ABSENT: pa.table({"key": facts.keys.take(np.flatnonzero(has_orders & ~result.is_present))}),
    }
    if step.operations.keep_records:
        tables[RECORDS] = _kept_records(step, result, predictions)
    if carries:
        tables[OPEN] = rows_to_carry(step.model.spec, result)
    return tables


@dataclass(frozen=True)
class RunTables:
    """The step that turns draft tables into the final tables that a run writes. Only those in `names` are kept."""

    names: tuple[str, ...]
    id_column: str
    run_id: str
    run_date: date
    model_version: str

    def finish_uncapped(self, draft: Tables, stats: RunStats) -> Tables:
        stats.rows.update({name: len(draft[name]) for name in (RECORDS, OPEN) if name in draft})
        return self._published({name: table for name, table in draft.items() if name not in CAPPED_TABLES})

    def finish_capped(self, draft: Tables, limits: Limits, stats: RunStats) -> Tables:
        """Returns `plans`, `ledger` and the state after deferring the orders beyond `limits`, and corrects `stats`."""
        is_deferred = np.append(limits.defers(draft[QUEUE]), False)  # for index NONE (-1)
        plans, state = _finished_plans(draft["plans"], is_deferred, stats), draft[STATE]
        if is_deferred.any():
            state = state.filter(~is_deferred[state[_BUYER].to_numpy()])
        ledger = _ledger(draft["ledger"], plans)
        return self._published({"plans": plans, "ledger": ledger, STATE: state.drop_columns(_BUYER)})

    def _published(self, tables: Tables) -> Tables:
        """Returns the tables that this run writes, with the RUN_COLUMNS added to those that users read."""
        wanted = {name: table for name, table in tables.items() if name in self.names}
        return wanted | {name: self._stamped(wanted[name]) for name in (*TABLES, RECORDS) if name in wanted}

    def _stamped(self, table: pa.Table) -> pa.Table:
        """Returns the table with its id column under the user's name, and with the RUN_COLUMNS at its end."""
        size, values = len(table), (getattr(self, name) for name in RUN_COLUMNS)
        zeros = np.zeros(size, np.int8)
        stamps = (coded(zeros, [v]) if isinstance(v, str) else pa.repeat(v, size) for v in values)
        return pa.table([*table.columns, *stamps], [self.id_column, *table.column_names[1:], *RUN_COLUMNS])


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
        action, attempt = np.where(waits, np.int8(_DEFERRED), action), attempt - waits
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
    events, facts = result.settlement.events, result.facts
    return pa.table(
        {
            "id": facts.ids.take(events.record),
            "product": facts.order_names.of_products(events.product),
            "order_id": ids_to_arrow(events.order_id),
            "event": events.state.astype(np.int8),
            "amount": result.settlement.amounts,
        }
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
        coded(events["event"].to_numpy(), EVENTS),
        to_money_array(events["amount"].to_numpy()),
    ]
    names = events.column_names
    return pa.concat_tables([pa.table(settled, names), issued.rename_columns(names)])


def _state(result: StepResult) -> pa.Table:
    """Returns the state's rows: earlier orders, then tonight's. They are grouped by record when the state is read."""
    facts, tonights = result.facts, result.line_orders.take(result.decisions.lines.is_order)
    earlier = result.settlement.order_table
    parts = (earlier, np.full(len(earlier), NONE, np.int32)), (tonights, tonights.record.astype(np.int32))
    return pa.concat_tables(
        state_rows(orders, facts.order_names, facts.keys).append_column(_BUYER, pa.array(buyers))
        for orders, buyers in parts
    )


def _rejects_table(result: StepResult) -> pa.Table:
    reasons, facts = result.row_errors.reasons, result.facts
    records = np.array(sorted(reasons), np.intp)
    columns, causes = (pa.array([reasons[r][part] for r in records.tolist()], pa.string()) for part in (0, 1))
    files = facts.source_files.take(records).cast(pa.string())
    return pa.table({"id": facts.ids.take(records), "source_file": files, "column": columns, "cause": causes})


def _kept_records(step: RecordStep, result: StepResult, predictions: Columns) -> pa.Table:
    """Returns the `records` table, for retraining: the inputs and decision of each record that awaits no more data."""
    scored, decisions, model = result.scored, result.decisions, step.model
    cells: Cells = {name: column.take(scored) for name, column in result.merged.cells.items()}
    if step.merger:
        cells = _with_settled_types(model.encoder, cells, step.merger.names, len(scored))
    is_kept = decisions.status != PROVISIONAL
    columns = {
        **_kept_inputs(model.spec, cells, decisions.batch),
        EXPLORED: pa.array(result.state.explored),
        EXPLORE_SHARE: pa.array(result.exploration.share[scored] / UNIT),
        **_planned(step, result, predictions, np.flatnonzero(result.state.explored & is_kept)),
    }
    ids = result.facts.ids.take(scored)
    return pa.table([ids, *columns.values()], [model.spec.id_column, *columns]).filter(is_kept)


def _kept_inputs(spec: Spec, cells: Cells, batch: EncodedBatch) -> Columns:
    """Returns a column for every input and a status for every product, whatever the incoming table had."""

    def column(name: str, shown: Flags | None = None) -> pa.Array:
        own = cells.get(name, pa.nulls(len(batch), pa.string()))
        return own if shown is None else pc.if_else(shown, own, pa.scalar(None, own.type))

    columns = {name: column(name) for name in spec.free_columns}
    statuses = spec.marker_columns("status")
    no_hit = batch.answered_no_hit | batch.without_data[spec.primary_of]
    for index, product in enumerate(spec.orderable):
        columns |= {name: column(name, batch.held[index]) for name in product.columns}
        if index in statuses:
            columns[statuses[index]] = status_cells(batch.answered[index], no_hit[index])
    others = filter(None, [spec.score_column, *spec.audit_only])
    return columns | {name: cells[name] for name in others if name in cells}


def _with_settled_types(encoder: Encoder, cells: Cells, names: Sequence[str], size: int) -> Cells:
    """Returns numeric columns as doubles and others as text, since merging in vendor data gives types that vary."""
    numbers = {encoder.spec.exposure, *(column.name for column in encoder.columns if column.kind == "number")}
    own = {name: cells.get(name, pa.nulls(size)) for name in names}
    return {
        name: pa.array(to_numbers(column)[0], from_pandas=True) if name in numbers else to_text(column)
        for name, column in own.items()
        if not pa.types.is_nested(column.type)
    }


def _planned(step: RecordStep, result: StepResult, predictions: Columns, explored: Ints) -> Columns:
    """Returns the `planned_products` and `planned_decision` columns: what the model buys and decides for each record.

    The `explored` records were picked at random to buy everything, so their values are simulated without that pick.
    """
    model, batch, state = step.model, result.decisions.batch, result.state
    decision = "decision" if model.spec.bands else "prediction"
    sources = {PLANNED_PRODUCTS: "products_used", PLANNED_DECISION: decision}
    columns = {name: decoded(predictions[source]) for name, source in sources.items()}
    if not len(explored):
        return columns
    bought = np.zeros_like(batch.held)
    np.logical_or.at(bought, model.spec.primary_of, state.booked)
    standing = np.where(batch.held, np.where(bought, ORDER, HELD), state.standing[: len(bought)])
    start = replace(starting_state(model.spec, batch), standing=standing.astype(np.int8))
    start = apply_rules(start, step.rules, lambda alias: result.rule_answers[alias][result.scored])
    # `monitor` must see what the model would decide from partial data, even after its certified error rate is exceeded.
    model = replace(model, certificate_failed=False)
    alone = prediction_columns(model, simulate(model, batch.take(explored), start.take(explored)))
    is_explored = np.zeros(len(batch), bool)
    is_explored[explored] = True
    return {
        name: pc.replace_with_mask(columns[name], pa.array(is_explored), alone[source])
        for name, source in sources.items()
    }
