"""How one way of buying did on a split's test records."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass

import numpy as np
from sklearn.metrics import average_precision_score, precision_recall_fscore_support, roc_auc_score

from cate_spark.core.arrays import Flags, Floats, Ints
from cate_spark.core.money import UNIT
from cate_spark.core.prices import Prices
from cate_spark.core.sample import Sample
from cate_spark.core.spec import Spec
from cate_spark.evaluation.results import Scores
from cate_spark.training.describe import calibration


@dataclass(frozen=True, eq=False)
class Played:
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
    def of(cls, spec: Spec, test: Sample, bought: Flags, probabilities: Floats, prediction: Ints) -> Played:
        decision_loss = None
        if spec.decision:
            decision_loss = spec.decision.losses(probabilities[:, 1], test.labels) * test.batch.exposure
        return cls(
            labels=test.labels,
            weights=test.weights,
            probabilities=probabilities,
            prediction=prediction,
            products=bought.sum(axis=0),
            bill=Prices.of(spec).bill(bought) / UNIT,
            log_loss=-np.log(probabilities[np.arange(len(test)), test.labels].clip(1e-15)),
            decision_loss=decision_loss,
        )

    @classmethod
    def joined(cls, parts: Sequence[Played]) -> Played:
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*(None if column[0] is None else np.concatenate(column) for column in columns))  # type: ignore[arg-type]

    @property
    def loss(self) -> Floats:
        return self.log_loss if self.decision_loss is None else self.decision_loss


def score(played: Played) -> Scores:
    labels, weights, probabilities = played.labels, played.weights, played.probabilities
    classes = [1] if probabilities.shape[1] == 2 else np.unique(labels)

    def mean(values: np.ndarray) -> float:
        return float(np.average(values, weights=weights))

    def area(metric: Callable[..., float]) -> float:
        return float(
            np.mean([metric(labels == c, probabilities[:, c], sample_weight=weights) for c in classes])
        )

    precision, recall, f1, _ = precision_recall_fscore_support(
        labels, played.prediction, labels=classes, average="macro", sample_weight=weights, zero_division=0
    )
    bins = calibration(probabilities, labels, weights)
    return Scores(
        accuracy=mean(played.prediction == labels),
        recall=float(recall),
        precision=float(precision),
        f1=float(f1),
        auc_roc=area(roc_auc_score),
        auc_pr=area(average_precision_score),
        log_loss=mean(played.log_loss),
        calibration_error=sum(each.share * abs(each.predicted - each.observed) for each in bins),
        spend=mean(played.bill),
        products=mean(played.products),
        decision_loss=None if played.decision_loss is None else mean(played.decision_loss),
    )


def combine(scores: Sequence[Scores], statistic: Callable[..., float] = np.mean) -> Scores:
    columns = zip(*map(astuple, scores), strict=True)
    return Scores(*(None if None in column else float(statistic(column)) for column in columns))  # type: ignore[arg-type]
