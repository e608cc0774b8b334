"""The induction against every policy there is, on problems small enough to list them all."""

from itertools import combinations, product

import numpy as np
import pytest

from cate_spark.selection.waterfall.hand_rule import HandRules
from cate_spark.selection.waterfall.induction import Induction, InductionProblem, Solution

CANDIDATES = [basket for size in range(4) for basket in combinations(range(3), size)]
CELLS = np.array(list(product([0, 1], repeat=4)))  # three products' values, then a free one
CUTOFF = 0.35


def views(basket):
    """[cell]: a number for what a record shows with this basket."""
    return CELLS[:, [*basket, 3]] @ 2 ** np.arange(len(basket) + 1)


class World:
    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.weights, self.risk = rng.dirichlet(np.ones(len(CELLS))), rng.beta(0.6, 0.9, len(CELLS))
        self.prices, self.fee = rng.uniform(0.2, 1, 3), rng.uniform(0, 0.4)

    def cost(self, basket):
        return self.prices[list(basket)].sum() + self.fee * bool({0, 1} & set(basket))

    def loss(self, basket):
        seen = views(basket)
        belief = (np.bincount(seen, self.weights * self.risk) / np.bincount(seen, self.weights))[seen]
        return np.where(belief > CUTOFF, CUTOFF * (1 - self.risk), (1 - CUTOFF) * self.risk)

    def every_policy(self, cells, held, rounds):
        """The (loss, bill) of each way to treat these cells, which look alike so far."""
        weights = self.weights[cells]
        yield weights @ self.loss(held)[cells], weights.sum() * self.cost(held)
        for basket in CANDIDATES if rounds else []:
            if set(held) < set(basket):
                seen = views(basket)[cells]
                parts = [self.every_policy(cells[seen == view], basket, rounds - 1) for view in set(seen)]
                yield from (np.sum(choice, axis=0) for choice in product(*parts))


@pytest.mark.parametrize("rounds", [1, 2, 3])
@pytest.mark.parametrize("seed", range(4))
def test_the_induction_finds_the_optimum(seed, rounds):
    world = World(seed)
    halves = [np.array(list(world.every_policy(np.flatnonzero(views(()) == v), (), rounds))) for v in (0, 1)]
    policies = (halves[0][:, None] + halves[1]).reshape(-1, 2)
    problem = InductionProblem(
        candidates=CANDIDATES,
        costs=np.array([world.cost(basket) for basket in CANDIDATES]),
        losses=np.array([world.loss(basket) for basket in CANDIDATES]),
        bands=np.array([views(basket) for basket in CANDIDATES]),
        blending=np.eye(len(CELLS)),
        rounds=rounds,
    )
    induction, bills = Induction(problem, world.weights), set()
    for price in [0, 0.003, 0.01, 0.02, 0.04, 0.08, 1]:
        loss, bill = (world.weights @ outcome for outcome in Solution(induction, price).outcomes(0, rounds))
        assert loss + price * bill == pytest.approx((policies @ [1, price]).min(), abs=1e-10)
        bills.add(round(bill, 9))
    assert len(bills) > 2  # so the prices did lead to different policies


@pytest.mark.parametrize("rounds", [1, 2, 3])
@pytest.mark.parametrize("seed", range(4))
def test_the_search_finds_the_best_hand_rule(seed, rounds):
    rng, rings = np.random.default_rng(seed), np.array([2, 1, 0, 1, 2])
    costs = np.array([World(seed).cost(basket) for basket in CANDIDATES])
    losses, bands = rng.random((8, 40)) / (1 + costs[:, None]), rng.integers(0, 5, (8, 40))
    problem = InductionProblem(CANDIDATES, costs, losses, bands, np.eye(6), rounds)
    weights = rng.dirichlet(np.ones(40))
    search = HandRules(Induction(problem, weights), rings)
    rules = [
        np.where(rings[bands[first]] <= ring, second, first)
        for first, second, ring in product(range(8), range(8), range(3))
        if set(CANDIDATES[first]) <= set(CANDIDATES[second]) and (rounds > 1 or first in (0, second))
    ]
    for price in [0, 0.1, 0.15, 0.2, 0.3, 1]:
        loss, bill = search.best(price).outcomes(0, rounds)
        least = min(weights @ (losses[ends, np.arange(40)] + price * costs[ends]) for ends in rules)
        assert weights @ (loss + price * bill) == pytest.approx(least)
