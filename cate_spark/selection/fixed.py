"""One basket for everyone: the best that the budgets allow, or a random one."""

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

PER_CLUSTER = False
SAMPLE_ROWS = 0

_CANDIDATES = 128


@dataclass(frozen=True)
class FixedBasketOptions:
    basket: Literal["best", "random"] = "best"
    draw: int = 0  # which random basket

    def __post_init__(self) -> None:
        if self.draw < 0:
            raise ValueError("draw must be zero or more")


Options = FixedBasketOptions


def select(inputs: SelectorInput, prices: Prices, options: FixedBasketOptions) -> Frontier:
    if options.basket == "random":
        basket = _random_basket(prices, np.random.default_rng([inputs.spec.seed, options.draw]))
        return Frontier((Plan.fixed(basket, prices.cost(basket)),), is_baseline=True)
    return _best_candidate(inputs, prices) if inputs.sample.classes == 2 else _best_greedy(inputs, prices)


def _within_budgets(basket: Basket, prices: Prices) -> bool:
    average = prices.budget.average
    return prices.allows(basket) and (average is None or prices.cost(basket) <= average)


def _random_basket(prices: Prices, rng: np.random.Generator) -> Basket:
    """Products in a random order, each taken if it still fits. With no budget, that is all of them."""
    basket: Basket = ()
    for product in rng.permutation(len(prices)).tolist():
        if _within_budgets((*basket, product), prices):
            basket = (*basket, product)
    return basket


def _best_candidate(inputs: SelectorInput, prices: Prices) -> Frontier:
    """Chosen from the waterfall's baskets and by its measure, so that the two are fair rivals."""
    assert inputs.out_of_fold is not None
    losses = BasketLosses(inputs.spec, inputs.out_of_fold)
    candidates = candidate_baskets(BasketScorer(inputs.out_of_fold), prices, _CANDIDATES)
    price = losses.shadow_price(prices, candidates)

    def saved(basket: Basket) -> np.ndarray:
        return (losses.smoothed(()) - losses.smoothed(basket)) * losses.shares

    gains = {basket: float(saved(basket) @ losses.exposure) for basket in candidates}
    bills, average = {basket: losses.mean_bill(basket) for basket in candidates}, prices.budget.average
    affordable = (basket for basket in candidates if average is None or bills[basket] <= average)
    best = max(affordable, key=lambda basket: gains[basket] - price * bills[basket], default=())
    plan = Plan.fixed(best, bills[best], max(float(saved(best).sum()), 0.0))
    return Frontier((replace(plan, gain=gains[best]),), losses.objective.unit)


def _best_greedy(inputs: SelectorInput, prices: Prices) -> Frontier:
    assert inputs.out_of_fold is not None
    proposed = cate.select(inputs, prices, cate.Options())
    return review(proposed, (), inputs.out_of_fold, np.arange(len(inputs.sample)), inputs.spec)
