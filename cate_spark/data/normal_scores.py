"""Features for a linear model in which each number is replaced by its rank, so that no outlier matters."""

from __future__ import annotations

import numpy as np
from scipy.special import ndtri

from cate_spark.data.encoder import EncodedBatch

_MOST_RANK_INDICATORS = 16  # per column


class NormalScores:
    """A fitted transform: ranks as normal quantiles, plus one-hot categories, special values (like -9) and blanks."""

    def __init__(self, batch: EncodedBatch, held_only: bool = False) -> None:
        """Learns the ranks. With `held_only`, paid columns not bought for a record give features of 0, the mean."""
        self._held_only = held_only
        self._features: list[tuple[int, np.ndarray]] = []  # column index, and the feature's value by bin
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
        """Returns a [column, record] mask of the values to use: all, or with `held_only` the free and bought ones."""
        return batch.visible(batch.held) | (not self._held_only)
