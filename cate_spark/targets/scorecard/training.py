"""Trains a model that reproduces the decisions of the incumbent (the user's own scorecard) while buying less data.

The full score is the incumbent's score with all data bought. Regressions estimate it from each basket (set of paid data
products), and a policy says what to buy for each record. The policy is certified, which means that a statistical test
on set-aside records bounds the share of decisions that differ from the incumbent's. No outcome labels are needed.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from cate_spark.arrays import Floats, Ints
from cate_spark.config.operations import Gates, Rule
from cate_spark.config.sections import Method
from cate_spark.config.spec import Spec
from cate_spark.data.encoder import EncodedBatch, Encoder
from cate_spark.data.history import History
from cate_spark.data.label import UNLABELLED, Classes
from cate_spark.data.points import variables_by_column
from cate_spark.errors import listing
from cate_spark.learners.tasks import Memo
from cate_spark.model.card import Certificate, ClusterProfile, ModelBundle, Quality, ReplanCache, Rows
from cate_spark.model.clustering import Clustering
from cate_spark.model.decide import simulate_nights
from cate_spark.model.model import Model
from cate_spark.model.scorers import Classifier
from cate_spark.model.target import objective_for
from cate_spark.policy.policy import Plan, Policy
from cate_spark.selection.losses import BUY_NOTHING
from cate_spark.targets.scorecard.certify import certify, reachable_baskets
from cate_spark.targets.scorecard.coverage import check_coverage
from cate_spark.targets.scorecard.estimator import (
    ScoreBounds,
    ScoreEstimator,
    full_scores,
    indispensable_products,
)
from cate_spark.targets.scorecard.records import (
    DecisionComparison,
    ScoredRecords,
    agreement,
    audited,
    read_outcomes,
    shortlisted,
    untested_if_ineligible,
)
from cate_spark.targets.scorecard.regressions import ScoreRegressions
from cate_spark.targets.scorecard.table_checks import check_points_table
from cate_spark.training.certifying import history_digest, ids_digest, set_aside, start_under_rules
from cate_spark.training.diagnosis import check_rejects
from cate_spark.training.explanations import SwapEffect, measure_inputs, with_reference
from cate_spark.training.pipeline import discrimination
from cate_spark.training.trainer import Measurements, PlannedModel, Trainer, TrainingState

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class ScorecardState(TrainingState):
    """A history in two parts, one to fit on and one to certify on. `sample` has every record with a full score."""

    fitting: ScoredRecords
    testing: ScoredRecords  # one row of each id that was set aside
    untested_if_ineligible: tuple[int, ...]  # products missing for records that may not buy them
    # Returns the regressions. If the argument is true, their inputs are limited to the scorecard's own variables.
    regressions: Callable[[bool], ScoreRegressions]


class ScorecardTrainer(Trainer[ScorecardState]):
    def fit_encoder(self, history: History) -> Encoder:
        """Returns the encoder of the columns, fitted without the records that are set aside to certify on."""
        return Encoder.fit(history.spec, history.where(set_aside(history)[0]).cells)

    def check_history(self, history: History, encoder: Encoder, gates: Gates) -> list[str]:
        """Raises if the scorecard or the training data is unusable, and otherwise returns warnings, as sentences."""
        check_points_table(history, encoder, gates)
        check_rejects(history, encoder, gates)
        return check_coverage(history, encoder, gates)

    def fit(self, history: History, encoder: Encoder, stored: ModelBundle | None = None) -> ScorecardState:
        """Returns the train/test split and its lazily fitted regressions, reusing those in `stored` if still valid."""
        spec, (is_fitting, is_testing) = history.spec, set_aside(history)
        encoder = shortlisted(history, encoder, is_fitting)
        fitting = ScoredRecords.of(history, encoder, is_fitting).with_full_score()
        testing = ScoredRecords.of(history, encoder, is_testing).one_per_id()
        usable = ScoredRecords.of(history, encoder).with_full_score()
        log.info("Estimating the incumbent's score from each basket, on %s rows", f"{len(fitting.sample):,}")

        @Memo
        def regressions(only_variables: bool) -> ScoreRegressions:
            variables = variables_by_column(spec)
            inputs = np.array([column.name in variables or not only_variables for column in encoder.columns])
            found = ScoreRegressions(
                fitting.sample, ScoreBounds.of(encoder), spec.seed, inputs, history.engine.map
            )
            if stored and stored.replan_cache.sample_digest == fitting.digest(inputs):
                return _with_stored_fits(found, stored.replan_cache)
            return found

        return ScorecardState(
            history=history,
            encoder=encoder,
            sample=usable.sample,
            rows=_count_rows(history, usable),
            notes=(),
            fitting=fitting,
            testing=testing,
            untested_if_ineligible=untested_if_ineligible(history, encoder),
            regressions=regressions,
        )

    def plan(self, state: ScorecardState, spec: Spec) -> PlannedModel:
        """Returns the model with the cheapest policy that passes the test on the set-aside records."""
        assert spec.bands
        # Reason codes name the scorecard's variables. If estimated scores get reason codes, they may use only those.
        regressions, sample = state.regressions(spec.explains_estimates), state.fitting.sample
        blank = Model(
            encoder=replace(state.encoder, spec=spec),
            classes=Classes(spec.bands.labels),
            clustering=Clustering.single(sample.batch),
            policy=Policy((BUY_NOTHING,), (1.0,)),
            classifier=_as_classifier(regressions.estimator(())),
            plan_classifier=None,
            history_bins=sample.batch.histogram(),
            no_hit_rates=sample.no_hit_rates,
        )
        blank, reference = with_reference(blank, state.sample)

        indispensable = indispensable_products(spec, regressions.bounds, sample)

        def model_for(plan: Plan) -> Model:
            estimator = regressions.estimator(reachable_baskets(plan, blank.prices))
            estimator = replace(
                estimator, untested_if_ineligible=state.untested_if_ineligible, indispensable=indispensable
            )
            policy = Policy((plan,), (1.0,), objective_for(spec).unit)
            return replace(blank, policy=policy, classifier=replace(blank.classifier, scorer=estimator))

        certified = certify(spec, regressions, model_for, state.testing.with_full_score().sample)
        return replace(certified, reference=reference)

    def measure(self, state: ScorecardState, planned: PlannedModel) -> Measurements:
        """Returns the model card's figures, by simulating the policy and eligibility rules on the set-aside records."""
        model, spec, history, test = planned.model, planned.model.spec, state.history, state.testing
        start = start_under_rules(spec, history, test.sample.batch, test.rows)
        final, bought_on = simulate_nights(model, test.sample.batch, start)
        compared = DecisionComparison.of(model, test, start, final)
        outcomes, outcome_notes = read_outcomes(history)
        agreed = agreement(history, compared, outcomes)
        ranking = partial(_quality, spec, outcomes=outcomes[test.rows], weights=compared.weights)
        return Measurements(
            sample=test.sample,
            bought_on=bought_on,
            clusters=(ClusterProfile(state.rows.by_class, ()),),
            quality={
                "nothing": Quality(0.0),
                "policy": ranking(agreed.spend, final.outputs[:, 0]),
                "everything": ranking(agreed.full_bill, full_scores(model.encoder, test.sample.batch)),
            },
            # If the incumbent is only a column of scores, the effect of each input on them is unknown.
            inputs=measure_inputs(state.sample.batch, _effects_on_points) if spec.scorecard else (),
            audits=audited(history, compared, outcomes).audits(history.audited(test.rows)),
            warnings=(*outcome_notes, *_training_warnings(spec, state.untested_if_ineligible, history.rules)),
            certificate=Certificate(
                agreed, planned.is_exact, ids_digest(history, test.rows), 1, history_digest(history)
            ),
        )

    def replan_cache(self, state: ScorecardState, spec: Spec) -> ReplanCache:
        """Returns the regressions fitted so far, to be stored so that a later `fit` can reuse them."""
        regressions = state.regressions(spec.explains_estimates)
        every_regression = _as_classifier(regressions.estimator(regressions.fitted))
        digest = state.fitting.digest(regressions.inputs)
        return ReplanCache(digest, (), (every_regression,), regressions.tables)


