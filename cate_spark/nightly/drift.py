"""Drift: how tonight's records differ from the training history, in each column's values and in their no-hits.

A no-hit is a purchase for which the vendor had no data. A baseline is a histogram of every column, over the whole
history or over the records for which the model would buy data. A FREE column is one that needs no purchase.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from cate_spark.arrays import Floats, Ints
from cate_spark.config.operations import Gates
from cate_spark.data.column import EMPTY, FREE, Column, products_of
from cate_spark.errors import listing
from cate_spark.model.card import ModelCard
from cate_spark.model.model import Model
from cate_spark.model.target import target_for
from cate_spark.nightly.scale import scale_factor, sizes_by_column
from cate_spark.nightly.stats import RunStats

FEWEST_FOR_DRIFT = 100
_MIXING_STEPS = 30
_NO_HIT_MARGIN = 0.05  # by which a no-hit rate must differ from history's, beyond sampling error
_STANDARD_ERRORS = 4


def drift_warnings(stats: RunStats, model: Model, card: ModelCard, gates: Gates) -> Iterator[str]:
    """Yields a warning for the columns that have drifted, and one for each product with an unusual no-hit rate."""
    if drifted := [name for name, index in drift(stats, model, card).items() if index > gates.max_drift]:
        yield f"Drift from the history is above a PSI of {gates.max_drift:g} in {listing(drifted)}."
    for product in products_of(model.encoder.columns):
        name, usual = model.spec.products[product].name, model.no_hit_rates[product]
        no_hits, holders = stats.no_hits[name], stats.answered[name]
        if no_hits and not usual:
            outcome = target_for(model.spec).unfamiliar_no_hit_notice
            yield f"{name!r} has no-hits tonight ({no_hits:,} of {holders:,}), and too few in history. {outcome}"
        elif holders >= FEWEST_FOR_DRIFT:
            rate, rates = no_hits / holders, no_hit_rates(model, card, product)
            nearest = float(np.clip(rate, min(rates), max(rates)))
            standard_error = np.sqrt(nearest * (1 - nearest) / holders)
            if abs(rate - nearest) > _NO_HIT_MARGIN + _STANDARD_ERRORS * standard_error:
                yield f"The no-hit rate of {name!r} is {rate:.1%}, against {nearest:.1%} in the history."


def drift(stats: RunStats, model: Model, card: ModelCard) -> dict[str, float]:
    """Returns each column's population stability index (PSI) among the records that have its data, highest first.

    Records that buy a product, or that return on a later night with bought data, are not a random sample of history.
    So tonight is compared with the closest mixture of the baselines. A column with too few records is left out.
    """
    tonight, indices = _tonights_histogram(stats, model), {}
    baselines = _baselines(model, card)
    for column, span in bin_spans(model):
        counts, usual = tonight[span], baselines[:, span].astype(float)
        if column.product != FREE:
            counts[EMPTY] = max(0, counts[EMPTY] - stats.no_hits[model.spec.products[column.product].name])
            usual[:, EMPTY] -= _no_hits(model, baselines, column.product)
        elif not stats.hits.total():  # no record has returned with bought data
            usual = usual[:1]
        if counts.sum() >= FEWEST_FOR_DRIFT and len(usual := usual[usual.any(axis=1)]):
            indices[column.name] = min(_psi(counts, each) for each in (*usual, _closest_mix(counts, usual)))
    return dict(sorted(indices.items(), key=lambda item: -item[1]))


def changes_of_scale(stats: RunStats, model: Model, card: ModelCard) -> dict[str, float]:
    """Returns the columns that have changed their unit, each with the factor from history's values to tonight's."""
    sizes, tonight, factors = sizes_by_column(stats.sizes), _tonights_histogram(stats, model), {}
    baselines = _baselines(model, card)
    for place, (column, span) in enumerate(bin_spans(model)):
        is_cross_section = column.product == FREE and not stats.answered.total()
        usual = baselines[:1, span] if is_cross_section else baselines[:, span]
        if place in sizes and (factor := scale_factor(column, sizes[place], tonight[span], usual)):
            factors[column.name] = factor
    return factors


def bin_spans(model: Model) -> Iterator[tuple[Column, slice]]:
    """Yields each column with the slice that its bins take up in a histogram of all columns."""
    start = 0
    for column in model.encoder.columns:
        yield column, slice(start, start + column.coarse_bins)
        start += column.coarse_bins


def _psi(counts: Floats, baseline: Floats) -> float:
    """Returns the PSI less what sampling alone would give. It is finite even with empty bins."""
    used = (counts + baseline) > 0
    shares, expected = ((bins[used] + 0.5) / (bins[used] + 0.5).sum() for bins in (counts, baseline))
    by_chance = (used.sum() - 1) * (1 / counts.sum() + 1 / baseline.sum())
    return max(0.0, float(((shares - expected) * np.log(shares / expected)).sum() - by_chance))


def _tonights_histogram(stats: RunStats, model: Model) -> Floats:
    return np.array([stats.bins[index] for index in range(len(model.history_bins))], float)


def _baselines(model: Model, card: ModelCard) -> Ints:
    """Returns [baseline, bin] counts: history, each column's buyers, and each buying round's records and buyers."""
    return np.array([model.history_bins, card.buyer_bins, *card.night_bins])


def _no_hits(model: Model, baselines: Ints, product: int) -> Ints:
    """Returns the product's no-hits in each baseline, counted as the empty cells of its least empty column."""
    spans = (span for column, span in bin_spans(model) if column.product == product)
    return np.min([baselines[:, span][:, EMPTY] for span in spans], axis=0)


def no_hit_rates(model: Model, card: ModelCard, product: int) -> list[float]:
    """Returns the product's no-hit rate in the history, and then in each of the other baselines that has its data."""
    baselines = _baselines(model, card)[1:]
    span = next(span for column, span in bin_spans(model) if column.product == product)
    holders = baselines[:, span].sum(axis=1)
    rates = _no_hits(model, baselines, product)[holders > 0] / holders[holders > 0]
    return [float(model.no_hit_rates[product]), *rates.tolist()]


def _closest_mix(counts: Floats, baselines: Floats) -> Floats:
    """Returns the mixture of baselines that best fits the counts (by EM), scaled to the baselines' mean total."""
    shares = (baselines + 0.5) / (baselines + 0.5).sum(axis=1, keepdims=True)
    weights = np.full(len(shares), 1 / len(shares))
    for _ in range(_MIXING_STEPS):
        weights *= shares @ (counts / (weights @ shares)) / counts.sum()
    sizes = baselines.sum(axis=1)
    return (weights / sizes) @ baselines * (weights @ sizes)
