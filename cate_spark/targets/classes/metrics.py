"""The metrics of each way of buying paid data (products), and the verdict on which way is best.

The verdict compares the policy, which chooses products for each record, with its rivals: buying nothing, everything, or
one fixed basket (set of products). Its figures have 95% intervals, from a paired bootstrap of the test records.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from math import ceil, floor, log10
from typing import Literal

import numpy as np
from sklearn.metrics import average_precision_score, precision_recall_fscore_support, roc_auc_score

from cate_spark.arrays import Floats, Ints, to_probabilities
from cate_spark.config.money import UNIT
from cate_spark.config.spec import Spec
from cate_spark.data.prices import Prices, charges
from cate_spark.evaluation.results import Comparison, Headline, Outcome, RivalPair, Verdict
from cate_spark.model.card import CalibrationBin, Estimate
from cate_spark.model.target import objective_for
from cate_spark.targets.classes.scoring import predicted_classes
from cate_spark.training.audit import TreatedRecords
from cate_spark.training.simulation import Simulation

_CALIBRATION_BINS = 10
_RESAMPLES = 1000  # of the bootstrap
_ROUNDING = 1e-9  # a smaller saving is only rounding error
# A lead (a saving against a rival) is negligible if it is at most _NEGLIGIBLE_SHARE of the rival's own figure. If
# losses are in money, it must also be at most _NEGLIGIBLE_BILL_SHARE of the cost of all products; otherwise any saving
# on data would look negligible beside large decision losses.
_NEGLIGIBLE_SHARE = 0.01
_NEGLIGIBLE_BILL_SHARE = 0.05
_POWER_FACTOR = 2  # (2.80 / 1.96)²: the growth in sample size that raises a test's power from 50% to 80%
_GROWTH = np.geomspace(1, 10_000, 200)  # the multiples of the test set's size that `_records_needed` tries


@dataclass(frozen=True)
class Scores:
    """The metrics on some records. With over two classes, `recall` to `auc_pr` are one-against-rest macro averages."""

    accuracy: float
    recall: float
    precision: float
    f1: float
    auc_roc: float
    auc_pr: float
    log_loss: float
    calibration_error: float
    spend: float
    products: float  # bought per record
    decision_loss: float | None  # the cost of wrong decisions; None if the config does not price them


@dataclass(frozen=True, eq=False)
class SimulationResult:
    """What one way of buying did to each record. Every array has one entry, or one row, for each record."""

    labels: Ints
    weights: Floats  # the record's weight in the mean bill, product count and losses
    holder_weights: Floats  # for AUC etc.: records with data for all their purchases stand for the rest
    probabilities: Floats
    prediction: Ints  # the predicted class
    decision: Ints  # the index of the probability range if the config decides by ranges, else the class
    products: Floats  # how many are bought
    buys: Floats  # whether it buys anything
    bill: Floats  # the spend on data, in currency units such as dollars
    log_loss: Floats
    decision_loss: Floats | None

    @classmethod
    def of(cls, spec: Spec, simulation: Simulation) -> SimulationResult:
        """Returns each record's predictions, bill and losses, from its simulated purchases and model outputs."""
        test, objective, decision_loss = simulation.sample, objective_for(spec), None
        if objective.unit == "money":
            decision_loss = simulation.estimates(lambda _, outputs: objective.losses(outputs, test.labels))
            decision_loss *= test.batch.exposure
        prices = Prices.of(spec)
        return cls(
            labels=test.labels,
            weights=test.weights,
            holder_weights=simulation.holder_weights,
            probabilities=to_probabilities(simulation.outputs),
            prediction=predicted_classes(spec, simulation.outputs),
            products=simulation.estimates(lambda bought, _: bought.sum(axis=0)),
            decision=objective.decisions(simulation.outputs),
            buys=simulation.estimates(lambda bought, _: bought.sum(axis=0) > 0),
            bill=simulation.estimates(lambda bought, _: charges(prices, test.batch, bought) / UNIT),
            log_loss=simulation.estimates(lambda _, outputs: _log_loss_per_record(outputs, test.labels)),
            decision_loss=decision_loss,
        )

    @classmethod
    def joined(cls, parts: Sequence[SimulationResult]) -> SimulationResult:
        """Returns the test records of several train/test splits as one result."""
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*(None if column[0] is None else np.concatenate(column) for column in columns))  # type: ignore[arg-type]

    @property
    def treated(self) -> TreatedRecords:
        """The bills and decisions, as an audit needs them."""
        return TreatedRecords(self.bill, self.buys, self.decision, self.holder_weights)

    @property
    def loss(self) -> Floats:
        """The loss in money if the config prices wrong decisions, and otherwise the log loss."""
        return self.log_loss if self.decision_loss is None else self.decision_loss


