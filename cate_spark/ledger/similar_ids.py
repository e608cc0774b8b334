"""A search for new ids that are probably another spelling of known ones, such as 7 for 007 or A-12 for a12.

Such a record would count as new, and its data would be bought again. A key is an id as text.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from decimal import Decimal
from string import ascii_lowercase

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_LONG_DIGITS = 12  # a spreadsheet rounds numbers of this many digits or more
_EXACT_IN_A_FLOAT = 2**53
_DIGITS_APART = re.compile(r"\d[\W_]+\d")


class SimilarIds:
    """A sample of tonight's new keys, to compare with known keys: those with past data orders but no row tonight."""

    def __init__(self, new_keys: Sequence[str]) -> None:
        plain = _plain(pa.array(new_keys, pa.string()))
        self._by_core: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for key, text, core in zip(new_keys, plain.to_pylist(), _core(plain).to_pylist(), strict=True):
            self._by_core[core].append((key, text))
        long = [key for key in new_keys if key.isascii() and key.isdigit() and _LONG_DIGITS <= len(key) < 40]
        # A spreadsheet rounds all the long ids in a file, so a single id that ends in zeros is no sign of rounding.
        self._digits_kept = max((len(key.rstrip("0")) for key in long), default=0)
        rounded = [key for key in long if len(key) > self._digits_kept or int(key) >= _EXACT_IN_A_FLOAT]
        self._rounded = rounded if all(map(_survives_float_round_trip, long)) else []

    def among(self, keys: pa.Array) -> Iterator[tuple[str, str]]:
        """Yields pairs of a new key and one of these `keys` that it resembles."""
        if self._by_core and len(keys):
            yield from self._written_otherwise(keys)
            yield from self._rounded_from(keys) if self._rounded else ()

    def _written_otherwise(self, keys: pa.Array) -> Iterator[tuple[str, str]]:
        """Yields the pairs that differ only in case, punctuation, padding zeros or letters added at an end."""
        plain = _plain(keys)
        core = _core(plain)
        near = pc.is_in(core, pa.array(list(self._by_core)))
        candidates = (column.filter(near).to_pylist() for column in (keys, plain, core))
        for old, old_text, shared in zip(*candidates, strict=True):
            for new, text in self._by_core[shared]:
                # A key may add letters at an end (12 and A12). But A12 does not match B12, nor does 01f4 match 1f4a.
                is_wrapped = len(new) != len(old) and (text in old_text or old_text in text)
                if (text == old_text or is_wrapped) and not _grouped_otherwise(new, old):
                    yield new, old

    def _rounded_from(self, keys: pa.Array) -> Iterator[tuple[str, str]]:
        """Yields the pairs in which the new key is a long number that has lost its last digits."""
        keys = keys.filter(pc.ascii_is_decimal(keys))
        numbers = keys.cast(pa.float64()).to_numpy()
        order = np.argsort(numbers)
        numbers = np.append(numbers[order], np.inf)
        for new in self._rounded:
            slack = 10 ** max(len(new) - self._digits_kept, 0) - 1
            nearest = np.searchsorted(numbers, float(int(new) - slack // 2))
            if numbers[nearest] <= float(int(new) + slack):
                yield new, keys[order[nearest]].as_py()


def _plain(keys: pa.Array) -> pa.Array:
    """Returns the keys in lower case, without punctuation, padding zeros or a final ".0": "A-012.0" gives "a12"."""
    text = pc.utf8_lower(keys)
    if not pc.all(pc.ascii_is_alnum(text)).as_py():
        text = pc.replace_substring_regex(text, r"[.,]00?$|[^\pL\pN]+", "")
    return pc.replace_substring_regex(pc.utf8_ltrim(text, "0"), r"(\D)0+(\d)", r"\1\2")


def _core(plain: pa.Array) -> pa.Array:
    """Returns the keys without the letters at either end, unless a key has nothing else."""
    core = pc.ascii_trim(plain, ascii_lowercase)
    return pc.if_else(pc.equal(core, ""), plain, core)


def _grouped_otherwise(*keys: str) -> bool:
    """Returns whether two keys group their digits differently, as 1-23 and 12-3 do."""
    first, second = ([digits.lstrip("0") for digits in re.findall(r"\d+", key)] for key in keys)
    return first != second and all(map(_DIGITS_APART.search, keys))


def _survives_float_round_trip(digits: str) -> bool:
    return int(digits) in (int(float(digits)), int(Decimal(repr(float(digits)))))
