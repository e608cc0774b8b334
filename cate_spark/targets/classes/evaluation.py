"""One split: any method is planned on its training side, and simulated on its test side."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from cate_spark.arrays import Flags, logit
from cate_spark.config.operations import Rule
from cate_spark.config.spec import Budget, Spec
from cate_spark.data.charges import prices_for
from cate_spark.data.design_matrix import DesignMatrix
from cate_spark.data.prices import Prices
from cate_spark.data.sample import Sample
from cate_spark.evaluation.methods import ADAPT_LIN, baseline, everything
from cate_spark.evaluation.results import Scores
from cate_spark.model.decide import empty_handed, simulate
from cate_spark.model.model import Model
from cate_spark.model.out_of_fold import OutOfFoldPredictions
from cate_spark.model.scorers import Classifier, Linear
from cate_spark.policy.record_state import RecordState, is_blocked
from cate_spark.policy.rules import apply_rules
from cate_spark.selection import selector_named
from cate_spark.selection.review import must_pay
from cate_spark.targets.classes.adapt_lin import Gate, fit_gates
from cate_spark.targets.classes.metrics import SimulationResult, combine, score
from cate_spark.training.planning import plan
from cate_spark.training.simulation import FinalHoldings, Simulation
from cate_spark.training.state import TrainingState


class SplitEvaluator:
    def __init__(
        self,
        state: TrainingState,
        test: Sample,
        rules: Mapping[int, Rule] | None = None,
        answers: Mapping[str, Flags] | None = None,
    ) -> None:
        """`answers` are the test records', to the conditions of the `rules`."""
        self.state, self.test = state, test
        self._rules, self._answers = rules or {}, answers or {}

    def model(self, spec: Spec) -> Model:
        """It is good for final predictions only."""
        state = self.state.unclustered() if spec.clusters == 1 else self.state
        if not (self._rules or Prices.of(spec).reserved) and not _uses_masked_classifier(spec):
            state = replace(
                state, out_of_fold_by_classifier={repr(spec.classifier): _blank(state.planning_sample)}
            )
        return plan(state, spec).model

    def simulate(self, spec: Spec, budget: Budget | None = None) -> SimulationResult:
        """By the same policy, scorer and rules as at night. `budget` is the one under test: the config's by default."""
        return self._simulate(spec, self._start(spec, budget or self.state.spec.budget))

    def simulate_everything(self) -> SimulationResult:
        """All that the rules allow. As a mere basket it would be dropped whole, were one product forbidden."""
        spec = everything(self.state.spec)
        start = self._start(spec, spec.budget)
        start.required[:, is_blocked(start.standing).any(axis=0)] = True
        return self._simulate(spec, start)

    def score(self, method: str, budget: Budget) -> Scores:
        spec = replace(self.state.spec, budget=budget)
        if method == "everything":
            return score(self.simulate_everything())
        if method == ADAPT_LIN:
            gated = partial(self._gated.simulate, spec, self._start(spec, budget))
            return score(SimulationResult.of(spec, Simulation.of(self.test, gated)))
        return combine([score(self.simulate(each, budget)) for each in baseline(method).specs(spec)])

    def _simulate(self, spec: Spec, start: RecordState) -> SimulationResult:
        model = self.model(spec)

        def play(records: Sample) -> FinalHoldings:
            final = simulate(model, records.batch, start)
            return final.held, final.outputs

        return SimulationResult.of(spec, Simulation.of(self.test, play))

    def _start(self, spec: Spec, budget: Budget) -> RecordState:
        """A rival that plans under tighter limits, such as buying nothing, still has room for what is required."""
        own, tested = (empty_handed(each, self.test.batch) for each in (spec, replace(spec, budget=budget)))
        start = replace(
            own,
            money_left=np.maximum(own.money_left, tested.money_left),
            products_left=np.maximum(own.products_left, tested.products_left),
        )
        return apply_rules(start, self._rules, self._answers.__getitem__)

    @cached_property
    def _gated(self) -> _Gated:
        return _Gated(self.state.spec, self.state.planning_sample.unweighted())


def _uses_masked_classifier(spec: Spec) -> bool:
    """Under the paper's fills it predicts only for unfinished records, unless the planning consults it."""
    by_counts = selector_named(spec.selector.name).PER_CLUSTER and not must_pay(spec)
    blind = by_counts or spec.selector.options.get("basket") == "random"
    return spec.fill == "missing" or spec.budget.max_products == "auto" or not blind


def _blank(sample: Sample) -> OutOfFoldPredictions:
    """Stands in for a masked classifier that nothing would use, and that can take longer than all else."""
    zeros = np.zeros(len(sample.offset))
    scorer = Linear(DesignMatrix.fit(sample.batch, []), np.empty((0, len(zeros))), zeros)
    return OutOfFoldPredictions(sample, sample.folds, Classifier(scorer, zeros), ())


class _Gated:
    """ADAPT-LIN is no policy. A record past its gate buys everything, so it keeps limits on average."""

    def __init__(self, spec: Spec, sample: Sample) -> None:
        batch, prices = sample.batch, prices_for(spec, sample)
        self._design = DesignMatrix.fit(batch, range(len(batch.columns)))
        self._offset = sample.offset
        owners = np.array([batch.columns[column].product for column in self._design.columns], np.intp)
        points = self._design.points(batch, batch.held)
        self._gates: list[tuple[Gate, float, float]] = []  # with the mean bill and products in training
        for gate in fit_gates(points, sample.labels, owners, prices.expected + prices.fee, spec.seed):
            bought = gate.bought(points).T
            bill, products = (
                np.average(x, weights=sample.weights) for x in (prices.bill(bought), bought.sum(0))
            )
            self._gates.append((gate, round(bill), round(products, 9)))

    def simulate(self, spec: Spec, start: RecordState, test: Sample) -> FinalHoldings:
        budget, allowed = spec.budget, ~is_blocked(start.standing)
        points = self._design.points(test.batch, test.batch.held & allowed)
        money = min(
            (limit for limit in (budget.average, budget.per_record) if limit is not None), default=np.inf
        )
        most = Prices.of(spec).max_products
        within = [gate for gate, bill, products in self._gates if bill <= money and products <= most]
        gate = within[-1] if within else self._gates[0][0]
        bought = (gate.bought(points).T | start.required) & allowed
        probability = gate.probability(points).clip(1e-12, 1 - 1e-12)
        return bought, logit(probability)[:, None] + self._offset
