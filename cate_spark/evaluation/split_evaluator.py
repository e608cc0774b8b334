"""One split: any method is planned on the study of its training side, and played on its test side."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

import numpy as np

from cate_spark.arrays import Flags, Floats, logit
from cate_spark.evaluation.adapt_lin import Gate, fit_gates
from cate_spark.evaluation.methods import ADAPT_LIN, baseline
from cate_spark.evaluation.results import Scores
from cate_spark.evaluation.scoring import SimulationResult, combine, score
from cate_spark.features.design_matrix import DesignMatrix
from cate_spark.features.sample import Sample
from cate_spark.model import Model
from cate_spark.model.decide import simulate
from cate_spark.model.out_of_fold import OutOfFoldPredictions
from cate_spark.model.scorers import Classifier, Linear
from cate_spark.selection import selector_named
from cate_spark.spec import Budget, Spec
from cate_spark.spec.prices import Prices
from cate_spark.training.planning import plan
from cate_spark.training.state import TrainingState


class SplitEvaluator:
    def __init__(self, state: TrainingState, test: Sample) -> None:
        self.state, self.test = state, test

    def model(self, spec: Spec) -> Model:
        """It is good for final predictions only."""
        state = self.state.unclustered() if spec.clusters == 1 else self.state
        if not _uses_masked_classifier(spec):
            state = replace(state, out_of_fold_by_classifier={repr(spec.classifier): _blank(state.sample)})
        return plan(state, spec).model

    def simulate(self, spec: Spec) -> SimulationResult:
        """By the same policy and scorer as at night."""
        final = simulate(self.model(spec), self.test.batch)
        return SimulationResult.of(spec, self.test, final.held, final.outputs)

    def score(self, method: str, budget: Budget) -> Scores:
        spec = replace(self.state.spec, budget=budget)
        if method == ADAPT_LIN:
            return score(self._gated.simulate(spec, self.test))
        return combine([score(self.simulate(each)) for each in baseline(method).specs(spec)])

    @cached_property
    def _gated(self) -> _Gated:
        return _Gated(self.state.spec, self.state.sample)


def _uses_masked_classifier(spec: Spec) -> bool:
    """Under the paper's fills it predicts only for unfinished records, unless the selector consults it."""
    blind = selector_named(spec.selector.name).PER_CLUSTER or spec.selector.options.get("basket") == "random"
    return spec.fill == "missing" or spec.budget.max_products == "auto" or not blind


def _blank(sample: Sample) -> OutOfFoldPredictions:
    """Stands in for a masked classifier that nothing would use, and that can take longer than all else."""
    zeros = np.zeros(len(sample.offset))
    scorer = Linear(DesignMatrix.fit(sample.batch, []), np.empty((0, len(zeros))), zeros)
    return OutOfFoldPredictions(sample, sample.folds, Classifier(scorer, zeros), ())


class _Gated:
    """ADAPT-LIN is no policy. A record past its gate buys everything, so it keeps limits on average."""

    def __init__(self, spec: Spec, sample: Sample) -> None:
        batch, prices = sample.batch, Prices.of(spec)
        self._design = DesignMatrix.fit(batch, range(len(batch.columns)))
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

    def simulate(self, spec: Spec, test: Sample) -> SimulationResult:
        budget, points = spec.budget, self._points(test)
        money = min(
            (limit for limit in (budget.average, budget.per_record) if limit is not None), default=np.inf
        )
        most = Prices.of(spec).max_products
        within = [gate for gate, bill, products in self._gates if bill <= money and products <= most]
        gate = within[-1] if within else self._gates[0][0]
        bought: Flags = gate.bought(points).T
        probability = gate.probability(points).clip(1e-12, 1 - 1e-12)
        return SimulationResult.of(spec, test, bought, logit(probability)[:, None] + self._offset)

    def _points(self, sample: Sample) -> Floats:
        return self._design.points(sample.batch, sample.batch.held)
