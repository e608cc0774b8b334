"""The detection of special codes in a numeric column, such as -9 or 999 for "no record" or "not asked"."""

from __future__ import annotations

import re

import numpy as np

from cate_spark.arrays import Floats, Ints

_MOST_CODES = 4  # at either end
_NINES = re.compile(r"-?9+[6-9]")


def special_codes(values: Floats) -> tuple[int, ...]:
    """Returns the whole numbers at either end of the values that sit so far apart as to look like codes."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    high = _apart_at_the_top(distinct, counts)
    distinct, counts = distinct[: len(distinct) - len(high)], counts[: len(distinct) - len(high)]
    apart_at_the_bottom = [-code for code in _apart_at_the_top(-distinct[::-1], counts[::-1])]
    low = _few_negatives(distinct, counts) or apart_at_the_bottom
    return tuple(sorted(map(int, [*low, *high])))


def _few_negatives(distinct: Floats, counts: Ints) -> list[float]:
    """Returns codes such as -9 and -7 among counts. A scale that merely crosses zero has as many steps each side."""
    codes = distinct[distinct < 0]
    if not 0 < len(codes) <= min(_MOST_CODES, len(distinct) - 2) or (codes % 1).any():
        return []
    leaves_a_gap = (codes[-1] < -2 and codes[0] < -distinct[-1]) or len(distinct) > 4 * len(codes)
    return codes.tolist() if leaves_a_gap and counts[: len(codes)].max() > 1 else []


def _apart_at_the_top(distinct: Floats, counts: Ints) -> list[float]:
    """Returns any nines that are a clear step above the rest, or much repeated numbers far above it."""
    for size in range(min(_MOST_CODES, len(distinct) - 3), 0, -1):
        rest, codes = distinct[:-size], distinct[-size:]
        if (codes % 1).any() or (codes <= 0).any():
            continue
        gap, span = codes[0] - rest[-1], rest[-1] - rest[0]
        nines = all(_NINES.fullmatch(f"{code:.0f}") for code in codes)
        if nines and gap > max(span / 10, 2) and (counts[-size:].sum() > 1 or gap > 3 * span):
            return codes.tolist()
        if gap > 3 * span and len(rest) >= 10 and counts[-size:].min() >= max(5, counts.sum() / 500):
            return codes.tolist()
    return []