TRAINER = ScorecardTrainer


def _as_classifier(estimator: ScoreEstimator) -> Classifier:
    return Classifier(estimator, offset=np.zeros(4))


def _with_stored_fits(regressions: ScoreRegressions, stored: ReplanCache) -> ScoreRegressions:
    estimator = stored.fold_classifiers[0].scorer
    assert isinstance(estimator, ScoreEstimator)
    fitted = {each.basket: each for each in estimator.regressions}
    return replace(regressions, fitted=fitted, tables=dict(stored.prediction_tables))


def _effects_on_points(batch: EncodedBatch) -> SwapEffect:
    """Returns f(column, donors): the change in record i's points if that column is copied from record `donors[i]`."""
    points = batch.column_points
    assert points is not None
    return lambda column, donors: (points[column, donors] - points[column])[:, None]


def _quality(spec: Spec, spend: float, scores: Floats, outcomes: Ints, weights: Floats) -> Quality:
    """Returns the spend, with the scores' AUC and KS on the records with an outcome, if both outcomes occur."""
    known = (outcomes != UNLABELLED) & ~np.isnan(scores)
    if len(np.unique(outcomes[known])) < 2:
        return Quality(spend)
    risks = scores[known] * (1 if spec.higher_is_worse else -1)
    auc, ks = discrimination(outcomes[known] == 1, risks, weights[known])
    return Quality(spend, auc, ks=ks)


def _count_rows(history: History, usable: ScoredRecords) -> Rows:
    """Returns the numbers of rows used (by decision) and left out. They cover only the sample, as no more is read."""
    by_band = np.bincount(usable.sample.labels, minlength=usable.sample.classes)
    left_out = len(history.labels) - len(usable.sample) + sum(history.unreadable.values())
    return Rows(tuple(by_band.tolist()), 0, left_out, len(usable.sample))


def _training_warnings(spec: Spec, untested: tuple[int, ...], rules: Mapping[int, Rule]) -> Iterator[str]:
    if spec.classifier != Method("boosting") or spec.clusters not in ("auto", 1):
        yield "With an incumbent, `classifier` and `clusters` have no effect."
    if names := [spec.products[product].name for product in untested if product in rules]:
        yield (
            f"The history lacks {listing(names)} for ineligible records, so no estimate could be tested on them. "
            "Such a record is decided only where the missing points cannot change its band."
        )
