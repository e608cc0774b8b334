"""Training around an incumbent: set records aside, estimate its score, plan, and certify. It needs no outcomes."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from cate_spark.arrays import Floats, Ints
from cate_spark.classifiers.score_regression import ScoreRegressions
from cate_spark.features.encoder import Encoder
from cate_spark.features.history import History
from cate_spark.features.label import UNLABELLED, Classes
from cate_spark.model import Model
from cate_spark.model.card import Certificate, ClusterProfile, ModelBundle, Quality, ReplanCache, Rows
from cate_spark.model.clustering import Clustering
from cate_spark.model.decide import simulate_nights
from cate_spark.model.score_estimator import ScoreBounds, ScoreEstimator, full_scores
from cate_spark.model.scorers import Classifier
from cate_spark.policy import Plan, Policy
from cate_spark.selection.estimate import NOTHING
from cate_spark.spec import Method, Spec
from cate_spark.spec.operations import Gates
from cate_spark.training.card import discrimination, new_card
from cate_spark.training.importance import inputs_of
from cate_spark.training.incumbent.agreement import Comparison, agreement, audited, read_outcomes
from cate_spark.training.incumbent.certify import certify, reachable_baskets
from cate_spark.training.incumbent.records import ScoredRecords, check_scores, set_aside, shortlisted
from cate_spark.training.past_purchases import past_purchases
from cate_spark.training.reference import with_reference

log = logging.getLogger(__name__)


def train(history: History, gates: Gates, stored: ModelBundle | None = None) -> ModelBundle:
    """With a `stored` version, its regressions are kept if they were fitted on the same records."""
    spec = history.spec
    assert spec.bands
    fitting, testing = set_aside(history)
    encoder = Encoder.fit(spec, history.where(fitting).cells)
    limits = check_scores(history, encoder, gates)
    encoder = shortlisted(history, encoder, fitting)
    fit = ScoredRecords.of(history, encoder, fitting)
    test = ScoredRecords.of(history, encoder, testing).one_per_id()

    log.info("Estimating the incumbent's score from each basket, on %s rows", f"{len(fit.sample):,}")
    regressions = ScoreRegressions(fit.sample, ScoreBounds.of(encoder), spec.seed)
    if stored and stored.replan_cache.sample_digest == fit.digest:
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

    def model_for(plan: Plan) -> Model:
        estimator = regressions.estimator(reachable_baskets(plan, blank.prices))
        return replace(
            blank, policy=Policy((plan,), (1.0,), blank.objective.unit), classifier=_classifier(estimator)
        )

    certified = certify(spec, regressions, model_for, test.sample)
    usable = ScoredRecords.of(history, encoder)
    model, reference = with_reference(certified.model, usable.sample)
    final, bought_on = simulate_nights(model, test.sample.batch)
    before, digest = stored.card.certificate if stored else None, test.ids_digest(history)
    uses = before.uses if before and before.records_digest == digest else 0
    compared = Comparison.of(model, test, final)
    outcomes = read_outcomes(history)
    certificate = Certificate(agreement(history, compared, outcomes), certified.is_exact, digest, uses + 1)

    rows = _rows(history, usable, len(spec.bands.labels))
    card = new_card(
        test.sample,
        bought_on,
        history=history.location,
        rows=rows,
        clusters=(ClusterProfile(rows.by_class, ()),),
        quality={
            "nothing": Quality(0.0),
            "policy": _quality(spec, certificate.agreement.spend, final.outputs[:, 0], outcomes[test.rows]),
            "everything": _quality(
                spec,
                certificate.agreement.full_bill,
                full_scores(encoder, test.sample.batch),
                outcomes[test.rows],
            ),
        },
        calibration=(),
        findings=({}, {}),
        notes=(*history.notes, *limits, *certified.notes, *_notes(model)),
        certificate=certificate,
        inputs=inputs_of(model, usable.sample.batch),
        audits=audited(history, compared, outcomes).audits(history.audited(test.rows)),
        reference=reference,
        past_purchases=past_purchases(history, encoder),
    )
    every_regression = _classifier(regressions.estimator(regressions.fitted))
    return ModelBundle(model, card, ReplanCache(fit.digest, (), (every_regression,), regressions.tables))


def _quality(spec: Spec, spend: float, scores: Floats, outcomes: Ints) -> Quality:
    known = (outcomes != UNLABELLED) & ~np.isnan(scores)
    if len(np.unique(outcomes[known])) < 2:
        return Quality(spend)
    auc, ks = discrimination(outcomes[known] == 1, scores[known] * (1 if spec.higher_is_worse else -1))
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


def _notes(model: Model) -> Iterator[str]:
    spec = model.spec
    if spec.classifier != Method("boosting") or spec.clusters not in ("auto", 1):
        yield "With an incumbent, `classifier` and `clusters` have no effect."
    if spec.weight:
        yield "With an incumbent, `weight` has no effect: the certificate counts each id once."
