"""History with the incumbent's full score on every record, in two parts: one to fit on, and one to certify on."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, replace

import numpy as np

from cate_spark.arrays import Ints, scramble
from cate_spark.errors import DataError
from cate_spark.features.encoder import Encoder
from cate_spark.features.history import History, RowFilter
from cate_spark.features.points import variables_by_column
from cate_spark.features.sample import Sample
from cate_spark.model.score_estimator import full_scores
from cate_spark.selection.screening import shortlist
from cate_spark.spec.operations import Gates
from cate_spark.training.diagnosis import check_rejects
from cate_spark.training.incumbent.coverage import check_coverage
from cate_spark.training.incumbent.table_checks import check_points_table

_SET_ASIDE = 0.4
_SALT = 1000  # apart from those of `evaluate`'s splits
_FEWEST_IDS = 5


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


def shortlisted(history: History, encoder: Encoder, fitting: RowFilter) -> Encoder:
    """The encoder with at most `max_columns` priced columns, apart from the points table's own."""
    spec = history.spec
    if len(spec.priced_columns) <= spec.max_columns:
        return encoder
    sample, variables = ScoredRecords.of(history, encoder, fitting).sample, variables_by_column(spec)
    kept = set(shortlist(sample, np.zeros(len(sample), np.intp), spec.max_columns).tolist())
    return replace(
        encoder, columns=tuple(c for i, c in enumerate(encoder.columns) if i in kept or c.name in variables)
    )


def check_scores(history: History, encoder: Encoder, gates: Gates) -> list[str]:
    """Refuses a history on which no certificate would hold, and otherwise returns its limits, as sentences."""
    check_rejects(history, encoder, gates)
    check_points_table(history, encoder, gates)
    return check_coverage(history, encoder, gates)


def _digest(*arrays: np.ndarray) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).tobytes())
    return digest.hexdigest()