def headline(
    simulations: Mapping[str, SimulationResult], ids: Ints, basket: tuple[str, ...], seed: int
) -> Headline:
    """Returns the verdict and the savings of "policy" against "nothing", "everything" and "fixed" (`basket`)."""
    policy = simulations["policy"]
    values = np.column_stack([each for way in simulations.values() for each in (way.bill, way.loss)])
    means = resampled_means(values, policy.weights, ids, seed).T
    resamples = _Resamples(tuple(simulations), means, in_money=policy.decision_loss is not None)
    verdict, unclear = resamples.verdict()
    records = len(np.unique(ids))
    return Headline(
        verdict=verdict,
        measure="decision_loss" if resamples.in_money else "log_loss",
        policy=resamples.spend_and_loss("policy"),
        nothing=resamples.compare("policy", "nothing"),
        everything=resamples.compare("policy", "everything"),
        fixed=resamples.compare("policy", "fixed"),
        fixed_over_nothing=resamples.compare("fixed", "nothing"),
        everything_over_nothing=resamples.compare("everything", "nothing"),
        fixed_basket=basket,
        records=records,
        unclear=unclear,
        records_needed=_records_needed(resamples, records) if unclear else None,
    )


def score(simulated: SimulationResult) -> Scores:
    labels, weights, probabilities = simulated.labels, simulated.holder_weights, simulated.probabilities
    classes = [1] if probabilities.shape[1] == 2 else np.unique(labels)

    def weighted_mean(values: np.ndarray) -> float:
        return float(np.average(values, weights=simulated.weights))

    def macro_auc(metric: Callable[..., float]) -> float:
        by_class = [metric(labels == c, probabilities[:, c], sample_weight=weights) for c in classes]
        return float(np.mean(by_class))

    precision, recall, f1, _ = precision_recall_fscore_support(
        labels, simulated.prediction, labels=classes, average="macro", sample_weight=weights, zero_division=0
    )
    bins = calibration(probabilities, labels, weights)
    return Scores(
        accuracy=float(np.average(simulated.prediction == labels, weights=weights)),
        recall=float(recall),
        precision=float(precision),
        f1=float(f1),
        auc_roc=macro_auc(roc_auc_score),
        auc_pr=macro_auc(average_precision_score),
        log_loss=weighted_mean(simulated.log_loss),
        calibration_error=sum(each.share * abs(each.predicted - each.observed) for each in bins),
        spend=weighted_mean(simulated.bill),
        products=weighted_mean(simulated.products),
        decision_loss=None if simulated.decision_loss is None else weighted_mean(simulated.decision_loss),
    )


def combine(scores: Sequence[Scores], statistic: Callable[..., float] = np.mean) -> Scores:
    """Returns a statistic of each metric over several sets of scores, by default the mean."""
    columns = zip(*map(astuple, scores), strict=True)
    return Scores(*(None if None in column else float(statistic(column)) for column in columns))  # type: ignore[arg-type]


def calibration(probabilities: Floats, labels: Ints, weights: Floats) -> tuple[CalibrationBin, ...]:
    """Returns the predicted and the observed rate in each tenth of the records, by rising probability.

    The probability is that of the positive class or, with several classes, of the predicted one.
    """
    counted = weights > 0
    probabilities, labels, weights = probabilities[counted], labels[counted], weights[counted]
    shown = np.ones_like(labels) if probabilities.shape[1] == 2 else probabilities.argmax(axis=1)
    predicted = probabilities[np.arange(len(labels)), shown]
    parts = np.array_split(np.argsort(predicted, kind="stable"), min(_CALIBRATION_BINS, len(labels)))
    return tuple(
        CalibrationBin(
            predicted=float(np.average(predicted[part], weights=weights[part])),
            observed=float(np.average(labels[part] == shown[part], weights=weights[part])),
            share=float(weights[part].sum() / weights.sum()),
        )
        for part in parts
    )


def _log_loss_per_record(outputs: Floats, labels: Ints) -> Floats:
    return -np.log(to_probabilities(outputs)[np.arange(len(labels)), labels].clip(1e-15))


