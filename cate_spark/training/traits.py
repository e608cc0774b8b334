"""How some records stand out in one column, in that column's own units."""

from __future__ import annotations

import numpy as np

from cate_spark.arrays import Floats
from cate_spark.features.column import Column
from cate_spark.model.card import Trait


def trait_of(column: Column, inside: Floats, overall: Floats) -> Trait:
    """The middle half of a quantity; otherwise the most over-represented level, with its share."""
    own, everyones = inside[column.is_quantity(inside)], overall[column.is_quantity(overall)]
    if len(own) > len(inside) / 2 and len(column.edges) > 1:

        def middle(values: Floats) -> str:
            return " to ".join(
                dict.fromkeys(map(column.describe, np.quantile(values, [0.25, 0.75], method="nearest")))
            )

        # Ranks, so that outliers have no say; their standard deviation is 1 / sqrt(12).
        ordered = np.sort(everyones)
        ranks = (np.searchsorted(ordered, own) + np.searchsorted(ordered, own, "right")) / (2 * len(ordered))
        return Trait(column.name, middle(own), middle(everyones), float(abs(ranks.mean() - 0.5) * 12**0.5))

    levels, counts = np.unique(overall, return_counts=True)
    shares = counts / len(overall)
    own_shares = np.bincount(np.searchsorted(levels, inside), minlength=len(levels)) / len(inside)
    level = np.argmax(own_shares - shares + 1e-6 * own_shares)
    name = column.describe(levels[level])
    distinction = float(2 * (own_shares[level] - shares[level]))
    return Trait(
        column.name, f"{name} ({own_shares[level]:.0%})", f"{name} ({shares[level]:.0%})", distinction
    )
