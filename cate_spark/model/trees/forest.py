"""Boosted trees as a `Forest` of nodes, the choice of the kernel that scores them, and their Shapley values.

Trees read codes: the bin of each value, or NOT_BOUGHT where the column's product (a set of priced columns) was not
bought. `held` flags bought products, as [product, record]. The NumPy and numba kernels agree to the last bit. A Shapley
value is how far a column moves a record's output from that of the reference applicants, who are used for reason codes.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cache, cached_property, lru_cache
from typing import Protocol

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Codes, Flags, Floats, Ints, distinct_columns
from cate_spark.data.column import FREE, NOT_BOUGHT
from cate_spark.data.encoder import EncodedBatch
from cate_spark.model.trees.leaf_masks import LeafMasks, Splits

LEAF = -1
MAX_LEAVES = 32

_MOST_CODES_IN_A_WORD, _FEWEST_FOR_TWINS = 8, 256
_WORTH_COMPILING = 200_000_000  # records times trees; NumPy takes as long over them as numba does to start
_CACHED_CELLS = 16_000_000  # the most in all the cached Shapley tables together
# Gauss quadrature nodes. A Shapley value integrates over the chance that each other column takes the record's value.
_CHANCES = 0.5 + np.array([-0.5, 0.5]) / np.sqrt(3)
_TINY = 1e-9

_work_so_far = 0  # in this process, in records times trees


class TreeKernel(Protocol):
    """A way to add up the trees of one forest."""

    def sums(self, codes: Codes) -> Floats:
        """Returns the sums of the leaves as [output, record], from codes that are [column, record]."""


KernelKind = Callable[[Splits, Floats, int], TreeKernel]


@dataclass(frozen=True, eq=False)
class Forest:
    """Boosted trees, as arrays of all their nodes. A split sends a set of codes left, which may include NOT_BOUGHT."""

    roots: Ints  # [tree]; each tree's root node. Tree t adds to output t % outputs
    column: Ints  # [node], or LEAF
    goes_left: Codes  # [node, 32]: one bit per code, in the order of np.packbits
    left: Ints
    right: Ints
    value: Floats
    baseline: Floats  # [output]

    @classmethod
    def constant(cls, value: Floats) -> Forest:
        """Returns a forest that always gives `value`: its baseline, plus a single leaf of zero."""
        node = np.zeros(1, np.int32)
        return cls(node, node + LEAF, np.zeros((1, 32), np.uint8), node, node, np.zeros(1), value)

    def logits(self, batch: EncodedBatch, held: Flags, kernel: KernelKind | None = None) -> Floats:
        """Returns the logits as [record, output], from the free columns and the products in `held` alone."""
        twin = self._twins(batch, held)
        scored = np.flatnonzero(twin == np.arange(len(batch)))
        # Records that hold the same products share blocks, so that a block can skip what none of them holds.
        scored = scored[np.lexsort(np.packbits(held.take(scored, axis=1), axis=0))]
        kernel = kernel or kernel_for(len(scored) * len(self.roots))
        if kernel not in self._kernels:
            self._kernels[kernel] = kernel(*self.as_splits(), len(self.baseline))
        logits = np.empty((len(batch), len(self.baseline)))
        logits[scored] = self._kernels[kernel].sums(self._shown_codes(batch, held, scored)).T + self.baseline
        return logits.take(twin, axis=0)

    def summarise(self, batch: EncodedBatch, weights: Floats) -> Floats:
        """Returns the weighted share of the records that has each code, as [column, code]."""
        return np.array([np.bincount(*each, 256) for each in zip(batch.codes, weights, strict=True)])

    def contributions(self, batch: EncodedBatch, held: Flags, reference: Floats) -> Floats:
        """Returns Shapley values as [record, column]. `reference` is what `summarise` gives for the reference group."""
        contributions, used = np.zeros((len(batch), len(batch.columns))), self.used_columns
        if len(used):
            codes = self._shown_codes(batch, held, np.arange(len(batch)))
            contributions[:, used] = self.explainer(reference).of(codes)
        return contributions

    def explainer(self, reference: Floats) -> LeafContributions:
        """Returns the explainer of the used columns against this reference group. It is built only once."""
        if (key := hash(reference.tobytes())) not in self._explainers:
            self._explainers[key] = LeafContributions(*self.as_splits(), reference[self.used_columns])
        return self._explainers[key]

    def __getstate__(self) -> dict[str, object]:
        """Returns the fields without what is derived from them, as an executor may lack the driver's numba."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def _twins(self, batch: EncodedBatch, held: Flags) -> Ints:
        """Returns the index of each record's twin: one with the same codes, or itself. Only the twins need be scored.

        Records with no bought products differ only in their free columns, and there are often few such columns.
        """
        twin = np.arange(len(batch))
        free = [column for column in self.used_columns if batch.columns[column].product == FREE]
        bare = np.flatnonzero(~held.any(axis=0))
        if len(free) <= _MOST_CODES_IN_A_WORD and len(bare) >= _FEWEST_FOR_TWINS:
            words = np.zeros(len(bare), np.uint64)
            for column in free:
                words = words << np.uint64(8) | batch.codes[column].take(bare)
            pattern_of = pa.array(words).dictionary_encode().indices.to_numpy()
            example = np.empty(pattern_of.max() + 1, np.intp)
            example[pattern_of] = bare
            twin[bare] = example.take(pattern_of)
        return twin

    def _shown_codes(self, batch: EncodedBatch, held: Flags, records: Ints) -> Codes:
        """Returns the codes as [used column, record], with NOT_BOUGHT for what is not held."""
        hidden = (~held.take(records, axis=1)).view(np.uint8) * np.uint8(NOT_BOUGHT)
        codes = batch.codes[self.used_columns].take(records, axis=1)
        for own, column in zip(codes, self.used_columns, strict=True):
            if (product := batch.columns[column].product) != FREE:
                own |= hidden[product]
        return codes

    @cached_property
    def used_columns(self) -> Ints:
        return np.unique(self.column[self.column != LEAF])

    @cached_property
    def _kernels(self) -> dict[KernelKind, TreeKernel]:
        return {}

    @cached_property
    def _explainers(self) -> dict[int, LeafContributions]:
        """The explainers that have been built, by the hash of their reference applicants."""
        return {}

    def as_splits(self) -> tuple[Splits, Floats]:
        """Returns each tree as a sequence of splits on the used columns, and its values as [tree, leaf]."""
        trees = np.arange(len(self.roots))
        node_at = np.full((MAX_LEAVES, len(trees)), -1)  # [leaf so far, tree]
        node_at[0] = self.roots
        parents: list[Ints] = []
        nodes: list[Ints] = []
        while (open_leaves := (node_at >= 0) & (self.column[node_at] != LEAF)).any():
            growing, parent = open_leaves.any(axis=0), open_leaves.argmax(axis=0)
            node = node_at[parent, trees]
            # The child that takes code zero keeps the parent's place.
            children = [self.left[node], self.right[node]]
            stays, moves = np.where(self.goes_left[node, 0] >> 7, children, children[::-1])
            node_at[parent, trees] = np.where(growing, stays, node)
            node_at[len(nodes) + 1] = np.where(growing, moves, -1)
            parents.append(parent)
            nodes.append(np.where(growing, node, -1))

        split = np.array(nodes, np.intp).reshape(-1, len(trees))
        sides = np.unpackbits(self.goes_left[split], axis=2)
        moving = (sides != sides[:, :, :1]) & (split >= 0)[:, :, None]
        columns = np.searchsorted(self.used_columns, self.column[split])
        return Splits(np.array(parents, np.intp).reshape(split.shape), columns, moving), self.value[node_at.T]


