"""The metrics of each way of buying paid data (products), under a model that predicts classes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from sklearn.metrics import average_precision_score, precision_recall_fscore_support, roc_auc_score

from cate_spark.arrays import Floats, Ints, to_probabilities
from cate_spark.config.money import UNIT
from cate_spark.config.spec import Spec
from cate_spark.data.prices import Prices, charges
from cate_spark.model.card import CalibrationBin
from cate_spark.model.target import objective_for
from cate_spark.targets.classes.scoring import predicted_classes
from cate_spark.training.audit import TreatedRecords
from cate_spark.training.simulation import Simulation

_CALIBRATION_BINS = 10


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
            log_loss=simulation.estimates(lambda _, outputs: log_losses(outputs, test.labels)),
            decision_loss=decision_loss,
        )

    @property
    def treated(self) -> TreatedRecords:
        """The bills and decisions, as an audit needs them."""
        return TreatedRecords(self.bill, self.buys, self.decision, self.holder_weights)

    @property
    def loss(self) -> Floats:
        """The loss in money if the config prices wrong decisions, and otherwise the log loss."""
        return self.log_loss if self.decision_loss is None else self.decision_loss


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


def log_losses(outputs: Floats, labels: Ints) -> Floats:
    """Returns each record's log loss, in nats."""
    return -np.log(to_probabilities(outputs)[np.arange(len(labels)), labels].clip(1e-15))
