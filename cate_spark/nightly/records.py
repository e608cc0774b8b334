"""The table `records/`: each record's inputs as they were scored, and what the policy alone would have done."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.arrays import Flags, Ints
from cate_spark.features.encoder import Cells, Encoded
from cate_spark.model import Model
from cate_spark.model.decide import simulate
from cate_spark.model.results import prediction_columns
from cate_spark.policy.record_state import HELD, OPEN, RecordState
from cate_spark.spec import PLANNED_DECISION, PLANNED_PRODUCTS, Spec

Columns = dict[str, pa.Array]


def kept_inputs(spec: Spec, cells: Cells, batch: Encoded) -> Columns:
    """Every input has its column, and every product its status, whatever the incoming table had."""

    def column(name: str, shown: Flags | None = None) -> pa.Array:
        own = cells.get(name, pa.nulls(len(batch), pa.string()))
        return own if shown is None else pc.if_else(shown, own, pa.scalar(None, own.type))

    columns = {name: column(name) for name in spec.free_columns}
    statuses, without_data = spec.marker_columns("status"), batch.without_data
    for index, product in enumerate(spec.products):
        held = batch.held[index]
        columns |= {name: column(name, held) for name in product.columns}
        if index in statuses:
            answers = pa.array(without_data[index].view(np.int8), mask=~held)
            columns[statuses[index]] = pa.array(["hit", "no_hit"]).take(answers)
    others = filter(None, [spec.score_column, *spec.audit_only])
    return columns | {name: cells[name] for name in others if name in cells}


def planned(
    model: Model,
    batch: Encoded,
    state: RecordState,
    predictions: Columns,
    explored: Ints,
    with_rules: Callable[[RecordState], RecordState],
) -> Columns:
    """As `predictions` has it, except that the `explored` records are played again without their purchases."""
    sources = {
        PLANNED_PRODUCTS: "products_used",
        PLANNED_DECISION: "decision" if model.spec.bands else "prediction",
    }
    columns = {name: predictions[source] for name, source in sources.items()}
    if not len(explored):
        return columns
    standing = np.where((state.standing == HELD) & state.booked, np.int8(OPEN), state.standing)
    start = with_rules(
        replace(RecordState.fresh(state.held, model.prices, model.spec.rounds), standing=standing)
    )
    alone = prediction_columns(model, simulate(model, batch.take(explored), start.take(explored)))
    is_explored = np.zeros(len(batch), bool)
    is_explored[explored] = True
    return {
        name: pc.replace_with_mask(columns[name], pa.array(is_explored), alone[source])
        for name, source in sources.items()
    }
