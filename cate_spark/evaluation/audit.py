"""Spend and decisions by each group of an `audit_only` column."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.evaluation.results import Audit, Group
from cate_spark.evaluation.scoring import SimulationResult
from cate_spark.features.groups import groups_of
from cate_spark.spec import Spec


def audit(
    spec: Spec,
    name: str,
    cells: pa.Array,
    simulated: SimulationResult,
    identities: Ints,
    rules: tuple[str, ...],
) -> Audit:
    groups = (
        _group(group, members, simulated, identities) for group, members in groups_of(spec, name, cells)
    )
    return Audit(name, tuple(groups), rules)


def _group(name: str, members: Flags, simulated: SimulationResult, identities: Ints) -> Group:
    weights = simulated.weights[members] / simulated.weights[members].sum()

    def rates(classes: Ints, by: Floats) -> tuple[float, ...]:
        sums = np.bincount(classes[members], by[members], simulated.probabilities.shape[1])
        return tuple((sums / (sums.sum() or np.nan)).tolist())

    return Group(
        name=name,
        records=len(np.unique(identities[members])),
        share=float(simulated.weights[members].sum() / simulated.weights.sum()),
        spend=float(simulated.bill[members] @ weights),
        buying_rate=float(simulated.buys[members] @ weights),
        predicted_rates=rates(simulated.prediction, simulated.holder_weights),
        actual_rates=rates(simulated.labels, simulated.weights),
    )
