"""One input column: how its cells become numbers, and those numbers bins."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Codes, Flags, Floats, Ints
from cate_spark.features.bucketizer import Bucketizer
from cate_spark.features.cells import guess_kind, is_missing_word, level_key, to_days, to_levels, to_numbers

FREE = -1  # the product of an observed column

# Bin codes. A number's special codes follow EMPTY, then its quantile bins. A category's levels follow OTHER.
EMPTY = 0
OTHER = 1
NOT_BOUGHT = 255

FINE_BINS, COARSE_BINS = 63, 8
FINE_LEVELS, COARSE_LEVELS = 250, 14


@dataclass(frozen=True, eq=False)
class Column:
    """Fine bins serve the trees; coarse ones the counts and drift."""

    name: str
    product: int
    kind: str  # number, date or category
    levels: tuple[str, ...] = ()  # most common first
    specials: tuple[float, ...] = ()
    edges: Floats = field(default_factory=lambda: np.empty(0))
    coarse_edges: Floats = field(default_factory=lambda: np.empty(0))
    exact: bool = False  # whether levels are compared as exact text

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
    ) -> Column:
        kind = "number" if numeric else "category" if categorical or exact else guess_kind(cells)
        if kind == "category":
            return cls(name, product, kind, levels=_common_levels(cells, exact), exact=exact)
        values, _ = cls(name, product, kind, specials=specials).read(cells)
        distinct, counts = np.unique(
            values[~np.isnan(values) & ~np.isin(values, specials)], return_counts=True
        )
        return cls(
            name,
            product,
            kind,
            specials=specials,
            edges=_quantile_edges(distinct, counts, FINE_BINS),
            coarse_edges=_quantile_edges(distinct, counts, COARSE_BINS),
        )

    @property
    def is_category(self) -> bool:
        return self.kind == "category"

    @property
    def fine_bins(self) -> int:
        return 2 + len(self.levels) + len(self.specials) + len(self.edges)

    @property
    def coarse_bins(self) -> int:
        return 2 + min(len(self.levels), COARSE_LEVELS) + len(self.specials) + len(self.coarse_edges)

    def read(self, cells: pa.Array) -> tuple[Floats, Flags]:
        """Values, NaN where empty, and which cells are unreadable. A category's value is its fine code."""
        if self.kind == "date":
            return to_days(cells)
        if self.kind == "number":
            values, unreadable = to_numbers(cells)
            return self._with_exact_specials(values, cells.type == pa.float32()), unreadable
        found = to_levels(cells, self.exact)
        values = np.array([*map(self._level_code, found.keys), np.nan])
        return values[found.indices], np.zeros(len(cells), bool)

    def is_delivered(self, values: Floats) -> Flags:
        """Which values show that the product was bought. NA and NULL do not, even where they are levels."""
        delivered = values == values
        for code in self._null_codes:
            delivered &= values != code
        return delivered

    def fine_codes(self, values: Floats) -> Codes:
        if self.is_category:
            return np.fmax(values, EMPTY).astype(np.uint8)
        return self._bin(values, self._fine_bucketizer)

    def coarse_codes(self, values: Floats) -> Codes:
        if self.is_category:
            codes = self.fine_codes(values)
            return np.where(codes < self.coarse_bins, codes, np.uint8(OTHER))
        return self._bin(values, Bucketizer(self.coarse_edges))

    def coarse_counts(self, values: Floats, holders: int) -> Ints:
        """[coarse code], among the `holders`. The values of all other records are NaN."""
        if self.is_category:
            counts = np.bincount(self.coarse_codes(values), minlength=self.coarse_bins)
        else:
            # Counting what lies above each edge is several times as fast as giving each value its code.
            above = [np.count_nonzero(values > edge) for edge in (-np.inf, *self.coarse_edges)]
            specials = [np.count_nonzero(values == special) for special in self.specials]
            quantities = -np.diff([*above, 0])
            np.subtract.at(
                quantities, np.searchsorted(self.coarse_edges, self.specials), np.array(specials, int)
            )
            counts = np.array([0, *specials, *quantities])
        counts[EMPTY] = holders - counts[EMPTY + 1 :].sum()
        return counts

    def is_quantity(self, values: Floats) -> Flags:
        return ~np.isnan(values) & ~np.isin(values, self.specials) & (not self.is_category)

    def describe(self, value: float) -> str:
        """One value in the column's own units."""
        if np.isnan(value):
            return "empty"
        if self.is_category:
            return "other" if value == OTHER else self.levels[int(value) - OTHER - 1]
        if self.kind == "date":
            return str(np.datetime64(int(value), "D"))
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"

    @cached_property
    def _level_codes(self) -> dict[str, int]:
        # An older model may have two spellings of what is now one level. The commoner stands for both.
        codes = reversed(list(enumerate(self.levels, OTHER + 1)))
        return {level_key(level, self.exact): code for code, level in codes}

    @cached_property
    def _null_codes(self) -> list[int]:
        # Where history has None, it is an answer, as in None, Minor and Serious.
        levels = {} if self.exact else self._level_codes
        return [code for key, code in levels.items() if is_missing_word(key) and key != "none"]

    def _level_code(self, key: str) -> float:
        """In a priced column, an NA that history never had is a blank, and not a new level."""
        return self._level_codes.get(key, np.nan if self.product != FREE and is_missing_word(key) else OTHER)

    def _with_exact_specials(self, values: Floats, is_float32: bool) -> Floats:
        """A float32 holds only the nearest value to a special one, and keeps that error when widened."""
        with np.errstate(over="ignore"):
            for special in self.specials:
                if float(nearest := np.float32(special)) != special and (is_float32 or special % 1):
                    values = np.where(values.astype(np.float32) == nearest, special, values)
        return values

    @cached_property
    def _fine_bucketizer(self) -> Bucketizer:
        return Bucketizer(self.edges)

    def _bin(self, values: Floats, bucketizer: Bucketizer) -> Codes:
        codes = bucketizer.edges_below(values) + np.uint8(1 + len(self.specials))
        codes *= (values == values).view(np.uint8)
        for code, special in enumerate(self.specials, EMPTY + 1):
            codes[values == special] = code
        return codes


def products_of(columns: Iterable[Column]) -> list[int]:
    """The products that have any of these columns."""
    return sorted({column.product for column in columns} - {FREE})


def _common_levels(cells: pa.Array, exact: bool) -> tuple[str, ...]:
    found = to_levels(cells, exact)
    counts = np.bincount(found.indices[found.indices >= 0], minlength=len(found.keys))
    totals: Counter[str] = Counter()
    spelling: dict[str, str] = {}
    for key, written, count in zip(found.keys, found.spellings, counts, strict=True):
        totals[key] += int(count)
        spelling[key] = min(spelling.get(key, written), written)
    ranked = sorted(+totals, key=lambda key: (-totals[key], key))
    return tuple(spelling[key] for key in ranked[:FINE_LEVELS])


def _quantile_edges(distinct: Floats, counts: np.ndarray, bins: int) -> Floats:
    between = distinct[:-1] / 2 + distinct[1:] / 2
    if len(distinct) <= bins:
        return between
    # A value that fills several bins by itself (zero, often) counts as one, leaving the others for the rest.
    mass = counts.astype(float)
    for _ in range(10):
        mass = np.minimum(mass, mass.sum() / bins)
    middles = (np.cumsum(mass) - mass / 2) / mass.sum()
    return between[np.diff(np.floor(middles * bins)) > 0]
