"""Segments in words. Each leaf of a tree that sorts records becomes a condition such as "age up to 25 and fuel is LPG".

A code is a value's bin: see data/column.py. A split sends a set of one column's codes left, or the scores up to an
edge.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from cate_spark.arrays import Flags
from cate_spark.data.column import EMPTY, OTHER, Column
from cate_spark.model.model import Model
from cate_spark.model.target import objective_for
from cate_spark.policy.segments import SCORE, Segments


def conditions_of(tree: Segments, model: Model) -> list[str]:
    """Returns the condition for each leaf. It names each column once, however many splits test it."""
    return [" and ".join(_tests(path, model)) for path in tree.paths()]


def _tests(path: Sequence[tuple[Segments, bool]], model: Model) -> list[str]:
    columns, tests = model.encoder.columns, []
    for index in dict.fromkeys(split.column for split, _ in path):
        own = [(split, is_left) for split, is_left in path if split.column == index]
        if index == SCORE:
            objective = objective_for(model.spec)
            low = max((split.edge for split, is_left in own if not is_left), default=None)
            high = min((split.edge for split, is_left in own if is_left), default=None)
            ends = (
                None if e is None else f"{objective.shown_scores(np.array(e)):{objective.edge_format}}"
                for e in (low, high)
            )
            tests.append(f"{objective.routing_name} so far {_range(*ends)}")
            continue
        column, allowed = (
            columns[index],
            np.all([split.goes_left == is_left for split, is_left in own], axis=0),
        )
        has_empties = bool(model.history_bins[sum(each.coarse_bins for each in columns[:index]) + EMPTY])
        text = _levels(column, allowed) if column.is_category else _numbers(column, allowed, has_empties)
        tests.append(f"{column.name} {text}")
    return tests


def _levels(column: Column, allowed: Flags) -> str:
    """Returns "is a or b", or "is not a or b" if the levels that have no name of their own are allowed too."""
    differing = (code for code in range(column.fine_bins) if allowed[code] != allowed[OTHER])
    *others, last = ["empty" if code == EMPTY else column.describe(code) for code in differing] or ["known"]
    names = f"{', '.join(others)} or {last}" if others else last
    return f"is not {names}" if allowed[OTHER] else f"is {names}"


def _numbers(column: Column, allowed: Flags, has_empties: bool) -> str:
    """Returns a range, with any special values and empty cells that go with it, as in "up to 25 (or empty)"."""
    first = EMPTY + 1 + len(column.specials)
    others = [f"{value:g}" for code, value in enumerate(column.specials, EMPTY + 1) if allowed[code]]
    bins = np.flatnonzero(allowed[first : column.fine_bins])
    others += ["empty"] * bool(allowed[EMPTY] and (has_empties or not len(bins)))
    if not len(bins):
        return f"is {' or '.join(others)}"
    edges = [
        None,
        *(column.describe(e) if column.kind == "date" else f"{e:,.10g}" for e in column.edges),
        None,
    ]
    return _range(edges[bins[0]], edges[bins[-1] + 1]) + (f" (or {' or '.join(others)})" if others else "")


def _range(low: str | None, high: str | None) -> str:
    if low and high:
        return f"above {low} up to {high}"
    return f"above {low}" if low else f"up to {high}" if high else "is known"
