"""The ids of orders for paid data (products), held as 16 bytes in memory and as 32 hex digits in published tables.

An id is the MD5 digest (RFC 1321) of the record's key (its id as text), the product, a serial number and the day of
first issue. NumPy computes many digests at once, in a quarter of the time of calling hashlib on each.
"""

from __future__ import annotations

import binascii

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.arrays import Flags, Ints
from cate_spark.data.ids import hash_buckets

ORDER_ID_TYPE = pa.binary(16)
_ORDER_ID_DTYPE = np.dtype("V16")
_SEPARATOR = "\x1f"

# MD5's parameters.
_START = np.array([0x67452301, 0xEFCDAB89, 0x98BADCFE, 0x10325476], np.uint32)
_CONSTANTS = (np.abs(np.sin(np.arange(1, 65))) * 2**32).astype(np.uint32)
_ROTATIONS = ((7, 12, 17, 22), (5, 9, 14, 20), (4, 11, 16, 23), (6, 10, 15, 21))
_WORD_ORDERS = ((0, 1), (1, 5), (5, 3), (0, 7))  # of each round: its first word, and the stride to the next
_BLOCK_BYTES, _PADDING_BYTES = 64, 9
_TEXTS_AT_ONCE = 16_384  # whose working words fit the processor's cache


def new_order_ids(keys: pa.Array, products: pa.Array, serials: Ints, days: Ints) -> np.ndarray:
    """Returns the ids of orders first issued on these days. They are deterministic, and tell a vendor nothing.

    `products` is a dictionary array of names, and `serials` count each record's orders of that product.
    """
    # Few distinct (product, serial, day) suffixes follow the keys, so the text of each is built once.
    cases = (days.astype(np.int64) << 40) + (serials.astype(np.int64) << 20) + products.indices.to_numpy()
    case_of = pa.array(cases).dictionary_encode()
    names, endings = products.dictionary.to_pylist(), []
    for case in case_of.dictionary.to_pylist():
        day, serial, product = np.datetime64(case >> 40, "D"), case >> 20 & 0xFFFFF, names[case & 0xFFFFF]
        endings.append(_SEPARATOR.join([product, str(serial), str(day)]))
    ending_of = pa.array(endings, pa.string()).take(case_of.indices)
    texts = pc.binary_join_element_wise(keys, ending_of, _SEPARATOR)
    return md5_digests(texts).view(_ORDER_ID_DTYPE).ravel()


def ids_to_arrow(ids: np.ndarray, is_valid: Flags | None = None) -> pa.Array:
    bits = None if is_valid is None or is_valid.all() else pa.array(is_valid).buffers()[1]
    return pa.Array.from_buffers(ORDER_ID_TYPE, len(ids), [bits, pa.py_buffer(ids.view(np.uint8))])


def ids_to_numpy(ids: pa.Array) -> np.ndarray:
    """Returns the 16 bytes of each id. The bytes of a null are arbitrary."""
    return np.frombuffer(ids.buffers()[1] or b"", _ORDER_ID_DTYPE, ids.offset + len(ids))[ids.offset :]


def id_buckets(ids: pa.Array, buckets: int) -> Ints:
    """Returns each id's bucket: which of `buckets` equal ranges it falls in, by its first bits."""
    return hash_buckets(ids_to_numpy(ids).view(np.int64)[::2], buckets)


def find_ids(wanted: pa.Array, ids: pa.Array | pa.ChunkedArray) -> Ints:
    """Returns the index of each `wanted` id among the `ids`, or -1. It suits a few that are sought among many."""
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
    """Returns the 16-byte ids parsed from 32 hex digits in either letter case. Any other text gives null."""
    texts = pc.utf8_trim_whitespace(texts.cast(pa.string()))
    is_id = pc.and_(pc.equal(pc.binary_length(texts), 32), pc.ascii_is_alnum(texts)).fill_null(False)
    digits = pc.if_else(is_id, texts, "0" * 32).cast(pa.binary(32))
    codes = np.frombuffer(digits.buffers()[1] or b"", np.uint8, 32 * len(digits)).reshape(-1, 32)
    is_hex = ((codes | 0x20) <= ord("f")).all(axis=1)
    values = (codes & 0xF) + (codes >> 6) * np.uint8(9)
    ids = (values[:, ::2] << 4 | values[:, 1::2]).view(_ORDER_ID_DTYPE).ravel()
    return ids_to_arrow(ids, is_hex & is_id.to_numpy(zero_copy_only=False))


def md5_digests(texts: pa.Array) -> np.ndarray:
    """Returns each text's MD5 digest as a row of 16 bytes. No text may be null."""
    lengths = pc.binary_length(texts).to_numpy()
    blocks = -(-(lengths + _PADDING_BYTES) // _BLOCK_BYTES)
    digests = np.empty((len(texts), 4), "<u4")
    for count in np.flatnonzero(np.bincount(blocks)).tolist():
        alike = np.flatnonzero(blocks == count)
        for start in range(0, len(alike), _TEXTS_AT_ONCE):
            some = alike[start : start + _TEXTS_AT_ONCE]
            digests[some] = _digest_words(_padded_words(texts.take(some), lengths[some], count)).T
    return digests.view(np.uint8)


def _padded_words(texts: pa.Array, lengths: np.ndarray, blocks: int) -> np.ndarray:
    """Returns 32-bit words of shape [block, word, text]. A text is padded with one bit, zeros, and its length."""
    size, width = len(texts), blocks * _BLOCK_BYTES
    padded = np.frombuffer(pc.ascii_rpad(texts, width, "\0").buffers()[2], np.uint8, size * width).copy()
    padded[np.arange(size) * width + lengths] = 0x80
    words = padded.view("<u4").reshape(size, -1).T.copy()
    words[-2] = lengths * 8
    return words.reshape(blocks, 16, size)


def _digest_words(message: np.ndarray) -> np.ndarray:
    """Returns the MD5 digests of the padded texts, as 32-bit words of shape [4, text]."""
    state = np.repeat(_START[:, None], message.shape[2], axis=1)
    mixed = np.empty_like(state[0])
    for words in message:
        a, b, c, d = state.copy()
        is_zero = ~words.any(axis=1)
        for step in range(64):
            round_, (first, stride) = step // 16, _WORD_ORDERS[step // 16]
            _mix(round_, b, c, d, mixed)
            a += mixed
            a += _CONSTANTS[step]
            if not is_zero[word := (first + stride * step) % 16]:
                a += words[word]
            rotation = _ROTATIONS[round_][step % 4]
            np.right_shift(a, 32 - rotation, out=mixed)
            a <<= rotation
            a |= mixed
            a += b
            a, b, c, d = d, a, b, c
        state += (a, b, c, d)
    return state


def _mix(round_: int, b: np.ndarray, c: np.ndarray, d: np.ndarray, out: np.ndarray) -> None:
    """Writes the round's bitwise function of three words to `out`."""
    if round_ == 0:
        np.bitwise_xor(c, d, out=out)
        out &= b
        out ^= d
    elif round_ == 1:
        np.bitwise_xor(b, c, out=out)
        out &= d
        out ^= c
    elif round_ == 2:
        np.bitwise_xor(b, c, out=out)
        out ^= d
    else:
        np.invert(d, out=out)
        out |= b
        out ^= c
