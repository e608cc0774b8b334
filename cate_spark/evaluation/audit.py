"""Spend and decisions by each group of an `audit_only` column."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.evaluation.results import Audit, Group
from cate_spark.evaluation.scoring import SimulationResult
from cate_spark.features.column import EMPTY, FREE, OTHER, Column
from cate_spark.spec import EVERY_COLUMN, Spec


def audit(
    spec: Spec,
    name: str,
    cells: pa.Array,
    simulated: SimulationResult,
    identities: Ints,
    rules: tuple[str, ...],
) -> Audit:
    """Groups are the column's commonest levels, or up to eight ranges with similar numbers of records."""
    specials = {*spec.special_values.get(EVERY_COLUMN, ()), *spec.special_values.get(name, ())}
    column = Column.fit(name, FREE, cells, name in spec.categorical, tuple(sorted(specials)))
    values, _ = column.read(cells)
    codes = column.coarse_codes(values)
    leftovers = (OTHER, EMPTY) if column.is_category else (EMPTY,)
    ordered = sorted(np.unique(codes).tolist(), key=leftovers.__contains__)
    return Audit(
        name,
        tuple(
            _group(_name(column, c, values[codes == c]), codes == c, simulated, identities) for c in ordered
        ),
        rules,
    )


def _name(column: Column, code: int, values: Floats) -> str:
    if column.is_category and code != EMPTY:
        return column.describe(code)
    return " to ".join(dict.fromkeys(map(column.describe, (values.min(), values.max()))))


def _group(name: str, members: Flags, simulated: SimulationResult, identities: Ints) -> Group:
    weights = simulated.weights[members] / simulated.weights[members].sum()

    def rates(classes: Ints) -> tuple[float, ...]:
        return tuple(np.bincount(classes[members], weights, simulated.probabilities.shape[1]).tolist())

    return Group(
        name=name,
        records=len(np.unique(identities[members])),
        share=float(simulated.weights[members].sum() / simulated.weights.sum()),
        spend=float(simulated.bill[members] @ weights),
        buying_rate=float((simulated.products[members] > 0) @ weights),
        predicted_rates=rates(simulated.prediction),
        actual_rates=rates(simulated.labels),
    )
