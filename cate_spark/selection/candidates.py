"""The baskets that a record may come to hold: all of them for a few products, and a selection for many."""

from __future__ import annotations

from itertools import chain, combinations, islice
from typing import Protocol

import numpy as np

from cate_spark.data.column import products_of
from cate_spark.data.prices import Prices
from cate_spark.model.out_of_fold import OutOfFoldPredictions
from cate_spark.policy.objectives import LogLoss
from cate_spark.policy.policy import Basket, Pick
from cate_spark.selection.greedy import (
    Picks,
    basket_of,
    by_gain,
    by_gain_per_price,
    every_basket,
    greedy_stages,
)

_SCORING_ROWS = 25_000
_ODDS = 50  # per product tried: how much likelier a product must make the held-out labels
_LEAST_SHARE = 0.002  # of what all products tell together; less is an artefact of the classifier


class InformationMeasure(Protocol):
    def information(self, basket: Basket) -> float:
        """How much the basket tells, in any unit."""

    def informative(self) -> list[int]:
        """The products that are worth considering."""


def candidate_baskets(scorer: InformationMeasure, prices: Prices, size: int) -> list[Basket]:
    """At most `size` affordable baskets, smallest first. Each lists its products by their worth alone."""
    products = [product for product in scorer.informative() if prices.allows([product])]
    products.sort(key=lambda product: -scorer.information((product,)))
    baskets = list(
        map(basket_of, islice(every_basket(lambda _, product: Pick(product, 0), products, prices), size + 1))
    )
    if len(baskets) > size:
        baskets = _selection(scorer, products, prices, size)
    return sorted((tuple(sorted(basket, key=products.index)) for basket in baskets), key=len)


def require_candidate_count(baskets: int) -> None:
    if not 8 <= baskets <= 512:
        raise ValueError("baskets must be from 8 to 512")


class BasketScorer:
    """Measures baskets out of fold, on the head of the sample, and remembers the results for `replan`."""

    def __init__(self, out_of_fold: OutOfFoldPredictions) -> None:
        self._cached = out_of_fold.cached
        self._head = out_of_fold.take(np.arange(min(len(out_of_fold.sample), _SCORING_ROWS)))

    def information(self, basket: Basket) -> float:
        """The log of how much likelier the labels are with this basket than with none."""
        return self._log_loss(()) - self._log_loss(basket)

    def informative(self) -> list[int]:
        """The products that tell something, either alone or on top of all the others."""
        products = tuple(products_of(self._head.sample.batch.columns))
        whole = self.information(products)
        enough = max(np.log(_ODDS * max(len(products), 1)), _LEAST_SHARE * whole)
        return [
            product
            for product in products
            if self.information((product,)) > enough
            or whole - self.information(_without(products, product)) > enough
        ]

    def _log_loss(self, basket: Basket) -> float:
        head, sample = self._head, self._head.sample

        def total() -> np.ndarray:
            # With the classes as sampled: every record of a rare class is evidence in full.
            bits = LogLoss().losses(head.logits(head.holding(basket)) - sample.offset, sample.labels)
            return np.array([(bits * sample.evidence).sum() * np.log(2)])

        return float(self._cached("log_loss:", basket, total)[0])


def _selection(scorer: InformationMeasure, products: list[int], prices: Prices, size: int) -> list[Basket]:
    """The stages of two greedy picks, and then the baskets that lie closest to the pick by gain per price."""

    def measure(picks: Picks, product: int) -> Pick:
        basket = basket_of(picks)
        return Pick(product, scorer.information((*basket, product)) - scorer.information(basket))

    by_value, by_information = (
        basket_of(list(greedy_stages(measure, products, prices, merit, lazy=True))[-1])
        for merit in (by_gain_per_price, by_gain)
    )
    stages = [
        pick[:length] for pick in (by_value, by_information) for length in _lengths(len(pick), size // 4)
    ]
    variations = (
        (*others, by_value[last])
        for last in range(len(by_value))
        for skipped in range(min(last, 2) + 1)
        for others in combinations(by_value[:last], last - skipped)
    )
    baskets = dict.fromkeys(tuple(sorted(basket)) for basket in chain([()], stages, variations))
    return list(baskets)[:size]


def _lengths(longest: int, count: int) -> list[int]:
    """Every length if there is room; otherwise the steps grow with the basket."""
    if longest <= count:
        return list(range(1, longest + 1))
    return sorted(set(np.geomspace(longest, 1, count).round().astype(int).tolist()))


def _without(basket: Basket, product: int) -> Basket:
    return tuple(other for other in basket if other != product)
