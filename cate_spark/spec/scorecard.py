"""A points scorecard: each variable's bins, and the points that each bin scores."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Bin:
    """It holds a range of numbers, some exact values, empty cells, or any mix of the three."""

    points: float
    range: tuple[float, float] | None = None  # from the first, included, up to the second, left out
    values: tuple[str, ...] = ()  # categories or special codes, as written; they outrank every range
    missing: bool = False


@dataclass(frozen=True)
class Variable:
    name: str
    bins: tuple[Bin, ...]  # no two of them hold the same value

    @property
    def is_category(self) -> bool:
        return all(each.range is None for each in self.bins)

    @property
    def special_codes(self) -> dict[float, float]:
        """Their points, in a numeric variable."""
        return {} if self.is_category else {float(code): b.points for b in self.bins for code in b.values}


@dataclass(frozen=True)
class Scorecard:
    base_points: float
    variables: tuple[Variable, ...]
