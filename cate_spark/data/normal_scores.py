"""Features for a linear model in which each number is replaced by its rank, so that no outlier matters."""

from __future__ import annotations

import numpy as np
from scipy.special import ndtri

from cate_spark.data.encoder import EncodedBatch

_MOST_RANK_INDICATORS = 16  # per column


class NormalScores:
    """A fitted transform: each number's rank as a normal quantile, and indicators of categories, codes and blanks."""

    def __init__(self, batch: EncodedBatch, held_only: bool = False) -> None:
        """Learns the ranks. With `held_only`, a column that a record has not bought counts as average."""
        self._held_only = held_only
        self._features: list[tuple[int, np.ndarray]] = []  # a column, and the feature's value by its code
        for index, (column, shown) in enumerate(zip(batch.columns, self._shown(batch), strict=True)):
            counts = np.bincount(batch.codes[index, shown], minlength=256)
            is_level = (np.arange(256) <= len(column.specials)) | column.is_category
            levels = np.argsort(-counts * is_level, kind="stable")[:_MOST_RANK_INDICATORS]
            for level in levels[is_level[levels] & (counts[levels] > 0)]:
                mean = held_only * counts[level] / counts.sum()
                self._features.append((index, (np.arange(256) == level) - mean))
            if (counts := counts * ~is_level).any():
                ranks = (np.cumsum(counts) - counts / 2) / counts.sum()
                self._features.append((index, np.where(is_level, 0, ndtri(ranks.clip(0.005, 0.995)))))

    def of(self, batch: EncodedBatch) -> np.ndarray:
        """Returns the features of these records, as [record, feature]."""
        shown = self._shown(batch)
        return np.array([values[batch.codes[c]] * shown[c] for c, values in self._features], np.float32).T

    def _shown(self, batch: EncodedBatch) -> np.ndarray:
        """Returns which values count, as [column, record]: all or, with `held_only`, the free and the bought ones."""
        return batch.visible(batch.held) | (not self._held_only)
