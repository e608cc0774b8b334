"""A frontier of fixed baskets from the greedy pick, for any measure of what a product would add."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import chain

from cate_spark.policy import Branch, Choice, Node, Pick, Plan
from cate_spark.selection.interface import Frontier
from cate_spark.selection.search import Merit, Picks, by_gain, by_gain_per_price, every_basket, greedy_stages
from cate_spark.spec.money import UNIT
from cate_spark.spec.prices import Prices

Offers = Callable[[Picks], Sequence[Pick]]  # the products that would add something to these picks

_MOST_CHOICES = 16
_MOST_LEADERS = 6


def greedy_frontier(
    offers: Offers, products: Sequence[int], prices: Prices, price_weight: float | None = None
) -> Frontier:
    """Every stage of the greedy pick as a plan, from buying nothing upwards.

    The pick is by gain per unit of price, with the best single product beside it; with a `price_weight`
    it is by gain less that weight times the price, as in the paper. Its challengers are the other single
    products, the picks that each do without one leading product and, of a few products, every basket.
    """
    offered = cache(lambda picks: {pick.product: pick for pick in offers(picks)})

    def measure(picks: Picks, product: int) -> Pick | None:
        return offered(picks).get(product)

    def merit(gain: float, price: int) -> float:
        return by_gain_per_price(gain, price) if price_weight is None else gain - price_weight * price / UNIT

    def grow(merit: Merit, without: int | None = None) -> list[Picks]:
        return list(greedy_stages(measure, [p for p in products if p != without], prices, merit))

    stages = grow(merit)
    if price_weight is None:
        # Where money is not the only limit, dear products can make the better basket at any size.
        several = prices.budget.average is not None or len(stages[-1]) == prices.max_products
        stages += [picks for picks in grow(by_gain) if several or len(picks) == 1]

    singles = [(pick,) for pick in offered(()).values() if prices.allows([pick.product])]
    singles.sort(key=_gain, reverse=True)
    alternatives = [grow(merit, without=pick.product) for pick in max(stages, key=_gain)[:_MOST_LEADERS]]
    challengers = [*(alternative[-1] for alternative in alternatives), *singles[:_MOST_LEADERS]]
    if prices.budget.average is not None:
        challengers += [picks for alternative in alternatives for picks in alternative[:_MOST_LEADERS]]
    if len(singles) <= _MOST_LEADERS:
        challengers += every_basket(measure, [pick.product for (pick,) in singles], prices)

    choices = map(_choice, dict.fromkeys(chain(stages, singles, challengers, *alternatives)))
    costs = {
        choice: prices.cost(choice.basket) for choice in sorted(choices, key=lambda choice: -choice.gain)
    }
    return Frontier(
        plans=tuple(_plan(picks, costs, prices) for picks in dict.fromkeys(stages)),
        challengers=tuple(_plan(picks, costs, prices) for picks in _unlike(stages, challengers)),
    )


def useful_choices(choices: Iterable[Choice]) -> tuple[Choice, ...]:
    """Drops each choice that contains an earlier one: whenever it is allowed, so is the earlier."""
    kept: list[Choice] = []
    for choice in choices:
        if not choice.basket or len(kept) == _MOST_CHOICES:
            break
        if not any(set(earlier.basket) <= set(choice.basket) for earlier in kept):
            kept.append(choice)
    return tuple(kept)


def _unlike(stages: list[Picks], challengers: list[Picks]) -> list[Picks]:
    """One challenger for each set of products that no stage has."""
    first: dict[frozenset[int], Picks] = {}
    for picks in chain(stages, challengers):
        first.setdefault(frozenset(pick.product for pick in picks), picks)
    return [picks for picks in first.values() if picks not in stages]


def _plan(picks: Picks, costs: dict[Choice, int], prices: Prices) -> Plan:
    first = _choice(picks)
    spend = costs[first]
    # Under an average budget, an outage must not raise the bill.
    spares = (choice for choice, cost in costs.items() if cost <= spend or prices.budget.average is None)
    return Plan((Node((Branch(useful_choices([first, *spares])),)),), spend, first.gain, picks)


def _choice(picks: Picks) -> Choice:
    return Choice(tuple(pick.product for pick in sorted(picks, key=lambda pick: -pick.gain)), _gain(picks))


def _gain(picks: Picks) -> float:
    return sum((pick.gain for pick in picks), 0.0)
