"""The `ensemble` selector, which buys the products whose columns win a weighted vote of five feature-selection filters.

The vote ignores prices, so its scores become the gains in a greedy search for the best products within the budget.
A product is a set of priced columns, and a plan is a set of products to buy. "Findings" are the vote's results.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, cast

import numpy as np

from cate_spark.data.column import FREE
from cate_spark.data.prices import Prices
from cate_spark.policy.policy import Pick
from cate_spark.selection import cate
from cate_spark.selection.candidates import Picks, basket_of, greedy_frontier
from cate_spark.selection.ensemble.base_selectors import varies
from cate_spark.selection.ensemble.method import (
    EnsembleFindings,
    EnsembleSettings,
    can_be_sampled,
    run_ensemble,
    settings_for,
)
from cate_spark.selection.interface import Frontier, SelectorInput

PER_CLUSTER = True  # training runs this selector in each cluster of records, on the Spark executors
SAMPLE_ROWS = 6000  # the most records that training samples for it from each cluster

_PRIOR_RECORDS = 20  # pseudo-counts that shrink a small bin's class rate towards the overall rate


@dataclass(frozen=True)
class EnsembleOptions:
    """The config's options for `selector: ensemble`."""

    preset: Literal["default", "published"] = "default"
    search: Literal["genetic", "greedy"] = "genetic"
    subset_size: int | None = None
    min_class_rows: int = 30

    def __post_init__(self) -> None:
        self.settings()  # raises ConfigError if an option is invalid

    def settings(self) -> EnsembleSettings:
        return settings_for(self.preset, self.search, self.subset_size)


Options = EnsembleOptions


def select(inputs: SelectorInput, prices: Prices, options: EnsembleOptions) -> Frontier:
    """Returns the candidate plans, one per greedy step. A cluster whose second-largest class is too small gets none."""
    labels = inputs.sample.labels
    runner_up_class = np.sort(np.bincount(labels, minlength=2))[-2]
    if not inputs.pooled and (runner_up_class < options.min_class_rows or not can_be_sampled(labels)):
        return Frontier(())

    # A vote has winners even among noise, so the `cate` selector's significance test decides which ones are real.
    scorer = cate.InformationScorer(inputs, cate.Options())
    owners = np.array([column.product for column in inputs.columns])
    bits = np.where(owners == FREE, 0, scorer.scores(scorer.known_columns(())))
    findings: EnsembleFindings | None = cast(EnsembleFindings, inputs.findings)
    if not findings and bits.any():
        findings = _search(inputs, owners, options)
    gains = _gains(findings, inputs, prices, bits) if findings else {}

    def offers(picks: Picks) -> list[Pick]:
        adds, bought = scorer.scores(scorer.known_columns(picks)), basket_of(picks)
        by_product: dict[int, dict[int, float]] = {}
        for column, gain in gains.items():
            if adds[column] and owners[column] not in bought:
                by_product.setdefault(int(owners[column]), {})[column] = gain
        return [Pick(product, sum(own.values()), tuple(own.items())) for product, own in by_product.items()]

    return replace(greedy_frontier(offers, inputs.products, prices), findings=dict(findings or {}))


def _search(inputs: SelectorInput, owners: np.ndarray, options: EnsembleOptions) -> EnsembleFindings | None:
    """Returns the results of the vote on the priced columns, or None if all are constant or records are too few."""
    values = np.column_stack([_as_numbers(inputs, index) for index in range(len(owners))])
    labels = np.unique(inputs.sample.labels, return_inverse=True)[1]
    priced = np.flatnonzero(varies(values) & (owners != FREE))
    if not (priced.size and can_be_sampled(labels)):
        return None
    names, free = [inputs.columns[index].name for index in priced], values[:, owners == FREE]
    return run_ensemble(values[:, priced], names, labels, options.settings(), inputs.spec.seed, free).findings


def _as_numbers(inputs: SelectorInput, index: int) -> np.ndarray:
    """Returns a column's values, target-encoded by bin if it has categories, special codes or empty cells."""
    column, values, counts = inputs.columns[index], inputs.sample.batch.values[index], inputs.counts
    if column.is_quantity(values).all():
        return values
    by_class = counts.singles[:, counts.starts[index] : counts.starts[index] + counts.bins[index]]
    commonest, totals = by_class[counts.class_sizes.argmax()], by_class.sum(axis=0)
    rates = (commonest + _PRIOR_RECORDS * commonest.sum() / totals.sum()) / (totals + _PRIOR_RECORDS)
    return rates[column.coarse_codes(values)]


def _gains(
    findings: EnsembleFindings, inputs: SelectorInput, prices: Prices, bits: np.ndarray
) -> dict[int, float]:
    """Returns a gain per winning column: the winners' total information in bits, split by their leads in vote score.

    Using bits makes gains comparable across clusters. An unaffordable column is replaced by the next in the ranking.
    """
    position = {column.name: index for index, column in enumerate(inputs.columns)}
    scores = {position[name]: score for name, score in findings["scores"].items()}
    ranked = sorted(scores, key=lambda column: (-scores[column], column))
    affordable = [column for column in ranked if prices.allows([inputs.columns[column].product])]
    winners = [column for column in affordable[: len(findings["kept"])] if bits[column]]
    if not winners:
        return {}
    last = scores[winners[-1]]
    leads = np.array([scores[column] - last for column in winners]) + 1 / len(winners)
    return dict(zip(winners, (leads * bits[winners].sum() / leads.sum()).tolist(), strict=True))
