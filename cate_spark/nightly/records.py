"""The table `records/`: each record's inputs as they were scored, and what the policy alone would have done."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.arrays import Flags, Ints
from cate_spark.features.cells import to_numbers, to_text
from cate_spark.features.encoder import Cells, Encoded, Encoder
from cate_spark.model.decide import PROVISIONAL, empty_handed, simulate
from cate_spark.model.results import decoded, prediction_columns
from cate_spark.nightly.step import RecordStep, StepResult
from cate_spark.policy.record_state import HELD
from cate_spark.policy.record_state import OPEN as ORDER
from cate_spark.policy.rules import apply_rules
from cate_spark.spec import EXPLORE_SHARE, EXPLORED, PLANNED_DECISION, PLANNED_PRODUCTS, Spec
from cate_spark.spec.money import UNIT

Columns = dict[str, pa.Array]


def kept_records(step: RecordStep, result: StepResult, predictions: Columns) -> pa.Table:
    """Returns a row for each record that was scored and is not provisional."""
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
    return pa.table(
        [result.facts.ids.take(scored), *columns.values()], [model.spec.id_column, *columns]
    ).filter(is_kept)


def _kept_inputs(spec: Spec, cells: Cells, batch: Encoded) -> Columns:
    """Every input has its column, and every product its status, whatever the incoming table had."""

    def column(name: str, shown: Flags | None = None) -> pa.Array:
        own = cells.get(name, pa.nulls(len(batch), pa.string()))
        return own if shown is None else pc.if_else(shown, own, pa.scalar(None, own.type))

    columns = {name: column(name) for name in spec.free_columns}
    statuses, no_hit = (
        spec.marker_columns("status"),
        batch.answered_no_hit | batch.without_data[spec.primary_of],
    )
    for index, product in enumerate(spec.orderable):
        columns |= {name: column(name, batch.held[index]) for name in product.columns}
        if index in statuses:
            answers = pa.array(no_hit[index].view(np.int8), mask=~batch.answered[index])
            columns[statuses[index]] = pa.array(["hit", "no_hit"]).take(answers)
    others = filter(None, [spec.score_column, *spec.audit_only])
    return columns | {name: cells[name] for name in others if name in cells}


def _with_settled_types(encoder: Encoder, cells: Cells, names: Sequence[str], size: int) -> Cells:
    """Returns numbers as doubles and all else as text, since merged cells differ in type from batch to batch."""
    numbers = {encoder.spec.exposure, *(column.name for column in encoder.columns if column.kind == "number")}
    own = {name: cells.get(name, pa.nulls(size)) for name in names}
    return {
        name: pa.array(to_numbers(column)[0], from_pandas=True) if name in numbers else to_text(column)
        for name, column in own.items()
        if not pa.types.is_nested(column.type)
    }


def _planned(step: RecordStep, result: StepResult, predictions: Columns, explored: Ints) -> Columns:
    """As `predictions` has it, except that the `explored` records are played again without their purchases."""
    model, batch, state = step.model, result.decisions.batch, result.state
    sources = {
        PLANNED_PRODUCTS: "products_used",
        PLANNED_DECISION: "decision" if model.spec.bands else "prediction",
    }
    columns = {name: decoded(predictions[source]) for name, source in sources.items()}
    if not len(explored):
        return columns
    bought = np.zeros_like(batch.held)
    np.logical_or.at(bought, model.spec.primary_of, state.booked)
    standing = np.where(batch.held, np.where(bought, ORDER, HELD), state.standing[: len(bought)]).astype(
        np.int8
    )
    start = replace(empty_handed(model.spec, batch), standing=standing)
    start = apply_rules(start, step.rules, lambda alias: result.rule_answers[alias][result.scored])
    # So that `monitor` still sees what the estimates would do.
    model = replace(model, certificate_failed=False)
    alone = prediction_columns(model, simulate(model, batch.take(explored), start.take(explored)))
    is_explored = np.zeros(len(batch), bool)
    is_explored[explored] = True
    return {
        name: pc.replace_with_mask(columns[name], pa.array(is_explored), alone[source])
        for name, source in sources.items()
    }
