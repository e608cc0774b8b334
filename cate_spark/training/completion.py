"""Imputation for a selective history: past records of which only some hold each product (a set of paid columns).

To hold a product is to have its data. A record that lacks it gets the values of a donor: a holder with a similar score.
The choice of what to buy can then be made as if every product had been bought for every past record.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints, to_probabilities
from cate_spark.data.column import products_of
from cate_spark.data.encoder import EncodedBatch
from cate_spark.data.sample import FEWEST_HOLDERS, Purchases
from cate_spark.model.families import Response
from cate_spark.model.out_of_fold import OutOfFoldPredictions

_NEAREST = 10  # candidates from which a donor is drawn
_TESTED_HOLDERS, _TESTED_POLICIES = 10_000, 100_000  # a count of claims says far less than a class
_STANDARD_ERRORS = 3.0  # by which a product's real values must beat shuffled ones


def with_products_imputed(out_of_fold: OutOfFoldPredictions, seed: int) -> OutOfFoldPredictions:
    """Returns `out_of_fold` with each informative product imputed where it is missing, and other products removed.

    Imputed values are independent of the record's label. If the product was bought for randomly chosen records, the
    label is redrawn from the classifier's prediction, which can then be trusted. Otherwise the label stays, so for
    records that never had it the product shows no gain, at full price. A history that is not selective is unchanged.
    """
    sample, rng = out_of_fold.sample, np.random.default_rng(seed)
    if not (purchases := sample.purchases).is_selective:
        return out_of_fold
    useful = np.zeros(len(sample.batch.held), bool)
    for product in products_of(sample.batch.columns):
        useful[product] = _is_informative(out_of_fold, product, rng)
    batch = _imputed_batch(out_of_fold, useful, rng)

    trusted = batch.held & (sample.batch.held | purchases.random[:, None])
    expected = Response.of(sample).family.means(_predictions_for(out_of_fold, batch).logits(trusted))
    is_drawn = (trusted & ~sample.batch.held).sum(axis=0) > 0
    sample = replace(sample, batch=batch, purchases=Purchases.complete(batch.held), is_drawn=is_drawn)
    if claims := sample.claims:
        counts = np.where(is_drawn, rng.poisson(expected[:, 0] * claims.time), claims.counts)
        sample = replace(sample, claims=replace(claims, counts=counts))
        return replace(out_of_fold, sample=sample, filled_in_outcomes=expected[:, 0])
    # Labels are drawn in the sample's class proportions, because the class weights are applied to them later.
    chances = (expected / sample.class_weights).cumsum(axis=1)
    drawn = (chances < rng.random((len(sample), 1)) * chances[:, -1:]).sum(axis=1)
    labels = np.where(is_drawn, drawn, sample.labels)
    soft_labels = np.where(is_drawn, expected[:, -1], (expected[:, -1] + sample.labels) / 2)
    return replace(out_of_fold, sample=replace(sample, labels=labels), filled_in_outcomes=soft_labels)


def _is_informative(out_of_fold: OutOfFoldPredictions, product: int, rng: np.random.Generator) -> bool:
    """Returns whether the product's real values predict its holders' labels clearly better than shuffled values do.

    The product is tested alone, and with the holders' other products. Both sides of the comparison use the same
    records, so selection bias in who got the product cannot pass the test.
    """
    most = _TESTED_POLICIES if out_of_fold.sample.claims else _TESTED_HOLDERS
    holders = out_of_fold.take(np.flatnonzero(out_of_fold.sample.batch.held[product])[:most])
    sample = holders.sample
    if len(sample) < FEWEST_HOLDERS:
        return False
    others = np.arange(len(sample))
    for fold in np.unique(holders.folds):
        others[holders.folds == fold] = rng.permutation(others[holders.folds == fold])
    swapped = _with_donated_values(sample.batch, sample.batch, product, np.arange(len(sample)), others)
    shuffled, response = _predictions_for(holders, swapped), Response.of(sample)
    for held in (holders.holding([product]), sample.batch.held):
        worse, better = (response.losses(each.logits(held) - sample.offset) for each in (shuffled, holders))
        leads = (worse - better) * response.weights / response.time
        if leads.mean() > _STANDARD_ERRORS * leads.std() / np.sqrt(len(leads)):
            return True
    return False


def _imputed_batch(
    out_of_fold: OutOfFoldPredictions, useful: Flags, rng: np.random.Generator
) -> EncodedBatch:
    """Returns the records with the `useful` products imputed, from the commonest product to the rarest.

    A record keeps the same donor from one product to the next, as long as that donor holds the product to impute.
    """
    sample, real = out_of_fold.sample, out_of_fold.sample.batch
    batch, donors = real.holding(real.held & useful[:, None]), np.arange(len(real))
    done: list[int] = []
    for product in sorted(np.flatnonzero(useful).tolist(), key=lambda each: -real.held[each].sum()):
        if (unserved := ~real.held[product] & ~real.held[product, donors]).any():
            logits = _predictions_for(out_of_fold, batch).logits(out_of_fold.holding(done))
            commonest = np.bincount(sample.labels).argmax()
            scores = logits[:, 0] if sample.claims else to_probabilities(logits)[:, commonest]
            weights = sample.basket_weights(out_of_fold.holding([product])) * real.held[product]
            for fold in np.unique(out_of_fold.folds):  # so that the donors are out of fold too
                inside = out_of_fold.folds == fold
                if len(candidates := np.flatnonzero(inside & (weights > 0))):
                    in_need = inside & unserved
                    donors[in_need] = _nearby_donors(scores[in_need], candidates, scores, weights, rng)
        receivers = np.flatnonzero(~real.held[product] & real.held[product, donors])
        batch = _with_donated_values(batch, real, product, receivers, donors[receivers])
        done.append(product)
    return batch


def _nearby_donors(
    wanted: Floats, candidates: Ints, scores: Floats, weights: Floats, rng: np.random.Generator
) -> Ints:
    """Returns a donor's index for each wanted score, drawn by weight from the candidates with the nearest scores."""
    candidates = candidates[np.argsort(scores[candidates], kind="stable")]
    size = min(_NEAREST, len(candidates))
    # Ties between equal scores are broken at random.
    low, high = (np.searchsorted(scores[candidates], wanted, side) for side in ("left", "right"))
    first = (rng.integers(low, high + 1) - size // 2).clip(0, len(candidates) - size)
    mass = np.append(0, np.cumsum(weights[candidates]))
    return candidates[np.searchsorted(mass, rng.uniform(mass[first], mass[first + size]), "right") - 1]


def _with_donated_values(
    batch: EncodedBatch, source: EncodedBatch, product: int, receivers: Ints, donors: Ints
) -> EncodedBatch:
    """Returns a copy of `batch` in which each receiver has one product's values, copied from its donor in `source`."""
    values, held, no_hit = batch.values.copy(), batch.held.copy(), batch.no_hit.copy()
    columns = np.flatnonzero([column.product == product for column in batch.columns])
    values[np.ix_(columns, receivers)] = source.values[np.ix_(columns, donors)]
    held[product, receivers], no_hit[product, receivers] = True, source.no_hit[product, donors]
    return replace(batch, values=values, held=held, no_hit=no_hit, _codes=[])


def _predictions_for(out_of_fold: OutOfFoldPredictions, batch: EncodedBatch) -> OutOfFoldPredictions:
    """Returns the same classifiers' predictions for another version of the same records."""
    return replace(out_of_fold, sample=replace(out_of_fold.sample, batch=batch), tables={})
