"""The baskets that a record may come to hold: all of them for a few products, and a selection for many."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, combinations, islice

import numpy as np

from cate_spark.features.column import FREE
from cate_spark.model.out_of_fold import OutOfFoldPredictions
from cate_spark.policy import Basket
from cate_spark.selection.waterfall.stakes import log_loss
from cate_spark.spec.prices import Prices

_SCORING_ROWS = 25_000
_ODDS = 50  # per product tried: how much likelier a product must make the held-out labels
_LEAST_SHARE = 0.002  # of what all products tell together; less is an artefact of the classifier


def candidate_baskets(out_of_fold: OutOfFoldPredictions, prices: Prices, size: int) -> list[Basket]:
    """At most `size` affordable baskets, smallest first. Each lists its products by their worth alone."""
    scorer = BasketScorer(out_of_fold)
    products = [product for product in scorer.informative() if prices.allows([product])]
    products.sort(key=lambda product: -scorer.information((product,)))
    baskets = list(islice(_every_basket(products, prices), size + 1))
    if len(baskets) > size:
        baskets = _selection(scorer, products, prices, size)
    return sorted((tuple(sorted(basket, key=products.index)) for basket in baskets), key=len)


def require_candidate_count(baskets: int) -> None:
    if not 8 <= baskets <= 512:
        raise ValueError("baskets must be from 8 to 512")


class BasketScorer:
    """Measures baskets out of fold, on the head of the sample, and remembers the results for `replan`."""

    def __init__(self, out_of_fold: OutOfFoldPredictions) -> None:
        self._tables = out_of_fold.tables
        self._head = out_of_fold.take(np.arange(min(len(out_of_fold.sample), _SCORING_ROWS)))

    def information(self, basket: Basket) -> float:
        """The log of how much likelier the labels are with this basket than with none."""
        return self._log_loss(()) - self._log_loss(basket)

    def informative(self) -> list[int]:
        """The products that tell something, either alone or on top of all the others."""
        products = tuple(sorted({column.product for column in self._head.sample.batch.columns} - {FREE}))
        whole = self.information(products)
        enough = max(np.log(_ODDS * max(len(products), 1)), _LEAST_SHARE * whole)
        return [
            product
            for product in products
            if self.information((product,)) > enough
            or whole - self.information(_without(products, product)) > enough
        ]

    def _log_loss(self, basket: Basket) -> float:
        key = "log_loss:" + ",".join(map(str, sorted(basket)))
        if key not in self._tables:
            head, sample = self._head, self._head.sample
            # As sampled, not as weighted: every record of a rare class is evidence in full.
            scores = head.logits(head.holding(basket))[:, 0] - sample.offset
            self._tables[key] = np.array([log_loss(scores, sample.labels).sum()])
        return float(self._tables[key][0])


def _every_basket(products: list[int], prices: Prices) -> Iterator[Basket]:
    baskets: list[Basket] = [()]
    for basket in baskets:
        yield basket
        later = products[products.index(basket[-1]) + 1 :] if basket else products
        baskets += [(*basket, product) for product in later if prices.allows((*basket, product))]


def _selection(scorer: BasketScorer, products: list[int], prices: Prices, size: int) -> list[Basket]:
    """The stages of two greedy picks, and then the baskets that lie closest to the thriftier one."""
    by_value = _greedy(scorer, products, prices, per_price=True)
    by_gain = _greedy(scorer, products, prices, per_price=False)
    stages = [pick[:length] for pick in (by_value, by_gain) for length in _lengths(len(pick), size // 4)]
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


def _greedy(scorer: BasketScorer, products: list[int], prices: Prices, per_price: bool) -> Basket:
    """A product's merit seldom grows with the basket, so only the leading one is measured again."""
    basket: Basket = ()
    merits = dict.fromkeys(products, np.inf)
    measured: set[int] = set()
    while merits:
        leader = max(merits, key=merits.__getitem__)
        if not prices.allows((*basket, leader)):
            del merits[leader]
        elif leader in measured:
            basket, measured = (*basket, leader), set()
            del merits[leader]
        else:
            gain = scorer.information((*basket, leader)) - scorer.information(basket)
            merits[leader] = gain / max(prices.extra_costs(basket)[leader], 1e-9) if per_price else gain
            measured.add(leader)
    return basket


def _without(basket: Basket, product: int) -> Basket:
    return tuple(other for other in basket if other != product)