def join_forests(forests: Sequence[Forest]) -> Forest:
    """Returns one forest whose logits are the sum of theirs."""
    starts = np.cumsum([0, *(len(forest.column) for forest in forests[:-1])], dtype=np.int32)
    arrays = {"baseline": np.sum([forest.baseline for forest in forests], axis=0)}
    for name in ("column", "goes_left", "value"):
        arrays[name] = np.concatenate([getattr(forest, name) for forest in forests])
    for name in ("roots", "left", "right"):  # these hold the numbers of nodes, which shift
        arrays[name] = np.concatenate([getattr(f, name) + s for f, s in zip(forests, starts, strict=True)])
    return Forest(**arrays)


def kernel_for(work: int) -> KernelKind:
    """Returns the kernel for this much work. A process turns to numba only once it has done enough to expect more."""
    global _work_so_far
    _work_so_far += work
    return (_work_so_far > _WORTH_COMPILING and compiled_kernel()) or LeafMasks


@cache
def compiled_kernel() -> KernelKind | None:
    """Returns the numba kernel, or None if numba is missing or switched off."""
    if os.environ.get("NUMBA_DISABLE_JIT") == "1":
        return None  # before the import, which alone takes 50 MB
    try:
        from cate_spark.model.trees.leaf_moves import IS_COMPILED, LeafMoves
    except ImportError:
        return None
    return LeafMoves if IS_COMPILED else None