def resampled_means(values: Floats, weights: Floats, ids: Ints, seed: int) -> Floats:
    """Returns the weighted mean of each column of `values` in a first row, and then a row for each resample.

    All rows of one id are drawn together, so that a record tested in several splits counts as one observation.
    """
    _, record = np.unique(ids, return_inverse=True)
    sums = np.column_stack([np.bincount(record, column * weights) for column in values.T])
    totals = np.bincount(record, weights)
    rng, size = np.random.default_rng(seed), len(totals)
    means = [sums.sum(axis=0) / totals.sum()]
    for _ in range(_RESAMPLES):
        copies = np.bincount(rng.integers(size, size=size), minlength=size).astype(float)
        means.append(copies @ sums / (copies @ totals))
    return np.array(means)


@dataclass(frozen=True, eq=False)
class _Resamples:
    """The bootstrap's means of the spend and the loss, for each way of buying."""

    names: tuple[str, ...]  # of the ways of buying
    means: Floats  # two rows per name (spend, loss), a column per resample; column 0 is the original sample
    in_money: bool  # whether the loss is the cost of wrong decisions, rather than the log loss

    def spend_and_loss(self, name: str) -> Outcome:
        """Returns the spend and the loss per record of this way of buying, each with its 95% interval."""
        return Outcome(*map(_with_interval, self._spend_and_loss_rows(name)))

    def compare(self, own: str, rival: str) -> Comparison:
        """Returns the rival's spend and loss, and how much of each `own` saves against it."""
        spend_saved, loss_saved = self._spend_and_loss_rows(rival) - self._spend_and_loss_rows(own)
        saving = spend_saved + loss_saved * self.in_money
        return Comparison(self.spend_and_loss(rival), *map(_with_interval, (spend_saved, loss_saved, saving)))

    def verdict(self) -> tuple[Verdict, RivalPair | None]:
        """Returns the verdict and, if it is inconclusive, the two ways of buying that could not be told apart."""
        over_fixed = self._lead("policy", "fixed")
        over_nothing = {name: self._lead(name, "nothing") for name in ("policy", "fixed", "everything")}
        if over_nothing["policy"] == over_fixed == "clear":
            return "policy", None
        if "clear" in (over_nothing["policy"], over_nothing["fixed"]):
            if over_fixed == "none":
                return "fixed_basket", None
            return "inconclusive", ("policy", "fixed" if over_fixed == "unclear" else "nothing")
        for name, lead in over_nothing.items():
            if lead == "unclear":
                return "inconclusive", (name, "nothing")
        return "everything" if over_nothing["everything"] == "clear" else "buy_nothing", None

    def with_more_records(self, multiple: float) -> _Resamples:
        """Returns the same point estimates, with the narrower intervals that `multiple` times as many records give."""
        estimates = self.means[:, :1]
        return replace(self, means=estimates + (self.means - estimates) / np.sqrt(multiple))

    def _lead(self, own: str, rival: str) -> Literal["clear", "none", "unclear"]:
        """Returns "clear" if `own` is surely ahead, "none" if any lead is surely negligible, and else "unclear"."""
        found = self.compare(own, rival)
        spend, loss = found.rival.spend.value, found.rival.loss.value
        if self.in_money:
            full_bill = self._spend_and_loss_rows("everything")[0, 0] or np.inf
            margin = min(_NEGLIGIBLE_SHARE * (spend + loss), _NEGLIGIBLE_BILL_SHARE * full_bill)
            is_ahead, is_not = found.saving.low > _ROUNDING, found.saving.high <= margin
        else:
            # Log loss has no price, so spend counts only between two that predict equally well.
            lower, cheaper, margin = found.loss_saved, found.spend_saved, _NEGLIGIBLE_SHARE * loss
            is_ahead = lower.low > _ROUNDING or (cheaper.low > _ROUNDING and lower.low >= -margin)
            is_not = lower.high < 0 or (lower.high <= margin and cheaper.high <= _NEGLIGIBLE_SHARE * spend)
        return "clear" if is_ahead else "none" if is_not else "unclear"

    def _spend_and_loss_rows(self, name: str) -> Floats:
        start = 2 * self.names.index(name)
        return self.means[start : start + 2]


def _records_needed(resamples: _Resamples, records: int) -> int | None:
    """Returns how many test records a firm verdict needs if the means hold, or None if even 10,000-fold is too few."""
    for multiple in _GROWTH:
        if resamples.with_more_records(multiple).verdict()[0] != "inconclusive":
            needed = _POWER_FACTOR * multiple * records
            step = 10 ** max(floor(log10(needed)) - 1, 0)
            return ceil(needed / step) * step
    return None


def _with_interval(means: Floats) -> Estimate:
    """Returns `means[0]`, the mean of the real records, with the 95% interval of the resampled `means[1:]`."""
    low, high = np.quantile(means[1:], [0.025, 0.975])
    return Estimate(*(round(float(value), 9) + 0.0 for value in (means[0], low, high)))
