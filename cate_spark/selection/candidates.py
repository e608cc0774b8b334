"""Searches for baskets (sets of paid products) that fit a budget: a shortlist of candidates, and greedy selection.

With a few products every affordable basket is a candidate, and with many, greedy steps find the promising ones.
A `Pick` is one product with the gain that it added, as the caller measures it, and `Picks` is a basket in the order of
selection. A stage is the basket after some number of greedy steps. A `Choice` is a basket with its total gain. A `Plan`
ranks choices: the one to buy, then fallbacks for when it cannot be ordered. A `Frontier` holds alternative plans.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import chain, combinations, islice
from typing import Protocol

import numpy as np

from cate_spark.config.money import UNIT
from cate_spark.data.column import products_of
from cate_spark.data.prices import Prices
from cate_spark.model.families import Response
from cate_spark.model.out_of_fold import OutOfFoldPredictions
from cate_spark.policy.policy import Basket, Branch, Choice, Node, Pick, Plan
from cate_spark.selection.interface import Frontier

Picks = tuple[Pick, ...]
Offers = Callable[[Picks], Sequence[Pick]]  # given a basket, each further product that would add some gain
Measure = Callable[[Picks, int], Pick | None]  # what one product would add to a basket, or None if nothing
Merit = Callable[[float, int], float]  # the score by which products are ranked, from gain and price

_MOST_CHOICES = 16  # in one plan, counting the first choice and its fallbacks
_MOST_LEADERS = 6  # how many of the top products are tried alone, and left out in turn
_SCORING_ROWS = 25_000  # the most records on which a basket's information is measured
_COUNT_ROWS = 200_000  # the same for claim counts, in which each record says far less
_ODDS = 50  # a product must multiply the held-out likelihood by this, times the number of products
_LEAST_SHARE = 0.002  # of the information in all products together; less is an artefact of the classifier


def candidate_baskets(scorer: InformationMeasure, prices: Prices, size: int) -> list[Basket]:
    """Returns at most `size` affordable baskets, smallest first, each with its most informative product first."""
    products = [product for product in scorer.informative() if prices.allows([product])]
    products.sort(key=lambda product: -scorer.information((product,)))
    affordable = every_basket(lambda _, product: Pick(product, 0), products, prices)
    baskets = [basket_of(picks) for picks in islice(affordable, size + 1)]
    if len(baskets) > size:
        baskets = _promising_baskets(scorer, products, prices, size)
    return sorted((tuple(sorted(basket, key=products.index)) for basket in baskets), key=len)


def greedy_frontier(
    offers: Offers, products: Sequence[int], prices: Prices, price_weight: float | None = None
) -> Frontier:
    """Returns a `Frontier`: a plan for each stage, from buying nothing upwards, and runner-up plans ("challengers").

    Products are ranked by gain per unit of price, and the best single product gets a plan too. With a `price_weight`
    they are ranked by gain less that weight times the price (Das, Iyer and Natarajan, 2021). The challengers, which a
    later out-of-fold check may prefer, are the top single products, the results of searching again without each top
    product and, if there are few products, every affordable basket.
    """
    offered = cache(lambda picks: {pick.product: pick for pick in offers(picks)})

    def measure(picks: Picks, product: int) -> Pick | None:
        return offered(picks).get(product)

    def merit(gain: float, price: int) -> float:
        return by_gain_per_price(gain, price) if price_weight is None else gain - price_weight * price / UNIT

    def grow(merit: Merit, excluded: int | None = None) -> list[Picks]:
        return list(greedy_stages(measure, [p for p in products if p != excluded], prices, merit))

    stages = grow(merit)
    if price_weight is None:
        # Rank by gain alone too: under an average budget or a cap on products, expensive ones can win at any size.
        several = prices.budget.average is not None or len(stages[-1]) == prices.max_products
        stages += [picks for picks in grow(by_gain) if several or len(picks) == 1]

    singles = [(pick,) for pick in offered(()).values() if prices.allows([pick.product])]
    singles.sort(key=_gain, reverse=True)
    alternatives = [grow(merit, excluded=pick.product) for pick in max(stages, key=_gain)[:_MOST_LEADERS]]
    challengers = [*(alternative[-1] for alternative in alternatives), *singles[:_MOST_LEADERS]]
    if prices.budget.average is not None:
        challengers += [picks for alternative in alternatives for picks in alternative[:_MOST_LEADERS]]
    if len(singles) <= _MOST_LEADERS:
        challengers += every_basket(measure, [pick.product for (pick,) in singles], prices)

    choices = map(_choice, dict.fromkeys(chain(stages, singles, challengers, *alternatives)))
    best_first = sorted(choices, key=lambda choice: -choice.gain)
    costs = {choice: prices.cost(choice.basket) for choice in best_first}
    return Frontier(
        plans=tuple(_plan(picks, costs, prices) for picks in dict.fromkeys(stages)),
        challengers=tuple(_plan(picks, costs, prices) for picks in _new_challengers(stages, challengers)),
    )


def greedy_stages(
    measure: Measure, products: Sequence[int], prices: Prices, merit: Merit, lazy: bool = False
) -> Iterator[Picks]:
    """Yields the stages from nothing upwards, each adding the affordable product of most merit. Ties go to the first.

    A `lazy` search assumes that merit never grows with the basket, and so skips products that can no longer win.
    """
    picks: Picks = ()
    merit_ceilings = dict.fromkeys(products, math.inf)
    while True:
        yield picks
        extra_costs, has_room = prices.extra_costs(basket_of(picks)), prices.has_room(basket_of(picks))
        best: tuple[float, float, Pick] | None = None
        for product in sorted(merit_ceilings, key=lambda product: -merit_ceilings[product]):
            if best and merit_ceilings[product] < best[0]:
                break
            if has_room[product] and (pick := measure(picks, product)):
                offer = merit(pick.gain, int(extra_costs[product])), pick.gain, pick
                best = offer if not best or offer[:2] > best[:2] else best
                merit_ceilings[product] = offer[0] if lazy else math.inf
        if not best:
            return
        picks = (*picks, best[2])
        del merit_ceilings[best[2].product]


def every_basket(measure: Measure, products: Sequence[int], prices: Prices) -> Iterator[Picks]:
    """Yields the affordable baskets, smallest first, leaving out any with a product that adds nothing."""
    found: list[tuple[Picks, int]] = [((), 0)]  # each basket, with the position from which it may be extended
    for picks, start in found:
        yield picks
        has_room = prices.has_room(basket_of(picks))
        for position, product in enumerate(products[start:], start):
            if has_room[product] and (pick := measure(picks, product)):
                found.append(((*picks, pick), position + 1))


def useful_choices(choices: Iterable[Choice]) -> tuple[Choice, ...]:
    """Returns up to _MOST_CHOICES choices, stopping at an empty basket and skipping supersets of earlier baskets.

    A superset is useless as a fallback: it cannot be ordered whenever the earlier basket cannot.
    """
    kept: list[Choice] = []
    for choice in choices:
        if not choice.basket or len(kept) == _MOST_CHOICES:
            break
        if not any(set(earlier.basket) <= set(choice.basket) for earlier in kept):
            kept.append(choice)
    return tuple(kept)


def by_gain(gain: float, price: int) -> float:
    """Returns the gain as the merit, whatever the price."""
    return gain


def by_gain_per_price(gain: float, price: int) -> float:
    """Returns gain over price as the merit, which is infinite for a product that costs nothing."""
    return gain / price if price else math.copysign(math.inf, gain)


def basket_of(picks: Picks) -> Basket:
    return tuple(pick.product for pick in picks)


def without(basket: Basket, *products: int) -> Basket:
    """Returns the basket without these products."""
    return tuple(product for product in basket if product not in products)


def _new_challengers(stages: list[Picks], challengers: list[Picks]) -> list[Picks]:
    """Returns the challengers without duplicates, and without any that has the same products as a stage."""
    first: dict[frozenset[int], Picks] = {}
    for picks in chain(stages, challengers):
        first.setdefault(frozenset(basket_of(picks)), picks)
    return [picks for picks in first.values() if picks not in stages]


def _plan(picks: Picks, costs: dict[Choice, int], prices: Prices) -> Plan:
    """Returns the plan that buys these picks, with the other choices in `costs`, best first, as its fallbacks."""
    first = _choice(picks)
    spend = costs[first]
    # Under an average budget, falling back during a vendor's outage must not raise the spend.
    spares = (choice for choice, cost in costs.items() if cost <= spend or prices.budget.average is None)
    return Plan((Node((Branch(useful_choices([first, *spares])),)),), spend, first.gain, picks)


def _choice(picks: Picks) -> Choice:
    """Returns the picks as a `Choice`: their products by falling gain, and their total gain."""
    return Choice(tuple(pick.product for pick in sorted(picks, key=lambda pick: -pick.gain)), _gain(picks))


def _gain(picks: Picks) -> float:
    """Returns the sum of the picks' gains."""
    return sum((pick.gain for pick in picks), 0.0)


