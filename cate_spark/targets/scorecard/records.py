"""The outcomes in an incumbent's history. They only inform reports, so a label that cannot be used stops nothing.

History with the incumbent's full score on every record, in two parts: one to fit on, and one to certify on.
"""

from __future__ import annotations

import hashlib
import zlib
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from cate_spark.arrays import Flags, Ints, scramble
from cate_spark.data.cells import to_levels
from cate_spark.data.encoder import Encoder
from cate_spark.data.history import History, RowFilter
from cate_spark.data.label import UNLABELLED, Classes
from cate_spark.data.points import variables_by_column
from cate_spark.data.sample import Sample
from cate_spark.errors import DataError
from cate_spark.policy.objectives import NO_DECISION
from cate_spark.selection.screening import shortlist
from cate_spark.targets.scorecard.estimator import ScoreBounds, full_scores

_SET_ASIDE = 0.4
_SALT = 1000  # apart from those of `evaluate`'s splits
_FEWEST_IDS = 5


@dataclass(frozen=True, eq=False)
class ScoredRecords:
    """Records of a history, labelled with the incumbent's bands.

    A record that a rule kept from a product has no full score, and so has the label NO_DECISION.
    """

    sample: Sample
    rows: Ints  # where each is in the history's sample

    @classmethod
    def of(cls, history: History, encoder: Encoder, part: RowFilter | None = None) -> ScoredRecords:
        """The records of this part, but for those that lack a full score with no rule to explain it."""
        assert history.spec.bands
        sample, rows = (history.where(part) if part else history).sample(encoder)
        if part:
            rows = np.flatnonzero(part(history.cells, history.draws))[rows]
        scores, lacking = full_scores(encoder, sample.batch), _lacking(encoder, sample)
        if np.isnan(scores).all():
            raise DataError(
                f"Too few rows of {history.location} have the incumbent's full score. Give more history."
            )
        is_explained = lacking.any(axis=0) & (lacking <= history.ineligible[:, rows]).all(axis=0)
        bands = np.where(np.isnan(scores), NO_DECISION, history.spec.bands.of(scores))
        labelled = replace(sample, labels=bands, class_weights=np.ones(len(history.spec.bands.labels)))
        return cls(labelled, rows).take(np.flatnonzero((bands != NO_DECISION) | is_explained))

    def take(self, records: Ints) -> ScoredRecords:
        return ScoredRecords(self.sample.take(records), self.rows[records])

    def with_full_score(self) -> ScoredRecords:
        return self.take(np.flatnonzero(self.sample.labels != NO_DECISION))

    def one_per_id(self) -> ScoredRecords:
        """The sample is in a random order, so each id's first row is a uniform draw."""
        return self.take(np.unique(self.sample.groups))

    def digest(self, inputs: Flags) -> str:
        """A digest of all that the regressions depend on, if they see these [column]."""
        batch = self.sample.batch
        owners = np.array([(column.product, column.is_category) for column in batch.columns])
        optional = (
            batch.points,
            batch.supplied_score,
            self.sample.row_weights if self.sample.is_weighted else None,
            None if inputs.all() else inputs,
        )
        given = (each for each in optional if each is not None)
        return _digest(owners, batch.codes, batch.without_data, self.sample.groups, *given)

    def ids_digest(self, history: History) -> str:
        return _digest(np.sort(history.draws[self.rows]))


def history_digest(history: History) -> str:
    """A digest that is the same for the same records, whatever their order and the seed."""
    spec, hashes = history.spec, np.zeros(len(history.labels))
    for name in [spec.id] if spec.id and spec.id in history.cells else sorted(spec.observed):
        levels = to_levels(history.cells[name])
        of_levels = np.array([*(zlib.crc32(key.encode()) for key in levels.keys), -1])
        hashes = scramble(hashes.view(np.int64) ^ of_levels[levels.indices], 0)
    return _digest(np.sort(hashes))


def untested_if_ineligible(history: History, encoder: Encoder) -> tuple[int, ...]:
    """The products that history lacks for ineligible records. Where it cannot tell who was eligible, any may not be."""
    sample, rows = history.sample(encoder)
    is_unknown = np.array(
        [f"eligible{product}" not in history.answers for product in range(len(sample.batch.held))]
    )
    kept_out = _lacking(encoder, sample) & (history.ineligible[:, rows] | is_unknown[:, None])
    return tuple(np.flatnonzero(kept_out.any(axis=1)).tolist())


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
    sample, variables = (
        ScoredRecords.of(history, encoder, fitting).with_full_score().sample,
        variables_by_column(spec),
    )
    kept = set(shortlist(sample, np.zeros(len(sample), np.intp), spec.max_columns).tolist())
    return replace(
        encoder, columns=tuple(c for i, c in enumerate(encoder.columns) if i in kept or c.name in variables)
    )


def _lacking(encoder: Encoder, sample: Sample) -> Flags:
    """[product, record]: what the full score needs, and the record does not hold."""
    return ScoreBounds.of(encoder).needed[:, None] & ~sample.batch.held


def _digest(*arrays: np.ndarray) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).tobytes())
    return digest.hexdigest()


class KnownOutcomes(NamedTuple):
    labels: Ints  # [sampled row]: 1 for the bad outcome, 0 for the good one, or UNLABELLED
    notes: tuple[str, ...] = ()  # why the label could not be used


def read_outcomes(history: History) -> KnownOutcomes:
    spec, unknown = history.spec, np.full(len(history.labels), UNLABELLED)
    if not spec.label or (cells := history.cells.get(spec.label)) is None:
        return KnownOutcomes(unknown)
    try:
        classes = Classes.fit(spec, cells)
    except DataError as error:
        return KnownOutcomes(unknown, (f"No bad rates are shown. {error}",))
    if len(classes) > 2:
        note = f"No bad rates are shown, as {spec.label!r} has {len(classes)} classes. Set label.positive."
        return KnownOutcomes(unknown, (note,))
    return KnownOutcomes(classes.read(cells))
