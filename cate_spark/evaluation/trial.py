"""One split: any method is planned on the study of its training side, and played on its test side."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

import numpy as np

from cate_spark.core.arrays import Flags, Floats, to_probabilities
from cate_spark.core.decide import play
from cate_spark.core.design import Design
from cate_spark.core.model import Model
from cate_spark.core.prices import Prices
from cate_spark.core.sample import Sample
from cate_spark.core.scorers import Classifier, Linear
from cate_spark.core.spec import Budget, Spec
from cate_spark.core.validation import Validation
from cate_spark.evaluation.adapt_lin import Gate, fit_gates
from cate_spark.evaluation.methods import ADAPT_LIN, contender
from cate_spark.evaluation.results import Scores
from cate_spark.evaluation.scoring import Played, combine, score
from cate_spark.selection import selector_named
from cate_spark.training.planning import plan
from cate_spark.training.study import Study


class Trial:
    def __init__(self, study: Study, test: Sample) -> None:
        self.study, self.test = study, test

    def model(self, spec: Spec) -> Model:
        """It is good for final predictions only."""
        study = self.study.unclustered() if spec.clusters == 1 else self.study
        if not _uses_masked_classifier(spec):
            study = replace(study, validations={repr(spec.classifier): _blank(study.sample)})
        return plan(study, spec).model

    def play(self, spec: Spec) -> Played:
        """By the same policy and scorer as at night."""
        final = play(self.model(spec), self.test.batch)
        return Played.of(spec, self.test, final.held, final.probabilities, final.prediction)

    def score(self, method: str, budget: Budget) -> Scores:
        spec = replace(self.study.spec, budget=budget)
        if method == ADAPT_LIN:
            return score(self._gated.play(spec, self.test))
        return combine([score(self.play(each)) for each in contender(method).specs(spec)])

    @cached_property
    def _gated(self) -> _Gated:
        return _Gated(self.study.spec, self.study.sample)


def _uses_masked_classifier(spec: Spec) -> bool:
    """Under the paper's fills it predicts only for unfinished records, unless the selector consults it."""
    blind = selector_named(spec.selector.name).PER_CLUSTER or spec.selector.options.get("basket") == "random"
    return spec.fill == "missing" or spec.budget.max_products == "auto" or not blind


def _blank(sample: Sample) -> Validation:
    """Stands in for a masked classifier that nothing would use, and that can take longer than all else."""
    zeros = np.zeros(len(sample.offset))
    scorer = Linear(Design.fit(sample.batch, []), np.empty((0, len(zeros))), zeros)
    return Validation(sample, sample.folds, Classifier(scorer, zeros), ())


class _Gated:
    """ADAPT-LIN is no policy. A record past its gate buys everything, so it keeps limits on average."""

    def __init__(self, spec: Spec, sample: Sample) -> None:
        batch, prices = sample.batch, Prices.of(spec)
        self._design = Design.fit(batch, range(len(batch.columns)))
        self._offset = sample.offset
        columns = [*self._design.numbers, *self._design.indicated]
        owners = np.array([batch.columns[column].product for column in columns], np.intp)
        points = self._points(sample)
        self._gates: list[tuple[Gate, float, float]] = []  # with the mean bill and products in training
        for gate in fit_gates(points, sample.labels, owners, prices.price + prices.fee, spec.seed):
            bought = gate.bought(points).T
            bill, products = (
                np.average(x, weights=sample.weights) for x in (prices.bill(bought), bought.sum(0))
            )
            self._gates.append((gate, round(bill), round(products, 9)))

    def play(self, spec: Spec, test: Sample) -> Played:
        budget, points = spec.budget, self._points(test)
        money = min(
            (limit for limit in (budget.average, budget.per_record) if limit is not None), default=np.inf
        )
        most = Prices.of(spec).max_products
        within = [gate for gate, bill, products in self._gates if bill <= money and products <= most]
        gate = within[-1] if within else self._gates[0][0]
        bought: Flags = gate.bought(points).T
        probability = gate.probability(points).clip(1e-12, 1 - 1e-12)
        probabilities = to_probabilities(np.log(probability / (1 - probability))[:, None] + self._offset)
        return Played.of(
            spec, test, bought, probabilities, (probabilities[:, 1] > spec.cutoff).astype(np.intp)
        )

    def _points(self, sample: Sample) -> Floats:
        return self._design.points(sample.batch, sample.batch.held)
