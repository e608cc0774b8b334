"""Segments of the records that pay about the same prices. Each gets rules of its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from sklearn.tree import DecisionTreeRegressor

from cate_spark.arrays import Floats
from cate_spark.data.charges import prices_among
from cate_spark.data.encoder import Encoded
from cate_spark.data.prices import Prices
from cate_spark.policy.policy import Branch, Choice, Node, Plan

_MOST_SEGMENTS = 8
_LEAST_VARIANCE = 0.002  # of the log price, that a split must explain: two halves 9% apart


@dataclass(frozen=True)
class _Split:
    product: int
    edge: float
    cheaper: _Split | int  # a further split, or a segment
    dearer: _Split | int


@dataclass(frozen=True, eq=False)
class PriceSegments:
    prices: Sequence[Prices]  # [segment]
    shares: Sequence[float]
    root: _Split | int = 0

    @classmethod
    def of(cls, prices: Prices, batch: Encoded, weights: Floats) -> PriceSegments:
        """By a regression tree on the records' own prices."""
        varying = [number for number, product in enumerate(prices.spec.products) if product.price_by]
        if not (varying and len(batch)):
            return cls([prices_among(prices, batch, weights)], [1.0])
        own = prices.quotes(batch.price_levels).price[varying].T
        logs = np.log(own + prices.fee[varying] + 0.05 * own.mean(axis=0) + 1)
        tree = DecisionTreeRegressor(
            max_leaf_nodes=_MOST_SEGMENTS,
            min_impurity_decrease=_LEAST_VARIANCE / len(varying),
            random_state=0,
        ).fit(logs, logs, weights)
        leaves, segment_of = np.unique(tree.apply(logs), return_inverse=True)

        def split(node: int) -> _Split | int:
            if node in leaves:
                return int(np.searchsorted(leaves, node))
            column, nodes = tree.tree_.feature[node], tree.tree_
            edge = float(own[logs[:, column] <= nodes.threshold[node], column].max())
            return _Split(
                varying[column], edge, split(nodes.children_left[node]), split(nodes.children_right[node])
            )

        members = [weights * (segment_of == segment) for segment in range(len(leaves))]
        shares = [float(each.sum() / weights.sum()) for each in members]
        return cls([prices_among(prices, batch, each) for each in members], shares, split(0))

    def cheapest(self, prices: Prices) -> Prices:
        """These prices, with limits that allow whatever some segment may buy."""
        return replace(prices, price=np.min([each.price for each in self.prices], axis=0))

    def join(self, plans: Sequence[Sequence[Node]]) -> list[Node]:
        """One plan's nodes from those of each segment. Prices are asked about only where they change the rules."""

        def under(split: _Split | int) -> tuple[list[Node], float]:
            if isinstance(split, int):
                return _with_prices(plans[split], self.prices[split]), self.shares[split]
            (cheaper, below), (dearer, above) = under(split.cheaper), under(split.dearer)
            share = below / (below + above)
            if list(map(_rules, cheaper)) == list(map(_rules, dearer)):
                return [_blended(*both, share) for both in zip(cheaper, dearer, strict=True)], below + above
            branches = (
                Branch((Choice((), 0.0, 1),), share),
                Branch((Choice((), 0.0, 1 + len(cheaper)),), 1 - share),
            )
            root = Node(branches, "price", (split.edge,), split.product)
            return [
                root,
                *_moved(cheaper, 1, share),
                *_moved(dearer, 1 + len(cheaper), 1 - share),
            ], below + above

        return under(self.root)[0]

    def join_plans(self, plans: Sequence[Plan]) -> Plan:
        nodes = tuple(self.join([plan.nodes for plan in plans]))
        if len(plans) == 1:
            return replace(plans[0], nodes=nodes)
        spend, gain = np.dot(self.shares, [(plan.spend, plan.gain) for plan in plans]).tolist()
        return Plan(nodes, spend, gain, plans[0].picks if len(nodes) == 1 else (), plans[0].pooled)


def _with_prices(nodes: Sequence[Node], prices: Prices) -> list[Node]:
    """So that a report can say what each rule costs."""
    expected = tuple(prices.expected.tolist()) if prices.varies else ()
    return [replace(node, expected_prices=node.expected_prices or expected) for node in nodes]


def _rules(node: Node) -> object:
    firsts = [
        [(set(choice.basket), choice.then) for choice in branch.choices[:1]] for branch in node.branches
    ]
    return node.router, node.product, node.edges, firsts


def _blended(cheaper: Node, dearer: Node, share: float) -> Node:
    """The dearer records' fallbacks are those that everyone can afford."""
    both = zip(cheaper.expected_prices, dearer.expected_prices, strict=True)
    return replace(
        dearer, expected_prices=tuple(round(share * low + (1 - share) * high) for low, high in both)
    )


def _moved(nodes: Sequence[Node], start: int, share: float) -> list[Node]:
    """As a part of a larger plan, which begins at node `start` and has this share of its records."""

    def moved(branch: Branch) -> Branch:
        choices = (c if c.then is None else replace(c, then=c.then + start) for c in branch.choices)
        return Branch(tuple(choices), branch.share * share)

    return [replace(node, branches=tuple(map(moved, node.branches))) for node in nodes]
