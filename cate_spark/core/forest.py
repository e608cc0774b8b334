"""Boosted trees, scored by leaf bit masks (the idea of QuickScorer, Lucchese et al., SIGIR 2015).

Each bin of each column rules out some leaves of every tree. ANDing the masks that a record's bins pick
leaves, as the highest set bit of each tree, the leaf that a walk from the root would have reached.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from cate_spark.core.arrays import Codes, Flags, Floats, Ints
from cate_spark.core.column import FREE, NOT_BOUGHT, Column
from cate_spark.core.encoder import Encoded

LEAF = -1
MAX_LEAVES = 32
_BLOCK_BYTES = 1 << 17  # a block's masks stay in the processor's cache
_EXPONENT_BIAS = 1023


@dataclass(frozen=True, eq=False)
class Forest:
    """The nodes of all trees. A split sends a set of its column's fine codes left, NOT_BOUGHT included."""

    roots: Ints  # [tree]; the trees take the outputs in turn
    column: Ints  # [node], or LEAF
    goes_left: Codes  # [node, 32]: one bit per code, in the order of np.packbits
    left: Ints
    right: Ints
    value: Floats
    baseline: Floats  # [output]
    _compiled: list[LeafMasks] = field(default_factory=list, init=False, repr=False)

    def logits(self, batch: Encoded, held: Flags) -> Floats:
        if not self._compiled:
            self._compiled.append(LeafMasks(self, batch.columns))
        return self._compiled[0].sums(batch.codes, held) + self.baseline


class LeafMasks:
    """The fast form of a forest, derived on first use and never stored."""

    def __init__(self, forest: Forest, columns: tuple[Column, ...]) -> None:
        trees = len(forest.roots)
        self._outputs = len(forest.baseline)
        self._values = np.zeros((trees, MAX_LEAVES))
        used = np.unique(forest.column[forest.column != LEAF]).tolist()
        masks = {column: np.full((trees, 256), 2**MAX_LEAVES - 1, np.uint32) for column in used}
        goes_right = np.unpackbits(forest.goes_left, axis=1) == 0

        def number_leaves(tree: int, node: int, first: int) -> int:
            """Numbers the leaves from right to left, and returns the next free number."""
            if forest.column[node] == LEAF:
                self._values[tree, first] = forest.value[node]
                return first + 1
            middle = number_leaves(tree, forest.right[node], first)
            end = number_leaves(tree, forest.left[node], middle)
            masks[forest.column[node]][tree, goes_right[node]] &= ~np.uint32((1 << end) - (1 << middle))
            return end

        leaves = np.array([number_leaves(tree, root, 0) for tree, root in enumerate(forest.roots)], np.int64)
        mask_type = np.uint16 if leaves.max(initial=0) <= 16 else np.uint32
        self._all_leaves = ((1 << leaves) - 1).astype(mask_type)
        self._tables = {c: np.ascontiguousarray(table.T, mask_type) for c, table in masks.items()}
        self._columns_of: dict[int, list[int]] = {}
        for column in used:
            self._columns_of.setdefault(columns[column].product, []).append(column)
        self._not_bought = {
            product: np.bitwise_and.reduce([self._tables[column][NOT_BOUGHT] for column in own])
            for product, own in self._columns_of.items()
        }
        self._value_offsets = np.arange(trees) * MAX_LEAVES - _EXPONENT_BIAS
        self._block = max(32, _BLOCK_BYTES // max(1, self._all_leaves.nbytes))

    def sums(self, codes: Codes, held: Flags) -> Floats:
        # Records that hold the same products share blocks, so that a block can skip what none of them holds.
        priced = [product for product in self._columns_of if product != FREE]
        order = np.lexsort(np.packbits(held[priced], axis=0)) if priced else np.arange(codes.shape[1])
        codes, held = codes.take(order, axis=1), held.take(order, axis=1)
        for product in priced:
            codes[self._columns_of[product]] |= (~held[product]).view(np.uint8) * np.uint8(NOT_BOUGHT)
        sums = np.empty((len(order), self._outputs))
        for start in range(0, len(order), self._block):
            block = slice(start, start + self._block)
            sums[order[block]] = self._leaf_sums(self._masks(codes[:, block], held[:, block]))
        return sums

    def _masks(self, codes: Codes, held: Flags) -> Ints:
        shared: Ints = self._all_leaves.copy()
        varying = []
        for product, own in self._columns_of.items():
            if product == FREE or held[product].any():
                varying += own
            else:
                shared &= self._not_bought[product]
        masks = np.tile(shared, (codes.shape[1], 1))
        for column in varying:
            masks &= self._tables[column].take(codes[column], axis=0)
        return masks

    def _leaf_sums(self, masks: Ints) -> Floats:
        # A float's exponent is the position of its highest bit.
        leaves = masks.astype(np.float64).view(np.int64)
        leaves >>= 52
        leaves += self._value_offsets
        return self._values.take(leaves).reshape(len(masks), -1, self._outputs).sum(axis=1)
