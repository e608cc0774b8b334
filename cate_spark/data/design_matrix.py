"""The design matrix, which turns records into numeric features for KMeans, logistic regression and the SVM."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.data.encoder import EncodedBatch

_MOST_INDICATORS = 30  # per column
_FENCE = 20  # typical deviations from the median, beyond which a value is clipped


@dataclass(frozen=True, eq=False)
class DesignMatrix:
    """The recipe for the features: standardised numbers, one-hot indicators, and flags for which data was bought."""

    numbers: Ints  # the indices of the numeric columns; the next four arrays clip and standardise them
    low: Floats
    high: Floats
    mean: Floats
    scale: Floats
    indicated: Ints  # each indicator's column index
    indicated_value: Floats  # the value that it marks: a category, a special code, or NaN for empty
    flagged: Ints  # the products (sets of priced columns) that get a flag for being held, that is, bought

    @classmethod
    def fit(cls, batch: EncodedBatch, columns: Iterable[int], flagged: Iterable[int] = ()) -> DesignMatrix:
        """Returns the recipe for these columns of the batch, with a flag for each of the `flagged` products."""
        numbers, scalings = [], []
        indicators: list[tuple[int, float]] = []
        visible = batch.visible(batch.held)
        for index in columns:
            values = batch.values[index, visible[index]]
            is_quantity = batch.columns[index].is_quantity(values)
            if scaling := _robust_scaling(values[is_quantity], batch.columns[index].limits):
                numbers.append(index)
                scalings.append(scaling)
            levels, counts = np.unique(values[~is_quantity], return_counts=True)
            common = levels[np.argsort(-counts, kind="stable")[:_MOST_INDICATORS]]
            indicators += [(index, level) for level in common]
        low, high, mean, scale = np.array(scalings).reshape(-1, 4).T
        indicated, indicated_value = np.array(indicators).reshape(-1, 2).T
        scaled, flags = np.array(numbers, np.intp), np.array(list(flagged), np.intp)
        return cls(scaled, low, high, mean, scale, indicated.astype(np.intp), indicated_value, flags)

    @property
    def width(self) -> int:
        return len(self.numbers) + len(self.indicated) + len(self.flagged)

    @property
    def columns(self) -> Ints:
        """The index of the column behind each feature, except for the product flags, which come last."""
        return np.concatenate([self.numbers, self.indicated])

    def points(self, batch: EncodedBatch, held: Flags) -> Floats:
        """Returns the features as [record, feature]. An empty or unbought (not `held`) number is set to its mean."""
        visible = batch.visible(held)
        features = np.empty((self.width, len(batch)))
        for row, index in enumerate(self.numbers):
            values = batch.values[index]
            scaled = (np.clip(values, self.low[row], self.high[row]) - self.mean[row]) / self.scale[row]
            features[row] = np.where(batch.columns[index].is_quantity(values) & visible[index], scaled, 0)
        indicators = zip(self.indicated, self.indicated_value, strict=True)
        for row, (index, value) in enumerate(indicators, len(self.numbers)):
            values = batch.values[index]
            features[row] = (np.isnan(values) if np.isnan(value) else values == value) & visible[index]
        features[self.width - len(self.flagged) :] = held[self.flagged]
        return features.T


def _robust_scaling(values: Floats, limits: tuple[float, float]) -> list[float] | None:
    """Returns [low clip, high clip, mean, standard deviation], which no outlier can move, or None for a constant."""
    if not len(values) or values.min() == values.max():
        return None
    median = np.median(values)
    reach = _FENCE * np.median(np.abs(values[values != median] - median))
    low, high = np.clip([median - reach, median + reach], *limits)
    clipped = np.clip(values, low, high)
    return [low, high, clipped.mean(), clipped.std()] if np.ptp(clipped) else None
