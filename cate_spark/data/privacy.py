"""The thresholds and rounding that keep one person's values out of models, manifests and reports."""

from __future__ import annotations

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.arrays import Floats, Ints

FEWEST_IN_MODEL = 5  # people who must share a category or a value before a model stores it
FEWEST_IN_REPORT = 20  # people who must share it before a report shows it

_QUOTED_ROW = re.compile(r"the row starting .* has (?=\d)", re.DOTALL)
_QUOTED_CELL = re.compile(r"(?<=: ).* is not ", re.DOTALL)


def person_numbers(ids: pa.Array) -> Ints:
    """Returns each row's person as a number from 0: the ids [a, b, a] give [0, 1, 0]."""
    return np.asarray(pc.index_in(ids, pc.unique(ids)))


def count_people(codes: Ints, people: Ints | None, size: int = 0) -> Ints:
    """Returns the count of distinct people, indexed by code. If `people` is None, each row is a different person."""
    if people is not None:
        order = np.lexsort((people, codes))
        codes, people = codes[order], people[order]
        is_first = np.ones(len(codes), bool)
        is_first[1:] = (codes[1:] != codes[:-1]) | (people[1:] != people[:-1])
        codes = codes[is_first]
    return np.bincount(codes, minlength=size)


def inner_range(values: Floats, people: Ints | None) -> tuple[float, float] | None:
    """Returns the values of the fifth person from the bottom and from the top, or None if there are not five."""
    people = np.arange(len(values)) if people is None else people
    ends = []
    for sign in (1, -1):
        remaining = sign * values
        # A few passes are far quicker than a sort.
        for _ in range(FEWEST_IN_MODEL - 1 if len(values) else 0):
            remaining[people == people[remaining.argmin()]] = np.inf
        if (fifth := remaining.min(initial=np.inf)) == np.inf:
            return None
        ends.append(float(sign * fifth))
    return ends[0], ends[1]


def rounded(values: Floats | float, precision: Floats | float) -> Floats:
    """Returns the values rounded to the largest power of ten up to `precision`: 1234 at a precision of 50 is 1230."""
    with np.errstate(all="ignore"):
        step = 10.0 ** np.floor(np.log10(precision))
        multiples = np.round(values / step)
        # Dividing by 10 gives the nearest double to 0.3, and multiplying by 0.1 does not.
        result = np.where(step < 1, multiples / np.round(1 / step), multiples * step) + 0.0
    return np.where(np.isfinite(result), result, values)


def round_edges(lower: Floats, upper: Floats) -> Floats:
    """Returns a round bin edge between each `lower` and `upper`. The exact middle could reveal a person's value."""
    return rounded(lower / 2 + upper / 2, upper / 2 - lower / 2)


def reportable(value: float, values: Floats) -> float:
    """Returns one of a column's `values` as a report may show it: rounded, unless many records share it."""
    if np.count_nonzero(values == value) >= FEWEST_IN_REPORT:
        return value
    low, high = np.quantile(np.unique(values), [0.25, 0.75], method="nearest")
    return float(rounded(value, (high - low) / 10))


def without_row_text(problem: str) -> str:
    """Returns the error message without the row's text: `the row starting 'x' has 3` becomes `the row has 3`."""
    return _QUOTED_ROW.sub("the row has ", problem)


def without_cell_text(fault: str) -> str:
    """Returns the error message without the value: `age: '12x' is not ...` becomes `age: the value is not ...`."""
    return _QUOTED_CELL.sub("the value is not ", without_row_text(fault))
