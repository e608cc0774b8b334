"""The steps that certify a policy against an incumbent, which is the user's own scorecard or rating plan.

A plan is a tree that says which products (paid data) to buy. A part of the history is set aside, and the rest gives a
ladder of plans, each cheaper than the one before. The walk tests them in that order on the set-aside records, up to the
first failure. This is fixed-sequence testing (Learn then Test, Angelopoulos et al. 2021): the chance that any plan
passes falsely is that of a single test.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from cate_spark.arrays import Flags, Ints, scramble
from cate_spark.config.operations import Gates
from cate_spark.config.spec import EXPLORED, PLANNED_PRODUCTS, Spec
from cate_spark.data.cells import to_levels
from cate_spark.data.encoder import EncodedBatch, Encoder, RowErrors
from cate_spark.data.history import History, RowFilter
from cate_spark.data.sample import Sample, read_flags
from cate_spark.errors import DataError
from cate_spark.model.decide import starting_state
from cate_spark.policy.policy import Plan
from cate_spark.policy.record_state import RecordState
from cate_spark.policy.rules import apply_rules
from cate_spark.selection.waterfall.planner import WaterfallPlanner
from cate_spark.training.trainer import digest_of

_SET_ASIDE = 0.4  # the share of the ids to certify on
_SALT = 1000  # differs from the salts of `evaluate`'s splits
_FEWEST_IDS = 5
_LEAST_SAVING = 0.002  # of the full bill, from one plan to the next

Result = TypeVar("Result")


@dataclass(frozen=True)
class Walk(Generic[Result]):
    """The plans that passed the test, dearest first, each with its result, and the result of the one that failed."""

    passed: list[tuple[Plan, Result]]
    failure: Result | None


def ladder(
    planner: WaterfallPlanner,
    shadow_prices: Iterable[float],
    full_bill: int,
    average: int | None,
    pruning: float = 1.0,
) -> Iterator[Plan]:
    """Yields the plans at rising shadow prices that fit the average budget, each clearly cheaper than the last."""
    dearest = math.inf
    for price in shadow_prices:
        estimate = planner.plan_at(price, pruning)
        if estimate.fits(average) and estimate.plan.spend < dearest:
            yield estimate.plan
            if (dearest := estimate.plan.spend - _LEAST_SAVING * full_bill) <= 0:
                return


def walk(
    plans: Iterable[Plan], test: Callable[[Plan], Result], passes: Callable[[Result], bool]
) -> Walk[Result]:
    """Returns the results of testing the plans in order, up to the first that fails."""
    passed: list[tuple[Plan, Result]] = []
    for plan in plans:
        if not passes(result := test(plan)):
            return Walk(passed, result)
        passed.append((plan, result))
    return Walk(passed, None)


def set_aside(history: History) -> tuple[RowFilter, RowFilter]:
    """Returns the filters of the part to fit on and the part to certify on.

    The split is by a hash of the id, so an id's rows stay together, and the `replan` command finds the same parts.
    """
    hashes = np.unique(scramble(history.draws, _SALT))
    if len(hashes) < _FEWEST_IDS:
        raise DataError(f"{history.location} has under {_FEWEST_IDS} records. Give more history.")
    edge = hashes[round(_SET_ASIDE * len(hashes))]
    return lambda _, draws: scramble(draws, _SALT) >= edge, lambda _, draws: scramble(draws, _SALT) < edge


def start_under_rules(spec: Spec, history: History, batch: EncodedBatch, rows: Ints) -> RecordState:
    """Returns the state of these sampled rows before anything is bought, with the history's rules applied."""
    start = starting_state(spec, batch)
    return apply_rules(start, history.rules, lambda alias: history.answers[alias][rows])


def ids_digest(history: History, rows: Ints) -> str:
    """Returns a hash of these sampled rows' ids, whatever their order."""
    return digest_of(np.sort(history.draws[rows]))


def history_digest(history: History) -> str:
    """Returns a digest that is the same for the same records, whatever their order and the seed."""
    spec, hashes = history.spec, np.zeros(len(history.labels))
    for name in [spec.id] if spec.id and spec.id in history.cells else sorted(spec.observed):
        levels = to_levels(history.cells[name])
        of_levels = np.array([*(zlib.crc32(key.encode()) for key in levels.keys), -1])
        hashes = scramble(hashes.view(np.int64) ^ of_levels[levels.indices], 0)
    return digest_of(np.sort(hashes))


def check_complete(history: History, encoder: Encoder, sample: Sample, rows: Ints, gates: Gates) -> None:
    """Refuses a history in which too many records lack the full score, with no eligibility rule to explain it.

    The records that do have the full score are then not a representative sample of the applicants.
    """
    spec, batch = history.spec, sample.batch
    lacking = ~batch.held & encoder.needed[:, None]
    # A record picked to buy everything lacks only what it was ineligible for, even if the history cannot show that.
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
    """Returns which rows were picked at random to buy everything. Only the `collect` command records that."""
    size = len(history.labels)
    if not {PLANNED_PRODUCTS, EXPLORED} <= history.cells.keys():
        return np.zeros(size, bool)
    return read_flags(EXPLORED, history.cells[EXPLORED], RowErrors(size))
