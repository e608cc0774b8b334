"""History with the incumbent's full score on every record, in two parts: one to fit on, and one to certify on."""

from __future__ import annotations

import hashlib
import logging
from dataclasses import dataclass, replace

import numpy as np

from cate_spark.arrays import Floats, Ints, scramble
from cate_spark.errors import DataError
from cate_spark.features.encoder import Encoded, Encoder
from cate_spark.features.history import History, RowFilter
from cate_spark.features.points import variables_by_column
from cate_spark.features.sample import Sample
from cate_spark.model.score_estimator import ScoreBounds
from cate_spark.policy.objectives.disagreement import ESTIMATE
from cate_spark.selection.screening import shortlist
from cate_spark.spec.operations import Gates
from cate_spark.training.diagnosis import check_rejects

_SET_ASIDE = 0.4
_SALT = 1000  # apart from those of `evaluate`'s splits
_FEWEST_IDS = 5
_SCORE_TOLERANCE = 0.5  # points: a column may hold the table's scores rounded

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class ScoredRecords:
    """The records of a history that have a full score. Their labels are the incumbent's bands."""

    sample: Sample
    rows: Ints  # where each is in the history's sample

    @classmethod
    def of(cls, history: History, encoder: Encoder, part: RowFilter | None = None) -> ScoredRecords:
        assert history.spec.bands
        sample, rows = (history.where(part) if part else history).sample(encoder)
        if part:
            rows = np.flatnonzero(part(history.cells, history.draws))[rows]
        scores = full_scores(encoder, sample.batch)
        if not len(kept := np.flatnonzero(~np.isnan(scores))):
            raise DataError(
                f"Too few rows of {history.location} have the incumbent's full score. Give more history."
            )
        bands, weights = history.spec.bands.of(scores), np.ones(len(history.spec.bands.labels))
        return cls(replace(sample, labels=bands, class_weights=weights).take(kept), rows[kept])

    def one_per_id(self) -> ScoredRecords:
        """The sample is in a random order, so each id's first row is a uniform draw."""
        first = np.unique(self.sample.groups)
        return ScoredRecords(self.sample.take(first), self.rows[first])

    @property
    def digest(self) -> str:
        """Of all that the regressions depend on."""
        batch = self.sample.batch
        owners = np.array([(column.product, column.is_category) for column in batch.columns])
        scores = (each for each in (batch.points, batch.supplied_score) if each is not None)
        return _digest(owners, batch.codes, batch.without_data, self.sample.groups, *scores)

    def ids_digest(self, history: History) -> str:
        return _digest(np.sort(history.draws[self.rows]))


def set_aside(history: History) -> tuple[RowFilter, RowFilter]:
    """The two parts. An id's hash decides, so its rows stay together, and `replan` finds the same parts."""
    hashes = np.unique(scramble(history.draws, _SALT))
    if len(hashes) < _FEWEST_IDS:
        raise DataError(f"{history.location} has under {_FEWEST_IDS} records. Give more history.")
    edge = hashes[round(_SET_ASIDE * len(hashes))]
    return lambda _, draws: scramble(draws, _SALT) >= edge, lambda _, draws: scramble(draws, _SALT) < edge


def fit_encoder(history: History, fitting: RowFilter, gates: Gates) -> Encoder:
    """Fitted on its part of the history, and checked on all."""
    spec, encoder = history.spec, Encoder.fit(history.spec, history.where(fitting).cells)
    check_scores(history, encoder, gates)
    if len(spec.priced_columns) <= spec.max_columns:
        return encoder
    sample, variables = ScoredRecords.of(history, encoder, fitting).sample, variables_by_column(spec)
    kept = set(shortlist(sample, np.zeros(len(sample), np.intp), spec.max_columns).tolist())
    return replace(
        encoder, columns=tuple(c for i, c in enumerate(encoder.columns) if i in kept or c.name in variables)
    )


def full_scores(encoder: Encoder, batch: Encoded) -> Floats:
    """NaN for a record that has none."""
    bounds = ScoreBounds.of(encoder)
    return np.where(
        batch.held[bounds.needed].all(axis=0), bounds.outputs(batch, batch.held)[:, ESTIMATE], np.nan
    )


def check_scores(history: History, encoder: Encoder, gates: Gates) -> None:
    check_rejects(history, encoder, gates)
    batch = history.sample(encoder)[0].batch
    _check_complete(history, encoder, batch, gates)
    if encoder.points_table and batch.supplied_score is not None:
        _check_table(
            history, full_scores(encoder, replace(batch, supplied_score=None)), batch.supplied_score, gates
        )


def _check_complete(history: History, encoder: Encoder, batch: Encoded, gates: Gates) -> None:
    """Records that were not given everything are no cross-section, and what is left without them is none either."""
    spec, lacking = history.spec, ~batch.held & ScoreBounds.of(encoder).needed[:, None]
    causes = {f"{p.name!r} was not bought": row for p, row in zip(spec.products, lacking, strict=True)}
    if batch.points is None and batch.supplied_score is not None:
        causes[f"{spec.score_column!r} is empty"] = np.isnan(batch.supplied_score)
    incomplete = np.any(list(causes.values()), axis=0)
    if incomplete.sum() > 1 and incomplete.mean() > gates.max_reject_share:
        counts = "".join(f"  {cause} ({rows.sum():,})\n" for cause, rows in causes.items() if rows.any())
        raise DataError(
            f"{incomplete.mean():.1%} of the rows of {history.location} lack the incumbent's full score; "
            f"gates.max_reject_share is {gates.max_reject_share:g}.\n{counts}The certificate needs records that got "
            "everything: all of them, or a random share. Name that share's column in `random_sample`."
        )


def _check_table(history: History, computed: Floats, supplied: Floats, gates: Gates) -> None:
    spec, differ = history.spec, np.abs(computed - supplied) > _SCORE_TOLERANCE
    if not differ.any():
        return
    pairs = list(zip(computed[differ].tolist(), supplied[differ].tolist(), strict=True))[:3]
    found = (
        f"The points table does not reproduce {spec.score_column!r} for {differ.sum():,} of {len(differ):,} rows: "
        f"it gives {', '.join(f'{ours:g} for {theirs:g}' for ours, theirs in pairs)}."
    )
    if differ.mean() > gates.max_reject_share:
        raise DataError(f"{found} Check its base points, special_values and the decimals of its bins.")
    log.warning("%s The column's score counts for those.", found)


def _digest(*arrays: np.ndarray) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).tobytes())
    return digest.hexdigest()
