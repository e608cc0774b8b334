"""The results over all splits: curves, one summary a method, and results.csv."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from itertools import pairwise
from typing import Any

import numpy as np

from cate_spark.evaluation.methods import baseline
from cate_spark.evaluation.results import Curve, Headline, Point, Result, Scores, Summary, Sweep
from cate_spark.storage.writers import csv_text
from cate_spark.targets.classes.metrics import combine

WORTH_KEPT = 0.9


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


def to_csv(results: Sequence[Any]) -> str:
    """Of dataclasses, with their `scores` as columns too."""
    rows = list(map(asdict, results))
    for row in rows:
        row |= row.pop("scores", {})
    return csv_text(rows)
