"""The geometry of the Sankey diagram of a waterfall: a plan that buys data in rounds, each in light of the last.

Each round is a column, with a block for each basket (set of products) that it buys. Ribbons join the blocks.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from cate_spark.report.formats import listed
from cate_spark.report.steps import Step

WIDTH, BLOCK_WIDTH = 920, 12

_FIRST_COLUMN, _TOP = 130, 28
_FULL_HEIGHT = 240  # in pixels, of a block that holds all the records
_LEAST_SLOT, _GAP = 32, 8  # room for a label of two lines
_BEND = 170  # a ribbon runs level under its label, and turns only over this last stretch
_MOST_BASKETS, _LEAST_SHARE = 6, 0.005  # per round; other baskets share one block

Key = tuple[int, frozenset[str] | None]  # (round, basket); empty means stop buying, and None all rare baskets
_START: Key = (0, frozenset())


@dataclass
class FlowBlock:
    """A bar for the records that buy one basket in one round, or that stop there and are decided."""

    label: str
    buys: bool
    share: float = 0.0
    spend: float = 0.0
    x: float = 0.0
    y: float = _TOP

    @property
    def height(self) -> float:
        return self.share * _FULL_HEIGHT


@dataclass(frozen=True)
class Ribbon:
    """A strip between two blocks, as wide as the share of the records that pass from one to the other."""

    start: tuple[float, float]  # the (x, y) of its upper edge
    end: tuple[float, float]
    width: float
    buys: bool

    @property
    def outline(self) -> str:
        """The ribbon's outline, as an SVG path."""
        (x0, y0), (x1, y1) = self.start, self.end
        bend = max(x1 - _BEND, x0)
        middle = (bend + x1) / 2
        upper = f"M{x0:.1f} {y0:.1f}H{bend:.1f}C{middle:.1f} {y0:.1f} {middle:.1f} {y1:.1f} {x1:.1f} {y1:.1f}"
        y0, y1 = y0 + self.width, y1 + self.width
        return f"{upper}V{y1:.1f}C{middle:.1f} {y1:.1f} {middle:.1f} {y0:.1f} {bend:.1f} {y0:.1f}H{x0:.1f}Z"


@dataclass(frozen=True)
class Flow:
    rounds: dict[int, float]  # the x of each round's column, in pixels
    column_width: float
    height: float
    blocks: list[FlowBlock]
    ribbons: list[Ribbon]


def flow_of(steps: Sequence[Step]) -> Flow:
    """Returns the diagram of a plan's steps, with every block and ribbon placed in pixels."""
    blocks, links = _blocks_and_links(steps)
    last_round = max(round for round, _ in blocks)
    column_width = (WIDTH - _FIRST_COLUMN) / max(last_round, 2)
    rounds = {round: _FIRST_COLUMN + (round - 1) * column_width for round in range(1, last_round + 1)}
    bottoms: dict[int, float] = defaultdict(lambda: _TOP)
    for (round, _), block in sorted(blocks.items(), key=lambda item: (not item[1].buys, -item[1].share)):
        slot = max(block.height, _LEAST_SLOT)
        block.x, block.y = rounds.get(round, 0), bottoms[round] + (slot - block.height) / 2
        bottoms[round] += slot + _GAP

    leaving = {key: block.y for key, block in blocks.items()}
    arriving, ribbons = dict(leaving), []
    for source, target in sorted(links, key=lambda link: (blocks[link[0]].y, blocks[link[1]].y)):
        width = links[source, target] * _FULL_HEIGHT
        start = blocks[source].x + BLOCK_WIDTH, leaving[source]
        end = blocks[target].x, arriving[target]
        ribbons.append(Ribbon(start, end, width, blocks[target].buys))
        leaving[source] += width
        arriving[target] += width
    return Flow(rounds, column_width, max(bottoms.values()), list(blocks.values()), ribbons)


def _blocks_and_links(steps: Sequence[Step]) -> tuple[dict[Key, FlowBlock], dict[tuple[Key, Key], float]]:
    """Returns the blocks, not yet placed, and the share of the records that pass between each two of them."""
    common, last_round = _common_baskets(steps), max(s.round for s in steps if s.share)
    blocks = {_START: FlowBlock("", buys=False, share=1.0)}
    links: dict[tuple[Key, Key], float] = defaultdict(float)
    sources: dict[int, dict[Key, float]] = defaultdict(lambda: defaultdict(float))
    sources[1][_START] = 1.0

    def pass_on(source: Key, key: Key, label: str, share: float, cost: float) -> None:
        block = blocks.setdefault(key, FlowBlock(label, buys=key[1] != frozenset()))
        block.share += share
        block.spend += share * cost
        links[source, key] += share

    for step in sorted(steps, key=lambda step: step.round):
        arrived = sum(sources[step.step].values())
        for rule in (rule for rule in step.rules if rule.share):
            key: Key = step.round, frozenset(rule.buy)
            label = listed(rule.buy, 3, " + ") or "Decide"
            if rule.buy and key not in common:
                key, label = (step.round, None), "Other baskets"
            # Where paths meet, the policy does not record which records came by which: share them out evenly.
            for source, weight in sources[step.step].items():
                share = rule.share * weight / arrived
                if rule.then and not rule.buy:
                    sources[rule.then][source] += share
                    continue
                pass_on(source, key, label, share, rule.cost)
                if rule.then:
                    sources[rule.then][key] += share
                elif rule.buy and step.round < last_round:
                    pass_on(key, (step.round + 1, frozenset()), "Decide", share, 0)
    return blocks, links


def _common_baskets(steps: Sequence[Step]) -> set[Key]:
    """Returns the baskets that get a block of their own: the commonest few of each round."""
    shares: dict[int, dict[Key, float]] = defaultdict(lambda: defaultdict(float))
    for step in steps:
        for rule in step.rules:
            if rule.buy:
                shares[step.round][step.round, frozenset(rule.buy)] += rule.share
    ranked = (sorted(each, key=each.__getitem__, reverse=True) for each in shares.values())
    return {key for keys in ranked for key in keys[:_MOST_BASKETS] if shares[key[0]][key] >= _LEAST_SHARE}
