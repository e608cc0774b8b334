"""`required_for`: a record that stops must hold what its decision requires, and is then scored again."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.policy.objectives import Objective
from cate_spark.spec.prices import Prices

Outputs = Callable[[Ints, Flags], Floats]  # of some records, from just these products


def with_required(
    prices: Prices, objective: Objective, outputs_of: Outputs, basket: Flags, available: Flags | bool = True
) -> tuple[Flags, Floats]:
    """Each record's [product, record] basket once its decision requires nothing more, and its outputs then.

    A record takes no step for which it would need a product that is not `available`.
    """
    basket, records = basket.copy(), np.arange(basket.shape[1])
    outputs = outputs_of(records, basket)
    while prices.reserved:
        lacking = prices.required_for[:, objective.decisions(outputs)] & ~basket
        records = np.flatnonzero(lacking.any(axis=0) & ((lacking & available) == lacking).all(axis=0))
        if not len(records):
            break
        basket[:, records] |= lacking[:, records]
        outputs[records] = outputs_of(records, basket[:, records])
    return basket, outputs
