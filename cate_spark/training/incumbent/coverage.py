"""Checks that an incumbent's history stands for all applicants, as its certificate assumes."""

from __future__ import annotations

import numpy as np

from cate_spark.arrays import Flags, Ints
from cate_spark.errors import DataError
from cate_spark.features.encoder import Encoder, RowErrors
from cate_spark.features.history import History
from cate_spark.features.purchases import read_flags
from cate_spark.features.sample import Sample
from cate_spark.model.score_estimator import ScoreBounds
from cate_spark.spec import EXPLORED, PLANNED_PRODUCTS
from cate_spark.spec.operations import Gates


def check_coverage(history: History, encoder: Encoder, gates: Gates) -> list[str]:
    """Refuses a history that leaves out a kind of applicant, and otherwise returns its limits, as sentences."""
    sample, rows = history.sample(encoder)
    _check_complete(history, encoder, sample, rows, gates)
    return []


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
    ways_on = [
        "The certificate needs records that got everything: all applicants, or a random share of them."
    ]
    if lacking.any():
        product = spec.products[int(lacking.sum(axis=1).argmax())].name
        ways_on.append(
            f"If a rule such as consent kept these records from {product!r}, state it as `rules.{product}.eligible`, "
            "and put the columns that it reads in the history."
        )
    if is_unscored.any():
        ways_on.append(f"Fill in {spec.score_column!r} for every record that holds all the products.")
    if not spec.random_sample:
        column = f"set `random_sample: {EXPLORED}`" if EXPLORED in history.cells else None
        ways_on.append(f"If a random share got everything, {column or 'name its column in `random_sample`'}.")
    raise DataError(
        f"{share:.1%} of the rows of {history.location} lack the incumbent's full score; "
        f"gates.max_reject_share is {gates.max_reject_share:g}.\n"
        + "".join(f"  {cause} ({records.sum():,})\n" for cause, records in causes.items() if records.any())
        + " ".join(ways_on)
    )


def _explored(history: History) -> Flags:
    """[sampled row]: whether one of our own nights explored it, which only a history from `collect` can say."""
    size = len(history.labels)
    if not {PLANNED_PRODUCTS, EXPLORED} <= history.cells.keys():
        return np.zeros(size, bool)
    return read_flags(EXPLORED, history.cells[EXPLORED], RowErrors(size))
