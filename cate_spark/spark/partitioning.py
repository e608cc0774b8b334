"""Gives each bucket a partition of its own.

`repartition` places a row by the hash of a column, so it would give some tasks three buckets and others none. Here
each bucket is stood for by a number that Spark's hash sends to that bucket's partition. If Spark ever hashed in
another way, the rows of a bucket would still stay together.
"""

from __future__ import annotations

import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from cate_spark.arrays import Ints

_SEED = 42
_TRIES_A_BUCKET = 40  # so that no partition is left without a number


def one_bucket_a_partition(blobs: DataFrame, buckets: int) -> DataFrame:
    candidates, chosen = np.arange(_TRIES_A_BUCKET * buckets), np.zeros(buckets, int)
    chosen[spark_hash(candidates) % buckets] = candidates
    return blobs.repartition(buckets, F.expr(f"array({', '.join(map(str, chosen))})[bucket]"))


def spark_hash(numbers: Ints) -> Ints:
    """Returns Spark's `hash` of 32-bit integers, which is MurmurHash3."""

    def rotated(words: Ints, bits: int) -> Ints:
        return words << bits | words >> 32 - bits

    mixed = rotated(numbers.astype(np.uint32) * np.uint32(0xCC9E2D51), 15) * np.uint32(0x1B873593)
    mixed = (rotated(mixed ^ _SEED, 13) * 5 + np.uint32(0xE6546B64)) ^ 4
    mixed = (mixed ^ mixed >> 16) * np.uint32(0x85EBCA6B)
    mixed = (mixed ^ mixed >> 13) * np.uint32(0xC2B2AE35)
    return (mixed ^ mixed >> 16).view(np.int32)
