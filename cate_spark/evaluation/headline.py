"""The answer, and how sure it is: the configured policy against nothing, everything and one fixed basket."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from cate_spark.arrays import Floats, Ints
from cate_spark.evaluation.results import Comparison, Estimate, Headline, Outcome, Verdict
from cate_spark.evaluation.scoring import SimulationResult

_RESAMPLES = 1000
_ROUNDING = 1e-9


def headline(
    simulations: Mapping[str, SimulationResult], identities: Ints, basket: tuple[str, ...], seed: int
) -> Headline:
    """`simulations` holds "policy", "nothing", "everything" and "fixed", each over all splits' test records."""
    policy = simulations["policy"]
    in_money = policy.decision_loss is not None
    values = np.column_stack(
        [each for simulated in simulations.values() for each in (simulated.bill, simulated.loss)]
    )
    means = resampled_means(values, policy.weights, identities, seed).T
    spend, loss = (
        dict(zip(simulations, means[::2], strict=True)),
        dict(zip(simulations, means[1::2], strict=True)),
    )

    def outcome(name: str) -> Outcome:
        return Outcome(_estimate(spend[name]), _estimate(loss[name]))

    def against(rival: str, own: str = "policy") -> Comparison:
        spend_saved, loss_saved = spend[rival] - spend[own], loss[rival] - loss[own]
        saving = spend_saved + loss_saved * in_money
        return Comparison(outcome(rival), *map(_estimate, (spend_saved, loss_saved, saving)))

    verdict: Verdict = "buy_nothing"
    if _wins(against("nothing"), in_money) and _wins(against("fixed"), in_money):
        verdict = "policy"
    elif _wins(against("nothing"), in_money) or _wins(against("nothing", "fixed"), in_money):
        verdict = "fixed_basket"
    return Headline(
        verdict=verdict,
        measure="decision_loss" if in_money else "log_loss",
        policy=outcome("policy"),
        nothing=against("nothing"),
        everything=against("everything"),
        fixed=against("fixed"),
        fixed_basket=basket,
        records=len(np.unique(identities)),
    )


def resampled_means(values: Floats, weights: Floats, identities: Ints, seed: int) -> Floats:
    """[resample, column], after a first row of the means themselves.

    A record is drawn with all its appearances, or ten splits of one table would pass for ten tables.
    """
    _, record = np.unique(identities, return_inverse=True)
    sums = np.column_stack([np.bincount(record, column * weights) for column in values.T])
    totals = np.bincount(record, weights)
    rng, size = np.random.default_rng(seed), len(totals)
    means = [sums.sum(axis=0) / totals.sum()]
    for _ in range(_RESAMPLES):
        copies = np.bincount(rng.integers(size, size=size), minlength=size).astype(float)
        means.append(copies @ sums / (copies @ totals))
    return np.array(means)


def _estimate(means: Floats) -> Estimate:
    low, high = np.quantile(means[1:], [0.025, 0.975])
    return Estimate(*(round(float(value), 9) + 0.0 for value in (means[0], low, high)))


def _wins(comparison: Comparison, in_money: bool) -> bool:
    """Log loss has no price: to win is to lose clearly less, or to spend clearly less and lose no more."""
    if in_money:
        return comparison.saving.low > _ROUNDING
    cheaper = comparison.spend_saved.low > _ROUNDING and comparison.loss_saved.value >= 0
    return cheaper or comparison.loss_saved.low > _ROUNDING