class LeafContributions:
    """An explainer that gives one forest's approximate Shapley values, against one set of reference applicants.

    Exact TreeSHAP visits every leaf for every record. Here one table stores the expected Shapley values of a record
    in each leaf, computed once per set of bought columns. A second table corrects each column for the record's own
    code. So explaining a record takes one look-up per tree and one per column. Columns are taken to be independent.
    """

    def __init__(self, splits: Splits, values: Floats, reference: Floats) -> None:
        """Prepares trees whose `values` are [tree, leaf], against `reference` shares of [column, code]."""
        self._masks, self._columns = LeafMasks(splits, values, 1), len(reference)
        shares = reference + _TINY
        shares /= shares.sum(axis=1, keepdims=True)
        values = values[:, : len(splits.parent) + 1]
        self._shape = (*values.shape, self._columns)
        self._trees = [_Tree(splits, tree, values[tree], shares) for tree in range(len(values))]
        self._tables = lru_cache(max(1, _CACHED_CELLS // (values.size * self._columns)))(self._new_tables)

    def of(self, codes: Codes) -> Floats:
        """Returns the contributions as [record, column], from codes that are [column, record]."""
        sums = np.empty(codes.shape[::-1])
        patterns, pattern_of = distinct_columns(codes == NOT_BOUGHT)
        for number, hidden in enumerate(patterns):
            records = np.flatnonzero(pattern_of == number)
            by_leaf, by_code = self._tables(tuple(hidden.tolist()))
            own = codes.take(records, axis=1)
            total = np.take_along_axis(by_code, own.astype(np.intp), axis=1).T.astype(np.float32, order="C")
            for block, tree, leaves in self._masks.leaves(own):
                total[block] += by_leaf[tree].take(leaves, axis=0, mode="wrap")
            sums[records] = total
        return sums

    def of_one(self, codes: Sequence[int], leaves: Ints) -> Floats:
        """Returns one record's contributions, given its leaves as `LeafTable` numbers them."""
        by_leaf, by_code = self._tables(tuple([code == NOT_BOUGHT for code in codes]))
        terms = by_leaf.reshape(-1, self._columns).take(leaves, axis=0)
        terms[0] += by_code[np.arange(self._columns), codes].astype(np.float32)
        sums: Floats = terms.sum(axis=0)
        return sums

    def _new_tables(self, hidden: tuple[bool, ...]) -> tuple[np.ndarray, Floats]:
        """Returns Shapley values as [tree, leaf, column] and corrections as [column, code], given unbought columns."""
        by_leaf, by_code = np.zeros(self._shape, np.float32), np.zeros((self._columns, 256))
        for own, tree in zip(by_leaf, self._trees, strict=True):
            own[:, tree.columns], corrections = tree.tables(np.array(hidden)[tree.columns])
            by_code[tree.columns] += corrections
        return by_leaf, by_code


class _Tree:
    """One tree, with the chance that each of its columns lets a record pass to each leaf."""

    def __init__(self, splits: Splits, tree: int, values: Floats, shares: Floats) -> None:
        columns, allowed = _paths(splits, tree)
        self.columns, self._allowed, self._values = columns, np.packbits(allowed, axis=2), values
        masses = allowed * shares[columns, None]
        self._reference = masses.sum(axis=2)[:, None]  # [column, 1, leaf]: the chance of passing to that leaf
        both = masses @ allowed.transpose(0, 2, 1)
        # [column, own leaf, leaf]: the same for a record, of which only its own leaf is known.
        self._own = (both / self._reference.transpose(0, 2, 1).clip(_TINY**2)).astype(np.float32)

    def tables(self, hidden: Flags) -> tuple[Floats, Floats]:
        """Returns Shapley values as [leaf, column] and corrections as [column, code]. `hidden` columns are unbought."""
        allowed, shown = np.unpackbits(self._allowed, axis=2), ~hidden
        values = self._values * allowed[hidden, :, NOT_BOUGHT].all(axis=0)
        own, reference = self._own[shown], self._reference[shown]
        weights = np.mean([_of_others(t * own + (1 - t) * reference) for t in _CHANCES], axis=0) * values
        usual = _of_others(reference) * values
        by_leaf, by_code = np.zeros((len(hidden), len(values))), np.zeros((len(hidden), 256))
        by_leaf[shown] = (weights * (own - reference) - usual * own).sum(axis=2)
        by_code[shown] = (usual @ allowed[shown])[:, 0]
        return by_leaf.T, by_code


def _of_others(chances: Floats) -> Floats:
    """Returns, for each column, the product of the chances of all the other columns."""
    chances = chances.clip(_TINY**2)
    return chances.prod(axis=0) / chances


def _paths(splits: Splits, tree: int) -> tuple[Ints, Flags]:
    """Returns the tree's columns, and whether the path to each leaf admits each code, as [column, leaf, code]."""
    columns, places = np.unique(splits.column[:, tree], return_inverse=True)
    allowed = np.ones((len(columns), len(places) + 1, 256), bool)
    steps = zip(places, splits.parent[:, tree], splits.moving[:, tree], strict=True)
    for leaf, (place, parent, moving) in enumerate(steps, 1):
        allowed[:, leaf] = allowed[:, parent]
        allowed[place, leaf] &= moving
        allowed[place, parent] &= ~moving
    return columns, allowed
