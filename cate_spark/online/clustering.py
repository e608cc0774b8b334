"""The cluster of a single record, as `Clustering.assign` gives it."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from cate_spark.data.column import Column
from cate_spark.model.clustering import MOST_DEVIATIONS, Clustering


class RecordClustering:
    """A model's clusters, prepared for one record at a time."""

    def __init__(self, clustering: Clustering, columns: Sequence[Column]) -> None:
        design, self._centres = clustering.design, clustering.centres
        self._half_norms = (self._centres**2).sum(axis=1) / 2
        scalings = zip(
            *(each.tolist() for each in (design.low, design.high, design.mean, design.scale)), strict=True
        )
        self._numbers = [
            (index, columns[index].specials, *scaling)
            for index, scaling in zip(design.numbers.tolist(), scalings, strict=True)
        ]
        self._indicators: dict[
            int, dict[float | None, int]
        ] = {}  # the feature, by column and value; None is empty
        marks = zip(design.indicated.tolist(), design.indicated_value.tolist(), strict=True)
        for feature, (index, value) in enumerate(marks, len(self._numbers)):
            self._indicators.setdefault(index, {})[None if math.isnan(value) else value] = feature
        self._zeros = [0.0] * len(design.indicated)

    def assign(self, values: Sequence[float]) -> int:
        """Returns the cluster whose centre is nearest to the record with these values."""
        if len(self._centres) == 1:
            return 0
        point = []
        for index, specials, low, high, mean, scale in self._numbers:
            value = values[index]
            scaled = (
                (min(max(value, low), high) - mean) / scale
                if value == value and value not in specials
                else 0.0
            )
            point.append(min(max(scaled, -MOST_DEVIATIONS), MOST_DEVIATIONS))
        point += self._zeros
        for index, features in self._indicators.items():
            if (
                feature := features.get(values[index] if values[index] == values[index] else None)
            ) is not None:
                point[feature] = 1.0
        return int(np.rint((self._centres.dot(point) - self._half_norms) * 1e9).argmax())
