"""Segments: a small decision tree that sorts records by the data in hand, so that each kind can buy something else.

A split tests one column's code (its bin), or the record's score so far. A policy's node that routes by segments has one
branch for each leaf. The tree reads only free columns, and those of the products on the path to its node.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cate_spark.arrays import Codes, Flags, Floats, Ints

SCORE = -1  # in place of a column's index, for a split on the score
CODES = 256  # how many codes a column can have


@dataclass(frozen=True)
class Segments:
    """A tree whose leaves are numbered from left to right. With no children, it is a single leaf."""

    column: int = SCORE
    codes: tuple[int, ...] = ()  # the column's codes that go left
    edge: float = 0.0  # in a split on the score, the highest score that goes left
    children: tuple[Segments, ...] = ()  # none, or the left one and the right one

    @cached_property
    def leaves(self) -> int:
        """The number of leaves."""
        return sum(child.leaves for child in self.children) or 1

    @cached_property
    def goes_left(self) -> Flags:
        """Whether each code of the column goes left."""
        return np.isin(np.arange(CODES), self.codes)

    def leaf_of(self, codes: Codes, records: Ints, scores: Floats) -> Ints:
        """Returns the leaf of each of `records`, which index the [column, record] `codes` and have these `scores`."""
        leaves = np.zeros(len(records), np.uint8)
        if self.children and len(records):
            is_score = self.column == SCORE
            left = scores <= self.edge if is_score else self.goes_left.take(codes[self.column].take(records))
            for child, side, first in zip(
                self.children, (left, ~left), (0, self.children[0].leaves), strict=True
            ):
                own = np.flatnonzero(side)
                leaves[own] = first + child.leaf_of(codes, records.take(own), scores.take(own))
        return leaves

    def leaf_of_one(self, codes: Sequence[int], score: float) -> int:
        """Returns the leaf of one record, which has these codes by column."""
        if not self.children:
            return 0
        left, right = self.children
        goes_left = score <= self.edge if self.column == SCORE else codes[self.column] in self.codes
        return left.leaf_of_one(codes, score) if goes_left else left.leaves + right.leaf_of_one(codes, score)

    def merged(self, key: Callable[[int], Hashable], first: int = 0) -> tuple[Segments, list[list[int]]]:
        """Returns the tree with each subtree whose leaves have one `key` made a leaf, and each new leaf's old ones."""
        own = list(range(first, first + self.leaves))
        if len(set(map(key, own))) == 1:
            return Segments(), [own]
        left, of_left = self.children[0].merged(key, first)
        right, of_right = self.children[1].merged(key, first + self.children[0].leaves)
        return replace(self, children=(left, right)), of_left + of_right

    def paths(self) -> Iterator[tuple[tuple[Segments, bool], ...]]:
        """Yields the path to each leaf: the splits on the way, each with whether the path goes left there."""
        if not self.children:
            yield ()
        for child, is_left in zip(self.children, (True, False), strict=False):
            yield from (((self, is_left), *path) for path in child.paths())
