"""Scoring that reproduces the decisions of the incumbent (the user's own scorecard) from fewer paid data products.

A decision is a band (range) of the incumbent's score. It rests on the full score, with all products bought; on bounds
that show that no purchase could change the band; or on an estimated score at the end of a planned path of purchases.
The certificate is a statistical test of how often such estimates give the wrong band. A record that it does not cover
buys the products that the full score needs. A no-hit is a purchase that returned no data.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.config.spec import Spec
from cate_spark.data.column import FREE
from cate_spark.data.encoder import Cells, EncodedBatch
from cate_spark.errors import ConfigError
from cate_spark.model.certificate_check import CertificateCheck
from cate_spark.model.columns import coded
from cate_spark.model.decide import simulate
from cate_spark.model.model import FINAL, UNDECIDED, Decisions, Model
from cate_spark.model.target import Conclusion, OutputCache, ScorePart, ScoreParts, Target, source_of
from cate_spark.policy.policy import STOP
from cate_spark.policy.record_state import INELIGIBLE, MISSING, OPEN, RecordState, is_blocked
from cate_spark.policy.routing import Route, places_to_complete, wanted_places, with_required
from cate_spark.targets.scorecard.estimator import (
    ESTIMATE,
    HIGH,
    LOW,
    SPREAD,
    Disagreement,
    Regression,
    ScoreBounds,
    ScoreEstimator,
    full_scores,
)

DECIDED_BY = ("incumbent", "bounds", "estimate")
INCUMBENT, BOUNDS, ESTIMATED = range(3)
LEAST_SHORTFALL = 1e-6  # in points; anything less is rounding


class ScorecardTarget(Target):
    """The scoring logic for a scorecard, which stops buying data for a record once its decision is clear."""

    stored_types: ClassVar[Mapping[str, type]] = {
        "score_estimator": ScoreEstimator,
        "score_bounds": ScoreBounds,
        "regression": Regression,
    }
    has_probabilities = False
    unfamiliar_no_hit_notice = (
        "The certificate does not cover them, so only the full score or the bounds decide them."
    )

    @staticmethod
    def applies_to(spec: Spec) -> bool:
        return spec.incumbent is not None

    def check_spec(self) -> None:
        """Raises a ConfigError if the config lacks a key that an incumbent needs, or has one that it rules out."""
        spec, incumbent = self.spec, self.spec.incumbent
        assert incumbent
        if not (incumbent.scorecard or incumbent.score_column):
            raise ConfigError(
                "incumbent: needs `scorecard`, a points table; `score_column`, a history column of its scores; or "
                "`rating_plan`, a table of relativities."
            )
        if not spec.bands:
            raise ConfigError(
                "incumbent: needs `bands`, which turn its score into decisions, such as "
                "`bands: {labels: [decline, approve], cutoffs: [600]}`."
            )
        if not (incumbent.total_bound or incumbent.scorecard):
            raise ConfigError(
                "incumbent.max_disagreement: 0 needs incumbent.scorecard, as only a points table shows when no "
                "purchase could change a decision."
            )
        if spec.reasons and not incumbent.scorecard:
            raise ConfigError(
                "reasons: needs incumbent.scorecard, as a column of scores does not show what went into them. "
                "Give the points table, or take the reasons from your own engine."
            )
        unusable = {
            "monotone": bool(spec.monotone),
            "selector": spec.selector.name != "waterfall",
            "fill": spec.fill != "missing",
            "budget.max_products: auto": spec.budget.max_products == "auto",
        }
        for key in filter(unusable.get, unusable):
            raise ConfigError(
                f"{key} cannot be combined with `incumbent`, which always plans a waterfall around its own score. "
                "Leave it out."
            )

    @property
    def objective(self) -> Disagreement:
        """The loss to minimise: giving a record a band other than the incumbent's."""
        assert self.spec.bands
        return Disagreement(self.spec.bands, self.spec.bounds)

    def scores(self, outputs: Floats) -> Floats:
        return outputs[:, ESTIMATE]

    def output_cache(self, model: Model, batch: EncodedBatch, held: Flags) -> OutputCache:
        """Returns a cache of model outputs. A record with all the scorecard's products is scored on all its data."""
        has_full_score = held[estimator_of(model).bounds.needed].all(axis=0)
        return OutputCache(model, batch, batch.held, held & has_full_score)

    def conclude(
        self, model: Model, batch: EncodedBatch, state: RecordState, taken: Route, outputs: OutputCache
    ) -> Conclusion:
        """Returns each record's score, what its decision rests on, and the products that it still wants.

        The estimate uses only the products on the record's path, as in the certificate's test. The bounds use all data.
        """
        objective, estimator, held = self.objective, estimator_of(model), state.held
        at_end = (taken.halted_at == STOP) & ~taken.deviated
        seen, estimated = with_required(model.prices, objective, outputs.of, taken.path, held & at_end)
        final = estimator.bounds.outputs(batch, held)
        # An estimate can be NaN only beside NaN bounds, or where the bounds are the supplied score.
        final[:, ESTIMATE] = np.clip(np.nan_to_num(estimated[:, ESTIMATE]), final[:, LOW], final[:, HIGH])
        final[:, SPREAD] = estimated[:, SPREAD]

        places = wanted_places(model.policy.flat, taken)
        is_full = np.all(held[estimator.bounds.needed], axis=0)
        stuck = (places != 0) & (is_blocked(state.standing) | (state.standing == MISSING))
        unfamiliar = model.unfamiliar_no_hits(batch) & seen & estimator.bounds.needed[:, None]
        untested = state.standing[list(estimator.untested_if_ineligible)] == INELIGIBLE
        uncertified = at_end & self._is_uncertified(model, batch, seen, estimated, final)
        uncertified |= model.certificate_failed
        off_path = taken.deviated | (stuck | unfamiliar).any(axis=0) | untested.any(axis=0) | uncertified
        settled = objective.is_settled(final)
        # NaN from a points table means an unscorable no-hit. Without a table, the user has yet to supply the score.
        unscorable = np.isnan(final[:, ESTIMATE]) & (self.spec.scorecard is not None)
        decided_by = np.select(
            [unscorable, is_full, settled, at_end & ~off_path],
            [UNDECIDED, INCUMBENT, BOUNDS, ESTIMATED],
            UNDECIDED,
        )

        places = places * ~settled
        if len(records := np.flatnonzero(off_path & ~settled)):
            # A policy reserves a buying round for this. A record begun under another policy may lack it, so gets one.
            state = replace(state, rounds_left=np.where(uncertified, 1, state.rounds_left))
            needed, widths = estimator.bounds.needed, estimator.bounds.most - estimator.bounds.least
            places[:, records] = places_to_complete(model.prices, needed, widths, state.take(records))
        lacks = is_blocked(state.standing[list(estimator.indispensable)])
        if lacks.any():
            # The other products would seldom settle these records, so none is ordered. What is blocked is still listed.
            is_futile = off_path & ~settled & lacks.any(axis=0)
            places[is_futile & (state.standing == OPEN)] = 0
        return Conclusion(final, decided_by, places)

    def prediction_columns(self, model: Model, decisions: Decisions) -> dict[str, pa.Array]:
        """Returns the output columns `decided_by` (null until final) and `incumbent_score` (perhaps an estimate)."""
        decided_by = pa.array(decisions.decided_by.astype(np.int8), mask=~decisions.is_by_model)
        return {
            "decided_by": coded(decided_by, DECIDED_BY),
            "incumbent_score": pa.array(decisions.outputs[:, ESTIMATE], from_pandas=True),
        }

    def count_predictions(self, model: Model, decisions: Decisions) -> Counter[Any]:
        """Returns how many of a batch's final decisions rest on the full score, the bounds and an estimate."""
        counts = np.bincount(decisions.decided_by[decisions.is_by_model], minlength=len(DECIDED_BY))
        return Counter(dict(zip(DECIDED_BY, counts.tolist(), strict=True)))

    def summarise_predictions(self, model: Model, sums: Counter[Any], records: int) -> dict[str, Any]:
        """Returns those counts, summed over a nightly run, as the `decided_by` entry of the run's summary."""
        return {"decided_by": {name: sums[name] for name in DECIDED_BY}}

    def no_hit_contribution(self, model: Model, product: int, of_columns: Floats) -> float:
        """Returns a no-hit's points for this product, minus those of the reference applicants for reason codes."""
        assert model.classifier.reference is not None
        columns = [column.product == product for column in model.encoder.columns]
        return estimator_of(model).bounds.no_hit[product] - model.classifier.reference[columns].sum()

    def score_parts(self, model: Model, cells: Cells) -> ScoreParts | None:
        """Returns the points of each variable of the table, and the range of any that the record does not have."""
        if not (table := model.encoder.points_table):
            return None
        batch, _ = model.encoder.encode(cells)
        parts = [ScorePart("base points", "", table.base_points, "")]
        for index, variable in table.variables.items():
            column, source = variable.column, source_of(self.spec, batch, variable.column)
            cell, points = cells[column.name], None
            if column.product == FREE or batch.held[column.product, 0]:
                is_no_hit = column.product != FREE and batch.without_data[column.product, 0]
                points = variable.missing if is_no_hit else float(variable.of(cell, batch.values[index])[0])
            else:
                source += f": {variable.least:g} to {variable.most:g} points"
            part = ScorePart(column.name, cell[0].as_py(), points if points == points else None, source)
            if self.spec.reasons and part.amount is not None and model.classifier.reference is not None:
                part = replace(part, shortfall=max(float(model.classifier.reference[index]) - part.amount, 0))
            parts.append(part)
        return ScoreParts("Points", "Source", parts)

    def compare_explored(
        self, model: Model, decisions: Decisions, is_new: Flags
    ) -> tuple[Ints, Counter[Any]]:
        """Returns the new random-sample records with a full score, and a count of the wrong bands they would get."""
        records = np.flatnonzero(is_new)
        scores = full_scores(model.encoder, decisions.batch.take(records))
        records, bands = records[~np.isnan(scores)], self.objective.bands.of(scores[~np.isnan(scores)])
        # They are simulated from no purchases and without rules, as the certificate's own records were.
        alone = simulate(replace(model, certificate_failed=False), decisions.batch.take(records))
        return records, Counter(alone.decision[(alone.status == FINAL) & (alone.decision != bands)].tolist())

    def check_certificate(
        self, check: CertificateCheck, records: int, sums: Counter[Any]
    ) -> CertificateCheck:
        """Returns the state of the test of every bound, given the night's wrong decisions by band."""
        return check.after_night(self.spec.bounds, records, sums)

    def _is_uncertified(
        self, model: Model, batch: EncodedBatch, seen: Flags, estimated: Floats, final: Floats
    ) -> Flags:
        """Returns which records' estimates would give a decision that the certificate does not cover.

        `estimated` uses only the `seen` products. `final` is that estimate clipped to the bounds from all bought data.
        """
        spec, band = self.spec, self.objective.decisions(estimated)
        uncertified = ~np.isin(band, spec.estimated_bands) | (band != self.objective.decisions(final))
        if spec.explains_estimates:
            uncertified |= np.isin(band, spec.explained_decisions) & ~_has_shortfall(model, batch, seen)
        # Products that are mandatory for the decision are bought first, and may yet change the estimate.
        awaits_required = (model.prices.required_for[:, band] & ~seen).any(axis=0)
        return uncertified & ~(awaits_required & bool(spec.bounds))


TARGET = ScorecardTarget


def estimator_of(model: Model) -> ScoreEstimator:
    assert isinstance(model.classifier.scorer, ScoreEstimator)
    return model.classifier.scorer


def _has_shortfall(model: Model, batch: EncodedBatch, seen: Flags) -> Flags:
    """Returns which records have worse points than the reference applicants in a variable that the estimate saw."""
    gaps = model.classifier.contributions(batch, seen).T * (1 if model.spec.higher_is_worse else -1)
    return np.count_nonzero((gaps > LEAST_SHORTFALL) & batch.visible(seen & ~batch.without_data), axis=0) > 0
