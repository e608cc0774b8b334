"""Exact interventional TreeSHAP, straight from a forest's nodes, as the reference for reasons."""

from math import factorial

import numpy as np

from cate_spark.data.column import NOT_BOUGHT
from cate_spark.model.trees.forest import LEAF

# WEIGHT[a, b]: the share of orders in which one of a columns comes last of them, and before all of b others.
WEIGHT = np.array(
    [[factorial(a - 1) * factorial(b) / factorial(a + b) if a else 0 for b in range(33)] for a in range(33)]
)


def leaves_of(forest):
    """Each leaf's value, and for each column on its path the codes that lead there."""
    waiting = [(root, {}) for root in forest.roots]
    for node, allowed in waiting:
        if (column := forest.column[node]) == LEAF:
            yield forest.value[node], allowed
            continue
        left = np.unpackbits(forest.goes_left[node]).astype(bool)
        for child, codes in ((forest.left[node], left), (forest.right[node], ~left)):
            waiting.append((child, allowed | {column: allowed.get(column, True) & codes}))


def shap_values(forest, codes, reference):
    """[record, column], from codes [column, record]. The reference is shown only what each record holds."""
    values = np.zeros(codes.shape[::-1])
    for value, allowed in leaves_of(forest):
        if not allowed:
            continue
        own = np.array([allowed[c][codes[c]] for c in allowed]).T
        hidden = (codes[list(allowed)] == NOT_BOUGHT).T
        cases, case_of = np.unique(own + 2 * hidden, axis=0, return_inverse=True)
        others, counts = np.unique(
            np.array([allowed[c][reference[c]] for c in allowed]).T, axis=0, return_counts=True
        )
        ours = (cases % 2 == 1)[:, None]
        theirs = np.where(cases[:, None] >= 2, ours, others)
        only_ours, only_theirs = ours & ~theirs, theirs & ~ours
        a, b = only_ours.sum(axis=2), only_theirs.sum(axis=2)
        worth = value * (ours | theirs).all(axis=2) * counts / counts.sum()
        by_case = (
            only_ours * (worth * WEIGHT[a, b])[..., None] - only_theirs * (worth * WEIGHT[b, a])[..., None]
        )
        values[:, list(allowed)] += by_case.sum(axis=1)[case_of.ravel()]
    return values
