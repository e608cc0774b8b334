"""Boosted trees: stored as nodes, and scored as sequences of splits.

The two ways to add up trees, which agree to the last bit, and the choice between them.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Protocol

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Codes, Flags, Floats, Ints
from cate_spark.data.column import FREE, NOT_BOUGHT
from cate_spark.data.encoder import Encoded
from cate_spark.model.trees.contributions import LeafContributions
from cate_spark.model.trees.leaf_masks import LeafMasks, Splits

_WORTH_COMPILING = 200_000_000  # records times trees; NumPy takes as long over them as numba does to start


class TreeKernel(Protocol):
    def sums(self, codes: Codes) -> Floats:
        """[output, record], from codes [column, record]."""


KernelKind = Callable[[Splits, Floats, int], TreeKernel]


@dataclass
class _Chooser:
    work_so_far: int = 0

    def __call__(self, work: int) -> KernelKind:
        """A process turns to numba, if it is installed, only once it has done enough to expect much more."""
        self.work_so_far += work
        return (self.work_so_far > _WORTH_COMPILING and compiled_kernel()) or LeafMasks


kernel_for = _Chooser()


@cache
def compiled_kernel() -> KernelKind | None:
    if os.environ.get("NUMBA_DISABLE_JIT") == "1":
        return None  # before the import, which alone takes 50 MB
    try:
        from cate_spark.model.trees.leaf_moves import IS_COMPILED, LeafMoves
    except ImportError:
        return None
    return LeafMoves if IS_COMPILED else None


LEAF = -1
MAX_LEAVES = 32

_MOST_CODES_IN_A_WORD, _FEWEST_FOR_TWINS = 8, 256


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

    @classmethod
    def constant(cls, value: Floats) -> Forest:
        """One tree of one leaf."""
        node = np.zeros(1, np.int32)
        return cls(node, node + LEAF, np.zeros((1, 32), np.uint8), node, node, np.zeros(1), value)

    def logits(self, batch: Encoded, held: Flags, kernel: KernelKind | None = None) -> Floats:
        twin = self._twins(batch, held)
        scored = np.flatnonzero(twin == np.arange(len(batch)))
        # Records that hold the same products share blocks, so that a block can skip what none of them holds.
        scored = scored[np.lexsort(np.packbits(held.take(scored, axis=1), axis=0))]
        kernel = kernel or kernel_for(len(scored) * len(self.roots))
        if kernel not in self._kernels:
            self._kernels[kernel] = kernel(*self._regrown(), len(self.baseline))
        logits = np.empty((len(batch), len(self.baseline)))
        logits[scored] = self._kernels[kernel].sums(self._shown_codes(batch, held, scored)).T + self.baseline
        return logits.take(twin, axis=0)

    def summarise(self, batch: Encoded, weights: Floats) -> Floats:
        """[column, code]: its share."""
        return np.array([np.bincount(*each, 256) for each in zip(batch.codes, weights, strict=True)])

    def contributions(self, batch: Encoded, held: Flags, reference: Floats) -> Floats:
        contributions, used = np.zeros((len(batch), len(batch.columns))), self._used_columns
        if len(used):
            if (key := hash(reference.tobytes())) not in self._explainers:
                self._explainers[key] = LeafContributions(*self._regrown(), reference[used])
            contributions[:, used] = self._explainers[key].of(
                self._shown_codes(batch, held, np.arange(len(batch)))
            )
        return contributions

    def __getstate__(self) -> dict[str, object]:
        """Without what is derived, because an executor may lack the driver's numba."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def _twins(self, batch: Encoded, held: Flags) -> Ints:
        """Returns, for each record, one that the trees cannot tell from it. Only such records need be scored.

        Records that hold nothing differ only in their free columns, and often there are few of those.
        """
        twin, free = (
            np.arange(len(batch)),
            [c for c in self._used_columns if batch.columns[c].product == FREE],
        )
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

    def _shown_codes(self, batch: Encoded, held: Flags, records: Ints) -> Codes:
        """[used column, record]"""
        hidden = (~held.take(records, axis=1)).view(np.uint8) * np.uint8(NOT_BOUGHT)
        codes = batch.codes[self._used_columns].take(records, axis=1)
        for own, column in zip(codes, self._used_columns, strict=True):
            if (product := batch.columns[column].product) != FREE:
                own |= hidden[product]
        return codes

    @cached_property
    def _used_columns(self) -> Ints:
        return np.unique(self.column[self.column != LEAF])

    @cached_property
    def _kernels(self) -> dict[KernelKind, TreeKernel]:
        """Derived on first use, and never stored."""
        return {}

    @cached_property
    def _explainers(self) -> dict[int, LeafContributions]:
        """Likewise, for each set of reference applicants."""
        return {}

    def _regrown(self) -> tuple[Splits, Floats]:
        """Each tree one split at a time, on the used columns; and the values of its leaves, [tree, leaf]."""
        trees = np.arange(len(self.roots))
        node_at = np.full((MAX_LEAVES, len(trees)), -1)  # [leaf so far, tree]
        node_at[0] = self.roots
        parents: list[Ints] = []
        nodes: list[Ints] = []
        while (open_leaves := (node_at >= 0) & (self.column[node_at] != LEAF)).any():
            growing, parent = open_leaves.any(axis=0), open_leaves.argmax(axis=0)
            node = node_at[parent, trees]
            # The child that takes code zero keeps the parent's place.
            stays, moves = np.where(
                self.goes_left[node, 0] >> 7,
                [self.left[node], self.right[node]],
                [self.right[node], self.left[node]],
            )
            node_at[parent, trees] = np.where(growing, stays, node)
            node_at[len(nodes) + 1] = np.where(growing, moves, -1)
            parents.append(parent)
            nodes.append(np.where(growing, node, -1))

        split = np.array(nodes, np.intp).reshape(-1, len(trees))
        sides = np.unpackbits(self.goes_left[split], axis=2)
        moving = (sides != sides[:, :, :1]) & (split >= 0)[:, :, None]
        columns = np.searchsorted(self._used_columns, self.column[split])
        return Splits(np.array(parents, np.intp).reshape(split.shape), columns, moving), self.value[node_at.T]


def join(forests: Sequence[Forest]) -> Forest:
    """One forest whose logits are the sum of theirs."""
    starts = np.cumsum([0, *(len(forest.column) for forest in forests[:-1])], dtype=np.int32)

    def chained(name: str, renumber: bool = False) -> np.ndarray:
        parts = [getattr(forest, name) for forest in forests]
        return np.concatenate([p + s for p, s in zip(parts, starts, strict=True)] if renumber else parts)

    return Forest(
        roots=chained("roots", renumber=True),
        column=chained("column"),
        goes_left=chained("goes_left"),
        left=chained("left", renumber=True),
        right=chained("right", renumber=True),
        value=chained("value"),
        baseline=np.sum([forest.baseline for forest in forests], axis=0),
    )
