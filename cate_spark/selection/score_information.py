"""How much each basket tells of the incumbent's score, by linear regression, which is quick enough to try many."""

from __future__ import annotations

import numpy as np

from cate_spark.arrays import Flags, Floats
from cate_spark.features.column import FREE
from cate_spark.features.design_matrix import DesignMatrix
from cate_spark.features.encoder import Encoded
from cate_spark.policy import Basket

_ROWS = 10_000
_RIDGE = 1e-3


class ScoreInformation:
    def __init__(self, batch: Encoded, scores: Floats, needed: Flags) -> None:
        batch, scores, self._needed = batch.take(slice(_ROWS)), scores[:_ROWS], needed
        if batch.points is None:
            design = DesignMatrix.fit(batch, range(len(batch.columns)))
            features = design.points(batch, batch.held).T
            self._owners = np.array([batch.columns[c].product for c in design.columns])
        else:
            features, self._owners = np.nan_to_num(batch.points), np.array([*range(len(needed)), FREE])
        self._covariances = np.atleast_2d(np.cov(np.vstack([features, scores]), bias=True))

    def information(self, basket: Basket) -> float:
        """The less spread is left, the more: disagreement is about in proportion to it."""
        known = np.flatnonzero(np.isin(self._owners, [*basket, FREE]))
        among, with_score = self._covariances[np.ix_(known, known)], self._covariances[known, -1]
        among = among + np.diag(_RIDGE * among.diagonal() + 1e-12)
        return -float(
            np.sqrt(max(self._covariances[-1, -1] - with_score @ np.linalg.solve(among, with_score), 0))
        )

    def informative(self) -> list[int]:
        return np.flatnonzero(self._needed).tolist()
