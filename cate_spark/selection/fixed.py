"""One basket for everyone: the best that the budgets allow, or a random one."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from cate_spark.core.policy import Basket, Plan
from cate_spark.core.prices import Prices
from cate_spark.selection import cate
from cate_spark.selection.evidence import Evidence, Frontier
from cate_spark.selection.review import review
from cate_spark.selection.waterfall.menu import draw_menu
from cate_spark.selection.waterfall.stakes import Stakes

PER_CLUSTER = False
SAMPLE_ROWS = 0

_MENU_SIZE = 128


@dataclass(frozen=True)
class Options:
    basket: Literal["best", "random"] = "best"
    draw: int = 0  # which random basket

    def __post_init__(self) -> None:
        if self.draw < 0:
            raise ValueError("draw must be zero or more")


def select(evidence: Evidence, prices: Prices, options: Options) -> Frontier:
    if options.basket == "random":
        basket = _random_basket(prices, np.random.default_rng([evidence.spec.seed, options.draw]))
        return Frontier((Plan.fixed(basket, prices.cost(basket)),))
    return _best_of_menu(evidence, prices) if evidence.sample.classes == 2 else _best_greedy(evidence, prices)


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


def _best_of_menu(evidence: Evidence, prices: Prices) -> Frontier:
    """Chosen from the waterfall's baskets and by its measure, so that the two are fair rivals."""
    assert evidence.validation is not None
    stakes = Stakes(evidence.spec, evidence.validation)
    menu = draw_menu(evidence.validation, prices, _MENU_SIZE)
    price = stakes.price_of_money(prices, menu)

    def saved(basket: Basket) -> np.ndarray:
        return (stakes.loss(()) - stakes.loss(basket)) * stakes.scale * stakes.shares

    gains = {basket: float(saved(basket) @ stakes.exposure) for basket in menu}
    affordable = (basket for basket in menu if _within_budgets(basket, prices))
    best = max(affordable, key=lambda basket: gains[basket] - price * prices.cost(basket))
    plan = Plan.fixed(best, prices.cost(best), max(float(saved(best).sum()), 0.0))
    return Frontier((replace(plan, gain=gains[best]),), stakes.unit)


def _best_greedy(evidence: Evidence, prices: Prices) -> Frontier:
    assert evidence.validation is not None
    proposed = cate.select(evidence, prices, cate.Options())
    return review(proposed, evidence.validation, np.arange(len(evidence.sample)), prices.budget)
