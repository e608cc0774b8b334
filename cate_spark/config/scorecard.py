"""A points scorecard or a rating plan: each variable's bins, and the points or the relativity of each bin."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Bin:
    """One row of a points table, which holds a range of numbers, some exact values, empty cells, or a mix of those."""

    points: float  # in a rating plan, the relativity
    range: tuple[float, float] | None = None  # the half-open interval [low, high)
    values: tuple[str, ...] = ()  # categories or special codes, as written; matched before any range
    missing: bool = False  # whether it holds empty cells
    label: str = field(default="", compare=False)  # as the table writes it


@dataclass(frozen=True)
class Variable:
    """One column's bins. The other fields describe how they were written, so they take no part in comparisons."""

    name: str
    bins: tuple[Bin, ...]  # no two of them hold the same value
    # Hand-written labels such as `<30` and `30-49`, parsed as ranges for a numeric column. `bins` has them as text.
    typed_ranges: tuple[Bin, ...] = field(default=(), compare=False)
    # The error message, if such labels could not be parsed as ranges.
    range_problem: str = field(default="", compare=False)
    # The decimals to which OptBinning rounded the bin edges. It is None in a table from any other source.
    printed_decimals: int | None = field(default=None, compare=False)
    # Whether the table has a `Special` row that may hold records, but does not say which values (such as -9) are in it.
    may_lack_codes: bool = field(default=False, compare=False)

    @property
    def number_bins(self) -> tuple[Bin, ...]:
        """The bins by which a column of numbers is scored."""
        return self.typed_ranges or self.bins

    @property
    def is_category(self) -> bool:
        """Whether the column is scored by exact values alone, as no bin is a range of numbers."""
        return all(each.range is None for each in self.number_bins)

    @property
    def special_codes(self) -> dict[float, float]:
        """The points of each exact value, such as -9, in a numeric variable."""
        bins = () if self.is_category else self.number_bins
        return {float(code): each.points for each in bins for code in each.values}


@dataclass(frozen=True)
class Scorecard:
    """A points table. A record's score is the base points plus those of its bin in each variable.

    A rating plan has the same form, but multiplies: its points are relativities, and its base points the base rate.
    """

    base_points: float
    variables: tuple[Variable, ...]
    has_base_row: bool = field(default=True, compare=False)  # without one, the base points are 0
    multiplies: bool = False
    checksums: dict[str, str] = field(default_factory=dict, compare=False)  # each file's SHA-256, by name

    @property
    def noun(self) -> str:
        return "rating plan" if self.multiplies else "points table"
