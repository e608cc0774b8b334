"""Order ids: how they are made, and their two forms, as 16 bytes inside and as 32 hex digits in the tables."""

from __future__ import annotations

import binascii

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.arrays import Flags, Ints
from cate_spark.features.ids import hash_buckets
from cate_spark.orders.md5 import md5_digests

ORDER_ID_TYPE = pa.binary(16)
ORDER_ID_DTYPE = np.dtype("V16")
_SEPARATOR = "\x1f"


def new_order_ids(keys: pa.Array, products: pa.Array, serials: Ints, days: Ints) -> np.ndarray:
    """Returns the ids of orders that were opened on these days. A rerun gives the same, and they tell a vendor nothing.

    `products` is a dictionary array of names, and `serials` count each record's orders of that product.
    """
    # Few different endings follow the keys, so each is spelled out once.
    cases = (days.astype(np.int64) << 40) + (serials.astype(np.int64) << 20) + products.indices.to_numpy()
    case_of = pa.array(cases).dictionary_encode()
    names = products.dictionary.to_pylist()
    endings = [
        _SEPARATOR.join(
            [names[case & 0xFFFFF], str(case >> 20 & 0xFFFFF), str(np.datetime64(case >> 40, "D"))]
        )
        for case in case_of.dictionary.to_pylist()
    ]
    texts = pc.binary_join_element_wise(
        keys, pa.array(endings, pa.string()).take(case_of.indices), _SEPARATOR
    )
    return md5_digests(texts).view(ORDER_ID_DTYPE).ravel()


def ids_to_arrow(ids: np.ndarray, is_valid: Flags | None = None) -> pa.Array:
    bits = None if is_valid is None or is_valid.all() else pa.array(is_valid).buffers()[1]
    return pa.Array.from_buffers(ORDER_ID_TYPE, len(ids), [bits, pa.py_buffer(ids.view(np.uint8))])


def ids_to_numpy(ids: pa.Array) -> np.ndarray:
    """Returns the bytes of each id. Those of a null mean nothing."""
    return np.frombuffer(ids.buffers()[1] or b"", ORDER_ID_DTYPE, ids.offset + len(ids))[ids.offset :]


def id_buckets(ids: pa.Array, buckets: int) -> Ints:
    """Returns a bucket for each id, by its own first bits."""
    return hash_buckets(ids_to_numpy(ids).view(np.int64)[::2], buckets)


def find_ids(wanted: pa.Array, ids: pa.Array | pa.ChunkedArray) -> Ints:
    """Returns the place of each `wanted` id among the `ids`, or -1. It suits a few that are sought among many."""
    if wanted.null_count == len(wanted):
        return np.full(len(wanted), -1)
    distinct = wanted.dictionary_encode()
    matches = np.asarray(pc.index_in(ids, distinct.dictionary).fill_null(-1))
    places = np.full(len(distinct.dictionary) + 1, -1)  # the last is for a null
    places[matches[matches >= 0]] = np.flatnonzero(matches >= 0)
    return places.take(distinct.indices.fill_null(-1).to_numpy())


def to_hex(ids: pa.Array) -> pa.Array:
    """Returns the ids as the text that vendors get."""
    digits = pa.py_buffer(binascii.hexlify(ids_to_numpy(ids).view(np.uint8).data))
    offsets = pa.py_buffer(np.arange(0, 32 * len(ids) + 1, 32, dtype=np.int32))
    bits = ids.is_valid().buffers()[1] if ids.null_count else None
    return pa.Array.from_buffers(pa.string(), len(ids), [bits, offsets, digits])


def from_hex(texts: pa.Array) -> pa.Array:
    """Returns the ids that these cells spell, in any letter case. A cell that spells none gives null."""
    texts = pc.utf8_trim_whitespace(texts.cast(pa.string()))
    is_id = pc.and_(pc.equal(pc.binary_length(texts), 32), pc.ascii_is_alnum(texts)).fill_null(False)
    digits = pc.if_else(is_id, texts, "0" * 32).cast(pa.binary(32))
    codes = np.frombuffer(digits.buffers()[1] or b"", np.uint8, 32 * len(digits)).reshape(-1, 32)
    is_hex = ((codes | 0x20) <= ord("f")).all(axis=1)
    values = (codes & 0xF) + (codes >> 6) * np.uint8(9)
    ids = (values[:, ::2] << 4 | values[:, 1::2]).view(ORDER_ID_DTYPE).ravel()
    return ids_to_arrow(ids, is_hex & is_id.to_numpy(zero_copy_only=False))
