"""One input column of a model: how its cells become numbers, and how those numbers become bin codes.

A level is a value of a category. A special value is a number with a coded meaning, such as 999 for "no record", and
`special_codes` detects likely ones. Any other number is a quantity. A product is a set of columns bought together.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Codes, Flags, Floats, Ints
from cate_spark.data import privacy
from cate_spark.data.cells import (
    guess_kind,
    is_minus_sign,
    is_missing_word,
    level_key,
    to_days,
    to_levels,
    to_numbers,
)

FREE = -1  # the product of a column that costs nothing: one that the config lists as `observed`

# Bin codes. A number's special values follow EMPTY, then its quantile bins. A category's levels follow OTHER.
EMPTY = 0
OTHER = 1
NOT_BOUGHT = 255

COARSE_BINS = 8
_FEWEST_FINE_BINS, _MOST_FINE_BINS, _VALUES_PER_BIN = 63, 189, 20
_FINE_LEVELS, _COARSE_LEVELS = 250, 14

_FEW_EDGES = 16  # with no more edges than this, comparing a value with each edge is quickest
_DROPPED_BITS = 17  # of a float32, which leaves its sign, its exponent and six bits of its mantissa
_MOST_CODES = 4  # special values that are detected at either end of a column's range
_NINES = re.compile(r"-?9+[6-9]")


@dataclass(frozen=True, eq=False)
class Column:
    """A column's kind, and its levels or bin edges. Trees use its fine bins; counts and drift use its coarse ones."""

    name: str
    product: int  # the index of the product that delivers it, or FREE
    kind: str  # number, date or category
    levels: tuple[str, ...] = ()  # most common first
    specials: tuple[float, ...] = ()
    edges: Floats = field(default_factory=lambda: np.empty(0))
    coarse_edges: Floats = field(default_factory=lambda: np.empty(0))
    exact: bool = False  # whether levels are compared as exact text
    rare_levels: tuple[str, ...] = ()  # the levels that too few people share for a report to name them
    limits: tuple[float, float] = (-np.inf, np.inf)  # round numbers, beyond which a quantity is an outlier

    @classmethod
    def fit(
        cls,
        name: str,
        product: int,
        cells: pa.Array,
        categorical: bool,
        specials: tuple[float, ...],
        exact: bool = False,
        numeric: bool = False,
        people: Ints | None = None,
        named_levels: Collection[str] = (),
        finer: bool = False,
    ) -> Column:
        """Returns the column with learnt levels or bins. For privacy, none reveals a value that only a few people have.

        The rows that share a number in `people` are one person. The `named_levels` are kept however rare they are.
        With `finer`, a number with many values gets up to three times the bins, so that trees can find a sharp limit.
        """
        kind = "number" if numeric else "category" if categorical or exact else guess_kind(cells)
        if kind == "category":
            levels, rare_levels = _common_levels(cells, exact, people, named_levels)
            return cls(name, product, kind, levels=levels, exact=exact, rare_levels=rare_levels)
        column = cls(name, product, kind, specials=specials, limits=(0.0, 0.0))
        values, _ = column.read(cells)
        is_quantity = column.is_quantity(values)
        values = values[is_quantity]
        if not (inner := privacy.inner_range(values, None if people is None else people[is_quantity])):
            return column
        distinct, counts = np.unique(values, return_counts=True)
        fine_bins = int(np.clip(finer * len(values) // _VALUES_PER_BIN, _FEWEST_FINE_BINS, _MOST_FINE_BINS))
        fine, coarse = (_quantile_edges(distinct, counts, bins, inner) for bins in (fine_bins, COARSE_BINS))
        return replace(column, edges=fine, coarse_edges=coarse, limits=_limits(values, inner))

    @property
    def is_category(self) -> bool:
        return self.kind == "category"

    @property
    def fine_bins(self) -> int:
        """The number of fine bins, the one for empty cells included."""
        return 2 + len(self.levels) + len(self.specials) + len(self.edges)

    @property
    def coarse_bins(self) -> int:
        """The number of coarse bins, the one for empty cells included."""
        return 2 + min(len(self.levels), _COARSE_LEVELS) + len(self.specials) + len(self.coarse_edges)

    def read(self, cells: pa.Array) -> tuple[Floats, Flags]:
        """Returns the values, NaN where empty, and which cells are unreadable. A level becomes its fine bin code."""
        if self.kind == "date":
            return to_days(cells)
        if self.kind == "number":
            values, unreadable = to_numbers(cells)
            return self._with_exact_specials(values, cells.type == pa.float32()), unreadable
        return to_levels(cells, self.exact).map(self.level_code, np.nan), np.zeros(len(cells), bool)

    def is_delivered(self, values: Floats) -> Flags:
        """Returns which values show that the product was bought: all but NaN and levels such as "NA" and "NULL"."""
        delivered = values == values
        for code in self.null_codes:
            delivered &= values != code
        return delivered

    def fine_codes(self, values: Floats) -> Codes:
        """Returns the fine bin of each value that `read` gave."""
        if self.is_category:
            return np.fmax(values, EMPTY).astype(np.uint8)
        return self._bin_codes(values, self._fine_edge_search)

    def coarse_codes(self, values: Floats) -> Codes:
        """Returns the coarse bin of each value that `read` gave. All but the commonest levels are OTHER."""
        if self.is_category:
            codes = self.fine_codes(values)
            return np.where(codes < self.coarse_bins, codes, np.uint8(OTHER))
        return self._bin_codes(values, EdgeSearch(self.coarse_edges))

    def coarse_counts(self, values: Floats, holders: int) -> Ints:
        """Returns each coarse bin's count. `holders` is how many records have the product; the rest must have NaN."""
        if self.is_category:
            counts = np.bincount(self.coarse_codes(values), minlength=self.coarse_bins)
        else:
            # Counting what lies above each edge is several times as fast as giving each value its code.
            above = [np.count_nonzero(values > edge) for edge in (-np.inf, *self.coarse_edges)]
            specials = [np.count_nonzero(values == special) for special in self.specials]
            quantities = -np.diff([*above, 0])
            bins_of_specials = np.searchsorted(self.coarse_edges, self.specials)
            np.subtract.at(quantities, bins_of_specials, np.array(specials, int))
            counts = np.array([0, *specials, *quantities])
        counts[EMPTY] = holders - counts[EMPTY + 1 :].sum()
        return counts

    def is_quantity(self, values: Floats) -> Flags:
        """Returns which values are ordinary numbers or dates: not empty, special or levels."""
        return ~np.isnan(values) & ~np.isin(values, self.specials) & (not self.is_category)

    def with_rare_levels_pooled(self, values: Floats) -> Floats:
        """Returns the values with each rare level replaced by OTHER, so that a report cannot name it."""
        rare = [OTHER + 1 + self.levels.index(level) for level in self.rare_levels]
        return np.where(np.isin(values, rare), OTHER, values)

    def describe(self, value: float) -> str:
        """Returns one value from `read` as text, such as "12,500", "2024-01-31", a level's name or "empty"."""
        if np.isnan(value):
            return "empty"
        if self.is_category:
            return "other" if value == OTHER else self.levels[int(value) - OTHER - 1]
        if self.kind == "date":
            return str(np.datetime64(int(value), "D"))
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"

    @cached_property
    def _code_by_key(self) -> dict[str, int]:
        # An older model may have two spellings of what is now one level. The commoner one's code is used.
        codes = reversed(list(enumerate(self.levels, OTHER + 1)))
        return {level_key(level, self.exact): code for code, level in codes}

    @cached_property
    def null_codes(self) -> list[int]:
        """The codes of levels that mean missing, such as "NA". "None" is a real answer, as in None/Minor/Serious."""
        levels = {} if self.exact else self._code_by_key
        return [
            code
            for key, code in levels.items()
            if is_missing_word(key) and key != "none" and not is_minus_sign(key, levels)
        ]

    def level_code(self, key: str) -> float:
        """Returns a level's code. In a paid column, a word like "NA" unseen in training gives NaN, not OTHER."""
        return self._code_by_key.get(key, np.nan if self.product != FREE and is_missing_word(key) else OTHER)

    def _with_exact_specials(self, values: Floats, is_float32: bool) -> Floats:
        """Returns the values with any special value that was rounded to float32 restored to its exact value."""
        with np.errstate(over="ignore"):
            for special in self.specials:
                if float(nearest := np.float32(special)) != special and (is_float32 or special % 1):
                    values = np.where(values.astype(np.float32) == nearest, special, values)
        return values

    @cached_property
    def _fine_edge_search(self) -> EdgeSearch:
        return EdgeSearch(self.edges)

    def _bin_codes(self, values: Floats, search: EdgeSearch) -> Codes:
        codes = search.edges_below(values) + np.uint8(1 + len(self.specials))
        codes *= (values == values).view(np.uint8)
        for code, special in enumerate(self.specials, EMPTY + 1):
            codes[values == special] = code
        return codes


class EdgeSearch:
    """A search for how many sorted edges lie below each value: `np.searchsorted`, without its slow branches.

    The leading bits of a value's distance from the middle edge pick a slot, which holds few edges. A table counts the
    edges in earlier slots, and a short binary search those in the value's own.
    """

    def __init__(self, edges: Floats) -> None:
        self._edges, self._table = edges, None
        if len(edges) > _FEW_EDGES:
            self._middle = edges[len(edges) // 2]
            sizes = np.bincount(self._slot_numbers(edges), minlength=1 << 32 - _DROPPED_BITS)
            # Negative distances have the upper half of the slots, and in descending order.
            ascending = np.r_[len(sizes) - 1 : len(sizes) // 2 - 1 : -1, : len(sizes) // 2]
            self._table = np.empty(len(sizes), np.uint8)
            self._table[ascending] = np.cumsum(sizes[ascending]) - sizes[ascending]
            self._strides = [1 << power for power in reversed(range(int(sizes.max()).bit_length()))]
            self._edges = np.append(edges, np.full(2 * self._strides[0], np.inf))

    def edges_below(self, values: Floats) -> Codes:
        """Returns the number of edges below each value. It is meaningless for NaN."""
        if self._table is None:
            below = np.zeros(len(values), np.uint8)
            for edge in self._edges:
                below += (values > edge).view(np.uint8)
            return below
        below = self._table.take(self._slot_numbers(values), mode="wrap")
        for stride in self._strides:
            passed = values > self._edges[stride - 1 :].take(below, mode="wrap")
            below += passed.view(np.uint8) * np.uint8(stride)
        return below

    def _slot_numbers(self, values: Floats) -> Ints:
        with np.errstate(over="ignore"):
            distances = (values - self._middle).astype(np.float32)
        distances += 0  # minus zero is zero
        return distances.view(np.uint32) >> _DROPPED_BITS


def products_of(columns: Iterable[Column]) -> list[int]:
    """Returns the products that have any of these columns."""
    return sorted({column.product for column in columns} - {FREE})


def special_codes(values: Floats) -> tuple[int, ...]:
    """Returns the likely special values: whole numbers at either end that lie far from the rest. There may be none."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    high = _apart_at_the_top(distinct, counts)
    distinct, counts = distinct[: len(distinct) - len(high)], counts[: len(distinct) - len(high)]
    apart_at_the_bottom = [-code for code in _apart_at_the_top(-distinct[::-1], counts[::-1])]
    low = _few_negatives(distinct, counts) or apart_at_the_bottom
    return tuple(sorted(map(int, [*low, *high])))


def _few_negatives(distinct: Floats, counts: Ints) -> list[float]:
    """Returns the few negative values, such as -9 and -7, or none if they look like part of a scale that crosses 0."""
    codes = distinct[distinct < 0]
    if not 0 < len(codes) <= min(_MOST_CODES, len(distinct) - 2) or (codes % 1).any():
        return []
    leaves_a_gap = (codes[-1] < -2 and codes[0] < -distinct[-1]) or len(distinct) > 4 * len(codes)
    return codes.tolist() if leaves_a_gap and counts[: len(codes)].max() > 1 else []


def _apart_at_the_top(distinct: Floats, counts: Ints) -> list[float]:
    """Returns any top values that look like codes: like 999 and clearly above the rest, or frequent and far above."""
    for size in range(min(_MOST_CODES, len(distinct) - 3), 0, -1):
        rest, codes = distinct[:-size], distinct[-size:]
        if (codes % 1).any() or (codes <= 0).any():
            continue
        gap, span = codes[0] - rest[-1], rest[-1] - rest[0]
        nines = all(_NINES.fullmatch(f"{code:.0f}") for code in codes)
        if nines and gap > max(span / 10, 2) and (counts[-size:].sum() > 1 or gap > 3 * span):
            return codes.tolist()
        if gap > 3 * span and len(rest) >= 10 and counts[-size:].min() >= max(5, counts.sum() / 500):
            return codes.tolist()
    return []


def _common_levels(
    cells: pa.Array, exact: bool, people: Ints | None, named: Collection[str]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Returns the levels that a model may store, the commonest first, and those of them that no report may name."""
    found = to_levels(cells, exact)
    spelling: dict[str, str] = {}
    for key, written in zip(found.keys, found.spellings, strict=True):
        spelling[key] = min(spelling.get(key, written), written)
    code_of = {key: code for code, key in enumerate(spelling)}
    is_filled = found.indices >= 0
    codes = found.map(code_of.get, -1, np.intp)[is_filled]
    rows = np.bincount(codes, minlength=len(spelling))
    holders = privacy.count_people(codes, None if people is None else people[is_filled], len(spelling))
    named_keys = {level_key(level, exact) for level in named}

    def is_allowed(key: str, fewest: int) -> bool:
        # A word such as "None" says nothing of a person, and decides whether a product was delivered.
        return holders[code_of[key]] >= fewest or key in named_keys or is_missing_word(key)

    kept = [key for key in spelling if is_allowed(key, privacy.FEWEST_IN_MODEL)]
    kept = sorted(kept, key=lambda key: (-rows[code_of[key]], key))[:_FINE_LEVELS]
    rare = [key for key in kept if not is_allowed(key, privacy.FEWEST_IN_REPORT)]
    return tuple(spelling[key] for key in kept), tuple(spelling[key] for key in rare)


def _quantile_edges(distinct: Floats, counts: np.ndarray, bins: int, inner: tuple[float, float]) -> Floats:
    """Returns the edges of bins of about equal count. No edge isolates the few values outside the `inner` range."""
    is_edge = (distinct[:-1] >= inner[0]) & (distinct[1:] <= inner[1])
    if len(distinct) > bins:
        # A value that fills several bins by itself (zero, often) counts as one, leaving the others for the rest.
        mass = counts.astype(float)
        for _ in range(10):
            mass = np.minimum(mass, mass.sum() / bins)
        middles = (np.cumsum(mass) - mass / 2) / mass.sum()
        is_edge &= np.diff(np.floor(middles * bins)) > 0
    return privacy.round_edges(distinct[:-1][is_edge], distinct[1:][is_edge])


def _limits(values: Floats, inner: tuple[float, float]) -> tuple[float, float]:
    """Returns round bounds that hold a column's ordinary values, and do not depend on its few most extreme ones."""
    low, high = sorted(inner)
    middle = float(np.clip(np.median(values), low, high))

    def limit(end: float, extreme: float) -> float:
        if end == extreme:  # enough people share it
            return end
        return float(privacy.rounded(end + (end - middle), abs(end - middle) / 5 or abs(end) / 1000))

    return limit(low, values.min()), limit(high, values.max())
