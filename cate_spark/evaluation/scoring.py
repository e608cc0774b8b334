"""How one way of buying did on a split's test records."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass

import numpy as np
from sklearn.metrics import average_precision_score, precision_recall_fscore_support, roc_auc_score

from cate_spark.arrays import Flags, Floats, Ints, to_probabilities
from cate_spark.evaluation.results import Scores
from cate_spark.features.sample import Sample
from cate_spark.policy.objectives import objective_for, predicted_classes
from cate_spark.spec import Spec
from cate_spark.spec.money import UNIT
from cate_spark.spec.prices import Prices
from cate_spark.training.card import calibration


@dataclass(frozen=True, eq=False)
class SimulationResult:
    """Each array has one entry per test record."""

    labels: Ints
    weights: Floats
    probabilities: Floats
    prediction: Ints
    products: Ints
    bill: Floats
    log_loss: Floats
    decision_loss: Floats | None

    @classmethod
    def of(cls, spec: Spec, test: Sample, bought: Flags, outputs: Floats) -> SimulationResult:
        objective, probabilities, decision_loss = objective_for(spec), to_probabilities(outputs), None
        if objective.unit == "money":
            decision_loss = objective.losses(outputs, test.labels) * test.batch.exposure
        return cls(
            labels=test.labels,
            weights=test.weights,
            probabilities=probabilities,
            prediction=predicted_classes(spec, outputs),
            products=bought.sum(axis=0),
            bill=Prices.of(spec).bill(bought) / UNIT,
            log_loss=-np.log(probabilities[np.arange(len(test)), test.labels].clip(1e-15)),
            decision_loss=decision_loss,
        )

    @classmethod
    def joined(cls, parts: Sequence[SimulationResult]) -> SimulationResult:
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*(None if column[0] is None else np.concatenate(column) for column in columns))  # type: ignore[arg-type]

    @property
    def loss(self) -> Floats:
        return self.log_loss if self.decision_loss is None else self.decision_loss


def score(simulated: SimulationResult) -> Scores:
    labels, weights, probabilities = simulated.labels, simulated.weights, simulated.probabilities
    classes = [1] if probabilities.shape[1] == 2 else np.unique(labels)

    def mean(values: np.ndarray) -> float:
        return float(np.average(values, weights=weights))

    def area(metric: Callable[..., float]) -> float:
        return float(
            np.mean([metric(labels == c, probabilities[:, c], sample_weight=weights) for c in classes])
        )

    precision, recall, f1, _ = precision_recall_fscore_support(
        labels, simulated.prediction, labels=classes, average="macro", sample_weight=weights, zero_division=0
    )
    bins = calibration(probabilities, labels, weights)
    return Scores(
        accuracy=mean(simulated.prediction == labels),
        recall=float(recall),
        precision=float(precision),
        f1=float(f1),
        auc_roc=area(roc_auc_score),
        auc_pr=area(average_precision_score),
        log_loss=mean(simulated.log_loss),
        calibration_error=sum(each.share * abs(each.predicted - each.observed) for each in bins),
        spend=mean(simulated.bill),
        products=mean(simulated.products),
        decision_loss=None if simulated.decision_loss is None else mean(simulated.decision_loss),
    )


def combine(scores: Sequence[Scores], statistic: Callable[..., float] = np.mean) -> Scores:
    columns = zip(*map(astuple, scores), strict=True)
    return Scores(*(None if None in column else float(statistic(column)) for column in columns))  # type: ignore[arg-type]
