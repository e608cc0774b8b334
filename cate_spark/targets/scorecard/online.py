"""The scoring of one record by a model that keeps a scorecard's decisions. `scoring.py` explains the steps."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

from cate_spark.data.column import FREE
from cate_spark.data.single_cells import UNREADABLE, number_of
from cate_spark.model.model import UNDECIDED, Model
from cate_spark.model.trees.leaf_table import LeafTable
from cate_spark.online.points import RecordPoints
from cate_spark.online.purchases import (
    BLOCKED,
    NOTHING,
    PurchaseState,
    RecordRoute,
    as_products,
    places_to_complete,
)
from cate_spark.online.record import Products, Record, UnreadableRecordError
from cate_spark.online.scorer import RecordConclusion, RecordScorer
from cate_spark.policy.objectives import NO_DECISION
from cate_spark.policy.record_state import INELIGIBLE, OPEN
from cate_spark.policy.routing import in_order_of_worth
from cate_spark.targets.scorecard.estimator import DECIMALS
from cate_spark.targets.scorecard.scoring import (
    BOUNDS,
    DECIDED_BY,
    ESTIMATED,
    INCUMBENT,
    LEAST_SHORTFALL,
    estimator_of,
)

_STEPS = 10.0**DECIMALS
_POINTS = "points"  # the key of a record's `_Points` among its cached outputs


class _Points(NamedTuple):
    by_column: dict[int, float]
    by_product: list[float]  # and last of all, the base points with those of the free columns
    supplied_score: float


class _Score(NamedTuple):
    """The points so far or an estimate of the full score, and the least and the most that the score can be."""

    value: float
    spread: float
    low: float
    high: float


class ScorecardRecordScorer(RecordScorer):
    """The scorer that decides one record by the scorecard's full score, its bounds or an estimate."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        spec, estimator, table = model.spec, estimator_of(model), model.encoder.points_table
        bounds, self._estimator = estimator.bounds, estimator
        self._table, self._base_points = table and RecordPoints(table), table.base_points if table else 0.0
        self._owners, self._products = [each.product for each in model.encoder.columns], len(spec.products)
        self._needed, self._no_hit = as_products(bounds.needed), bounds.no_hit.tolist()
        self._ranges, self._regressions = cache(self._range_to_come), cache(self._regression)
        self._by_worth = in_order_of_worth(model.prices, bounds.needed, bounds.most - bounds.least).tolist()
        self._required_for = list(map(as_products, model.prices.required_for.T))
        self._midpoints = [lower / 2 + upper / 2 for lower, upper in pairwise(self.cutoffs)]
        self._estimated_bands, self._has_bounds = spec.estimated_bands, bool(spec.bounds)
        self._explained_estimates = spec.explained_decisions if spec.explains_estimates else ()
        self._reference = [] if model.classifier.reference is None else model.classifier.reference.tolist()

    def check(self, record: Record) -> None:
        """Looks up the record's points, which it keeps with the record for the later steps."""
        by_column = self._table.by_column(record) if self._table else {}
        by_product = [0.0] * self._products + [self._base_points]
        for index, points in by_column.items():
            by_product[self._owners[index]] += points
        name = self.model.spec.score_column
        if (supplied := number_of(record.fields.get(name)) if name else math.nan) == UNREADABLE:
            raise UnreadableRecordError
        record.outputs[_POINTS] = _Points(by_column, by_product, supplied)

    def routing_score(self, record: Record, held: Products, path: Products) -> float:
        score = self._estimate(record, held, path)
        nearest = self.cutoffs[bisect_left(self._midpoints, score.value)]
        return math.nan if self._is_settled(score) else (score.value - nearest) / score.spread

    def conclude(
        self, record: Record, held: Products, state: PurchaseState, taken: RecordRoute
    ) -> RecordConclusion:
        seen, estimated = self._with_required(record, held, taken)
        bounds, places, standing = self._bounds(record, held), taken.wanted_places(), state.standing
        score = _clipped(0.0 if math.isnan(estimated.value) else estimated.value, bounds)
        is_settled, band = self._is_settled(bounds), self._band(score)
        is_uncertified = self.model.certificate_failed or (
            taken.is_at_end
            and not is_settled
            and self._is_uncertified(record, seen, self._band(estimated.value), band)
        )
        is_off_path = (
            taken.deviated
            or is_uncertified
            or any(standing[product] in BLOCKED for product in places)
            or bool(record.without_data & self.unfamiliar & seen & self._needed)
            or any(standing[product] == INELIGIBLE for product in self._estimator.untested_if_ineligible)
        )
        if math.isnan(score) and self._table:
            decided_by = UNDECIDED
        elif self._needed <= held or is_settled:
            decided_by = INCUMBENT if self._needed <= held else BOUNDS
        else:
            decided_by = ESTIMATED if taken.is_at_end and not is_off_path else UNDECIDED

        if is_settled:
            places = {}
        elif is_off_path:
            may_order = is_uncertified or state.rounds_left > 0
            places = places_to_complete(self._by_worth, self.model.prices.reserved, state, may_order)
            if any(standing[product] in BLOCKED for product in self._estimator.indispensable):
                places = {product: place for product, place in places.items() if standing[product] != OPEN}
        return RecordConclusion([score], band, decided_by, places, held & record.held)

    def columns(self, conclusion: RecordConclusion, is_by_model: bool) -> dict[str, Any]:
        [score] = conclusion.outputs
        decided_by = DECIDED_BY[conclusion.decided_by] if is_by_model else None
        return {"decided_by": decided_by, "incumbent_score": None if math.isnan(score) else score}

    def contributions(self, record: Record, conclusion: RecordConclusion) -> Sequence[float]:
        points = record.outputs[_POINTS].by_column
        return [points.get(index, math.nan) - usual for index, usual in enumerate(self._reference)]

    def _with_required(self, record: Record, held: Products, taken: RecordRoute) -> tuple[Products, _Score]:
        """Returns the path with the held products that its decision requires, and the estimate from those."""
        seen, available = taken.path, held if taken.is_at_end else NOTHING
        estimated = self._estimate(record, held, seen)
        while (lacking := self._required_for[self._band(estimated.value)] - seen) and lacking <= available:
            seen |= lacking
            estimated = self._estimate(record, held, seen)
        return seen, estimated

    def _is_uncertified(self, record: Record, seen: Products, estimated_band: int, final_band: int) -> bool:
        if self._has_bounds and not self._required_for[estimated_band] <= seen:
            return False
        if estimated_band not in self._estimated_bands or estimated_band != final_band:
            return True
        if estimated_band not in self._explained_estimates:
            return False
        sign, visible = 1 if self.model.spec.higher_is_worse else -1, {FREE, *seen}
        points = record.outputs[_POINTS].by_column.items()
        gaps = (
            sign * (own - self._reference[index]) for index, own in points if self._owners[index] in visible
        )
        return not any(gap > LEAST_SHORTFALL for gap in gaps)

    def _estimate(self, record: Record, held: Products, path: Products) -> _Score:
        """Returns the estimate from the products on the path, or from all that are held if they give the full score."""
        shown = (path | held if self._needed <= held else path) & record.held
        score: _Score | None = record.outputs.get(shown)
        if score is None:
            score = bounds = self._bounds(record, shown)
            if not self._needed <= shown:
                basket = shown & self._needed
                to_come, log_spread = self._regressions(basket).logits(record.codes, basket)
                score = _Score(
                    _clipped(bounds.value + to_come, bounds), math.exp(log_spread), bounds.low, bounds.high
                )
            record.outputs[shown] = score
        return score

    def _bounds(self, record: Record, held: Products) -> _Score:
        """Returns the points of the held products, and the range of the full score."""
        _, by_product, supplied = record.outputs[_POINTS]
        if len(held) == self._products and not (self._table and math.isnan(supplied)):
            return _Score(supplied, 1.0, supplied, supplied)
        in_hand, (least, most) = by_product[FREE], self._ranges(held)
        for product in sorted(held & self._needed):
            in_hand += self._no_hit[product] if product in record.without_data else by_product[product]
        return _Score(_rounded(in_hand), 1.0, _rounded(in_hand + least), _rounded(in_hand + most))

    def _range_to_come(self, held: Products) -> tuple[float, float]:
        bounds, lacking = self._estimator.bounds, [product not in held for product in range(self._products)]
        return float(bounds.least[lacking].sum()), float(bounds.most[lacking].sum())

    def _regression(self, basket: Products) -> LeafTable:
        [regression] = (each for each in self._estimator.regressions if basket == frozenset(each.basket))
        return LeafTable([regression.mean, regression.log_spread], self.model.encoder.columns)

    def _band(self, score: float) -> int:
        return NO_DECISION if math.isnan(score) else bisect_right(self.cutoffs, score)

    def _is_settled(self, score: _Score) -> bool:
        return bisect_right(self.cutoffs, score.low) == bisect_right(self.cutoffs, score.high)


SCORER = ScorecardRecordScorer


def _clipped(value: float, bounds: _Score) -> float:
    return math.nan if math.isnan(bounds.low) else min(max(value, bounds.low), bounds.high)


def _rounded(score: float) -> float:
    return round(score * _STEPS) / _STEPS if math.isfinite(score) else score
