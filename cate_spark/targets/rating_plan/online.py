"""The rating of one quote by a model that keeps a rating plan. `scoring.py` explains the steps."""

from __future__ import annotations

import math
from bisect import bisect_right
from dataclasses import replace
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from cate_spark.data.column import FREE
from cate_spark.data.single_cells import UNREADABLE, is_given
from cate_spark.model.model import UNDECIDED, Model
from cate_spark.online.points import RecordPoints, look_up
from cate_spark.online.purchases import PurchaseState, RecordRoute, as_products, places_to_complete
from cate_spark.online.record import Products, Record, UnreadableRecordError, value_reader
from cate_spark.online.scorer import RecordConclusion, RecordScorer
from cate_spark.policy.objectives import NO_DECISION
from cate_spark.policy.record_state import HELD, INELIGIBLE, OPEN, UNAVAILABLE
from cate_spark.policy.routing import in_order_of_worth
from cate_spark.targets.rating_plan.premiums import rounded_premiums
from cate_spark.targets.rating_plan.scoring import DECIDED_BY, DEFAULTS, INCUMBENT, rater_of

_FACTORS = "factors"  # the key of a record's `_Factors` among its cached outputs


class _Factors(NamedTuple):
    """A record's relativities, by column."""

    reported: dict[int, float]  # of the free factors, and of those whose report has data
    defaults: dict[int, float]


class RatingPlanRecordScorer(RecordScorer):
    """The scorer that gives one quote its premium, from its reports and the defaults of the others."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        table, rater = model.encoder.points_table, rater_of(model)
        assert table
        self._table, self._rater, self._needed = RecordPoints(table), rater, as_products(table.needed)
        self._factors = list(
            zip(rater.columns.tolist(), rater.products.tolist(), rater.missing.tolist(), strict=True)
        )
        self._defaults = [
            (index, each.level.points, each.declared, value_reader(factor.column), look_up(factor))
            for index, each in table.defaults.items()
            for factor in [table.variables[index]]
        ]
        self._dearest_rate = rater.base_rate * float(rater.dearest[rater.products != FREE].prod())
        self._by_worth = in_order_of_worth(
            model.prices, table.needed, rater.widths(len(table.needed))
        ).tolist()

    def check(self, record: Record) -> None:
        """Looks up the record's relativities, which it keeps with the record for the later steps."""
        defaults = {}
        for index, of_level, name, read, relativity_of in self._defaults:
            declared = math.nan
            if name and (value := read(cell := record.fields[name])) != UNREADABLE:
                declared = relativity_of(cell, value)
            if name and math.isnan(declared) and is_given(record.fields[name]):
                raise UnreadableRecordError
            defaults[index] = of_level if math.isnan(declared) else declared
        record.outputs[_FACTORS] = _Factors(self._table.by_column(record), defaults)

    def routing_state(self, state: PurchaseState) -> PurchaseState:
        if INELIGIBLE not in state.standing:
            return state
        return replace(state, standing=[HELD if own == INELIGIBLE else own for own in state.standing])

    def routing_score(self, record: Record, held: Products, path: Products) -> float:
        return self._premium(record, path & held)

    def conclude(
        self, record: Record, held: Products, state: PurchaseState, taken: RecordRoute
    ) -> RecordConclusion:
        premium, places = self._premium(record, held), taken.wanted_places()
        is_informed = self._needed <= state.having(HELD, INELIGIBLE)
        orders_all = (
            self.model.certificate_failed
            or self._highest_premium(record) > self._rater.premium_limit
            or (taken.deviated and not taken.passed_over & state.having(UNAVAILABLE))
        )
        if is_informed:
            places = {}
        elif orders_all:
            places = places_to_complete(self._by_worth, self.model.prices.reserved, state, may_order=True)
        if math.isnan(premium):
            places = {product: place for product, place in places.items() if state.standing[product] != OPEN}
            return RecordConclusion([premium], NO_DECISION, UNDECIDED, places, held)
        is_rated = is_informed or (taken.is_at_end and not orders_all)
        decided_by = INCUMBENT if self._needed <= held else DEFAULTS if is_rated else UNDECIDED
        return RecordConclusion([premium], bisect_right(self.cutoffs, premium), decided_by, places, held)

    def columns(self, conclusion: RecordConclusion, is_by_model: bool) -> dict[str, Any]:
        if not is_by_model:
            return {"decided_by": None, "premium": None}
        premium = Decimal(round(conclusion.outputs[0] * 100)).scaleb(-2)
        return {"decided_by": DECIDED_BY[conclusion.decided_by], "premium": premium}

    def _premium(self, record: Record, held: Products) -> float:
        premium: float | None = record.outputs.get(held)
        if premium is None:
            (reported, defaults), rater = record.outputs[_FACTORS], self._rater
            relativities = [
                reported.get(index, missing) if product == FREE or product in held else defaults[index]
                for index, product, missing in self._factors
            ]
            [rounded] = rounded_premiums(rater.base_rate, np.array(relativities)[:, None], rater.min_premium)
            premium = record.outputs[held] = float(rounded)
        return premium

    def _highest_premium(self, record: Record) -> float:
        reported = record.outputs[_FACTORS].reported
        known = math.prod(reported[index] for index, product, _ in self._factors if product == FREE)
        return float(max(self._dearest_rate * known, self._rater.min_premium))


SCORER = RatingPlanRecordScorer
