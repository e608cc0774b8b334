"""The results over all splits: curves, one summary a method, and results.csv."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from cate_spark.evaluation.methods import baseline
from cate_spark.evaluation.results import Headline, Sweep
from cate_spark.targets.classes.metrics import Scores, combine

WORTH_KEPT = 0.9


@dataclass(frozen=True)
class Result:
    """One row of results.csv."""

    method: str
    split: int
    sweep: Sweep  # "none": at the configured budgets
    budget: float | None  # the swept limit; under "none", the first set of average, per_record, max_products
    scores: Scores


@dataclass(frozen=True)
class Point:
    budget: float | None
    scores: Scores  # the mean over splits


@dataclass(frozen=True)
class Curve:
    """One method along one sweep."""

    method: str
    sweep: Sweep
    points: tuple[Point, ...]  # by rising budget


@dataclass(frozen=True)
class Summary:
    """One method at the configured budgets."""

    method: str
    description: str
    mean: Scores  # over splits
    deviation: Scores  # between splits; zeros if there is one
    bill_share: float | None  # of the full bill, to keep 90% of what everything is worth; None if unknown


def curves(results: Sequence[Result]) -> tuple[Curve, ...]:
    found: dict[tuple[str, Sweep], dict[float | None, list[Scores]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        if result.sweep != "none":
            found[result.method, result.sweep][result.budget].append(result.scores)
    return tuple(
        Curve(method, sweep, tuple(Point(budget, combine(scores)) for budget, scores in points.items()))
        for (method, sweep), points in found.items()
    )


def summarise(method: str, results: Sequence[Result], headline: Headline) -> Summary:
    own = [result for result in results if result.method == method]
    configured = [result.scores for result in own if result.sweep == "none"]
    by_cost = sorted(curves(own), key=lambda curve: curve.sweep == "max_products")
    return Summary(
        method=method,
        description=baseline(method).description,
        mean=combine(configured),
        deviation=combine(configured, np.std),
        bill_share=bill_share(by_cost[0], headline) if by_cost else None,
    )


def bill_share(curve: Curve, headline: Headline) -> float | None:
    """Where the curve, in straight lines from buying nothing, first keeps 90% of everything's worth."""
    nothing, everything = headline.nothing.rival, headline.everything.rival
    worth = nothing.loss.value - everything.loss.value
    is_clear = headline.everything_over_nothing.loss_saved.low > 0
    if not is_clear or not everything.spend.value or headline.verdict == "buy_nothing":
        return None
    points = sorted(
        (point.scores.spend, (nothing.loss.value - getattr(point.scores, headline.measure)) / worth)
        for point in curve.points
    )
    for (spend, kept), (next_spend, next_kept) in pairwise([(nothing.spend.value, 0.0), *points]):
        if next_kept >= WORTH_KEPT:
            return (
                float(np.interp(WORTH_KEPT, [kept, next_kept], [spend, next_spend])) / everything.spend.value
            )
    return None
