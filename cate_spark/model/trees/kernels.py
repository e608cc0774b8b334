"""The two ways to add up trees, which agree to the last bit, and the choice between them."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Protocol

from cate_spark.arrays import Codes, Floats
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
