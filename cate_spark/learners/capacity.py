"""The capacities from which boosting chooses: how large and how free its trees are.

No one setting suits every table. Weak and noisy signal needs large leaves and a heavy penalty, while strong signal
with interactions needs small leaves, and trees that may combine any products (groups of paid columns).
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from cate_spark.data.sample import Sample
from cate_spark.learners.trees import TreeSettings

_LEAF_RECORDS, _L2 = 20, 10.0  # the fewest records in a cautious leaf and the L2 penalty, for a large table
# Claims are rare and noisy, so their trees are small, their leaves large, and a category's levels are shrunk.
_COUNT_LEAVES, _COUNT_LEAF_RECORDS, _COUNT_L2, _LEVEL_CLAIMS = 8, 200, 20.0, 20.0
_TEACHER_LEAVES, _SHALLOW_LEAVES = 15, 8
_UNMASKED_RATE, _LIGHT_RATE, _RANDOM_RATE = 0.6, 0.6, 1.5  # multiples of the learning rate
_COMPLETE_WEIGHT, _FEWER_BINS, _JITTER = 4.0, 63, 0.1


@dataclass(frozen=True)
class Capacity:
    """One candidate setting of the trees."""

    name: str
    masked: TreeSettings  # for masked copies of the records, as if there were one copy of each
    unmasked: TreeSettings  # for the records as they are
    rounds: int  # the most
    complete_weight: float = 1.0  # of a masked copy that shows every product
    bins: int = 256  # the most into which a number is cut
    jitter: float = (
        _JITTER  # how far the student's synthetic records lie from real ones, as a share of the bins
    )


def capacities(sample: Sample, leaves: int, rate: float, rounds: int) -> list[Capacity]:
    """Returns the candidates, the most cautious first. None has more than these leaves in a tree, or rounds."""
    size = len(sample)
    if sample.claims:
        leaf_rows = int(np.clip(size // 50, 2, _COUNT_LEAF_RECORDS))
        l2 = teacher_l2 = float(np.clip(sample.rarer_cases / 50, 1, _COUNT_L2))
        # Under the log link, a Newton step towards a far higher mean overshoots.
        base = TreeSettings(_COUNT_LEAVES, rate, leaf_rows, l2, level_prior=_LEVEL_CLAIMS, largest_step=1.0)
    else:
        leaf_rows = int(np.clip(size // 20, 2, _LEAF_RECORDS))
        l2, teacher_l2 = float(np.clip(size / 400, 1, _L2)), 1.0
        base = TreeSettings(leaves, rate, leaf_rows, l2)
    lighter = replace(base, leaf_rows=max(2, leaf_rows // 4), l2=max(1.0, l2 / 10))

    def of_few_products(name: str, trees: TreeSettings) -> Capacity:
        trees = replace(trees, leaves=min(leaves, trees.leaves, max(6, size // 160)))
        teacher = replace(trees, leaves=min(trees.leaves, _TEACHER_LEAVES), l2=min(trees.l2, teacher_l2))
        teacher = replace(teacher, learning_rate=_UNMASKED_RATE * rate, split_features=0.5)
        return Capacity(name, replace(trees, few_products=True), teacher, rounds, bins=_FEWER_BINS)

    def of_all_products(name: str, trees: TreeSettings) -> Capacity:
        teacher = replace(trees, learning_rate=_UNMASKED_RATE * trees.learning_rate)
        return Capacity(name, trees, teacher, rounds, _COMPLETE_WEIGHT)

    shallow = replace(lighter, leaves=min(leaves, _SHALLOW_LEAVES, base.leaves // 2 + 1), split_features=0.5)
    randomised = replace(lighter, leaves=leaves, learning_rate=_RANDOM_RATE * rate, random_thresholds=True)
    return [
        of_few_products("cautious", base),
        of_few_products("light", replace(lighter, learning_rate=_LIGHT_RATE * rate)),
        of_all_products("shallow", shallow),
        replace(of_all_products("randomised", randomised), jitter=0),  # it is smooth already
    ]
