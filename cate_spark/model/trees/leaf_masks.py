"""The NumPy kernel for boosted trees. It keeps a bit per record, so one call takes thousands through a split.

A leaf's mask says which records reach it. At first all are in leaf 0; split k then moves some of one leaf's
records to leaf k + 1. No record ever branches, and the cost is that of a few ANDs and XORs per split.
A code is the bin of a record's value in one column, from 0 to 255.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cate_spark.arrays import Codes, Flags, Floats, Ints
from cate_spark.data.column import NOT_BOUGHT

_BLOCK_RECORDS, _BLOCK_TREES = 4096, 64  # a block's masks stay in the processor's cache
_EVERYONE = 0xFF


@dataclass(frozen=True, eq=False)
class Splits:
    """The splits of all trees, in order. A tree with fewer than others is padded with some that move nobody."""

    parent: Ints  # [split, tree]: the leaf that it divides
    column: Ints
    moving: Flags  # [split, tree, code]; code zero never moves


class LeafMasks:
    """A forest, prepared for scoring. Its `values` are [tree, leaf], and tree t adds to output t % `outputs`."""

    def __init__(self, splits: Splits, values: Floats, outputs: int) -> None:
        self._parents, self._values, self._outputs = splits.parent, values, outputs
        self._sets = _CodeSets(splits.column.ravel(), splits.moving.reshape(-1, 256))
        self._set_of = self._sets.numbers.reshape(splits.parent.shape)

    def sums(self, codes: Codes) -> Floats:
        """Returns the sums of the leaves as [output, record], from codes that are [column, record]."""
        sums = np.zeros((self._outputs, codes.shape[1]))
        for block, tree, leaves in self.leaves(codes):
            sums[tree % self._outputs, block] += self._values[tree].take(leaves, mode="wrap")
        return sums

    def leaves(self, codes: Codes) -> Iterator[tuple[slice, int, Codes]]:
        """Yields a block of the records, a tree, and the leaves that they reach in it, for every such pair."""
        for start in range(0, codes.shape[1], _BLOCK_RECORDS):
            block = slice(start, start + _BLOCK_RECORDS)
            size = codes[:, block].shape[1]
            members = self._sets.members(codes[:, block])
            for first in range(0, len(self._values), _BLOCK_TREES):
                masks = self._masks(members, slice(first, first + _BLOCK_TREES))
                for tree, leaves in enumerate(_leaf_numbers(masks, size), first):
                    yield block, tree, leaves

    def _masks(self, members: Codes, trees: slice) -> Codes:
        """Returns the masks as [leaf, tree, packed records], with a power of two of leaves."""
        splits, count = self._parents[:, trees].shape
        masks = np.zeros((1 << splits.bit_length(), count, members.shape[1]), np.uint8)
        masks[0] = _EVERYONE
        members.take(self._set_of[:, trees], axis=0, out=masks[1 : splits + 1], mode="wrap")
        rows = masks.reshape(-1, members.shape[1])
        parent_rows = self._parents[:, trees] * count + np.arange(count)
        for moved, parents in zip(masks[1:], parent_rows, strict=False):
            reached = rows.take(parents, axis=0)
            moved &= reached
            reached ^= moved
            rows[parents] = reached
        return masks


class _CodeSets:
    """The sets of codes that the splits move, each stored as its steps: the codes at which membership changes.

    A code is in a set if it is at or above an odd number of steps. Thresholds, categories and "not bought" are then all
    alike, and splits share their comparisons.
    """

    def __init__(self, columns: Ints, sets: Flags) -> None:
        owner, code = np.nonzero(np.diff(sets, axis=1, prepend=False))
        steps, step_of = np.unique(columns[owner].astype(np.int64) << 8 | code, return_inverse=True)
        self._steps = {
            column: (steps[steps >> 8 == column] & 0xFF).astype(np.uint8)[:, None]
            for column in np.unique(steps >> 8).tolist()
        }

        # Steps are numbered from 1. Row 0 is nobody, and pads the sets with few steps.
        sizes = np.bincount(owner, minlength=len(sets))
        padded = np.zeros((len(sets), sizes.max(initial=1)), np.intp)
        padded[owner, np.cumsum(sizes)[owner] - np.arange(len(owner)) - 1] = step_of + 1
        # Sorted by their last column first, the sets with the most steps come last.
        distinct, numbers = np.unique(padded[:, ::-1], axis=0, return_inverse=True)
        self.numbers = numbers.ravel()  # of each set among the distinct ones
        self._first, *later = distinct.T[::-1]
        self._later = [np.trim_zeros(steps, "f") for steps in later]
        self._rows = len(steps) + 1

    def members(self, codes: Codes) -> Codes:
        """Returns which records are in each set, as [distinct set, packed records]."""
        passed = np.zeros((self._rows, (codes.shape[1] + 7) // 8), np.uint8)
        nobody_holds = codes.min(axis=1) == NOT_BOUGHT
        end = 1
        for column, steps in self._steps.items():
            own, end = slice(end, end + len(steps)), end + len(steps)
            passed[own] = _EVERYONE if nobody_holds[column] else np.packbits(codes[column] >= steps, axis=1)
        members: Codes = np.take(passed, self._first, axis=0)
        for numbers in self._later:
            members[-len(numbers) :] ^= np.take(passed, numbers, axis=0)
        return members


def _leaf_numbers(masks: Codes, records: int) -> Codes:
    """Returns the leaves as [tree, record]. Each bit, from the highest, is set in the upper half of the masks."""
    numbers = np.zeros((masks.shape[1], records), np.uint8)
    while half := len(masks) // 2:
        masks, upper = masks[:half], masks[half:]
        masks |= upper
        numbers += numbers
        numbers += np.unpackbits(np.bitwise_or.reduce(upper), axis=1, count=records)
    return numbers
