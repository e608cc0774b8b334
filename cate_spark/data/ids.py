"""Record ids, their keys (the normalised text by which ids are compared), and the hashes of those keys.

The hash puts a record in a bucket, which is the part of a scoring run that one task handles. It also breaks ties
between records when the run's spending cap cannot pay for them all.
"""

from __future__ import annotations

from contextlib import suppress
from decimal import ROUND_HALF_UP, Decimal
from itertools import repeat

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from cate_spark.arrays import Floats, Ints, scramble
from cate_spark.data.cells import exact_text
from cate_spark.data.encoder import EMPTY_ID, REPEATED_ID, RowErrors

# Whole numbers as programs print them from floats or decimals: 7.0, 1e+05, 1.0E10, 0E-10. Each contains one of
# FRACTION_MARKS. A code such as 12e4 does not match, and nor does one with a leading zero.
AS_FRACTION = r"^(-?(0|[1-9]\d{0,37})\.0*|-?[1-9](\.\d+[eE]\+?|[eE]\+)[0-2]?\d|0E-\d\d?)\z"
FRACTION_MARKS = (".", "+", "E-")

_HASH_SEED = 42  # Spark's seed for `xxhash64`. Stored buckets and random sampling of records depend on it
_EXPLORE_SALT = 1 << 32  # plus the model's seed; apart from every other use of the ids' hashes


def id_keys(ids: pa.Array) -> pa.Array:
    """Returns each id as text, null where it is empty. 7, 7.0, "7" and "7.0" are one record; "007" is another."""
    if pa.types.is_integer(ids.type):
        return ids.cast(pa.string())
    if pa.types.is_binary(ids.type) or pa.types.is_large_binary(ids.type):
        return pa.array([None if id_ is None else id_.hex().upper() for id_ in ids.to_pylist()], pa.string())
    text = exact_text(ids)
    # One search through all the bytes spares most tables the slower work on each id.
    content = (text.buffers()[2] or pa.py_buffer(b"")).to_pybytes()
    if b" " in content:
        text = pc.utf8_trim(text, " ")
    if any(mark.encode() in content for mark in FRACTION_MARKS):
        fractions = pc.match_substring_regex(text, AS_FRACTION).fill_null(False)
        whole = pa.array(map(_as_integer_text_if_whole, text.filter(fractions).to_pylist()), pa.string())
        text = pc.replace_with_mask(text, fractions, whole)
    is_empty = pc.equal(pc.binary_length(text), 0)
    return pc.if_else(is_empty, None, text) if is_empty.true_count else text


def ids_from_keys(keys: pa.Array, kind: pa.DataType) -> pa.Array:
    """Returns the keys converted back to ids of the type `kind`, with null for any that it cannot hold."""
    if kind != pa.binary():
        with suppress(pa.ArrowException):
            return keys.cast(kind)
    return pa.array([_typed_id_or_none(key, kind) for key in keys.to_pylist()], kind)


def key_hashes(keys: pa.Array) -> Ints:
    """Returns the signed 64-bit hash that Spark's `xxhash64` gives each key. No key may be null."""
    contents = keys.cast(pa.binary()).to_numpy(zero_copy_only=False).tolist()
    hashes = map(xxhash.xxh64_intdigest, contents, repeat(_HASH_SEED))
    return np.fromiter(hashes, np.uint64, len(keys)).view(np.int64)


def seeded_hashes(keys: pa.Array, seed: int) -> Ints:
    """Returns what Spark's `xxhash64(key, seed)` gives each key. No key may be null."""
    content = seed.to_bytes(4, "little")
    hashes = map(xxhash.xxh64_intdigest, repeat(content), key_hashes(keys).view(np.uint64).tolist())
    return np.fromiter(hashes, np.uint64, len(keys)).view(np.int64)


def exploring_draws(hashes: Ints, seed: int) -> Floats:
    """Returns a number in [0, 1) for each key's hash. A record buys everything if that is below `explore.share`."""
    return scramble(hashes, _EXPLORE_SALT + seed)


def content_hash(content: bytes | pa.Buffer) -> int:
    """Returns what Spark's `xxhash64` gives these bytes."""
    return int.from_bytes(xxhash.xxh64_digest(content, _HASH_SEED), "big", signed=True)


def hash_buckets(hashes: Ints, buckets: int) -> Ints:
    """Returns each hash's bucket number. Buckets are equal hash ranges in rising order, as the spending cap needs."""
    return ((hashes >> 32) + (1 << 31)) * buckets >> 32


def reject_bad_ids(ids: pa.Array, column: str, row_errors: RowErrors) -> None:
    """Adds to `row_errors` every row whose id is empty or repeated, including a repeated id's first row."""
    keys = id_keys(ids)
    counts = keys.drop_null().value_counts()
    repeated = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
    for rows, cause in ((keys.is_null(), EMPTY_ID), (pc.is_in(keys, repeated), REPEATED_ID)):
        row_errors.add(rows.to_numpy(zero_copy_only=False), column, cause)


def _as_integer_text_if_whole(text: str) -> str:
    return str(int(Decimal(text).to_integral_value(ROUND_HALF_UP))) if float(text).is_integer() else text


def _typed_id_or_none(key: str | None, kind: pa.DataType) -> object:
    with suppress(pa.ArrowException, ValueError):
        return bytes.fromhex(key) if key and kind == pa.binary() else pa.scalar(key).cast(kind).as_py()
    return None
