"""Trains a model that keeps an insurer's filed rating plan, and orders only the reports that are worth their price.

Nothing is estimated, and no outcomes are needed: past records with every report show what each report does to the
premium. The policy, which says what to order for whom, is learnt on a part of them. The rest certify its leakage, which
is the share of the premium that it mis-rates.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from cate_spark.config.money import UNIT
from cate_spark.config.operations import Gates
from cate_spark.config.sections import Method
from cate_spark.config.spec import Spec
from cate_spark.data.encoder import Encoder
from cate_spark.data.history import History
from cate_spark.data.label import UNLABELLED, Classes
from cate_spark.data.prices import Prices
from cate_spark.model.card import Certificate, ClusterProfile, ModelBundle, Quality, ReplanCache, Rows
from cate_spark.model.clustering import Clustering
from cate_spark.model.model import Model
from cate_spark.model.scorers import Classifier
from cate_spark.policy.policy import Policy
from cate_spark.selection.losses import BUY_NOTHING
from cate_spark.targets.rating_plan.certify import CertifiedModel, certify
from cate_spark.targets.rating_plan.checks import check_rating_plan
from cate_spark.targets.rating_plan.premiums import Rater
from cate_spark.targets.rating_plan.records import PremiumComparison, RatedRecords, by_product, leakage_of
from cate_spark.targets.rating_plan.scoring import rater_of
from cate_spark.training.certifying import check_complete, history_digest, ids_digest, set_aside
from cate_spark.training.diagnosis import check_blanks, check_rejects
from cate_spark.training.trainer import Measurements, PlannedModel, Trainer, TrainingState, digest_of


@dataclass(frozen=True, eq=False)
class RatingPlanState(TrainingState):
    """A history in two parts, one to learn the policy on and one to certify it on."""

    fitting: RatedRecords
    testing: RatedRecords  # one row of each id that was set aside
    digest: str  # of the fitting records
    segment_tables: dict[str, np.ndarray]  # a cache of the trees that have been grown on those


class RatingPlanTrainer(Trainer[RatingPlanState]):
    def fit_encoder(self, history: History) -> Encoder:
        """Returns the encoder of the columns, fitted without the records that are set aside to certify on."""
        return Encoder.fit(history.spec, history.where(set_aside(history)[0]).cells)

    def check_history(self, history: History, encoder: Encoder, gates: Gates) -> list[str]:
        """Raises if the rating plan or the history is unusable, and otherwise returns warnings, as sentences."""
        notes = check_rating_plan(history, encoder, gates)
        check_rejects(history, encoder, gates)
        sample, rows = history.sample(encoder)
        notes += check_blanks(history, sample, rows, np.full(len(rows), UNLABELLED), gates)
        check_complete(history, encoder, sample, rows, gates)
        return notes

    def fit(self, history: History, encoder: Encoder, stored: ModelBundle | None = None) -> RatingPlanState:
        """Returns the two parts of the history, with the segments of a `stored` version that saw the same records."""
        usable, bands = RatedRecords.of(history, encoder), history.spec.bands
        fitting, testing = (RatedRecords.of(history, encoder, part) for part in set_aside(history))
        batch = fitting.sample.batch
        assert batch.default_points is not None
        digest = digest_of(batch.codes, batch.default_points, fitting.premiums, fitting.sample.row_weights)
        is_same = stored and stored.replan_cache.sample_digest == digest
        by_band = (
            np.bincount(bands.of(usable.premiums), minlength=len(bands.labels))
            if bands
            else [len(usable.rows)]
        )
        left_out = len(history.labels) - len(usable.rows) + sum(history.unreadable.values())
        return RatingPlanState(
            history=history,
            encoder=encoder,
            sample=usable.sample,
            rows=Rows(tuple(map(int, by_band)), 0, left_out, len(usable.rows)),
            notes=(),
            fitting=fitting,
            testing=testing.one_per_id(),
            digest=digest,
            segment_tables=dict(stored.replan_cache.prediction_tables) if stored and is_same else {},
        )

    def plan(self, state: RatingPlanState, spec: Spec) -> CertifiedModel:
        """Returns the model whose policy makes most money, among those that pass the test on the set-aside records."""
        encoder, sample = replace(state.encoder, spec=spec), state.fitting.sample
        blank = Model(
            encoder=encoder,
            classes=Classes(spec.bands.labels if spec.bands else ("all",)),
            clustering=Clustering.single(sample.batch),
            policy=Policy((BUY_NOTHING,), (1.0,)),
            classifier=Classifier(_limited_rater(encoder, state.fitting), offset=np.zeros(1)),
            plan_classifier=None,
            history_bins=sample.batch.histogram(),
            no_hit_rates=sample.no_hit_rates,
        )
        return certify(blank, state.fitting, state.testing, state.segment_tables)

    def measure(self, state: RatingPlanState, planned: PlannedModel) -> Measurements:
        """Returns the card's figures, by playing the policy and the rules on the set-aside records."""
        assert isinstance(planned, CertifiedModel)
        model, history, test = planned.model, state.history, state.testing
        compared = PremiumComparison.of(model, test)
        found = leakage_of(history, compared, tuple(by_product(model, test, compared)), planned.stopped_by)
        spends = {"nothing": 0.0, "policy": found.overall.spend, "everything": found.full_bill}
        rater = rater_of(model)
        limit = rater.premium_limit if rater.premium_limit < rater.highest_premium else None
        return Measurements(
            sample=test.sample,
            bought_on=compared.bought_on,
            clusters=(ClusterProfile(state.rows.by_class, ()),),
            quality={name: Quality(spend * UNIT) for name, spend in spends.items()},
            inputs=(),
            audits=compared.audited(history).audits(history.audited(test.rows)),
            warnings=tuple(_idle_keys(model.spec)),
            certificate=Certificate(
                None,
                planned.is_exact,
                ids_digest(history, test.rows),
                1,
                history_digest(history),
                found,
                limit,
            ),
        )

    def replan_cache(self, state: RatingPlanState, spec: Spec) -> ReplanCache:
        """Returns the trees of segments, which depend on no price."""
        return ReplanCache(state.digest, (), (), dict(state.segment_tables))


TRAINER = RatingPlanTrainer


def _limited_rater(encoder: Encoder, records: RatedRecords) -> Rater:
    """Returns the rater, with a `premium_limit` just above what any of these records' reports could lead to.

    The test must allow for the largest possible error. With many factors, the plan's own highest premium lies far
    beyond anyone's, and would leave the test powerless. The limit needs a budget that pays for every report.
    """
    rater = Rater.of(encoder)
    limit = rater.highest_premium
    if Prices.of(encoder.spec).allows(np.flatnonzero(encoder.needed).tolist()):
        highest = float(rater.highest_premiums(records.sample.batch).max())
        step = 10.0 ** (math.floor(math.log10(highest)) - 1)
        limit = min(limit, (highest // step + 1) * step)
    return replace(rater, premium_limit=limit)


def _idle_keys(spec: Spec) -> Iterator[str]:
    if spec.classifier != Method("boosting") or spec.clusters not in ("auto", 1):
        yield "With a rating plan, `classifier` and `clusters` have no effect."
    if spec.pricing and spec.pricing.price_elasticity:
        yield "With a rating plan, `pricing.price_elasticity` has no effect: a premium that is missed counts in full."