class InformationMeasure(Protocol):
    """A measure of how much products tell about what is predicted."""

    def information(self, basket: Basket) -> float:
        """Returns how much the basket tells, in any unit."""

    def informative(self) -> list[int]:
        """Returns the products that are worth considering."""


class BasketScorer:
    """An `InformationMeasure` by out-of-fold log loss on the sample's first records. Losses are cached for reuse."""

    def __init__(self, out_of_fold: OutOfFoldPredictions) -> None:
        self._cached, sample = out_of_fold.cached, out_of_fold.sample
        rows = _COUNT_ROWS if sample.claims else _SCORING_ROWS
        self._head = out_of_fold.take(np.arange(min(len(sample), rows)))

    def information(self, basket: Basket) -> float:
        """Returns the labels' log-likelihood with this basket less that with no paid product, in nats."""
        return self._log_loss_in_nats(()) - self._log_loss_in_nats(basket)

    def informative(self) -> list[int]:
        """Returns the products that tell something, either alone or on top of all the others."""
        products = tuple(products_of(self._head.sample.batch.columns))
        whole = self.information(products)
        least = np.log(_ODDS * max(len(products), 1))
        # All the claims may hold a few dozen nats, so a product that matters can fall short of that by itself.
        if self._head.sample.claims and whole > 2 * least:
            least -= np.log(_ODDS)
        enough = max(least, _LEAST_SHARE * whole)
        return [
            product
            for product in products
            if self.information((product,)) > enough
            or whole - self.information(without(products, product)) > enough
        ]

    def _log_loss_in_nats(self, basket: Basket) -> float:
        head, sample = self._head, self._head.sample

        def total() -> np.ndarray:
            # With the classes as sampled: every record of a rare class is evidence in full.
            outputs, response = head.logits(head.holding(basket)) - sample.offset, Response.of(sample)
            return response.evidence[None] @ response.family.losses(outputs, response.targets).sum(axis=1)

        return float(self._cached("log_loss:", basket, total)[0])


def require_candidate_count(baskets: int) -> None:
    """Raises ValueError if a selector's `baskets` option is out of range."""
    if not 8 <= baskets <= 512:
        raise ValueError("baskets must be from 8 to 512")


def _promising_baskets(
    scorer: InformationMeasure, products: list[int], prices: Prices, size: int
) -> list[Basket]:
    """Returns up to `size` baskets: greedy stages by gain per price and by gain, then variations of the former."""

    def measure(picks: Picks, product: int) -> Pick:
        basket = basket_of(picks)
        return Pick(product, scorer.information((*basket, product)) - scorer.information(basket))

    by_value, by_information = (
        basket_of(list(greedy_stages(measure, products, prices, merit, lazy=True))[-1])
        for merit in (by_gain_per_price, by_gain)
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
