"""The numba kernel that scores boosted trees, in branch-free loops that compile to vector instructions.

Every record starts in leaf 0 of a tree, and one byte holds its current leaf. A move sends a leaf's records to a new
leaf if their code (bin number) in one column is in a range. A split takes one move per range, nearly always just one.
"""

from __future__ import annotations

import numpy as np
from numba import njit
from numba.extending import is_jitted

from cate_spark.arrays import Codes, Floats, Ints
from cate_spark.model.trees.leaf_masks import Splits

_BLOCK_RECORDS = 2048


class LeafMoves:
    """A forest as a list of moves. Leaf `values` are [tree, leaf], and tree t adds to output t % `outputs`."""

    def __init__(self, splits: Splits, values: Floats, outputs: int) -> None:
        self._values, self._outputs = np.ascontiguousarray(values), outputs
        steps = np.diff(splits.moving.transpose(1, 0, 2), axis=2, prepend=False, append=False)
        tree, split, code = np.nonzero(steps)
        tree, split, lowest, highest = tree[::2], split[::2], code[::2], code[1::2] - 1
        self._columns = splits.column[split, tree].astype(np.intp)
        moves = [splits.parent[split, tree], split + 1, lowest, highest - lowest]
        self._moves = np.column_stack(moves).astype(np.uint8)
        self._first_moves = np.searchsorted(tree, np.arange(len(values) + 1))

    def sums(self, codes: Codes) -> Floats:
        """Returns each record's leaf values summed over the trees, as [output, record]. `codes` is [column, record]."""
        sums = np.zeros((self._outputs, codes.shape[1]))
        _add_leaves(sums, codes, self._first_moves, self._columns, self._moves, self._values)
        return sums


@njit(nogil=True)
def _add_leaves(
    sums: Floats, codes: Codes, first_moves: Ints, columns: Ints, moves: Codes, values: Floats
) -> None:
    leaves = np.empty(_BLOCK_RECORDS, np.uint8)
    for start in range(0, codes.shape[1], _BLOCK_RECORDS):
        size = min(_BLOCK_RECORDS, codes.shape[1] - start)
        for tree in range(len(values)):
            for record in range(size):
                leaves[record] = 0
            for move in range(first_moves[tree], first_moves[tree + 1]):
                own = codes[columns[move], start:]
                parent, child, lowest, span = moves[move, 0], moves[move, 1], moves[move, 2], moves[move, 3]
                for record in range(size):
                    # In uint8, a code below `lowest` wraps round to above `span`, so one comparison tests both ends.
                    moving = (leaves[record] == parent) & (np.uint8(own[record] - lowest) <= span)
                    leaves[record] = child if moving else leaves[record]
            total, leaf_values = sums[tree % len(sums), start:], values[tree]
            for record in range(size):
                total[record] += leaf_values[leaves[record]]


IS_COMPILED = is_jitted(_add_leaves)  # NUMBA_DISABLE_JIT leaves it plain Python, far slower than NumPy
