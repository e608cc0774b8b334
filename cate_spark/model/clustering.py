"""Clusters of records by their free (unpriced) columns. MLlib's KMeans finds the centres; NumPy assigns the records."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cate_spark.arrays import Floats, Ints
from cate_spark.data.column import FREE
from cate_spark.data.design_matrix import DesignMatrix
from cate_spark.data.encoder import EncodedBatch
from cate_spark.data.privacy import FEWEST_IN_MODEL

MOST_DEVIATIONS = 3.0  # standardised features are clipped to this, so that no rare flag gets its own cluster
_BLOCK_RECORDS = 2048  # records assigned at a time, so that their distances stay in the processor's cache


@dataclass(frozen=True, eq=False)
class Clustering:
    """The centres of the clusters, and the `design` that turns a record's columns into standardised features."""

    design: DesignMatrix
    centres: Floats  # [cluster, feature]

    @classmethod
    def single(cls, batch: EncodedBatch) -> Clustering:
        """Returns a clustering with one cluster, whose features are fitted to the batch's free columns."""
        free = [index for index, column in enumerate(batch.columns) if column.product == FREE]
        design = DesignMatrix.fit(batch, free)
        return cls(design, np.zeros((1, design.width)))

    def __len__(self) -> int:
        return len(self.centres)

    def points(self, batch: EncodedBatch) -> Floats:
        """Returns the records' clipped features, as [record, feature]."""
        return np.clip(self.design.points(batch, batch.held), -MOST_DEVIATIONS, MOST_DEVIATIONS)

    def assign(self, batch: EncodedBatch) -> Ints:
        """Returns the cluster whose centre is nearest to each record."""
        if len(self) == 1:
            return np.zeros(len(batch), np.intp)
        points, clusters = self.points(batch), np.empty(len(batch), np.intp)
        for start in range(0, len(batch), _BLOCK_RECORDS):
            block = slice(start, start + _BLOCK_RECORDS)
            closeness = points[block] @ self.centres.T - (self.centres**2).sum(axis=1) / 2
            # Rounded, so that ties break the same way at any batch size, which changes BLAS's order of summing.
            clusters[block] = np.rint(closeness * 1e9).argmax(axis=1)
        return clusters

    def around(self, centres: Floats, batch: EncodedBatch) -> Clustering:
        """Returns a clustering with these centres, largest cluster first. For privacy, tiny clusters are dropped."""
        centres = np.unique(centres.round(9), axis=0)
        sizes = np.bincount(Clustering(self.design, centres).assign(batch), minlength=len(centres))
        kept = centres[sizes >= min(FEWEST_IN_MODEL, sizes.max())]
        sizes = np.bincount(Clustering(self.design, kept).assign(batch), minlength=len(kept))
        return Clustering(self.design, kept[np.argsort(-sizes, kind="stable")])
