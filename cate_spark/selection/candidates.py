"""The candidate baskets among which the waterfall, borderline and fixed selectors choose.

A basket is a set of paid products. With a few products every basket is a candidate, and with many, the promising ones.
"""

from __future__ import annotations

from itertools import chain, combinations, islice
from typing import Protocol

import numpy as np

from cate_spark.data.column import products_of
from cate_spark.data.prices import Prices
from cate_spark.model.out_of_fold import OutOfFoldPredictions
from cate_spark.policy.objectives import LogLoss
from cate_spark.policy.policy import Basket, Pick
from cate_spark.selection import greedy

_SCORING_ROWS = 25_000
_ODDS = 50  # a product must multiply the held-out likelihood by this, times the number of products
_LEAST_SHARE = 0.002  # of the information in all products together; less is an artefact of the classifier


def candidate_baskets(scorer: InformationMeasure, prices: Prices, size: int) -> list[Basket]:
    """Returns at most `size` affordable baskets, smallest first, each with its most informative product first."""
    products = [product for product in scorer.informative() if prices.allows([product])]
    products.sort(key=lambda product: -scorer.information((product,)))
    affordable = greedy.every_basket(lambda _, product: Pick(product, 0), products, prices)
    baskets = [greedy.basket_of(picks) for picks in islice(affordable, size + 1)]
    if len(baskets) > size:
        baskets = _promising_baskets(scorer, products, prices, size)
    return sorted((tuple(sorted(basket, key=products.index)) for basket in baskets), key=len)


class InformationMeasure(Protocol):
    """A measure of how much products tell about what is predicted."""

    def information(self, basket: Basket) -> float:
        """Returns how much the basket tells, in any unit."""

    def informative(self) -> list[int]:
        """Returns the products that are worth considering."""


class BasketScorer:
    """An `InformationMeasure` by out-of-fold log loss on the sample's first records. Losses are cached for reuse."""

    def __init__(self, out_of_fold: OutOfFoldPredictions) -> None:
        self._cached = out_of_fold.cached
        self._head = out_of_fold.take(np.arange(min(len(out_of_fold.sample), _SCORING_ROWS)))

    def information(self, basket: Basket) -> float:
        """Returns the labels' log-likelihood with this basket less that with no paid product, in nats."""
        return self._log_loss(()) - self._log_loss(basket)

    def informative(self) -> list[int]:
        """Returns the products that tell something, either alone or on top of all the others."""
        products = tuple(products_of(self._head.sample.batch.columns))
        whole = self.information(products)
        enough = max(np.log(_ODDS * max(len(products), 1)), _LEAST_SHARE * whole)
        return [
            product
            for product in products
            if self.information((product,)) > enough
            or whole - self.information(greedy.without(products, product)) > enough
        ]

    def _log_loss(self, basket: Basket) -> float:
        head, sample = self._head, self._head.sample

        def total() -> np.ndarray:
            # With the classes as sampled: every record of a rare class is evidence in full.
            bits = LogLoss().losses(head.logits(head.holding(basket)) - sample.offset, sample.labels)
            return np.array([(bits * sample.evidence).sum() * np.log(2)])

        return float(self._cached("log_loss:", basket, total)[0])


def require_candidate_count(baskets: int) -> None:
    """Raises ValueError if a selector's `baskets` option is out of range."""
    if not 8 <= baskets <= 512:
        raise ValueError("baskets must be from 8 to 512")


def _promising_baskets(
    scorer: InformationMeasure, products: list[int], prices: Prices, size: int
) -> list[Basket]:
    """Returns up to `size` baskets: each step of two greedy searches, then variations on the one by gain per price."""

    def measure(picks: greedy.Picks, product: int) -> Pick:
        basket = greedy.basket_of(picks)
        return Pick(product, scorer.information((*basket, product)) - scorer.information(basket))

    by_value, by_information = (
        greedy.basket_of(list(greedy.greedy_stages(measure, products, prices, merit, lazy=True))[-1])
        for merit in (greedy.by_gain_per_price, greedy.by_gain)
    )
    orders = by_value, by_information
    stages = [order[:length] for order in orders for length in _lengths(len(order), size // 4)]
    # Each prefix of the order by gain per price, without up to two of its earlier products.
    variations = (
        (*others, by_value[last])
        for last in range(len(by_value))
        for skipped in range(min(last, 2) + 1)
        for others in combinations(by_value[:last], last - skipped)
    )
    baskets = dict.fromkeys(tuple(sorted(basket)) for basket in chain([()], stages, variations))
    return list(baskets)[:size]


def _lengths(longest: int, count: int) -> list[int]:
    """Returns up to `count` basket sizes: all of them if there is room, and otherwise geometrically spaced ones."""
    if longest <= count:
        return list(range(1, longest + 1))
    return sorted(set(np.geomspace(longest, 1, count).round().astype(int).tolist()))
