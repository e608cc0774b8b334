"""The `fixed` selector: one basket of paid products for everyone, the best that the budgets allow or a random one.

A `Plan` says what to buy, with its spend and its gain (the loss avoided) per record. A `Frontier` holds a
selector's alternative plans. This selector gives one plan, but may give several if the label has over two classes.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from cate_spark.data.prices import Prices
from cate_spark.policy.policy import Basket, Plan
from cate_spark.selection import cate
from cate_spark.selection.candidates import BasketScorer, candidate_baskets
from cate_spark.selection.interface import Frontier, SelectorInput
from cate_spark.selection.losses import BasketLosses
from cate_spark.selection.review import review

PER_CLUSTER = False  # training runs this selector once, on the Spark driver, not in each cluster of records
SAMPLE_ROWS = 0  # it needs no records sampled for it, as it reads the out-of-fold predictions

_CANDIDATES = 128  # the most baskets that are compared


@dataclass(frozen=True)
class FixedBasketOptions:
    """The config's options for `selector: fixed`."""

    basket: Literal["best", "random"] = "best"
    draw: int = 0  # part of the seed: another number draws another random basket

    def __post_init__(self) -> None:
        if self.draw < 0:
            raise ValueError("draw must be zero or more")


Options = FixedBasketOptions


def select(inputs: SelectorInput, prices: Prices, options: FixedBasketOptions) -> Frontier:
    """Returns the plan of a random or the best basket. With over two classes, the `cate` selector finds the best."""
    spec, out_of_fold = inputs.spec, inputs.out_of_fold
    if options.basket == "random":
        basket = _random_basket(prices, np.random.default_rng([spec.seed, options.draw]))
        return Frontier((Plan.fixed(basket, prices.cost(basket)),), is_baseline=True)
    assert out_of_fold is not None
    if inputs.sample.classes != 2:
        proposed = cate.select(inputs, prices, cate.Options())
        return review(proposed, (), out_of_fold, np.arange(len(inputs.sample)), spec)
    losses = BasketLosses(spec, out_of_fold)
    candidates = candidate_baskets(BasketScorer(out_of_fold), prices, _CANDIDATES)
    return Frontier((_best_plan(candidates, losses, prices),), losses.objective.unit)


def _random_basket(prices: Prices, rng: np.random.Generator) -> Basket:
    """Returns the products that still fit the budgets when taken in a random order. With no budget, all fit."""
    basket: Basket = ()
    for product in rng.permutation(len(prices)).tolist():
        larger, average = (*basket, product), prices.budget.average
        if prices.allows(larger) and (average is None or prices.cost(larger) <= average):
            basket = larger
    return basket


def _best_plan(candidates: list[Basket], losses: BasketLosses, prices: Prices) -> Plan:
    """Returns the plan of the affordable basket that maximises: loss avoided - shadow price * mean cost.

    The shadow price is the least gain that a unit of spend must bring. The `waterfall` selector maximises the same
    measure, so the two can be compared fairly.
    """
    price, average = losses.shadow_price(prices, candidates), prices.budget.average
    gains = {basket: float((losses.saved(basket) * losses.shares) @ losses.exposure) for basket in candidates}
    bills = {basket: losses.mean_bill(basket, losses.prices) for basket in candidates}
    affordable = (basket for basket in candidates if average is None or bills[basket] <= average)
    best = max(affordable, key=lambda basket: gains[basket] - price * bills[basket], default=())
    gain_per_exposure = max(float((losses.saved(best) * losses.shares).sum()), 0.0)
    return replace(Plan.fixed(best, bills[best], gain_per_exposure), gain=gains[best])
