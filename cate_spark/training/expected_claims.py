"""The frequencies against which a model of claim counts measures each purchase while it plans.

A record's own claims are nearly all noise, so a purchase is judged by how near it brings the record to its frequency
with every product (paid data) bought. But a model also reacts to noise, and would then credit a useless product with
every move that it causes. So each product's effect is first scaled to the part that out-of-fold claims bear out.
What all of them gain together is uncertain too, so a purchase that must pay is credited with only a part of its gain.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.optimize import minimize

from cate_spark.arrays import Floats
from cate_spark.data.column import products_of
from cate_spark.model.families import Response
from cate_spark.model.out_of_fold import OutOfFoldPredictions
from cate_spark.policy.policy import Basket
from cate_spark.selection.candidates import without
from cate_spark.training.simulation import standard_error

_MOST_PRODUCTS = 12  # with more, only their joint effect is scaled
_JOINT_DOUBT, _OWN_DOUBT = 1.0, 0.25  # the prior deviations of the change to all effects, and to each one
_MOST_GROWTH = 0.1  # of an effect
_CREDIBLE_ERRORS = 3.0  # a gain within this many standard errors of zero is given no credit


def with_expected_claims(out_of_fold: OutOfFoldPredictions) -> OutOfFoldPredictions:
    """Returns the predictions with each record's best estimate of its frequency as its outcome for planning."""
    products = tuple(products_of(out_of_fold.sample.batch.columns))

    def compute() -> Floats:
        full, nothing = out_of_fold.predict(products), out_of_fold.predict(())
        effects = [full - nothing]
        for product in products if 1 < len(products) <= _MOST_PRODUCTS else ():
            first = out_of_fold.predict([product]) - nothing
            last = full - out_of_fold.predict(without(products, product))
            effects.append((first + last) / 2)
        return _rescaled(Response.of(out_of_fold.sample), full, np.hstack(effects)).astype(np.float32)

    expected = out_of_fold.cached("expected:", products, compute)
    return replace(out_of_fold, filled_in_outcomes=expected, credibility=_credibility(out_of_fold, products))


def _credibility(out_of_fold: OutOfFoldPredictions, products: Basket) -> float:
    """Returns 1 - (3 / z)², or else 0, where z is what all products gain on real claims, in standard errors.

    This is Breiman's non-negative garrote. It leaves a clear gain nearly whole, and a doubtful one buys nothing.
    """
    sample, response = out_of_fold.sample, Response.of(out_of_fold.sample)
    gains = response.losses(out_of_fold.predict(())) - response.losses(out_of_fold.predict(products))
    gain, doubt = np.average(gains, weights=sample.weights), _CREDIBLE_ERRORS * standard_error(gains, sample)
    return float(1 - (doubt / gain) ** 2) if gain > doubt else 0.0


def _rescaled(response: Response, outputs: Floats, effects: Floats) -> Floats:
    """Returns the frequencies after a Poisson regression has scaled the [record, effect] parts of the `outputs`."""
    family, weights = response.family, response.evidence
    features = np.column_stack([np.ones(len(outputs)), effects])
    precisions = np.array([0, _JOINT_DOUBT**-2, *[_OWN_DOUBT**-2] * (effects.shape[1] - 1)])

    def loss(changes: Floats) -> tuple[float, Floats]:
        changed = outputs + (features @ changes)[:, None]
        value = weights @ family.losses(changed, response.targets)[:, 0] + precisions @ changes**2 / 2
        errors = weights * family.derivatives(changed, response.targets)[0][:, 0]
        return value, errors @ features + precisions * changes

    bounds = [(None, None), *[(-1, _MOST_GROWTH)] * effects.shape[1]]
    changes = minimize(loss, np.zeros(len(bounds)), jac=True, method="L-BFGS-B", bounds=bounds).x
    return family.means(outputs[:, 0] + features @ changes)
