"""Training around an incumbent: set records aside, estimate its score, plan, and certify. It needs no outcomes."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from cate_spark.arrays import Floats, Ints
from cate_spark.config.operations import Gates, Rule
from cate_spark.config.spec import Method, Spec
from cate_spark.data.encoder import Encoder
from cate_spark.data.history import History
from cate_spark.data.label import UNLABELLED, Classes
from cate_spark.data.points import variables_by_column
from cate_spark.errors import listing
from cate_spark.model.card import Certificate, ClusterProfile, ModelBundle, Quality, ReplanCache, Rows
from cate_spark.model.clustering import Clustering
from cate_spark.model.decide import simulate_nights
from cate_spark.model.model import Model
from cate_spark.model.scorers import Classifier
from cate_spark.policy.policy import Plan, Policy
from cate_spark.selection.losses import NOTHING
from cate_spark.targets.scorecard.agreement import DecisionComparison, agreement, audited, start_under_rules
from cate_spark.targets.scorecard.certify import certify, reachable_baskets
from cate_spark.targets.scorecard.estimator import ScoreBounds, ScoreEstimator, full_scores
from cate_spark.targets.scorecard.records import (
    ScoredRecords,
    check_scores,
    history_digest,
    read_outcomes,
    set_aside,
    shortlisted,
    untested_if_ineligible,
)
from cate_spark.targets.scorecard.regressions import ScoreRegressions
from cate_spark.training.card import discrimination, new_card, past_purchases
from cate_spark.training.explanations import inputs_of, with_reference

log = logging.getLogger(__name__)


def train(history: History, gates: Gates, stored: ModelBundle | None = None) -> ModelBundle:
    """With a `stored` version, its regressions are kept if they were fitted on the same records."""
    spec = history.spec
    assert spec.bands
    fitting, testing = set_aside(history)
    encoder = Encoder.fit(spec, history.where(fitting).cells)
    # A part of a history is a split, and `evaluate` has judged the whole.
    limits = [] if history.row_filter else check_scores(history, encoder, gates)
    encoder = shortlisted(history, encoder, fitting)
    fit = ScoredRecords.of(history, encoder, fitting).with_full_score()
    test = ScoredRecords.of(history, encoder, testing).one_per_id()
    usable = ScoredRecords.of(history, encoder).with_full_score()

    log.info("Estimating the incumbent's score from each basket, on %s rows", f"{len(fit.sample):,}")
    # Reasons name the table's variables, so an estimate that gets reasons may rest on nothing else.
    variables = variables_by_column(spec)
    inputs = np.array([column.name in variables or not spec.explains_estimates for column in encoder.columns])
    regressions = ScoreRegressions(fit.sample, ScoreBounds.of(encoder), spec.seed, inputs)
    if stored and stored.replan_cache.sample_digest == fit.digest(inputs):
        _restore(regressions, stored.replan_cache)
    blank = Model(
        encoder=encoder,
        classes=Classes(spec.bands.labels),
        clustering=Clustering.single(fit.sample.batch),
        policy=Policy((NOTHING,), (1.0,)),
        classifier=_classifier(regressions.estimator(())),
        plan_classifier=None,
        history_bins=fit.sample.batch.histogram(),
        no_hit_rates=fit.sample.no_hit_rates,
    )

    blank, reference = with_reference(blank, usable.sample)
    untested = untested_if_ineligible(history, encoder)

    def model_for(plan: Plan) -> Model:
        estimator = regressions.estimator(reachable_baskets(plan, blank.prices))
        classifier = replace(blank.classifier, scorer=replace(estimator, untested_if_ineligible=untested))
        return replace(blank, policy=Policy((plan,), (1.0,), blank.objective.unit), classifier=classifier)

    certified = certify(spec, regressions, model_for, test.with_full_score().sample)
    model, start = certified.model, start_under_rules(history, test)
    final, bought_on = simulate_nights(model, test.sample.batch, start)
    compared = DecisionComparison.of(model, test, start, final)
    outcomes, on_outcomes = read_outcomes(history)
    certificate = Certificate(
        agreement(history, compared, outcomes),
        certified.is_exact,
        test.ids_digest(history),
        1,
        history_digest(history),
    )

    rows = _rows(history, usable, len(spec.bands.labels))
    card = new_card(
        test.sample,
        bought_on,
        history=history.location,
        rows=rows,
        clusters=(ClusterProfile(rows.by_class, ()),),
        quality={
            "nothing": Quality(0.0),
            "policy": _quality(
                spec, certificate.agreement.spend, final.outputs[:, 0], outcomes[test.rows], compared.weights
            ),
            "everything": _quality(
                spec,
                certificate.agreement.full_bill,
                full_scores(encoder, test.sample.batch),
                outcomes[test.rows],
                compared.weights,
            ),
        },
        calibration=(),
        findings=({}, {}),
        notes=(
            *history.notes,
            *limits,
            *certified.notes,
            *on_outcomes,
            *_notes(spec, untested, history.rules),
        ),
        certificate=certificate,
        inputs=inputs_of(model, usable.sample.batch),
        audits=audited(history, compared, outcomes).audits(history.audited(test.rows)),
        reference=reference,
        past_purchases=past_purchases(history, encoder),
    )
    every_regression = _classifier(regressions.estimator(regressions.fitted))
    return ModelBundle(
        model, card, ReplanCache(fit.digest(inputs), (), (every_regression,), regressions.tables)
    )


def _quality(spec: Spec, spend: float, scores: Floats, outcomes: Ints, weights: Floats) -> Quality:
    known = (outcomes != UNLABELLED) & ~np.isnan(scores)
    if len(np.unique(outcomes[known])) < 2:
        return Quality(spend)
    auc, ks = discrimination(
        outcomes[known] == 1, scores[known] * (1 if spec.higher_is_worse else -1), weights[known]
    )
    return Quality(spend, auc, ks=ks)


def _classifier(estimator: ScoreEstimator) -> Classifier:
    return Classifier(estimator, offset=np.zeros(4))


def _restore(regressions: ScoreRegressions, cache: ReplanCache) -> None:
    estimator = cache.fold_classifiers[0].scorer
    assert isinstance(estimator, ScoreEstimator)
    regressions.fitted.update({each.basket: each for each in estimator.regressions})
    regressions.tables.update(cache.prediction_tables)


def _rows(history: History, usable: ScoredRecords, bands: int) -> Rows:
    """Of the sample: an incumbent's training reads no other rows."""
    by_band = np.bincount(usable.sample.labels, minlength=bands)
    left_out = len(history.labels) - len(usable.sample) + sum(history.unreadable.values())
    return Rows(tuple(by_band.tolist()), 0, left_out, len(usable.sample))


def _notes(spec: Spec, untested: tuple[int, ...], rules: Mapping[int, Rule]) -> Iterator[str]:
    if spec.classifier != Method("boosting") or spec.clusters not in ("auto", 1):
        yield "With an incumbent, `classifier` and `clusters` have no effect."
    if names := [spec.products[product].name for product in untested if product in rules]:
        yield (
            f"The history lacks {listing(names)} for ineligible records, so no estimate could be tested on them. "
            "Such a record is decided only where the missing points cannot change its band."
        )
