"""The five filters that vote. Each takes a table and the most columns that it may choose."""

from __future__ import annotations

import heapq
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cate_spark.selection.ensemble.table import SelectionTable

_CFS_PATIENCE = 5  # expansions in a row that find nothing better


class Subset(NamedTuple):
    columns: tuple[int, ...]
    ranked: bool = True  # best first


def top(scores: np.ndarray, size: int) -> tuple[int, ...]:
    """The highest scores' positions. Rounding lets the earlier column win a tie on every machine."""
    return tuple(np.argsort(-scores.round(12), kind="stable")[:size].tolist())


def information_gain(table: SelectionTable, size: int) -> Subset:
    return Subset(top(table.relevance, size))


def correlations(table: SelectionTable) -> np.ndarray:
    """Pearson's |r| with each class against the rest, averaged by the classes' shares."""
    members = np.eye(table.labels.max() + 1)[table.labels]
    shares = members.mean(axis=0)
    covariances = table.numbers.T @ (members - shares) / len(members)
    return np.abs(covariances / members.std(axis=0)) @ shares


def pearson(table: SelectionTable, size: int) -> Subset:
    return Subset(top(correlations(table), size))


def mrmr(table: SelectionTable, size: int) -> Subset:
    """Greedily, by relevance less the mean information shared with the columns already chosen."""
    chosen: list[int] = []
    shared = np.zeros_like(table.relevance)
    for _ in range(min(size, len(shared))):
        scores = table.relevance - shared / max(len(chosen), 1)
        scores[table.entropies == 0] = -np.finfo(np.float32).max  # a constant is never redundant, nor useful
        scores[chosen] = -np.inf
        chosen += top(scores, 1)
        shared += table.shared_with(chosen[-1])
    return Subset(tuple(chosen))


def one_r(table: SelectionTable, size: int) -> Subset:
    """By the accuracy of predicting each bin's commonest class."""
    counts = table.class_counts / np.bincount(table.labels) if table.balanced else table.class_counts
    return Subset(top(counts.max(axis=2).sum(axis=1), size))


def cfs(table: SelectionTable, size: int) -> Subset:
    """Best-first forward search for columns that follow the label and not each other."""
    best: tuple[int, ...] = ()
    best_merit, stale = -1.0, 0
    queue, seen = [(-best_merit, best)], {best}
    while queue and stale < _CFS_PATIENCE:
        _, columns = heapq.heappop(queue)
        stale += 1
        if len(columns) == min(size, len(table.relevance)):
            continue
        merits = _merits_with_one_more(table, columns).round(12)
        for column in top(merits, _CFS_PATIENCE):  # patience runs out before any other could be expanded
            grown = tuple(sorted({*columns, column}))
            if grown not in seen:
                seen.add(grown)
                heapq.heappush(queue, (-merits[column], grown))
                if merits[column] > best_merit:
                    best, best_merit, stale = grown, merits[column], 0
    return Subset(best, ranked=False)


def _merits_with_one_more(table: SelectionTable, columns: tuple[int, ...]) -> np.ndarray:
    """Hall's merit of `columns` and each other column: Σ relevance / √(size + 2 Σ redundancy of pairs)."""
    held = list(columns)
    relevance = _symmetric_uncertainty(table, table.relevance, table.label_entropy)
    redundancy = np.zeros_like(relevance)
    for column in held:
        redundancy += _symmetric_uncertainty(table, table.shared_with(column), table.entropies[column])
    among_held = redundancy[held].sum() - np.count_nonzero(table.entropies[held])  # less each with itself
    merits = (relevance[held].sum() + relevance) / np.sqrt(len(held) + 1 + among_held + 2 * redundancy)
    merits[held] = -np.inf
    return merits


def _symmetric_uncertainty(
    table: SelectionTable, information: np.ndarray, entropy: float | np.ndarray
) -> np.ndarray:
    return 2 * information / np.maximum(table.entropies + entropy, 1e-12)


BASE_SELECTORS: dict[str, Callable[[SelectionTable, int], Subset]] = {
    "information_gain": information_gain,
    "pearson": pearson,
    "mrmr": mrmr,
    "one_r": one_r,
    "cfs": cfs,
}
