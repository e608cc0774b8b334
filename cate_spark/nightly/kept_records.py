"""The `records/` table of a nightly run, which keeps each record's inputs for retraining and for scoring it again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.arrays import Flags, Ints
from cate_spark.config.money import UNIT
from cate_spark.config.names import name_key
from cate_spark.config.spec import (
    EXPLORE_SHARE,
    EXPLORED,
    KEPT_COLUMNS,
    PLANNED_DECISION,
    PLANNED_PRODUCTS,
    RUN_COLUMNS,
    Spec,
)
from cate_spark.data.cells import to_numbers, to_text
from cate_spark.data.encoder import Cells, EncodedBatch, Encoder
from cate_spark.model.columns import decoded, prediction_columns
from cate_spark.model.decide import simulate, starting_state
from cate_spark.model.model import PROVISIONAL
from cate_spark.nightly.merging import status_cells
from cate_spark.nightly.step import RecordStep, StepResult
from cate_spark.policy.record_state import HELD, MISSING, is_blocked
from cate_spark.policy.record_state import OPEN as ORDER
from cate_spark.policy.rules import apply_rules

Columns = dict[str, pa.Array]


def kept_records(step: RecordStep, result: StepResult, predictions: Columns) -> pa.Table:
    """Returns the `records` table, for retraining: the inputs and decision of each record that awaits no more data."""
    scored, decisions, model = result.scored, result.decisions, step.model
    cells: Cells = {name: column.take(scored) for name, column in result.merged.cells.items()}
    if step.merger:
        cells = _with_settled_types(model.encoder, cells, step.merger.names, len(scored))
    # A record that could not be scored must not hide the complete row that an earlier run has of it. Once that row is
    # recalled, tonight's has all of its data, and must replace it so that the old inputs are never scored again.
    is_partial = (result.closed.needs_cells & ~result.facts.is_recalled) | result.unknown.lacks_inputs
    is_kept = (decisions.status != PROVISIONAL) & ~is_partial[scored]
    columns = {
        **_kept_inputs(model.spec, cells, decisions.batch, step.inputs),
        EXPLORED: pa.array(result.state.explored),
        EXPLORE_SHARE: pa.array(result.exploration.share[scored] / UNIT),
        **_planned(step, result, predictions, np.flatnonzero(result.state.explored & is_kept)),
    }
    ids = result.facts.ids.take(scored)
    return pa.table([ids, *columns.values()], [model.spec.id_column, *columns]).filter(is_kept)


def _kept_inputs(spec: Spec, cells: Cells, batch: EncodedBatch, inputs: Sequence[str]) -> Columns:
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
    names = filter(None, [spec.score_column, *spec.audit_only, *inputs])
    others = (name for name in names if name_key(name) not in (*KEPT_COLUMNS, *RUN_COLUMNS))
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
    # What a record never got cannot arrive in the simulation either.
    lacking = np.where(is_blocked(own := state.standing[: len(bought)]), own, MISSING)
    standing = np.where(batch.held, np.where(bought, ORDER, HELD), lacking)
    start = replace(
        starting_state(model.spec, batch), standing=standing.astype(np.int8), overrides=state.overrides
    )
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
