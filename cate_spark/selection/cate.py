"""CATE's selector (Das, Iyer and Natarajan, 2021): greedy conditional information under a budget."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.special import chdtri

from cate_spark.arrays import Flags, Floats
from cate_spark.features.column import FREE
from cate_spark.policy import Pick
from cate_spark.selection.greedy import greedy_frontier
from cate_spark.selection.information import Information
from cate_spark.selection.interface import Frontier, SelectorInput
from cate_spark.selection.search import Picks
from cate_spark.spec.prices import Prices

PER_CLUSTER = True
SAMPLE_ROWS = 0

_FALSE_ALARMS = 0.001  # the chance, at each step, that any column of noise passes for significant
_NEAR_COPY = 0.1  # the share of its score that a column must keep beside each known column alone
_ROUNDING = 1e-12


@dataclass(frozen=True)
class CateOptions:
    redundancy: Literal["mean", "sum"] = "mean"
    significance: bool = True
    review: bool = True
    relevance_weight: float = 1.0
    redundancy_weight: float = 1.0
    complementarity_weight: float = 1.0
    price_weight: float | None = None
    min_class_rows: int = 25

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, int | float) and not 0 <= value < np.inf:
                raise ValueError(f"{name} must be zero or more")


Options = CateOptions


def select(inputs: SelectorInput, prices: Prices, options: CateOptions) -> Frontier:
    runner_up_class = np.sort(inputs.counts.class_sizes)[-2]
    if runner_up_class < max(options.min_class_rows, 1) and not inputs.pooled:
        return Frontier(())
    frontier = greedy_frontier(
        InformationScorer(inputs, options).offers, inputs.products, prices, options.price_weight
    )
    as_published = not options.significance or options.price_weight is not None
    return frontier if options.review and not as_published else replace(frontier, challengers=None)


class InformationScorer:
    """Scores columns, and through them products, against the columns known so far."""

    def __init__(self, inputs: SelectorInput, options: CateOptions) -> None:
        self._options = options
        self._information = Information(inputs.counts)
        self._columns_of: dict[int, list[int]] = {}
        for index, column in enumerate(inputs.columns):
            self._columns_of.setdefault(column.product, []).append(index)
        self._observed = self._columns_of.pop(FREE, [])
        self._level = _FALSE_ALARMS / max(1, len(inputs.columns) - len(self._observed))
        self._against: dict[int, Floats] = {}

        information = self._information
        self._relevance = information.relevance - options.significance * information.relevance_bias
        self._is_relevant = self._is_significant(self._relevance, information.relevance_bias)

    def offers(self, picks: Picks) -> list[Pick]:
        known = [*self._observed, *(column for pick in picks for column, _ in pick.columns)]
        bought = {pick.product for pick in picks}
        scores = self.scores(known)
        return [
            self._offer(product, known, scores)
            for product, columns in self._columns_of.items()
            if product not in bought and any(scores[column] for column in columns)
        ]

    def scores(self, known: list[int]) -> Floats:
        """[column]: the information part of the paper's criterion where it counts, and elsewhere zero."""
        options, information = self._options, self._information
        scores = options.relevance_weight * self._relevance
        counts = self._is_relevant
        if known:
            interaction, extra_bias, conditional = np.stack([self._terms(column) for column in known], axis=1)
            weight = 1 if options.redundancy == "sum" else 1 / len(known)
            scores = scores + weight * interaction.sum(axis=0)
            # The interactions' errors are added as if they all agreed, which can only be too strict.
            noise = information.relevance_bias + (weight * np.sqrt(extra_bias).sum(axis=0)) ** 2
            counts = counts | self._is_significant(scores, noise)
            counts &= conditional.min(axis=0) > _NEAR_COPY * np.minimum(scores, self._relevance.clip(0))
        return np.where((scores > _ROUNDING) & (counts | (not options.significance)), scores, 0)

    def _offer(self, product: int, known: list[int], scores: Floats) -> Pick:
        """A product's gain is the greedy sum of its columns' scores."""
        waiting = list(self._columns_of[product])
        counted: list[tuple[int, float]] = []
        while scores[best := max(waiting, key=scores.__getitem__)] > 0:
            counted.append((best, float(scores[best])))
            waiting.remove(best)
            if not waiting:
                break
            scores = self.scores([*known, *(column for column, _ in counted)])
        return Pick(product, sum(score for _, score in counted), tuple(counted))

    def _terms(self, known: int) -> Floats:
        """Per column x: what the known column r adds to its score, that term's bias, and I(x; Y | r)."""
        if known not in self._against:
            options, terms = self._options, self._information.against(known)
            redundancy, complementarity = terms.redundancy, terms.conditional_redundancy
            extra_bias = terms.conditional_relevance_bias - self._information.relevance_bias
            if options.significance:
                redundancy = redundancy - terms.redundancy_bias
                complementarity = complementarity - terms.redundancy_bias - extra_bias
            interaction = (
                options.complementarity_weight * complementarity - options.redundancy_weight * redundancy
            )
            conditional = self._relevance + complementarity - redundancy
            self._against[known] = np.array([interaction, extra_bias.clip(0), conditional])
        return self._against[known]

    def _is_significant(self, corrected: Floats, bias: Floats) -> Flags:
        """A G-test whose degrees of freedom are matched to the estimate's own bias."""
        statistic_per_bit = 2 / self._information.bits_per_nat_of_sample
        freedom = np.maximum(bias * statistic_per_bit, 1)
        return corrected * statistic_per_bit + freedom > chdtri(freedom, self._level)
