"""The NumPy kernel that scores boosted trees. With a bit per record, one NumPy call splits thousands of records.

A leaf's mask says which records reach it, packed eight to a byte. At first all are in leaf 0; split k then moves some
of one leaf's records to leaf k + 1. There is no `if` per record, and a split costs a few ANDs and XORs.
A code is the bin of a record's value in one column, from 0 to 255. Code 255 marks paid data that was not bought.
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
    """The splits of all trees, in order. Smaller trees are padded with splits that move no record."""

    parent: Ints  # [split, tree]: the leaf that it divides
    column: Ints  # [split, tree]: the column that it tests
    moving: Flags  # [split, tree, code]: whether the code moves to the new leaf; code zero never does


class LeafMasks:
    """A forest, prepared for scoring. Its `values` are [tree, leaf], and tree t adds to output t % `outputs`."""

    def __init__(self, splits: Splits, values: Floats, outputs: int) -> None:
        self._parents, self._values, self._outputs = splits.parent, values, outputs
        self._sets = _CodeSets(splits.column.ravel(), splits.moving.reshape(-1, 256))
        self._set_of = self._sets.numbers.reshape(splits.parent.shape)

    def sums(self, codes: Codes) -> Floats:
        """Returns each record's summed leaf values as [output, record], from codes that are [column, record]."""
        sums = np.zeros((self._outputs, codes.shape[1]))
        for block, tree, leaves in self.leaves(codes):
            sums[tree % self._outputs, block] += self._values[tree].take(leaves, mode="wrap")
        return sums

    def leaves(self, codes: Codes) -> Iterator[tuple[slice, int, Codes]]:
        """Yields (slice of records, tree number, the leaf that each record reaches), for every block and tree."""
        for start in range(0, codes.shape[1], _BLOCK_RECORDS):
            block = slice(start, start + _BLOCK_RECORDS)
            size = codes[:, block].shape[1]
            members = self._sets.members(codes[:, block])
            for first in range(0, len(self._values), _BLOCK_TREES):
                masks = self._masks(members, slice(first, first + _BLOCK_TREES))
                for tree, leaves in enumerate(_leaf_numbers(masks, size), first):
                    yield block, tree, leaves

    def _masks(self, members: Codes, trees: slice) -> Codes:
        """Returns the masks as [leaf, tree, packed records]. Empty masks pad the leaves to a power of two."""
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

    A code is in a set if it is at or above an odd number of steps: the set {3, 4, 5} has the steps 3 and 6. Splits on
    thresholds, on categories and on "not bought" then all work alike, and can share their comparisons.
    """

    def __init__(self, columns: Ints, sets: Flags) -> None:
        owner, code = np.nonzero(np.diff(sets, axis=1, prepend=False))
        steps, step_of = np.unique(columns[owner].astype(np.int64) << 8 | code, return_inverse=True)
        self._steps = {
            column: (steps[steps >> 8 == column] & 0xFF).astype(np.uint8)[:, None]
            for column in np.unique(steps >> 8).tolist()
        }

        # Steps are numbered from 1. Step 0 is passed by no record, and pads the sets with few steps.
        sizes = np.bincount(owner, minlength=len(sets))
        padded = np.zeros((len(sets), sizes.max(initial=1)), np.intp)
        padded[owner, np.cumsum(sizes)[owner] - np.arange(len(owner)) - 1] = step_of + 1
        # Sorted by their last column first, the sets with the most steps come last.
        distinct, numbers = np.unique(padded[:, ::-1], axis=0, return_inverse=True)
        self.numbers = numbers.ravel()  # each set's index among the distinct sets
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
    """Returns leaf numbers as [tree, record]. Each pass finds one bit: whether the leaf is in the upper half."""
    numbers = np.zeros((masks.shape[1], records), np.uint8)
    while half := len(masks) // 2:
        masks, upper = masks[:half], masks[half:]
        masks |= upper
        numbers += numbers
        numbers += np.unpackbits(np.bitwise_or.reduce(upper), axis=1, count=records)
    return numbers
