"""Contingency tables of binned columns, from which the purchases for each cluster of records are chosen.

Adding the tables of two sets of records gives the table of their union, so workers can count their parts separately.
"""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from cate_spark.arrays import Codes, Floats, Ints
from cate_spark.data.claims import SLICES_PER_CLAIM

_PACK_BINS = 128  # the most codes in a pack of columns, so that two packs' table fits the processor's cache
_BUFFER_BYTES = 48 << 20


@dataclass(frozen=True, eq=False)
class Counts:
    """A table of how often each pair of bins occurs together in each class. Bins are numbered across all columns."""

    bins: Ints  # [column]: its number of bins
    upper: Ints  # [class, pair of bins]: a symmetric table's upper triangle; floats if records have weights
    # If the label is a count: the time on risk, in any unit, and then the claims, both as in `upper`.
    claims: Floats | None = field(default=None, kw_only=True)

    def __add__(self, other: Counts) -> Counts:
        claims = None if self.claims is None or other.claims is None else self.claims + other.claims
        return Counts(self.bins, _as_int64_unless_float(self.upper) + other.upper, claims=claims)

    def of_claims(self) -> Counts:
        """Returns the table of claims as one of two classes: short slices of time on risk, and claims.

        As the slices get shorter, a column's mutual information with these classes tends to its gain in Poisson log
        likelihood. So the mathematics of classes serves counts too, and no record's time on risk is ignored.
        """
        assert self.claims is not None
        time, claims = Counts(self.bins, self.claims).class_sizes
        return Counts(self.bins, self.claims * [[SLICES_PER_CLAIM * max(claims, 1) / time], [1]])

    @property
    def records(self) -> float:
        return self.class_sizes.sum()

    @cached_property
    def starts(self) -> Ints:
        """The position of each column's first bin."""
        return np.cumsum(self.bins) - self.bins

    @cached_property
    def singles(self) -> Ints:
        """The number of records in each bin, as [class, bin]."""
        every_bin = np.arange(self.bins.sum())
        return self._cells(every_bin, every_bin)

    @property
    def class_sizes(self) -> Ints:
        return self.singles[:, : self.bins[0]].sum(axis=1)

    def pairs(self, column: int) -> Ints:
        """Returns the joint counts of one column with all, as [class, bin of this column, bin of any column]."""
        own_bins = self.starts[column] + np.arange(self.bins[column])
        return self._cells(own_bins[:, None], np.arange(self.bins.sum()))

    def to_bytes(self) -> bytes:
        buffer = io.BytesIO()
        narrowest = np.min_scalar_type(self.upper.max()) if self.upper.dtype.kind != "f" else float
        np.savez(
            buffer, self.bins, self.upper.astype(narrowest), *([] if self.claims is None else [self.claims])
        )
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> Counts:
        bins, upper, *claims = np.load(io.BytesIO(data)).values()
        return cls(bins, upper, claims=claims[0] if claims else None)

    def _cells(self, one: Ints, other: Ints) -> Ints:
        """Returns the joint counts of the bins `one` and `other`, as [class, *their broadcast shape]."""
        row, column = np.minimum(one, other), np.maximum(one, other)
        return _as_int64_unless_float(self.upper[:, row * self.bins.sum() - row * (row + 1) // 2 + column])


class PairCounter:
    """A counter that turns a stream of binned records into one Counts for each cluster.

    Neighbouring columns are packed into one code, so that a single `bincount` counts several pairs of
    columns. That pays only on long runs of one cluster and class, hence the buffer.
    """

    def __init__(self, bins: Sequence[int], classes: int) -> None:
        self._bins = np.array(bins)
        self._classes = classes
        self._packs = list(_pack(bins))
        self._unpackers = [_unpacker(self._bins[pack]) for pack in self._packs]
        self._buffer: dict[tuple[int, int], list[Codes]] = {}  # by cluster and class
        self._weights: dict[tuple[int, int], list[Floats]] = {}
        self._buffered_bytes = 0

    @property
    def is_full(self) -> bool:
        return self._buffered_bytes >= _BUFFER_BYTES

    def add(self, codes: Codes, clusters: Ints, labels: Ints, weights: Floats | None = None) -> None:
        """Buffers records. `codes` has bin numbers as [column, record]. Either all calls give weights, or none does."""
        packed = np.zeros((len(self._packs), codes.shape[1]), np.uint8)
        for row, pack in zip(packed, self._packs, strict=True):
            for column in pack:
                row *= np.uint8(self._bins[column])
                row += codes[column]
        groups = clusters * self._classes + labels
        for group in np.flatnonzero(np.bincount(groups)).tolist():
            members, key = np.flatnonzero(groups == group), divmod(group, self._classes)
            self._buffer.setdefault(key, []).append(packed.take(members, axis=1))
            if weights is not None:
                self._weights.setdefault(key, []).append(weights[members])
        self._buffered_bytes += packed.nbytes

    def drain(self) -> Iterator[tuple[int, Counts]]:
        """Yields each cluster with its counts since the last call, and empties the buffer."""
        buffer, self._buffer, self._buffered_bytes = self._buffer, {}, 0
        weights, self._weights = self._weights, {}
        in_triangle = np.triu(np.ones((self._bins.sum(),) * 2, bool))
        for cluster in sorted({cluster for cluster, _ in buffer}):
            upper = np.zeros((self._classes, in_triangle.sum()), float if weights else np.uint32)
            for label in range(self._classes):
                if (key := (cluster, label)) in buffer:
                    own = np.concatenate(weights[key]) if weights else None
                    upper[label] = self._count(np.hstack(buffer.pop(key)), own)[in_triangle]
            yield cluster, Counts(self._bins, upper)

    def _count(self, packed: Codes, weights: Floats | None) -> np.ndarray:
        """Returns the joint counts of these packed records as [bin, bin]. Only the upper triangle is complete."""
        ends = np.cumsum([unpacker.shape[1] for unpacker in self._unpackers])
        spans = [slice(end - u.shape[1], end) for end, u in zip(ends, self._unpackers, strict=True)]
        table = np.zeros((ends[-1], ends[-1]))
        for first, left in enumerate(self._unpackers):
            shifted = packed[first].astype(np.uint16) << 8
            for second, right in enumerate(self._unpackers[first:], first):
                joint = np.bincount(shifted | packed[second], weights, minlength=len(left) << 8)
                table[spans[first], spans[second]] = left.T @ joint.reshape(-1, 256)[:, : len(right)] @ right
        return table


def _as_int64_unless_float(cells: np.ndarray) -> np.ndarray:
    return cells if cells.dtype.kind == "f" else cells.astype(np.int64)


def _pack(bins: Sequence[int]) -> Iterator[list[int]]:
    """Yields runs of neighbouring columns whose bins, taken together, fit in one code."""
    pack: list[int] = []
    size = 1
    for column, count in enumerate(bins):
        if pack and size * count > _PACK_BINS:
            yield pack
            pack, size = [], 1
        pack.append(column)
        size *= count
    yield pack


def _unpacker(bins: Ints) -> np.ndarray:
    """Returns a 0/1 matrix of [packed code, bin], whose rows mark the bin that the code stands for in each column."""
    codes = np.unravel_index(np.arange(bins.prod()), tuple(bins))
    return np.hstack([np.eye(count)[code] for count, code in zip(bins, codes, strict=True)])
