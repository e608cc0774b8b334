"""The names of the package's NumPy array types, and small array functions that several modules share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from math import ceil
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Codes = NDArray[np.uint8]
Ints = NDArray[Any]


def sigmoid(logits: Floats) -> Floats:
    return 1 / (1 + np.exp(-np.clip(logits, -700, 700)))


def logit(probabilities: Floats) -> Floats:
    return np.log(probabilities / (1 - probabilities))


def to_probabilities(logits: Floats) -> Floats:
    """Returns a row of class probabilities for each row of logits. Two classes have one logit, that of the second."""
    if logits.shape[1] == 1:
        return sigmoid(np.hstack([-logits, logits]))
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)


def run_starts(*sorted_keys: Ints) -> Flags:
    """Returns flags that are true at the first element of each run of equal keys."""
    starts = np.zeros(len(sorted_keys[0]), bool)
    starts[:1] = True
    for key in sorted_keys:
        starts[1:] |= key[1:] != key[:-1]
    return starts


def distinct_columns(flags: Flags) -> tuple[Flags, Ints]:
    """Returns the distinct columns of a [flag, record] array as [pattern, flag], and each record's pattern index."""
    packed = np.zeros(((len(flags) + 7) // 8, flags.shape[1]), np.uint8)
    for bit in range(8):  # `np.packbits` is slow along this axis
        rows = flags[bit::8].view(np.uint8)
        packed[: len(rows)] += rows * np.uint8(1 << bit)
    packed = np.ascontiguousarray(packed.T)
    keys = pa.FixedSizeBinaryArray.from_buffers(
        pa.binary(packed.shape[1]), len(packed), [None, pa.py_buffer(packed)]
    )
    pattern_of = keys.dictionary_encode().indices.to_numpy()
    example = np.empty(pattern_of.max(initial=-1) + 1, np.intp)
    example[pattern_of] = np.arange(len(pattern_of))
    return flags[:, example].T, pattern_of


def in_slices(batches: Iterable[pa.RecordBatch], most_rows: int) -> Iterator[pa.RecordBatch]:
    """Yields each batch in about equal slices of at most `most_rows` rows, none of them empty."""
    for batch in filter(len, batches):
        size = ceil(len(batch) / ceil(len(batch) / most_rows))
        yield from (batch.slice(start, size) for start in range(0, len(batch), size))


def scramble(values: Ints, salt: int) -> Floats:
    """Returns a repeatable uniform number in [0, 1) for each 64-bit value, by the SplitMix64 finaliser."""
    mixed = values.astype(np.uint64) + np.uint64((salt + 1) * 0x9E3779B97F4A7C15 % 2**64)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return ((mixed ^ (mixed >> np.uint64(31))) >> np.uint64(11)) / 2.0**53


def effective_size(weights: Floats) -> float:
    """Returns Kish's effective sample size: how many equally weighted records would give as precise a mean."""
    return float(weights.sum() ** 2 / max((weights**2).sum(), 1e-300))
