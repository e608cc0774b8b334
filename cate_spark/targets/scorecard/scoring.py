"""With an incumbent, a record is final on the certified path, by the bounds or by its full score, and never else."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.data.encoder import Encoded
from cate_spark.data.prices import Prices
from cate_spark.model.model import Model
from cate_spark.policy.policy import STOP
from cate_spark.policy.record_state import HELD, INELIGIBLE, MISSING, OPEN, RecordState, is_blocked
from cate_spark.policy.routing import LAST, Outputs, Route, with_required
from cate_spark.targets.scorecard.estimator import ScoreBounds, ScoreEstimator
from cate_spark.targets.scorecard.objective import ESTIMATE, HIGH, LOW, SPREAD, Disagreement

DECIDED_BY = ("incumbent", "bounds", "estimate")
INCUMBENT, BOUNDS, ESTIMATED, UNDECIDED = 0, 1, 2, -1

_LEAST_SHORTFALL = 1e-6  # in points; anything less is rounding


@dataclass(frozen=True, eq=False)
class Verdict:
    outputs: Floats
    decided_by: Ints  # what the decision would rest on, were nothing more to come
    places: Ints  # [product, record], of what is still wanted


def judge(
    model: Model, batch: Encoded, state: RecordState, taken: Route, places: Ints, outputs_of: Outputs
) -> Verdict:
    """The estimate sees only the path, as it did when it was certified. The bounds see all that is held."""
    objective, estimator, held = model.objective, model.classifier.scorer, state.held
    assert isinstance(objective, Disagreement)
    assert isinstance(estimator, ScoreEstimator)
    at_end = (taken.halted_at == STOP) & ~taken.deviated
    seen, estimated = with_required(model.prices, objective, outputs_of, taken.path, held & at_end)
    outputs = estimator.bounds.outputs(batch, held)
    # An estimate can be NaN only beside NaN bounds, or where the bounds are the supplied score.
    outputs[:, ESTIMATE] = np.clip(np.nan_to_num(estimated[:, ESTIMATE]), outputs[:, LOW], outputs[:, HIGH])
    outputs[:, SPREAD] = estimated[:, SPREAD]
    is_full = np.all(held[estimator.bounds.needed], axis=0)

    stuck = (places != 0) & (is_blocked(state.standing) | (state.standing == MISSING))
    unfamiliar = model.unfamiliar_no_hits(batch) & seen & estimator.bounds.needed[:, None]
    untested = state.standing[list(estimator.untested_if_ineligible)] == INELIGIBLE
    uncertified = at_end & _is_uncertified(model, batch, seen, estimated, outputs) | model.certificate_failed
    off_path = taken.deviated | (stuck | unfamiliar).any(axis=0) | untested.any(axis=0) | uncertified
    settled = objective.is_settled(outputs)
    # A table that cannot score a no-hit leaves no score. A user's engine has only yet to supply one.
    unscorable = np.isnan(outputs[:, ESTIMATE]) & (model.spec.scorecard is not None)
    decided_by = np.select(
        [unscorable, is_full, settled, at_end & ~off_path],
        [UNDECIDED, INCUMBENT, BOUNDS, ESTIMATED],
        UNDECIDED,
    )

    places = places * ~settled
    if len(records := np.flatnonzero(off_path & ~settled)):
        # A policy keeps a round for this. A record that began under another policy may have none left, and gets one.
        state = replace(state, rounds_left=np.where(uncertified, 1, state.rounds_left))
        places[:, records] = _all_it_still_can(model.prices, estimator.bounds, state.take(records))
    return Verdict(outputs, decided_by, places)


def _is_uncertified(model: Model, batch: Encoded, seen: Flags, estimated: Floats, outputs: Floats) -> Flags:
    """[record]: whether the certificate does not cover the decision that its estimate would give.

    `estimated` is from the `seen` products alone, and `outputs` is the same within the bounds of all that is held.
    """
    spec, band = model.spec, model.objective.decisions(estimated)
    uncertified = ~np.isin(band, spec.estimated_bands) | (band != model.objective.decisions(outputs))
    if spec.explains_estimates:
        uncertified |= np.isin(band, spec.explained_decisions) & ~_has_shortfall(model, batch, seen)
    # What the decision requires comes first, and may yet change the estimate.
    awaits_required = (model.prices.required_for[:, band] & ~seen).any(axis=0)
    return uncertified & ~(awaits_required & bool(spec.bounds))


def _has_shortfall(model: Model, batch: Encoded, seen: Flags) -> Flags:
    """[record]: whether a variable that the estimate saw has worse points than the reference applicants have."""
    gaps = model.classifier.contributions(batch, seen).T * (1 if model.spec.higher_is_worse else -1)
    return np.count_nonzero((gaps > _LEAST_SHORTFALL) & batch.visible(seen & ~batch.without_data), axis=0) > 0


def _all_it_still_can(prices: Prices, bounds: ScoreBounds, state: RecordState) -> Ints:
    """Places for the needed products that the limits allow, the most points for the money first.

    One that cannot be had is listed too, so that the plan shows why the record is incomplete.
    """
    places = (bounds.needed[:, None] & (state.standing != OPEN) & (state.standing != HELD)) * np.int16(LAST)
    new = state.standing == OPEN
    new[~prices.required_for.any(axis=1)] = (
        False  # what a decision may require counts as bought, to keep its room
    )
    width = np.minimum(bounds.most - bounds.least, np.finfo(float).max)
    by_worth = np.argsort((prices.price + prices.fee) / np.maximum(width, 1e-9), kind="stable")
    for place, product in enumerate(by_worth[bounds.needed[by_worth]], 1):
        reserved = new[product].copy()
        new[product] = state.standing[product] == OPEN
        bought = new[product] & state.has_room(new) & (state.rounds_left > 0)
        new[product] = bought | reserved
        places[product, bought] = place
    return places
