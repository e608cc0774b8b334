"""Groups records into segments that pay about the same for each product (paid data), where prices vary, as by state.

Each segment gets its own plan, a tree of purchase rules. The plans are joined into one that first splits by price.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from sklearn.tree import DecisionTreeRegressor

from cate_spark.arrays import Floats
from cate_spark.data.encoder import EncodedBatch
from cate_spark.data.prices import Prices, prices_among
from cate_spark.policy.policy import Branch, Choice, Node, Plan

_MOST_SEGMENTS = 8
_LEAST_VARIANCE = 0.002  # of log price, that a split must explain; equal halves priced 9% apart reach it


@dataclass(frozen=True, eq=False)
class PriceSegments:
    """The segments' prices and sizes, and the tree of price splits that leads to them."""

    prices: Sequence[Prices]  # [segment]
    shares: Sequence[float]  # [segment]: its share of the records
    root: _Split | int = 0

    @classmethod
    def of(cls, prices: Prices, batch: EncodedBatch, weights: Floats) -> PriceSegments:
        """Returns the segments that a regression tree finds in the records' log prices: just one if no price varies."""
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
            cheaper, dearer = split(nodes.children_left[node]), split(nodes.children_right[node])
            return _Split(varying[column], edge, cheaper, dearer)

        members = [weights * (segment_of == segment) for segment in range(len(leaves))]
        shares = [float(each.sum() / weights.sum()) for each in members]
        return cls([prices_among(prices, batch, each) for each in members], shares, split(0))

    def cheapest(self, prices: Prices) -> Prices:
        """Returns `prices` with each product at its lowest segment price, to afford whatever any segment can."""
        return replace(prices, price=np.min([each.price for each in self.prices], axis=0))

    def join(self, plans: Sequence[Sequence[Node]]) -> list[Node]:
        """Returns the nodes of the joined plan, which splits by price only where the segments' rules differ."""

        def under(split: _Split | int) -> tuple[list[Node], float]:
            """Returns the joined nodes of the segments under a split, and their share of all records."""
            if isinstance(split, int):
                return _with_prices(plans[split], self.prices[split]), self.shares[split]
            (cheaper, below), (dearer, above) = under(split.cheaper), under(split.dearer)
            share = below / (below + above)
            if list(map(_first_choices, cheaper)) == list(map(_first_choices, dearer)):
                return [_blended(*both, share) for both in zip(cheaper, dearer, strict=True)], below + above
            start = 1 + len(cheaper)
            branches = Branch((Choice((), 0.0, 1),), share), Branch((Choice((), 0.0, start),), 1 - share)
            root = Node(branches, "price", (split.edge,), split.product)
            subtrees = _as_subtree(cheaper, 1, share) + _as_subtree(dearer, start, 1 - share)
            return [root, *subtrees], below + above

        return under(self.root)[0]

    def join_plans(self, plans: Sequence[Plan]) -> Plan:
        """Returns the segments' plans joined into one, with their weighted mean spend and gain (reduction in loss)."""
        nodes = tuple(self.join([plan.nodes for plan in plans]))
        if len(plans) == 1:
            return replace(plans[0], nodes=nodes)
        spend, gain = np.dot(self.shares, [(plan.spend, plan.gain) for plan in plans]).tolist()
        return Plan(nodes, spend, gain, plans[0].picks if len(nodes) == 1 else (), plans[0].pooled)


@dataclass(frozen=True)
class _Split:
    product: int
    edge: float  # the highest price on the cheaper side
    cheaper: _Split | int  # a further split, or a segment
    dearer: _Split | int


def _with_prices(nodes: Sequence[Node], prices: Prices) -> list[Node]:
    """Returns the nodes with the segment's expected prices, so that a report can say what each rule costs."""
    expected = tuple(prices.expected.tolist()) if prices.varies else ()
    return [replace(node, expected_prices=node.expected_prices or expected) for node in nodes]


def _first_choices(node: Node) -> object:
    """Returns a key for comparing nodes: the node's split, and each branch's preferred purchase and next node."""
    firsts = [[(set(first.basket), first.then) for first in each.choices[:1]] for each in node.branches]
    return node.router, node.product, node.edges, node.segments, firsts


def _blended(cheaper: Node, dearer: Node, share: float) -> Node:
    """Returns `dearer` with both nodes' mean prices. It is kept as both sides can afford its fallback purchases."""
    both = zip(cheaper.expected_prices, dearer.expected_prices, strict=True)
    means = tuple(round(share * low + (1 - share) * high) for low, high in both)
    return replace(dearer, expected_prices=means)


def _as_subtree(nodes: Sequence[Node], start: int, share: float) -> list[Node]:
    """Returns the nodes renumbered from `start`, as a subtree that gets `share` of a larger plan's records."""

    def moved(branch: Branch) -> Branch:
        choices = (c if c.then is None else replace(c, then=c.then + start) for c in branch.choices)
        return Branch(tuple(choices), branch.share * share)

    return [replace(node, branches=tuple(map(moved, node.branches))) for node in nodes]
