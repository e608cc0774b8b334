"""Traits: phrases on how a group of records, such as a cluster, differs from all records in one column."""

from __future__ import annotations

import numpy as np

from cate_spark.arrays import Floats
from cate_spark.data.column import Column
from cate_spark.data.privacy import FEWEST_IN_REPORT, reportable
from cate_spark.model.card import Trait

_TOO_FEW = "too few records to show"


def trait_of(column: Column, inside: Floats, overall: Floats) -> Trait:
    """Returns what is typical of a group's values (`inside`), beside what is typical of all records' (`overall`).

    For a quantity that is its middle half. Otherwise it is the most over-represented level, with its share. For
    privacy, it describes no handful of records, and names no level or value that only a few have.
    """
    if len(inside) < FEWEST_IN_REPORT:
        return Trait(column.name, _TOO_FEW, _TOO_FEW, 0.0)
    inside, overall = column.with_rare_levels_pooled(inside), column.with_rare_levels_pooled(overall)
    own, everyones = inside[column.is_quantity(inside)], overall[column.is_quantity(overall)]
    if len(own) > len(inside) / 2 and len(column.edges) > 1:

        def middle(values: Floats) -> str:
            quartiles = np.quantile(values, [0.25, 0.75], method="nearest").clip(*column.limits)
            return " to ".join(dict.fromkeys(column.describe(reportable(q, everyones)) for q in quartiles))

        # Ranks, so that outliers have no say; their standard deviation is 1 / sqrt(12).
        ordered = np.sort(everyones)
        ranks = (np.searchsorted(ordered, own) + np.searchsorted(ordered, own, "right")) / (2 * len(ordered))
        return Trait(column.name, middle(own), middle(everyones), float(abs(ranks.mean() - 0.5) * 12**0.5))

    levels, counts = np.unique(overall, return_counts=True)
    shares = counts / len(overall)
    own_shares = np.bincount(np.searchsorted(levels, inside), minlength=len(levels)) / len(inside)
    is_outlier = column.is_quantity(levels) & (levels != levels.clip(*column.limits))
    if not (can_be_named := (counts >= FEWEST_IN_REPORT) & ~is_outlier).any():
        return Trait(column.name, _TOO_FEW, _TOO_FEW, 0.0)
    level = np.argmax(np.where(can_be_named, own_shares - shares + 1e-6 * own_shares, -np.inf))
    name = column.describe(levels[level])
    distinction = float(2 * (own_shares[level] - shares[level]))
    typical = f"{name} ({own_shares[level]:.0%})"
    return Trait(column.name, typical, f"{name} ({shares[level]:.0%})", distinction)
