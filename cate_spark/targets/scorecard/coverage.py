"""The checks that a history (the table of past records) stands for all applicants, as a certificate assumes.

The certificate bounds how often we decide otherwise than the incumbent, the user's own scorecard. A record's full score
is the incumbent's with all its data bought, and cut-offs divide the scores into bands, which are the decisions.
"""

from __future__ import annotations

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.config.operations import Gates
from cate_spark.config.spec import EXPLORED, PLANNED_PRODUCTS, Spec
from cate_spark.data.encoder import Encoder, RowErrors
from cate_spark.data.history import History
from cate_spark.data.label import UNLABELLED, score_direction
from cate_spark.data.purchases import read_flags
from cate_spark.data.sample import Sample
from cate_spark.errors import DataError, listing
from cate_spark.targets.scorecard.estimator import ScoreBounds, full_scores
from cate_spark.targets.scorecard.records import read_outcomes
from cate_spark.targets.scorecard.truncation import find_truncation
from cate_spark.training.diagnosis import check_blanks

_TESTED_ROWS, _ROWS_FOR_FINE_BINS = 20_000, 2_000
_ALL_APPLICANTS = "Give the past applicants whatever their decision was: all of them, or a random share."


def check_coverage(history: History, encoder: Encoder, gates: Gates) -> list[str]:
    """Refuses a history that leaves out a kind of applicant, and otherwise returns its limits, as sentences."""
    sample, rows = history.sample(encoder)
    outcomes = read_outcomes(history).labels[rows]
    notes = check_blanks(history, sample, rows, outcomes, gates)
    _check_complete(history, encoder, sample, rows, gates)
    scores = full_scores(encoder, sample.batch)
    if not len(scored := np.flatnonzero(~np.isnan(scores))):
        return notes
    _check_both_sides(history, scores[scored])
    _check_direction(history, scores[scored], outcomes[scored])
    # The sample is in a random order, so the first row of each id is a uniform draw, and so are the first ids.
    tested = np.intersect1d(scored, sample.groups)[:_TESTED_ROWS]
    return notes + _check_not_cut_short(history, encoder, sample.take(tested), scores[tested], gates)


def _check_complete(history: History, encoder: Encoder, sample: Sample, rows: Ints, gates: Gates) -> None:
    """Refuses a history in which too many records lack the full score, for no reason that a night would know of.

    Those who were given everything are then no cross-section of the applicants.
    """
    spec, batch = history.spec, sample.batch
    lacking = ~batch.held & ScoreBounds.of(encoder).needed[:, None]
    # An explored record ordered all that its rules allowed, and `collect` may not have kept the rules' columns.
    is_excused = (lacking & (history.ineligible[:, rows] | _explored(history)[rows])).any(axis=0)
    lacking &= ~is_excused
    is_unscored = np.zeros(len(batch), bool)
    if batch.points is None and batch.supplied_score is not None:
        is_unscored = np.isnan(batch.supplied_score) & batch.held.all(axis=0)
    is_incomplete, weights = lacking.any(axis=0) | is_unscored, sample.weights
    if is_incomplete.sum() <= 1:
        return
    if (share := weights[is_incomplete].sum() / weights[~is_excused].sum()) <= gates.max_reject_share:
        return

    causes = {f"{p.name!r} was not bought": row for p, row in zip(spec.products, lacking, strict=True)}
    causes[f"{spec.score_column!r} is empty"] = is_unscored
    advice = ["The certificate needs records that got everything: all applicants, or a random share of them."]
    if lacking.any():
        product = spec.products[int(lacking.sum(axis=1).argmax())].name
        advice.append(
            f"If a rule such as consent kept these records from {product!r}, state it as `rules.{product}.eligible`, "
            "and put the columns that it reads in the history."
        )
    if is_unscored.any():
        advice.append(f"Fill in {spec.score_column!r} for every record that holds all the products.")
    if not spec.random_sample:
        column = f"set `random_sample: {EXPLORED}`" if EXPLORED in history.cells else None
        advice.append(f"If a random share got everything, {column or 'name its column in `random_sample`'}.")
    raise DataError(
        f"{share:.1%} of the rows of {history.location} lack the incumbent's full score; "
        f"gates.max_reject_share is {gates.max_reject_share:g}.\n"
        + "".join(f"  {cause} ({records.sum():,})\n" for cause, records in causes.items() if records.any())
        + " ".join(advice)
    )


