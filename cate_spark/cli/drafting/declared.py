"""The search for free columns in which applicants declare what a paid report would show, such as their violations."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from cate_spark.data.cells import to_levels

_LEAST_KAPPA = 0.4  # by convention, a moderate agreement


def declared_columns(table: pa.Table, factors: Sequence[str], free: Sequence[str]) -> dict[str, str]:
    """Returns, for each factor that any of the `free` columns agrees with, the one that agrees best."""
    names = (name for name in (*factors, *free) if name in table.column_names)
    levels = {name: _levels(table[name]) for name in names if not pa.types.is_nested(table[name].type)}
    found = {}
    for factor in filter(levels.__contains__, factors):
        kappas = {name: _kappa(levels[factor], levels[name]) for name in free if name in levels}
        if max(kappas.values(), default=0) >= _LEAST_KAPPA:
            found[factor] = max(kappas, key=kappas.__getitem__)
    return found


def _levels(cells: pa.ChunkedArray) -> pd.Series:
    """Returns the cells as text in which 2 and 2.0 are the same, and None where they are empty."""
    found = to_levels(cells.combine_chunks())
    return pd.Series(np.array([*found.keys, None], object)[found.indices])


def _kappa(one: pd.Series, other: pd.Series) -> float:
    """Returns Cohen's kappa of the rows that have both values. scikit-learn's would tabulate every pair of levels."""
    if not (both := one.notna() & other.notna()).any():
        return 0.0
    one, other = one[both], other[both]
    by_chance = (one.value_counts(normalize=True) * other.value_counts(normalize=True)).sum()
    return float(((one == other).mean() - by_chance) / (1 - by_chance)) if by_chance < 1 else 0.0
