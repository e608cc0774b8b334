"""`selector: ensemble`. The vote knows no prices, so its scores become the gains of the budgeted pick."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, cast

import numpy as np

from cate_spark.data.column import FREE
from cate_spark.data.prices import Prices
from cate_spark.policy.policy import Pick
from cate_spark.selection import cate
from cate_spark.selection.ensemble.findings import Findings, describe
from cate_spark.selection.ensemble.method import EnsembleSettings, run_ensemble, settings_for
from cate_spark.selection.ensemble.table import can_be_sampled, varies
from cate_spark.selection.greedy import Picks, greedy_frontier
from cate_spark.selection.interface import Frontier, SelectorInput

PER_CLUSTER = True
SAMPLE_ROWS = 6000

_PRIOR_RECORDS = 20  # pull a thin level's rate towards the group's


@dataclass(frozen=True)
class EnsembleOptions:
    preset: Literal["default", "published"] = "default"
    search: Literal["genetic", "greedy"] = "genetic"
    subset_size: int | None = None
    min_class_rows: int = 30

    def __post_init__(self) -> None:
        self.settings()

    def settings(self) -> EnsembleSettings:
        return settings_for(self.preset, self.search, self.subset_size)


Options = EnsembleOptions


def select(inputs: SelectorInput, prices: Prices, options: EnsembleOptions) -> Frontier:
    """The frontier's findings are `Findings`, or empty where there was nothing to search."""
    labels = inputs.sample.labels
    runner_up_class = np.sort(np.bincount(labels, minlength=2))[-2]
    if not inputs.pooled and (runner_up_class < options.min_class_rows or not can_be_sampled(labels)):
        return Frontier(())

    # A vote always has winners, even among noise. The counts of every row tell which of them are real.
    scorer = cate.InformationScorer(inputs, cate.Options())
    owners = np.array([column.product for column in inputs.columns])
    observed = np.flatnonzero(owners == FREE).tolist()
    bits = np.where(owners == FREE, 0, scorer.scores(observed))
    findings = cast(Findings, inputs.findings) or (_search(inputs, owners, options) if bits.any() else None)
    gains = _gains(findings, inputs, prices, bits) if findings else {}

    def offers(picks: Picks) -> list[Pick]:
        adds = scorer.scores([*observed, *(column for pick in picks for column, _ in pick.columns)])
        bought = {pick.product for pick in picks}
        by_product: dict[int, dict[int, float]] = {}
        for column, gain in gains.items():
            if adds[column] and owners[column] not in bought:
                by_product.setdefault(int(owners[column]), {})[column] = gain
        return [
            Pick(product, sum(each.values()), tuple(each.items())) for product, each in by_product.items()
        ]

    return replace(greedy_frontier(offers, inputs.products, prices), findings=dict(findings or {}))


def _search(inputs: SelectorInput, owners: np.ndarray, options: EnsembleOptions) -> Findings | None:
    values = np.column_stack([_as_numbers(inputs, index) for index in range(len(owners))])
    labels = np.unique(inputs.sample.labels, return_inverse=True)[1]
    priced = np.flatnonzero(varies(values) & (owners != FREE))
    if not (priced.size and can_be_sampled(labels)):
        return None
    settings = options.settings()
    outcome = run_ensemble(
        values[:, priced], labels, settings, inputs.spec.seed, free=values[:, owners == FREE]
    )
    return describe(outcome, [inputs.columns[index].name for index in priced], settings)


def _as_numbers(inputs: SelectorInput, index: int) -> np.ndarray:
    """Levels, special codes and empty cells have no order, so such a column becomes its bins' class rates."""
    column, values, counts = inputs.columns[index], inputs.sample.batch.values[index], inputs.counts
    if column.is_quantity(values).all():
        return values
    by_class = counts.singles[:, counts.starts[index] : counts.starts[index] + counts.bins[index]]
    commonest, totals = by_class[counts.class_sizes.argmax()], by_class.sum(axis=0)
    rates = (commonest + _PRIOR_RECORDS * commonest.sum() / totals.sum()) / (totals + _PRIOR_RECORDS)
    return rates[column.coarse_codes(values)]


def _gains(findings: Findings, inputs: SelectorInput, prices: Prices, bits: np.ndarray) -> dict[int, float]:
    """The winners' information, shared out by their lead in the vote, so that groups' gains are comparable.

    A column that no record can afford gives its place to the next in the vote.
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