def _explored(history: History) -> Flags:
    """Returns which sampled rows our own nights bought everything for. Only a history from `collect` can say."""
    size = len(history.labels)
    if not {PLANNED_PRODUCTS, EXPLORED} <= history.cells.keys():
        return np.zeros(size, bool)
    return read_flags(EXPLORED, history.cells[EXPLORED], RowErrors(size))


def _check_both_sides(history: History, scores: Floats) -> None:
    """Refuses a history that has no record at all on one side of a cut-off."""
    bands = history.spec.bands
    assert bands
    found = bands.of(scores)
    if found.min() > 0:
        side, labels = f"below the cut-off {bands.cutoffs[found.min() - 1]:g}", bands.labels[: found.min()]
    elif found.max() < len(bands.cutoffs):
        side = f"at or above the cut-off {bands.cutoffs[found.max()]:g}"
        labels = bands.labels[found.max() + 1 :]
    else:
        return
    raise DataError(
        f"No record of {history.location} scores {side}, so it has none for {listing(labels)}: its scores run from "
        f"{scores.min():g} to {scores.max():g}. A history with one side of a cut-off missing, such as a table of "
        f"booked loans, cannot show what those applicants need. {_ALL_APPLICANTS} If this is all of them, check "
        "`bands.cutoffs`."
    )


def _check_direction(history: History, scores: Floats, outcomes: Ints) -> None:
    """Refuses a history whose outcomes are clearly worst in the band that the config calls the best."""
    spec = history.spec
    assert spec.bands
    known = outcomes != UNLABELLED
    direction = score_direction(scores[known], outcomes[known] == 1)
    if direction and direction.higher_is_worse != spec.higher_is_worse:
        best, worst = (spec.bands.labels[end] for end in ((0, -1) if spec.higher_is_worse else (-1, 0)))
        raise DataError(
            f"The label {spec.label!r} contradicts the bands. By the config, {best!r} is the best band, yet the bad "
            f"outcome is clearly more common towards it than towards {worst!r} (AUC {1 - direction.auc:.2f}). "
            "Check that `bands.labels` run from the lowest score up, that `bands.best` names the best band, and that "
            "`label.positive` names the bad outcome."
        )


def _check_not_cut_short(
    history: History, encoder: Encoder, sample: Sample, scores: Floats, gates: Gates
) -> list[str]:
    """Refuses a history that keeps too few of the records beyond some score, unless nothing rests on a certificate."""
    spec, batch = history.spec, sample.batch
    assert spec.bands
    assert spec.incumbent
    points = None
    if encoder.points_table and batch.column_points is not None:
        points = np.nan_to_num(batch.column_points[list(encoder.points_table.variables)])
    lowest_is_worst = _lowest_is_worst(spec, scores, sample.weights)
    codes = batch.codes if len(batch) >= _ROWS_FOR_FINE_BINS else batch.coarse_codes()
    cut = find_truncation(scores, sample.weights, points, codes, spec.bands.cutoffs, lowest_is_worst)
    if not cut:
        return []
    found = (
        f"{history.location} is cut short: far too few of its records score {'below' if cut.is_below else 'above'} "
        f"{cut.last_score:g}, as when it holds only booked loans or a sample of the declines."
    )
    if not spec.incumbent.total_bound:
        return [f"{found} No decision can differ, but the savings hold only for applicants like these."]
    if gates.selective_history == "warn":
        return [f"{found} The certificate does not hold for the applicants who are missing."]
    raise DataError(
        f"{found} The certificate would not hold for the applicants who are missing. {_ALL_APPLICANTS} "
        "If some decisions were sampled at a lower rate, name a column in `weight` that says how many applicants "
        "each row stands for. With a points table, `incumbent.max_disagreement: 0` needs no certificate. "
        "If no applicant is missing, set `gates.selective_history: warn`."
    )


def _lowest_is_worst(spec: Spec, scores: Floats, weights: Floats) -> bool | None:
    """Returns whether the lowest score is the worst. If the config does not say, a small end band is the worst."""
    assert spec.bands
    if spec.best_band:
        return not spec.higher_is_worse
    shares = np.bincount(spec.bands.of(scores), weights, len(spec.bands.labels)) / weights.sum()
    return bool(shares[0] < shares[-1]) if min(shares[0], shares[-1]) < 1 / 3 else None
