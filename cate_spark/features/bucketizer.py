"""How many of some sorted edges lie below each value: `np.searchsorted`, without its branches."""

from __future__ import annotations

import numpy as np

from cate_spark.arrays import Codes, Floats, Ints

_FEW_EDGES = 16  # up to here, comparing with each is quickest
_DROPPED_BITS = 17  # of a float32, which leaves its sign, its exponent and six bits of its mantissa


class Bucketizer:
    """The leading bits of a value's distance from the middle edge pick a bucket, which holds few edges.

    A table counts the edges in earlier buckets, and a short binary search those in the value's own.
    """

    def __init__(self, edges: Floats) -> None:
        self._edges, self._table = edges, None
        if len(edges) > _FEW_EDGES:
            self._middle = edges[len(edges) // 2]
            sizes = np.bincount(self._buckets(edges), minlength=1 << 32 - _DROPPED_BITS)
            # Negative distances have the upper half of the buckets, and in descending order.
            ascending = np.r_[len(sizes) - 1 : len(sizes) // 2 - 1 : -1, : len(sizes) // 2]
            self._table = np.empty(len(sizes), np.uint8)
            self._table[ascending] = np.cumsum(sizes[ascending]) - sizes[ascending]
            self._strides = [1 << power for power in reversed(range(int(sizes.max()).bit_length()))]
            self._edges = np.append(edges, np.full(2 * self._strides[0], np.inf))

    def edges_below(self, values: Floats) -> Codes:
        """Meaningless for NaN."""
        if self._table is None:
            below = np.zeros(len(values), np.uint8)
            for edge in self._edges:
                below += (values > edge).view(np.uint8)
            return below
        below = self._table.take(self._buckets(values), mode="wrap")
        for stride in self._strides:
            passed = values > self._edges[stride - 1 :].take(below, mode="wrap")
            below += passed.view(np.uint8) * np.uint8(stride)
        return below

    def _buckets(self, values: Floats) -> Ints:
        with np.errstate(over="ignore"):
            distances = (values - self._middle).astype(np.float32)
        distances += 0  # minus zero is zero
        return distances.view(np.uint32) >> _DROPPED_BITS
